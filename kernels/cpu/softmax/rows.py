"""Softmax a row at a time: one loop exponentiates a row into scratch, and writes an earlier one.

A softmax subtracts the maximum only to keep the exponentials in range, and most rows lie near any
one of their elements. So the *quick* pass takes a window around the first, and finds out on the way
whether the row stayed inside. If not, the *careful* pass does it again, from its maximum. Nothing
of a row is written until its sum is known, so that works in place too.

Rows that leave the window come in runs, as masked ones do. So after one, the next is tested before
it is tried. Either way a row's own values decide its pass, and its result has the same bits
whatever its neighbours are and however many threads there are.
"""

import operator
from typing import Any, NamedTuple

from ..simd import (
    CACHE_LINE_BYTES,
    Access,
    Pointer,
    Scalar,
    Vector,
    Window,
    any_lane,
    astype_like,
    bits_of,
    buffer_for,
    compiled,
    exp,
    exp_in_window,
    full,
    inline,
    is_outside,
    load,
    negligible_below,
    one_register,
    positions_in,
    prefetch,
    read,
    reduce_sum,
    step_of,
    store,
    strided,
    specialized,
    subroutine,
    window_around,
    write,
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


def slot_elements(width: int, access: Access) -> int:
    """Scratch for one row: its exponentials, whose tail takes a whole register, and its scale."""
    used, line = width + access.lanes + 1, 8 * CACHE_LINE_BYTES // bits_of(access.compute_dtype)
    return used + -used % line


class Rows(NamedTuple):
    """A task's rows, and a ring of `lag` slots for those that wait to be written."""

    x: Pointer
    out: Pointer
    ring: Pointer
    count: int
    width: int
    last: int
    """From a row's first element to its last."""
    x_stride: int
    out_stride: int
    lag: int
    slot: int
    zero_masked: int


class Careful(NamedTuple):
    row_max: Scalar
    live: int
    """The whole steps from here on are masked."""


@inline
def _row(rows: Rows, index: Scalar) -> Pointer:
    return rows.x + index * rows.x_stride


@inline
def _slot(rows: Rows, index: Scalar) -> tuple[Pointer, Pointer, Scalar]:
    """Where row `index` is kept, and the output and the scale of the row that is there now."""
    kept = rows.ring + (index & rows.lag - 1) * rows.slot
    return kept, rows.out + (index - rows.lag) * rows.out_stride, read(kept, rows.slot - 1)


@inline
def _keep_scale(rows: Rows, index: Scalar, row_sum: Scalar) -> None:
    kept, _, scale = _slot(rows, index)
    write(kept, rows.slot - 1, normalizer(astype_like(row_sum, scale), rows.zero_masked))


@inline
def _folded(vector: Vector, combine: Any, row: Pointer) -> Vector:
    """Into one real register: 16-bit floats widen to two, and the loop has none to spare."""
    vector, half = vector.fold(combine), vector.lanes // 2
    if 16 * vector.lanes < row.access.isa.vector_bits or row.access.itemsize > 2:
        return vector
    return combine(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))


@inline
def _zeros(row: Pointer) -> tuple[Vector, Vector]:
    sums = _folded(full(row, 0), operator.add, row)
    return sums, sums.view(f"int{bits_of(sums.dtype)}")


@inline
def _plus(sums: Vector, exps: Vector, row: Pointer) -> Vector:
    return sums + _folded(exps, operator.add, row)


@inline
def _exponentials(shift: Any, row: Pointer, col: Scalar, seen: Vector) -> tuple[Vector, Vector]:
    """Of one step, and `seen` with their positions in the window, if there is one."""
    if isinstance(shift, Careful):
        return exp(load(row, col) - shift.row_max, row), seen
    exps, positions = exp_in_window(shift, load(row, col), row)
    return exps, seen | _folded(positions, operator.or_, row)


@inline
def _live(shift: Any, whole: Scalar) -> Scalar:
    return shift.live if isinstance(shift, Careful) else whole


