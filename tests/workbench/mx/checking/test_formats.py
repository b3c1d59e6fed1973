"""`check` on the other formats: honest kernels pass, and each mistake is named."""

import itertools
import math
from dataclasses import replace

import pytest
import torch

from tests.block_oracle import BLOCK_FORMATS, KINDS, PLAIN, any_finite, quantized, table
from workbench import mx

BF16 = torch.bfloat16
PAIRS = [
    *((kind, kind) for kind in KINDS[1:]),
    (BF16, "mxfp4"),
    (BF16, "nvfp4"),
    ("mxfp8_e4m3", "mxfp4"),
]
each_pair = pytest.mark.parametrize("pair", PAIRS, ids=str)
ENDS = [7, 7, 20, 21, 40]


def decoded(side):
    return side.float() if isinstance(side, torch.Tensor) else side.dequantize()


def product(a, b):
    return decoded(a) @ decoded(b).mT


def one_term_at_a_time(a, b):
    x, y = decoded(a), decoded(b)
    total = torch.zeros(len(x), len(y))
    for at in torch.randperm(x.shape[1]):
        total += x[:, at, None] * y[:, at]
    return total


def by_groups(a, b, groups, bias=None):
    output = product(a, b) + (0 if bias is None else bias)
    return output[groups, torch.arange(len(groups))]


def assert_named(cause, output, a, b, **options):
    report = mx.check(output, a, b, **options)
    assert report.cause == cause, report.message
    assert "would give the same" not in report.message


@each_pair
def test_honest_kernels_pass(pair):
    heavy = [quantized(kind, torch.randn(24, 128).clamp(-3, 3) ** 5) for kind in pair]
    wide = [any_finite(kind, (24, 128), 20) for kind in pair]
    for (a, b), kernel in itertools.product((heavy, wide), (product, one_term_at_a_time)):
        for dtype in (torch.float32, BF16):
            assert mx.check(kernel(a, b).to(dtype), a, b)


@each_pair
@pytest.mark.parametrize("k", [64, 4096])
def test_revealing_operands_leave_no_slack(pair, k):
    a, b = mx.revealing_operands(16, 16, k, format=pair)
    output = product(a, b)
    assert mx.check(output, a, b).error == 0
    # A tensor scale is allowed a few roundings, at the size of the largest partial sum.
    reach = (decoded(a).abs() @ decoded(b).abs().T)[3, 5]
    output[3, 5] += reach * 2**-21 if "nvfp4" in pair else output[3, 5] * 2**-22 + 2**-40
    assert mx.check(output, a, b).worst == (3, 5)
    assert not mx.check(output, a, b)


@pytest.mark.parametrize("format", BLOCK_FORMATS)
def test_revealing_operands_hold_every_finite_code(format):
    data, element = (
        mx.revealing_operands(16, 16, 256, format=format)[0].data,
        BLOCK_FORMATS[format][0],
    )
    codes = (data & 2**element.k - 1).unique()
    assert codes.tolist() == table(element).isfinite().nonzero().flatten().tolist()


@each_pair
def test_the_mistakes_of_any_format(pair):
    a, b = mx.revealing_operands(48, 40, 256, format=pair)
    x, y = decoded(a), decoded(b)
    assert_named("k_tail_dropped", x[:, :224] @ y[:, :224].T, a, b)
    assert_named("output_transposed", (y @ x.T).reshape(48, 40), a, b)
    tile = x @ y.T
    tile[8:, 8:] = 0
    assert_named("unknown", tile, a, b)
    if pair[1] not in PLAIN:
        ones = torch.full_like(b.scales, 0x38 if pair[1] == "nvfp4" else 127)
        swizzled = mx.swizzle_scales(b.scales, "nvidia")[: ones.numel()].view_as(ones)
        first_half = b.scales.chunk(2, 1)[0].repeat(1, 2)
        assert_named("scale_bias", x @ y.T / 4, a, b)
        assert_named("scales_ignored", product(a, replace(b, scales=ones)), a, b)
        assert_named("scale_layout", product(a, replace(b, scales=swizzled)), a, b)
        assert_named("split_k_scales", product(a, replace(b, scales=first_half)), a, b)


