"""Softmax of rows so short that each would mostly wait for its own maximum and sum.

A step here is one register from each of several rows. A block of rows, which stays in L1, goes
through each of the three passes before the next pass starts, so nothing waits.
"""

from typing import Any, NamedTuple

from ..runtime import partition
from ..simd import (
    Pointer,
    Scalar,
    Vector,
    buffer_for,
    exp,
    inline,
    load,
    maximum,
    minimum,
    one_register,
    prefetch,
    read,
    reduce_max,
    reduce_sum,
    stack,
    step_of,
    store,
    write,
)
from .common import normalizer, offsets_of, safe_max, zero_repeats

BLOCK_STEPS = 4
"""A block has the rows of so many steps."""


class Scratch(NamedTuple):
    exps: Any
    statistics: Any
    """Each row's maximum, and then its scale."""


@inline
def scratch_sizes(rows: Scalar, padded_width: Scalar) -> Scratch:
    """A float64's room for each."""
    return Scratch(exps=8 * rows * padded_width, statistics=8 * rows)


@inline
def _rows_at_once(x: Pointer) -> int:
    return x.access.loads


@inline
def _rows(block: Pointer, stride: Scalar, first: Scalar, count: Scalar) -> tuple[Pointer, ...]:
    """Past the block's end, its last row again."""
    places = (minimum(first + row, count - 1) * stride for row in range(block.access.loads))
    return tuple((block + place).with_access(loads=1) for place in places)


@inline
def _load(rows: tuple[Pointer, ...], col: Scalar) -> Vector:
    return stack([load(row, col) for row in rows])


@inline
def _store(rows: tuple[Pointer, ...], col: Scalar, values: Vector) -> None:
    for row, register in zip(rows, values.split(), strict=True):
        store(row, col, register)


@inline
def _fresh(exps: Vector, x: Pointer, col: Scalar, width: Scalar) -> Vector:
    return stack([zero_repeats(each, one_register(x), col, width) for each in exps.split()])


@inline
def _keep_maxima(statistics: Pointer, maxima: Vector) -> None:
    for row, register in enumerate(maxima.split()):
        write(statistics, row, safe_max(reduce_max(register)))


@inline
def _keep_scales(statistics: Pointer, sums: Vector, zero_masked: Scalar) -> None:
    for row, register in enumerate(sums.split()):
        write(statistics, row, normalizer(reduce_sum(register), zero_masked))


@inline
def _spread(statistics: Pointer) -> Vector:
    """Each row's, in every lane of its register."""
    access = statistics.access
    return stack([read(statistics, row).splat(access.lanes) for row in range(access.loads)])


def softmax_short_rows(
    task: int,
    scratch: Pointer,
    x: Pointer,
    out: Pointer,
    outer_axes: Pointer,
    width: int,
    rows: int,
    x_row_stride: int,
    out_row_stride: int,
    rows_per_task: int,
    zero_masked: int,
) -> None:
    """A row is contiguous, and fills a register."""
    outer, part = divmod(task, (rows + rows_per_task - 1) // rows_per_task)
    end = min((part + 1) * rows_per_task, rows)
    x_offset, out_offset = offsets_of(outer, outer_axes)
    at_once, lanes = _rows_at_once(x), step_of(one_register(x))
    # The last load steps back to end with the row.
    last_col, last_start = (width - 1) // lanes * lanes, width - lanes
    block_rows, padded = BLOCK_STEPS * at_once, last_col + lanes
    parts = partition(scratch, scratch_sizes(block_rows, padded))
    exps, statistics = buffer_for(x, parts.exps), buffer_for(x, parts.statistics)

    for top in range(part * rows_per_task, end, block_rows):
        count = min(block_rows, end - top)
        xs, outs = x + (x_offset + top * x_row_stride), out + (out_offset + top * out_row_stride)
        for first in range(0, count, at_once):
            some = _rows(xs, x_row_stride, first, count)
            maxima = _load(some, last_start)
            for col in range(0, last_col, lanes):
                maxima = maximum(_load(some, col), maxima)
            _keep_maxima(statistics + first, maxima)

        for first in range(0, count, at_once):
            some, kept = _rows(xs, x_row_stride, first, count), exps + first * padded
            maxima = _spread(statistics + first)
            following = xs + (first + block_rows) * x_row_stride
            written = outs + first * out_row_stride
            prefetch(following, last_col * at_once)
            prefetch(written, last_col * at_once)
            weights = exp(_load(some, last_start) - maxima, x)
            store(kept, last_col * at_once, weights)
            sums = _fresh(weights, x, last_col, width)
            for col in range(0, last_col, lanes):
                prefetch(following, col * at_once)
                prefetch(written, col * at_once)
                weights = exp(_load(some, col) - maxima, x)
                store(kept, col * at_once, weights)
                sums += weights
            _keep_scales(statistics + first, sums, zero_masked)

        for first in range(0, count, at_once):
            some, kept = _rows(outs, out_row_stride, first, count), exps + first * padded
            scales = _spread(statistics + first)
            for col in range(0, last_col, lanes):
                _store(some, col, load(kept, col * at_once) * scales)
            _store(some, last_start, load(kept, last_col * at_once) * scales)
