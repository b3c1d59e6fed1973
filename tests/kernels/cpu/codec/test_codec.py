"""The codec in each instruction set of this CPU, against hand-worked blocks, gfloat and torchao."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from gfloat import RoundMode, compute_scale_amax, quantize_block
from gfloat.formats import format_info_mxfp4_e2m1

import workbench as wb
from tests.mx_oracle import FORMATS, VALUES, assert_same_bits, rounded
from workbench.kernels.cpu.simd import HOST_ISAS

RULES = ("floor", "even", "rceil", "ceil")


@pytest.fixture(autouse=True, params=HOST_ISAS, ids=lambda isa: isa.name)
def each_instruction_set(request, configured):
    with configured("CODEC", isa=request.param):
        yield


def block_of(*values, dtype=torch.float32):
    return torch.tensor([[*values, *[0] * (32 - len(values))]], dtype=dtype)


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_ties_round_to_even_and_minus_zero_stays(dtype):
    x = block_of(0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6, -0.0, -0.1, dtype=dtype)
    expected = block_of(0, 1, 1, 2, 2, 4, 4, 6, -0.0, -0.0, dtype=dtype)
    assert_same_bits(wb.mx.quantize(x).dequantize(dtype), expected)


def test_f64_is_not_rounded_through_f32():
    x = block_of(6, 2.5 + 2**-40, dtype=torch.float64)
    assert wb.mx.quantize(x).dequantize()[0, 1] == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("largest", "expected"),
    [
        (4, (127, 127, 127, 127)),
        (5, (127, 127, 127, 128)),
        (6, (127, 127, 127, 128)),
        (6.5, (127, 127, 128, 128)),
        (7, (127, 128, 128, 128)),
        (8 - 2**-21, (127, 128, 128, 128)),
        (96 + 2**-17, (131, 131, 132, 132)),
        (0, (0, 0, 0, 0)),
        (1.9 * 2**-126, (0, 0, 0, 0)),
        (float("inf"), (255,) * 4),
        (float("nan"), (255,) * 4),
    ],
)
def test_scale_rules(dtype, largest, expected):
    x = block_of(0, -largest, dtype=dtype)
    assert tuple(wb.mx.quantize(x, scale_rule=rule).scales.item() for rule in RULES) == expected


@pytest.mark.parametrize(
    ("value", "rule", "expected"),
    [
        (5.5, "floor", 6),
        (8 - 2**-21, "floor", 6),
        *((7.5, rule, 6 if rule == "floor" else 8) for rule in RULES),
        *((2.0**power, "floor", 2.0**power) for power in (-125, -126, -128)),
    ],
)
def test_saturation_and_the_smallest_values(value, rule, expected):
    assert wb.mx.quantize(block_of(value), scale_rule=rule).dequantize()[0, 0] == expected


def test_f64_past_the_largest_scale_saturates():
    packed = wb.mx.quantize(block_of(1e300, dtype=torch.float64))
    assert packed.dequantize(torch.float64)[0, 0] == 6 * 2.0**127


def test_bytes_of_a_known_block():
    packed = wb.mx.quantize(block_of(0.5, 1, 1.5, 2, *[0] * 12, 6, -6))
    assert packed.scales.numpy().tobytes().hex() == "7f"
    assert packed.data.numpy().tobytes().hex() == "2143" + "00" * 6 + "f7" + "00" * 7


@pytest.mark.parametrize(
    ("dtype", "block"),
    [*((dtype, 32) for dtype in FORMATS), *((torch.float32, block) for block in (2, 4, 16, 256))],
    ids=str,
)
def test_floor_equals_gfloat(dtype, block):
    powers = torch.randint(*((-24, 12) if dtype == torch.float16 else (-130, 120)), (40, 1))
    x = (torch.randn(40, block, dtype=torch.float64) * 2.0 ** powers.double()).to(dtype)
    settings = compute_scale_amax, RoundMode.TiesToEven
    rows = [quantize_block(format_info_mxfp4_e2m1, row, *settings) for row in x.double().numpy()]
    result = wb.mx.quantize(x, block).dequantize()
    assert torch.equal(result.double(), torch.tensor(np.array(rows)))


@pytest.mark.parametrize("rule", RULES)
def test_bytes_equal_torchao(rule):
    theirs = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x = torch.randn(300, 512) * 2.0 ** torch.randint(-100, 100, (300, 1))
    scales, data = theirs.to_mx(x, torch.float4_e2m1fn_x2, 32, theirs.ScaleCalculationMode(rule))
    packed = wb.mx.quantize(x, scale_rule=rule)
    assert torch.equal(packed.scales, scales.view(torch.uint8))
    assert torch.equal(packed.data, data.view(torch.uint8))


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_every_code_at_every_scale(dtype):
    data = torch.tensor([code | (code + 1) << 4 for code in range(0, 16, 2)] * 2).byte()
    packed = wb.mx.MXTensor(data.expand(256, 16), torch.arange(256).byte()[:, None])
    rows = [[rounded(v * Fraction(2) ** (s - 127), dtype) for v in VALUES] for s in range(255)]
    expected = torch.tensor([*rows, [torch.nan] * 16], dtype=torch.float64)
    expected[:255, 8] = -0.0
    assert_same_bits(packed.dequantize(dtype), expected.repeat(1, 2).to(dtype))
