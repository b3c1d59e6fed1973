"""Does vectorizing softmax pay? The experiments of that notebook and of `bench softmax`."""

from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import pandas as pd
import torch

from workbench.experiment import Experiment, Results, Variant
from workbench.figures import figure, span
from workbench.machine import Ceilings
from workbench.ops.numba_softmax import numba_softmax, widest_cpu_vector_bits
from workbench.ops.softmax import softmax
from workbench.reference.softmax import softmax as exact_softmax
from workbench.studies import softmax_peers as peers
from workbench.studies.answers import runs_at, sectors_moved, what_failed
from workbench.studies.sizes import by_size
from workbench.studies.softmax_shapes import DTYPES, FLYDSL_CASES, FLYDSL_TIMED

Case = dict[str, Any]
_FLOPS_PER_ELEMENT = 5  # maximum, subtraction, exponential, sum, division
_INSTRUCTIONS_PER_REGISTER = 13  # the quick f32 loop of kernels/cpu/softmax/row_pass.py
_FULL_SHAPES = [(256, 1024), (128, 2000), (4096, 2048)]

# From the fix for FlyDSL's issue 627, by its author: scalar and vector microseconds.
_PUBLISHED = ((52.8, 49.5), (108.9, 103.7), (51.2, 49.8), (100.2, 102.1))
_MI350X = Ceilings(gb_per_s=8000, gflops=144_200, name="MI350X, as published; datasheet ceilings")


def cases(shapes: Iterable[Sequence[int]], dtypes: Iterable[str]) -> list[Case]:
    dtypes = [dtypes] if isinstance(dtypes, str) else list(dtypes)
    if unknown := [name for name in dtypes if name not in DTYPES]:
        raise ValueError(f"dtypes holds {unknown[0]!r}; choose from {list(DTYPES)}.")
    return [{"rows": m, "cols": n, "dtype": name} for m, n in shapes for name in dtypes]


def notebook_cases(
    size: str, shapes: Sequence[Sequence[int]] | None, dtypes: Sequence[str]
) -> list[Case]:
    usual = by_size(size, [(16, 200)], [(256, 1024), (4096, 2000)], _FULL_SHAPES)
    chosen = cases(shapes or usual, dtypes[:1] if size == "small" else dtypes)
    big = [case for m, n, name in FLYDSL_TIMED for case in cases([(m, n)], [name])]
    return chosen + [case for case in big if size == "full" and case not in chosen]


def experiment(
    name: str, chosen: list[Case], variants: Mapping[str, Variant], device: str = "cpu", **more: Any
) -> Experiment:
    def inputs(rows: int, cols: int, dtype: str, axis: int = -1) -> tuple[torch.Tensor, int]:
        return torch.randn(rows, cols, device=device).to(DTYPES[dtype]), axis

    defaults: dict[str, Any] = {"inputs": inputs, "reference": exact_softmax}
    return Experiment(name, cases=chosen, variants=variants, flops=_flops, **defaults | more)


def correctness(size: str) -> Experiment:
    """FlyDSL's cases and IREE's, held to the documented accuracy instead of the default gate."""
    flydsl = by_size(size, [(8, 2000, "bf16")], FLYDSL_CASES[:-1], FLYDSL_CASES)
    chosen = [{"source": "FlyDSL", **cases([(m, n)], [name])[0]} for m, n, name in flydsl]
    iree_rows = by_size(size, 8, 16 * 128)
    chosen.append({"source": "IREE", "rows": iree_rows, "cols": 128, "dtype": "f32"})

    def inputs(source: str, rows: int, cols: int, dtype: str) -> tuple[torch.Tensor, int]:
        x = torch.randn(rows, cols) if source == "FlyDSL" else torch.full((rows, cols), 5.0)
        return x.to(DTYPES[dtype]), -1

    def triton(x: torch.Tensor, dim: int) -> torch.Tensor:
        return softmax(x.cuda() if torch.cuda.is_available() else x, dim, backend="triton").cpu()

    variants = {
        "Numba scalar": _at_width(None),
        "Numba vector": peers.preallocated(peers.ours),
        "Triton": Variant(triton, skip=None if find_spec("triton") else "Triton is not installed"),
    }
    return experiment(
        "correctness",
        chosen,
        variants,
        inputs=inputs,
        rtol=lambda dtype: 2e-6 if dtype == "f32" else torch.finfo(DTYPES[dtype]).eps,
        atol=lambda dtype: 2.0**-24 if dtype == "f16" else 0.0,
    )


def correctness_table(results: Results) -> pd.DataFrame:
    frame = results.frame
    names = [f"{x.source}, {x.rows} × {x.cols}, {x.dtype}" for x in frame.itertuples()]
    errors = frame.abs_error.map(lambda error: "" if pd.isna(error) else f"{error:.1e}, ")
    errors = errors.mask(frame.abs_error == 0, "exact, ")
    cells = frame.assign(case=names, cell=errors + frame.status.astype(str))
    table = cells.pivot_table("cell", "case", "variant", aggfunc="first", sort=False)
    return table.rename_axis(index=None, columns=None)


def prediction(ceilings: Ceilings) -> str:
    lanes = widest_cpu_vector_bits() // 32
    instructions_per_ns = ceilings.gflops["f32"] / (2 * lanes)
    scalar = 8 * instructions_per_ns / _INSTRUCTIONS_PER_REGISTER
    dram = ceilings.gb_per_s["DRAM"]
    return (
        f"This machine issues {instructions_per_ns:.0f} G multiply-adds a second, of any width. "
        f"At that rate scalar f32 code moves **{figure(scalar, 2)} GB/s**, and vectors of {lanes} "
        f"move **{lanes * scalar:.0f} GB/s**; DRAM delivers **{dram:.0f} GB/s**. So in f32, "
        f"vectors can give at most **{max(1, min(lanes, dram / scalar)):.1f}×** on data in DRAM."
    )


