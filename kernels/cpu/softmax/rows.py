"""Softmax a row at a time: one loop exponentiates a row into scratch, and writes an earlier one.

A softmax subtracts the maximum only to keep the exponentials in range, and most rows lie near any
one of their elements. So the *quick* pass takes a window around the first, and finds out on the way
whether the row stayed inside. If not, the *careful* pass does it again, from its maximum. Nothing
of a row is written until its sum is known, so that works in place too. `row_pass` has the loop.

Rows that leave the window come in runs, as masked ones do. So after one, the next is tested before
it is tried. Either way a row's own values decide its pass, so its result has the same bits
whatever its neighbours are, and wherever a task begins.
"""

from typing import Any, NamedTuple

from ..simd import (
    CACHE_LINE_BYTES,
    HAS_FMA,
    Access,
    Pointer,
    Scalar,
    Window,
    any_lane,
    astype_like,
    bits_of,
    buffer_for,
    compiled,
    full,
    inline,
    is_outside,
    load,
    negligible_below,
    one_register,
    positions_in,
    prefetch,
    read,
    step_of,
    store,
    strided,
    window_around,
    write,
)
from .common import (
    normalizer,
    offsets_of,
    safe_max,
    tail_start,
)
from .row_pass import Careful, Turn, one_pass, write_step, write_tail_step
from .running_max import finish_max, start_max, update_max


def slot_elements(width: int, access: Access) -> int:
    """Scratch for one row: its exponentials, whose tail takes a whole register, and its scale."""
    used, line = width + access.lanes + 1, 8 * CACHE_LINE_BYTES // bits_of(access.compute_dtype)
    return used + -used % line


class Ring(NamedTuple):
    """A task's rows, and `lag` slots of `slot` elements for those that wait to be written."""

    x: Pointer
    x_stride: int
    out: Pointer
    out_stride: int
    slots: Pointer
    slot: int
    lag: int


@inline
def _turn(ring: Ring, index: Scalar) -> Turn:
    kept = ring.slots + (index & ring.lag - 1) * ring.slot
    out = ring.out + (index - ring.lag) * ring.out_stride
    return Turn(ring.x + index * ring.x_stride, kept, out, read(kept, ring.slot - 1))


@inline
def _window(row: Pointer) -> Window:
    # A scalar load of a float16 merges into its register, and would wait for the row before.
    first = read(row, 0) if row.access.gather else load(one_register(row), 0).lane(0)
    return window_around(first, row)


@inline
def _is_flat(row: Pointer, last: Scalar) -> Any:
    """Only the careful pass gives equal values exact fractions. Rounding to 16 bits does too."""
    return row.access.itemsize > 2 and read(row, 0) == read(row, last)


@inline
def _leaves(window: Window, row: Pointer, col: Scalar) -> Scalar:
    return is_outside(positions_in(window, load(row, col), row), row)


@compiled
def _fits(row: Pointer, width: int) -> bool:
    """Whether it stays in its window. This looks from the end, where masks usually are."""
    window, tail = _window(row), one_register(row)
    col = width - step_of(row)
    while col > 0 and not _leaves(window, row, col):
        col -= step_of(row)
    end = col + step_of(row)
    while end > 0 and not _leaves(window, tail, max(end - step_of(tail), 0)):
        end -= step_of(tail)
    return end <= 0


@compiled
def _survey(row: Pointer, width: int, whole: int) -> Careful:
    live, masked = whole, negligible_below(read(row, 0))
    while live and not any_lane(~(load(row, live - step_of(row)) < masked)):
        live -= step_of(row)
    running_max, tail, col = start_max(row), one_register(row), 0
    while col < live:
        running_max = update_max(running_max, row, col)
        col += step_of(row)
    while whole < width:
        running_max = update_max(running_max, tail, tail_start(tail, whole, width))
        whole += step_of(tail)
    return Careful(safe_max(finish_max(running_max, row)), live)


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
    xs = strided(x + (x_offset + first * x_row_stride), x_stride, width)
    outs = strided(out + (out_offset + first * out_row_stride), out_stride, width)
    ring = Ring(xs, x_row_stride, outs, out_row_stride, buffer_for(x, scratch), slot, lag)
    whole, last = width - width % step_of(x), (width - 1) * x_stride

    index = 0
    while index < count:
        tried, following = -1, _window(xs + index * x_row_stride)
        while HAS_FMA and index < count:
            turn = _turn(ring, index)
            # A row early, or the loop would start by waiting for it.
            next_row = turn.row + (x_row_stride if index + 1 < count else 0)
            window, following = following, _window(next_row)
            row_sum, seen = one_pass(window, turn, whole, width, quick_ahead, index >= lag)
            if is_outside(seen, x) or _is_flat(turn.row, last):
                tried = index
                break
            write(turn.kept, slot - 1, 1 / astype_like(row_sum, turn.scale))
            index += 1

        while index < count:
            turn = _turn(ring, index)
            may_be_quick = HAS_FMA and index != tried and not _is_flat(turn.row, last)
            if may_be_quick and _fits(turn.row, width):
                break
            shift, writes = _survey(turn.row, width, whole), index >= lag and index != tried
            row_sum, _ = one_pass(shift, turn, shift.live, width, careful_ahead, writes)
            for col in range(shift.live, whole, step_of(x)):
                prefetch(turn.row, col + careful_ahead)
                if writes:
                    write_step(turn, col)
                store(turn.kept, col, full(turn.kept, 0))
            write(turn.kept, slot - 1, normalizer(astype_like(row_sum, turn.scale), zero_masked))
            index += 1

    for index in range(max(count, lag), count + lag):
        turn = _turn(ring, index)
        for col in range(0, whole, step_of(x)):
            write_step(turn, col)
        for col in range(whole, width, step_of(one_register(x))):
            write_tail_step(turn, col, width)
