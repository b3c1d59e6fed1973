"""The product for a few rows of A, where packing B would cost more than multiplying it.

B is read once, as it lies, with K along the lanes: a *step* is one register of a row's bytes, and
four lanes share a block of 32. Here B's bytes are the unsigned ones. For each step, A has

    | low nibbles' bytes | high nibbles' bytes | start of the sum | shifts |

A row's last step steps back to end with the row, and A is 0 in the lanes that it repeats.
"""

from typing import Any, NamedTuple

from ..gemm_shared.output import Output, rounds_again
from ..gemm_shared.ranges import Rows, from_row, scale_range, shift_of
from ..gemm_shared.wide import wide_to_float
from ..runtime import partition
from ..simd import (
    Pointer,
    Scalar,
    Vector,
    astype,
    cast,
    compiled,
    full,
    inline,
    lane_index,
    load,
    prefetch,
    read,
    reduce_sum,
    step_of,
    store,
    where,
    write,
)
from .accumulators import LIMBS
from .layout import EACH_BYTE, GROUP_BYTES, Tile, by_rows
from .output import Place, store_tile, unit_of
from .packing import quads_of
from .strips import read_strip

_LOW, _HIGH, _START, _SHIFTS, _PARTS = range(5)
_LANES_PER_BLOCK = GROUP_BYTES // 4
_PREFETCH_BYTES = 2048


class Scratch(NamedTuple):
    packed_a: Any
    column_units: Any
    spare: Any
    sums: Any
    limbs: Any
    a_bases: Any
    a_spreads: Any


@inline
def scratch_sizes(rows: Scalar, steps: Scalar, tile: Tile) -> Scratch:
    return Scratch(
        packed_a=rows * steps * (_PARTS * tile.dot.lanes * 4),
        column_units=tile.columns * 8,
        spare=tile.columns * 8,
        sums=rows * (tile.columns * 8),
        limbs=LIMBS * 8,
        a_bases=rows,
        a_spreads=rows,
    )


@inline
def _by_registers(memory: Pointer, tile: Tile) -> Pointer:
    return memory.cast("int32", tile.dot.lanes)


def _words(row: Rows, lane: Scalar, tile: Tile) -> Vector:
    return load(_by_registers(row.data, tile), lane)


