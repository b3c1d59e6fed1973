"""Decode the floats that are narrower than f32, and encode them with a GPU's rounding."""

from functools import cache

import numpy as np

from workbench.emulator.ir.values import DTYPES, NARROW, Array, as_bits, as_unsigned
from workbench.formats.elements import ElementFormat


def is_float(element: str) -> bool:
    return element in NARROW or element in ("f32", "f64")


@cache
def values_of(format: ElementFormat) -> Array:
    """The f32 that each code stands for."""
    return np.array(format.values, np.float32)


def decode(value: Array, element: str) -> Array:
    """A value that NumPy can compute with: f32 for the narrow floats, and otherwise itself."""
    if element == "bf16":
        return np.left_shift(value, 16, dtype=np.int32).view(np.float32)
    if element in NARROW:
        return values_of(NARROW[element]).take(as_unsigned(value), mode="wrap")
    return value


def encode(x: Array, element: str, toward_zero: bool = False) -> Array:
    """The f32 or f64 `x` as an `element`, rounded once: to nearest even, or toward zero.

    The 8-bit formats saturate, as Triton's conversions do, and the wider ones overflow to inf.
    """
    if (format := NARROW.get(element)) is None:
        rounded = x.astype(DTYPES[element], copy=False)
        return _toward_zero(rounded, x, element) if toward_zero else rounded
    if x.dtype == np.float64:  # Rounding to odd first makes the second rounding harmless.
        cut = encode(x, "f32", toward_zero=True)
        x = (as_bits(cut) | (cut != x)).view(np.float32)
    if format.bits == 8:
        x = np.clip(x, -format.largest, format.largest)
    codes = as_bits(x.astype(format.dtype))
    return _toward_zero(codes, x, element) if toward_zero else codes


def encode_argument(value: float, element: str) -> Array:
    """A kernel's scalar argument. Triton's launcher makes a bf16 by cutting an f32 short."""
    if element == "bf16":
        return (as_bits(np.array([value], np.float32)) >> 16).astype(np.int16)
    return encode(np.array([value]), element)


def _toward_zero(nearest: Array, x: Array, element: str) -> Array:
    """Step back one code wherever rounding to nearest has moved away from zero."""
    grew = np.abs(decode(nearest, element)) > np.abs(x)
    return (as_bits(nearest) - grew).view(nearest.dtype)
