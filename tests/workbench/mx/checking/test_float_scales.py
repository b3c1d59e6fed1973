"""`check` under float scales and on a card, and the mistakes that come with larger blocks."""

from dataclasses import replace

import pytest
import torch

from tests.block_oracle import BLOCK_FORMATS, FLOAT_SCALED, any_finite
from tests.short_sums import BLOCKS, DATA, on_card, operands
from workbench import mx

each_format = pytest.mark.parametrize("format", [*BLOCK_FORMATS, *FLOAT_SCALED])


def product(a, b):
    return a.dequantize() @ b.dequantize().mT


def promoted(a, b):
    """As a kernel does it: each block's sum, times the two scales."""
    total, width = torch.zeros(len(a), len(b)), min(a.tile[1], b.tile[1])
    x, y = (replace(side, scales=None).dequantize() for side in (a, b))
    for at in range(0, a.shape[1], width):
        rows, cols = (s.scales[torch.arange(len(s)) // s.tile[0], at // s.tile[1]] for s in (a, b))
        total += x[:, at : at + width] @ y[:, at : at + width].T * rows[:, None] * cols
    return total


def assert_named(cause, output, a, b, **options):
    report = mx.check(output, a, b, **options)
    assert report.cause == cause, report.message
    assert "would give the same" not in report.message


@pytest.mark.parametrize("blocks", BLOCKS)
@pytest.mark.parametrize("format", FLOAT_SCALED)
def test_honest_kernels_pass(format, blocks):
    wide = [
        any_finite(format, (n, 300), 20, x) for n, x in zip((9, 130), BLOCKS[blocks], strict=True)
    ]
    for a, b in (operands("heavy tails", blocks, 24, 130, 300, format), wide):
        for output in (product(a, b), promoted(a, b), promoted(a, b).bfloat16()):
            assert mx.check(output, a, b)


@pytest.mark.parametrize("k", [200, 4096])
@pytest.mark.parametrize("format", FLOAT_SCALED)
def test_revealing_operands_leave_a_few_roundings(format, k):
    a, b = mx.revealing_operands(16, 130, k, format=format)
    assert (a.block, b.block, b.scales.dtype) == ((1, 128), (128, 128), torch.float32)
    output = promoted(a, b)
    assert mx.check(output, a, b).error == 0
    output[3, 5] += (a.dequantize().abs() @ b.dequantize().abs().T)[3, 5] * 2**-21
    report = mx.check(output, a, b)
    assert (report.ok, report.worst) == (False, (3, 5))


@each_format
def test_a_k_tile_that_spans_two_blocks(format):
    a, b = mx.revealing_operands(33, 33, 512 if format in FLOAT_SCALED else 128, format=format)
    stale = [replace(x, scales=x.scales[:, ::2].repeat_interleave(2, 1)) for x in (a, b)]
    assert_named("k_tile_scale", product(*stale), a, b)
    assert_named("k_tile_scale", product(a, stale[1]), a, b)


@each_format
def test_a_partial_tile_of_k_without_its_scale(format):
    a, b = mx.revealing_operands(33, 33, 192, format=format)
    scales = b.scales.clone()
    scales[:, 128 // b.tile[1] :] = {"nvfp4": 0x38}.get(
        format, 1 if format in FLOAT_SCALED else 127
    )
    assert_named("k_tail_unscaled", product(a, replace(b, scales=scales)), a, b)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "mxfp8_e4m3", "fp8_e4m3", "int8"])
@pytest.mark.slow
def test_b_quantized_along_n(format):
    w = torch.randn(256, 256) * (1 + 3 * torch.rand(256, 1))
    a, b = (mx.quantize(x, format=format) for x in (torch.randn(33, 256), w))
    assert_named("operand_transposed", a.dequantize() @ b.dequantize(), a, b)
    along_n = mx.quantize(w.T, format=format)
    assert_named("wrong_axis", product(a, along_n), a, b)
    if format != "mxfp8_e4m3":  # Its powers of two round the same values along either axis.
        report = mx.check(a.dequantize() @ along_n.dequantize(), a, b)
        assert report.cause == "wrong_axis" or "as along another axis" in report.message
        again = mx.quantize(b.dequantize().T, format=format)
        assert_named("wrong_axis", a.dequantize() @ again.dequantize(), a, b)
    if format not in ("mxfp4", "nvfp4"):
        misread = replace(along_n, data=along_n.data.T, scales=along_n.scales.T.reshape(256, -1))
        assert_named("wrong_axis", product(a, misread), a, b)


