"""Three-pass softmax, a row at a time, with the passes of three rows in one loop.

While row r is exponentiated into a scratch row, row r + 1 is searched for its maximum and row
r - 1 is scaled and written. Memory is then read and written all through the arithmetic, and no
pass waits for the reduction before it.
"""

from ..simd import (
    Access,
    Pointer,
    Scalar,
    astype_like,
    bits_of,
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
from .common import (
    PREFETCH_AHEAD,
    STEPS_PER_SUM,
    normalizer,
    offsets_of,
    safe_max,
    tail_start,
    zero_repeats,
)
from .running_max import finish_max, start_max, update_max


def scratch_bytes(width: int, access: Access) -> int:
    """One row of exponentials, whose tail takes a whole register."""
    return (width + access.lanes) * bits_of(access.compute_dtype) // 8


@compiled
def find_max(row: Pointer, width: int) -> Scalar:
    tail = one_register(row)
    running_max = start_max(row)
    for col in range(0, width, step_of(tail)):
        running_max = update_max(running_max, tail, tail_start(tail, col, width))
    return finish_max(running_max, row)


@compiled
def three_passes(
    following: Pointer,
    row: Pointer,
    done: Pointer,
    kept: Pointer,
    width: int,
    row_max: Scalar,
    scale: Scalar,
    writes: bool,
) -> tuple[Scalar, Scalar]:
    """Returns the maximum of `following`, and the sum of the exponentials of `row`."""
    tail, step = one_register(row), step_of(row)
    whole = width - width % step
    running_max, row_sum = start_max(row), 0.0
    for start in range(0, whole, STEPS_PER_SUM * step):
        sums = full(tail, 0)
        for col in range(start, min(start + STEPS_PER_SUM * step, whole), step):
            prefetch(following, col + PREFETCH_AHEAD)
            prefetch(done, col + PREFETCH_AHEAD // 2)
            running_max = update_max(running_max, following, col)
            exps = exp(load(row, col) - row_max, done)
            if writes:
                store(done, col, load(kept, col) * scale)
            store(kept, col, exps)
            sums += sum_registers(exps)
        row_sum += reduce_sum(sums)

    if whole < width:
        sums = full(tail, 0)
        for col in range(whole, width, step_of(tail)):
            at = tail_start(tail, col, width)
            running_max = update_max(running_max, one_register(following), at)
            tail_exps = exp(load(tail, at) - row_max, done)
            if writes:
                store(one_register(done), at, load(one_register(kept), col) * scale)
            store(one_register(kept), col, tail_exps)
            sums += zero_repeats(tail_exps, tail, col, width)
        row_sum += reduce_sum(sums)
    return finish_max(running_max, row), astype_like(row_sum, row_max)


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
    x_offset, out_offset = offsets_of(outer, outer_axes)
    row = strided(x + (x_offset + first * x_row_stride), x_stride, width)
    done = strided(out + (out_offset + first * out_row_stride), out_stride, width)
    kept = buffer_for(x, scratch)

    # The first row has none before it to write. It gets its own copy of the loop, since a
    # branch inside would cost every row a tenth.
    following = row + (x_row_stride if count > 1 else 0)
    row_max = safe_max(find_max(row, width))
    next_max, row_sum = three_passes(following, row, done, kept, width, row_max, row_max, False)
    for index in range(1, count):
        row, following = following, following + (x_row_stride if index + 1 < count else 0)
        row_max, scale = safe_max(next_max), normalizer(row_sum, zero_masked)
        next_max, row_sum = three_passes(following, row, done, kept, width, row_max, scale, True)
        done = done + out_row_stride
    write_row(done, kept, width, normalizer(row_sum, zero_masked))
