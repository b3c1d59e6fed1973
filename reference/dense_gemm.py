"""A float64 GEMM, one multiplication at a time."""

from functools import cache
from typing import Any

import numba
import numpy as np


def dense_gemm(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """[batch, M, K] and [batch, N, K], with any strides, give [batch, M, N]."""
    out = np.empty((*a.shape[:2], b.shape[1]))
    _compiled()(a, b, out)
    return out


@cache
def _compiled() -> Any:
    return numba.njit("void(f8[:, :, :], f8[:, :, :], f8[:, :, ::1])", nogil=True)(_loop)


def _loop(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    for batch in range(out.shape[0]):
        for row in range(out.shape[1]):
            for col in range(out.shape[2]):
                total = 0.0
                for at in range(a.shape[2]):
                    total += a[batch, row, at] * b[batch, col, at]
                out[batch, row, col] = total
