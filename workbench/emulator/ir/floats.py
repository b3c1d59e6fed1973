"""Decode the floats that are narrower than f32, and encode them with a GPU's rounding."""

from functools import cache

import numpy as np

from workbench.emulator.ir.values import DTYPES, NARROW, Array, as_bits
from workbench.emulator.native import floats
from workbench.formats.elements import ElementFormat

_F16_OVERFLOW = 2.0**16  # It has the code of inf.


def is_float(element: str) -> bool:
    return element in NARROW or element in ("f32", "f64")


@cache
def values_of(format: ElementFormat) -> Array:
    """The f32 that each code stands for."""
    return np.array(format.values, np.float32)


def decode(value: Array, element: str) -> Array:
    """A value that NumPy can compute with: f32 for the narrow floats, and otherwise itself."""
    if element not in NARROW:
        return value
    # NumPy's sums go by the layout, so a transposed tile of bf16 stays one, and others do not.
    codes = _packed(value) if element == "bf16" else contiguous(value)
    out = np.empty_like(codes, np.float32)
    if codes.itemsize == 1:
        floats.from_bytes(codes.ravel(), values_of(NARROW[element]), out.ravel())
    else:
        convert = floats.from_bf16 if element == "bf16" else floats.from_f16
        convert(codes.ravel("K"), out.ravel("K"))
    return out


def contiguous(x: Array) -> Array:
    """`x` in C's order, and writeable, as the compiled loops want it."""
    if x.flags.c_contiguous and x.flags.writeable:
        return x
    if x.ndim != 3 or not (x.mT.flags.c_contiguous and x.flags.writeable):
        return x.copy()
    floats.transposed(as_bits(x.mT), as_bits(out := np.empty(x.shape, x.dtype)))
    return out


def _packed(x: Array) -> Array:
    """`x` without gaps, and with its axes in the order that they have in memory."""
    return x if x.flags.c_contiguous and x.flags.writeable else x.copy("K")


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
    x = _packed(x.astype(np.float32, copy=False))
    codes = np.empty_like(x, DTYPES[element])
    flat = x.ravel("K"), codes.ravel("K")
    if element == "bf16":
        has_nan = floats.to_bf16(*flat)
    else:
        limit = format.largest if format.bits == 8 else _F16_OVERFLOW
        shape = format.mantissa_bits, format.min_exponent, limit, "FNUZ" not in element
        has_nan = floats.to_narrow(*flat, *shape)
    if has_nan:
        codes[np.isnan(x)] = as_bits(x[np.isnan(x)].astype(format.dtype))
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
