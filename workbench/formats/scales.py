"""A block's scale byte, and the rules that choose it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from workbench.formats.elements import E4M3, ElementFormat

SCALE_BIAS = 127
"""An E8M0 byte s is worth 2^(s - SCALE_BIAS)."""
NAN_SCALE = 255


@dataclass(frozen=True)
class ScaleFormat:
    name: str
    dtype_name: str
    element: ElementFormat | None = None
    """The float that the byte is, or None for a power of two."""

    @property
    def mantissa_bits(self) -> int:
        return self.element.mantissa_bits if self.element else 0

    @cached_property
    def values(self) -> tuple[float, ...]:
        """What each byte is worth."""
        if self.element:
            return self.element.values
        return (*(2.0 ** (byte - SCALE_BIAS) for byte in range(NAN_SCALE)), math.nan)

    @cached_property
    def one(self) -> int:
        return self.values.index(1)

    @cached_property
    def nan(self) -> int:
        return next(byte for byte, value in enumerate(self.values) if math.isnan(value))


E8M0_SCALE = ScaleFormat("E8M0", "float8_e8m0fnu")
E4M3_SCALE = ScaleFormat("E4M3", E4M3.dtype_name, E4M3)


@dataclass(frozen=True)
class ScaleRule:
    """For a power of two. With a block's largest magnitude m * 2^e, the scale puts 2^e in the
    element's last binade, and doubles when m passes `limit`."""

    limit: Callable[[ElementFormat], float]
    inclusive: bool

    def threshold(self, element: ElementFormat, mantissa_bits: int) -> int:
        """The smallest mantissa field that passes."""
        return int((self.limit(element) - 1) * 2**mantissa_bits) + (not self.inclusive)


SCALE_RULES = {
    "floor": ScaleRule(lambda _: 2.0, inclusive=True),
    "even": ScaleRule(lambda element: 2 - 0.5 ** (element.mantissa_bits + 1), inclusive=True),
    "rceil": ScaleRule(lambda element: element.largest / 2**element.max_exponent, inclusive=False),
    "ceil": ScaleRule(lambda _: 1.0, inclusive=False),
}


@dataclass(frozen=True)
class Recipe:
    """For a scale s that is a float, under a tensor scale g. All is in float32, so the order of
    operations counts. With a the block's largest magnitude, and L the element's:"""

    divides_in_turn: bool
    """s = (a / L) / g and x * ((1 / g) / s); or else s = a / (L g) and x / (s g)."""
    least_scale: float
    zero_block_scale: float


RECIPES = {
    "torchao": Recipe(divides_in_turn=True, least_scale=2.0**-6, zero_block_scale=2.0**-6),
    "modelopt": Recipe(divides_in_turn=False, least_scale=2.0**-9, zero_block_scale=1.0),
}
