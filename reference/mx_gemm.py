"""An exact MXFP4 GEMM, one output at a time and one bit at a time."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numba
import numpy as np
from numba.extending import register_jitable

_TWICE_E2M1 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])
_PLACES = 2 * 254 + 64
_UNIT = -2 * 127 - 2
"""Place 0 is worth 2^_UNIT: two scale biases, and both elements were doubled."""

Operand = tuple[np.ndarray, np.ndarray, int]
"""Packed codes [rows, K / 2], scale bytes [rows, K / block], and the block."""


def exact_gemm(a: Operand, b: Operand, k: int, *, to_odd: bool, threads: int) -> np.ndarray:
    """`a @ b.T` in float64. Rounded to odd, it can be rounded again to a narrower type."""
    out = np.empty((len(a[0]), len(b[0])))
    loop = _compiled()

    def run(first_row: int) -> None:
        loop(*a, *b, k, to_odd, first_row, threads, out)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(run, range(threads)))
    return out


@cache
def _compiled() -> Any:
    try:
        return numba.njit(nogil=True, cache=True)(_loop)
    except RuntimeError:  # no folder to cache in
        return numba.njit(nogil=True)(_loop)


def _loop(
    a_data: np.ndarray,
    a_scales: np.ndarray,
    a_block: int,
    b_data: np.ndarray,
    b_scales: np.ndarray,
    b_block: int,
    k: int,
    to_odd: bool,
    first_row: int,
    row_step: int,
    out: np.ndarray,
) -> None:
    step = min(a_block, b_block)
    places = np.zeros(_PLACES, np.int64)
    for row in range(first_row, out.shape[0], row_step):
        for col in range(out.shape[1]):
            lowest, highest, is_nan = _PLACES, 0, False
            for start in range(0, k, step):
                dot = 0
                for at in range(start, min(start + step, k)):
                    a_code = a_data[row, at >> 1] >> 4 * (at & 1) & 15
                    b_code = b_data[col, at >> 1] >> 4 * (at & 1) & 15
                    dot += _TWICE_E2M1[a_code] * _TWICE_E2M1[b_code]
                a_scale = np.int64(a_scales[row, start // a_block])
                b_scale = np.int64(b_scales[col, start // b_block])
                is_nan |= a_scale == 255 or b_scale == 255
                place = int(a_scale + b_scale)
                places[place] += dot
                lowest, highest = min(lowest, place), max(highest, place)
            value = _rounded(places, lowest, highest, to_odd)
            out[row, col] = math.nan if is_nan else value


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
