"""The steps of a softmax side by side, and what a Numba loop gains from each width."""

from collections.abc import Mapping

import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from workbench.charts.counts import plot_counts
from workbench.charts.labels import Labels
from workbench.codegen.numba_loops.vectorized import WIDEST_BITS
from workbench.experiment import Results
from workbench.profiling.result import Profile

_SECTORS, _INSTRUCTIONS, _LEAST = "32-byte sectors", "loads and stores", "least time (µs)"


def rows_of(cols: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    """Rows that take no memory: compiling and counting need only their shape and strides."""
    return torch.empty(4096, cols, dtype=dtype, device="meta")


def float32_widths() -> list[int]:
    """From one element to this CPU's widest vector."""
    return [bits for bits in (32, 64, 128, 256, 512) if bits <= WIDEST_BITS]


def first_load(profile: Profile) -> int:
    return int(profile.lines.loc[profile.lines["op"] == "load", "line"].iloc[0])


def steps_table(steps: Mapping[str, Profile]) -> pd.DataFrame:
    rows = {}
    for name, profile in steps.items():
        accesses = profile.lines[profile.lines["op"].isin(["load", "store"])]
        rows[name] = {
            "bits a load": int(accesses["vector_bits"].iloc[0]),
            _SECTORS: int(accesses["sectors"].sum()),
            _INSTRUCTIONS: int(accesses["executed"].sum()),
            "flops": int(profile.lines["flops"].sum()),
            _LEAST: round(float(profile.bounds["least_us"].sum()), 1),
            "first advice": profile.advice[0].kind if profile.advice else "none",
        }
    return pd.DataFrame.from_dict(rows, orient="index")


def plot_steps(table: pd.DataFrame, target: str) -> Axes | Figure:
    frame = table.rename_axis("variant").reset_index().assign(target=target)
    labels = Labels("What each step saves, counted and not timed", "", ["target"], [*table.index])
    return plot_counts(frame, [_SECTORS, "flops", _INSTRUCTIONS], labels, None)


def describe_steps(table: pd.DataFrame, target: str) -> str:
    first, last = table.iloc[0], table.iloc[-1]
    left = "no advice" if last["first advice"] == "none" else f"`{last['first advice']}`"
    return (
        f"On {target}, following the advice takes the softmax from {first['bits a load']}-bit to "
        f"{last['bits a load']}-bit loads, with **{first[_SECTORS] / last[_SECTORS]:.0f} times "
        f"fewer sectors** and {first[_INSTRUCTIONS] / last[_INSTRUCTIONS]:.0f} times fewer loads "
        f"and stores, and leaves {left}. These are counts, not times."
    )


def describe_widths(results: Results) -> str:
    """The widest variant against the scalar one, at the largest size."""
    widths = float32_widths()
    scalar, widest = f"{widths[0]} bits", f"{widths[-1]} bits"
    largest = results.where(rows=results.frame["rows"].max())
    speedup = largest.speedup(scalar).set_index("variant").loc[widest]
    row = largest.where(variant=widest).frame.iloc[0]
    if pd.isna(speedup["speedup"]):
        return f"The Numba loop has no speedup at {widest}: {speedup['note']}."
    doubt = f" It is in doubt: {speedup['note']}." if speedup["note"] else ""
    stress = "" if doubt else "**"
    return (
        f"On this CPU, the Numba loop runs at {stress}{speedup['speedup']:.1f} times{stress} its "
        f"scalar speed with vectors of {widest}, which hold {widths[-1] // widths[0]} elements. "
        f"That is {row['gflops']:.0f} GFLOP/s on one core, or {row['roof_fraction']:.0%} of its "
        f"roof.{doubt}"
    )
