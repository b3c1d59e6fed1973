"""Each row's range of scales, which turns scale bytes into shifts."""

from workbench.formats.scales import NAN_SCALE

from ..simd import (
    Pointer,
    Vector,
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
    write,
)


@compiled
def is_zero(data: Pointer, count: int) -> bool:
    seen = 0
    for index in range(count):
        seen |= read(data, index)
    return seen & 0x77 == 0


def scale_ranges(
    task: int,
    scratch: Pointer,
    data: Pointer,
    scales: Pointer,
    bases: Pointer,
    spreads: Pointer,
    rows: int,
    rows_per_task: int,
    row_bytes: int,
    blocks: int,
    block_bytes: int,
) -> None:
    """A row's base is its smallest scale byte, or 255 if any is; its spread reaches the largest."""
    for row in range(task * rows_per_task, min((task + 1) * rows_per_task, rows)):
        row_scales = scales + row * blocks
        lows, highs = full(scales, NAN_SCALE), full(scales, 0)
        whole = blocks - blocks % step_of(scales)
        for block in range(0, whole, step_of(scales)):
            some = load(row_scales, block)
            lows, highs = minimum(some, lows), maximum(some, highs)
        low, high = astype(reduce_min(lows), "int64"), astype(reduce_max(highs), "int64")
        for block in range(whole, blocks):
            low, high = min(low, read(row_scales, block)), max(high, read(row_scales, block))
        if low == 0:  # the byte of an all-zero block, which must not widen the spread
            low = high
            for block in range(blocks):
                byte = read(row_scales, block)
                if byte or not is_zero(data + (row * row_bytes + block * block_bytes), block_bytes):
                    low = min(low, byte)
        if high == NAN_SCALE:
            low = high
        write(bases, row, low)
        write(spreads, row, high - low)


@inline
def shift_of(scale: Vector, base: Vector, spread: Vector) -> Vector:
    """Clamped, for the blocks that do not count: those of zeros, and those in a NaN row."""
    return minimum(maximum(scale.astype(base.dtype) - base, 0), spread)
