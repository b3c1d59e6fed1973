"""Triton's GEMMs and a quantizer under the emulator, right and with mistakes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import pandas as pd
import torch
from matplotlib.figure import Figure

import workbench as wb
from workbench import mx
from workbench.figures import figure
from workbench.mx import MXTensor
from workbench.mx.checking.report import percent
from workbench.studies import mx_check
from workbench.studies.sizes import by_size

Shape = tuple[int, int, int]


class Trial(NamedTuple):
    kernel: str
    mistake: str | None
    """The cause that `check` should give."""
    report: mx.Report


def shape_of(size: str) -> Shape:
    return by_size(size, (48, 40, 256), (200, 136, 1024), (512, 512, 4096))


def grouped(
    a: torch.Tensor, b: MXTensor, ends: Sequence[int], target: str = "sm_90"
) -> torch.Tensor:
    """bf16 by MXFP4, as gpt-oss is served."""
    from workbench.kernels.gpu.served_gemm import launch_grouped

    assert b.scales is not None
    with wb.emulate(target) as gpu:
        parts = (each.cuda() for each in (a, b.data, b.scales, torch.tensor(ends).int()))
        output = launch_grouped(*parts).cpu()
    gpu.assert_ok()
    return output


def block_scaled(a: MXTensor, b: MXTensor, target: str = "sm_100") -> torch.Tensor:
    """NVFP4, MXFP4 or MXFP8 on both sides, through `tl.dot_scaled`."""
    from workbench.kernels.gpu.served_gemm import launch_block_scaled

    assert a.scales is not None
    assert b.scales is not None
    scale_dtype = torch.float8_e4m3fn if a.format.has_tensor_scale else torch.uint8
    parts = a.data, a.scales.view(scale_dtype), b.data, b.scales.view(scale_dtype)
    alpha = math.prod(float(x.tensor_scale) for x in (a, b) if x.tensor_scale is not None)
    with wb.emulate(target) as gpu:
        operands = [each.contiguous().cuda() for each in parts]
        element = a.format.element.name.lower()
        output = launch_block_scaled(operands, element, a.block, float(alpha)).cpu()
    gpu.assert_ok()
    return output


def quantized_rows(x: torch.Tensor, target: str = "sm_90", **constants: float) -> MXTensor:
    """FP8 with a float scale for each 128 of a row, as DeepSeek's activations are."""
    from workbench.kernels.gpu.served_gemm import launch_quantize_rows

    with wb.emulate(target) as gpu:
        data, scales = (each.cpu() for each in launch_quantize_rows(x.cuda(), **constants))
    gpu.assert_ok()
    return MXTensor(data, scales, (1, 128), format="fp8_e4m3")


def tile_scaled(a: MXTensor, b: MXTensor, target: str = "sm_90", depth: int = 128) -> torch.Tensor:
    """Those activations by FP8 weights with a scale for each tile, `depth` of K at a time."""
    from workbench.kernels.gpu.served_gemm import launch_tile_scaled

    assert a.scales is not None
    assert b.scales is not None
    parts = a.data.view(torch.float8_e4m3fn), a.scales, b.data.view(torch.float8_e4m3fn), b.scales
    with wb.emulate(target) as gpu:
        output = launch_tile_scaled([each.contiguous().cuda() for each in parts], depth).cpu()
    gpu.assert_ok()
    return output


def with_inverted_tensor_scale(a: MXTensor, b: MXTensor) -> torch.Tensor:
    """compressed-tensors stores the scale that divides."""
    assert b.tensor_scale is not None
    return block_scaled(a, replace(b, tensor_scale=1 / b.tensor_scale))


def without_tensor_scales(a: MXTensor, b: MXTensor) -> torch.Tensor:
    return block_scaled(replace(a, tensor_scale=None), replace(b, tensor_scale=None))


def split_k_with_unmoved_scales(a: MXTensor, b: MXTensor) -> torch.Tensor:
    def half(side: MXTensor, index: int) -> MXTensor:
        assert side.scales is not None
        data, scales = side.data.chunk(2, -1)[index], side.scales.chunk(2, -1)[0]
        return MXTensor(data, scales, format=side.format, tensor_scale=side.tensor_scale)

    return block_scaled(half(a, 0), half(b, 0)) + block_scaled(half(a, 1), half(b, 1))


def read_as_e5m2(a: MXTensor, b: MXTensor) -> torch.Tensor:
    a, b = (MXTensor(side.data, side.scales, format="mxfp8_e5m2") for side in (a, b))
    return block_scaled(a, b)


def _with_weight_scales(
    change: Callable[[torch.Tensor], torch.Tensor], a: MXTensor, b: MXTensor
) -> torch.Tensor:
    assert b.scales is not None
    return tile_scaled(a, replace(b, scales=change(b.scales)))


