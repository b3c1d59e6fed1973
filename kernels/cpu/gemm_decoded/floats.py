"""Rows as float64, and the reach that tells whether their dot products are exact."""

import math

from ..codec.elements import Fields, decode, load_codes
from ..simd import (
    Pointer,
    Scalar,
    Vector,
    cast,
    compiled,
    full,
    inline,
    load,
    minimum,
    power_of_two,
    read,
    reduce_min,
    reduce_sum,
    step_of,
    store,
    subroutine,
    where,
    write,
)
from .forms import (
    BYTES,
    DIGITS,
    FACTORS,
    FIELDS,
    FLOAT16,
    INTEGERS,
    LAST_PLACE,
    NIBBLES,
    STEP,
    STORAGE,
    Operand,
)
from .tiles import Tile

EXACT_REACH = 2.0**53 * (1 - 2.0**-20)
"""For the product of two reaches. The margin covers the rounding of the norms."""
SURVEY_BYTES = 2 * STEP * 8
"""A row's *survey* is a step of sums of squares, and one of the least squares that are not zero."""


@inline
def by_steps(memory: Pointer, tile: Tile) -> Pointer:
    return memory.cast("float64", tile.float_lanes, STEP // tile.float_lanes)


@inline
def _fields(form: Pointer) -> Fields:
    return Fields(*(read(form, FIELDS + index) for index in range(len(Fields._fields))))


@inline
def _small(data: Pointer, at: Scalar, per_byte: int, fields: Fields, tile: Tile) -> Vector:
    return decode(load_codes(data, at, STEP, per_byte), fields, tile.dot.isa)


@inline
def _halves(data: Pointer, at: Scalar, dtype: str, tile: Tile) -> Vector:
    return load(data.cast(dtype, STEP).with_access(isa=tile.dot.isa), at)


@inline
def _integers(data: Pointer, at: Scalar) -> Vector:
    return load(data.cast("int8", STEP), at).astype("float32")


@inline
def _store_step(out: Pointer, at: Scalar, values: Vector, factor: Scalar) -> None:
    store(out.cast("float64", STEP), at, values.astype("float64") * factor)


@subroutine
def decode_floats(out: Pointer, row: Operand, first: int, count: int, tile: Tile) -> None:
    """`count` elements from `first`."""
    data, scales, fields = row.rows.data, row.rows.scales, _fields(row.form)
    factors, is_fine = cast(row.form + FACTORS, "float64"), 1 << row.log2_block < STEP
    storage = read(row.form, STORAGE)
    for at in range(first, first + count, STEP):
        if storage == NIBBLES:
            values = _small(data, at, 2, fields, tile)
        elif storage == BYTES:
            values = _small(data, at, 1, fields, tile)
        elif storage == INTEGERS:
            values = _integers(data, at)
        elif storage == FLOAT16:
            values = _halves(data, at, "float16", tile)
        else:
            values = _halves(data, at, "bfloat16", tile)
        factor = 1.0 if is_fine else read(factors, read(scales, at >> row.log2_block))
        _store_step(out, at - first, values, factor)
    floats = cast(out, "float64")
    for at in range(count if is_fine else 0):
        factor = read(factors, read(scales, (first + at) >> row.log2_block))
        write(floats, at, read(floats, at) * factor)


@subroutine
def survey_chunk(survey: Pointer, decoded: Pointer, count: int, is_first: bool, tile: Tile) -> None:
    kept, values = by_steps(survey, tile), by_steps(decoded, tile)
    total = full(kept, 0) if is_first else load(kept, 0)
    least = full(kept, math.inf) if is_first else load(kept, STEP)
    for at in range(0, count, step_of(values)):
        squares = load(values, at) * load(values, at)
        total += squares
        least = where(squares > 0, minimum(squares, least), least)
    store(kept, 0, total)
    store(kept, STEP, least)


@inline
def exponent_of(value: Scalar) -> Scalar:
    """Of a positive, normal float64."""
    return (value.view("int64") >> 52) - 1023


@compiled
def norm_and_reach(survey: Pointer, operand: Operand, tile: Tile) -> tuple[float, float]:
    """0 for a row with inf or NaN: no sum can overflow, so float64 has its outputs right."""
    total = reduce_sum(load(by_steps(survey, tile), 0))
    if not 0 < total < math.inf:
        return 0.0, 0.0
    least, norm = exponent_of(reduce_min(load(by_steps(survey, tile), STEP))) >> 1, math.sqrt(total)
    place = least + 1 - read(operand.form, DIGITS)
    if operand.late_blocks:  # Its values are bare elements.
        place = max(place, read(operand.form, LAST_PLACE))
    return norm, norm * power_of_two(-place)
