"""Three exact ways to add products to a tile's sums, from the cheapest to the widest.

The first takes a whole chunk, and the others one subgroup's `dots`.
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
    read,
    stack,
    store,
    write,
)
from .layout import MULTIPLIER_ROW, QUADS, START_ROW, Tile, by_tiles

LIMBS = 17
"""Base-2^32 digits of a wide sum: two shifts of up to 254, and 144 K below 2^32."""


class Chunk(NamedTuple):
    """The packed operands of one tile, for a run of subgroups."""

    a: Pointer
    a_shifts: Pointer
    b: Pointer
    b_shifts: Pointer
    subgroups: int
    log2_per_group: int


def _unfinished_dots(chunk: Chunk, subgroup: Scalar, rows: int, tile: Tile) -> list[Vector]:
    """A subgroup's dot products for each row, as `ByteDot.finish` takes them."""
    a = chunk.a + (subgroup >> chunk.log2_per_group) * tile.a_words
    b = chunk.b + subgroup * tile.b_words
    sums = [load(b, START_ROW * tile.columns)] * rows
    for quad in range(QUADS):
        columns = load(b, quad * tile.columns)
        for row in range(rows):
            same_in_each_lane = columns.like(load(a, row * QUADS + quad).lane(0))
            sums[row] = tile.dot.add(sums[row], same_in_each_lane, columns)
    return sums


@inline
def dots(chunk: Chunk, subgroup: Scalar, tile: Tile) -> Vector:
    sums = stack(_unfinished_dots(chunk, subgroup, tile.rows, tile))
    return tile.dot.finish(sums, tile.dot.multiplier(sums.like(0)))


@inline
def add_shifted_dots(totals: Vector, chunk: Chunk, subgroup: Scalar, tile: Tile) -> Vector:
    """With both shifts applied, for as many rows as `totals` has."""
    sums = _unfinished_dots(chunk, subgroup, len(totals.registers) // tile.registers, tile)
    multiplier = load(chunk.b + subgroup * tile.b_words, MULTIPLIER_ROW * tile.columns)
    a_shifts, rows = chunk.a_shifts + subgroup * tile.rows, []
    for row, each in enumerate(sums):
        # A shift by a vector is one operation, and one by a scalar is two.
        shift = opaque(load(a_shifts, row).lane(0).splat(each.lanes))
        rows.append(tile.dot.finish(each, multiplier) << shift)
    return totals + stack(rows)


@compiled
def accumulate_int32(sums: Pointer, chunk: Chunk, period: int, tile: Tile) -> None:
    """In registers for `period` subgroups, and then into as many rows as a step of `sums` is."""
    for first in range(0, chunk.subgroups, period):
        totals = full(cast(sums, "int32"), 0)
        for subgroup in range(first, min(first + period, chunk.subgroups)):
            totals = add_shifted_dots(totals, chunk, subgroup, tile)
        store(sums, 0, load(sums, 0) + astype(totals, "float64"))


@inline
def accumulate_float64(
    sums: Pointer, products: Vector, chunk: Chunk, subgroup: Scalar, tile: Tile
) -> None:
    """B's shift becomes a power of two, and A's is added to its exponent."""
    registers = products.split()
    a_shifts = chunk.a_shifts + subgroup * tile.rows
    b_factors = power_of_two(load(chunk.b_shifts, subgroup * tile.columns))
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
    b_shifts = chunk.b_shifts + subgroup * tile.columns
    for row in range(tile.rows):
        for col in range(tile.columns):
            shift = read(a_shifts, row) + read(b_shifts, col)
            at = (row * tile.columns + col) * LIMBS + (shift >> 5)
            product = read(kept, row * tile.columns + col)
            write(limbs, at, read(limbs, at) + (product << (shift & 31)))
