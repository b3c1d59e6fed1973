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
from .common import STEPS_PER_SUM, locate, only_new, scale_for, shift_for, tail_start

MEASURE, WRITE = 1, 2
"""The phases that a launch runs. A row of one segment takes both at once."""


@compiled
def merge(max_a: float, weight_a: float, max_b: float, weight_b: float) -> tuple[float, float]:
    if max_a < max_b:
        return max_b, weight_b + weight_a * math.exp(float(max_a) - max_b)
    if max_b < max_a:
        return max_a, weight_a + weight_b * math.exp(float(max_b) - max_a)
    return max_a, weight_a + weight_b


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
    x_offset, out_offset = locate(index, row_axes)
    row = strided(x + (x_offset + begin * x_stride), x_stride, width)
    result = strided(out + (out_offset + begin * out_stride), out_stride, width)
    tail = one_register(row)
    step, lanes = step_of(row), step_of(tail)
    chunk = STEPS_PER_SUM * step
    whole = width - width % step
    lowest = reduce_max(full(tail, -math.inf))

    if phases & MEASURE:
        seen_max, weight = -math.inf, 0.0
        # A chunk stays in L1 between its two loops, so memory is read once.
        for start in range(0, whole, chunk):
            best, sums = full(row, seen_max), full(row, 0)
            for col in range(start, min(start + chunk, whole), step):
                best = maximum(load(row, col), best)
            chunk_max = reduce_max(best)
            for col in range(start, min(start + chunk, whole), step):
                prefetch(row, col + chunk)
                sums += exp(load(row, col) - shift_for(chunk_max), out)
            seen_max, weight = merge(seen_max, weight, chunk_max, reduce_sum(sums))
        for col in range(whole, width, lanes):
            values = load(tail, tail_start(tail, col, width))
            tail_max = reduce_max(maximum(values, seen_max))
            weights = only_new(exp(values - shift_for(tail_max), out), tail, col, width)
            seen_max, weight = merge(seen_max, weight, tail_max, reduce_sum(weights))
        write(statistics, 2 * task, seen_max)
        write(statistics, 2 * task + 1, weight)

    if phases & WRITE:
        row_max, weight = -math.inf, 0.0
        for at in range(2 * index * segments, 2 * (index + 1) * segments, 2):
            row_max, weight = merge(row_max, weight, read(statistics, at), read(statistics, at + 1))
        shift = shift_for(astype_like(row_max, lowest))
        scale = scale_for(astype_like(weight, lowest), zero_masked)
        # Read before anything is written: it overlaps its neighbour, and out may be x.
        last_start = max(width - lanes, 0)
        last = load(tail, last_start)
        for col in range(0, whole, step):
            prefetch(row, col + chunk)
            store(result, col, exp(load(row, col) - shift, out) * scale)
        for col in range(whole, last_start, lanes):
            store(one_register(result), col, exp(load(tail, col) - shift, out) * scale)
        store(one_register(result), last_start, exp(last - shift, out) * scale)
