"""At a large K, `check` passes what real accumulators give, and still fails small mistakes."""

import functools

import numpy as np
import pytest
import torch

import workbench as wb
from workbench import mx
from workbench.emulator.operations.tensor_cores import Factor, product
from workbench.formats.tensor_cores import AMPERE, HOPPER, LOVELACE
from workbench.verdict import FlagKind


def cancelling(rows, k, side):
    """The running sums climb for three quarters of K, and then fall back to about zero."""
    signs = torch.where(torch.arange(k) < 3 * k // 4, 1.0, -3.0)
    return torch.rand(rows, k) * (signs if side else 1)


def with_outliers(rows, k, side):
    """Two huge terms cancel, and all the others are added between them."""
    values = torch.randn(rows, k)
    values[:, 0], values[:, -1] = 256, -256 if side else 256
    return values


DATA = {
    "normal": lambda rows, k, side: torch.randn(rows, k),
    "one sign": lambda rows, k, side: torch.rand(rows, k),
    "constant": lambda rows, k, side: torch.full((rows, k), 1.4),
    "small mean": lambda rows, k, side: torch.randn(rows, k) + 0.25,
    "heavy tails": lambda rows, k, side: torch.randn(rows, k).clamp(-3, 3) ** 5,
    "cancelling": cancelling,
    "outliers": with_outliers,
}
TENSOR_CORES = {
    "sm_80 bf16": (AMPERE["f16"], torch.bfloat16, "bf16", 24, 65536),
    "sm_90 f16": (HOPPER["f16"], torch.float16, "f16", 24, 65536),
    "sm_89 fp8": (LOVELACE["fp8"], torch.float8_e4m3fn, "f8E4M3FN", 14, 4096),
    "sm_90 fp8": (HOPPER["fp8"], torch.float8_e4m3fn, "f8E4M3FN", 14, 4096),
}


def nvfp4(k):
    return tuple(mx.quantize(torch.randn(32, k), format="nvfp4") for _ in "ab")


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("unit", TENSOR_CORES)
def test_tensor_cores_are_never_blamed(unit, data):
    adder, dtype, element, bits, k = TENSOR_CORES[unit]
    a, b = (DATA[data](8, k, side).to(dtype) for side in (0, 1))
    factors = (Factor.of(x.double().numpy()[None], element) for x in (a, b.T))
    output = product(*factors, np.zeros((1, 1, 1)), adder)[0]
    report = mx.check(output, a, b, accumulator=bits)
    # A short accumulator loses most of a sum that cancels, so zeros would pass for it.
    is_lost = bits == 14 and data in ("cancelling", "outliers")
    assert report.cause == ("inconclusive" if is_lost else None), report


@pytest.mark.parametrize("data", DATA)
def test_one_float32_addition_after_another_passes(data):
    a, b = (mx.quantize(DATA[data](6, 65536, side), format="nvfp4") for side in (0, 1))
    terms = (a.dequantize()[:, None] * b.dequantize()).numpy()
    report = mx.check(terms.cumsum(-1)[..., -1], a, b)
    assert report.ok, report


def test_running_sums_are_taken_within_each_group():
    a, b = cancelling(8, 65536, 0).bfloat16(), cancelling(12, 65536, 1).bfloat16().view(3, 4, -1)
    terms = (a[:, None].float() * b[[0, 0, 0, 2, 2, 2, 2, 2]].float()).numpy()
    exact = terms.sum(-1, dtype=np.float64)
    drift = 0.2 * 65536 * 2.0**-23 * abs(terms).sum(-1) / 2  # Each addition truncates.
    check = functools.partial(mx.check, a=a, b=b, offsets=[3, 3, 8], accumulator=24)
    assert check(exact - drift).ok
    assert not check(exact - 6 * drift).ok


@pytest.mark.parametrize(("k", "bits"), [(65536, torch.float32), (65536, 24), (1 << 19, 24)])
@pytest.mark.slow
def test_a_dropped_tail_is_named(k, bits):
    a, b = nvfp4(k)
    output = a.dequantize()[:, :-32] @ b.dequantize()[:, :-32].T
    assert mx.check(output, a, b, accumulator=bits).cause == "k_tail_dropped"


@pytest.mark.parametrize("bits", [torch.float32, 24])
def test_a_result_that_is_one_percent_too_large_fails(bits):
    a, b = nvfp4(16384)
    output = a.dequantize() @ b.dequantize().T
    assert mx.check(output, a, b, accumulator=bits).ok
    assert not mx.check(1.01 * output, a, b, accumulator=bits).ok


@pytest.mark.parametrize(("k", "bias"), [(256, None), (4096, None), (65536, None), (4096, 9.0)])
@pytest.mark.parametrize("accumulator", [14, torch.float16, torch.bfloat16], ids=str)
def test_a_sum_of_zero_never_passes(accumulator, k, bias):
    a, b = (mx.quantize(torch.randn(16, k), format="mxfp8_e4m3") for _ in "ab")
    assert not mx.check(torch.full((16, 16), bias or 0.0), a, b, bias=bias, accumulator=accumulator)


def test_where_zeros_would_pass_only_the_exact_result_does():
    a, b = nvfp4(4096)
    check = functools.partial(mx.check, a=a, b=b, accumulator=torch.bfloat16)
    assert check(a.dequantize() @ b.dequantize().T).cause == "inconclusive"
    assert check(mx.gemm(a, b)).ok


def test_an_experiment_shows_the_doubt_of_a_pass():
    def inputs():
        return [torch.randn(32, 4096).to(torch.float8_e4m3fn) for _ in "ab"]

    check = functools.partial(mx.check, accumulator=14)
    variants = {"near": lambda a, b: a.float() @ b.float().T + 0.01}
    a, b = inputs()
    assert [x.kind for x in check(variants["near"](a, b), a, b).doubts] == [FlagKind.CHECK_REMARK]
    experiment = wb.Experiment("fp8", cases=[{}], inputs=inputs, variants=variants, check=check)
    (row,) = experiment.run(rounds=1, ceilings=False).frame.itertuples()
    assert row.status == "ok"
    assert "0 would pass for about" in row.message


def test_revealing_operands_refuses_a_k_that_check_would():
    with pytest.raises(ValueError, match=r"K = 1073741824 is past the limit"):
        mx.revealing_operands(4, 4, 2**30)
