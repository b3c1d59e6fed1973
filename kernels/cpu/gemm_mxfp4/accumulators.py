"""Four exact ways to add products to a tile's sums, from the cheapest to the widest.

The first two take a whole chunk, and the others one subgroup's `dots`.
The sums need log2(144 K + 1) bits, plus the spreads of the tile's rows and of its columns.
"""

from typing import NamedTuple

from ..simd import (
    Pointer,
    Scalar,
    Vector,
    astype,
    cast,
    compiled,
    full,
    inline,
    load,
    multiply_add,
    opaque,
    power_of_two,
    prefetch,
    read,
    stack,
    store,
    write,
)
from .layout import MULTIPLIER_ROW, QUADS, START_ROW, Tile, by_shifted_rows, by_tiles
from .packing import PackedB

LIMBS = 17
"""Base-2^32 digits of a wide sum: two shifts of up to 254, and 144 K below 2^32."""
_PREFETCH_GROUPS = 8


class Chunk(NamedTuple):
    """The packed operands of one tile, for a run of subgroups."""

    a: Pointer
    a_shifts: Pointer
    b: PackedB
    subgroups: int
    log2_per_group: int


def _b_row(chunk: Chunk, subgroup: Scalar, row: int, tile: Tile) -> Vector:
    return load(chunk.b.subgroups + subgroup * tile.b_words, row * tile.columns)


def _add_quads(sums: list[Vector], chunk: Chunk, subgroup: Scalar, tile: Tile) -> list[Vector]:
    """Add a subgroup's byte products to each row's sums."""
    a = chunk.a + (subgroup >> chunk.log2_per_group) * tile.a_words
    for quad in range(QUADS):
        columns = _b_row(chunk, subgroup, quad, tile)
        sums = [
            tile.dot.add(each, columns.like(load(a, row * QUADS + quad).lane(0)), columns)
            for row, each in enumerate(sums)
        ]
    return sums


def _unfinished_dots(chunk: Chunk, subgroup: Scalar, rows: int, tile: Tile) -> list[Vector]:
    """A subgroup's dot products for each row, as `ByteDot.finish` takes them."""
    return _add_quads([_b_row(chunk, subgroup, START_ROW, tile)] * rows, chunk, subgroup, tile)


@inline
def dots(chunk: Chunk, subgroup: Scalar, tile: Tile) -> Vector:
    sums = stack(_unfinished_dots(chunk, subgroup, tile.rows, tile))
    return tile.dot.finish(sums, tile.dot.multiplier(sums.like(0)))


@inline
def _with_start(totals: Vector, chunk: Chunk, tile: Tile) -> Vector:
    return totals + stack([load(chunk.b.start, 0)] * tile.rows)


@inline
def _add_folded_dots(
    totals: Vector, chunk: Chunk, subgroup: Scalar, tile: Tile, from_starts: bool
) -> Vector:
    prefetch(chunk.a.cast("int32", tile.a_words), (subgroup + _PREFETCH_GROUPS) * tile.a_words)
    if tile.b_fold:
        registers, starts = totals.split(), range(0, len(totals.registers), tile.registers)
        rows = [stack(registers[start : start + tile.registers]) for start in starts]
        return stack(_add_quads(rows, chunk, subgroup, tile))
    start = _b_row(chunk, subgroup, START_ROW, tile)
    sums = _add_quads([start if from_starts else start.like(0)] * tile.rows, chunk, subgroup, tile)
    multiplier = _b_row(chunk, subgroup, MULTIPLIER_ROW, tile)
    return totals + stack([tile.dot.finish(each, multiplier) for each in sums])


@compiled
def accumulate_folded(totals: Vector, chunk: Chunk, needs_starts: bool, tile: Tile) -> Vector:
    """For a folded tile of A, and a folded panel of B where the CPU has them. All is in int32,
    which may wrap on the way to a sum that fits. Unless an int16 would overflow without its start,
    the starts of the whole chunk are added at once."""
    if needs_starts:
        for subgroup in range(chunk.subgroups):
            totals = _add_folded_dots(totals, chunk, subgroup, tile, True)
    else:
        totals = _with_start(totals, chunk, tile)
        for subgroup in range(chunk.subgroups):
            totals = _add_folded_dots(totals, chunk, subgroup, tile, False)
    return totals


@inline
def _add_shifted_dots(totals: Vector, chunk: Chunk, subgroup: Scalar, tile: Tile) -> Vector:
    sums = _unfinished_dots(chunk, subgroup, tile.shifted_rows, tile)
    multiplier = _b_row(chunk, subgroup, MULTIPLIER_ROW, tile)
    a_shifts, rows = chunk.a_shifts + subgroup * tile.rows, []
    for row, each in enumerate(sums):
        # A shift by a vector is one operation, and one by a scalar is two.
        shift = opaque(load(a_shifts, row).lane(0).splat(each.lanes))
        rows.append(tile.dot.finish(each, multiplier) << shift)
    return totals + stack(rows)


@inline
def _from_row(chunk: Chunk, row: Scalar) -> Chunk:
    return chunk._replace(a=chunk.a + row * QUADS, a_shifts=chunk.a_shifts + row)


@compiled
def accumulate_int32(sums: Pointer, chunk: Chunk, period: int, tile: Tile) -> None:
    """In registers for `period` subgroups, and then into the float64 `sums`."""
    for row in range(0, tile.rows, tile.shifted_rows):
        part, part_sums = _from_row(chunk, row), by_shifted_rows(sums + row * tile.columns, tile)
        for first in range(0, chunk.subgroups, period):
            totals = full(cast(part_sums, "int32"), 0)
            for subgroup in range(first, min(first + period, chunk.subgroups)):
                totals = _add_shifted_dots(totals, part, subgroup, tile)
            store(part_sums, 0, load(part_sums, 0) + astype(totals, "float64"))


@inline
def accumulate_float64(
    sums: Pointer, products: Vector, chunk: Chunk, subgroup: Scalar, tile: Tile
) -> None:
    """B's shift becomes a power of two, and A's is added to its exponent."""
    registers = products.split()
    a_shifts = chunk.a_shifts + subgroup * tile.rows
    b_factors = power_of_two(load(chunk.b.shifts, subgroup * tile.columns))
    for row in range(tile.rows):
        factors = (b_factors.view("int64") + (read(a_shifts, row) << 52)).view("float64")
        terms = stack(registers[row * tile.registers :][: tile.registers]).astype("float64")
        at = row * tile.columns
        store(sums, at, multiply_add(terms, factors, load(sums, at)))


@compiled
def accumulate_wide(
    limbs: Pointer, spare: Pointer, products: Vector, chunk: Chunk, subgroup: int, tile: Tile
) -> None:
    """Each product goes to the limb that its shift names. Carries wait until the end."""
    kept = by_tiles(spare, "int32", tile)
    store(kept, 0, products)
    a_shifts = chunk.a_shifts + subgroup * tile.rows
    b_shifts = chunk.b.shifts + subgroup * tile.columns
    for row in range(tile.rows):
        for col in range(tile.columns):
            shift = read(a_shifts, row) + read(b_shifts, col)
            at = (row * tile.columns + col) * LIMBS + (shift >> 5)
            product = read(kept, row * tile.columns + col)
            write(limbs, at, read(limbs, at) + (product << (shift & 31)))
