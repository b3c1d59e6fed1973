"""Softmax down the columns of a panel: each lane is its own softmax, and nothing is reduced across.

Going down one column would use four bytes of each cache line. So the panel is read in memory
order, three times, with a maximum and a sum for each column kept in L1.
"""

import math
from typing import Any, NamedTuple

from ..runtime import partition
from ..simd import (
    Pointer,
    Scalar,
    astype,
    astype_like,
    buffer_for,
    cast,
    exp,
    full,
    inline,
    load,
    maximum,
    prefetch,
    step_of,
    store,
)
from .common import STEPS_PER_SUM, normalizer, offsets_of, safe_max, tail_start

_PREFETCH_ROWS = 4


class Scratch(NamedTuple):
    maxima: Any
    partial_sums: Any
    sums: Any


@inline
def scratch_sizes(columns: Scalar) -> Scratch:
    """A float64's room in each, for `columns` that fill whole registers."""
    return Scratch(maxima=8 * columns, partial_sums=8 * columns, sums=8 * columns)


def softmax_columns(
    task: int,
    scratch: Pointer,
    x: Pointer,
    out: Pointer,
    outer_axes: Pointer,
    height: int,
    x_stride: int,
    out_stride: int,
    columns: int,
    panels: int,
    panel_width: int,
    zero_masked: int,
) -> None:
    outer, panel = divmod(task, panels)
    begin = panel * panel_width
    width = columns - begin if panel == panels - 1 else panel_width
    x_offset, out_offset = offsets_of(outer, outer_axes)
    top, result = x + (x_offset + begin), out + (out_offset + begin)
    lanes = step_of(x)
    last_col = (width - 1) // lanes * lanes
    parts = partition(scratch, scratch_sizes(last_col + lanes))
    maxima, partial_sums = buffer_for(x, parts.maxima), buffer_for(x, parts.partial_sums)
    sums = cast(buffer_for(x, parts.sums), "float64")

    for col in range(0, width, lanes):
        store(maxima, col, full(x, -math.inf))
        store(partial_sums, col, full(x, 0))
        store(sums, col, full(sums, 0))
    for index in range(height):
        row = top + index * x_stride
        for col in range(0, width, lanes):
            prefetch(row, col + _PREFETCH_ROWS * x_stride)
            store(maxima, col, maximum(load(row, tail_start(x, col, width)), load(maxima, col)))
    for col in range(0, width, lanes):
        store(maxima, col, safe_max(load(maxima, col)))

    for start in range(0, height, STEPS_PER_SUM):
        for index in range(start, min(start + STEPS_PER_SUM, height)):
            row = top + index * x_stride
            for col in range(0, width, lanes):
                prefetch(row, col + _PREFETCH_ROWS * x_stride)
                values = load(row, tail_start(x, col, width))
                store(
                    partial_sums,
                    col,
                    load(partial_sums, col) + exp(values - load(maxima, col), out),
                )
        for col in range(0, width, lanes):
            store(sums, col, load(sums, col) + astype(load(partial_sums, col), "float64"))
            store(partial_sums, col, full(x, 0))

    scales = partial_sums
    for col in range(0, width, lanes):
        store(scales, col, normalizer(astype_like(load(sums, col), full(x, 0)), zero_masked))
    for index in range(height):
        row, written = top + index * x_stride, result + index * out_stride
        # Read before anything is written: it overlaps its neighbour, and out may be x.
        last = load(row, width - lanes) - load(maxima, last_col)
        for col in range(0, last_col, lanes):
            prefetch(row, col + _PREFETCH_ROWS * x_stride)
            prefetch(written, col + _PREFETCH_ROWS * out_stride)
            store(written, col, exp(load(row, col) - load(maxima, col), out) * load(scales, col))
        store(written, width - lanes, exp(last, out) * load(scales, last_col))
