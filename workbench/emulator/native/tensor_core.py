"""A tensor core's matrix product, bit for bit. reference/tensor_core.py is the plain form.

It runs in f64, which holds every product and every sum of cut terms exactly, so inf and NaN need
no path of their own. The innermost loops run along a row of the result, and LLVM vectorizes them.
products.py takes the usual case, in a quarter of the time.
"""

from typing import Any

import numba
import numpy as np

from workbench.kernels.cpu.runtime import cached_njit

Array = np.ndarray[Any, Any]

ZERO_EXPONENT = -4000
"""Zero's exponent is below every other, even when another is added to it."""

_compiled = cached_njit(error_model="numpy", nogil=True)


@numba.njit(forceinline=True)
def _exponent(x: Any, least: int) -> Any:
    field: Any = np.float64(x).view(np.int64) >> 52 & 0x7FF
    return min(max(field - 1023, least), 300) if x != 0 else ZERO_EXPONENT


@numba.njit(forceinline=True)
def _power_of_two(exponent: int) -> Any:
    return np.int64(exponent + 1023 << 52).view(np.float64)


@numba.njit(forceinline=True)
def _rounded(total: Any, result_bits: int, in_f16: bool) -> Any:
    last_place = max(_exponent(total, -126), -14 if in_f16 else -126) - result_bits
    units = total * _power_of_two(-last_place)
    result = (np.rint(units) if in_f16 else np.trunc(units)) * _power_of_two(last_place)
    return result * np.inf if abs(result) >= (2.0**16 if in_f16 else 2.0**128) else result


@_compiled
def exponents(values: Array, least: int) -> Array:
    """Return the exponents of a flat array. A subnormal's counts as `least`."""
    out = np.empty(len(values), np.int16)
    for index in range(len(values)):
        out[index] = _exponent(values[index], least)
    return out


@_compiled
def multiply_add(
    a: Array,
    a_exponents: Array,
    b: Array,
    b_exponents: Array,
    c: Array,
    items: Array,
    group: int,
    fraction_bits: int,
    result_bits: int,
    in_f16: bool,
) -> None:
    """c[i] += a[items[i]] @ b[items[i]], on matrices in f64. An operand's matrices repeat.

    `group` is a multiple of 4, as K is.
    """
    columns, depth, least = c.shape[2], a.shape[2], -14 if in_f16 else -126
    largest, scale, total = np.empty(columns, np.int16), np.empty(columns), np.empty(columns)
    for place, item in enumerate(items):
        left, left_exponents = a[item % len(a)], a_exponents[item % len(a)]
        right, right_exponents = b[item % len(b)], b_exponents[item % len(b)]
        for start in range(0, depth, group):
            stop = min(start + group, depth)
            for row in range(c.shape[1]):
                sums = c[place, row]
                largest[:] = -700  # Below every product, and its scale is still a float.
                for k in range(start, stop, 4):
                    _raise(largest, left_exponents[row, k : k + 4], right_exponents[k : k + 4])
                for j in range(columns):
                    exponent = max(largest[j], _exponent(sums[j], least))
                    scale[j] = _power_of_two(fraction_bits - exponent)
                    total[j] = np.trunc(sums[j] * scale[j])
                for k in range(start, stop, 4):
                    _add_cut(total, scale, left[row, k : k + 4], right[k : k + 4])
                for j in range(columns):
                    inverse = np.int64((2046 << 52) - np.float64(scale[j]).view(np.int64))
                    sums[j] = _rounded(total[j] * inverse.view(np.float64), result_bits, in_f16)


@numba.njit(forceinline=True)
def _raise(largest: Array, x: Array, rows: Array) -> None:
    x0, x1, x2, x3 = x[0], x[1], x[2], x[3]
    for j in range(len(largest)):
        first = max(np.int16(x0 + rows[0, j]), np.int16(x1 + rows[1, j]))
        second = max(np.int16(x2 + rows[2, j]), np.int16(x3 + rows[3, j]))
        largest[j] = max(largest[j], max(first, second))


@numba.njit(forceinline=True)
def _add_cut(total: Array, scale: Array, x: Array, rows: Array) -> None:
    x0, x1, x2, x3 = x[0], x[1], x[2], x[3]
    for j in range(len(total)):
        factor = scale[j]
        first = np.trunc(x0 * rows[0, j] * factor) + np.trunc(x1 * rows[1, j] * factor)
        second = np.trunc(x2 * rows[2, j] * factor) + np.trunc(x3 * rows[3, j] * factor)
        total[j] += first + second


@_compiled
def add_terms(
    terms: Array, term_exponents: Array, c: Array, group: int, fraction_bits: int
) -> None:
    """c += the sum of `terms`, [count, outputs], where each is an exact sum of products."""
    for start in range(0, len(terms), group):
        for j in range(len(c)):
            largest = max(_exponent(c[j], -126), -700)
            for k in range(start, min(start + group, len(terms))):
                largest = max(largest, term_exponents[k, j]) if terms[k, j] != 0 else largest
            scale = _power_of_two(fraction_bits - largest)
            total = np.trunc(c[j] * scale)
            for k in range(start, min(start + group, len(terms))):
                total += np.trunc(terms[k, j] * scale)
            c[j] = _rounded(total / scale, 23, False)
