"""Three-pass softmax, a row at a time, with the passes of three rows in one loop.

While row r is exponentiated into a scratch row, row r + 1 is searched for its maximum and row
r - 1 is scaled and written. Memory is then read and written all through the arithmetic, and no
pass waits for the reduction before it.
"""

from ..simd import (
    Pointer,
    Scalar,
    astype_like,
    buffer_for,
    compiled,
    exp,
    full,
    load,
    one_register,
    prefetch,
    reduce_sum,
    step_of,
    store,
    strided,
    sum_registers,
)
from .common import STEPS_PER_SUM, locate, only_new, scale_for, shift_for, tail_start
from .peak import no_peak, peak_value, raise_peak

_PREFETCH_AHEAD = 512


@compiled
def find_max(row: Pointer, width: int) -> Scalar:
    tail = one_register(row)
    peak = no_peak(row)
    for col in range(0, width, step_of(tail)):
        peak = raise_peak(peak, tail, tail_start(tail, col, width))
    return peak_value(peak, row)


@compiled
def three_passes(
    following: Pointer,
    row: Pointer,
    done: Pointer,
    kept: Pointer,
    width: int,
    shift: Scalar,
    scale: Scalar,
    writes: bool,
) -> tuple[Scalar, Scalar]:
    """Returns the maximum of `following`, and the sum of the weights of `row`."""
    tail, step = one_register(row), step_of(row)
    whole = width - width % step
    peak, weight = no_peak(row), 0.0
    for start in range(0, whole, STEPS_PER_SUM * step):
        sums = full(tail, 0)
        for col in range(start, min(start + STEPS_PER_SUM * step, whole), step):
            prefetch(following, col + _PREFETCH_AHEAD)
            prefetch(done, col + _PREFETCH_AHEAD // 2)
            peak = raise_peak(peak, following, col)
            weights = exp(load(row, col) - shift, done)
            if writes:
                store(done, col, load(kept, col) * scale)
            store(kept, col, weights)
            sums += sum_registers(weights)
        weight += reduce_sum(sums)

    if whole < width:
        sums = full(tail, 0)
        for col in range(whole, width, step_of(tail)):
            at = tail_start(tail, col, width)
            peak = raise_peak(peak, one_register(following), at)
            last_weights = exp(load(tail, at) - shift, done)
            if writes:
                store(one_register(done), at, load(one_register(kept), col) * scale)
            store(one_register(kept), col, last_weights)
            sums += only_new(last_weights, tail, col, width)
        weight += reduce_sum(sums)
    return peak_value(peak, row), astype_like(weight, shift)


@compiled
def write_row(done: Pointer, kept: Pointer, width: int, scale: Scalar) -> None:
    tail, whole = one_register(done), width - width % step_of(done)
    for col in range(0, whole, step_of(done)):
        store(done, col, load(kept, col) * scale)
    for col in range(whole, width, step_of(tail)):
        store(tail, tail_start(tail, col, width), load(one_register(kept), col) * scale)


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
    done = strided(out + (out_offset + first * out_row_stride), out_stride, width)
    kept = buffer_for(x, scratch)

    # The first row has none before it to write. It gets its own copy of the loop, since a
    # branch inside would cost every row a tenth.
    following = row + (x_row_stride if count > 1 else 0)
    shift = shift_for(find_max(row, width))
    row_max, weight = three_passes(following, row, done, kept, width, shift, shift, False)
    for index in range(1, count):
        row, following = following, following + (x_row_stride if index + 1 < count else 0)
        shift, scale = shift_for(row_max), scale_for(weight, zero_masked)
        row_max, weight = three_passes(following, row, done, kept, width, shift, scale, True)
        done = done + out_row_stride
    write_row(done, kept, width, scale_for(weight, zero_masked))
