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
    HAS_FMA,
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


class Turn(NamedTuple):
    """A row, and the earlier one whose slot in the scratch it takes."""

    row: Pointer
    kept: Pointer
    out: Pointer
    scale: Scalar


class Careful(NamedTuple):
    row_max: Scalar
    live: int
    """The whole steps from here on are masked."""


class Totals(NamedTuple):
    sums: Vector
    positions: Vector
    """Joined by OR."""


@inline
def _turn(rows: Pointer, outs: Pointer, ring: Pointer, index: Scalar, plan: "Ring") -> Turn:
    kept = ring + (index & plan.lag - 1) * plan.slot
    out = outs + (index - plan.lag) * plan.out_stride
    return Turn(rows + index * plan.x_stride, kept, out, read(kept, plan.slot - 1))


class Ring(NamedTuple):
    lag: int
    slot: int
    x_stride: int
    out_stride: int


def _folded(vector: Vector, combine: Any, row: Pointer) -> Vector:
    """Into one real register: 16-bit floats widen to two, and the loop has none to spare."""
    vector, half = vector.fold(combine), vector.lanes // 2
    if 16 * vector.lanes < row.access.isa.vector_bits or row.access.itemsize > 2:
        return vector
    return combine(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))


@inline
def _zeros(row: Pointer) -> Totals:
    sums = _folded(full(row, 0), operator.add, row)
    return Totals(sums, sums.view(f"int{bits_of(sums.dtype)}"))


def _exponentials(shift: Any, row: Pointer, col: Scalar, seen: Vector) -> tuple[Vector, Vector]:
    if isinstance(shift, Careful):
        return exp(load(row, col) - shift.row_max, row), seen
    exps, positions = exp_in_window(shift, load(row, col), row)
    return exps, seen | _folded(positions, operator.or_, row)


@inline
def _step(
    shift: Any, turn: Turn, col: Scalar, ahead: Scalar, totals: Totals, writes: bool
) -> Totals:
    prefetch(turn.row, col + ahead)
    exps, seen = _exponentials(shift, turn.row, col, totals.positions)
    if writes:
        _write_step(turn, col)
    store(turn.kept, col, exps)
    return Totals(totals.sums + _folded(exps, operator.add, turn.row), seen)


@inline
def _write_step(turn: Turn, col: Scalar) -> None:
    prefetch(turn.out, col + PREFETCH_AHEAD // 2)
    store(turn.out, col, load(turn.kept, col) * turn.scale)


@inline
def _tail_step(shift: Any, turn: Turn, col: Scalar, width: Scalar, totals: Totals) -> Totals:
    tail = one_register(turn.row)
    exps, seen = _exponentials(shift, tail, tail_start(tail, col, width), totals.positions)
    store(one_register(turn.kept), col, exps)
    fresh = zero_repeats(exps, tail, col, width)
    return Totals(totals.sums + _folded(fresh, operator.add, tail), seen)


@inline
def _write_tail_step(turn: Turn, col: Scalar, width: Scalar) -> None:
    tail = one_register(turn.out)
    store(tail, tail_start(tail, col, width), load(one_register(turn.kept), col) * turn.scale)


@compiled
def _one_pass(
    shift: Window | Careful, turn: Turn, live: int, width: int, ahead: int, writes: bool
) -> tuple[float, Vector]:
    """Returns the sum of the row's exponentials, and the OR of their positions.

    It leaves out the whole steps from `live` on.
    """
    step, totals, row_sum, col = step_of(turn.row), _zeros(turn.row), 0.0, 0
    while col < live:
        if col:
            row_sum += reduce_sum(totals.sums)
            totals = Totals(_zeros(turn.row).sums, totals.positions)
        stop = min(col + STEPS_PER_SUM * step, live)
        # Two loops, since a branch inside would cost every row a tenth.
        while writes and col < stop:
            totals = _step(shift, turn, col, ahead, totals, True)
            col += step
        while col < stop:
            totals = _step(shift, turn, col, ahead, totals, False)
            col += step
    col = width - width % step
    while col < width:
        if writes:
            _write_tail_step(turn, col, width)
        totals = _tail_step(shift, turn, col, width, totals)
        col += step_of(one_register(turn.row))
    return row_sum + reduce_sum(totals.sums), totals.positions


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
    slots, ring = buffer_for(x, scratch), Ring(lag, slot, x_row_stride, out_row_stride)
    whole, last = width - width % step_of(x), (width - 1) * x_stride

    index = 0
    while index < count:
        tried, following = -1, _window(xs + index * x_row_stride)
        while HAS_FMA and index < count:
            turn = _turn(xs, outs, slots, index, ring)
            # A row early, or the loop would start by waiting for it.
            next_row = turn.row + (x_row_stride if index + 1 < count else 0)
            window, following = following, _window(next_row)
            row_sum, seen = _one_pass(window, turn, whole, width, quick_ahead, index >= lag)
            # Only the careful pass gives a row of equal values exact fractions.
            if is_outside(seen, x) or _is_flat(turn.row, last):
                tried = index
                break
            write(turn.kept, slot - 1, 1 / astype_like(row_sum, turn.scale))
            index += 1

        while index < count:
            turn = _turn(xs, outs, slots, index, ring)
            if HAS_FMA and index != tried and not _is_flat(turn.row, last):
                if _fits(turn.row, width):
                    break
            shift, writes = _survey(turn.row, width, whole), index >= lag and index != tried
            row_sum, _ = _one_pass(shift, turn, shift.live, width, careful_ahead, writes)
            for col in range(shift.live, whole, step_of(x)):
                prefetch(turn.row, col + careful_ahead)
                if writes:
                    _write_step(turn, col)
                store(turn.kept, col, full(slots, 0))
            write(turn.kept, slot - 1, normalizer(astype_like(row_sum, turn.scale), zero_masked))
            index += 1

    for index in range(max(count, lag), count + lag):
        turn = _turn(xs, outs, slots, index, ring)
        for col in range(0, whole, step_of(x)):
            _write_step(turn, col)
        for col in range(whole, width, step_of(one_register(x))):
            _write_tail_step(turn, col, width)
