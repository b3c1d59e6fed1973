"""Round each exact sum once, and store it."""

import math
from typing import NamedTuple

from workbench.formats.scales import NAN_SCALE, SCALE_BIAS

from ..simd import (
    Pointer,
    Scalar,
    Vector,
    compiled,
    copysign,
    inline,
    load,
    maximum,
    minimum,
    power_of_two,
    read,
    store,
    where,
    write,
)
from .accumulators import LIMBS
from .epilogue import apply_epilogue
from .layout import Tile, by_rows

OUTPUTS = ("float64", "float32", "float16", "bfloat16")
_MANTISSA_BITS_AND_MIN_EXPONENT = {"float16": (10, -14), "bfloat16": (7, -126)}


@inline
def unit_of(base: Scalar) -> Vector:
    """The worth of an integer 1 at a row's base: half its scale."""
    return where(base < NAN_SCALE, power_of_two(base - SCALE_BIAS - 1), math.nan)


@inline
def store_rounded(out: Pointer, dtype: str, values: Vector, tile: Tile) -> None:
    if dtype in _MANTISSA_BITS_AND_MIN_EXPONENT:
        # The way to 16 bits leads through float32, so round first, or it would round twice.
        mantissa_bits, min_exponent = _MANTISSA_BITS_AND_MIN_EXPONENT[dtype]
        binade = (abs(values).view("int64") >> 52 << 52).view("float64")
        binade = minimum(maximum(binade, 2.0**min_exponent), 2.0**128)  # or inf - inf gives NaN
        magic = binade * (1.5 * 2.0 ** (52 - mantissa_bits))
        values = copysign(values + magic - magic, values)
        values = where(values == values, values, math.nan)
    target = by_rows(out, dtype, tile).with_access(short_nans=True, isa=tile.dot.isa)
    store(target, 0, values.astype(target.access.compute_dtype))


@compiled
def store_output(out: Pointer, out_kind: int, values: Vector, tile: Tile) -> None:
    """`out_kind` is an index into OUTPUTS, so that one compiled kernel serves them all."""
    if out_kind == 0:
        store_rounded(out, "float64", values, tile)
    elif out_kind == 1:
        store_rounded(out, "float32", values, tile)
    elif out_kind == 2:
        store_rounded(out, "float16", values, tile)
    else:
        store_rounded(out, "bfloat16", values, tile)


class Output(NamedTuple):
    """One matrix of it."""

    start: Pointer
    row_bytes: int
    kind: int
    itemsize: int
    batch: int
    epilogue: int
    """The address of its table, or 0."""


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
def rounds_again(out: Output) -> Scalar:
    """Whether a float64 sum goes straight on to a narrower type."""
    is_direct: Scalar = (out.kind != 0) & (out.epilogue == 0)
    return is_direct.astype("int64")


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
    """A row that is cut short goes through `spare`."""
    is_whole, corner = place.columns == tile.columns, corner_of(out, place)
    for row in range(place.rows):
        values = load(sums, row * tile.columns) * load(column_units, 0)
        values *= unit_of(read(a_bases, row))
        if out.epilogue:
            position = out.batch, place.row + row, place.col, place.columns
            values = apply_epilogue(values, out.epilogue, position, spare, tile)
        row_out = corner + row * out.row_bytes
        store_output(row_out if is_whole else spare, out.kind, values, tile)
        for index in range(0 if is_whole else place.columns * out.itemsize):
            write(row_out, index, read(spare, index))


@inline
def _to_odd(nearest: Scalar, error: Scalar) -> Scalar:
    """Of the two floats around a positive inexact value, the odd one: it rounds again rightly."""
    below = nearest.view("int64") - (error < 0).astype("int64")
    return where(error == 0, nearest, (below | 1).view("float64"))


@compiled
def wide_to_float(limbs: Pointer, to_odd: int) -> float:
    """The sum of `limbs[i] * 2^(32 i)`, rounded to nearest even or to odd. Overwrites them."""
    carry = 0
    for index in range(LIMBS):
        carry = (read(limbs, index) + carry) >> 32
    sign = 1 | carry
    carry = top = 0
    for index in range(LIMBS):
        carry += sign * read(limbs, index)
        write(limbs, index, carry & 0xFFFFFFFF)
        top = index if carry & 0xFFFFFFFF else top
        carry >>= 32

    top = max(top, 2)
    rest = 0
    for index in range(top - 2):
        rest |= read(limbs, index)
    # Two floats hold the top three digits exactly, and a half stands for anything below them.
    middle = read(limbs, top - 1)
    high = (read(limbs, top) << 21 | middle >> 11) * 2.0**43
    low = ((middle & 0x7FF) << 32 | read(limbs, top - 2)) + (0.5 if rest else 0.0)
    value = high + low
    if to_odd:
        value = _to_odd(value, low - (value - high))
    return float(sign * value * power_of_two(32 * (top - 2)))
