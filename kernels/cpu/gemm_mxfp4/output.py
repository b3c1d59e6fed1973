"""Scale a tile's integer sums, and store them."""

import math
from functools import reduce
from typing import NamedTuple

from workbench.formats.scales import NAN_SCALE, SCALE_BIAS

from ..gemm_shared.output import OUTPUTS, Output, store_sums
from ..simd import (
    Pointer,
    Scalar,
    Vector,
    any_lane,
    compiled,
    inline,
    load,
    maximum,
    minimum,
    power_of_two,
    read,
    stack,
    store,
    where,
)
from .layout import Tile, by_rows

# Between these, an int32 times two units is a normal float32, or 0.
_LOWEST_BASE, _HIGHEST_BASE = SCALE_BIAS + 1 - 63, SCALE_BIAS + 1 + 48


@inline
def unit_of(base: Scalar) -> Vector:
    """The worth of an integer 1 at a row's base: half its scale."""
    return where(base < NAN_SCALE, power_of_two(base - SCALE_BIAS - 1), math.nan)


class Place(NamedTuple):
    """The part of the output that a tile covers."""

    row: int
    rows: int
    col: int
    columns: int


@inline
def corner_of(out: Output, place: Place) -> Pointer:
    return out.start + (place.row * out.row_bytes + place.col * out.itemsize)


@inline
def _staging(spare: Pointer, tile: Tile) -> Pointer:
    return by_rows(spare, "float64", tile).with_access(isa=tile.dot.isa)


@compiled
def store_tile(
    out: Output,
    place: Place,
    sums: Pointer,
    a_bases: Pointer,
    column_units: Pointer,
    spare: Pointer,
    tile: Tile,
) -> None:
    for row in range(place.rows):
        values = load(sums, row * tile.columns) * load(column_units, 0)
        values *= unit_of(read(a_bases, row))
        store_sums(out, place.row + row, place.col, place.columns, values, _staging(spare, tile))


@inline
def is_plain_panel(out: Output, columns: Scalar, b_bases: Pointer, tile: Tile) -> Scalar:
    """Whether, as far as B and the output go, `store_plain_tile` may stand in for `store_tile`."""
    bases = load(b_bases, 0)
    is_extreme = any_lane((bases < _LOWEST_BASE) | (bases > _HIGHEST_BASE))
    is_float32 = (out.kind == OUTPUTS.index("float32")) & (out.epilogue == 0)
    return is_float32 & (columns == tile.columns) & ~is_extreme


@inline
def are_plain_rows(a_bases: Pointer, tile: Tile) -> Scalar:
    bases = [read(a_bases, row) for row in range(tile.rows)]
    return (reduce(minimum, bases) >= _LOWEST_BASE) & (reduce(maximum, bases) <= _HIGHEST_BASE)


@inline
def store_plain_tile(
    out: Output, place: Place, totals: Vector, a_bases: Pointer, b_bases: Pointer, tile: Tile
) -> None:
    """A whole tile, straight from int32. The conversion rounds once, and the units are exact."""

    def unit(base: Vector) -> Vector:
        return (base.astype("int32") - 1 << 23).view("float32")

    registers, column_units = totals.astype("float32").split(), unit(load(b_bases, 0))
    for row in range(tile.rows):
        sums = stack(registers[row * tile.registers :][: tile.registers])
        target = by_rows(corner_of(out, place) + row * out.row_bytes, "float32", tile)
        store(target, 0, sums * column_units * unit(read(a_bases, row)))
