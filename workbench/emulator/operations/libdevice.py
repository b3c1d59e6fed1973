"""NVIDIA's libdevice and AMD's twin of it.

A function of floats is computed in f64 and rounded once, so it is closer than a GPU's, whose fast
forms in particular are approximate. It flushes subnormals where the GPU's does.
"""

import operator
import re
from collections.abc import Callable
from fractions import Fraction
from functools import reduce
from typing import Any

import numpy as np

from workbench.emulator.ir import Operation
from workbench.emulator.ir.floats import decode, encode, is_float
from workbench.emulator.ir.values import DTYPES, Array, as_bits, as_unsigned
from workbench.emulator.operations.arithmetic import each_element, fma, multiply_high
from workbench.emulator.operations.integer_casts import CONVERSIONS
from workbench.emulator.operations.registry import Run, UnsupportedError, operation
from workbench.emulator.operations.subnormals import flushing
from workbench.triton_support.specialization import Specialization

Function = Callable[..., Any]


def _special(name: str) -> Function:
    def function(*operands: Array) -> Any:
        from scipy import special  # It is slow to import.

        return getattr(special, name)(*operands)

    return function


def _bessel(name: str, at_infinity: float = 0.0) -> Function:
    """SciPy gives NaN at infinity, and a number for a negative order. A GPU does the opposite."""

    def function(*operands: Array) -> Any:
        *order, x = operands
        limit = _special(name)(*order, np.sign(x)) * at_infinity
        values = np.where(np.isinf(x), limit, _special(name)(*operands))
        return np.where(order[0] < 0, np.nan, values) if order else values

    return function


def _round_half_away(x: Array) -> Any:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _remainder(x: Array, y: Array) -> Any:
    """This is IEEE's remainder, whose quotient is rounded to nearest even."""
    size, rest = np.abs(y), np.abs(np.fmod(x, 2 * y))
    turns = np.select([2 * rest <= size, 2 * (rest - size) < size], [0, size], 2 * size)
    return np.copysign(1, x) * (rest - turns)


def _logb(x: Array) -> Any:
    return np.select([x == 0, ~np.isfinite(x)], [-np.inf, np.abs(x)], np.frexp(x)[1] - 1)


def _norm(*operands: Array) -> Any:
    return reduce(np.hypot, operands)


def _sinpi(x: Array) -> Any:
    whole = np.rint(x)
    return np.sin(np.pi * (x - whole)) * (1 - 2 * np.abs(np.fmod(whole, 2)))


def _bit_length(x: Array) -> Any:
    for shift in (1, 2, 4, 8, 16, 32):
        x = x | x >> shift
    return np.bitwise_count(x)


def _reverse_bits(x: Array) -> Any:
    bits = 8 * x.itemsize
    return reduce(operator.or_, ((x >> bit & 1) << bits - 1 - bit for bit in range(bits)))