@pytest.mark.parametrize("size", [0.5, 1, 30, 20_000])
@pytest.mark.parametrize("rule", ["torchao", "modelopt"])
def test_nvfp4_quantized_with_the_reciprocal(rule, size):
    x, w = torch.randn(33, 256), torch.randn(40, 256) * size
    a, b = (mx.quantize(each, format="nvfp4") for each in (x, w))
    wrong = mx.quantize(w, None, rule, format="nvfp4", tensor_scale=1 / b.tensor_scale)
    output = product(a, replace(wrong, tensor_scale=b.tensor_scale))
    if output.any():
        assert_named("quantizer_scale_inverted", output, a, b)
    else:
        assert "reciprocal can give zeros" in mx.check(output, a, b).message


def test_fp8_quantized_with_the_reciprocal():
    w = torch.randn(40, 256) * 20
    a, b = (mx.quantize(x, (-1, -1), format="fp8_e4m3") for x in (torch.randn(33, 256), w))
    wrong = replace(b, data=(w * b.scales).to(torch.float8_e4m3fn))
    assert_named("quantizer_scale_inverted", product(a, wrong), a, b)


@pytest.mark.parametrize("format", FLOAT_SCALED)
def test_mistakes_in_a_table_of_floats(format):
    a, b = mx.revealing_operands(33, 256, 256, format=format)
    for cause, scales in {
        "scale_layout": b.scales.T,
        "scales_inverted": 1 / b.scales,
        "scales_ignored": torch.ones(2, 2),
        "scale_bias": 4 * b.scales,
    }.items():
        assert_named(cause, product(a, replace(b, scales=scales)), a, b)
    assert_named("k_tail_dropped", a.dequantize()[:, :200] @ b.dequantize()[:, :200].T, a, b)

    a, b = mx.revealing_operands(33, 33, 320, format=format)
    short_rows = a.scales.flatten().as_strided((33, 3), (2, 1))
    assert_named("scale_layout", product(replace(a, scales=short_rows), b), a, b)
    a, b = mx.revealing_operands(33, 33, 64, format=format, block=(1, -1))
    swapped = replace(a, scales=b.scales), replace(b, scales=a.scales)
    assert_named("scale_layout", product(*swapped), a, b)


@pytest.mark.slow
def test_mistakes_on_ordinary_data_and_on_a_card():
    a, b = operands("normal", "tile", 40, 256, 1024)
    assert_named("operands_rounded", a.dequantize() @ b.dequantize(torch.bfloat16).float().T, a, b)
    for cause, wrong in {
        "scale_layout": replace(b, scales=b.scales.T.reshape(2, 8)),
        "k_tile_scale": replace(b, scales=b.scales[:, ::2].repeat_interleave(2, 1)),
        "split_k_scales": replace(b, scales=b.scales[:, :4].repeat(1, 2)),
    }.items():
        assert_named(cause, on_card(a, wrong), a, b, target="sm_90")


def test_groups_and_batches():
    a, b = mx.revealing_operands(40, 130, 256, format="fp8_e4m3", groups=3)
    whole, rows = product(a, b), torch.arange(40)
    assert mx.check(whole, a, b, target="sm_90")
    late = whole[(rows > 7).long() + (rows > 20), rows]
    assert_named("wrong_group", late, a, b, offsets=[7, 20, 40], target="sm_90")

    a, b = (mx.quantize(torch.randn(x), format="fp8_e4m3") for x in ((40, 256), (3, 20, 256)))
    whole = torch.stack([on_card(a, b[group]) for group in range(3)])
    assert mx.check(whole, a, b, target="sm_90")
    routed = whole[2 * (rows >= 7), rows]
    assert mx.check(routed, a, b, offsets=[7, 7, 40], target="sm_90")
    assert not mx.check(routed, a, b, offsets=[7, 7, 40])


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize(("blocks", "k"), [("tile", 1000), ("row", 2048)])
def test_a_short_accumulator_passes_in_any_order(data, blocks, k):
    a, b = operands(data, blocks, 48, 64, k)
    for target, order in (("sm_90", None), ("sm_90", slice(None, None, -1)), ("sm_89", None)):
        report = mx.check(on_card(a, b, None, target, order), a, b, target=target)
        assert report.ok, report
        assert report.error < 0.8


