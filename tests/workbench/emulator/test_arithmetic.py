"""Operations on elements, against torch, Python's integers and gfloat."""

import math
import operator

import gfloat
import gfloat.formats
import numpy as np
import pytest
import torch

import workbench as wb
from tests.tiles import apply, assert_gives

pytestmark = pytest.mark.usefixtures("gpu")

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [
    torch.int8,
    torch.uint8,
    torch.int16,
    torch.int32,
    torch.uint32,
    torch.int64,
    torch.uint64,
]
SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 1e-40, 6e-8, 65504.0]


def floats(dtype):
    x = torch.randn(3, 64, dtype=torch.float64) * 3
    x[0, torch.randperm(16)[:8]] = torch.tensor(SPECIAL, dtype=torch.float64)
    return x.to(dtype)


def integers(dtype):
    x = torch.randint(0, 256, (3, 64 * dtype.itemsize), dtype=torch.uint8).view(dtype)
    limits = torch.iinfo(dtype)
    x[0, :4] = torch.tensor([limits.min, limits.max, 1, 3], dtype=dtype)
    return x


def exactly(function, *tensors, dtype):
    values = np.frompyfunc(function, len(tensors), 1)(
        *(np.array(x.tolist(), object) for x in tensors)
    )
    wrapped = (values % 2**64).astype(np.uint64).astype(f"u{dtype.itemsize}")
    return torch.from_numpy(wrapped).view(dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("expression", "function"),
    [
        ("x + y", torch.add),
        ("x - y", torch.sub),
        ("x * y", torch.mul),
        ("x / y", torch.div),
        ("x % y", torch.fmod),
        ("tl.abs(x) - -y", lambda x, y: x.abs() + y),
        ("tl.maximum(x, y)", torch.fmax),
        ("tl.minimum(x, y)", torch.fmin),
        ("tl.maximum(x, y, tl.PropagateNan.ALL)", torch.maximum),
        ("tl.minimum(x, y, tl.PropagateNan.ALL)", torch.minimum),
        ("tl.clamp(x, -1.0, 0.5, tl.PropagateNan.ALL)", lambda x, y: x.clamp(-1, 0.5)),
        ("tl.clamp(x, -1.0, 0.5)", lambda x, y: x.nan_to_num(-1).clamp(-1, 0.5)),
        ("tl.where(x < y, x, 0.3)", lambda x, y: torch.where(x < y, x, 0.3)),
        (
            "(x == y) + 2 * (x != y) + 4 * (x > y)",
            lambda x, y: (x == y) + 2 * (x != y) + 4 * (x > y),
        ),
        ("(x <= y) + 2 * (x >= y)", lambda x, y: (x <= y) + 2 * (x >= y)),
    ],
)
def test_float_arithmetic_is_rounded_as_torch_rounds(expression, function, dtype):
    x, y = floats(dtype), floats(dtype)
    y[1, :4] = x[1, :4]
    assert_gives(expression, x, y, expected=function(x, y))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "name", ["exp", "exp2", "log", "log2", "sin", "cos", "sqrt", "rsqrt", "erf", "floor", "ceil"]
)
def test_math_functions(name, dtype):
    x = floats(dtype)
    expected = getattr(torch, name)(x.double()).to(dtype)
    assert_gives(f"tl.{name}(x)", x, expected=expected, rtol=4 * torch.finfo(dtype).eps)


def test_precise_division_and_root():
    x, y = floats(torch.float32), floats(torch.float32)
    assert_gives("tl.div_rn(tl.sqrt_rn(x), y)", x, y, expected=x.double().sqrt().float() / y)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_fma_rounds_once(dtype):
    eps = torch.finfo(dtype).eps
    x = torch.full((1, 2), 1 + eps, dtype=dtype)
    assert_gives("tl.fma(x, x, y)", x, -(x * x), expected=torch.full_like(x, eps * eps))


def truncated(x, y):
    return abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize(
    ("expression", "function"),
    [
        ("x + y", operator.add),
        ("x - y", operator.sub),
        ("x * y", operator.mul),
        ("x // (y | 1)", lambda x, y: truncated(x, y | 1)),
        ("x % (y | 1)", lambda x, y: x - truncated(x, y | 1) * (y | 1)),
        ("(x & y) + (x | y) * (x ^ ~y)", lambda x, y: (x & y) + (x | y) * (x ^ ~y)),
        ("(x << (y & 7)) + (x >> (y & 7))", lambda x, y: (x << (y & 7)) + (x >> (y & 7))),
        ("tl.maximum(x, y) - tl.minimum(x, y) + tl.abs(x)", lambda x, y: abs(x - y) + abs(x)),
        (
            "(x < y) + 2 * (x >= y) + 4 * (x == y)",
            lambda x, y: (x < y) + 2 * (x >= y) + 4 * (x == y),
        ),
        (
            "(x > y) + 2 * (x <= y) + 4 * (x != y)",
            lambda x, y: (x > y) + 2 * (x <= y) + 4 * (x != y),
        ),
    ],
)
def test_integer_arithmetic_wraps_and_divides_as_c_does(expression, function, dtype):
    x, y = integers(dtype), integers(dtype).roll(1, 0)
    assert_gives(expression, x, y, expected=exactly(function, x, y, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.uint32, torch.uint64])
