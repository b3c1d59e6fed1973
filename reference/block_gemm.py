"""An exact GEMM of decoded block formats, one output at a time and one bit at a time."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numba
import numpy as np
from numba.extending import register_jitable

_DIGITS = 31
"""Significant bits of any value. int8 under a float32 scale has the most."""
_LOW_BITS = 31
"""A product is added in two parts, so that 2^24 of them fit int64."""
_REACH = 200
"""Every value's last digit is worth between 2^-_REACH and 2^_REACH."""
_PLACES = 4 * _REACH + 96
_UNIT = -2 * _REACH
"""Place 0 is worth 2^_UNIT."""


def exact_gemm(a: np.ndarray, b: np.ndarray, *, to_odd: bool, threads: int) -> np.ndarray:
    """`a @ b.T` in float64. Rounded to odd, it can be rounded again to a narrower type."""
    out = np.empty((len(a), len(b)))
    loop, left, right = _compiled(), _split(a), _split(b)

    def run(first_row: int) -> None:
        loop(a, *left, b, *right, to_odd, first_row, threads, out)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(run, range(threads)))
    return out


def _split(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each finite value as an integer, and the place of its last digit."""
    fractions, exponents = np.frexp(np.nan_to_num(values, posinf=0, neginf=0))
    return (fractions * 2**_DIGITS).astype(np.int64), exponents + (_REACH - _DIGITS)


@cache
def _compiled() -> Any:
    try:
        return numba.njit(nogil=True, cache=True)(_loop)
    except RuntimeError:  # no folder to cache in
        return numba.njit(nogil=True)(_loop)


def _loop(
    a: np.ndarray,
    a_integers: np.ndarray,
    a_places: np.ndarray,
    b: np.ndarray,
    b_integers: np.ndarray,
    b_places: np.ndarray,
    to_odd: bool,
    first_row: int,
    row_step: int,
    out: np.ndarray,
) -> None:
    places = np.zeros(_PLACES, np.int64)
    for row in range(first_row, out.shape[0], row_step):
        for col in range(out.shape[1]):
            lowest, highest, rough = _PLACES, 0, 0.0
            for at in range(a.shape[1]):
                rough += a[row, at] * b[col, at]  # It cannot overflow, so its inf or NaN is right.
                place = a_places[row, at] + b_places[col, at]
                product = a_integers[row, at] * b_integers[col, at]
                places[place] += product & (1 << _LOW_BITS) - 1
                places[place + _LOW_BITS] += product >> _LOW_BITS
                lowest, highest = min(lowest, place), max(highest, place + _LOW_BITS)
            value = _rounded(places, lowest, highest, to_odd)
            out[row, col] = value if math.isfinite(rough) else rough


@register_jitable
def _rounded(places: np.ndarray, lowest: int, highest: int, to_odd: bool) -> float:
    """The sum of `places[p] * 2^(p + _UNIT)`. Leaves `places` zero."""
    carry = 0
    for place in range(lowest, highest + 1):
        carry = (carry + places[place]) >> 1
    sign = -1 if carry < 0 else 1

    # Carry until every place holds one bit of the magnitude.
    carry, place, top = 0, lowest, lowest
    while place <= highest or carry:
        carry += sign * places[place]
        places[place] = carry & 1
        top = place if carry & 1 else top
        carry, place = carry >> 1, place + 1

    last = max(lowest, top - 52)
    mantissa = 0
    for place in range(top, last - 1, -1):
        mantissa = 2 * mantissa + places[place]
    if last > lowest:
        half, more = places[last - 1] != 0, places[lowest : last - 1].any()
        if to_odd and (half or more):
            mantissa |= 1
        elif half and (more or mantissa & 1):
            mantissa += 1
    places[lowest : top + 1] = 0
    return math.ldexp(float(sign * mantissa), int(last + _UNIT))
