"""The usual ways to misread operands, each as the problem that the kernel then solves."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from workbench.formats.blocks import FORMATS
from workbench.formats.orders import SCALE_ORDERS
from workbench.formats.scales import E8M0_SCALE, NAN_SCALE, ScaleFormat
from workbench.mx.checking.bound import Problem
from workbench.mx.operands import PLAIN_DTYPES, Operand
from workbench.mx.parts import pack_nibbles, unpack_nibbles
from workbench.mx.tensor import MXTensor

_GGUF_BLOCK = 32
_K_TILES = (32, 64, 128, 256)
_MOST_SLICES = 8
_MOST_BLOCKS_A_TILE = 16

Readings = Iterator[tuple[tuple[str, str, object], Operand]]
"""Each under a key of its cause, its description, and whatever tells its forms apart."""


class Misreading(NamedTuple):
    cause: str
    detail: str
    suspect: Problem


def fixed_misreadings(problem: Problem) -> Iterator[Misreading]:
    """Those that have no parameter to fit."""
    yield from on_either_side(problem, _readings)
    a, b = problem.a, problem.b
    if isinstance(a, MXTensor) and isinstance(b, MXTensor) and a.format.scale == b.format.scale:
        tables = [side.scales for side in (a, b) if side.scales is not None]
        if len(tables) == 2 and tables[0].shape == tables[1].shape:
            swapped = replace(problem, a=replace(a, scales=b.scales), b=replace(b, scales=a.scales))
            yield Misreading("scale_layout", "a and b have each other's scales", swapped)


def on_either_side(
    problem: Problem, readings: Callable[[Operand], Readings]
) -> Iterator[Misreading]:
    """On both operands, and on each alone."""
    a_readings, b_readings = dict(readings(problem.a)), dict(readings(problem.b))
    for key in {**a_readings, **b_readings}:
        cause, detail, _ = key
        left, right = a_readings.get(key), b_readings.get(key)
        if left is not None and right is not None:
            yield Misreading(cause, detail.format("a and b"), replace(problem, a=left, b=right))
        # Reordering the elements of one side is the same as reordering the other's back.
        is_either = cause == "nibble_order" and key in a_readings and key in b_readings
        names = ("one operand",) * 2 if is_either else "ab"
        if left is not None:
            yield Misreading(cause, detail.format(names[0]), replace(problem, a=left))
        if right is not None:
            yield Misreading(cause, detail.format(names[1]), replace(problem, b=right))


def with_scale_bias(problem: Problem, exponent: int) -> Misreading:
    def rescaled(side: MXTensor, exponent: int) -> MXTensor:
        assert side.scales is not None
        moved = (side.scales.int() + exponent).clamp(0, NAN_SCALE - 1).byte()
        return replace(side, scales=side.scales.where(side.scales == NAN_SCALE, moved))

    detail = f"every sum is 2^{exponent} times the right one"
    a, b = problem.a, problem.b
    if isinstance(a, MXTensor) and isinstance(b, MXTensor) and _has_e8m0(a) and _has_e8m0(b):
        half = exponent // 2
        suspect = replace(problem, a=rescaled(a, half), b=rescaled(b, exponent - half))
    else:
        factor = torch.tensor(2.0**exponent, dtype=torch.float64).expand(problem.shape)
        suspect = replace(problem, terms=problem.terms.times(factor))
    if _has_e8m0(a) or _has_e8m0(b):
        detail += "; a scale byte s is worth 2^(s - 127)"
    return Misreading("scale_bias", detail, suspect)


def with_k_tail_dropped(problem: Problem, kept: int) -> Misreading:
    a, k = problem.a, problem.a.shape[-1]
    if isinstance(a, torch.Tensor):
        a = a.clone()
        a[..., kept:] = 0
    else:
        is_packed = a.format.element.per_byte == 2
        codes = unpack_nibbles(a.data) if is_packed else a.data.clone()
        codes[..., kept:] = 0
        a = replace(a, data=pack_nibbles(codes) if is_packed else codes)
    detail = f"the sum stops after {kept} of K = {k} elements"
    return Misreading("k_tail_dropped", detail, replace(problem, a=a))


def _has_e8m0(side: Operand) -> bool:
    if isinstance(side, torch.Tensor) or side.scales is None:
        return False
    return side.format.scale == E8M0_SCALE


def _readings(side: Operand) -> Readings:
    if isinstance(side, torch.Tensor):
        for dtype in PLAIN_DTYPES:
            if dtype != side.dtype and dtype.itemsize == side.itemsize:
                given, taken = (str(each).removeprefix("torch.") for each in (side.dtype, dtype))
                yield _kind_key(given, taken), side.view(dtype)
        return
    element = side.format.element
    for other in FORMATS.values():
        is_alike = other.element.bits == element.bits and other.scale == side.format.scale
        if is_alike and other.element != element:
            yield _kind_key(element.name, other.element.name), replace(side, format=other)
    if element.per_byte == 2:
        yield from _nibble_readings(side)
    if side.scales is not None:
        yield from _scale_readings(side, side.scales)
        yield from _k_tile_readings(side, side.scales)
        yield from _split_k_readings(side, side.scales)
    if side.tensor_scale is not None:
        yield from _tensor_scale_readings(side, side.tensor_scale)
    if side.tensor_scale is not None or (side.format.has_float_scales and side.scales is not None):
        yield from _rounded_readings(side)


def _kind_key(given: str, taken: str) -> tuple[str, str, int]:
    return "element_format", f"the {given} elements of {{}} are read as {taken}", 0


def _nibble_readings(side: MXTensor) -> Readings:
    detail = "the two nibbles of each byte of {} are swapped; element 2i is the low one"
    yield ("nibble_order", detail, 0), replace(side, data=side.data << 4 | side.data >> 4)
    if side.shape[-1] % (run := min(_GGUF_BLOCK, side.format.block)) == 0:
        codes = unpack_nibbles(side.data).unflatten(-1, (-1, 2, run // 2)).mT.flatten(-3)
        detail = f"byte j of a block of {{}} is taken for elements j and j + {run // 2}, as in GGUF"
        yield ("nibble_order", detail, 0), replace(side, data=pack_nibbles(codes))


def _scale_readings(side: MXTensor, scales: torch.Tensor) -> Readings:
    ones = torch.full_like(scales, side.format.scale.one)
    yield ("scales_ignored", "the scales of {} are not applied", 0), replace(side, scales=ones)
    if side.format.has_float_scales:
        detail = "the scales of {} divide; they should multiply, even if named weight_scale_inv"
        yield ("scales_inverted", detail, 0), replace(side, scales=1 / scales)
    tables = list(scale_tables(scales, side.format.scale))
    (rows, cols), whole = scales.shape[-2:], side.shape[-1] // side.tile[1]
    if side.format.has_float_scales:
        tables.append(
            (0, "all rows of {} use the first one's scales", scales[..., :1, :].expand_as(scales))
        )
    if 0 < whole < cols:
        detail = (
            f"the scales of {{}} are read with {whole} to a row, but a partial block makes {cols}"
        )
        offsets = whole * torch.arange(rows)[:, None] + torch.arange(cols)
        tables.append((0, detail, scales.flatten(-2)[..., offsets]))
    for form, detail, table in tables:
        if not torch.equal(table, scales):
            yield ("scale_layout", detail, form), replace(side, scales=table)


def _k_tile_readings(side: MXTensor, scales: torch.Tensor) -> Readings:
    """A kernel's step along K may cover several blocks, and its last one may be partial."""
    k, width, blocks = side.shape[-1], side.tile[1], torch.arange(scales.shape[-1])
    tails = {len(blocks) - 1}
    for count in (1 << power for power in range(1, _MOST_BLOCKS_A_TILE.bit_length())):
        if k % (count * width):
            tails.add(k // (count * width) * count)
        if count < len(blocks) or count == len(blocks) == 2:
            detail = (
                f"each {count * width} elements of K use one scale of {{}}, the first, though a "
                "K tile of that length spans several blocks"
            )
            yield (
                ("k_tile_scale", detail, 0),
                replace(side, scales=scales[..., blocks // count * count]),
            )
    for first in sorted(tails - {0}):
        detail = f"the last {k - first * width} of K = {k} elements get no scale of {{}}"
        table = scales.masked_fill(blocks >= first, side.format.scale.one)
        yield ("k_tail_unscaled", detail, 0), replace(side, scales=table)


def _split_k_readings(side: MXTensor, scales: torch.Tensor) -> Readings:
    blocks, width = torch.arange(scales.shape[-1]), side.tile[1]
    for starts in _slicings(side.shape[-1]):
        if not any(start % width for start in starts):
            firsts = torch.tensor(starts) // width
            within = blocks - firsts[torch.searchsorted(firsts, blocks, right=True) - 1]
            detail = (
                f"all {len(starts)} slices of K use the scales of {{}} from the first slice, "
                f"which has {starts[1]} elements"
            )
            yield ("split_k_scales", detail, starts), replace(side, scales=scales[..., within])


def _slicings(k: int) -> list[tuple[int, ...]]:
    """Where the slices of K start: equal but for the last, or within one tile of each other."""
    lengths = {1 << power for power in range(4, k.bit_length()) if k >> power <= 256}
    balanced = set()
    for tile in _K_TILES:
        tiles = math.ceil(k / tile)
        for count in range(2, min(tiles, _MOST_SLICES) + 1):
            lengths.add(tile * math.ceil(tiles / count))
            each, longer = divmod(tiles, count)
            balanced.add(tuple(tile * (each * at + min(at, longer)) for at in range(count)))
    lengths |= {k // count for count in range(2, _MOST_SLICES + 1) if k % count == 0}
    return sorted(balanced | {tuple(range(0, k, length)) for length in lengths if length < k})


def _tensor_scale_readings(side: MXTensor, gain: torch.Tensor) -> Readings:
    detail = "the tensor scale of {} divides; it should multiply"
    yield ("tensor_scale_inverted", detail, 0), replace(side, tensor_scale=1 / gain)
    detail = "the tensor scale of {} is not applied"
    yield ("tensor_scale_ignored", detail, 0), replace(side, tensor_scale=None)


def _rounded_readings(side: MXTensor) -> Readings:
    values, scale = side.dequantize(), "scale" if side.tensor_scale is None else "tensor scale"
    for dtype in (torch.bfloat16, torch.float16):
        detail = (
            f"the values of {{}} are rounded to {str(dtype).removeprefix('torch.')} with the "
            f"{scale} in them; apply that scale after the sum, or pass the rounded values"
        )
        yield ("operands_rounded", detail, 0), values.to(dtype)


def scale_tables(
    scales: torch.Tensor, scale: ScaleFormat
) -> Iterator[tuple[int, str, torch.Tensor]]:
    *batch, rows, cols = scales.shape
    flat = scales.flatten(-2)
    yield (
        0,
        "the scales of {} are stored transposed, and read by rows",
        scales.mT.reshape_as(scales),
    )
    yield 0, "the scales of {} are read transposed", flat.reshape(*batch, cols, rows).mT

    pad = torch.nn.functional.pad
    for name, order in () if scale.is_float32 else SCALE_ORDERS.items():
        height, width = order.padded(rows, cols)
        sources, offsets = order.sources(rows, cols), order.offsets(rows, cols)
        stored = f"the scales of {{}} are stored in the {name} order, and read plainly"
        read = f"the scales of {{}} are stored plainly, and read in the {name} order"
        # Where there is padding, its value and the plain side's row stride are open.
        is_padded = (height, width) != (rows, cols)
        for fill in (0, scale.one, 0xFF) if is_padded else (0,):
            padded = pad(scales, (0, width - cols, 0, height - rows), value=fill).flatten(-2)
            swizzled = padded[..., sources]
            overrun = pad(flat, (0, height * width - rows * cols), value=fill)
            yield 2 * fill, stored, swizzled[..., : rows * cols].reshape(scales.shape)
            yield 2 * fill, read, overrun[..., offsets]
            yield 2 * fill + 1, stored, swizzled.unflatten(-1, (height, width))[..., :rows, :cols]
            yield 2 * fill + 1, read, padded[..., offsets]
