"""Planted mistakes in an MXFP4 kernel, and what `wb.mx.check` says of each."""

from collections.abc import Callable, Mapping
from pathlib import Path

import pandas as pd
import torch
from matplotlib.figure import Figure

import workbench as wb
from workbench import figures, mx
from workbench.arguments import require_choice
from workbench.charts import style
from workbench.mx import MXTensor
from workbench.mx.checking.report import percent

SHAPES = {"small": (128, 128, 256), "default": (256, 256, 4096), "full": (2048, 2048, 4096)}
TENSILELITE_ATOL = 0.5
_WEIGHT_STD = 0.02

Kernel = Callable[[MXTensor, MXTensor], torch.Tensor]


def decode_and_multiply(a: MXTensor, b: MXTensor) -> torch.Tensor:
    return a.dequantize() @ b.dequantize().T


def high_nibble_first(a: MXTensor, b: MXTensor) -> torch.Tensor:
    return a.dequantize().reshape(len(a), -1, 2).flip(2).flatten(1) @ b.dequantize().T


def swizzled_by_the_host_only(a: MXTensor, b: MXTensor) -> torch.Tensor:
    scales = _scales(b)
    stored = mx.swizzle_scales(scales, "nvidia")[: scales.numel()]
    return decode_and_multiply(a, MXTensor(b.data, stored.view_as(scales)))


def bias_of_128(a: MXTensor, b: MXTensor) -> torch.Tensor:
    return (a.dequantize() / 2) @ (b.dequantize() / 2).T


def without_scales(a: MXTensor, b: MXTensor) -> torch.Tensor:
    return decode_and_multiply(MXTensor(a.data, None), MXTensor(b.data, None))


def one_block_short(a: MXTensor, b: MXTensor) -> torch.Tensor:
    return a.dequantize()[:, : -a.block] @ b.dequantize()[:, : -a.block].T


def stored_by_columns(a: MXTensor, b: MXTensor) -> torch.Tensor:
    return decode_and_multiply(b, a).reshape(len(a), len(b))


def added_in_float16(a: MXTensor, b: MXTensor) -> torch.Tensor:
    total = torch.zeros(len(a), len(b), dtype=torch.float16)
    for left, right in zip(*(side.dequantize().split(32, 1) for side in (a, b)), strict=True):
        total += left @ right.T
    return total.float()


def one_tile_left_unwritten(a: MXTensor, b: MXTensor) -> torch.Tensor:
    output = decode_and_multiply(a, b)
    output[-len(a) // 4 :, -len(b) // 4 :] = 0
    return output


PLANTED: dict[str, Kernel] = {
    "nibble_order": high_nibble_first,
    "scale_layout": swizzled_by_the_host_only,
    "scale_bias": bias_of_128,
    "scales_ignored": without_scales,
    "k_tail_dropped": one_block_short,
    "output_transposed": stored_by_columns,
    "low_precision_accumulator": added_in_float16,
    "unknown": one_tile_left_unwritten,
}
"""A wrong kernel for each cause that `check` can give."""


def shape_of(size: str) -> tuple[int, int, int]:
    require_choice("size", size, SHAPES)
    return SHAPES[size]


def check_planted(a: MXTensor, b: MXTensor) -> dict[str, mx.Report]:
    return {name: mx.check(kernel(a, b), a, b) for name, kernel in PLANTED.items()}


def causes(reports: Mapping[str, mx.Report]) -> pd.DataFrame:
    return (
        pd.DataFrame(
            {
                "kernel": _in_words(name),
                "cause": report.cause,
                "wrong elements": percent(report.bad_share),
            }
            for name, report in reports.items()
        )
        .set_index("kernel")
        .rename_axis(None)
    )


def causes_finding(reports: Mapping[str, mx.Report]) -> str:
    failed = sum(not report.ok for report in reports.values())
    named = sum(report.cause == name != "unknown" for name, report in reports.items())
    return (
        f"`check` catches **{failed} of {len(reports)}** wrong kernels, and names the cause for "
        f"**{named} of the {len(reports) - 1}** that make a well-known mistake. For the other, "
        f"which leaves a tile unwritten, it says `{reports['unknown'].cause}`."
    )


def plot_error_maps(*reports: mx.Report) -> Figure:
    figure = style.new_figure((4.6 * len(reports), 4))
    panels = figure.subplots(1, len(reports), squeeze=False)[0]
    for panel, report in zip(panels, reports, strict=True):
        report.plot(panel)
    return figure


def against_fixed_tolerance(m: int, n: int, k: int) -> pd.DataFrame:
    """Which wrong kernels each judge stops, on values of the size of a model's."""
    generator = torch.Generator().manual_seed(0)
    a, b = (mx.quantize(_WEIGHT_STD * torch.randn(rows, k, generator=generator)) for rows in (m, n))
    reference, rows = decode_and_multiply(a, b), {}
    for name, kernel in PLANTED.items():
        output = kernel(a, b)
        distance = float((output - reference).abs().max())
        rows[name] = {
            "largest error": distance,
            f"atol {TENSILELITE_ATOL}": "passes" if distance <= TENSILELITE_ATOL else "fails",
            "check": "passes" if mx.check(output, a, b) else "fails",
        }
    return pd.DataFrame.from_dict(rows, orient="index")


def tolerance_finding(frame: pd.DataFrame) -> str:
    fixed, derived = (frame.iloc[:, 1:] == "passes").sum()
    return (
        f"On values as small as a model's weights, a fixed tolerance of {TENSILELITE_ATOL} misses "
        f"**{fixed} of the {len(frame)}** wrong kernels, and `check` misses "
        f"**{derived or 'none'}**."
    )


def show_judged(frame: pd.DataFrame) -> pd.DataFrame:
    """The kernels by the names that `causes` gives them, and their errors in three digits."""
    errors = frame["largest error"].map(figures.figure)
    return frame.assign(**{"largest error": errors}).rename(index=_in_words)


def _in_words(cause: str) -> str:
    return PLANTED[cause].__name__.replace("_", " ")


def gated(m: int, n: int, k: int, results_dir: str | None = None) -> wb.Results:
    """An experiment with `check` as its gate: wrong kernels get a reason, and no time."""
    results = wb.Experiment(
        "MXFP4 kernels behind check",
        cases=[{"m": m, "n": n, "k": k}],
        inputs=mx.revealing_operands,
        variants={
            kernel.__name__: kernel
            for kernel in (decode_and_multiply, one_block_short, added_in_float16)
        },
        check=mx.check,
    ).run(ceilings=False, budget=0.5, progress=False)
    if results_dir is not None:
        results.save(Path(results_dir) / "gated")
    return results


def _scales(operand: MXTensor) -> torch.Tensor:
    assert operand.scales is not None
    return operand.scales
