"""A row's range of scales, which turns its scale bytes into shifts."""

from typing import NamedTuple

from workbench.formats.scales import NAN_SCALE

from ..simd import (
    Pointer,
    Scalar,
    astype,
    compiled,
    full,
    inline,
    load,
    maximum,
    minimum,
    read,
    reduce_max,
    reduce_min,
    step_of,
)


class Rows(NamedTuple):
    """An operand as the caller has it, from some row on."""

    data: Pointer
    scales: Pointer
    row_bytes: int
    blocks: int
    block_bytes: int


@inline
def from_row(rows: Rows, row: Scalar) -> Rows:
    data, scales = rows.data + row * rows.row_bytes, rows.scales + row * rows.blocks
    return rows._replace(data=data, scales=scales)


@inline
def _by_sixteen(scales: Pointer) -> Pointer:
    return scales.cast("uint8", 16)


@compiled
def is_zero(data: Pointer, count: int) -> bool:
    seen = 0
    for index in range(count):
        seen |= read(data, index)
    return seen & 0x77 == 0


@compiled
def scale_range(row: Rows) -> tuple[int, int]:
    """The first row's base, which is its smallest scale byte or 255 if any is, and its spread."""
    scales, low, high = _by_sixteen(row.scales), NAN_SCALE, 0
    whole = row.blocks - row.blocks % step_of(scales)
    if whole:
        lows, highs = full(scales, NAN_SCALE), full(scales, 0)
        for block in range(0, whole, step_of(scales)):
            some = load(scales, block)
            lows, highs = minimum(some, lows), maximum(some, highs)
        low, high = astype(reduce_min(lows), "int64"), astype(reduce_max(highs), "int64")
    for block in range(whole, row.blocks):
        low, high = min(low, read(scales, block)), max(high, read(scales, block))
    if low == 0:  # the byte of an all-zero block, which must not widen the spread
        low = high
        for block in range(row.blocks):
            byte = read(scales, block)
            if byte or not is_zero(row.data + block * row.block_bytes, row.block_bytes):
                low = min(low, byte)
    if high == NAN_SCALE:
        low = high
    return low, high - low


@inline
def shift_of(scale: Scalar, base: Scalar) -> Scalar:
    """0 for the blocks that do not count: those of zeros, and those in a NaN row."""
    return maximum(scale.astype(base.dtype) - base, 0)
