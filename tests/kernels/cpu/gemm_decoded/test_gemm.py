"""Every pair of formats against exact fractions: in each instruction set, and by the slow loop."""

import itertools
import math
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

import workbench as wb
from tests.block_oracle import FLOAT_SCALED, KINDS, any_finite, exact_sums, quantized, rounded_table
from tests.mx_oracle import FORMATS, assert_same_bits
from tests.simd_harness import GEMM_ISAS
from workbench.kernels.cpu import defaults
from workbench.kernels.cpu.simd import BEST_ISA


def gemm_under(config):
    def gemm(*operands, **options):
        with mock.patch.object(defaults, "GEMM_DECODED", config):
            return wb.mx.gemm(*operands, **options)

    return gemm


@pytest.fixture(
    params=[*GEMM_ISAS, None], ids=lambda isa: isa.name if isa else "slow", scope="module"
)
def gemm(request):
    if request.param is None:
        return partial(wb.mx.gemm, method="slow")
    return gemm_under(defaults.gemm_decoded(request.param))


def assert_exact(gemm, a, b, dtypes=(torch.float64, torch.float32)):
    sums = exact_sums(a, b)
    for dtype in dtypes:
        assert_same_bits(gemm(a, b, out_dtype=dtype), rounded_table(sums, dtype))


@pytest.mark.parametrize("spread", [0, 254])
def test_every_pair(gemm, spread):
    for left, right in itertools.product(KINDS, repeat=2):
        assert_exact(gemm, any_finite(left, (3, 64), spread), any_finite(right, (2, 64), spread))


@pytest.mark.parametrize("spread", [2, 6, 12, 30, 80, 254])
@pytest.mark.parametrize(
    "kinds",
    [
        ("nvfp4", "nvfp4"),
        ("mxfp4", "nvfp4"),
        (torch.bfloat16, "mxfp4"),
        ("mxfp6_e2m3", "mxfp8_e4m3"),
    ],
    ids=str,
)
def test_ragged_tiles_and_several_chunks(gemm, kinds, spread):
    a, b = (
        any_finite(kind, (rows, 1632), spread) for kind, rows in zip(kinds, (5, 9), strict=True)
    )
    assert_exact(gemm, a, b, FORMATS)


