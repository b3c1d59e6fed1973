"""The arithmetic and addressing that the softmax kernels share."""

import math

import numpy as np

from ..simd.arithmetic import maximum, multiply_add, where
from ..simd.bridge import compiled, inline
from ..simd.memory import lane_index, read
from ..simd.pointer import Pointer
from ..simd.vector import Scalar, Vector

STEPS_PER_SUM = 32
"""A float32 sum drifts as it grows, so it is moved into a float64 one after this many steps."""

# 2^f on [-1/2, 1/2], lowest power first; minimax with the constant held at 1, so that equal
# inputs give exact fractions. Relative errors: 1e-4, 3e-6, 9e-8 and (Taylor's) 9e-15.
_POWER_OF_TWO = {
    "bfloat16": [1, 0.693282927, 0.24221096, 0.0550089331],
    "float16": [1, 0.693124193, 0.240240986, 0.0559064245, 0.00958285234],
    "float32": [1, 0.693146978, 0.240222421, 0.0555073373, 0.00967151264, 0.00132647308],
    "float64": [math.log(2) ** power / math.factorial(power) for power in range(12)],
}
_LOG2_E = math.log2(math.e)


@inline
def exp(x: Vector, result: Pointer) -> Vector:
    """e^x for x <= 0, as precise as `result`'s dtype needs. NaN stays NaN; -inf gives exactly 0."""
    info = np.finfo(x.dtype)
    # float64 reaches its subnormals by borrowing from the polynomial; float32 flushes them.
    borrowed = 64 if x.dtype == "float64" else 0
    bias = info.maxexp - 1 + borrowed
    x = maximum(-bias / _LOG2_E, x)
    # Adding `magic` rounds to an integer, and leaves it, biased, in the low bits.
    magic = 1.5 * 2.0**info.nmant + bias
    rounded = multiply_add(x, _LOG2_E, magic)
    fraction = multiply_add(x, _LOG2_E, magic - rounded)
    *lower, highest = [term * 2.0**-borrowed for term in _POWER_OF_TWO[result.access.dtype]]
    power = x.like(highest)
    for term in reversed(lower):
        power = multiply_add(power, fraction, term)
    return power * (rounded.view(f"int{info.bits}") << info.nmant).view(x.dtype)


@inline
def shift_for(row_max: Vector) -> Vector:
    """What to subtract. A row of nothing but -inf then weighs 0, and still shows a stray NaN."""
    return where(row_max.equals(-math.inf), 0, row_max)


@inline
def scale_for(weight: Vector, zero_masked: Scalar) -> Vector:
    """1 / weight. A masked row's is inf, which makes NaN of its zeros, unless zeros are wanted."""
    masked_scale = where(zero_masked > 0, weight.like(0), math.inf)
    return where(weight.equals(0), masked_scale, 1 / weight)


@inline
def tail_start(tail: Pointer, col: Scalar, width: Scalar) -> Scalar:
    """A row's last load steps back to end with the row, so that it is a whole vector too."""
    overhang = col + tail.access.lanes - width
    return col if tail.access.gather else col - maximum(overhang, 0)


@inline
def only_new(weights: Vector, tail: Pointer, col: Scalar, width: Scalar) -> Vector:
    """Zero the lanes of a tail load that repeat an element."""
    if tail.access.lanes == 1:
        return weights
    repeats = maximum(col + tail.access.lanes - width, 0)
    if tail.access.gather:
        return where(lane_index(tail) < tail.access.lanes - repeats, weights, 0)
    return where(lane_index(tail) >= repeats, weights, 0)


@compiled
def locate(index: int, axes: Pointer) -> tuple[int, int]:
    """Offsets in x and out. `axes` holds a size and two strides for each axis, fastest first."""
    x_offset = out_offset = 0
    while index:
        index, position = divmod(index, read(axes, 0))
        x_offset += position * read(axes, 1)
        out_offset += position * read(axes, 2)
        axes = axes + 3
    return x_offset, out_offset
