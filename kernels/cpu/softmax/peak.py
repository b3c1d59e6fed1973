"""A running maximum. That of 16-bit floats is taken on their bits, which spares converting them.

As signed integers, positive floats keep their order and beat negative ones. If all are negative,
the largest is the smallest as an unsigned integer. A NaN may win or be passed over: either way
its row ends as NaN.
"""

import math
from dataclasses import replace

from ..simd import halves
from ..simd.arithmetic import largest, maximum, minimum, smallest, where
from ..simd.bridge import inline
from ..simd.memory import full, load, single
from ..simd.pointer import Access, Pointer
from ..simd.vector import Scalar, Vector, stack


def _as_integers(row: Pointer) -> Pointer:
    return replace(row, access=replace(row.access, dtype="int16"))


@inline
def no_peak(row: Pointer) -> Vector:
    if row.access.itemsize > 2:
        return full(single(row), -math.inf)
    return stack([full(_as_integers(single(row)), start) for start in (-0x8000, -1)])


@inline
def raise_peak(peak: Vector, row: Pointer, col: Scalar) -> Vector:
    if row.access.itemsize > 2:
        return maximum(load(row, col).fold(maximum), peak)
    bits, (high, low) = load(_as_integers(row), col), peak.split()
    low = minimum(bits.view("uint16").fold(minimum), low.view("uint16"))
    return stack([maximum(bits.fold(maximum), high), low.view("int16")])


@inline
def peak_value(peak: Vector, row: Pointer) -> Scalar:
    if row.access.itemsize > 2:
        return largest(peak)
    high, low = peak.split()
    top = largest(high)
    bits = where(top >= 0, top.view("uint16"), smallest(low.view("uint16")))
    return halves.widen(bits.splat(1), Access(row.access.dtype)).lane(0)