def test_a_narrow_accumulator_under_bf16_activations():
    a, b = mx.revealing_operands(32, 24, 256, format=(BF16, "mxfp4"))
    total = torch.zeros(32, 24, dtype=torch.float16)
    for x, y in zip(decoded(a).split(32, 1), decoded(b).split(32, 1), strict=True):
        total += x @ y.T
    assert_named("low_precision_accumulator", total.float(), a, b)


@pytest.mark.parametrize("lengths", [(384, 384, 128), (384, 256, 256), (128,) * 7])
def test_uneven_slices_of_k(lengths):
    a, b = mx.revealing_operands(16, 16, 896, format="nvfp4")
    blocks = torch.cat([torch.arange(length // 16) for length in lengths])
    output = product(*(replace(side, scales=side.scales[:, blocks]) for side in (a, b)))
    assert_named("split_k_scales", output, a, b)


@pytest.mark.parametrize("data", ["revealing", "normal"])
def test_tensor_scale_mistakes(data):
    a, b = mx.revealing_operands(16, 16, 128, format="nvfp4")
    if data == "normal":
        a, b = (quantized("nvfp4", torch.randn(16, 128)) for _ in "ab")
    inverted = [replace(side, tensor_scale=1 / side.tensor_scale) for side in (a, b)]
    assert_named("tensor_scale_inverted", product(*inverted), a, b)
    assert_named("tensor_scale_inverted", product(a, inverted[1]), a, b)
    assert_named("tensor_scale_ignored", product(replace(a, tensor_scale=None), b), a, b)
    assert_named("nibble_order", product(a, replace(b, data=b.data << 4 | b.data >> 4)), a, b)
    if data == "normal":
        assert_named("operands_rounded", product(a.dequantize(BF16), b.dequantize(BF16)), a, b)


@pytest.mark.parametrize(
    "kinds",
    [
        *itertools.permutations(["mxfp8_e4m3", "mxfp8_e5m2"]),
        *itertools.permutations(["mxfp6_e2m3", "mxfp6_e3m2"]),
        (torch.float8_e4m3fn, torch.float8_e4m3fnuz),
        (torch.float8_e5m2, torch.float8_e4m3fn),
        (BF16, torch.float16),
    ],
    ids=str,
)
def test_the_wrong_kind_of_element(kinds):
    a, b = mx.revealing_operands(16, 16, 128, format=kinds[0])
    misread = [
        x.view(kinds[1]) if kinds[0] in PLAIN else replace(x, format=kinds[1]) for x in (a, b)
    ]
    assert_named("element_format", product(*misread), a, b)
    assert_named("element_format", product(a, misread[1]), a, b)


@pytest.mark.parametrize("pair", [(BF16, "mxfp4"), ("nvfp4", "nvfp4"), ("mxfp4", "mxfp4")], ids=str)
def test_groups(pair):
    a, b = mx.revealing_operands(40, 24, 128, format=pair, groups=len(ENDS))
    rows, ends, bias = torch.arange(40), torch.tensor(ENDS), torch.randn(len(ENDS), 1, 24)
    right = torch.searchsorted(ends, rows, right=True)
    assert mx.check(by_groups(a, b, right, bias), a, b, offsets=ENDS, bias=bias)
    one_row_late, empty_skipped = torch.searchsorted(ends, rows), right - (right > 1).long()
    for wrong in (one_row_late, empty_skipped, (right + 1) % len(ENDS)):
        assert_named("wrong_group", by_groups(a, b, wrong), a, b, offsets=ENDS)
        for output in (by_groups(a, b, wrong, bias), by_groups(a, b, wrong) + bias[right, 0]):
            assert_named("wrong_group", output, a, b, offsets=ENDS, bias=bias)
    swapped = replace(b, data=b.data << 4 | b.data >> 4)
    assert_named("nibble_order", by_groups(a, swapped, right), a, b, offsets=ENDS)
    unwritten = by_groups(a, b, right) * (rows != 20)[:, None]
    assert_named("unknown", unwritten, a, b, offsets=ENDS)


def test_inf_and_nan_must_stand_where_they_belong():
    a, b = mx.revealing_operands(16, 16, 64, format=(BF16, "mxfp8_e5m2"))
    a[2, 3] = math.inf
    output = product(a, b)
    assert output[2].isinf().any()
    assert mx.check(output, a, b)
    flipped, spread = output.clone(), output.clone()
    flipped[2], spread[3, 0] = -output[2], math.inf
    for wrong in (output.nan_to_num(), flipped, spread):
        assert not mx.check(wrong, a, b)


def normal_nvfp4(k):
    torch.manual_seed(0)
    return (mx.quantize(torch.randn(rows, k), format="nvfp4") for rows in (40, 33))


def test_only_the_values_may_overflow_the_accumulator():
    a, b = normal_nvfp4(256)
    inf = torch.full((40, 33), math.inf)
    assert not mx.check(inf, a, b, accumulator=torch.float16)
    report = mx.check(inf, replace(a, tensor_scale=1e3), b, accumulator=torch.float16)
    assert report.ok
    assert "1,320 of 1,320 elements are inf or NaN" in report.message


@pytest.mark.parametrize("terms", [{"bias": -math.inf}, {"c": math.inf, "beta": -1}], ids=str)
def test_a_masked_output_has_no_tolerance(terms):
    a, b = normal_nvfp4(64)
    for value in (0.0, 1.0, math.inf):
        report = mx.check(torch.full((40, 33), value), a, b, activation="relu", **terms)
        assert report.ok == (value == 0)


def test_a_mistake_that_would_hide_in_the_worst_case_fails():
    a, b = normal_nvfp4(8192)
    assert_named("operands_rounded", product(a, b.dequantize(BF16)), a, b)
    for output in (product(a, b), product(a, b).to(BF16), one_term_at_a_time(a, b)):
        assert mx.check(output, a, b).ok


@pytest.mark.parametrize("dtype", [torch.float16, BF16])
def test_a_narrow_accumulator_with_the_tensor_scales_in_it(dtype):
    a, b = normal_nvfp4(256)
    total = torch.zeros(40, 33, dtype=dtype)
    for x, y in zip(*(side.dequantize().split(32, 1) for side in (a, b)), strict=True):
        total += x @ y.T
    assert_named("low_precision_accumulator", total.float(), a, b)


@pytest.mark.parametrize("k", [256, 2048, 8192])
def test_revealing_operands_for_a_short_accumulator(k):
    a, b = mx.revealing_operands(40, 33, k, format=torch.float8_e4m3fn, accumulator=14)
    assert mx.check(product(a, b) + 1 / 64, a, b, accumulator=14).bad_share == 1
    assert_named("k_tail_dropped", product(a[:, :-32], b[:, :-32]), a, b, accumulator=14)


def test_a_short_fp8_accumulator_is_suggested_only_where_it_fits():
    a, b = (torch.randn(33, 256).to(torch.float8_e4m3fn) for _ in "ab")
    assert "accumulator=14" in mx.check(product(a, b) * 1.0003, a, b).message
    assert "accumulator=14" not in mx.check(product(a, b) * 1.3, a, b).message


def test_a_cause_under_which_zero_would_pass_is_not_named():
    half = torch.randn(8, 64).mul(1e30).bfloat16()
    half[:, 0] = 1
    b = mx.quantize(torch.randn(8, 64).repeat(1, 2), format="nvfp4")
    b.scales[:, :4], b.scales[:, 4:] = 64, 80
    assert mx.check(torch.randn(8, 8), torch.cat([half, -half], 1), b).cause == "unknown"
