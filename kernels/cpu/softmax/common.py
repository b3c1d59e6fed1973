"""The arithmetic and addressing that the softmax kernels share."""

import math

from ..simd import Pointer, Scalar, Vector, compiled, inline, lane_index, maximum, read, where

PREFETCH_AHEAD = 512
"""Elements."""
STEPS_PER_SUM = 32
"""A float32 sum's rounding error grows with it, so after this many steps it moves into float64."""


@inline
def safe_max(row_max: Vector) -> Vector:
    """What to subtract: 0 for a row of -inf, which then sums to 0 and still shows a stray NaN."""
    return where(row_max == -math.inf, 0, row_max)


@inline
def normalizer(row_sum: Vector, zero_masked: Scalar) -> Vector:
    """1 / row_sum. A masked row's is inf, which turns its zeros to NaN, unless zeros are wanted."""
    masked_scale = where(zero_masked > 0, row_sum.like(0), math.inf)
    return where(row_sum == 0, masked_scale, 1 / row_sum)


@inline
def tail_start(tail: Pointer, col: Scalar, width: Scalar) -> Scalar:
    """A row's last load steps back to end with the row, so that it is a whole vector too."""
    overhang = col + tail.access.lanes - width
    return col if tail.access.gather else col - maximum(overhang, 0)


@inline
def zero_repeats(exps: Vector, tail: Pointer, col: Scalar, width: Scalar) -> Vector:
    """Zero the lanes of a tail load that repeat an element."""
    if tail.access.lanes == 1:
        return exps
    repeats = maximum(col + tail.access.lanes - width, 0)
    if tail.access.gather:
        return where(lane_index(tail) < tail.access.lanes - repeats, exps, 0)
    return where(lane_index(tail) >= repeats, exps, 0)


@compiled
def offsets_of(index: int, axes: Pointer) -> tuple[int, int]:
    """Offsets in x and out. `axes` holds a size and two strides for each axis, fastest first."""
    x_offset = out_offset = 0
    while index:
        index, position = divmod(index, read(axes, 0))
        x_offset += position * read(axes, 1)
        out_offset += position * read(axes, 2)
        axes = axes + 3
    return x_offset, out_offset
