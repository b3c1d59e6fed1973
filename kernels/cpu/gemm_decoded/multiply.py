"""The kernel. A task is a run of A's rows by a run of B's.

For each chunk it decodes all its rows of A, which stay in L2. It decodes B a tile's columns at a
time, into L1, and multiplies those by every tile of rows.
"""

import math
from typing import Any, NamedTuple

from ..gemm_shared.output import Output, rounds_again, store_sums
from ..gemm_shared.ranges import Rows
from ..runtime import partition
from ..simd import (
    CACHE_LINE_BYTES,
    Pointer,
    Scalar,
    cast,
    compiled,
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
from .floats import EXACT_REACH, SURVEY_BYTES, by_steps, decode_floats, reach_of, survey_chunk
from .forms import STEP, Operand, row_of
from .integers import decode_integers, find_bases, integer_chunk
from .tiles import Tile, add_tile, as_floats, as_pairs
from .wide import LIMBS, add_exactly, rounded_sum


class Scratch(NamedTuple):
    """`rows` of A come first, and then the columns, wherever both have an entry."""

    a_chunk: Any
    b_chunk: Any
    sums: Any
    surveys: Any
    units: Any
    reaches: Any
    limbs: Any
    spare: Any
    bases: Any


@inline
def scratch_sizes(rows: Scalar, columns: Scalar, tile: Tile) -> Scratch:
    """Both counts are whole tiles, and `columns` whole registers too. A row's last step of outputs
    reads past its sums and units."""
    return Scratch(
        a_chunk=rows * tile.pitch,
        b_chunk=tile.columns * tile.pitch,
        sums=(rows * _sums_pitch(columns, tile) + STEP) * 8,
        surveys=(rows + columns) * SURVEY_BYTES,
        units=(rows + columns + STEP) * 8,
        reaches=(rows + columns) * 8,
        limbs=rows * LIMBS * 8,
        spare=STEP * 8,
        bases=rows + columns,
    )


@inline
def _sums_pitch(columns: Scalar, tile: Tile) -> Scalar:
    return columns + tile.float_lanes


class Side(NamedTuple):
    """A task's rows of one operand, with its entries in the scratch."""

    operand: Operand
    length: int
    bases: Pointer
    units: Pointer
    surveys: Pointer
    reaches: Pointer


@inline
def _side(operand: Operand, length: Scalar, parts: Scratch, first: Scalar) -> Side:
    units, reaches = (part.cast("float64") + first for part in (parts.units, parts.reaches))
    surveys = parts.surveys + first * SURVEY_BYTES
    return Side(operand, length, parts.bases + first, units, surveys, reaches)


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
def _find_reaches(side: Side, tile: Tile) -> float:
    """Returns the largest."""
    largest = 0.0
    for row in range(side.length):
        reach = reach_of(side.surveys + row * SURVEY_BYTES, side.operand, tile)
        write(side.reaches, row, reach)
        write(side.units, row, 1.0)
        largest = max(largest, reach)
    return largest


@compiled
def _sum_again(
    sums: Pointer,
    pitch: int,
    a: Side,
    b_row: Operand,
    limit: float,
    parts: Scratch,
    k: int,
    to_odd: int,
    tile: Tile,
) -> None:
    """One column's outputs, where the row's reach is over `limit`."""
    limbs = cast(parts.limbs, "int64")
    for at in range(a.length * LIMBS):
        write(limbs, at, 0)
    for first in range(0, k, tile.float_chunk):
        count = min(tile.float_chunk, k - first)
        decode_floats(parts.b_chunk, b_row, first, count, tile)
        for row in range(a.length):
            if read(a.reaches, row) > limit:
                decode_floats(parts.a_chunk, row_of(a.operand, row), first, count, tile)
                add_exactly(limbs + row * LIMBS, parts.a_chunk, parts.b_chunk, count, tile)
    for row in range(a.length):
        if read(a.reaches, row) > limit:
            write(sums, row * pitch, rounded_sum(limbs + row * LIMBS, to_odd))


def multiply(
    task: int,
    scratch: Pointer,
    a_data: Pointer,
    a_scales: Pointer,
    a_form: Pointer,
    b_data: Pointer,
    b_scales: Pointer,
    b_form: Pointer,
    batch_pairs: Pointer,
    out: Pointer,
    tile: Tile,
    m: int,
    n: int,
    k: int,
    a_row_bytes: int,
    a_blocks: int,
    a_log2_block: int,
    b_row_bytes: int,
    b_blocks: int,
    b_log2_block: int,
    rows_per_task: int,
    columns_per_task: int,
    tries_integers: int,
    trusts_floats: int,
    out_kind: int,
    itemsize: int,
    epilogue: int,
) -> None:
    parts = partition(scratch, scratch_sizes(rows_per_task, columns_per_task, tile))
    row_task, column_task = divmod(task, (n + columns_per_task - 1) // columns_per_task)
    batch, row_task = divmod(row_task, (m + rows_per_task - 1) // rows_per_task)
    first_row, first_col = row_task * rows_per_task, column_task * columns_per_task
    a_rows = Rows(a_data, a_scales, a_row_bytes, a_blocks, 1 << a_log2_block >> 1)
    b_rows = Rows(b_data, b_scales, b_row_bytes, b_blocks, 1 << b_log2_block >> 1)
    a_start = read(batch_pairs, 2 * batch) * m + first_row
    b_start = read(batch_pairs, 2 * batch + 1) * n + first_col
    a_operand = row_of(Operand(a_rows, a_form, a_log2_block), a_start)
    b_operand = row_of(Operand(b_rows, b_form, b_log2_block), b_start)
    a = _side(a_operand, min(rows_per_task, m - first_row), parts, 0)
    b = _side(b_operand, min(columns_per_task, n - first_col), parts, rows_per_task)
    output = Output(
        out + batch * m * n * itemsize, n * itemsize, out_kind, itemsize, batch, epilogue
    )

    chunk = 0
    if tries_integers:
        largest = find_bases(a.bases, a.units, a.operand, a.length)
        chunk = integer_chunk(largest * find_bases(b.bases, b.units, b.operand, b.length), tile)
    in_integers, chunk = chunk > 0, chunk or tile.float_chunk

    sums, pitch = as_floats(parts.sums, tile), _sums_pitch(columns_per_task, tile)
    whole_rows = a.length + -a.length % tile.rows
    for at in range(0, whole_rows * pitch, step_of(sums)):
        store(sums, at, full(sums, 0))
    for first in range(0, k, chunk):
        count = min(chunk, k - first)
        _decode(parts.a_chunk, a, (0, whole_rows), first, count, k, in_integers, tile)
        for col in range(0, b.length, tile.columns):
            _decode(parts.b_chunk, b, (col, col + tile.columns), first, count, k, in_integers, tile)
            _add_tiles(sums + col, pitch, parts, whole_rows, count, in_integers, tile)

    if not in_integers:
        a_reach, to_odd = _find_reaches(a, tile), rounds_again(output)
        _find_reaches(b, tile)
        for col in range(b.length):
            b_reach = read(b.reaches, col)
            limit = EXACT_REACH * trusts_floats / b_reach if b_reach else math.inf
            if a_reach > limit:
                _sum_again(
                    sums + col, pitch, a, row_of(b.operand, col), limit, parts, k, to_odd, tile
                )

    spare, totals = by_steps(parts.spare, tile), by_steps(parts.sums, tile)
    for row in range(a.length):
        for col in range(0, b.length, STEP):
            values = load(totals, row * pitch + col) * load(by_steps(b.units, tile), col)
            values = where(values == values, values * read(a.units, row), math.nan)
            columns = min(STEP, b.length - col)
            store_sums(output, first_row + row, first_col + col, columns, values, spare)
