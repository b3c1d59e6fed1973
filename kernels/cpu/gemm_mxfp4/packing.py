"""The passes before a GEMM: find each row's range of scales, and pack A."""

from workbench.formats.scales import NAN_SCALE

from ..simd import (
    Pointer,
    astype,
    compiled,
    full,
    load,
    maximum,
    minimum,
    read,
    reduce_max,
    reduce_min,
    step_of,
    write,
)
from .tile import A_WORDS, CHUNK_STEPS, GROUP_BYTES, QUADS, ROWS, Method, pack_a_group, shift_of


@compiled
def is_zero(data: Pointer, count: int) -> bool:
    seen = 0
    for index in range(count):
        seen |= read(data, index)
    return seen & 0x77 == 0


def measure_rows(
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


@compiled
def tile_start(chunk: int, tile: int, tiles: int, steps: int) -> int:
    """Where packed A holds a tile's chunk, in steps: in the order that the GEMM reads them."""
    return chunk * tiles + tile * min(CHUNK_STEPS, steps - chunk)


def pack_a(
    task: int,
    scratch: Pointer,
    data: Pointer,
    scales: Pointer,
    bases: Pointer,
    spreads: Pointer,
    packed: Pointer,
    shifts: Pointer,
    method: Method,
    all_tiles: int,
    tiles_per_task: int,
    rows: int,
    steps: int,
    log_steps_per_group: int,
    blocks: int,
    log_steps_per_block: int,
) -> None:
    tiles, row_bytes = (rows + ROWS - 1) // ROWS, (steps >> log_steps_per_group) * GROUP_BYTES
    for index in range(task * tiles_per_task, min((task + 1) * tiles_per_task, all_tiles)):
        batch, tile = divmod(index, tiles)
        for slot in range(ROWS):
            row = batch * rows + min(tile * ROWS + slot, rows - 1)
            base, spread = read(bases, row), read(spreads, row)
            for chunk in range(0, steps, CHUNK_STEPS):
                start = batch * tiles * steps + tile_start(chunk, tile, tiles, steps) - chunk
                for step in range(chunk, min(chunk + CHUNK_STEPS, steps)):
                    source = row * row_bytes + (step >> log_steps_per_group) * GROUP_BYTES
                    target = ((start + step) >> log_steps_per_group) * A_WORDS + slot * QUADS
                    pack_a_group(packed + target, data + source, method)
                    byte = read(scales, row * blocks + min(step >> log_steps_per_block, blocks - 1))
                    write(shifts, (start + step) * ROWS + slot, shift_of(byte, base, spread))