def _permute_bytes(x: Array, y: Array, selector: Array) -> Any:
    pool = y.astype(np.uint64) << 32 | x
    return sum((pool >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i for i in range(4))


def _signed_multiply_high(x: Array, y: Array) -> Any:
    return as_bits(multiply_high(as_unsigned(x), as_unsigned(y))) - (x < 0) * y - (y < 0) * x


_NUMPY = "cbrt ceil copysign cos cosh exp exp2 expm1 fabs floor fmod hypot isfinite isinf isnan"
_NUMPY += " log log10 log1p log2 rint signbit sin sinh sqrt tan tanh trunc"
_SCIPY = "erf erfc erfcinv erfcx erfinv exp10"
_OF_FLOATS: dict[str, Function] = {
    **{name: getattr(np, name) for name in _NUMPY.split()},
    **{name: _special(name) for name in _SCIPY.split()},
    **{name: _bessel(name) for name in ("j0", "j1", "y0", "y1", "yn")},
    **{x + name: _bessel(name, np.inf) for name in ("i0", "i1") for x in ("", "cyl_bessel_")},
    **{name: getattr(np, name) for name in ("acos", "acosh", "asin", "asinh", "atan", "atanh")},
    **dict.fromkeys(("pow", "powi", "pown"), np.power),
    **dict.fromkeys(("ldexp", "scalbn"), np.ldexp),
    **dict.fromkeys(("round", "llround"), _round_half_away),
    **dict.fromkeys(("nearbyint", "llrint"), np.rint),
    **dict.fromkeys(("norm3d", "norm4d"), _norm),
    **dict.fromkeys(("rhypot", "rnorm3d", "rnorm4d"), lambda *operands: 1 / _norm(*operands)),
    **dict.fromkeys(("rsqrt", "frsqrt_rn"), lambda x: 1 / np.sqrt(x)),
    "atan2": np.atan2,
    "cospi": lambda x: _sinpi(0.5 - np.abs(np.fmod(x, 2))),
    "fdim": lambda x, y: np.where(x <= y, 0, x - y),
    "fast_fdivide": lambda x, y: x / np.where(np.abs(y) > 2.0**126, y * np.inf, y),
    "fast_pow": lambda x, y: np.exp2(y * np.log2(x)),
    "finite": np.isfinite,
    "ilogb": lambda x: np.where(np.isnan(x), -np.inf, _logb(x)),
    "jn": _bessel("jv"),
    "lgamma": lambda x: _special("gammaln")(np.where(np.isinf(x), np.inf, x)),
    "logb": _logb,
    "normcdf": _special("ndtr"),
    "normcdfinv": _special("ndtri"),
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "remainder": _remainder,
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "sinpi": _sinpi,
    "tgamma": _special("gamma"),
}
_AS_THEY_ARE: dict[str, Function] = {
    **dict.fromkeys(("abs", "llabs", "iabs"), np.abs),
    **dict.fromkeys(("mulhi", "mul64hi"), _signed_multiply_high),
    "double2hiint": lambda x: as_bits(x) >> 32,
    "double2loint": as_bits,
    "fma": fma,
    "hadd": lambda x, y: x.astype(np.int64) + y >> 1,
    "mul24": lambda x, y: (x << 8 >> 8) * (y << 8 >> 8),
    "nextafter": np.nextafter,
    "rhadd": lambda x, y: x.astype(np.int64) + y + 1 >> 1,
    "sad": lambda x, y, z: np.abs(x.astype(np.int64) - y) + z,
}
_OF_UNSIGNED: dict[str, Function] = {
    **dict.fromkeys(("popc", "popcount"), np.bitwise_count),
    **dict.fromkeys(("umulhi", "umul64hi"), multiply_high),
    **{f"u{name}": _AS_THEY_ARE[name] for name in ("hadd", "rhadd", "sad")},
    "brev": _reverse_bits,
    "byte_perm": _permute_bytes,
    "clz": lambda x: 8 * x.itemsize - _bit_length(x),
    "ffs": lambda x: _bit_length(x & -x),
    "hiloint2double": lambda high, low: (high.astype(np.uint64) << 32 | low).view(np.float64),
    "umul24": _AS_THEY_ARE["mul24"],
}

# Of `add_rd` and its kin: the result to nearest, and a number with the sign of the exact result
# less that one, from the operands and that result as fractions.
_ROUNDED: dict[str, tuple[Function, Function]] = {
    "add": (np.add, lambda x, y, near: x + y - near),
    "sub": (np.subtract, lambda x, y, near: x - y - near),
    "mul": (np.multiply, lambda x, y, near: x * y - near),
    "div": (np.divide, lambda x, y, near: x / y - near if y else 0),
    "rcp": (np.reciprocal, lambda x, near: 1 / x - near if x else 0),
    "sqrt": (np.sqrt, lambda x, near: x - near * near),
    "fma": (fma, lambda x, y, z, near: x * y + z - near),
}
_TO_INTEGER = {"n": np.rint, "z": np.trunc, "u": np.ceil, "d": np.floor}


@operation("tt.extern_elementwise", flops=each_element(1))
def _extern(op: Operation, kernel: Specialization) -> Run:
    symbol, element = op.attributes["symbol"], op.result_types[0].element
    known = re.fullmatch(r"__(?:nv|ocml|ockl|triton_hip)_(\w+?)(?:_[fu]\d\d)?", symbol)
    if not known or (function := _find(known[1], DTYPES[element])) is None:
        raise UnsupportedError(f"the external function {symbol}")
    elements = [kind.element for kind in op.operand_types]
    to_integer = CONVERSIONS[kernel.target.backend]

    def run(*operands: Array) -> Array:
        result = function(*map(decode, operands, elements))
        if is_float(element):
            return encode(result, element)
        if result.dtype.kind == "f":
            return to_integer(result, elements[0], DTYPES[element])
        return result.astype(DTYPES[element])  # type: ignore[no-any-return]

    return flushing(run, op, kernel)


def _find(name: str, dtype: np.dtype[Any]) -> Function | None:
    for stem in (name, re.sub(r"(f|d|ll)$", "", name)):  # A suffix names the operands' type.
        if stem in _OF_FLOATS:
            return lambda *operands: _OF_FLOATS[stem](*map(_widened, operands))
        if stem in _OF_UNSIGNED:
            return lambda *operands: _OF_UNSIGNED[stem](*map(as_unsigned, operands))
        if stem in _AS_THEY_ARE:
            return _AS_THEY_ARE[stem]
    if name.startswith("fast_"):
        return _find(name.removeprefix("fast_"), dtype)
    if "_as_" in name:
        return lambda x: x.view(dtype)
    if found := re.fullmatch(r"[fd]?(add|sub|mul|div|rcp|sqrt|fma)f?_r([nzud])", name):
        function = _directed(*_ROUNDED[found[1]], found[2])
        if found[2] == "d" and found[1] in ("add", "sub", "fma"):  # A sum that cancels is -0.
            up = _directed(*_ROUNDED[found[1]], "u")
            return lambda x, *rest: -up(-x, *rest[:-1], -rest[-1])
        return function
    if found := re.fullmatch(r"(u?)[a-z]+2(u?)(int|ll|float|double)_r([nzud])", name):
        return _conversion(*found.groups(), dtype=dtype)
    return None


def _widened(x: Array) -> Array:
    return x.astype(np.float64) if x.dtype.kind == "f" else x


def _conversion(*name: str, dtype: np.dtype[Any]) -> Function:
    from_unsigned, to_unsigned, _, mode = name
    if dtype.kind == "i":
        through = np.dtype(f"{to_unsigned or 'i'}{dtype.itemsize}")
        return lambda x: CONVERSIONS["cuda"](_TO_INTEGER[mode](x), f"f{8 * x.itemsize}", through)
    convert = _directed(lambda x: x.astype(dtype), operator.sub, mode)
    return lambda x: convert(as_unsigned(x) if from_unsigned else x)


def _directed(nearest: Function, excess: Function, mode: str) -> Function:
    """`nearest`, rounded up ("u"), down ("d") or toward zero ("z") instead. It is slow."""

    def side(*numbers: float) -> int:
        *operands, near = numbers
        if not np.isfinite(np.array(operands, float)).all() or np.isnan(near):
            return 0
        # Past every float, so that an overflow counts as rounded away from zero.
        exact_near = Fraction(near) if np.isfinite(near) else int(np.sign(near)) * 2**4096
        difference = excess(*map(Fraction, operands), exact_near)
        return int(difference > 0) - int(difference < 0)

    def function(*operands: Array) -> Any:
        near = nearest(*operands)
        sides = np.vectorize(side, [near.dtype])(*(x.astype(object) for x in (*operands, near)))
        wanted = {"u": 1, "d": -1, "z": -np.sign(near)}[mode]
        return np.where((sides == wanted) & (sides != 0), np.nextafter(near, sides * np.inf), near)

    return nearest if mode == "n" else function