def vector_widths(chosen: list[Case], device: str = "cpu") -> Experiment:
    widest = widest_cpu_vector_bits() if device == "cpu" else 128
    widths = {f"{bits} bits": _at_width(bits) for bits in (32, 64, 128, 256, 512) if bits <= widest}
    name = "vector width" if device == "cpu" else "vector width, Triton"
    return experiment(name, chosen, {"scalar": _at_width(None), **widths}, device)


def algorithms(chosen: list[Case]) -> Experiment:
    def online(x: torch.Tensor, dim: int, out: torch.Tensor) -> torch.Tensor:
        numba_softmax(x, out, dim % x.ndim, None, False, algorithm="online")
        return out

    kernels = {"unfused": peers.unfused, "two-pass": peers.ours, "online": online}
    # In 16 bits the unfused one rounds x - max, and is no longer the same function.
    in_f32 = cases(dict.fromkeys((case["rows"], case["cols"]) for case in chosen), ["f32"])
    variants = {name: peers.preallocated(kernel) for name, kernel in kernels.items()}
    return experiment("algorithm", in_f32, variants)


def against_torch(
    chosen: list[Case], device: str = "cpu", name: str = "softmax", **others: Variant
) -> Experiment:
    kernels = {"torch": peers.torch_softmax, "ours": peers.ours}
    variants = {label: peers.preallocated(kernel) for label, kernel in kernels.items()}
    return experiment(name, chosen, variants | others, device)


def sizes(size: str) -> Experiment:
    """From a working set that fits L1 to one that only DRAM holds."""
    rows = by_size(size, [4, 64], [4**power for power in range(1, 8)])
    shapes = [(count, 1024) for count in rows]
    others = {"ours": peers.ours, "torch": peers.torch_softmax}
    variants = {name: peers.preallocated(kernel) for name, kernel in others.items()}
    return experiment("f32 softmax", cases(shapes, ["f32"]), {"scalar": _at_width(None)} | variants)


def load_counts() -> Experiment:
    """Our Triton kernel in the emulator, with scalar loads and with wide ones."""
    widths = {"scalar": _at_width(None, "triton"), "128 bits": _at_width(128, "triton")}
    chosen = cases([(256, 2048)], ["bf16"])
    return experiment("loads, as counted for an H100", chosen, widths, "cuda", target="sm_90")


def load_finding(results: Results) -> str:
    if not results.ok:
        return f"**The Triton kernel failed:** {results.frame.message.max()}"
    scalar, wide = (row for _, row in results.frame.iterrows())
    return (
        f"In bf16, scalar loads take **{scalar.load_instructions:,.0f}** instructions and 128-bit "
        f"loads **{wide.load_instructions:,.0f}**. {sectors_moved(scalar.sectors, wide.sectors)}."
    )


def published() -> Results:
    rows = [
        {"rows": m, "cols": n, "dtype": dtype, "variant": variant, "seconds": microseconds * 1e-6}
        for (m, n, dtype), times in zip(FLYDSL_TIMED, _PUBLISHED, strict=True)
        for variant, microseconds in zip(("scalar", "vector"), times, strict=True)
    ]
    return Results.from_frame(
        pd.DataFrame(rows),
        ceilings=_MI350X,
        name="FlyDSL's published timings",
        flops=_flops,
        bytes=lambda rows, cols, dtype: 2 * rows * cols * DTYPES[dtype].itemsize,
    )


def published_finding(results: Results) -> str:
    rates = results.frame.gb_per_s / 1000
    return (
        f"On the MI350X the vector path runs at **{_published_gain(results)}** the speed of the "
        f"scalar one; one timing each gives no interval. Both already move {rates.min():.1f} to "
        f"{rates.max():.1f} TB/s, of the datasheet's {_MI350X.gb_per_s['DRAM'] / 1000:.0f} TB/s."
    )


def widths_finding(widths: Results) -> str:
    widest = widths.frame.variant.iloc[-1]
    speed = runs_at(widths, widest, "scalar", "scalar code")
    return f"On this CPU, softmax with vectors of {widest} {speed}"


def torch_finding(results: Results) -> str:
    return f"Our kernel {runs_at(results, 'ours', 'torch', '`torch.softmax`')}."


def answer(widths: Results, published: Results, against: Results, *others: Results) -> str:
    return (
        f"{what_failed(widths, against, *others)}{widths_finding(widths)}, against "
        f"**{_published_gain(published)}** in FlyDSL's published GPU timings. A CPU's scalar code "
        "waits for its instructions, and vectors need fewer; a GPU's waits for memory, and wider "
        f"loads move the same bytes. {torch_finding(against)}"
    )


def _published_gain(results: Results) -> str:
    return span(results.speedup("scalar")["speedup"])


def _flops(rows: int, cols: int) -> int:
    return _FLOPS_PER_ELEMENT * rows * cols


def _at_width(bits: int | None, backend: str = "auto") -> Variant:
    """None is the scalar path, whose width is the element's."""

    def kernel(x: torch.Tensor, dim: int, out: torch.Tensor) -> torch.Tensor:
        return softmax(x, dim, out=out, vector_bits=bits or 8 * x.itemsize, backend=backend)

    def skip(dtype: str) -> str | None:
        return "no wider than an element" if bits and bits <= 8 * DTYPES[dtype].itemsize else None

    return peers.preallocated(kernel, skip=skip)
