"""The lanes notebook: what a load touches, MLIR's test casts, and softmax under each layout."""

import functools
from collections.abc import Callable
from pathlib import Path

import pandas as pd
import torch
from matplotlib.figure import Figure

import workbench as wb
from workbench import lanes
from workbench.arguments import require_choice
from workbench.charts import style
from workbench.lanes.layouts.casts import ShapeCast
from workbench.lanes.layouts.memory import MemoryAccess
from workbench.lanes.precision import parse_dtype
from workbench.lanes.shapes import counted
from workbench.lanes.simulator.kinds import Kind
from workbench.studies.answers import sectors_moved

SHAPES = {"small": (32, 1024), "default": (256, 2048), "full": (1024, 8192)}
SCALAR, VECTOR, ROW_A_LANE = "FlyDSL scalar", "FlyDSL 128-bit", "a row a lane"

# Each layout is made for a row length, and holds whole rows of f32.
LAYOUTS: dict[str, tuple[Callable[[int], lanes.Layout], Kind | None]] = {
    SCALAR: (lanes.row_mapping, None),
    VECTOR: (lambda cols: lanes.row_mapping(cols, 4), None),
    "a row a warp": (lambda cols: lanes.blocked(cols, [4], [32], [1], [0]), None),
    ROW_A_LANE: (lambda cols: lanes.distribute((32, cols), (1, cols)), None),
    "cubek whitebox": (lambda cols: lanes.fragment((8, cols)), "whitebox"),
    "cubek bounce": (lambda cols: lanes.fragment((8, cols), split_rows=True), "bounce"),
    "NVIDIA m16n8k16": (lambda cols: lanes.mma((16, cols)), None),
    "AMD MFMA 16×16": (lambda cols: lanes.mfma((16, cols)), None),
}


def ways_to_load(vector_bits: int, dtype: str, lane_count: int) -> dict[str, MemoryAccess]:
    """Three ways for one warp to load the same 16 bytes a lane."""
    element_bits = parse_dtype(dtype)[1]
    elements = lane_count * 128 // element_bits
    scalar, vector = (
        lanes.blocked(elements, [bits // element_bits], [lane_count], [1], [0])
        for bits in (element_bits, vector_bits)
    )
    return {
        "Scalar layout, scalar loads": lanes.memory_access(scalar, dtype),
        "Vector layout, vector loads": lanes.memory_access(vector, dtype, vector_bits=vector_bits),
        "Vector layout, scalar loads": lanes.memory_access(vector, dtype, vector_bits=element_bits),
    }


def plot_ways_to_load(vector_bits: int = 128, dtype: str = "f32", lane_count: int = 32) -> Figure:
    ways = ways_to_load(vector_bits, dtype, lane_count)
    heights = [access.loads for access in ways.values()]
    figure = style.new_figure((9, 3.2 + 0.2 * sum(heights)))
    panels = figure.subplots(len(ways), height_ratios=heights)
    for panel, (name, access) in zip(panels, ways.items(), strict=True):
        access.plot(panel).set_title(
            name, loc="left", pad=19, color=style.INK, fontsize=12, weight="bold"
        )
    return figure


def loads_finding(vector_bits: int, dtype: str, lane_count: int) -> str:
    scalar, vector, strided = ways_to_load(vector_bits, dtype, lane_count).values()
    return (
        f"For {dtype} on {lane_count} lanes, scalar loads move **{scalar.sectors} sectors** in "
        f"{counted(scalar.loads, 'instruction')}, and {vector_bits}-bit loads move "
        f"**{vector.sectors} sectors** in {counted(vector.loads, 'instruction')}. The vector "
        f"layout read with scalar loads moves {strided.sectors} sectors, and uses "
        f"{strided.efficiency:.0%} of each."
    )


def casts_finding(*casts: ShapeCast) -> str:
    right = sum(cast.verdict == "right" for cast in casts)
    wrong = sum(cast.verdict == "wrong elements" for cast in casts)
    missed = sum(cast.mlir is None and cast.exact is not None for cast in casts)
    return (
        f"Of {len(casts)} reshapes from the tests of the MLIR compiler, its rules get {right} "
        f"right, give lanes the wrong elements in {wrong}, and give up on {missed} that "
        "could be free."
    )


def simulate_softmax(size: str = "default", results_dir: str | None = None) -> wb.Results:
    """Three-stage softmax under each layout: checked against float64, counted, and never timed."""
    require_choice("size", size, SHAPES)
    rows, cols = SHAPES[size]
    experiment = wb.Experiment(
        "Simulated softmax",
        cases=[{"rows": rows, "cols": cols}],
        inputs=lambda rows, cols: (torch.randn(rows, cols),),
        variants={name: functools.partial(_counted_softmax, name) for name in LAYOUTS},
        reference=lambda x: x.double().softmax(-1),
    )
    results = experiment.run(ceilings=False)
    if results_dir is not None:
        results.save(Path(results_dir) / "simulated_softmax")
    return results


def softmax_finding(frame: pd.DataFrame) -> str:
    by_layout = frame.set_index("variant")
    loads, sectors = by_layout["loads"], by_layout["sectors"]
    return (
        f"{(frame['status'] == 'untimed').sum()} of {len(frame)} layouts give the right softmax. "
        f"FlyDSL's scalar layout takes {loads[SCALAR]:,.0f} loads, and its 128-bit one "
        f"{loads[VECTOR]:,.0f}. {sectors_moved(sectors[SCALAR], sectors[VECTOR])}. A lane that "
        f"has a row to itself needs {by_layout['shuffles'][ROW_A_LANE]:,.0f} shuffles, but then "
        f"the loads move {sectors[ROW_A_LANE]:,.0f} sectors."
    )


def answer(frame: pd.DataFrame, *casts: ShapeCast) -> str:
    by_layout = frame.set_index("variant")
    loads, sectors, shuffles = (by_layout[name] for name in ("loads", "sectors", "shuffles"))
    moved = sectors_moved(sectors[SCALAR], sectors[VECTOR])
    return (
        f"A softmax takes **{loads[SCALAR]:,.0f}** scalar loads or **{loads[VECTOR]:,.0f}** "
        f"of 128 bits, and {moved.lower()} of 32 bytes. Depending on the layout, it "
        f"takes from **{shuffles.min():,.0f}** to **{shuffles.max():,.0f}** shuffles between "
        f"lanes. {casts_finding(*casts)}"
    )


def _counted_softmax(name: str, x: torch.Tensor) -> torch.Tensor:
    make_layout, kind = LAYOUTS[name]
    run = lanes.softmax(x, make_layout(x.shape[-1]), kind=kind)
    wb.count(**run.trace.counts)
    return torch.as_tensor(run.values)
