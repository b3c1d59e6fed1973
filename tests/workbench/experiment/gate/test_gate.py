import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.functional import layer_norm

import workbench as wb
from tests.experiments import QUICK, by_variant, doubling
from workbench.experiment.gate.comparison import Comparison

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
OPERATIONS = {
    "softmax": lambda x: x.softmax(-1),
    "matmul": lambda x: x @ x.T.flip(1),
    "sum": lambda x: x.sum(-1),
    "layer norm": lambda x: layer_norm(x, x.shape[-1:]),
}


def judging(expected, *tolerances):
    comparison = Comparison(expected, *tolerances)
    return lambda output: comparison.judge(output).verdict


def changed(y, index, value):
    y = y.clone()
    y[index] = value
    return y


PLANTED = {
    "zeros": torch.zeros_like,
    "a constant": lambda y: torch.full_like(y, 1 / y.shape[-1]),
    "one wrong row": lambda y: changed(y, -1, y[0]),
    "an unwritten tail": lambda y: changed(y, (..., slice(-3, None)), 0),
    "a stray NaN": lambda y: changed(y, (2, 5), math.nan),
    "a stray infinity": lambda y: changed(y, (2, 5), math.inf),
    "five percent off": lambda y: y * 1.05,
    "transposed": lambda y: y.T,
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_torch_passes(operation, dtype):
    function = OPERATIONS[operation]
    wb.assert_matches(function, lambda x: function(x.double()), torch.randn(64, 4096).to(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("cols", [1000, 50257])  # at 50257 most f16 outputs are subnormal
@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_fails(fault, cols, dtype):
    x = torch.randn(4, cols).to(dtype)
    judge = judging(x.double().softmax(-1))
    assert judge(x.softmax(-1)).ok
    verdict = judge(PLANTED[fault](x.softmax(-1)))
    assert not verdict.ok
    assert verdict.error > 1


def test_the_message_points_at_the_worst_element_of_any_chunk():
    expected = torch.ones(3, 100_000)
    verdict = judging(expected, 0, 0.5)(changed(expected, (2, 77), 3))
    assert (verdict.error, verdict.abs_error) == (4, 2)
    assert verdict.message == "1 of 300,000 values of output are off: at [2, 77] it is 3, not 1"


def test_special_values_must_be_in_the_same_places():
    expected = torch.tensor([math.nan, math.inf, -math.inf, 1e6, 1], dtype=torch.float64)
    judge = judging(expected)
    assert judge(expected.half()).ok  # 1e6 rightly overflows
    for index, value in [(0, 0), (1, -math.inf), (2, math.nan), (3, -math.inf), (4, math.inf)]:
        assert not judge(changed(expected.half(), index, value)).ok


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_the_tolerance_follows_the_magnitude(scale):
    expected = torch.randn(100, dtype=torch.float64) * scale
    assert judging(expected)(expected * (1 + 1e-15)).ok
    assert not judging(expected)(expected * (1 + 1e-9)).ok


def test_integers_are_exact():
    expected = torch.tensor([2**60, 5])
    assert judging(expected)(expected.numpy()).ok
    assert not judging(expected)(expected + torch.tensor([1, 0])).ok


def test_nested_outputs_are_judged_part_by_part():
    y = torch.randn(5, dtype=torch.complex64)
    judge = judging({"y": y, "stats": (1.5, None), "empty": torch.zeros(0)})
    assert judge({"empty": np.zeros(0), "stats": [1.5, None], "y": y.numpy()}).ok
    wrong = judge({"y": y, "stats": (2.5, None), "empty": torch.zeros(0)})
    assert "output['stats'][0]" in wrong.message
    assert not judge(y).ok


def test_a_python_float_has_the_precision_of_the_inputs():
    variants = {"sum": lambda x: x.abs().sum().item(), "off": lambda x: x.abs().sum().item() + 1}
    results = doubling(variants, [1000], reference=lambda x: x.double().abs().sum()).run(**QUICK)
    assert by_variant(results) == {"sum": "ok", "off": "wrong"}


def test_a_gate_that_zeros_would_pass_says_so():
    results = doubling(atol=100).run(**QUICK)
    assert "zeros and a shuffled reference would pass" in results.frame["message"][0]
    assert "weak gate" in results.speedup("add")["note"][0]
    constant = doubling(inputs=lambda n: (torch.ones(n),)).run(**QUICK)
    assert constant.frame["message"][0] == "weak gate: a shuffled reference would pass too"
    assert doubling().run(**QUICK).frame["message"][0] == ""


def test_tolerances_may_depend_on_the_case():
    experiment = doubling({"off": lambda x: x * 2.01}, [8, 9], rtol=lambda n: 0.1 if n == 8 else 0)
    assert list(experiment.run(**QUICK).frame["status"]) == ["ok", "wrong"]


@pytest.mark.parametrize(
    "check",
    [
        lambda output, x: (output == 2 * x).all(),
        lambda output, expected: torch.equal(output.double(), expected),
        lambda output, x: SimpleNamespace(ok=torch.equal(output, 2 * x), error=0.5, message="no"),
        lambda output, x: torch.testing.assert_close(output, 2 * x),
    ],
)
def test_a_check_replaces_the_gate_and_sees_unspoiled_inputs(check):
    variants = {"in place": lambda x: x.mul_(2), "thrice": lambda x: x * 3}
    results = doubling(variants, check=check).run(**QUICK)
    assert by_variant(results) == {"in place": "ok", "thrice": "wrong"}


def test_a_check_that_cannot_fail_or_gives_no_answer_is_caught():
    lax = doubling(reference=None, check=lambda output, x: True).run(**QUICK)
    assert "weak gate" in lax.frame["message"][0]
    silent = doubling(check=lambda output, x: None).run(**QUICK)
    assert "check returned None, also for zeros and a shuffled" in silent.frame["message"][0]
    by_sum = doubling(check=lambda y, x: torch.testing.assert_close(y.sum(), 2 * x.sum()))
    assert "also for a shuffled reference;" in by_sum.run(**QUICK).frame["message"][0]


def test_a_check_of_several_outputs_is_tried_on_the_controls_too():
    def message(check):
        experiment = doubling({"a": lambda x: (2 * x, x)}, reference=None, check=check)
        return experiment.run(**QUICK).frame.message[0]

    assert message(lambda output, x: output[0].equal(2 * output[1])) == ""
    assert "weak gate: zeros" in message(lambda output, x: output[0].shape == x.shape)


def test_a_narrower_output_is_wrong_unless_it_is_meant_and_is_then_flagged():
    def narrow(x):
        return (x * 2).bfloat16()

    variants = {"f32": lambda x: x * 2, "bf16": wb.Variant(narrow, precision=torch.bfloat16)}
    results = doubling(variants).run(**QUICK)
    assert by_variant(results, "message")["bf16"] == "returns bfloat16, where 'f32' returns float32"
    lone = doubling({"bf16": narrow}).run(**QUICK).frame
    assert lone.status[0] == "wrong"
    assert "pass precision=torch.bfloat16" in lone.message[0]


def test_an_output_buffer_among_the_inputs_lends_no_answer():
    def inputs(n):
        x = torch.randn(n)
        return x, 2 * x  # as `torch.empty_like` may, after an earlier run

    variants = {"idle": lambda x, out: out, "writes": lambda x, out: torch.add(x, x, out=out)}
    results = doubling(variants, inputs=inputs, reference=lambda x, out: 2 * x).run(**QUICK)
    assert by_variant(results) == {"idle": "wrong", "writes": "ok"}


def test_a_buffer_that_variants_share_lends_no_answer():
    out = torch.empty(8)
    write = lambda x: torch.add(x, x, out=out)  # noqa: E731
    results = doubling({"writes": write, "idle": lambda x: out, "again": write}).run(**QUICK)
    assert by_variant(results) == {"writes": "ok", "idle": "wrong", "again": "ok"}


def test_recycled_memory_lends_no_answer():
    variants = {
        "writes": lambda x: x * 2,
        "torch": torch.empty_like,
        "numpy": wb.Variant(lambda x: x * 2, prepare=lambda x: x.numpy()),
        "idle numpy": wb.Variant(np.empty_like, prepare=lambda x: x.numpy()),
    }
    frame = doubling(variants, [16, 1000, 100_000]).run(**QUICK).frame
    assert list(frame["status"]) == ["ok", "wrong"] * 6


def test_a_variant_that_is_timed_on_its_own_output_is_flagged():
    def in_place(x):
        x.sort(kind="stable")
        return x

    variants = {
        "in place": in_place,
        "on a prepared copy": wb.Variant(in_place, prepare=lambda x: x.astype("f4")),
        "clobbers": wb.Variant(lambda x: (np.sort(x), x.fill(0))[0], overwrites=0),
        "into a buffer": wb.Variant(
            lambda x, out: np.take(x, x.argsort(), out=out), prepare=lambda x: (x, np.zeros(100))
        ),
        "on a copy": np.sort,
    }
    results = doubling(variants, [100], inputs=lambda n: np.random.rand(n), reference=np.sort)
    frame = results.run(**QUICK).frame
    assert set(frame.status) == {"ok"}
    assert list(frame.message.str.contains("overwrites ")) == [True] * 3 + [False] * 2


def test_a_check_that_never_saw_the_reference_says_how_to_get_it():
    results = doubling(check=lambda output, wanted: torch.allclose(output, wanted)).run(**QUICK)
    assert "a parameter named expected" in results.frame["message"][0]
