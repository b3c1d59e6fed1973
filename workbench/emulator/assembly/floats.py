"""Floats in registers: decode them to f64, compute there, and round once in any direction.

An f64 has more than twice the bits of an f32, so a product, a quotient or a root that was rounded
to it still rounds rightly. A sum may not: it is rounded to odd, which remembers what was lost.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np

from workbench.emulator.assembly.bits import unsigned
from workbench.emulator.assembly.program import Function
from workbench.emulator.ir.values import Array, as_unsigned
from workbench.emulator.native.arithmetic import fused_multiply_add
from workbench.formats.elements import SMALL_FLOATS, ElementFormat

F32, F64 = ElementFormat("F32", "float32"), ElementFormat("F64", "float64")
FORMATS = {format.name.lower(): format for format in (*SMALL_FLOATS, F32, F64)}

Rounding = Callable[[Array], Array]
"""It takes a number to a whole one."""
ROUNDINGS: dict[str, Rounding] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda x: np.trunc(x + np.copysign(0.5, x)),
}


@cache
def _values(format: ElementFormat) -> Array:
    return np.array(format.values)


def decode(bits: Array, format: ElementFormat) -> Array:
    if format.bits > 16:
        return bits.view(format.dtype).astype(np.float64, copy=False)
    return _values(format).take(as_unsigned(bits) & (1 << format.bits) - 1)


def encode(
    x: Array,
    format: ElementFormat,
    rounding: Rounding = np.rint,
    *,
    saturates: bool = False,
    mantissa_bits: int | None = None,
) -> Array:
    """The bits of `x`. What is too large gives inf, or NaN in a format without one."""
    is_native = format is F32 and rounding is np.rint and not (saturates or mantissa_bits)
    if format is not F64 and not is_native:
        kept = mantissa_bits or format.mantissa_bits
        step = np.ldexp(1.0, np.maximum(np.frexp(x)[1] - 1, format.min_exponent) - kept)
        largest = min(format.largest, math.ldexp(2 - 2.0**-kept, format.max_exponent))
        rounded = rounding(x / step) * step
        goes_inward = np.isfinite(x) & (rounding(np.copysign(0.75, x)) == 0)
        limit = np.where(saturates | goes_inward, largest, np.inf)
        x = np.where(np.abs(rounded) > largest, np.copysign(limit, x), rounded)
    return x.astype(format.dtype).view(unsigned(format.bits))


def stochastic(random: Array, bits: int) -> Rounding:
    """Round away from zero if adding so many `random` bits to those that are dropped carries."""
    return lambda x: np.trunc(x + np.copysign(random / 2.0**bits, x))


def flushed(bits: Array, format: ElementFormat) -> Array:
    """The codes, with a zero of the same sign for each subnormal."""
    is_small = bits & format.magnitude_mask < 1 << format.mantissa_bits
    return np.where(is_small, bits & format.magnitude_mask + 1, bits)


def of_integers(x: Array, format: ElementFormat, rounding: Rounding) -> Array:
    """Integers as f64, such that `encode` then rounds them once."""
    if x.itemsize < 8:
        return x.astype(np.float64)
    high, low = (x >> 32) * 2.0**32, (x & 0xFFFFFFFF).astype(np.float64)
    return np.where(x == 0, 0.0, add(high, low, format=format, rounding=rounding))


def add(x: Array, y: Array, *, format: ElementFormat, rounding: Rounding) -> Any:
    """A sum that is ready for `encode`."""
    total = -(-x - y) if rounding is np.floor else x + y  # The sign of an exact zero.
    if format is F64:
        return directed(total, rounding, lambda near, x, y: x + y - near, x, y)
    lost = (x - (total - (total - x))) + (y - (total - x))
    is_even = (np.abs(lost) > 0) & (as_unsigned(total) & 1 == 0)
    return np.where(is_even, np.nextafter(total, lost * np.inf), total)


def fma(x: Array, y: Array, z: Array, *, format: ElementFormat, rounding: Rounding) -> Any:
    if format is not F64:
        return add(x * y, z, format=format, rounding=rounding)
    sign = -1.0 if rounding is np.floor else 1.0
    near = sign * fused_multiply_add(*map(np.array, np.broadcast_arrays(sign * x, y, sign * z)))
    return directed(near, rounding, lambda near, x, y, z: x * y + z - near, x, y, z)


def directed(near: Array, rounding: Rounding, excess: Function, *operands: Array) -> Array:
    """Correct an f64 that was rounded to nearest. It is slow.

    `excess` takes that and the operands as fractions. It has the sign of what was lost.
    """
    if rounding is np.rint:
        return near

    def corrected(near: float, *numbers: float) -> float:
        if math.isnan(near) or not all(map(math.isfinite, numbers)):
            return near
        exact = Fraction(near) if math.isfinite(near) else 2**4096 * (1 if near > 0 else -1)
        lost = excess(exact, *map(Fraction, numbers))
        is_up = rounding is np.ceil or (rounding is np.trunc and math.copysign(1, near) < 0)
        moves = lost > 0 if is_up else lost < 0
        return math.nextafter(near, math.inf if is_up else -math.inf) if moves else near

    columns = (x.tolist() for x in np.broadcast_arrays(near, *operands))
    return np.array(list(map(corrected, *columns)))


def minimum(x: Array, y: Array) -> Array:
    """A number wins over NaN, and -0 is less than +0."""
    return np.where((x < y) | np.isnan(y) | ((x == y) & np.signbit(x)), x, y)


def maximum(x: Array, y: Array) -> Array:
    return -minimum(-x, -y)


def unit_interval(x: Array) -> Array:
    """Hold `x` between 0 and 1. NaN gives 0."""
    return np.where(x > 0, np.minimum(x, 1), 0.0)
