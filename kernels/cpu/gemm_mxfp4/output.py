"""Scale a tile's integer sums, and store them."""

import math
from typing import NamedTuple

from workbench.formats.scales import NAN_SCALE, SCALE_BIAS

from ..gemm_shared.output import Output, store_sums
from ..simd import Pointer, Scalar, Vector, compiled, inline, load, power_of_two, read, where
from .layout import Tile, by_rows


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