@specialized
def _one_pass(shift: Window | Careful, rows: Rows, index: int, ahead: int, writes: bool) -> bool:
    """Exponentiates a row into its slot. Returns whether it left the window."""
    row, width, (kept, out, scale) = _row(rows, index), rows.width, _slot(rows, index)
    tail, step = one_register(row), step_of(row)
    whole = width - width % step
    live = _live(shift, whole)
    (sums, seen), row_sum, col = _zeros(row), 0.0, 0
    while col < live:
        stop = min(col + STEPS_PER_SUM * step, live)
        while col < stop:
            prefetch(row, col + ahead)
            prefetch(out, col + PREFETCH_AHEAD // 2)
            exps, seen = _exponentials(shift, row, col, seen)
            if writes:
                store(out, col, load(kept, col) * scale)
            store(kept, col, exps)
            sums = _plus(sums, exps, row)
            col += step
        if col < live:
            sums, row_sum = _zeros(row)[0], row_sum + reduce_sum(sums)

    for masked in range(live, whole, step):
        prefetch(row, masked + ahead)
        prefetch(out, masked + PREFETCH_AHEAD // 2)
        if writes:
            store(out, masked, load(kept, masked) * scale)
        store(kept, masked, full(kept, 0))

    for rest in range(whole, width, step_of(tail)):
        at = tail_start(tail, rest, width)
        tail_exps, seen = _exponentials(shift, tail, at, seen)
        if writes:
            store(one_register(out), at, load(one_register(kept), rest) * scale)
        store(one_register(kept), rest, tail_exps)
        sums = _plus(sums, zero_repeats(tail_exps, tail, rest, width), row)
    _keep_scale(rows, index, row_sum + reduce_sum(sums))
    return is_outside(seen, row)


@inline
def _ends_differ(rows: Rows, row: Pointer) -> Scalar:
    """Only the careful pass gives a row of equal values exact fractions."""
    return read(row, 0) != read(row, rows.last)


@subroutine
def _quick_rows(rows: Rows, index: int, ahead: int) -> int:
    """Returns the first row that needs care. The row that was in its slot has been written."""
    while index < rows.count:
        row = _row(rows, index)
        window = window_around(read(row, 0), row)
        if index < rows.lag:
            has_left = _one_pass(window, rows, index, ahead, False)
        else:
            has_left = _one_pass(window, rows, index, ahead, True)
        if has_left or not _ends_differ(rows, row):
            break
        index += 1
    return index


@compiled
def _is_quick(rows: Rows, row: Pointer) -> bool:
    """What `_quick_rows` would find. It looks from the end, where masks usually are."""
    tail, whole = one_register(row), rows.width - rows.width % step_of(row)
    window, fits = window_around(read(row, 0), row), _ends_differ(rows, row)
    for col in range(whole, rows.width, step_of(tail)):
        values = load(tail, tail_start(tail, col, rows.width))
        fits &= not is_outside(positions_in(window, values, row), row)
    while fits and whole:
        whole -= step_of(row)
        fits = not is_outside(positions_in(window, load(row, whole), row), row)
    return fits


@compiled
def _survey(row: Pointer, width: int) -> Careful:
    tail, whole = one_register(row), width - width % step_of(row)
    live, masked = whole, negligible_below(read(row, 0))
    while live and not any_lane(~(load(row, live - step_of(row)) < masked)):
        live -= step_of(row)
    running_max = start_max(row)
    for col in range(0, live, step_of(row)):
        running_max = update_max(running_max, row, col)
    for col in range(whole, width, step_of(tail)):
        running_max = update_max(running_max, tail, tail_start(tail, col, width))
    return Careful(safe_max(finish_max(running_max, row)), live)


@subroutine
def _careful_rows(rows: Rows, first: int, ahead: int) -> int:
    """Returns the next row that needs none."""
    index = first
    while index == first or (index < rows.count and not _is_quick(rows, _row(rows, index))):
        shift = _survey(_row(rows, index), rows.width)
        if index == first or index < rows.lag:
            _one_pass(shift, rows, index, ahead, False)
        else:
            _one_pass(shift, rows, index, ahead, True)
        index += 1
    return index


@compiled
def _write_row(rows: Rows, index: int) -> None:
    (kept, out, scale), width = _slot(rows, index), rows.width
    tail, whole = one_register(out), width - width % step_of(out)
    for col in range(0, whole, step_of(out)):
        store(out, col, load(kept, col) * scale)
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
    lag: int,
    slot: int,
    quick_ahead: int,
    careful_ahead: int,
    zero_masked: int,
) -> None:
    """A row is written `lag` rows later, a power of two, so that no loop waits for a sum."""
    outer, part = divmod(task, (rows + rows_per_task - 1) // rows_per_task)
    first = part * rows_per_task
    count = min(rows_per_task, rows - first)
    x_offset, out_offset = offsets_of(outer, outer_axes)
    task_rows = Rows(
        x=strided(x + (x_offset + first * x_row_stride), x_stride, width),
        out=strided(out + (out_offset + first * out_row_stride), out_stride, width),
        ring=buffer_for(x, scratch),
        count=count,
        width=width,
        last=(width - 1) * x_stride,
        x_stride=x_row_stride,
        out_stride=out_row_stride,
        lag=lag,
        slot=slot,
        zero_masked=zero_masked,
    )
    index = 0
    while index < count:
        index = _quick_rows(task_rows, index, quick_ahead)
        if index < count:
            index = _careful_rows(task_rows, index, careful_ahead)
    for index in range(max(count, lag), count + lag):
        _write_row(task_rows, index)
