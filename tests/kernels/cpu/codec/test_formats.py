"""Every format's codec, against gfloat, torchao and the reference."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from gfloat import RoundMode, round_ndarray

import workbench as wb
from tests.block_oracle import BLOCK_FORMATS, pack, table, values_of
from tests.mx_oracle import FORMATS as DTYPES
from tests.mx_oracle import assert_same_bits, rounded
from workbench.formats.blocks import FORMATS
from workbench.formats.scales import RECIPES, SCALE_RULES
from workbench.kernels.cpu.simd import HOST_ISAS
from workbench.mx.epilogue import round_once
from workbench.reference import block_codec

MX = [name for name in BLOCK_FORMATS if name != "nvfp4"]
TORCHAO = {
    "mxfp4": torch.float4_e2m1fn_x2,
    "mxfp8_e4m3": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
    "mxfp6_e2m3": "fp6_e2m3",
    "mxfp6_e3m2": "fp6_e3m2",
}


@pytest.fixture(params=dict.fromkeys([HOST_ISAS[0], HOST_ISAS[-1]]), ids=lambda isa: isa.name)
def plainest_and_best(request, configured):
    with configured("CODEC", isa=request.param):
        yield


@pytest.fixture(scope="module", params=["heavy tails", "distilgpt2"])
def weights(request):
    if request.param == "heavy tails":
        x = torch.randn(256, 512, generator=torch.Generator().manual_seed(0))
        return x**3 * torch.logspace(-4, 1, 256)[:, None]
    return request.getfixturevalue("real_weights")[1][:1024]


@pytest.mark.usefixtures("plainest_and_best")
@pytest.mark.parametrize("format", BLOCK_FORMATS)
def test_every_code_at_every_scale(format):
    element, _, block = BLOCK_FORMATS[format]
    codes = (torch.arange(256) % 2**element.k).expand(256, 256)
    scales = torch.arange(256).byte()[:, None].expand(256, 256 // block)
    packed = wb.mx.MXTensor(pack(codes, format), scales, format=format)
    expected = values_of(packed)
    for dtype in DTYPES:
        assert_same_bits(packed.dequantize(dtype), round_once(expected, dtype))
    slow = block_codec.decode(codes.numpy(), scales.numpy(), FORMATS[format], block)
    assert_same_bits(torch.from_numpy(slow), expected)


@pytest.mark.usefixtures("plainest_and_best")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("format", MX)
def test_every_code_and_tie_rounds_as_in_gfloat(format, dtype):
    element = BLOCK_FORMATS[format][0]
    sizes = table(element)[table(element).isfinite()].abs().unique().to(dtype)
    ties = (sizes[1:] + sizes[:-1]) / 2
    beyond = torch.tensor([2.0 ** (element.emax + 1)], dtype=dtype).nextafter(sizes[0])
    x = torch.cat([sizes, ties, ties.nextafter(sizes[0]), ties.nextafter(sizes[-1]), beyond])
    x = torch.cat([x, -x])
    blocks = torch.full((len(x), 32), element.max, dtype=dtype)
    blocks[:, 5] = x
    expected = round_ndarray(element, x.double().numpy(), RoundMode.TiesToEven, sat=True)
    result = wb.mx.quantize(blocks * 2.0**-20, format=format).dequantize(torch.float64)[:, 5]
    assert_same_bits(result * 2.0**20, torch.from_numpy(expected).copysign(x.double()))


@pytest.mark.parametrize(
    ("format", "even", "rceil"),
    [
        ("mxfp4", 1.75, 1.5),
        ("mxfp8_e4m3", 1.9375, 1.75),
        ("mxfp8_e5m2", 1.875, 1.75),
        ("mxfp6_e2m3", 1.9375, 1.875),
        ("mxfp6_e3m2", 1.875, 1.75),
    ],
)
def test_where_each_rule_doubles_the_scale(format, even, rceil):
    def byte(largest, rule):
        return wb.mx.quantize(torch.full((32,), largest), None, rule, format=format).scales.item()

    floor, ulp = 127 - BLOCK_FORMATS[format][0].emax, 2.0**-23
    assert [byte(even - ulp, "even"), byte(even, "even")] == [floor, floor + 1]
    assert [byte(rceil, "rceil"), byte(rceil + ulp, "rceil")] == [floor, floor + 1]
    assert [byte(1.0, "ceil"), byte(1 + ulp, "ceil")] == [floor, floor + 1]
    assert byte(2 - ulp, "floor") == floor


@pytest.mark.parametrize("format", MX)
def test_the_reference_gives_the_same_bytes_over_the_whole_range(format):
    x = torch.randn(600, 32).double() * 2.0 ** torch.linspace(-160, 124, 600)[:, None].double()
    for name, rule in SCALE_RULES.items():
        codes, scales = block_codec.encode_by_rule(
            x.float().double().numpy(), FORMATS[format], rule
        )
        packed = wb.mx.quantize(x.float(), None, name, format=format)
        assert torch.equal(packed.data, pack(torch.from_numpy(codes), format))
        assert np.array_equal(packed.scales[:, 0], scales)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("format", MX)
def test_mx_bytes_equal_torchaos(weights, format, dtype):
    theirs = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x = weights.to(dtype)
    for rule in SCALE_RULES:
        scales, data = theirs.to_mx(x, TORCHAO[format], 32, theirs.ScaleCalculationMode(rule))
        packed = wb.mx.quantize(x, None, rule, format=format)
        assert torch.equal(packed.scales, scales.view(torch.uint8))
        assert torch.equal(packed.data, data.view(torch.uint8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_nvfp4_bytes_equal_torchaos(weights, dtype):
    theirs = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    x = weights.to(dtype, copy=True)
    x[3, :32] = 0
    own = theirs.per_tensor_amax_to_scale(x.abs().max())
    for ours, gain in ((None, own), (own / 3, own / 3), (1.0, None)):
        scales, data = theirs.nvfp4_quantize(x, per_tensor_scale=gain)
        packed = wb.mx.quantize(x, format="nvfp4", tensor_scale=ours)
        assert packed.tensor_scale == (1 if gain is None else gain)
        assert torch.equal(packed.scales, scales.view(torch.uint8))
        assert torch.equal(packed.data, data)


@pytest.mark.usefixtures("plainest_and_best")
def test_each_nvfp4_recipe_keeps_its_order_of_operations():
    x = (torch.randn(512, 64, 16) * torch.logspace(-7, 0, 512)[:, None, None]).bfloat16()
    x[0, 0], results = 0, {}
    for name, recipe in RECIPES.items():
        packed = results[name] = wb.mx.quantize(x.flatten(1), None, name, format="nvfp4")
        gain = np.float32(x.abs().max().item()) / np.float32(2688)
        codes, scales = block_codec.encode_by_recipe(
            x.float().numpy(), FORMATS["nvfp4"], recipe, gain
        )
        assert packed.tensor_scale.item() == gain
        assert torch.equal(packed.data, pack(torch.from_numpy(codes).flatten(1), "nvfp4"))
        assert np.array_equal(packed.scales, scales)
    zero_and_least = {
        name: each.scales[0, :2].view(torch.float8_e4m3fn).tolist()
        for name, each in results.items()
    }
    assert zero_and_least == {"torchao": [2**-6, 2**-6], "modelopt": [1, 2**-9]}


@pytest.mark.parametrize("format", BLOCK_FORMATS)
def test_a_block_with_inf_or_nan_becomes_nan_and_no_other(format):
    x, block = torch.randn(3, 64), BLOCK_FORMATS[format][2]
    x[:2, :block] = 0
    expected = wb.mx.quantize(x, format=format).dequantize()
    x[0, 1], x[1, 2], expected[:2, :block] = math.inf, math.nan, math.nan
    assert_same_bits(wb.mx.quantize(x, format=format).dequantize(), expected)


@pytest.mark.parametrize("rule", RECIPES)
@pytest.mark.parametrize("size", [0, 1e-36, 1e-20, 3e38])
def test_nvfp4_at_the_ends_of_float32(rule, size):
    x = torch.tensor([size, -size / 2, *[0.0] * 30])
    result = wb.mx.quantize(x, None, rule, format="nvfp4").dequantize()
    torch.testing.assert_close(result, x, rtol=0.1, atol=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_tensor_scale_is_applied_with_one_rounding(dtype):
    codes = torch.tensor([[3] * 16])  # 1.5
    # 1.5 times the second lies just over a tie of bfloat16, and rounds to that tie in float32.
    for gain in torch.tensor([0.1234567, (1 + 2**-8) / 1.5, (1 + 2**-11) / 1.5]):
        for near in (gain, gain.nextafter(gain + 1)):
            scales = torch.tensor([[0x38]]).byte()
            packed = wb.mx.MXTensor(pack(codes, "nvfp4"), scales, format="nvfp4", tensor_scale=near)
            assert packed.dequantize(dtype)[0, 0] == rounded(Fraction(1.5 * near.item()), dtype)
