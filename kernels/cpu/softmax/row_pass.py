"""The loop of the rows kernel, in its quick form and its careful one."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from ..simd import (
    Pointer,
    Scalar,
    Vector,
    Window,
    bits_of,
    compiled,
    exp,
    exp_in_window,
    full,
    inline,
    load,
    one_register,
    prefetch,
    reduce_sum,
    step_of,
    store,
)
from .common import (
    PREFETCH_AHEAD,
    STEPS_PER_SUM,
    tail_start,
    zero_repeats,
)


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


def _folded(vector: Vector, combine: Callable[[Vector, Vector], Vector], row: Pointer) -> Vector:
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
        write_step(turn, col)
    store(turn.kept, col, exps)
    return Totals(totals.sums + _folded(exps, operator.add, turn.row), seen)


@inline
def write_step(turn: Turn, col: Scalar) -> None:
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
def write_tail_step(turn: Turn, col: Scalar, width: Scalar) -> None:
    tail = one_register(turn.out)
    store(tail, tail_start(tail, col, width), load(one_register(turn.kept), col) * turn.scale)


@compiled
def one_pass(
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
            write_tail_step(turn, col, width)
        totals = _tail_step(shift, turn, col, width, totals)
        col += step_of(one_register(turn.row))
    return row_sum + reduce_sum(totals.sums), totals.positions
