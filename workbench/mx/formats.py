"""Element formats and scale rules, as data (OCP Microscaling 1.0)."""

from dataclasses import dataclass
from functools import cached_property
from numbers import Integral

from workbench.kernels.cpu.mx.e8m0 import NAN_SCALE as NAN_SCALE
from workbench.kernels.cpu.mx.e8m0 import SCALE_BIAS as SCALE_BIAS

MAX_BLOCK = 1 << 24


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


@dataclass(frozen=True)
class ScaleRule:
    """With a block's largest magnitude m * 2^e, the scale doubles when m passes `limit`."""

    limit: float
    inclusive: bool

    def threshold(self, mantissa_bits: int) -> int:
        """The smallest mantissa field that passes."""
        return int((self.limit - 1) * 2**mantissa_bits) + (not self.inclusive)


SCALE_RULES = {
    "floor": ScaleRule(2.0, inclusive=True),
    "even": ScaleRule(1.75, inclusive=True),
    "rceil": ScaleRule(1.5, inclusive=False),
    "ceil": ScaleRule(1.0, inclusive=False),
}


def checked_block(block: object, name: str = "block") -> int:
    if isinstance(block, bool) or not isinstance(block, Integral):
        raise TypeError(f"{name} = {block!r} is not an integer; use a power of two such as 32.")
    size = int(block)
    if size < 0:
        raise ValueError(f"{name} = {size} is negative; use a power of two such as 32.")
    if not 2 <= size <= MAX_BLOCK or size & (size - 1):
        raise ValueError(f"{name} = {size} is not a power of two from 2 to 2^24; 32 is usual.")
    return size


def check_whole_blocks(k: int, block: int, name: str = "block") -> None:
    if 0 < k < block:
        raise ValueError(f"K = {k} is below {name} = {block}; pad the last axis to {block}.")
    if k % block:
        raise ValueError(
            f"K = {k} is not a multiple of {name} = {block}; pad the last axis to {k + -k % block}."
        )
