"""Softmax down the columns of a panel: each lane is its own softmax, and nothing is reduced across.

Going down one column would use four bytes of each cache line. So the panel is read in memory
order, three times, with a maximum and a sum for each column kept in L1.
"""

import math

from ..simd import (
    Pointer,
    astype,
    astype_like,
    buffer_for,
    cast,
    exp,
    full,
    load,
    maximum,
    prefetch,
    step_of,
    store,
)
from .common import STEPS_PER_SUM, locate, scale_for, shift_for, tail_start

SCRATCH_BYTES_PER_COLUMN = 24
_PREFETCH_ROWS = 4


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
    x_offset, out_offset = locate(outer, outer_axes)
    top, result = x + (x_offset + begin), out + (out_offset + begin)
    lanes = step_of(x)
    last_col = (width - 1) // lanes * lanes
    slots = last_col + lanes
    shifts = buffer_for(x, scratch)
    sums = buffer_for(x, scratch + 8 * slots)
    weights = cast(buffer_for(x, scratch + 16 * slots), "float64")

    for col in range(0, width, lanes):
        store(shifts, col, full(x, -math.inf))
        store(sums, col, full(x, 0))
        store(weights, col, full(weights, 0))
    for index in range(height):
        row = top + index * x_stride
        for col in range(0, width, lanes):
            prefetch(row, col + _PREFETCH_ROWS * x_stride)
            store(shifts, col, maximum(load(row, tail_start(x, col, width)), load(shifts, col)))
    for col in range(0, width, lanes):
        store(shifts, col, shift_for(load(shifts, col)))

    for start in range(0, height, STEPS_PER_SUM):
        for index in range(start, min(start + STEPS_PER_SUM, height)):
            row = top + index * x_stride
            for col in range(0, width, lanes):
                prefetch(row, col + _PREFETCH_ROWS * x_stride)
                values = load(row, tail_start(x, col, width))
                store(sums, col, load(sums, col) + exp(values - load(shifts, col), out))
        for col in range(0, width, lanes):
            store(weights, col, load(weights, col) + astype(load(sums, col), "float64"))
            store(sums, col, full(x, 0))

    scales = sums
    for col in range(0, width, lanes):
        store(scales, col, scale_for(astype_like(load(weights, col), full(x, 0)), zero_masked))
    for index in range(height):
        row, written = top + index * x_stride, result + index * out_stride
        # Read before anything is written: it overlaps its neighbour, and out may be x.
        last = load(row, width - lanes) - load(shifts, last_col)
        for col in range(0, last_col, lanes):
            prefetch(row, col + _PREFETCH_ROWS * x_stride)
            prefetch(written, col + _PREFETCH_ROWS * out_stride)
            store(written, col, exp(load(row, col) - load(shifts, col), out) * load(scales, col))
        store(written, width - lanes, exp(last, out) * load(scales, last_col))
