"""The table's rows for libdevice and AMD's twin, from `math` and from worked values."""

import inspect
import math

import numpy as np
import torch
from triton.language.extra import cuda

from tests import arithmetic_oracle as oracle
from tests.arithmetic_oracle import F32, F64
from tests.operation_table import Row

SHARED = {
    **{name: getattr(math, name) for name in ("acos", "asin", "atan", "asinh", "atanh", "ceil")},
    **{
        name: getattr(math, name) for name in ("cos", "cosh", "erf", "erfc", "exp", "exp2", "expm1")
    },
    **{name: getattr(math, name) for name in ("floor", "lgamma", "log", "log10", "log1p", "log2")},
    **{name: getattr(math, name) for name in ("sin", "sinh", "sqrt", "tan", "tanh", "trunc")},
    **{name: getattr(math, name) for name in ("atan2", "copysign", "fmod", "hypot", "pow")},
    "rsqrt": lambda x: x**-0.5,
    "fast_expf": math.exp,
    "fast_dividef": lambda x, y: x / y,
    "erfcx": lambda x: math.erfc(x) * math.exp(x * x),
    "erfinv": lambda x: torch.erfinv(torch.tensor(x, dtype=torch.float64)).item(),
    "ilogb": lambda x: math.floor(math.log2(x)),
}
NVIDIA = {
    "cbrt": math.cbrt,
    "rcbrt": lambda x: 1 / math.cbrt(x),
    "tgamma": math.gamma,
    "exp10": lambda x: 10**x,
    "sinpi": lambda x: math.sin(math.pi * x),
    "cospi": lambda x: math.cos(math.pi * x),
    "normcdf": lambda x: math.erfc(-x / 2**0.5) / 2,
    "logb": lambda x: math.floor(math.log2(x)),
    "remainder": math.remainder,
    "rhypot": lambda x, y: 1 / math.hypot(x, y),
    "fdim": lambda x, y: max(x - y, 0),
    "fast_powf": math.pow,
    "fast_log2f": math.log2,
}
WORKED = [
    ("round(x)", [2.5, -0.5], [3.0, -1.0]),
    ("rint(x)", [2.5, 3.5], [2.0, 4.0]),
    ("llrint(x)", [2.5, -7.6], [2, -8]),
    ("isnan(x)", [math.nan, math.inf], [1, 0]),
    ("isinf(x)", [math.nan, -math.inf], [0, 1]),
    ("finitef(x)", [1.0, -math.inf], [1, 0]),
    ("signbit(x)", [-0.0, 1.0], [1, 0]),
    ("saturatef(x)", [math.nan, 3.0], [0.0, 1.0]),
    ("pow(x, 3)", [-2.0, 0.5], [-8.0, 0.125]),
    ("ldexp(x, 3)", [-2.0, 0.5], [-16.0, 4.0]),
    ("nextafter(x, x * 2)", [1.0, -1.0], [1 + 2**-23, -1 - 2**-23]),
    ("float2int_rd(x)", [-1.5, 1.5], [-2, 1]),
    ("float2uint_rn(x)", [-3.0, 2.5], [0, 2]),
    ("float_as_int(x)", [1.0, -2.0], [0x3F800000, -(2**30)]),
    ("add_ru(x, x * 1e-30)", [1.0, -1.0], [1 + 2**-23, -1.0]),
    ("add_rd(x, x * 1e-30)", [1.0, -1.0], [1.0, -1 - 2**-23]),
    ("mul_rz(x, x)", [1e30, 1 + 2**-23], [3.4028234663852886e38, 1 + 2**-22]),
    ("rcp_rz(x)", [3.0, -0.0], [0x555555 * 2**-24 + 0, -math.inf]),
    ("sqrt_ru(x)", [4.0, 2.0], [2.0, 0xB504F4 * 2**-23]),
    ("int2float_rz(x)", [2**24 + 3, -(2**24) - 3], [2.0**24 + 2, -(2.0**24) - 2]),
    ("clz(x)", [0, 5], [32, 29]),
    ("popc(x)", [-1, 5], [32, 2]),
    ("ffs(x)", [0, 24], [0, 4]),
    ("brev(x)", [1, 6], [-(2**31), 0x60000000]),
    ("byte_perm(x, x + 1, 0x4401)", [0x1234, 0], [0x35353412, 0x01010000]),
    ("mulhi(x, x + 1)", [-(2**31), 2**20], [2**30 - 1, 256]),
    ("rhadd(x, x + 1)", [2**31 - 2, -4], [2**31 - 1, -3]),
    ("float2ll_rz(x)", [math.nan, -2.5], [-(2**63), -2]),
]
SUBNORMAL = [  # The operand, then what NVIDIA's gives, and AMD's.
    ("abs", -1e-40, 0, 1e-40),
    ("ceil", 1e-40, 0, 1),
    ("exp", -100, math.exp(-100), math.exp(-100)),
    ("exp2", -127, 0, 2**-127),
    ("fast_expf", -100, 0, 0),
    ("log2", 2**-130, -130, -130),
    ("rsqrt", 2**-130, math.inf, 2**65),
    ("sqrt", 2**-130, 0, 2**-65),
    ("tanh", 1e-40, 0, 1e-40),
]


def functions(target):
    """No function of CUDA's is off by more than 9 ulps here, but near a zero of `lgamma`, and the
    fast ones."""
    given = tuple(np.random.default_rng(0).uniform(0.01, 0.99, (2, 32)).astype(F32))
    for name, function in (SHARED | NVIDIA if target.is_nvidia else SHARED).items():
        count = len(inspect.signature(getattr(cuda.libdevice, name)).parameters) - 1
        exact = np.vectorize(function, otypes=[float])(*(x.astype(F64) for x in given[:count]))
        bound = 2**-20 / oracle.last_place(exact, F32) if name in ("lgamma", "fast_log2f") else 0
        bound += 32 if name.startswith("fast") else 9
        expression = f"libdevice.{name}({', '.join('xy'[:count])})"
        yield Row(expression, given, oracle.rounded(exact, F32), F32, 1, bound)


def worked_values(target):
    for name, x, *results in SUBNORMAL:
        expected = oracle.rounded(np.array([results[not target.is_nvidia]], F64), F32)
        operands = (np.array([x], F32),)
        yield Row(f"libdevice.{name}(x)", operands, expected, F32, card_ulps=2 * (expected != 0))
    for expression, x, expected in WORKED if target.is_nvidia else ():
        operands = (np.array(x, np.int32 if isinstance(x[0], int) else F32),)
        dtype = np.dtype(np.int64) if isinstance(expected[0], int) else F32
        yield Row(f"libdevice.{expression}", operands, np.array(expected), dtype)


GROUPS = {"libdevice": functions, "worked values of libdevice": worked_values}
