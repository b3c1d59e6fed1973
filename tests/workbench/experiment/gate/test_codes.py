"""An integer or fp8 output is a wider result rounded once, and a tie may go either way."""

import numpy as np
import pytest
import torch
from torch.nn import functional as nn

import workbench as wb
from tests.experiments import failure, in_float64, passes

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def scaled(x, top):
    scale = x.abs().amax(1, keepdim=True) / top
    return x / scale, scale


def to_fp8(x, dtype=E4M3, change=lambda y: y):
    values, scale = scaled(x, torch.finfo(dtype).max)
    return change(values).to(dtype), scale


def to_int8(x, rounding=torch.round):
    values, scale = scaled(x, 127)
    return rounding(values).to(torch.int8), scale


def half_away(x):
    return (x.abs() + 0.5).floor() * x.sign()


@pytest.mark.parametrize(("dtype", "bits"), [(E4M3, 20), (E5M2, 21)])
def test_fp8_codes_that_are_scaled_or_truncated(dtype, bits):
    def cut(values):
        return (values.view(torch.int32) >> bits << bits).view(torch.float32)

    x, reference = torch.randn(64, 512).bfloat16(), lambda x: to_fp8(x.double(), dtype)
    passes(lambda x: to_fp8(x.float(), dtype), reference, x)
    for factor in (0.5, 0.8, 0.99):
        smaller = lambda x: to_fp8(x.float(), dtype, lambda y: y * factor)  # noqa: B023, E731
        assert "are off" in failure(smaller, reference, x)
    assert "truncates" in failure(lambda x: to_fp8(x.float(), dtype, cut), reference, x)


def test_fp8_against_a_wide_reference():
    x, reference = 100 * torch.randn(64, 512), in_float64(nn.gelu)
    options = {"precision": E4M3}
    passes(lambda x: nn.gelu(x.double()).clamp(max=448).to(E4M3), reference, x * 2, **options)
    assert "are off" in failure(lambda x: (0.97 * nn.gelu(x)).to(E4M3), reference, x, **options)


@pytest.mark.parametrize("rounding", [torch.round, half_away])
def test_an_int8_quantizer_may_break_ties_either_way(rounding):
    x, reference = torch.randn(64, 512).bfloat16(), in_float64(to_int8)
    assert not to_int8(x.float(), rounding)[0].equal(reference(x)[0])
    passes(lambda x: to_int8(x.float(), rounding), reference, x)
    assert "truncates" in failure(lambda x: to_int8(x.float(), torch.trunc), reference, x)


def test_one_code_that_is_off_away_from_a_tie():
    def nudged(x):
        codes, scale = to_int8(x)
        codes[3, (x[3] / scale[3]).frac().abs().argmin()] += 1
        return codes, scale

    assert "1 of 32,768" in failure(nudged, in_float64(to_int8), torch.randn(64, 512))


def test_a_quantizer_that_computes_in_16_bits_must_say_so():
    def in_bf16(x, rounding=torch.round):
        return to_int8(x, lambda y: rounding(y).clamp(-127, 127))

    x, reference = torch.randn(64, 512).bfloat16(), in_float64(in_bf16)
    assert "pass that dtype as precision=" in failure(in_bf16, reference, x)
    passes(in_bf16, reference, x, precision=torch.bfloat16)
    assert failure(lambda x: in_bf16(x, torch.trunc), reference, x, precision=torch.bfloat16)


def test_ties_in_numpy_and_in_a_float_that_follows_from_codes():
    x = torch.randint(-999, 999, (64, 512)) / 80
    passes(lambda x: half_away(x * 10).int(), lambda x: np.rint(x.numpy().astype("f8") * 10), x)
    passes(lambda x: half_away(x * 10) / 10, lambda x: (x.double() * 10).round() / 10, x)
    assert failure(lambda x: (x * 10).trunc() / 10, lambda x: (x.double() * 10).round() / 10, x)


