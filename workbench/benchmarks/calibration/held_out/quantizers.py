"""Quantizers. Each multiplies by a reciprocal, as kernels do, where its reference divides."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as nn

from workbench.benchmarks.calibration.mistakes import Function, Operator, normal, wide, with_options

_E4M3, _E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
_Codes = tuple[Tensor, ...]


def _over(x: Tensor, scale: Tensor) -> Tensor:
    return x / scale if x.dtype == torch.float64 else x * scale.reciprocal()


def _int8(x: Tensor, rounding: Function = torch.round, top: int = 127) -> _Codes:
    scale = wide(x).abs().amax(-1, keepdim=True) / top
    return rounding(_over(wide(x), scale)).clamp(-127, 127).to(torch.int8), scale


def _uint8(x: Tensor, rounding: Function = torch.round, top: int = 255) -> _Codes:
    low, high = wide(x).aminmax(dim=-1, keepdim=True)
    scale = (high - low) / top
    return rounding(_over(wide(x) - low, scale)).clamp(0, 255).to(torch.uint8), scale, low


def _int4(x: Tensor, rounding: Function = torch.round, first: int = 0) -> _Codes:
    groups = wide(x).unflatten(-1, (-1, 32))
    scale = groups.abs().amax(-1, keepdim=True) / 7
    codes = (rounding(_over(groups, scale)) + 8).to(torch.uint8).flatten(-2)
    return codes[:, first::2] | codes[:, 1 - first :: 2] << 4, scale


def _fp8(
    x: Tensor, dtype: torch.dtype, axes: tuple[int, ...], margin: float = 1, cut_bits: int = 0
) -> _Codes:
    top = torch.finfo(dtype).max
    scale = wide(x).abs().amax(axes, keepdim=True) / top
    values = _over(wide(x), scale * margin).clamp(-top, top)
    if cut_bits:
        values = (values.view(torch.int32) >> cut_bits << cut_bits).view(torch.float32)
    return values.to(dtype), scale


def _fp8_tiles(x: Tensor, **options: Any) -> _Codes:
    codes, scale = _fp8(x.reshape(2, 64, 2, 128), _E4M3, (1, 3), **options)
    return codes.view(x.shape), scale


def _gated_fp8(x: Tensor, **options: Any) -> _Codes:
    gate, up = wide(x).chunk(2, -1)
    return _fp8(nn.silu(gate) * up, _E4M3, (-1,), **options)


def _quantizer(function: Function, **mistakes: dict[str, Any]) -> Operator:
    twins = with_options(function, **mistakes)
    return Operator(function, normal((128, 256)), twins, has_backward=False)


_TRUNCATES, _LARGE_SCALE = {"rounding": torch.trunc}, {"margin": 1.01}
OPERATORS = {
    "int8 by row": _quantizer(_int8, truncates=_TRUNCATES, wrong_range={"top": 128}),
    "uint8 with an offset": _quantizer(_uint8, truncates=_TRUNCATES, wrong_range={"top": 256}),
    "packed int4": _quantizer(_int4, truncates=_TRUNCATES, swapped_nibbles={"first": 1}),
    "e4m3 by row": _quantizer(
        partial(_fp8, dtype=_E4M3, axes=(-1,)), truncates={"cut_bits": 20}, scale=_LARGE_SCALE
    ),
    "e5m2 by tensor": _quantizer(
        partial(_fp8, dtype=_E5M2, axes=(0, 1)), truncates={"cut_bits": 21}, scale=_LARGE_SCALE
    ),
    "e4m3 by tile": _quantizer(_fp8_tiles, truncates={"cut_bits": 20}, scale=_LARGE_SCALE),
    "swiglu to e4m3": _quantizer(_gated_fp8, truncates={"cut_bits": 20}, scale=_LARGE_SCALE),
}