@pytest.mark.slow
def test_the_bound_is_near_what_the_adder_loses():
    a, b = operands("normal", "tile", 64, 128, 2048)
    output, exact = on_card(a, b), mx.gemm(a, b)
    assert 'target="sm_90"' in mx.check(output, a, b).message
    assert not mx.check(output, a, b, target="sm_100")
    assert not mx.check(exact + 8 * (output - exact), a, b, target="sm_90")
    assert not mx.check(output * 1.005, a, b, target="sm_90")


def test_a_kernel_that_should_promote_and_does_not():
    a, b = operands("positive", "row", 32, 32, 2048)
    assert mx.check(on_card(a, b, 128), a, b, target="sm_90", promote_every=128)
    assert not mx.check(on_card(a, b), a, b, target="sm_90", promote_every=128)


def test_cuts_that_conspire_are_replayed():
    """Beside 256², the adder drops 2.75² and keeps -4 · 2."""
    rows = [torch.tensor([256, *[x, y] * 63, 0]).repeat(4, 1) for x, y in ((2.75, -4), (2.75, 2))]
    a, b = (mx.MXTensor(x.to(torch.float8_e4m3fn), 0.3, format="fp8_e4m3") for x in rows)
    output, exact = on_card(a, b), mx.gemm(a, b)
    assert (exact - output > 0.004 * exact).all()
    assert mx.check(output, a, b, target="sm_90")
    assert not mx.check(exact + 4 * (output - exact), a, b, target="sm_90")


@pytest.mark.parametrize(("block", "k"), [(None, 4096), ((1, -1), 2048)])
@pytest.mark.parametrize("format", ["fp8_e4m3", "fp8_e5m2"])
def test_revealing_operands_for_a_card(format, block, k):
    a, b = mx.revealing_operands(16, 40, k, format=format, block=block, target="sm_90")
    output = on_card(a, b)
    assert mx.check(output, a, b, target="sm_90").error == 0
    assert mx.check(output * (1 + 2**-12), a, b, target="sm_90").bad_share > 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "h100"}, "target = 'h100' is unknown"),
        ({"promote_every": 128}, "needs a card"),
        ({"target": "sm_90", "promote_every": 0}, "below 1"),
    ],
)
def test_refusals(options, message):
    a, b = mx.revealing_operands(2, 2, 32, format="int8")
    with pytest.raises(ValueError, match=message):
        mx.check(product(a, b), a, b, **options)


def test_long_sums_without_promotion_hide_no_mistake_silently():
    a, b = operands("normal", "row", 32, 32, 4096)
    x, y = a.dequantize(), b.dequantize()
    rounded = x.bfloat16().float() @ y.bfloat16().float().T
    assert_named("operands_rounded", rounded, a, b, target="sm_90")
    total = torch.zeros(32, 32, dtype=torch.float16)
    for left, right in zip(x.split(128, 1), y.split(128, 1), strict=True):
        total = (total + left @ right.T).half()
    assert_named("low_precision_accumulator", total.float(), a, b, target="sm_90")

    assert "without promotion" in mx.check(x @ y.T * 1.01, a, b, target="sm_90").doubts[0].text
    for output, stretch in ((on_card(a, b, 128), None), (on_card(a, b), 4096)):
        report = mx.check(output, a, b, target="sm_90", promote_every=stretch)
        assert (report.ok, report.doubts) == (True, ())


def test_an_empty_sum_on_a_card():
    a = mx.quantize(torch.ones(3, 0), format="fp8_e4m3")
    assert not mx.check(torch.ones(3, 3), a, a, target="sm_90")
