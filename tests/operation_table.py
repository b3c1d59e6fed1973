"""The one table of operations on elements: an expression, its operands and what it must give.

`GROUPS` maps a name to a function from a target to rows. A group is compiled as one kernel.
"""

import math
import operator
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from tests import arithmetic_oracle as oracle
from tests.arithmetic_oracle import BF16, E4M3, E5M2, F16, F32, F64, FNUZ

SIZE = 2048
FLOATS = F16, BF16, F32, F64
INTEGERS = tuple(np.dtype(f"{kind}{size}") for size in (1, 2, 4, 8) for kind in "iu")
SPECIAL = [0.0, 1.0, 0.1, 0.5, 3.0, 127.0, 200.0, 448.0, 470.0, 65504.0, 7e4, 3e9, 1e19, 3e38]
SPECIAL += [6e-8, 2e-38, 1e-40, 1e-310, math.inf]
SPECIAL += [-x for x in SPECIAL] + [math.nan]


class Row(NamedTuple):
    expression: str
    """Of x, y and z."""
    operands: tuple[np.ndarray, ...]
    expected: np.ndarray
    """In f64 for a float. It is masked where only a card can tell."""
    dtype: np.dtype
    ulps: float = 0
    """How far the emulator may be from `expected`, in units of the last place."""
    card_ulps: float | np.ndarray = 0
    """The same for a card. With 0 for both, all three have the same bits, but for NaN's."""
    signs_zeros: bool = True
    spoilt: bool | np.ndarray = False
    """Where a card's result is undefined. The emulator reports the cause as a finding."""


def operands(special, random):
    """Every pair of special values, and then random ones."""
    pairs = np.array(list(product(special, repeat=2)), random.dtype).T
    x, y, z = random.reshape(3, SIZE)
    x[: pairs.shape[1]], y[: pairs.shape[1]] = pairs
    return x, y, z


def floats(dtype):
    random = np.random.default_rng(0).normal(0, 3, 3 * SIZE)
    return tuple(x.astype(dtype) for x in operands(SPECIAL, random))


def integers(dtype):
    limits, random = np.iinfo(dtype), np.random.default_rng(0).bytes(3 * SIZE * dtype.itemsize)
    ties = [2**bits + 2 ** (bits - 8) + 1 for bits in (8, 30, 62)]  # Just past one of bf16's.
    special = [x for x in (limits.min, limits.max, 0, 1, 3, *ties) if x <= limits.max]
    return operands(special, np.frombuffer(random, dtype).copy())


def around_ties(dtype, source):
    """The special values, and ties of `dtype` with their neighbours in `source`."""
    codes = np.linspace(0, 256**dtype.itemsize - 1, 500).astype(f"u{dtype.itemsize}")
    values = codes.view(dtype).astype(F64)
    values = values[np.isfinite(values)]
    ties = values + np.copysign(oracle.last_place(values, dtype) / 2, values)
    step = oracle.last_place(ties, source)
    return np.concatenate([SPECIAL, values, ties, ties + step, ties - step]).astype(source)


def wrapped(numbers, dtype):
    return np.array([x % 2**64 for x in numbers], np.uint64).astype(dtype)


def in_torch(name, *operands):
    function = getattr(torch, name, None) or getattr(torch.special, name)
    return function(*(torch.tensor(x.astype(F64)) for x in operands)).numpy()


def float_arithmetic(dtype, target):
    given = floats(dtype)
    x, y, z = (each.astype(F64) for each in given)

    def row(expression, exact, **options):
        return Row(expression, given, oracle.rounded(exact, dtype), dtype, **options)

    yield from (row("x + y", x + y), row("x - y", x - y), row("x * y", x * y))
    yield row("x / y", x / y, card_ulps=2 * (target.is_nvidia and dtype != F64))
    yield row("x % y", oracle.remainder(target, x, y, dtype))
    yield row("tl.abs(x)", np.abs(x))
    yield row("tl.where(x < y, x, z)", np.where(x < y, x, z))
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        yield row(f"x.__{name}__(y)", getattr(operator, name)(x, y) * 1.0)
    fused_in = F32 if dtype == BF16 and not target.is_nvidia else dtype
    yield row("tl.fma(x, y, z)", oracle.fma(x, y, z, fused_in))

    row = partial(row, signs_zeros=False)
    yield row("-x", -x)
    for name, function in (("maximum", "fmax"), ("minimum", "fmin")):
        yield row(f"tl.{name}(x, y)", in_torch(function, x, y))
        yield row(f"tl.{name}(x, y, tl.PropagateNan.ALL)", in_torch(name, x, y))
    yield row("tl.clamp(x, -1.0, 0.5, tl.PropagateNan.ALL)", x.clip(-1, 0.5))
    yield row("tl.clamp(x, -1.0, 0.5)", np.nan_to_num(x, nan=-1).clip(-1, 0.5))
    if dtype != F64:  # That does not compile from sm_90 on.
        nan = 448 if target.is_nvidia and target.arch >= 90 else -448
        yield row("tl.clamp(x, -448.0, 448.0)", np.nan_to_num(x, nan=nan).clip(-448, 448))