def _without_the_last_column(scales: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(scales[:, :-1], (0, 1), value=1)


FP8_PLANTED: dict[str, Callable[[MXTensor, MXTensor], torch.Tensor]] = {
    "k_tile_scale": partial(tile_scaled, depth=256),
    "k_tail_unscaled": partial(_with_weight_scales, _without_the_last_column),
    "scale_layout": partial(_with_weight_scales, lambda table: table.T.reshape(table.shape)),
    "scales_inverted": partial(_with_weight_scales, torch.reciprocal),
}
QUANTIZER_PLANTED: dict[str, dict[str, Any]] = {
    "zero_block": {"least_amax": 0.0},
    "scale_maximum": {"largest": 240.0},
}
PLANTED: dict[str, dict[str, Callable[[MXTensor, MXTensor], torch.Tensor]]] = {
    "nvfp4": {
        "tensor_scale_inverted": with_inverted_tensor_scale,
        "tensor_scale_ignored": without_tensor_scales,
        "split_k_scales": split_k_with_unmoved_scales,
    },
    "mxfp8_e4m3": {"element_format": read_as_e5m2},
}


def trials(m: int, n: int, k: int) -> list[Trial]:
    """Each kernel as it is, and with each mistake."""
    ends = [m // 5, m // 5, m // 2 + 1, m]
    a, b = mx.revealing_operands(m, n, k, format=(torch.bfloat16, "mxfp4"), groups=len(ends))
    one_row_late = [min(end + 1, m) for end in ends]
    found = [
        Trial("bf16 × mxfp4, grouped", mistake, mx.check(grouped(a, b, given), a, b, offsets=ends))
        for mistake, given in ((None, ends), ("wrong_group", one_row_late))
    ]
    for format, planted in PLANTED.items():
        a, b = mx.revealing_operands(m, n, k, format=format)
        found.append(Trial(format, None, mx.check(block_scaled(a, b), a, b)))
        found += [Trial(format, key, mx.check(run(a, b), a, b)) for key, run in planted.items()]
    return found + _fp8_trials(m, n, k)


def _fp8_trials(m: int, n: int, k: int) -> list[Trial]:
    """The table of scales needs two rows, and K a partial block, for all to show."""
    n, k = max(n, 256), max(k, 512) + 64
    runs: list[tuple[str | None, Any]] = [(None, tile_scaled), *FP8_PLANTED.items()]
    launches: list[tuple[str | None, Any]] = [(None, {}), *QUANTIZER_PLANTED.items()]
    a, b = mx.revealing_operands(m, n, k, format="fp8_e4m3", target="sm_90")
    found = [
        Trial("fp8 by tile", mistake, mx.check(run(a, b), a, b, target="sm_90"))
        for mistake, run in runs
    ]
    x = mx.revealing_values(m, k, format="fp8_e4m3")
    return found + [
        Trial("fp8 quantizer", mistake, mx.check_quantizer(quantized_rows(x, **constants), x))
        for mistake, constants in launches
    ]


def table(found: Sequence[Trial]) -> pd.DataFrame:
    return (
        pd.DataFrame(
            {
                "kernel": trial.kernel,
                "planted": trial.mistake or "nothing",
                "check says": trial.report.cause or "ok",
                "wrong elements": percent(trial.report.bad_share),
            }
            for trial in found
        )
        .set_index("kernel")
        .rename_axis(None)
    )


def plot_error_maps(found: Sequence[Trial]) -> Figure:
    """A mistake in the groups spoils a few rows, and one in the scales nearly all."""
    shown = ("wrong_group", "split_k_scales")
    return mx_check.plot_error_maps(*(trial.report for trial in found if trial.mistake in shown))


def finding(found: Sequence[Trial]) -> str:
    right = [trial.report.ok for trial in found if trial.mistake is None]
    named = [trial.report.cause == trial.mistake for trial in found if trial.mistake]
    return (
        f"With no GPU, the checks pass **{sum(right)} of {len(right)}** right kernels, and name "
        f"the cause of **{sum(named)} of {len(named)}** planted mistakes."
    )


def short_accumulator(output: torch.Tensor, a: MXTensor, b: MXTensor, report: mx.Report) -> str:
    exact = mx.gemm(a, b, out_dtype=torch.float64)
    rounded = float((exact.float() - exact).norm())
    loss = float((output - exact).norm())
    return (
        f"The emulated H100 adds FP8 products in few bits, so a right FP8 GEMM is off by "
        f"**{loss / float(exact.norm()):.3%}** of its norm, {figure(loss / rounded, 2)} times what "
        f"rounding to f32 loses. The check allows for that, and the worst element uses "
        f"**{report.error:.0%}** of its tolerance."
    )
