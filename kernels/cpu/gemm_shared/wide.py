"""Sums too wide for a float, as *limbs*: base-2^32 digits in int64, whose carries can wait."""

from ..simd import Pointer, Scalar, compiled, inline, power_of_two, read, where, write


@inline
def _to_odd(nearest: Scalar, error: Scalar) -> Scalar:
    """Of the two floats around a positive inexact value, the odd one: it rounds again rightly."""
    below = nearest.view("int64") - (error < 0).astype("int64")
    return where(error == 0, nearest, (below | 1).view("float64"))


@compiled
def wide_to_float(limbs: Pointer, count: int, to_odd: int) -> float:
    """The sum of `limbs[i] * 2^(32 i)`, rounded to nearest even or to odd. Overwrites them."""
    carry = 0
    for index in range(count):
        carry = (read(limbs, index) + carry) >> 32
    sign = 1 | carry
    carry = top = 0
    for index in range(count):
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