def test_the_high_half_of_a_product(dtype):
    x, y = integers(dtype), integers(dtype)
    expected = exactly(lambda x, y: x * y >> 8 * dtype.itemsize, x, y, dtype=dtype)
    assert_gives("tl.umulhi(x, y)", x, y, expected=expected)


def test_booleans_are_integers_of_one_bit():
    x, y = torch.rand(2, 3, 64) < 0.5
    assert_gives("(x & y) | (~x & ~y)", x, y, expected=x == y)
    assert_gives("x + y", x, y, expected=x ^ y)
    assert_gives("(x > y).to(tl.float32)", x, y, expected=(x & ~y).float())


@pytest.mark.parametrize("source", [*INTEGERS, torch.bool])
def test_casts_from_integers(source):
    x = torch.rand(3, 64) < 0.5 if source == torch.bool else integers(source)
    for dtype in (torch.int8, torch.int32, torch.uint64):
        assert_gives("x", x, expected=exactly(int, x, dtype=dtype))
    for dtype in FLOATS:
        assert_gives("x", x, expected=x.to(dtype))
    assert_gives("x.to(tl.int1)", x, expected=x.bool())


@pytest.mark.parametrize("source", FLOATS)
def test_casts_from_floats(source):
    x = floats(source)
    for dtype in FLOATS:
        assert_gives("x", x, expected=x.to(dtype))
    assert_gives("x", x[1:], expected=x[1:].int())
    assert_gives("tl.abs(x)", x[1:], expected=x[1:].abs().to(torch.uint8))


def test_a_float_past_an_integers_range_saturates():
    x = torch.tensor([[math.nan, math.inf, -3e9, 3e9]])
    limits = torch.iinfo(torch.int32)
    assert_gives("x", x, expected=torch.tensor([[0, limits.max, limits.min, limits.max]]).int())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_bit_pattern_survives_a_bitcast_and_a_select(dtype):
    bits = torch.arange(-(2**15), 2**15).short().view(16, -1)
    assert_gives(
        "tl.where(y != 7, x, x).to(tl.int16, bitcast=True)", bits.view(dtype), bits, expected=bits
    )


NARROW = {
    "float16": (torch.float16, gfloat.formats.format_info_binary16),
    "bfloat16": (torch.bfloat16, gfloat.formats.format_info_bfloat16),
    "float8e4nv": (torch.float8_e4m3fn, gfloat.formats.format_info_ocp_e4m3),
    "float8e5": (torch.float8_e5m2, gfloat.formats.format_info_ocp_e5m2),
}


def every_value(dtype):
    codes = torch.arange(256**dtype.itemsize).to(torch.int16 if dtype.itemsize == 2 else torch.int8)
    return codes.view(dtype).view(4, -1)


def around_every_tie(dtype):
    values = every_value(dtype).double().flatten().sort().values
    ties = ((values + values.roll(1)) / 2).float()
    return torch.stack([values.float(), ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)])


@pytest.mark.parametrize(
    ("name", "rounding"),
    [(name, "rtne") for name in NARROW] + [(name, "rtz") for name in NARROW if "e4" not in name],
)
def test_narrow_floats_round_as_gfloat_does(name, rounding):
    dtype, info = NARROW[name]
    assert_gives("x.to(tl.float32)", every_value(dtype), expected=every_value(dtype).float())

    x = torch.cat([around_every_tie(dtype), around_every_tie(dtype) * 1.25])
    mode = gfloat.RoundMode.TiesToEven if rounding == "rtne" else gfloat.RoundMode.TowardZero
    rounded = gfloat.round_ndarray(info, x.double().numpy(), mode, sat=dtype.itemsize == 1)
    expression = f"x.to(tl.{name}, fp_downcast_rounding='{rounding}').to(tl.float32)"
    assert_gives(expression, x, expected=torch.from_numpy(rounded).float())


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz])
def test_amds_fp8_formats(dtype):
    x = around_every_tie(dtype)
    with wb.emulate("gfx942"):
        assert_gives("x.to(tl.float32)", every_value(dtype), expected=every_value(dtype).float())
        found = apply("x", x, like=x.to(dtype))
    assert torch.equal(found.view(torch.int8), x.to(dtype).view(torch.int8))
