"""Operations that NumPy lacks, or is slow at."""

from typing import Any

import numpy as np
from numba.extending import intrinsic

from workbench.emulator.native.regions import (
    Array,
    compiled,
)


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


@compiled
def fused_multiply_add(x: Array, y: Array, z: Array) -> Array:
    """NumPy has none."""
    out = np.empty_like(x)
    for index in range(len(x)):
        out[index] = _fma(x[index], y[index], z[index])
    return out
