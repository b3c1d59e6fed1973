"""The gradient of a softmax y, given that of y: y * (g - sum(g * y)), along contiguous rows.

One loop sums a row and writes the row before it, which the cache still holds. So memory is read
once, and read and written all through the arithmetic.
"""

from ..simd import (
    Pointer,
    Scalar,
    astype_like,
    compiled,
    first_lanes,
    full,
    load,
    masked_load,
    masked_store,
    multiply_add,
    one_register,
    prefetch,
    read,
    reduce_sum,
    step_of,
    store,
    sum_registers,
)
from .common import PREFETCH_AHEAD, STEPS_PER_SUM


@compiled
def _two_passes(
    y: Pointer, g: Pointer, done: Pointer, width: int, last_dot: Scalar, sums: bool, writes: bool
) -> Scalar:
    """Returns the dot product of the rows at `y` and `g`; `done` is the result of the last ones."""
    whole, dot = width - width % step_of(y), 0.0
    for start in range(0, whole, STEPS_PER_SUM * step_of(y)):
        products = full(y, 0)
        for col in range(start, min(start + STEPS_PER_SUM * step_of(y), whole), step_of(y)):
            if sums:
                prefetch(y, col + PREFETCH_AHEAD)
                prefetch(g, col + PREFETCH_AHEAD)
                products = multiply_add(load(y, col), load(g, col), products)
            if writes:
                store(done, col, load(y, col - width) * (load(g, col - width) - last_dot))
        dot += reduce_sum(sum_registers(products))

    y_tail, g_tail = one_register(y), one_register(g)
    for col in range(whole, width, step_of(y_tail)):
        mask = first_lanes(y_tail, width - col)
        if sums:
            dot += reduce_sum(masked_load(y_tail, col, mask) * masked_load(g_tail, col, mask))
        if writes:
            centred = masked_load(g_tail, col - width, mask) - last_dot
            result = masked_load(y_tail, col - width, mask) * centred
            masked_store(one_register(done), col, result, mask)
    return astype_like(dot, last_dot)


def softmax_backward(
    task: int,
    scratch: Pointer,
    y: Pointer,
    g: Pointer,
    out: Pointer,
    width: int,
    rows: int,
    rows_per_task: int,
) -> None:
    start = task * rows_per_task * width
    end = min(start + rows_per_task * width, rows * width)
    dot = _two_passes(y + start, g + start, out, width, read(y, start), True, False)
    for at in range(start + width, end, width):
        dot = _two_passes(y + at, g + at, out + (at - width), width, dot, True, True)
    _two_passes(y + end, g + end, out + (end - width), width, dot, False, True)