def _scale_bytes(row: Rows, lane: Scalar, model: Vector) -> Vector:
    """Each lane's scale, in its lowest byte."""
    blocks = model.lanes // _LANES_PER_BLOCK
    word = load((row.scales + (lane >> 2)).cast(f"uint{8 * blocks}"), 0).lane(0)
    return model.like(word) >> [8 * (at // _LANES_PER_BLOCK) for at in range(model.lanes)]


@inline
def _pack_step(
    packed: Pointer, row: Rows, lane: Scalar, repeats: Scalar, base: Scalar, tile: Tile
) -> None:
    words = where(lane_index(packed) >= repeats, _words(row, lane, tile), 0)
    excess = words.like(0)
    for part, quad in zip((_LOW, _HIGH), quads_of(words, -1, tile), strict=True):
        store(packed, part * words.lanes, quad)
        excess = tile.dot.add(excess, quad.like(tile.largest * EACH_BYTE), quad)
    store(packed, _START * words.lanes, tile.dot.negate(excess))
    shifts = shift_of(_scale_bytes(row, lane, words) & 255, words.like(base))
    store(packed, _SHIFTS * words.lanes, shifts)


@inline
def _dots(packed: Pointer, column: Rows, lane: Scalar, tile: Tile) -> Vector:
    words = _words(column, lane, tile)
    sums = load(packed, _START * words.lanes)
    for part, quad in zip((_LOW, _HIGH), quads_of(words, -1, tile, tile.largest), strict=True):
        sums = tile.dot.add(sums, quad, load(packed, part * words.lanes))
    return tile.dot.finish(sums, tile.dot.multiplier(sums.like(0)))


@inline
def _narrow_shifts(packed: Pointer, column: Rows, lane: Scalar, base: Scalar) -> Vector:
    """Right where they are below 32 and the block counts; any shift of 0 is 0."""
    a_shifts = load(packed, _SHIFTS * packed.access.lanes)
    shifts: Vector = _scale_bytes(column, lane, a_shifts) + a_shifts - base
    return shifts & 31


@compiled
def _sum_in_int32(packed: Pointer, column: Rows, base: int, tile: Tile) -> float:
    lanes, totals = step_of(packed), full(packed, 0)
    for lane in range(0, column.row_bytes >> 2, lanes):
        at, step = min(lane, (column.row_bytes >> 2) - lanes), packed + lane * _PARTS
        prefetch(column.data, 4 * lane + _PREFETCH_BYTES)
        totals += _dots(step, column, at, tile) << _narrow_shifts(step, column, at, base)
    return float(reduce_sum(astype(totals, "int64")))


@compiled
def _sum_in_limbs(
    limbs: Pointer, spare: Pointer, packed: Pointer, column: Rows, base: int, tile: Tile
) -> None:
    lanes, kept = step_of(packed), _by_registers(spare, tile)
    for limb in range(LIMBS):
        write(limbs, limb, 0)
    for lane in range(0, column.row_bytes >> 2, lanes):
        at, step = min(lane, (column.row_bytes >> 2) - lanes), packed + lane * _PARTS
        store(kept, 0, _dots(step, column, at, tile))
        for first in range(0, lanes, _LANES_PER_BLOCK):
            product = 0
            for each in range(_LANES_PER_BLOCK):
                product += read(kept, first + each)
            shift = shift_of(read(column.scales, (at + first) >> 2), base)
            shift += read(step, _SHIFTS * lanes + first)
            write(limbs, shift >> 5, read(limbs, shift >> 5) + (product << (shift & 31)))


def multiply_thin(
    task: int,
    scratch: Pointer,
    a_data: Pointer,
    a_scales: Pointer,
    b_data: Pointer,
    b_scales: Pointer,
    strips: Pointer,
    out: Pointer,
    tile: Tile,
    m: int,
    n: int,
    blocks: int,
    columns_per_task: int,
    int32_spread: int,
    out_kind: int,
    itemsize: int,
    epilogue: int,
) -> None:
    """Blocks have 32 elements, and a row fills a register. A lane's sum fits int32 up to a spread
    of `int32_spread`."""
    lanes, words = step_of(_by_registers(scratch, tile)), blocks * _LANES_PER_BLOCK
    steps = (words + lanes - 1) // lanes
    which, column_task = divmod(task, (n + columns_per_task - 1) // columns_per_task)
    strip = read_strip(strips, which)
    rows, batch = strip.rows, strip.batch
    parts = partition(scratch, scratch_sizes(rows, steps, tile))
    packed_a, limbs = _by_registers(parts.packed_a, tile), cast(parts.limbs, "int64")
    sums = by_rows(parts.sums, "float64", tile)
    column_units = by_rows(parts.column_units, "float64", tile)
    a = Rows(a_data, a_scales, blocks * GROUP_BYTES, blocks, GROUP_BYTES)
    b = Rows(b_data, b_scales, blocks * GROUP_BYTES, blocks, GROUP_BYTES)
    output = Output(
        out + batch * m * n * itemsize, n * itemsize, out_kind, itemsize, batch, epilogue
    )

    for row in range(rows):
        source = from_row(a, strip.a_row + row)
        base, spread = scale_range(source, 0)
        write(parts.a_bases, row, base)
        write(parts.a_spreads, row, spread)
        for lane in range(0, words, lanes):
            at, target = min(lane, words - lanes), packed_a + (row * steps * lanes + lane) * _PARTS
            _pack_step(target, source, at, lane - at, base, tile)

    first_col = column_task * columns_per_task
    for col in range(first_col, min(first_col + columns_per_task, n), tile.columns):
        place = Place(strip.out_row, rows, col, min(tile.columns, n - col))
        for index in range(place.columns):
            column = from_row(b, strip.b_matrix * n + col + index)
            prefetch(column.scales, 2 * blocks)
            base, spread = scale_range(column, 0)
            write(column_units, index, unit_of(base))
            for row in range(rows):
                packed = packed_a + row * steps * lanes * _PARTS
                if spread + read(parts.a_spreads, row) <= int32_spread:
                    total = _sum_in_int32(packed, column, base, tile)
                else:
                    _sum_in_limbs(limbs, parts.spare, packed, column, base, tile)
                    total = wide_to_float(limbs, LIMBS, rounds_again(output))
                write(sums, row * tile.columns + index, total)
        store_tile(output, place, sums, parts.a_bases, column_units, parts.spare, tile)
