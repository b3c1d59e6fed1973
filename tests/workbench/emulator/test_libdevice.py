"""libdevice and AMD's twin, against `math`, torch and worked values."""

import inspect
import math
import re

import numpy as np
import pytest
import torch
from triton.language.extra import cuda, hip

import workbench as wb
from tests.tiles import apply, assert_gives
from workbench.emulator.operations.libdevice import _find

pytestmark = pytest.mark.usefixtures("gpu")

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


@pytest.mark.parametrize(
    ("target", "name"),
    [*(("sm_90", name) for name in SHARED | NVIDIA), *(("gfx950", name) for name in SHARED)],
)
def test_functions_of_floats(target, name):
    function = (SHARED | NVIDIA)[name]
    count = len(inspect.signature(getattr(cuda.libdevice, name)).parameters) - 1
    operands = torch.rand(count, 2, 16) * 0.98 + 0.01
    expected = np.vectorize(function, otypes=[float])(*operands.double().numpy())
    expression = f"libdevice.{name}({', '.join('xy'[:count])})"
    with wb.emulate(target):
        assert_gives(expression, *operands, expected=torch.from_numpy(expected), rtol=2**-23)


@pytest.mark.parametrize(
    ("expression", "x", "expected"),
    [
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
    ],
)
def test_worked_values(expression, x, expected):
    x = torch.tensor([x], dtype=torch.int32 if isinstance(x[0], int) else torch.float32)
    found = apply(f"libdevice.{expression}", x, like=torch.tensor([expected]))
    assert found.tolist() == [expected]


def test_every_symbol_is_known_but_an_approximation_whose_bits_are_not_published():
    source = inspect.getsource(cuda.libdevice) + inspect.getsource(hip.libdevice)
    names = set(
        re.findall(r'"__(?:nv|ocml|ockl|triton_hip)_(?:fast_)?(\w+?)(?:_[fu]\d\d)?"', source)
    )
    assert len(names) > 300
    assert {name for name in names if _find(name, np.dtype("f4")) is None} <= {"rcp64h"}
