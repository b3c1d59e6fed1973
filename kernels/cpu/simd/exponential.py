"""The exponential, by a polynomial that is no longer than its result's dtype needs.

Both forms split x * log2(e) into a whole part, which becomes the result's exponent, and a fraction,
which goes through the polynomial. `exp` takes any x <= 0. `exp_in_window` is for a softmax, where a
common factor cancels. It takes only the x near some centre, and so needs no subtraction and no
clamp: the centre is part of the constant that does the rounding.

That rounding adds x to a float between 2 and 4, so scaled that it leaves this *position*:

    | 0 | 1 0 0 0 0 0 0 0 | 0 0 ... 0 | binade in the window | part of the binade |

Any x outside the window, NaN and inf too, sets one of the zero bits. So the OR of many positions
tells whether all were inside, at one instruction for each.
"""

import math
from typing import NamedTuple

import numpy as np

from .arithmetic import any_lane, maximum, multiply_add, where
from .bridge import inline
from .isa import HAS_FMA, IS_X86
from .pointer import Pointer
from .vector import Scalar, Vector

# 2^f on [-1/2, 1/2], lowest power first; minimax with the constant held at 1, so that equal
# inputs give exact fractions. Relative errors: 1e-4, 3e-6, 9e-8 and (Taylor's) 9e-15.
_POWER_OF_TWO = {
    "bfloat16": [1, 0.693282927, 0.24221096, 0.0550089331],
    "float16": [1, 0.693124193, 0.240240986, 0.0559064245, 0.00958285234],
    "float32": [1, 0.693146978, 0.240222421, 0.0555073373, 0.00967151264, 0.00132647308],
    "float64": [math.log(2) ** power / math.factorial(power) for power in range(12)],
}
# 2^f on [-1/8, 1/8], with a relative error of 3e-7.
_QUARTER_POWER = [0.999999707, 0.693147628, 0.240376712, 0.0554832785]
_LOG2_E = math.log2(math.e)
# Further out, the rounding constant would leave its binade, or a position could be exactly 0.
_FURTHEST_CENTRE = 2.0**15


def _borrowed(dtype: str) -> int:
    """float64 reaches its subnormals by borrowing from the polynomial; float32 flushes them."""
    return 64 if dtype == "float64" else 0


@inline
def negligible_below(x: Scalar) -> Scalar:
    """Below this, `exp(y - x)` is 0."""
    return x - (np.finfo(x.dtype).maxexp + _borrowed(x.dtype)) / _LOG2_E


@inline
def exp(x: Vector, result: Pointer) -> Vector:
    """e^x for x <= 0, as precise as `result`'s dtype needs. NaN stays NaN; -inf gives exactly 0."""
    info, borrowed = np.finfo(x.dtype), _borrowed(x.dtype)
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


class Window(NamedTuple):
    """Half of the dtype's binades: 44 either side of the centre in float32, and 355 in float64."""

    origin: Scalar
    """The position of x = 0."""


class _Scale(NamedTuple):
    binades: int
    parts: int
    """Of a binade. Quarters come from a table in a register, which spares two multiply-adds."""
    binade: float
    """How far a position moves for each."""

    @classmethod
    def of(cls, row: Pointer) -> "_Scale":
        info = np.finfo(row.access.compute_dtype)
        has_table = IS_X86 and (row.access.dtype, row.access.lanes) == ("float32", 8)
        parts = 4 if has_table else 1
        return cls(info.maxexp, parts, parts * 2.0 ** (1 - info.nmant))


@inline
def window_around(centre: Scalar, row: Pointer) -> Window:
    """It is empty if the centre is far out or NaN, or if this CPU rounds within a multiply-add."""
    scale = _Scale.of(row)
    origin = multiply_add(centre, -_LOG2_E * scale.binade, 2 + scale.binades // 2 * scale.binade)
    return Window(where(abs(centre) < (_FURTHEST_CENTRE if HAS_FMA else 0), origin, math.nan))


@inline
def positions_in(window: Window, x: Vector, row: Pointer) -> Vector:
    """As integers."""
    position = multiply_add(x, _LOG2_E * _Scale.of(row).binade, window.origin)
    return position.view(f"int{np.finfo(x.dtype).bits}")


@inline
def is_outside(positions: Vector, row: Pointer) -> Scalar:
    """Whether any is. They may have been joined by OR."""
    scale, two = _Scale.of(row), 1 << np.iinfo(positions.dtype).bits - 2
    return any_lane(positions & ~(two | scale.binades * scale.parts - 1) != 0)


@inline
def exp_in_window(window: Window, x: Vector, row: Pointer) -> tuple[Vector, Vector]:
    """e^x times a factor that depends on the window alone, and x's positions.

    Inside the window it is a normal number, with room to sum 2^40 of them; outside, it is garbage.
    """
    scale, info = _Scale.of(row), np.finfo(x.dtype)
    positions = positions_in(window, x, row)
    fraction = multiply_add(x, _LOG2_E * scale.binade, window.origin - positions.view(x.dtype))
    # The polynomial is divided by its highest term, which makes its first step an addition.
    terms = _QUARTER_POWER if scale.parts > 1 else _POWER_OF_TWO[row.access.dtype]
    scaled = [term / scale.binade**power for power, term in enumerate(terms)]
    *lower, second = [term / scaled[-1] for term in scaled[:-1]]
    power = fraction + second
    for term in reversed(lower):
        power = multiply_add(power, fraction, term)
    if scale.parts == 1:
        return (power.view(positions.dtype) + (positions << info.nmant)).view(x.dtype), positions
    # The quarter's two bits are shifted into the mantissa, so the table takes them out again.
    shift = info.nmant - 2
    quarters = np.exp2(np.arange(4) / 4 - 2).astype(np.float32).view(np.int32)
    table = positions.like([*(quarters - (np.arange(4) << shift))] * 2).view(x.dtype)
    found = table.intrinsic("llvm.x86.avx.vpermilvar.ps.256", positions).view(positions.dtype)
    return power * (found + (positions << shift)).view(x.dtype), positions
