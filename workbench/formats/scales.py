"""A block's scale, and the rules that choose it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from workbench.formats.elements import E4M3, E4M3FNUZ, INT8, ElementFormat

SCALE_BIAS = 127
"""An E8M0 byte s is worth 2^(s - SCALE_BIAS)."""
NAN_SCALE = 255


@dataclass(frozen=True)
class ScaleFormat:
    name: str
    dtype_name: str
    element: ElementFormat | None = None
    """The float that the byte is, or None for a power of two and for float32."""

    @property
    def is_float32(self) -> bool:
        """The others are bytes."""
        return self.dtype_name == "float32"

    @property
    def mantissa_bits(self) -> int:
        return self.element.mantissa_bits if self.element else 0

    @cached_property
    def values(self) -> tuple[float, ...]:
        """What each byte is worth."""
        if self.is_float32:
            raise TypeError("A float32 scale is no byte.")
        if self.element:
            return self.element.values
        return (*(2.0 ** (byte - SCALE_BIAS) for byte in range(NAN_SCALE)), math.nan)

    @cached_property
    def one(self) -> int:
        return 1 if self.is_float32 else self.values.index(1)

    @cached_property
    def nan(self) -> int:
        return next(byte for byte, value in enumerate(self.values) if math.isnan(value))


E8M0_SCALE = ScaleFormat("E8M0", "float8_e8m0fnu")
E4M3_SCALE = ScaleFormat("E4M3", E4M3.dtype_name, E4M3)
F32_SCALE = ScaleFormat("F32", "float32")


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


@dataclass(frozen=True)
class FloatRecipe:
    """For a float32 scale: s = max(a, least_amax) / L, and x / s, all in float32."""

    least_amax: float = 0.0
    is_power_of_two: bool = False
    """Whether s is then rounded up to one, which DeepSeek calls UE8M0."""
    other_largest: tuple[ElementFormat, float] | None = None
    """An element for which L is not its largest value."""

    def largest(self, element: ElementFormat) -> float:
        special, value = self.other_largest or (None, 0.0)
        return value if element == special else element.largest


LEAST_FLOAT_SCALE = 2.0**-126
FLOAT_RECIPES = {
    "amax": FloatRecipe(),
    "ue8m0": FloatRecipe(is_power_of_two=True),
    "deepseek": FloatRecipe(1e-4),
    "deepseek_ue8m0": FloatRecipe(1e-4, is_power_of_two=True),
    "vllm": FloatRecipe(1e-10, other_largest=(E4M3FNUZ, 224.0)),
    "compressed-tensors": FloatRecipe(other_largest=(INT8, 127.5)),
}
