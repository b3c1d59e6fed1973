"""The exponential, by a polynomial that is no longer than its result's dtype needs."""

import math

import numpy as np

from .arithmetic import maximum, multiply_add
from .bridge import inline
from .pointer import Pointer
from .vector import Vector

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
