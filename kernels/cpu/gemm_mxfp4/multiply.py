"""The exact GEMM: each tile is added up in the cheapest accumulator that provably holds it.

A tile's sums need log2(144 K + 1) bits, plus the spreads of its rows and of its columns. They go
into int32 for as many steps as that holds and then into float64, or into float64 at every step,
or into wide integers.
"""

import math

from workbench.formats.scales import NAN_SCALE, SCALE_BIAS

from ..simd import (
    Pointer,
    Vector,
    astype,
    cast,
    compiled,
    full,
    gather,
    inline,
    load,
    power_of_two,
    prefetch,
    read,
    reduce_max,
    store,
    where,
    write,
)
from .packing import tile_start
from .rounding import LIMBS, store_output, wide_to_float
from .tile import (
    A_WORDS,
    B_VECTORS,
    CHUNK_STEPS,
    GROUP_BYTES,
    MAX_B_SHIFT,
    ROWS,
    Method,
    add_scaled,
    add_shifted,
    columns_of,
    pack_b_step,
    prefetch_b_step,
    products,
    shift_of,
    tile_row,
    whole_tile,
)

# A thread's scratch, in bytes for each column of the panel: packed B, its shifts, and a spare
# tile. The sums of every row follow.
_SHIFTS_AT = CHUNK_STEPS * B_VECTORS * 4
_SPARE_AT = _SHIFTS_AT + CHUNK_STEPS * 4
_SUMS_AT = _SPARE_AT + ROWS * 8


def scratch_bytes(tiles: int, method: Method) -> int:
    return (_SUMS_AT + tiles * ROWS * 8 * (1 + LIMBS)) * method.columns


@inline
def unit_of(base: Vector) -> Vector:
    """The worth of an integer 1 at a row's base: half its scale."""
    return where(base < NAN_SCALE, power_of_two(base - SCALE_BIAS - 1), math.nan)


@compiled
def add_in_int32(
    sums: Pointer,
    a: Pointer,
    a_shifts: Pointer,
    b: Pointer,
    count: int,
    period: int,
    log_steps_per_group: int,
    method: Method,
) -> None:
    for first in range(0, count, period):
        totals = full(cast(sums, "int32"), 0)
        for step in range(first, min(first + period, count)):
            a_step = a + (step >> log_steps_per_group) * A_WORDS
            b_step = b + step * B_VECTORS * columns_of(method)
            totals = add_shifted(totals, a_step, a_shifts + step * ROWS, b_step, method)
        store(sums, 0, load(sums, 0) + astype(totals, "float64"))


@compiled
def add_wide(limbs: Pointer, dots: Pointer, a_shifts: Pointer, b_shifts: Pointer, n: int) -> None:
    for row in range(ROWS):
        for col in range(n):
            shift = read(a_shifts, row) + read(b_shifts, col)
            at = (row * n + col) * LIMBS + (shift >> 5)
            write(limbs, at, read(limbs, at) + (read(dots, row * n + col) << (shift & 31)))