@pytest.mark.parametrize("k", [16, 256, 4096])
def test_the_largest_nvfp4_sums_at_every_spread(gemm, k):
    def sixes(top):
        scales = torch.full((1, k // 16 + 1), top, dtype=torch.uint8)
        data = torch.full((1, k // 2 + 8), 0x77, dtype=torch.uint8)
        scales[0, 0], data[0, :8] = 0x09, 0x01  # odd lowest bits, which any rounding would lose
        return wb.mx.MXTensor(data, scales, format="nvfp4")

    for left, right in itertools.combinations_with_replacement(range(0x0F, 0x60, 8), 2):
        assert_exact(gemm, sixes(left), sixes(right), [torch.float64])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sums_on_either_side_of_53_bits(gemm, dtype):
    """A partial sum grows large, takes a last bit, and is cancelled."""
    odd = 2 - torch.finfo(dtype).eps
    for gap in range(4, 29 if dtype == torch.float16 else 40):
        big, small = odd * 2.0**14, odd * 2.0 ** (14 - gap)
        a = torch.tensor([[big] * 64 + [small] * 32 + [big] * 64], dtype=dtype)
        b = torch.tensor([[big] * 64 + [small] * 32 + [-big] * 64], dtype=dtype)
        assert gemm(a, b, out_dtype=torch.float64).item() == 32 * small**2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_sum_is_not_rounded_through_float64(gemm, dtype):
    eps = torch.finfo(dtype).eps
    a = torch.tensor([[1, eps / 2, 2.0**-100], [1, eps / 2, -(2.0**-100)], [1, eps / 2, 0]])
    result = gemm(a.bfloat16(), torch.ones(1, 3).bfloat16(), out_dtype=dtype)
    assert result.flatten().tolist() == [1 + eps, 1, 1]


@pytest.mark.parametrize("block", [2, 8, 16, 64])
@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4", "mxfp8_e5m2"])
def test_other_blocks(gemm, kind, block):
    k = 3 * max(block, 16)
    assert_exact(gemm, any_finite(kind, (3, k), 4, block), any_finite("nvfp4", (4, k), 4))


@pytest.mark.parametrize("k", [1, 7, 33])
def test_any_k_without_scales(gemm, k):
    unscaled = wb.mx.MXTensor(torch.full((2, (k + 1) // 2), 0xF7).byte(), None, shape=(2, k))
    for other in (unscaled, any_finite(torch.float8_e5m2, (2, k))):
        assert_exact(gemm, any_finite(torch.float16, (3, k)), other)


@pytest.mark.parametrize("rule", ["torchao", "modelopt"])
def test_nvfp4_with_zero_blocks(gemm, rule):
    x = torch.randn(9, 8, 16) * (torch.rand(9, 8, 1) > 0.3) * (torch.arange(9) > 0)[:, None, None]
    a = replace(wb.mx.quantize(x.flatten(1), None, rule, format="nvfp4"), tensor_scale=None)
    assert_exact(gemm, a, a)


def test_inf_and_nan_reach_just_the_outputs_that_they_feed(gemm):
    a, b = any_finite(torch.bfloat16, (6, 64), 4), any_finite("mxfp8_e5m2", (7, 64), 4)
    a[0, 1], a[1, 2], a[2, 40], a[2, 41], a[3, 3] = math.inf, math.nan, math.inf, -math.inf, 0
    b.data[0, 1], b.data[1, 3], b.data[2, 9], b.scales[3, 1] = 0, 0xFC, 0x7E, 255
    expected = rounded_table(exact_sums(a, b), torch.float32)
    assert expected[0, 0].isnan()
    assert expected[0, 4:].isinf().any()
    assert expected[3:, 4:].isfinite().all()
    assert_exact(gemm, a, b, FORMATS)

    a, b = any_finite("nvfp4", (3, 64), 2), any_finite("mxfp8_e4m3", (3, 64), 2)
    a.scales[0, 1], a.scales[1, 0], b.data[2, 5] = 0x7F, 0xFF, 0xFF
    assert_exact(gemm, a, b)
    assert_exact(gemm, a, a)


@pytest.mark.parametrize("kind", ["nvfp4", "mxfp8_e5m2", torch.bfloat16], ids=str)
def test_many_tasks_and_every_accumulator_give_the_slow_loops_bits(kind):
    a, b = quantized(kind, torch.randn(2, 1, 37, 416)), quantized(kind, torch.randn(2, 101, 416))
    options = {"bias": torch.randn(101), "row_scale": torch.randn(37), "out_dtype": torch.float64}
    expected = wb.mx.gemm(a, b, method="slow", **options)
    small = replace(defaults.gemm_decoded(BEST_ISA), rows_per_task=16, max_columns_per_task=24)
    for accumulator in ("int32", "float64", "wide"):
        gemm = gemm_under(replace(small, narrowest_accumulator=accumulator))
        assert_same_bits(gemm(a, b, **options), expected)


@pytest.mark.parametrize("spread", [2, 254])
def test_float_scales_beside_every_format(gemm, spread):
    for left, right in itertools.product(FLOAT_SCALED, [*FLOAT_SCALED, *KINDS]):
        a, b = any_finite(left, (3, 64), spread, (2, 24)), any_finite(right, (2, 64), spread)
        assert_exact(gemm, a, b)
        assert_exact(gemm, b, a, [torch.float32])


@pytest.mark.parametrize("spread", [2, 40, 120])
@pytest.mark.parametrize(
    "blocks",
    [((1, 128), (128, 128)), ((1, -1), (-1, -1)), ((3, 37), (4, 100)), ((-1, 1), (2, 700))],
    ids=str,
)
def test_any_block_with_partial_ones_at_the_edges(gemm, blocks, spread):
    a = any_finite("fp8_e4m3", (5, 1101), spread, blocks[0])
    assert_exact(gemm, a, any_finite("int8", (9, 1101), spread, blocks[1]), FORMATS)


def by_element(*scales, codes=None):
    """A row of int8, with a scale for each element."""
    codes = torch.tensor([codes or [1] * len(scales)], dtype=torch.int8)
    return wb.mx.MXTensor(codes, torch.tensor([scales]), (1, 1), format="int8")


@pytest.mark.parametrize("digits", [8, 24, 53])
@pytest.mark.parametrize("nudge", [2.0**-60, 2.0**-100, 2.0**-140])
def test_float_scales_next_to_a_tie(gemm, digits, nudge):
    """What decides lies within the low float, at its edge, or far below it."""
    for last, sign in itertools.product((0, 2.0 ** (1 - digits)), (-1, 0, 1)):
        for terms in itertools.permutations((1, 2.0**-digits, sign * nudge)):
            a = by_element(*terms, last)
            assert_exact(gemm, a, by_element(1.0, 1.0, 1.0, 1.0), FORMATS)


def test_float_scales_that_cancel(gemm):
    odd = 2 - 2.0**-23
    for gap in range(0, 140, 3):
        a = by_element(odd * 2.0**20, odd * 2.0 ** (20 - gap), odd * 2.0**20, codes=[127] * 3)
        assert_exact(gemm, a, by_element(odd, odd, odd, codes=[127, 125, -127]))


def test_float_scales_that_are_zero_inf_or_nan(gemm):
    a, b = any_finite("fp8_e5m2", (8, 40), 2, (1, 16)), any_finite("fp8_e4m3fnuz", (6, 40), 2)
    a.scales[0, 0], a.scales[1, 1], a.scales[2:4, 2], a.scales[4] = 0, math.nan, math.inf, 0
    a.data[2, 32:], b.data[:3, 32:] = 0x3C, 0x40  # Only where all have one sign is the sum inf.
    a.data[4:6, 3], b.data[5, 7] = 0x7C, 0x80
    expected = rounded_table(exact_sums(a, b), torch.float32)
    assert expected[2, :3].isinf().all()
    assert expected[3:5].isnan().all()
    assert_exact(gemm, a, b, FORMATS)


@pytest.mark.parametrize("kinds", [("fp8_e4m3", "fp8_e4m3"), (torch.bfloat16, "nvfp4")], ids=str)
def test_groups_and_batches_in_many_tasks(kinds):
    a = any_finite(kinds[0], (45, 160), 4, (7, 128) if kinds[0] in FLOAT_SCALED else None)
    b = any_finite(kinds[1], (4, 53, 160), 4, (16, 128) if kinds[1] in FLOAT_SCALED else None)
    small = replace(defaults.gemm_decoded(BEST_ISA), rows_per_task=8, max_columns_per_task=24)
    batched = wb.mx.gemm(a, b, method="slow", bias=(bias := torch.randn(4, 1, 53)))
    groups = torch.tensor([0] * 1 + [2] * 27 + [3] * 17)
    for accumulator in ("float64", "wide"):
        gemm = gemm_under(replace(small, narrowest_accumulator=accumulator))
        assert_same_bits(gemm(a, b, bias=bias), batched)
        routed = gemm(a, b, bias=bias, offsets=[1, 1, 28, 45])
        assert_same_bits(routed, batched[groups, torch.arange(45)])
