"""`check_quantizer` on plain torch quantizers, which share nothing with the product."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import workbench as wb
from tests.block_oracle import BLOCK_FORMATS, FLOAT_SCALED, pack, table
from workbench import mx
from workbench.formats.blocks import FORMATS

E4M3 = torch.float8_e4m3fn
MX = [name for name in BLOCK_FORMATS if name != "nvfp4"]


def nearest_codes(ratios, format, ties="even"):
    info = BLOCK_FORMATS[format][0]
    sizes = table(info)[: 2 ** (info.k - 1)]
    sizes = sizes[sizes.isfinite()]
    edges = sizes[1:] if ties == "truncate" else (sizes[1:] + sizes[:-1]) / 2
    down, up = (torch.bucketize(ratios.abs().double(), edges, right=x) for x in (False, True))
    codes = {"even": down + (up - down) * (down % 2), "zero": down}.get(ties, up)
    return codes | ratios.signbit().long() << info.k - 1


def microscaled(x, format="mxfp4", exponent=None, ties="even", stored=0):
    """The OCP recipe, unless `exponent` gives another from the largest magnitude."""
    blocks = x.double().unflatten(-1, (-1, 32))
    amax, info = blocks.abs().amax(-1, keepdim=True), BLOCK_FORMATS[format][0]
    powers = exponent(amax) if exponent else amax.log2().floor() - info.emax
    powers = powers.clamp(-127, 126)
    codes = nearest_codes(blocks / powers.exp2(), format, ties).flatten(-2)
    scales = (powers[..., 0] + 127 + stored).clamp(min=0).byte()
    return mx.MXTensor(pack(codes, format), scales, format=format)


def by_groups(x, scale=lambda amax: amax.clamp(min=1e-10) / 448, cast=None, dtype=E4M3):
    blocks = x.unflatten(-1, (-1, 128))
    scales = scale(blocks.abs().amax(-1, keepdim=True))
    ratios = cast(blocks, scales) if cast else (blocks / scales).clamp(-448, 448)
    return ratios.to(dtype).flatten(-2), scales[..., 0]


def revealing(format, **options):
    return mx.revealing_values(32, 256, format=format, **options)


def assert_named(cause, quantized, x, **options):
    report = mx.check_quantizer(quantized, x, **options)
    assert (report.ok, report.cause) == (False, cause), report.message
    assert "Also" not in report.message
    assert report.errors[report.worst] == report.error > 1


@pytest.mark.parametrize("format", FORMATS)
def test_revealing_values_tell_each_recipe_from_the_others(format):
    x = revealing(format)
    for rule in FORMATS[format].scale_rules:
        report = mx.check_quantizer(mx.quantize(x, None, rule, format=format), x)
        rule = "amax" if rule == "compressed-tensors" and format != "int8" else rule
        assert (report.ok, report.recipes, report.doubts) == (True, (rule,), ()), report


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("block", [(1, 100), (16, 48), (1, -1), (-1, -1)], ids=str)
def test_any_block_and_dtype(block, dtype):
    for format in FLOAT_SCALED:
        x = revealing(format, block=block, dtype=dtype)
        report = mx.check_quantizer(mx.quantize(x, block, format=format), x)
        assert (report.ok, report.recipe, report.doubts) == (True, "amax", ()), report
    x = torch.randn(2, 3, 50).to(dtype)
    for values in (x, x[0, 0], x[:0]):
        assert mx.check_quantizer(mx.quantize(values, block, format="int8"), values)


@pytest.mark.parametrize("format", MX)
def test_mistakes_under_powers_of_two(format):
    x, info = revealing(format), BLOCK_FORMATS[format][0]
    run = partial(microscaled, x, format)
    assert mx.check_quantizer(run(), x).recipes == ("floor",)
    for off in (-1, 1):
        assert_named("scale_exponent", run(lambda a, d=off: a.log2().floor() - info.emax + d), x)
        assert_named("scale_exponent", run(stored=off), x)
    assert_named("scale_rounded_down", run(lambda a: (a / info.max).log2().floor()), x)
    for ties, cause in {
        "away": "ties_away",
        "zero": "ties_toward_zero",
        "truncate": "truncation",
    }.items():
        assert_named(cause, run(ties=ties), x)
    assert_named("other_recipe", run(), x, scale_rule="rceil")
    right = run()
    assert_named("scale_layout", replace(right, scales=right.scales.T.reshape(32, 8)), x)
    nan = right.scales.masked_fill(right.dequantize().unflatten(1, (8, 32)).eq(0).all(2), 255)
    assert mx.check_quantizer(replace(right, scales=nan), x).cause == "zero_block"


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_the_nibbles_order(format):
    right = mx.quantize(x := revealing(format), format=format)
    assert_named("nibble_order", replace(right, data=right.data << 4 | right.data >> 4), x)
    codes = torch.stack([right.data & 15, right.data >> 4], -1).reshape(32, -1, 2, right.block // 2)
    assert_named("nibble_order", replace(right, data=pack(codes.mT.flatten(1), format)), x)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "mxfp8_e4m3", "fp8_e4m3", "int8"])
def test_the_axis(format):
    for x in (mx.revealing_values(256, 256, format=format), torch.randn(256, 256)):
        along_n = mx.quantize(x.T, format=format)
        assert_named("wrong_axis", along_n, x)
        if along_n.data.shape == x.shape:
            scales = along_n.scales.T.reshape(256, -1)
            assert_named("wrong_axis", replace(along_n, data=along_n.data.T, scales=scales), x)


def test_no_saturation():
    x = revealing("mxfp8_e5m2")
    right = microscaled(x, "mxfp8_e5m2")
    ratios = x.double() / (right.scales.double() - 127).exp2().repeat_interleave(32, 1)
    assert_named("no_saturation", (ratios.to(torch.float8_e5m2), right.scales), x)
    x = torch.randn(8, 128)
    static = (x / 0.01).round().long().to(torch.int8), 0.01
    assert_named("no_saturation", static, x, scale_rule="given")
    clamped = (x / 0.01).round().clamp(-128, 127).to(torch.int8), 0.01
    assert mx.check_quantizer(clamped, x, scale_rule="given")
    assert 'scale_rule="given"' in mx.check_quantizer(clamped, x).message


def test_ties_that_go_wrong_only_among_the_subnormals():
    x = revealing("mxfp8_e4m3")
    right, away = (microscaled(x, "mxfp8_e4m3", ties=each) for each in ("even", "away"))
    assert_named(
        "ties_away", replace(right, data=away.data.where(right.data & 127 < 8, right.data)), x
    )


def test_two_mistakes_are_both_named():
    x = revealing("mxfp4")
    report = mx.check_quantizer(microscaled(x, exponent=lambda a: a.log2().floor(), ties="away"), x)
    assert report.cause == "scale_exponent"
    assert "Also, ties are rounded away" in report.message


def test_honest_ways_to_work_out_float_scales():
    for x in (revealing("fp8_e4m3"), torch.randn(64, 256), torch.randn(64, 256).bfloat16().float()):
        for scale in (
            lambda amax: amax.clamp(min=1e-10) * (1 / 448),
            lambda amax: 1 / (448 / amax.clamp(min=1e-12)),
            lambda amax: (amax / 448).clamp(min=1 / (448 * 512)),
            lambda amax: (amax + 1e-6) / 448,
            lambda amax: (amax.clamp(min=1e-4) / 448).log2().ceil().exp2(),
        ):
            for cast in (None, lambda values, scales: values * (1 / scales)):
                report = mx.check_quantizer(by_groups(x, scale, cast), x)
                assert report.ok, report
    x = torch.randn(64, 256).bfloat16()
    assert '"amax" in bfloat16' in mx.check_quantizer(by_groups(x), x).message


@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("scale_maximum", {"scale": lambda amax: amax.clamp(min=1e-4) / 240}),
        ("scale_exponent", {"scale": lambda amax: amax.clamp(min=1e-10) / 224}),
        (
            "scale_rounded_down",
            {"scale": lambda a: (a.clamp(min=1e-30) / 448).log2().floor().exp2()},
        ),
        ("scales_inverted", {"scale": lambda a: 448 / a.clamp(min=1e-10), "cast": torch.mul}),
        ("scales_inverted", {"cast": torch.mul}),
        ("rounded_twice", {"cast": lambda x, s: (x / s).half()}),
        ("subnormals_flushed", {"cast": lambda x, s: x / s * ((x / s).abs() >= 2**-6)}),
        ("zero_block", {"scale": lambda amax: (amax / 448).clamp(min=2**-126) * (amax > 0)}),
        (
            "tiny_block",
            {"cast": lambda x, s: x / s + 0 * (1 / s), "scale": lambda a: a / 448 + (a == 0)},
        ),
        ("unknown", {"scale": lambda amax: amax.clamp(min=1) / 448}),
        ("unknown", {"cast": lambda x, s: (x / s).roll(1, -1)}),
    ],
)
def test_mistakes_under_float_scales(cause, options):
    x = revealing("fp8_e4m3")
    assert_named(cause, by_groups(x, **options), x)


def test_mistakes_of_int8():
    x = revealing("int8")
    run = partial(by_groups, x, lambda amax: amax.clamp(min=1e-10) / 127, dtype=torch.int8)
    assert mx.check_quantizer(run(lambda x, s: (x / s).round()), x).recipe == "vllm"
    assert_named("truncation", run(torch.div), x)
    assert_named("ties_away", run(lambda x, s: (x / s).double() + x.sign() / 2), x)
    assert_named(
        "not_nearest", run(lambda x, s: (x / s + torch.rand(x.shape)).floor().clamp(-127, 127)), x
    )


def test_other_mistakes_of_fp8():
    x = revealing("fp8_e4m3")
    data, scales = by_groups(x, dtype=torch.float8_e5m2)
    assert_named("element_format", (data.view(E4M3), scales), x)
    x = torch.randn(16, 256)
    signed = x.unflatten(1, (2, 128)).amax(2, keepdim=True) / 448
    assert_named("signed_maximum", by_groups(x, lambda _: signed), x)
    right = mx.quantize(w := torch.randn(256, 256), (128, 128), format="fp8_e4m3")
    assert_named("scale_layout", replace(right, scales=right.scales.T), w)


@pytest.mark.parametrize("rule", ["torchao", "modelopt"])
def test_the_tensor_scale_of_nvfp4(rule):
    for x in (revealing("nvfp4"), *(torch.randn(32, 64) * size for size in (0.02, 1, 50, 1e5))):
        gain, run = x.abs().max() / 2688, partial(mx.quantize, x, None, rule, format="nvfp4")
        assert mx.check_quantizer(run(tensor_scale=gain * 1.7), x)
        inverted = run(tensor_scale=1 / gain)
        assert_named("tensor_scale_inverted", replace(inverted, tensor_scale=gain), x)
        assert_named("tensor_scale_inverted", replace(run(), tensor_scale=1 / gain), x)
        assert_named("tensor_scale_range", run(tensor_scale=gain * 1e7), x)
    x = torch.randn(32, 64)
    gain = x.abs().max() / 2688
    assert_named("tensor_scale_inverted", mx.quantize(x, format="nvfp4", tensor_scale=1 / gain), x)
    without = mx.quantize(x, None, rule, format="nvfp4", tensor_scale=1)
    assert_named("tensor_scale_ignored", replace(without, tensor_scale=gain), x)
    blocks = x.unflatten(1, (-1, 16))
    codes = nearest_codes(blocks / (blocks.abs().amax(2, keepdim=True) / 6), "nvfp4").flatten(1)
    assert_named("unrounded_scale", replace(without, data=pack(codes, "nvfp4")), x)


@pytest.mark.parametrize("format", FORMATS)
def test_any_one_changed_code_or_scale_fails(format):
    x = torch.randn(8, 256)
    right = mx.quantize(x, format=format)
    for row in range(8):
        data, scales = right.data.clone(), right.scales.clone()
        data[row, 17 * row] ^= 1
        scales[row, 1] = scales[row, 1] * 1.0001 if format in FLOAT_SCALED else scales[row, 1] - 1
        assert not mx.check_quantizer(replace(right, data=data), x)
        assert not mx.check_quantizer(replace(right, scales=scales), x)
    zeros = replace(right, data=torch.zeros_like(right.data), scales=torch.zeros_like(right.scales))
    for options in ({}, {"scale_rule": "given"}):
        assert not mx.check_quantizer(zeros, x, **options)


def test_plain_values_leave_a_doubt():
    x = torch.randn(32, 64)
    report = mx.check_quantizer(microscaled(x, exponent=lambda a: a.log2().floor() - 1), x)
    assert (report.ok, report.recipe) == (True, "ceil")
    assert "no ties and no block of zeros" in report.doubts[0].text
    assert "one too high" in report.message
    x[0, 0] = torch.inf
    assert "came out finite" in mx.check_quantizer(microscaled(x.nan_to_num()), x).message


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "mxfp8_e4m3"])
def test_torchaos_quantizers(format):
    pytest.importorskip("torchao", "0.18")
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor

    x = revealing(format)
    if format == "nvfp4":
        theirs = nvfp4_tensor.NVFP4Tensor.to_nvfp4(x, 16, x.abs().max() / 2688)
        assert mx.check_quantizer(theirs, x).message.startswith(
            'Passed: the scales follow "torchao"'
        )
        return
    element = {"mxfp4": torch.float4_e2m1fn_x2, "mxfp8_e4m3": E4M3}[format]
    for mode in mx_tensor.ScaleCalculationMode:
        report = mx.check_quantizer(mx_tensor.MXTensor.to_mx(x, element, 32, mode), x)
        assert (report.ok, report.recipe) == (True, mode.name.lower()), report


def test_as_an_experiments_check():
    variants = {"right": microscaled, "away": partial(microscaled, ties="away")}
    variants["tuple"] = lambda x: ((q := microscaled(x)).data, q.scales)
    results = wb.Experiment(
        "quantizers",
        cases=[{"rows": 32, "k": 64}],
        inputs=mx.revealing_values,
        variants=variants,
        check=mx.check_quantizer,
    ).run(rounds=3, ceilings=False, progress=False)
    rows = results.frame.set_index("variant")
    assert rows.status.to_dict() == {"right": "ok", "away": "wrong", "tuple": "ok"}
    assert "ties_away" in rows.message["away"]


X = torch.ones(2, 32)


@pytest.mark.parametrize(
    ("quantized", "x", "options", "error", "message"),
    [
        (X, X, {}, TypeError, "pass an MXTensor or"),
        ((X, X), X, {}, TypeError, "tell no format"),
        ((X.byte(), None), X, {"format": "int8"}, ValueError, "has no scales"),
        ((X.char(), 1.0), X.T, {}, ValueError, r"\(2, 32\), but x has \(32, 2\)"),
        ((X.char(), 1.0), X.int(), {}, TypeError, "x's dtype"),
        ((X.char(), 1.0), X, {"scale_rule": "floor"}, ValueError, "is not for int8"),
    ],
)
def test_refusals(quantized, x, options, error, message):
    with pytest.raises(error, match=message):
        mx.check_quantizer(quantized, x, **options)


def test_scales_that_leave_the_range_of_float16():
    def in_half(x):
        return by_groups(x, lambda amax: (amax / 448).half().float(), torch.div)

    x = torch.randn(8, 256) * 100
    assert mx.check_quantizer(in_half(x), x)
    first, x[0, 0] = torch.arange(8)[:, None] == 0, 0  # 0 / 0 is NaN.
    assert_named("tiny_block", in_half(tiny := x.where(~first, x * 1e-9)), tiny)
    assert not mx.check_quantizer(in_half(huge := x.where(~first, x * 1e6)), huge)
    assert not mx.check_quantizer((torch.zeros(8, 256).to(E4M3), torch.zeros(8, 2)), x * 1e-9)


def test_only_a_static_quantizer_may_saturate_at_another_recipes_limit():
    x = torch.randn(8, 256)
    clipped = by_groups(
        x, lambda amax: amax / 240, lambda v, s: (v / s).clamp(-224, 224), torch.float8_e4m3fnuz
    )
    assert_named("early_saturation", clipped, x)
    assert mx.check_quantizer(clipped, x, scale_rule="given")


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_a_given_scale_that_loses_the_values_proves_little(scale):
    x = torch.randn(8, 256)
    quantized = by_groups(x, partial(torch.full_like, fill_value=scale))
    report = mx.check_quantizer(quantized, x, scale_rule="given")
    assert "16 of 16 blocks saturate or become zeros" in report.doubts[-1].text


def test_torchaos_float8_tensor():
    ao, x = pytest.importorskip("torchao.quantization"), torch.randn(256, 256)
    for granularity in (ao.PerRow(), ao.PerTensor(), ao.PerBlock([128, 128])):
        quantized = ao.Float8Tensor.from_hp(x, granularity=granularity)
        assert mx.check_quantizer(quantized, x).recipe == "amax"
        assert mx.check_quantizer(quantized.t(), x.T).recipe == "amax"
