"""An operand's magnitudes, and the power of two that divides all the values of a row."""

from dataclasses import replace
from functools import cache

import numpy as np
import torch

from workbench.formats.elements import E2M1, INT8
from workbench.mx.float_scales import by_row, largest_in_blocks
from workbench.mx.operands import Operand
from workbench.mx.tensor import MXTensor

_NO_PLACE = 400
"""The place of a value that limits nothing: zero, inf or NaN."""
_SIGN = 0x80


def unscaled_values(side: Operand) -> torch.Tensor:
    """In float64, and without the tensor scale."""
    if isinstance(side, MXTensor):
        return replace(side, tensor_scale=None).dequantize(torch.float64)
    return side.double()


def magnitudes(side: Operand) -> Operand:
    if isinstance(side, torch.Tensor):
        return side.abs() if side.itemsize == 2 else side.bfloat16().abs()
    element, scales = side.format.element, side.scales
    if element == INT8:  # int8 has -128 but not 128, so the elements and the scales are negative.
        codes = side.data.view(torch.int8)
        scales = (
            side.data.new_full((), -1, dtype=torch.float32) if scales is None else -scales.abs()
        )
        block = (-1, -1) if side.scales is None else side.block
        return replace(side, data=codes.where(codes < 0, -codes), scales=scales, block=block)
    mask = element.magnitude_mask * (0x11 if element.per_byte == 2 else 1)
    if scales is not None and side.format.has_float_scales:
        scales = scales.abs()
    elif scales is not None and side.format.scale.element:
        scales = scales & _SIGN - 1
    return replace(side, data=side.data & mask, scales=scales)


def least_bit_of_each_row(side: Operand) -> torch.Tensor:
    """`side` has no signs. A kernel may put the tensor scale into the operand, which then needs
    that scale's digits too, so the least bit is smaller by as many."""
    if side.shape[-1] == 0:
        return torch.ones(side.shape[:-1], dtype=torch.float64, device="cpu")
    if isinstance(side, torch.Tensor):
        places = _places_of_halves(side.dtype)[side.view(torch.uint16).numpy()].min(-1)
        return torch.from_numpy(np.exp2(places, dtype=np.float64))

    format, block = side.format, (1, -1 if side.scales is None else side.tile[1])
    if format.element == E2M1:  # Nearly every block has a half, and this is much faster.
        blocks = side.data.unflatten(-1, (1 if side.scales is None else side.scales.shape[-1], -1))
        places = np.where(blocks.amax(-1).numpy(), np.int16(-1), np.int16(_NO_PLACE))
    else:
        negated = (-lowest_places(np.array(format.element.values)))[side.data.numpy()]
        places = -largest_in_blocks(torch.from_numpy(negated), block).numpy()
    if side.scales is not None and format.has_float_scales:
        places = places + lowest_places(
            by_row(side.scales, side.block, side.shape).double().numpy()
        )
    elif side.scales is not None:
        places = places + lowest_places(np.array(format.scale.values))[side.scales.numpy()]
    least_bits = np.exp2(places.min(-1).clip(max=_NO_PLACE), dtype=np.float64)
    if side.tensor_scale is not None:
        gain = side.tensor_scale.double().abs().numpy().reshape(side.tensor_scale.shape[:-1])
        last_place = np.exp2(lowest_places(gain), dtype=np.float64)
        least_bits = least_bits * last_place / np.fmax(gain, last_place)
    return torch.from_numpy(np.asarray(least_bits))


def lowest_places(values: np.ndarray) -> np.ndarray:
    """The exponent of each value's lowest set bit."""
    fractions, exponents = np.frexp(np.nan_to_num(abs(values), posinf=0))
    digits = np.asarray(fractions * 2**53).astype(np.int64)
    places = exponents - 54 + np.frexp(digits & -digits)[1]
    return np.where(digits == 0, _NO_PLACE, places).astype(np.int16)


@cache
def _places_of_halves(dtype: torch.dtype) -> np.ndarray:
    every = torch.from_numpy(np.arange(1 << 16, dtype=np.uint16)).view(dtype)
    return lowest_places(every.double().numpy())
