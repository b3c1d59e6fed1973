"""A running maximum. That of 16-bit floats is taken on their bits, which spares converting them.

As signed integers, positive floats keep their order and beat negative ones. If all are negative,
the largest is the smallest as an unsigned integer. A NaN may win or be passed over: either way
its row ends as NaN.
"""

import math

from ..simd import (
    Pointer,
    Scalar,
    Vector,
    full,
    inline,
    load,
    maximum,
    minimum,
    one_register,
    reduce_max,
    reduce_min,
    stack,
    where,
    widen,
)


def _as_integers(row: Pointer) -> Pointer:
    return row.with_access(dtype="int16")


@inline
def start_max(row: Pointer) -> Vector:
    if row.access.itemsize > 2:
        return full(one_register(row), -math.inf)
    return stack([full(_as_integers(one_register(row)), start) for start in (-0x8000, -1)])


@inline
def update_max(running_max: Vector, row: Pointer, col: Scalar) -> Vector:
    if row.access.itemsize > 2:
        return maximum(load(row, col).fold(maximum), running_max)
    bits, (high, low) = load(_as_integers(row), col), running_max.split()
    low = minimum(bits.view("uint16").fold(minimum), low.view("uint16"))
    return stack([maximum(bits.fold(maximum), high), low.view("int16")])


@inline
def finish_max(running_max: Vector, row: Pointer) -> Scalar:
    if row.access.itemsize > 2:
        return reduce_max(running_max)
    high, low = running_max.split()
    top = reduce_max(high)
    bits = where(top >= 0, top.view("uint16"), reduce_min(low.view("uint16")))
    return widen(bits.splat(1), row.cast(row.access.dtype).access).lane(0)
