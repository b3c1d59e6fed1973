"""Operations that NumPy lacks, or is slow at."""

from typing import Any

import numpy as np
from numba.extending import intrinsic
from numpy.polynomial import Chebyshev, Polynomial

from workbench.emulator.native.regions import (
    Array,
    compiled,
)
from workbench.kernels.cpu.runtime import cached_njit

_POWERS: Any = tuple(Chebyshev.interpolate(np.exp2, 7, (-0.5, 0.5)).convert(kind=Polynomial).coef)
_DOUBT = 2.0**-32  # It is more than that polynomial's error plus the C library's.
_ROUNDER = 1.5 * 2.0**52 + 1023  # A sum with it ends in the nearest integer, as an f64's exponent.


@intrinsic
def _fma(_context: Any, x: Any, y: Any, z: Any) -> Any:
    return x(x, y, z), lambda _context, builder, _signature, arguments: builder.fma(*arguments)


@compiled
def extremes(values: Array) -> tuple[int, int]:
    low = high = values[0]
    for index in range(len(values)):
        low, high = min(low, values[index]), max(high, values[index])
    return low, high


@compiled
def without_subnormals(values: Array, least: Any) -> Array:
    out = np.empty_like(values)
    for index in range(len(values)):
        x = values[index]
        out[index] = np.copysign(least - least, x) if abs(x) < least else x
    return out


@cached_njit(error_model="numpy", fastmath={"contract"})
def powers_of_two(x: Array, out: Array) -> None:
    """2**x in f32, with the C library's bits. It is asked only of what is all but a tie."""
    for index in range(len(x)):
        exponent = np.float64(min(max(x[index], np.float32(-160)), np.float32(130)))
        whole = exponent + _ROUNDER
        rest, power = exponent - (whole - _ROUNDER), _POWERS[7]
        for degree in range(6, -1, -1):
            power = power * rest + _POWERS[degree]
        power *= np.int64(np.float64(whole).view(np.int64) << 52).view(np.float64)
        low, high = np.float32(power * (1 - _DOUBT)), np.float32(power * (1 + _DOUBT))
        out[index] = low if (low == high) & (x[index] == x[index]) else np.float32(-1)
    for index in range(len(x)):
        if out[index] < 0:
            out[index] = np.exp2(x[index])


@compiled
def fused_multiply_add(x: Array, y: Array, z: Array) -> Array:
    """NumPy has none."""
    out = np.empty_like(x)
    for index in range(len(x)):
        out[index] = _fma(x[index], y[index], z[index])
    return out
