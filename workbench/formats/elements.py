"""The small floats that a block holds (OCP Microscaling 1.0)."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal


@dataclass(frozen=True)
class ElementFormat:
    """A float of at most eight bits, with a sign and subnormals."""

    name: str
    exponent_bits: int
    mantissa_bits: int
    specials: Literal["none", "nan", "ieee"] = "none"
    """With "nan" the last magnitude is NaN. With "ieee" the last binade is inf, and then NaNs."""
    dtype_name: str = "uint8"
    """torch's name for its bytes."""

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def per_byte(self) -> int:
        """Two FP4 codes share a byte. An FP6 code has the low bits of its own."""
        return 8 // self.bits

    @property
    def magnitude_mask(self) -> int:
        return (1 << self.bits - 1) - 1

    @property
    def min_exponent(self) -> int:
        """Of the smallest normal number."""
        return 2 - (1 << self.exponent_bits - 1)

    @property
    def max_exponent(self) -> int:
        return math.frexp(self.largest)[1] - 1

    @cached_property
    def largest(self) -> float:
        return max(filter(math.isfinite, self.values))

    @cached_property
    def values(self) -> tuple[float, ...]:
        """What each code is worth."""
        steps = 2**self.mantissa_bits
        sizes = [
            (bool(field) + mantissa / steps) * 2.0 ** (self.min_exponent + max(field - 1, 0))
            for field in range(2**self.exponent_bits)
            for mantissa in range(steps)
        ]
        last = {"none": [], "nan": [math.nan], "ieee": [math.inf] + [math.nan] * (steps - 1)}
        sizes[len(sizes) - len(last[self.specials]) :] = last[self.specials]
        return (*sizes, *(-size for size in sizes))


E2M1 = ElementFormat("E2M1", 2, 1, dtype_name="float4_e2m1fn_x2")
E2M3 = ElementFormat("E2M3", 2, 3)
E3M2 = ElementFormat("E3M2", 3, 2)
E4M3 = ElementFormat("E4M3", 4, 3, "nan", "float8_e4m3fn")
E5M2 = ElementFormat("E5M2", 5, 2, "ieee", "float8_e5m2")
