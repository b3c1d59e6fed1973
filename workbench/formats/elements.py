"""The small floats that a block holds."""

from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class ElementFormat:
    """A small float with a sign, subnormals, and neither inf nor NaN."""

    name: str
    exponent_bits: int
    mantissa_bits: int

    @property
    def min_exponent(self) -> int:
        return 2 - self.max_exponent

    @property
    def max_exponent(self) -> int:
        return 1 << (self.exponent_bits - 1)

    @property
    def largest(self) -> float:
        return max(self.values)

    @cached_property
    def values(self) -> tuple[float, ...]:
        """What each code is worth."""
        steps = 2**self.mantissa_bits
        sizes = [
            (bool(field) + mantissa / steps) * 2.0 ** (self.min_exponent + max(field - 1, 0))
            for field in range(2**self.exponent_bits)
            for mantissa in range(steps)
        ]
        return (*sizes, *(-size for size in sizes))


E2M1 = ElementFormat("E2M1", exponent_bits=2, mantissa_bits=1)
