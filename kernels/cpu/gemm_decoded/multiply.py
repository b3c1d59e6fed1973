"""The kernel. A task is a run of A's rows by a run of B's.

For each chunk it decodes all its rows of A, which stay in L2. It decodes B a tile's columns at a
time, into L1, and multiplies those by every tile of rows.
"""

import math

from ..gemm_shared.output import Output, rounds_again, store_sums
from ..gemm_shared.ranges import Rows
from ..runtime import partition
from ..simd import (
    CACHE_LINE_BYTES,
    Pointer,
    cast,
    full,
    inline,
    load,
    prefetch,
    read,
    step_of,
    store,
    subroutine,
    where,
    write,
)
from .floats import EXACT_REACH, SURVEY_BYTES, by_steps, decode_floats, norm_and_reach, survey_chunk
from .forms import STEP, Operand, row_of
from .integers import decode_integers, find_bases, integer_chunk
from .late import (
    Segments,
    Sums,
    add_scaled_tile,
    apply_scales,
    find_segments,
    gather_scales,
    scale_range,
    settle,
)
from .scratch import Scratch, Side, scratch_sizes, side_in, sums_from, sums_in
from .tiles import Tile, add_tile, as_floats, as_pairs
from .wide import LIMBS, add_exactly, rounded_sum

A_ROW, B_ROW, ROWS, BATCH, OUTPUT_ROW, RUN_FIELDS = range(6)
"""A line of the table `runs`. The first two count through all of an operand's matrices."""


@subroutine
def _decode(
    out: Pointer,
    side: Side,
    rows: tuple[int, int],
    first: int,
    count: int,
    k: int,
    in_integers: bool,
    tile: Tile,
) -> None:
    """Past the last row, that one is repeated: a stale subnormal would be slow."""
    source = side.operand.rows
    start, size = first * source.row_bytes // k, count * source.row_bytes // k
    for slot in range(rows[1] - rows[0]):
        row, target = min(rows[0] + slot, side.length - 1), out + slot * tile.pitch
        operand = row_of(side.operand, row)
        ahead = row_of(operand, tile.columns).rows
        for at in range(start, start + size, CACHE_LINE_BYTES):
            prefetch(_line(ahead.data), at)
        prefetch(_line(ahead.scales), first >> operand.log2_block)
        if in_integers:
            decode_integers(target, operand, read(side.bases, row), first, count, tile)
        else:
            decode_floats(target, operand, first, count, tile)
            survey = side.surveys + (rows[0] + slot) * SURVEY_BYTES
            survey_chunk(survey, target, count, first == 0, tile)


@inline
def _line(memory: Pointer) -> Pointer:
    return memory.cast("uint8", CACHE_LINE_BYTES)


@subroutine
def _add_tiles(
    sums: Pointer, pitch: int, parts: Scratch, rows: int, count: int, in_integers: bool, tile: Tile
) -> None:
    for row in range(0, rows, tile.rows):
        a, b, outputs = parts.a_chunk + row * tile.pitch, parts.b_chunk, sums + row * pitch
        if in_integers:
            add_tile(outputs, pitch, as_pairs(a, tile), as_pairs(b, tile), count >> 1, tile)
        else:
            add_tile(outputs, pitch, as_floats(a, tile), as_floats(b, tile), count, tile)


@subroutine
def _add_scaled_tiles(
    sums: Sums,
    parts: Scratch,
    rows: int,
    scales: tuple[Pointer, Pointer],
    segments: Segments,
    tile: Tile,
) -> None:
    for row in range(0, rows, tile.rows):
        a, b = as_floats(parts.a_chunk + row * tile.pitch, tile), as_floats(parts.b_chunk, tile)
        add_scaled_tile(sums_from(sums, row, 0), a, b, scales[0] + row, scales[1], segments, tile)


@subroutine
def _clear(sums: Pointer, count: int) -> None:
    for at in range(0, count, step_of(sums)):
        store(sums, at, full(sums, 0))


@subroutine
def _measure(side: Side, tile: Tile) -> float:
    """Returns the largest reach."""
    largest = 0.0
    for row in range(side.length):
        norm, reach = norm_and_reach(side.surveys + row * SURVEY_BYTES, side.operand, tile)
        scale, least_bit = scale_range(row_of(side.operand, row))
        write(side.measures.reaches, row, reach)
        write(side.measures.full_reaches, row, reach * scale / least_bit)
        write(side.measures.norms, row, norm * scale)
        write(side.units, row, 1.0)
        largest = max(largest, reach)
    return largest


@subroutine
def _decode_in_full(
    out: Pointer, row: Operand, first: int, count: int, length: int, tile: Tile
) -> None:
    decode_floats(out, row, first, count, tile)
    if row.late_blocks:
        apply_scales(cast(out, "float64"), row, first, min(count, length - first))


@subroutine
def _sum_again(
    sums: Sums,
    a: Side,
    b_row: Operand,
    parts: Scratch,
    k: int,
    length: int,
    to_odd: int,
    tile: Tile,
) -> None:
    """The outputs of one column that `settle` has left open."""
    limbs, is_any = cast(parts.limbs, "int64"), False
    rounds = a.operand.late_blocks + b_row.late_blocks > 0
    for row in range(a.length):
        if read(sums.low, row * sums.pitch):
            is_any = True
            write(sums.high, row * sums.pitch, 0.0)
            _clear(limbs + row * LIMBS, LIMBS)
    for first in range(0, k if is_any else 0, tile.float_chunk):
        count = min(tile.float_chunk, k - first)
        _decode_in_full(parts.b_chunk, b_row, first, count, length, tile)
        for row in range(a.length):
            if read(sums.low, row * sums.pitch):
                _decode_in_full(parts.a_chunk, row_of(a.operand, row), first, count, length, tile)
                rough = add_exactly(
                    limbs + row * LIMBS,
                    parts.a_chunk,
                    parts.b_chunk,
                    parts.errors,
                    count,
                    rounds,
                    tile,
                )
                write(sums.high, row * sums.pitch, read(sums.high, row * sums.pitch) + rough)
    for row in range(a.length):
        if read(sums.low, row * sums.pitch) and math.isfinite(read(sums.high, row * sums.pitch)):
            write(sums.high, row * sums.pitch, rounded_sum(limbs + row * LIMBS, to_odd))


