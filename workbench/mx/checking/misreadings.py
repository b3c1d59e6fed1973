"""The usual ways to misread MXFP4 operands, each as the operands that the kernel then sees."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from workbench.formats.orders import SCALE_ORDERS
from workbench.formats.scales import NAN_SCALE, SCALE_BIAS
from workbench.mx.parts import pack_nibbles, unpack_nibbles
from workbench.mx.tensor import MXTensor

_GGUF_BLOCK = 32
_PADDING_BYTES = (0, SCALE_BIAS, NAN_SCALE)


class Misreading(NamedTuple):
    cause: str
    detail: str
    a: MXTensor
    b: MXTensor


def fixed_misreadings(a: MXTensor, b: MXTensor) -> Iterator[Misreading]:
    """Those that have no parameter to fit: on both operands, and on each alone."""
    a_readings, b_readings = dict(_readings(a)), dict(_readings(b))
    for key in {**a_readings, **b_readings}:
        cause, detail, _ = key
        left, right = a_readings.get(key), b_readings.get(key)
        if left is not None and right is not None:
            yield Misreading(cause, detail.format("a and b"), left, right)
        # Reordering the elements of one side is the same as reordering the other's back.
        names = ("one operand",) * 2 if cause == "nibble_order" else "ab"
        if left is not None:
            yield Misreading(cause, detail.format(names[0]), left, b)
        if right is not None:
            yield Misreading(cause, detail.format(names[1]), a, right)


def with_scale_bias(a: MXTensor, b: MXTensor, exponent: int) -> Misreading:
    def rescaled(side: MXTensor, exponent: int) -> MXTensor:
        assert side.scales is not None
        moved = (side.scales.int() + exponent).clamp(0, NAN_SCALE - 1).byte()
        return _with_scales(side, side.scales.where(side.scales == NAN_SCALE, moved))

    detail = f"every sum is 2^{exponent} times the right one; a scale byte s is worth 2^(s - 127)"
    half = exponent // 2
    return Misreading("scale_bias", detail, rescaled(a, half), rescaled(b, exponent - half))


def with_k_tail_dropped(a: MXTensor, b: MXTensor, kept: int) -> Misreading:
    codes, k = unpack_nibbles(a.data), a.shape[-1]
    codes[..., kept:] = 0
    detail = f"the sum stops after {kept} of K = {k} elements"
    return Misreading("k_tail_dropped", detail, _with_data(a, pack_nibbles(codes)), b)


def _readings(side: MXTensor) -> Iterator[tuple[tuple[str, str, int], MXTensor]]:
    """Each under a key of its cause, its description and a number that tells its forms apart."""
    swapped = side.data << 4 | side.data >> 4
    detail = "the two nibbles of each byte of {} are swapped; element 2i is the low one"
    yield ("nibble_order", detail, 0), _with_data(side, swapped)
    if side.shape[-1] % _GGUF_BLOCK == 0:
        codes = unpack_nibbles(side.data).unflatten(-1, (-1, 2, _GGUF_BLOCK // 2)).mT.flatten(-3)
        detail = "byte j of a block of {} is taken for elements j and j + 16, as in GGUF"
        yield ("nibble_order", detail, 0), _with_data(side, pack_nibbles(codes))
    if side.scales is None:
        return
    ones = torch.full_like(side.scales, SCALE_BIAS)
    yield ("scales_ignored", "the scales of {} are not applied", 0), _with_scales(side, ones)
    for form, detail, table in _scale_tables(side.scales):
        if not torch.equal(table, side.scales):
            yield ("scale_layout", detail, form), _with_scales(side, table)


def _scale_tables(scales: torch.Tensor) -> Iterator[tuple[int, str, torch.Tensor]]:
    *batch, rows, cols = scales.shape
    flat = scales.flatten(-2)
    yield (
        0,
        "the scales of {} are stored transposed, and read by rows",
        scales.mT.reshape_as(scales),
    )
    yield 0, "the scales of {} are read transposed", flat.reshape(*batch, cols, rows).mT

    pad = torch.nn.functional.pad
    for name, order in SCALE_ORDERS.items():
        height, width = order.padded(rows, cols)
        sources, offsets = order.sources(rows, cols), order.offsets(rows, cols)
        stored = f"the scales of {{}} are stored in the {name} order, and read plainly"
        read = f"the scales of {{}} are stored plainly, and read in the {name} order"
        # Where there is padding, its value and the plain side's row stride are open.
        is_padded = (height, width) != (rows, cols)
        for fill in _PADDING_BYTES if is_padded else _PADDING_BYTES[:1]:
            padded = pad(scales, (0, width - cols, 0, height - rows), value=fill).flatten(-2)
            swizzled = padded[..., sources]
            overrun = pad(flat, (0, height * width - rows * cols), value=fill)
            yield 2 * fill, stored, swizzled[..., : rows * cols].reshape(scales.shape)
            yield 2 * fill, read, overrun[..., offsets]
            yield 2 * fill + 1, stored, swizzled.unflatten(-1, (height, width))[..., :rows, :cols]
            yield 2 * fill + 1, read, padded[..., offsets]


def _with_data(side: MXTensor, data: torch.Tensor) -> MXTensor:
    return MXTensor(data, side.scales, side.block, shape=side.shape)


def _with_scales(side: MXTensor, scales: torch.Tensor) -> MXTensor:
    return MXTensor(side.data, scales, side.block)
