"""Round an exact sum once."""

import math

from ..simd import (
    Pointer,
    Scalar,
    Vector,
    compiled,
    copysign,
    inline,
    maximum,
    power_of_two,
    read,
    store,
    where,
    write,
)

LIMBS = 17
"""Base-2^32 digits of a wide sum: two shifts of up to 254, and 144 K below 2^32."""

OUTPUTS = ("float64", "float32", "float16", "bfloat16")
_MANTISSA_BITS_AND_MIN_EXPONENT = {"float16": (10, -14), "bfloat16": (7, -126)}


@inline
def store_rounded(out: Pointer, dtype: str, values: Vector) -> None:
    if dtype in _MANTISSA_BITS_AND_MIN_EXPONENT:
        # The way to 16 bits leads through float32, so round first, or it would round twice.
        mantissa_bits, min_exponent = _MANTISSA_BITS_AND_MIN_EXPONENT[dtype]
        binade = (abs(values).view("int64") >> 52 << 52).view("float64")
        magic = maximum(binade, 2.0**min_exponent) * (1.5 * 2.0 ** (52 - mantissa_bits))
        values = copysign(values + magic - magic, values)
        values = where(values == values, values, math.nan)
    target = out.cast(dtype, values.lanes, len(values.registers)).with_access(short_nans=True)
    store(target, 0, values.astype(target.access.compute_dtype))


@compiled
def store_output(out: Pointer, output: int, values: Vector) -> None:
    """`output` is an index into OUTPUTS, so that one compiled kernel serves them all."""
    if output == 0:
        store_rounded(out, "float64", values)
    elif output == 1:
        store_rounded(out, "float32", values)
    elif output == 2:
        store_rounded(out, "float16", values)
    else:
        store_rounded(out, "bfloat16", values)


@inline
def _to_odd(nearest: Scalar, error: Scalar) -> Scalar:
    """Of the two floats around a positive inexact value, the odd one: it rounds again rightly."""
    below = nearest.view("int64") - (error < 0).astype("int64")
    return where(error == 0, nearest, (below | 1).view("float64"))


@compiled
def wide_to_float(limbs: Pointer, to_odd: bool) -> float:
    """The sum of `limbs[i] * 2^(32 i)`, rounded to nearest even or to odd. Spoils `limbs`."""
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
