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
    """An operand as the caller has it, from some row on. `scale_range` needs FP4 in it."""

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
def scale_range(row: Rows, zero_byte: int) -> tuple[int, int]:
    """The first row's base, which is its smallest scale byte or 255 if any is, and its spread.

    Quantizers give an all-zero block a byte of at most `zero_byte`. It must not widen the spread.
    """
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
    if low <= zero_byte:
        low = high
        for block in range(row.blocks):
            byte = read(scales, block)
            data = row.data + block * row.block_bytes
            if byte < low and (byte > zero_byte or not is_zero(data, row.block_bytes)):
                low = byte
    if high == NAN_SCALE:
        low = high
    return low, high - low


@inline
def shift_of(scale: Scalar, base: Scalar) -> Scalar:
    """0 for the blocks that do not count: those of zeros, and those in a NaN row."""
    return maximum(scale.astype(base.dtype) - base, 0)