def functions(dtype, target):
    """A card's bounds are those of CUDA's and ROCm's manuals, with one more for rounding."""
    given = floats(dtype)
    x, y, _ = (each.astype(F64) for each in given)
    flushing = "exp2 sqrt rsqrt" + " floor ceil sin erf" * target.is_nvidia
    bounds = {"exp": 3 + 2 * np.fmin(np.abs(x), 104), "erf": 5, "floor": 0, "ceil": 0}
    for name in ("exp2", "log", "log2", "sin", "cos", "sqrt", "rsqrt", *bounds):
        flush = oracle.flushed if dtype == F32 and name in flushing.split() else np.asarray
        expected = flush(oracle.rounded(in_torch(name, flush(x)), dtype))
        ulps = 0 if name in ("floor", "ceil") else 4
        yield Row(f"tl.{name}(x)", given, expected, dtype, ulps, bounds.get(name, 3))
    if dtype == F32:
        yield Row("tl.sqrt_rn(x)", given, oracle.rounded(in_torch("sqrt", x), F32), F32)
        yield Row("tl.div_rn(x, y)", given, oracle.rounded(x / y, F32), F32)


def fp8_types(target):
    return {"sm_80": [E5M2], "sm_86": [E5M2]}.get(
        target.name, [E4M3, E5M2, *FNUZ * (not target.is_nvidia)]
    )


def compiles(target, wide, fp8):
    return wide != F64 and not (target.name == "gfx90a" and wide == BF16 and fp8 in FNUZ)


def casts_from_floats(source, target):
    x = floats(source)[0]
    for dtype in INTEGERS:
        numbers = [oracle.to_integer(target, v, source, dtype) for v in x.astype(F64).tolist()]
        # NVIDIA's code joins two bytes without cutting the first.
        spoilt = np.roll(x >= 256, 1) & (dtype == np.uint8) & target.is_nvidia
        yield Row("x", (x,), wrapped(numbers, dtype), dtype, spoilt=spoilt)
    for dtype in FLOATS:
        near = around_ties(dtype, source) if dtype.itemsize < source.itemsize else x
        yield Row("x", (near,), oracle.rounded(near.astype(F64), dtype), dtype)
    if source == F32:
        yield from map(cast_toward_zero, (F16, BF16))


def cast_toward_zero(dtype):
    x, name = around_ties(dtype, F32), "float8e5" if dtype == E5M2 else dtype.name
    expected = oracle.rounded(x.astype(F64), dtype, np.trunc)
    return Row(f"x.to(tl.{name}, fp_downcast_rounding='rtz')", (x,), expected, dtype)


def casts_to_fp8(target):
    """They have a kernel to themselves: on AMD they make every f16 result of it saturate."""
    for source, dtype in product(FLOATS, fp8_types(target)):
        if compiles(target, source, dtype):
            x = around_ties(dtype, source)
            yield Row("x", (x,), oracle.to_fp8(target, x.astype(F64), source, dtype), dtype)
    yield cast_toward_zero(E5M2)


def casts_from_fp8(target):
    for source, dtype in product(fp8_types(target), FLOATS):
        if compiles(target, dtype, source):
            codes = np.arange(256, dtype=np.uint8).view(source)
            yield Row("x", (codes,), oracle.from_fp8(target, codes, dtype), dtype)


def casts_from_integers(target):
    for source in INTEGERS:
        x = integers(source)[0][:256]
        for dtype in INTEGERS[::3]:
            yield Row("x", (x,), wrapped(x.tolist(), dtype), dtype)
        yield Row("x.to(tl.int1)", (x,), (x != 0).astype(np.int8), INTEGERS[0])
        for dtype in FLOATS:
            is_twice = dtype == BF16 and not (target.is_nvidia and target.arch >= 90)
            first = [oracle.rounded_exactly(n, F32 if is_twice else dtype) for n in x.tolist()]
            yield Row("x", (x,), oracle.rounded(np.array(first), dtype), dtype)


def quotient(x, y):
    return abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)


def integer_arithmetic(dtype, _target):
    """Python reads most of these expressions as Triton does, but never wraps round."""
    given = integers(dtype)
    pairs = list(zip(given[0].tolist(), given[1].tolist(), strict=True))
    as_in_python = "x + y, x - y, x * y, x & y, x | y, x ^ ~y, x << (y & 7), x >> (y & 7), "
    as_in_python += "x == y, x != y, x < y, x <= y, x > y, x >= y"
    rules = {each: eval(f"lambda x, y: {each}") for each in as_in_python.split(", ")} | {
        "x // (y >> 2 << 2 | 1)": lambda x, y: quotient(x, y & -4 | 1),  # Never by 0 or -1.
        "x % (y >> 2 << 2 | 1)": lambda x, y: x - quotient(x, y & -4 | 1) * (y & -4 | 1),
        "tl.maximum(x, y)": max,
        "tl.minimum(x, y)": min,
        "tl.abs(x)": lambda x, y: abs(x),
        "(x > 3) + (y > 3)": lambda x, y: (x > 3) ^ (y > 3),  # A bool is an integer of one bit.
        "(x > 3) > (y > 3)": lambda x, y: x > 3 >= y,
        "(x > 3) & ~(y > 3) | (x == y)": lambda x, y: x > 3 >= y or x == y,
    }
    if dtype.kind == "u" and dtype.itemsize >= 4:
        rules["tl.umulhi(x, y)"] = lambda x, y: x * y >> 8 * dtype.itemsize
    for expression, rule in rules.items():
        yield Row(expression, given, wrapped([rule(*pair) for pair in pairs], dtype), dtype)


GROUPS = {
    **{f"arithmetic on {x}": partial(float_arithmetic, x) for x in FLOATS},
    **{f"functions of {x}": partial(functions, x) for x in (F32, F64)},
    **{f"casts from {x}": partial(casts_from_floats, x) for x in FLOATS},
    "fp8 from floats": casts_to_fp8,
    "fp8 to floats": casts_from_fp8,
    "casts from integers": casts_from_integers,
    **{f"integer arithmetic on {x}": partial(integer_arithmetic, x) for x in INTEGERS},
}
