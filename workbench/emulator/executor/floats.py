"""The floats that are narrower than f32: from their bits, and back with a GPU's rounding."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from workbench.emulator.executor.values import DTYPES, Array, as_bits, as_unsigned


@dataclass(frozen=True)
class NarrowFloat:
    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: Literal["ieee", "nan at the top", "nan for -0", "none"]

    @property
    def sign_bit(self) -> int:
        return 1 << (self.exponent_bits + self.mantissa_bits)

    @cached_property
    def values(self) -> Array:
        """The f32 that each code stands for."""
        exponent, mantissa = np.divmod(np.arange(self.sign_bit), 1 << self.mantissa_bits)
        significand = mantissa / (1 << self.mantissa_bits) + (exponent > 0)
        magnitudes = np.ldexp(significand, np.maximum(exponent, 1) - self.bias)
        if self.specials == "ieee":
            top = exponent == exponent[-1]
            magnitudes[top] = np.where(mantissa[top] == 0, np.inf, np.nan)
        elif self.specials == "nan at the top":
            magnitudes[-1] = np.nan
        values = np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
        if self.specials == "nan for -0":
            values[self.sign_bit] = np.nan
        return values

    @cached_property
    def _finite(self) -> Array:
        magnitudes = self.values[: self.sign_bit].astype(np.float64)
        return magnitudes[np.isfinite(magnitudes)]

    def codes(self, x: Array, toward_zero: bool) -> Array:
        """8-bit formats saturate, as Triton's conversions do; 16-bit ones overflow to inf."""
        finite, size = self._finite, np.abs(x).astype(np.float64)
        saturates = self.sign_bit < 256
        steps = finite if saturates else np.append(finite, 2 * finite[-1] - finite[-2])
        codes = np.minimum(np.searchsorted(finite, size, "right") - 1, len(finite) - 1)
        if not toward_zero:
            above = np.minimum(codes + 1, len(steps) - 1)
            middle = (steps[codes] + steps[above]) / 2
            codes = np.where((size > middle) | ((size == middle) & (codes % 2 == 1)), above, codes)
        if not saturates:
            codes = np.where(np.isinf(x), len(finite), codes)
        negative, nan = np.signbit(x), self.sign_bit - 1
        if self.specials == "nan for -0":
            negative, nan = negative & (codes != 0), self.sign_bit
        return np.where(np.isnan(x), nan, codes + negative * self.sign_bit)


NARROW = {
    "f16": NarrowFloat(5, 10, 15, "ieee"),
    "bf16": NarrowFloat(8, 7, 127, "ieee"),
    "f8E5M2": NarrowFloat(5, 2, 15, "ieee"),
    "f8E4M3FN": NarrowFloat(4, 3, 7, "nan at the top"),
    "f8E5M2FNUZ": NarrowFloat(5, 2, 16, "nan for -0"),
    "f8E4M3FNUZ": NarrowFloat(4, 3, 8, "nan for -0"),
}
E2M1 = NarrowFloat(2, 1, 1, "none")


def is_float(element: str) -> bool:
    return element in NARROW or element in ("f32", "f64")


def decode(value: Array, element: str) -> Array:
    """A value that NumPy can compute with: f32 for the narrow floats, and otherwise itself."""
    if element == "bf16":
        return np.left_shift(value, 16, dtype=np.int32).view(np.float32)
    if element in NARROW:
        return NARROW[element].values.take(as_unsigned(value), mode="wrap")
    return value


def encode(x: Array, element: str, toward_zero: bool = False) -> Array:
    """The f32 or f64 `x` as an `element`, rounded once: to nearest even, or toward zero."""
    if element not in NARROW:
        rounded = x.astype(DTYPES[element], copy=False)
        if toward_zero:
            rounded = np.where(np.abs(rounded) > np.abs(x), np.nextafter(rounded, 0), rounded)
        return rounded
    if element == "f16" and not toward_zero:
        return as_bits(x.astype(np.float16))
    if element == "bf16" and not toward_zero and x.dtype == np.float32:
        bits = x.view(np.int32)
        codes: Array = ((bits >> 16 & 1) + bits + 0x7FFF >> 16).astype(np.int16)
        codes[np.isnan(x)] = 0x7FFF
        return codes
    return NARROW[element].codes(x, toward_zero).astype(DTYPES[element])
