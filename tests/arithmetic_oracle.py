"""What each target's instructions give, in f64 and Python's integers, without the emulator's code.

The rules were read from the PTX and AMDGCN that Triton emits, and from the vendors' manuals.
"""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np

F16, F32, F64, BF16 = map(np.dtype, (np.float16, np.float32, np.float64, ml_dtypes.bfloat16))
E4M3, E5M2 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)
FNUZ = np.dtype(ml_dtypes.float8_e4m3fnuz), np.dtype(ml_dtypes.float8_e5m2fnuz)


def largest(dtype):
    return float(ml_dtypes.finfo(dtype).max)


def last_place(x, dtype):
    info = ml_dtypes.finfo(dtype)
    exponent = np.where(x == 0, info.minexp, np.frexp(x)[1] - 1)
    return np.ldexp(1.0, np.maximum(exponent, info.minexp) - info.nmant)


def half_away(x):
    return np.trunc(x + np.copysign(0.5, x))


def rounded(x, dtype, to_whole=np.rint, saturates=False):
    step = last_place(x, dtype)
    result = to_whole(x / step) * step
    stays_finite = saturates | (np.isfinite(x) & (to_whole is np.trunc))
    limit = np.where(stays_finite, largest(dtype), np.inf)
    result = np.where(np.abs(result) > largest(dtype), np.copysign(limit, x), result)
    return result + 0.0 if dtype in FNUZ else result  # These have no -0.


def rounded_exactly(number, dtype):
    """Of an integer or a fraction, which f64 may not hold."""
    if abs(number) >= 2**1024:
        return math.inf if number > 0 else -math.inf
    step = Fraction(float(last_place(float(number), dtype)))
    return math.copysign(round(number / step) * step, -1 if number < 0 else 1)


def fma(x, y, z, dtype):
    def one(x, y, z):
        if not (math.isfinite(x) and math.isfinite(y) and math.isfinite(z)):
            return z if math.isfinite(x) and math.isfinite(y) else x * y + z
        exact = Fraction(x) * Fraction(y) + Fraction(z)
        return rounded_exactly(exact, dtype) if exact else x * y + z

    return rounded(np.array(list(map(one, x.tolist(), y.tolist(), z.tolist()))), dtype)


def remainder(target, x, y, dtype):
    if not target.is_nvidia:
        return np.fmod(x, y)
    wide = F64 if dtype == F64 else F32
    return np.where(np.isinf(y), x, fma(-np.trunc(rounded(x / y, wide)), y, x, wide))


def flushed(x):
    return np.where(np.abs(x) < 2.0**-126, x * 0, x)


def held(x, bits, signed):
    """A conversion instruction: toward zero, held to its range, and 0 for NaN."""
    low, high = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)
    return 0 if math.isnan(x) else int(min(max(x, low), high))


def to_integer(target, x, source, dtype):
    """The low bits of this are the result."""
    bits, signed = 8 * dtype.itemsize, dtype.kind == "i"
    if target.is_nvidia:
        is_marked = math.isnan(x) and (source == F64 or bits == 64)
        return 1 << max(bits, 16) - 1 if is_marked else held(x, max(bits, 16), signed)
    if bits < 64 or source == F16:
        return held(x, 16 if source == F16 and bits <= 16 else 32, signed or bits == 8)
    if signed and source != F64:
        return to_integer(target, abs(x), source, np.dtype("u8")) * (-1 if x < 0 else 1)
    if not math.isfinite(x):
        return held(x, 32, signed) << 32
    high, low = divmod(int(x), 2**32)
    return held(high, 32, signed) << 32 | held(
        low if source == F64 else float(np.float32(low)), 32, False
    )


def to_fp8(target, x, source, dtype):
    """Masked where the target's routine gives garbage."""
    if target.name in ("sm_80", "sm_86"):
        if source == BF16:
            is_normal = (np.abs(x) >= 2.0**-14) & (np.abs(x) < 2.0**16)
            return np.ma.array(rounded(x, dtype, half_away), mask=~is_normal)
        result = rounded(rounded(x, F16, np.trunc), dtype, half_away)
        return np.where(np.isnan(x) & (source == F32), -0.0, result)
    if target.name == "sm_89" and source == F32:
        x = rounded(x, F16, np.trunc)
    if dtype in FNUZ:
        x = np.where(np.isinf(x), np.nan, x)
        x = rounded(x, F16, saturates=True) if target.name == "gfx90a" else x
    if target.name in ("gfx90a", "gfx942") and (source, dtype) == (F16, E4M3):
        x = np.where((np.abs(x) > 464) & (np.abs(x) < 480), np.nan, x)
    return rounded(x, dtype, saturates=True)


def from_fp8(target, codes, dtype):
    """Masked likewise."""
    x, source = codes.astype(np.float64), codes.dtype
    if source in FNUZ and target.name != "gfx942":
        if (target.name, source, dtype) == ("gfx950", FNUZ[1], BF16):
            return np.ma.array(2 * x, mask=~(np.abs(x) < 2**15))
        return np.where(np.isnan(x), -0.0, x)
    in_software = target.name != "gfx950" and (source == E5M2 or not target.is_nvidia)
    if dtype != BF16 or source in FNUZ or not in_software:
        return x
    bits = codes.view(np.uint8)
    number = 480.0 if source == E4M3 else 2.0**16 * (1 + bits % 4 / 4)
    return np.where(np.isfinite(x), x, np.where(bits > 127, -number, number))