def multiply(
    task: int,
    scratch: Pointer,
    a: Pointer,
    a_shifts: Pointer,
    a_bases: Pointer,
    a_spreads: Pointer,
    b_data: Pointer,
    b_scales: Pointer,
    b_bases: Pointer,
    b_spreads: Pointer,
    batch_pairs: Pointer,
    masks: Pointer,
    out: Pointer,
    method: Method,
    m: int,
    n: int,
    steps: int,
    log_steps_per_group: int,
    b_blocks: int,
    log_steps_per_b_block: int,
    tiles_per_task: int,
    columns_per_task: int,
    int32_steps: int,
    float64_spread: int,
    output: int,
    itemsize: int,
) -> None:
    width = columns_of(method)
    b = tile_row(scratch, "int32", method)
    b_shifts = tile_row(scratch + _SHIFTS_AT * width, "int32", method)
    spare = scratch + _SPARE_AT * width
    dots = whole_tile(spare, "int32", method)
    all_sums = tile_row(scratch + _SUMS_AT * width, "float64", method)
    all_limbs = cast(scratch + (_SUMS_AT + tiles_per_task * ROWS * 8) * width, "int64")

    tiles, row_bytes = (m + ROWS - 1) // ROWS, (steps >> log_steps_per_group) * GROUP_BYTES
    row_task, column_task = divmod(task, (n + columns_per_task - 1) // columns_per_task)
    batch, row_task = divmod(row_task, (tiles + tiles_per_task - 1) // tiles_per_task)
    a_batch, b_batch = read(batch_pairs, 2 * batch), read(batch_pairs, 2 * batch + 1)
    first_tile, first_col = row_task * tiles_per_task, column_task * columns_per_task

    for col in range(first_col, min(first_col + columns_per_task, n), width):
        b_row, valid = b_batch * n + col, min(width, n - col)
        panel = b_data + b_row * row_bytes
        bases, spreads = (
            gather(b_bases + b_row, 1, valid, b),
            gather(b_spreads + b_row, 1, valid, b),
        )
        panel_spread, column_units = reduce_max(spreads), unit_of(bases)

        for chunk in range(0, steps, CHUNK_STEPS):
            count = min(CHUNK_STEPS, steps - chunk)
            for step in range(count):
                block = min((chunk + step) >> log_steps_per_b_block, b_blocks - 1)
                scales = gather(b_scales + (b_row * b_blocks + block), b_blocks, valid, b)
                shifts = shift_of(scales, bases, spreads)
                store(b_shifts, step * width, shifts)
                group = (chunk + step) >> log_steps_per_group
                mask = masks + 4 * (chunk + step - (group << log_steps_per_group))
                packed, source = b + step * B_VECTORS * width, panel + group * GROUP_BYTES
                pack_b_step(packed, source, row_bytes, valid - 1, mask, shifts, method)
                prefetch_b_step(panel + width * row_bytes, group, method)

            for tile in range(first_tile, min(first_tile + tiles_per_task, tiles)):
                a_row, rows = a_batch * m + tile * ROWS, min(ROWS, m - tile * ROWS)
                tile_spread = 0
                for row in range(ROWS):
                    row_spread = read(a_spreads, a_row + min(row, rows - 1))
                    tile_spread = max(tile_spread, panel_spread + row_spread)
                start = a_batch * tiles * steps + tile_start(chunk, tile, tiles, steps)
                sums = all_sums + (tile - first_tile) * ROWS * width
                tile_sums = whole_tile(sums, "float64", method)
                limbs = all_limbs + (tile - first_tile) * ROWS * width * LIMBS
                target = out + ((batch * m + tile * ROWS) * n + col) * itemsize
                is_last = chunk + count == steps
                if chunk == 0:
                    store(tile_sums, 0, full(tile_sums, 0))
                if is_last:
                    for row in range(ROWS):
                        prefetch(target, (row * n + width) * itemsize - 1)

                a_tile = a + (start >> log_steps_per_group) * A_WORDS
                tile_shifts = a_shifts + start * ROWS
                period = int32_steps >> min(tile_spread, 31) if panel_spread <= MAX_B_SHIFT else 0
                if period and rows == 1:
                    add_in_int32(
                        sums, a_tile, tile_shifts, b, count, period, log_steps_per_group, method
                    )
                elif period:
                    add_in_int32(
                        tile_sums,
                        a_tile,
                        tile_shifts,
                        b,
                        count,
                        period,
                        log_steps_per_group,
                        method,
                    )
                else:
                    is_wide = tile_spread > float64_spread
                    if is_wide and chunk == 0:
                        for index in range(ROWS * width * LIMBS):
                            write(limbs, index, 0)
                    for step in range(count):
                        a_step = a_tile + (step >> log_steps_per_group) * A_WORDS
                        step_dots = products(a_step, b + step * B_VECTORS * width, method)
                        row_shifts = tile_shifts + step * ROWS
                        if is_wide:
                            store(dots, 0, step_dots)
                            add_wide(limbs, dots, row_shifts, b_shifts + step * width, width)
                        else:
                            add_scaled(sums, step_dots, row_shifts, load(b_shifts, step * width))
                    if is_wide and is_last:
                        for index in range(rows * width):
                            write(sums, index, wide_to_float(limbs + index * LIMBS, output != 0))

                for row in range(rows if is_last else 0):
                    values = load(sums, row * width) * column_units
                    values *= unit_of(read(a_bases, a_row + row))
                    row_out = target + row * n * itemsize
                    store_output(row_out if valid == width else spare, output, values)
                    for index in range(0 if valid == width else valid * itemsize):
                        write(row_out, index, read(spare, index))
