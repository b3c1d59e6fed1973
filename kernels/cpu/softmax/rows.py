"""Three-pass softmax, a row at a time, with the passes of three rows in one loop.

While row r is exponentiated into a scratch row, row r + 1 is searched for its maximum and row
r - 1 is scaled and written. Memory is then read and written all through the arithmetic, and no
pass waits for the reduction before it.
"""

import math

from ..simd.arithmetic import fold_max, fold_sum, largest, maximum, same_type, total
from ..simd.bridge import compiled
from ..simd.memory import buffer_for, full, load, prefetch, single, step_of, store, strided
from ..simd.pointer import Pointer
from .common import STEPS_PER_SUM, exp, locate, only_new, scale_for, shift_for, tail_start

_PREFETCH_AHEAD = 512


@compiled
def find_max(row: Pointer, width: int) -> float:
    tail = single(row)
    best = full(tail, -math.inf)
    for col in range(0, width, step_of(tail)):
        best = maximum(load(tail, tail_start(tail, col, width)), best)
    return largest(best)


def softmax_rows(
    task: int,
    scratch: Pointer,
    x: Pointer,
    out: Pointer,
    outer_axes: Pointer,
    width: int,
    x_stride: int,
    out_stride: int,
    rows: int,
    x_row_stride: int,
    out_row_stride: int,
    rows_per_task: int,
    zero_masked: int,
) -> None:
    outer, part = divmod(task, (rows + rows_per_task - 1) // rows_per_task)
    first = part * rows_per_task
    count = min(rows_per_task, rows - first)
    x_offset, out_offset = locate(outer, outer_axes)
    row = strided(x + (x_offset + first * x_row_stride), x_stride, width)
    done = strided(out + (out_offset + (first - 1) * out_row_stride), out_stride, width)
    kept, tail = buffer_for(x, scratch), single(x)
    step, lanes = step_of(x), step_of(tail)
    whole = width - width % step

    row_max = find_max(row, width)
    scale = row_max
    for index in range(count):
        following = row + (x_row_stride if index + 1 < count else 0)
        shift, weight = shift_for(row_max), 0.0
        best = full(tail, -math.inf)
        for start in range(0, whole, STEPS_PER_SUM * step):
            sums = full(tail, 0)
            for col in range(start, min(start + STEPS_PER_SUM * step, whole), step):
                prefetch(following, col + _PREFETCH_AHEAD)
                if index:
                    store(done, col, load(kept, col) * scale)
                best = maximum(fold_max(load(following, col)), best)
                weights = exp(load(row, col) - shift, out)
                store(kept, col, weights)
                sums += fold_sum(weights)
            weight += total(sums)

        tail_sums = full(tail, 0)
        for col in range(whole, width, lanes):
            at = tail_start(tail, col, width)
            best = maximum(load(single(following), at), best)
            tail_weights = exp(load(single(row), at) - shift, out)
            if index:
                store(single(done), at, load(single(kept), col) * scale)
            store(single(kept), col, tail_weights)
            tail_sums += only_new(tail_weights, tail, col, width)
        if whole < width:
            weight += total(tail_sums)

        scale = scale_for(same_type(weight, row_max), zero_masked)
        row_max = largest(best)
        row, done = following, done + out_row_stride

    for col in range(0, whole, step):
        store(done, col, load(kept, col) * scale)
    for col in range(whole, width, lanes):
        store(single(done), tail_start(tail, col, width), load(single(kept), col) * scale)
