"""Broadcast the operands' leading axes."""

import math

import numpy as np


def batch_pairs(a_batch: tuple[int, ...], b_batch: tuple[int, ...]) -> np.ndarray:
    """For each matrix of the output, which of a's and which of b's make it."""
    numbers = (np.arange(math.prod(batch)).reshape(batch) for batch in (a_batch, b_batch))
    pairs = np.stack(np.broadcast_arrays(*numbers), axis=-1).reshape(-1, 2)
    return np.ascontiguousarray(pairs, np.int64)