def test_whole_numbers_are_exact_however_large():
    a, b = torch.randint(100, 127, (2, 64, 64), dtype=torch.int8)
    reference = lambda a, b: a.double() @ b.double()  # noqa: E731
    passes(lambda a, b: a.int() @ b.int(), reference, a, b)
    assert "are off" in failure(lambda a, b: a.int() @ b.int() + 1, reference, a, b)


def last_first(x, k):
    """A top-k that prefers the later of two equal elements."""
    values, indices = x.flip(-1).sort(descending=True, stable=True)
    return values[:, :k], x.shape[1] - 1 - indices[:, :k]


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (lambda x: last_first(x, 8), lambda x: x.double().topk(8)),
        (lambda x: last_first(x, 8)[1].int(), lambda x: x.argsort(dim=1, descending=True)[:, :8]),
        (lambda x: last_first(x, 512)[1], lambda x: (-x.double()).argsort(stable=True)),
        (lambda x: last_first(x, 1)[1][:, 0], lambda x: x.double().argmax(-1)),
        (lambda x: last_first(x, 1)[1].T, lambda x: x.T.max(0, keepdim=True).indices),
    ],
)
def test_a_selection_may_break_ties_its_own_way(function, reference):
    passes(function, reference, (4 * torch.randn(64, 512)).round().bfloat16())


def test_but_it_may_not_repeat_an_index_or_take_the_next_best():
    x, reference = torch.randn(64, 512).bfloat16(), lambda x: x.double().topk(8).indices

    def first_with_each_value(x):
        return (x[:, None] == x.topk(8).values[..., None]).int().argmax(-1)

    assert "are off" in failure(first_with_each_value, reference, x)
    assert "are off" in failure(lambda x: last_first(x, 9)[1][:, [*range(7), 8]], reference, x)
    assert "are off" in failure(lambda x: last_first(x, 8)[1] + 512, reference, x)


def test_the_ties_of_a_sort_outside_torch_are_not_known():
    x = torch.randint(9, (4, 64)).float()
    message = failure(
        lambda x: last_first(x, 64)[1], lambda x: np.argsort(-x.numpy(), kind="stable"), x
    )
    assert "right values in another order" in message


def test_what_follows_from_a_tie_is_judged_by_the_variants_choice():
    def route(scores, values, pick=lambda x: x.topk(2).indices):
        return (experts := pick(scores)), values.gather(1, experts)

    def own(scores):
        return last_first(scores, 2)[1]

    inputs = torch.randint(4, (64, 16)).float(), torch.randn(64, 16)
    passes(lambda *x: route(*x, own), in_float64(route), *inputs)
    assert "output[1]" in failure(lambda *x: (own(x[0]), route(*x)[1]), in_float64(route), *inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_random_reference_is_called_so(dtype):
    def dropout(x):
        return nn.dropout(x, 0.1)

    message = failure(dropout, dropout, torch.randn(64, 512).to(dtype))
    assert "the reference is random" in message
    assert "check=" in message
    with pytest.raises(AssertionError, match="random"):
        wb.assert_matches(
            lambda x: torch.rand(64) < x, lambda x: torch.rand(64) < x, torch.rand(64)
        )


@pytest.mark.parametrize("start", [2**26, 2**60])
def test_integer_keys_tie_only_if_they_are_equal(start):
    keys, reference = start + torch.randint(200, (4, 500)), lambda x: x.argsort(descending=True)
    passes(lambda x: last_first(x, 500)[1], reference, keys)
    assert "are off" in failure(lambda x: reference(x.float()), reference, keys)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_16_bit_output_may_take_either_side_of_a_tie(dtype):
    def through_fp8(x, divide=torch.div):
        scale = x.abs().amax(1, keepdim=True) / 448
        return divide(x, scale).clamp(-448, 448).to(torch.float8_e4m3fn).to(x.dtype) * scale

    def variant(x, factor=1.0):
        return through_fp8(x.float(), lambda x, scale: x * (factor / scale)).to(dtype)

    x, reference = (3 * torch.randn(256, 1000)).to(dtype), lambda x: through_fp8(x.double())
    passes(variant, reference, x)
    failure(lambda x: variant(x, 0.99), reference, x)
