"""Online softmax: one pass finds the maximum and the sum together, and a second one writes.

It exponentiates twice, but needs no scratch row, and the statistics of a row's segments merge.
That lets several threads share one long row.
"""

import math

from ..simd import (
    Pointer,
    astype_like,
    compiled,
    exp,
    full,
    load,
    maximum,
    one_register,
    prefetch,
    read,
    reduce_max,
    reduce_sum,
    step_of,
    store,
    strided,
    write,
)
from .common import STEPS_PER_SUM, normalizer, offsets_of, safe_max, tail_start, zero_repeats

REDUCE, WRITE = 1, 2
"""The phases that a launch runs. A row of one segment takes both at once."""


@compiled
def merge(max_a: float, sum_a: float, max_b: float, sum_b: float) -> tuple[float, float]:
    """The maximum of two parts together, and their sum of exp(x - maximum)."""
    if max_a < max_b:
        return max_b, sum_b + sum_a * math.exp(float(max_a) - max_b)
    if max_b < max_a:
        return max_a, sum_a + sum_b * math.exp(float(max_b) - max_a)
    return max_a, sum_a + sum_b


def softmax_online(
    task: int,
    scratch: Pointer,
    x: Pointer,
    out: Pointer,
    row_axes: Pointer,
    statistics: Pointer,
    phases: int,
    row_width: int,
    x_stride: int,
    out_stride: int,
    segments: int,
    segment_width: int,
    zero_masked: int,
) -> None:
    index, segment = divmod(task, segments)
    begin = segment * segment_width
    width = row_width - begin if segment == segments - 1 else segment_width
    x_offset, out_offset = offsets_of(index, row_axes)
    row = strided(x + (x_offset + begin * x_stride), x_stride, width)
    result = strided(out + (out_offset + begin * out_stride), out_stride, width)
    tail = one_register(row)
    step, lanes = step_of(row), step_of(tail)
    chunk = STEPS_PER_SUM * step
    whole = width - width % step
    lowest = reduce_max(full(tail, -math.inf))

    if phases & REDUCE:
        seen_max, seen_sum = -math.inf, 0.0
        # A chunk stays in L1 between its two loops, so memory is read once.
        for start in range(0, whole, chunk):
            best, sums = full(row, seen_max), full(row, 0)
            for col in range(start, min(start + chunk, whole), step):
                best = maximum(load(row, col), best)
            chunk_max = reduce_max(best)
            for col in range(start, min(start + chunk, whole), step):
                prefetch(row, col + chunk)
                sums += exp(load(row, col) - safe_max(chunk_max), out)
            seen_max, seen_sum = merge(seen_max, seen_sum, chunk_max, reduce_sum(sums))
        for col in range(whole, width, lanes):
            values = load(tail, tail_start(tail, col, width))
            tail_max = reduce_max(maximum(values, seen_max))
            exps = zero_repeats(exp(values - safe_max(tail_max), out), tail, col, width)
            seen_max, seen_sum = merge(seen_max, seen_sum, tail_max, reduce_sum(exps))
        write(statistics, 2 * task, seen_max)
        write(statistics, 2 * task + 1, seen_sum)

    if phases & WRITE:
        seen_max, seen_sum = -math.inf, 0.0
        for at in range(2 * index * segments, 2 * (index + 1) * segments, 2):
            seen_max, seen_sum = merge(
                seen_max, seen_sum, read(statistics, at), read(statistics, at + 1)
            )
        row_max = safe_max(astype_like(seen_max, lowest))
        scale = normalizer(astype_like(seen_sum, lowest), zero_masked)
        # Read before anything is written: it overlaps its neighbour, and out may be x.
        last_start = max(width - lanes, 0)
        last = load(tail, last_start)
        for col in range(0, whole, step):
            prefetch(row, col + chunk)
            store(result, col, exp(load(row, col) - row_max, out) * scale)
        for col in range(whole, last_start, lanes):
            store(one_register(result), col, exp(load(tail, col) - row_max, out) * scale)
        store(one_register(result), last_start, exp(last - row_max, out) * scale)
