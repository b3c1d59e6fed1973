"""`wb.mx.check` names a mistake when it can reproduce it, and only then."""

import math

import pytest
import torch

from workbench import mx
from workbench.mx import MXTensor
from workbench.studies.mx_check import PLANTED, decode_and_multiply


def normal(m, n, k, spread=0):
    exponents = torch.randint(0, spread + 1, (m + n, k // 32, 1))
    both = mx.quantize((torch.randn(m + n, k // 32, 32) / exponents.exp2()).flatten(1))
    return both[:m], both[m:]


def added_narrowly(a, b, dtype, step, product_dtype=torch.float32):
    left, right = a.dequantize(), b.dequantize()
    total = torch.zeros(len(a), len(b), dtype=dtype)
    for at in range(0, a.shape[-1], step):
        product = (left[:, at : at + step] @ right[:, at : at + step].T).to(product_dtype)
        total = (total.float() + product.float()).to(dtype)
    return total.float()


@pytest.mark.parametrize("cause", PLANTED)
@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (lambda: mx.revealing_operands(16, 16, 128), torch.float32),
        (lambda: mx.revealing_operands(70, 45, 288), torch.float16),
        (lambda: normal(128, 128, 512), torch.bfloat16),
        (lambda: normal(48, 40, 512, spread=12), torch.float32),
    ],
    ids=["smallest", "ragged", "normal", "spread"],
)
def test_each_planted_mistake_is_named_alone(make, dtype, cause):
    a, b = make()
    report = mx.check(PLANTED[cause](a, b).to(dtype), a, b)
    assert (report.ok, report.cause) == (False, cause)
    assert "same output" not in report.message


@pytest.mark.parametrize("sides", ["a", "b", "a and b"])
@pytest.mark.parametrize("order", ["transposed", "nvidia", "gfx950_16x16", "gfx950_32x32"])
@pytest.mark.parametrize("by_the_host", [True, False])
def test_scale_layouts(order, by_the_host, sides):
    def misread(side):
        scales = side.scales
        if order == "transposed":
            table = scales.T if by_the_host else scales.reshape(8, -1).T
        elif by_the_host:
            table = mx.swizzle_scales(scales, order)
        else:
            table = mx.unswizzle_scales(scales, order, scales.shape)
        return MXTensor(side.data, table.reshape(scales.shape))

    a, b = mx.revealing_operands(128, 256, 256)
    output = decode_and_multiply(
        a if sides == "b" else misread(a), b if sides == "a" else misread(b)
    )
    report = mx.check(output, a, b)
    assert report.cause == "scale_layout"
    assert f"scales of {sides} are" in report.message
    assert order in report.message


def test_the_gguf_nibble_order():
    a, b = mx.revealing_operands(16, 16, 128)
    left = a.dequantize().reshape(16, 4, 16, 2).mT.flatten(1)
    report = mx.check(left @ b.dequantize().T, a, b)
    assert (report.cause, "GGUF" in report.message) == ("nibble_order", True)


@pytest.mark.parametrize("exponent", [-20, -1, 1, 3])
def test_the_power_of_two_is_found(exponent):
    a, b = mx.revealing_operands(16, 16, 128)
    assert f"2^{exponent} times" in mx.check(mx.gemm(a, b) * 2.0**exponent, a, b).message


@pytest.mark.parametrize("kept", [32, 256, 320, 351])
def test_the_dropped_tail_is_measured(kept):
    a, b = mx.revealing_operands(16, 16, 352)
    output = a.dequantize()[:, :kept] @ b.dequantize()[:, :kept].T
    assert f"after {kept} of K = 352" in mx.check(output.bfloat16(), a, b).message


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("step", [1, 16, 128, 512])
@pytest.mark.parametrize("rounds_products", [False, True])
def test_narrow_accumulators(dtype, step, rounds_products):
    a, b = mx.revealing_operands(40, 40, 512)
    output = added_narrowly(a, b, dtype, step, dtype if rounds_products else torch.float32)
    report = mx.check(output, a, b)
    assert report.cause == "low_precision_accumulator"
    assert f"to {str(dtype).removeprefix('torch.')} " in report.message


def test_an_output_of_the_transposed_shape():
    a, b = mx.revealing_operands(8, 12, 64)
    assert mx.check(mx.gemm(b, a), a, b).cause == "output_transposed"
    assert mx.check(mx.gemm(b, a) + 1, a, b).cause == "unknown"


@pytest.mark.parametrize("cause", [cause for cause in PLANTED if cause != "output_transposed"])
def test_mistakes_are_named_through_an_epilogue_and_batches(cause):
    a, b = mx.revealing_operands(48, 20, 256)
    a, bias = MXTensor(a.data.view(2, 24, -1), a.scales.view(2, 24, -1)), torch.randn(2, 24, 1)
    sums = torch.stack([PLANTED[cause](a[index], b) for index in range(2)])
    report = mx.check((0.3 * sums + bias).relu(), a, b, alpha=0.3, bias=bias, activation="relu")
    assert report.cause == cause


def with_a_hole(a, b):
    left = a.dequantize()
    left[:, 64:96] = 0
    return left @ b.dequantize().T


def with_one_stray(output):
    output[77, 53] += 3
    return output


UNKNOWN = {
    "zeros": lambda a, b: torch.zeros(100, 100),
    "NaN": lambda a, b: torch.full((100, 100), math.nan),
    "small noise": lambda a, b: mx.gemm(a, b) + 0.01 * torch.randn(100, 100),
    "small noise in float16": lambda a, b: (mx.gemm(a, b) + 0.02 * torch.randn(100, 100)).half(),
    "three times": lambda a, b: 3 * mx.gemm(a, b),
    "a block in the middle": with_a_hole,
    "two mistakes": lambda a, b: 2 * PLANTED["nibble_order"](a, b),
    "a mistake and a stray": lambda a, b: with_one_stray(2 * mx.gemm(a, b)),
    "float16 and a stray": lambda a, b: with_one_stray(added_narrowly(a, b, torch.float16, 32)),
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_anything_else_is_unknown(name):
    a, b = mx.revealing_operands(100, 100, 256)
    assert mx.check(UNKNOWN[name](a, b), a, b).cause == "unknown"


def test_one_coarse_element_is_no_evidence():
    a, b = mx.revealing_operands(1, 1, 128)
    assert mx.check((2 * mx.gemm(a, b)).bfloat16(), a, b).cause == "unknown"


def test_operands_that_cannot_tell_two_causes_apart_are_called_out():
    a, b = mx.revealing_operands(16, 16, 128)
    a.scales[:], b.scales[:] = 126, 126
    report = mx.check(4 * mx.gemm(a, b), a, b)
    assert report.cause == "scales_ignored"
    assert "scale_bias would give the same output" in report.message


@pytest.mark.parametrize("k", [128, 1 << 16, 1 << 19])
def test_revealing_operands_leave_float32_no_slack(k):
    a, b = mx.revealing_operands(4, 2, k)
    assert len((a.data & 15).unique()) == 16
    assert torch.equal(a.data, mx.revealing_operands(4, 2, k)[0].data)
    assert not torch.equal(a.data, mx.revealing_operands(4, 2, k, seed=1)[0].data)
    assert mx.check(mx.gemm(a, b).nextafter(torch.tensor(math.inf)), a, b).bad_share == 1


@pytest.mark.parametrize(
    ("shape", "error", "text"),
    [
        ((4, -1, 32), ValueError, "n = -1"),
        ((4.0, 4, 32), TypeError, "m = 4.0"),
        ((4, 4, 48), ValueError, "K = 48"),
    ],
)
def test_revealing_operands_refuses(shape, error, text):
    with pytest.raises(error, match=text):
        mx.revealing_operands(*shape)