def multiply(
    task: int,
    scratch: Pointer,
    a_data: Pointer,
    a_scales: Pointer,
    a_late: Pointer,
    a_form: Pointer,
    b_data: Pointer,
    b_scales: Pointer,
    b_late: Pointer,
    b_form: Pointer,
    runs: Pointer,
    out: Pointer,
    tile: Tile,
    m: int,
    n: int,
    k: int,
    length: int,
    a_row_bytes: int,
    a_blocks: int,
    a_log2_block: int,
    a_late_blocks: int,
    a_late_block: int,
    b_row_bytes: int,
    b_blocks: int,
    b_log2_block: int,
    b_late_blocks: int,
    b_late_block: int,
    rows_per_task: int,
    columns_per_task: int,
    most_segments: int,
    tries_integers: int,
    trusts_floats: int,
    out_kind: int,
    itemsize: int,
    epilogue: int,
) -> None:
    """`length` is K without its padding, and `most_segments` is 0 if there are no late scales."""
    parts = partition(scratch, scratch_sizes(rows_per_task, columns_per_task, most_segments, tile))
    row_task, column_task = divmod(task, (n + columns_per_task - 1) // columns_per_task)
    run, first_col = runs + row_task * RUN_FIELDS, column_task * columns_per_task
    a_rows = Rows(a_data, a_scales, a_row_bytes, a_blocks, 1 << a_log2_block >> 1)
    b_rows = Rows(b_data, b_scales, b_row_bytes, b_blocks, 1 << b_log2_block >> 1)
    a_operand = Operand(a_rows, a_form, a_log2_block, a_late, a_late_blocks, a_late_block)
    b_operand = Operand(b_rows, b_form, b_log2_block, b_late, b_late_blocks, b_late_block)
    a_operand = row_of(a_operand, read(run, A_ROW))
    b_operand = row_of(b_operand, read(run, B_ROW) + first_col)
    a = side_in(parts, 0, a_operand, read(run, ROWS), tile)
    b = side_in(parts, rows_per_task, b_operand, min(columns_per_task, n - first_col), tile)
    batch = read(run, BATCH)
    output = Output(
        out + batch * m * n * itemsize, n * itemsize, out_kind, itemsize, batch, epilogue
    )

    chunk = 0
    if tries_integers:
        largest = find_bases(a.bases, a.units, a.operand, a.length)
        chunk = integer_chunk(largest * find_bases(b.bases, b.units, b.operand, b.length), tile)
    in_integers, chunk = chunk > 0, chunk or tile.float_chunk

    sums, stops = sums_in(parts, columns_per_task, tile), cast(parts.stops, "int64")
    whole_rows, additions = a.length + -a.length % tile.rows, 0
    _clear(sums.high, whole_rows * sums.pitch)
    _clear(sums.low, whole_rows * sums.pitch if most_segments else 0)
    for first in range(0, k, chunk):
        count = min(chunk, k - first)
        last = min(first + count, length) if most_segments else first
        found = find_segments(stops, first, last, a_late_block, b_late_block)
        segments = Segments(found, stops, rows_per_task + columns_per_task, parts.totals)
        additions += found
        gather_scales(a.scales, a.operand, a.length, whole_rows, first, segments)
        gather_scales(b.scales, b.operand, b.length, columns_per_task, first, segments)
        _decode(parts.a_chunk, a, (0, whole_rows), first, count, k, in_integers, tile)
        for col in range(0, b.length, tile.columns):
            _decode(parts.b_chunk, b, (col, col + tile.columns), first, count, k, in_integers, tile)
            if most_segments:
                scales = a.scales, b.scales + col
                _add_scaled_tiles(
                    sums_from(sums, 0, col), parts, whole_rows, scales, segments, tile
                )
            else:
                _add_tiles(sums.high + col, sums.pitch, parts, whole_rows, count, in_integers, tile)

    exact_reach, to_odd = EXACT_REACH * trusts_floats, rounds_again(output)
    if not in_integers and (_measure(a, tile) * _measure(b, tile) > exact_reach or most_segments):
        _clear(sums.low, 0 if most_segments else whole_rows * sums.pitch)
        if settle(sums, a.measures, b.measures, a.length, b.length, additions, exact_reach, to_odd):
            for col in range(b.length):
                column = sums_from(sums, 0, col)
                _sum_again(column, a, row_of(b.operand, col), parts, k, length, to_odd, tile)

    spare, totals = by_steps(parts.spare, tile), by_steps(parts.sums, tile)
    for row in range(a.length):
        for col in range(0, b.length, STEP):
            values = load(totals, row * sums.pitch + col) * load(by_steps(b.units, tile), col)
            values = where(values == values, values * read(a.units, row), math.nan)
            columns = min(STEP, b.length - col)
            store_sums(output, read(run, OUTPUT_ROW) + row, first_col + col, columns, values, spare)
