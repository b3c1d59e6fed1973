"""The search itself, on CPU functions, which need no compiler."""

import ctypes
import itertools
import time
from functools import partial

import matplotlib.pyplot as plt
import numba
import numpy as np
import pytest
import torch

import workbench as wb
from tests.workbench.fuzzing.pasting import run_pasted

fuzz = partial(wb.fuzz, budget=600)


def sentences(found):
    return [failure.sentence for failure in found.failures]


def exp(x):
    return x.double().exp()


def wrong_if(condition):
    return lambda x: x.exp() + bool(condition(x))


@pytest.mark.parametrize(
    ("condition", "sentence"),
    [
        (lambda x: x.shape[1] % 16, "x.shape[1] is not a multiple of 16"),
        (lambda x: x.shape[1] > 1000, "x.shape[1] is 1,001 or more"),
        (lambda x: x.shape[0] == 1, "x.shape[0] is 1"),
        (lambda x: x.shape[1] & x.shape[1] - 1, "x.shape[1] is not a power of two"),
        (lambda x: x.numel() % 512, "the size of x is not a multiple of 512"),
        (lambda x: x.shape[1] > 64 and x.shape[1] % 64, "is not a multiple of 64"),
    ],
)
def test_a_cause_is_one_sentence(condition, sentence):
    (found,) = sentences(
        fuzz(wrong_if(condition), exp, torch.randn(8, 64), vary="shape", trials=110)
    )
    assert found.startswith("wrong when")
    assert sentence in found
    assert ", or " not in found


def test_a_fault_that_needs_two_changes():
    function = wrong_if(lambda x: x.dtype == torch.float16 and x.shape[1] % 2)
    (failure,) = fuzz(
        function, exp, torch.randn(8, 64), vary=("shape", "dtype"), trials=150
    ).failures
    assert failure.sentence == "wrong when x.shape[1] is not a multiple of 2 and x is float16"
    assert (failure.inputs[0].shape, failure.inputs[0].dtype) == ((1, 1), torch.float16)


def test_axes_of_one_size_are_told_apart():
    def attention(q, k, v):
        return (q.double() @ k.double().T).softmax(-1) @ v.double()

    def square(q, k, v):
        return attention(q, k[: len(q)], v[: len(q)]).float()

    found = fuzz(square, attention, *torch.randn(3, 8, 8).unbind(), vary="shape", trials=120)
    assert sentences(found) == ["wrong when k.shape[0] is over q.shape[0]"]
    tried = set(found.frame.change)
    assert {
        "q.shape[1] = k.shape[1] = 13",
        "k.shape[0] = v.shape[0] = 13",
        "v.shape[1] = 13",
    } < tried
    rows = [label.get_text() for label in found.plot().axes[0].get_yticklabels()]
    assert len(rows) == len(found._names)
    assert any(row.startswith("q.shape[0]\nwith ") and "k.shape[0]" in row for row in rows)
    plt.close("all")


def test_integer_arguments_and_offsets_follow_their_axes():
    def segments(x, offsets, n):
        assert offsets[-1] == len(x)
        assert n == x.shape[1]
        assert (offsets.diff() > 0).all()
        return torch.cat([x[a:b].cumsum(0) for a, b in itertools.pairwise(offsets)])

    def reference(x, offsets, n):
        return torch.cat([x[a:b].double().cumsum(0) for a, b in itertools.pairwise(offsets)])

    found = fuzz(
        segments,
        reference,
        torch.randn(20, 6),
        torch.tensor([0, 7, 20]),
        6,
        vary="shape",
        trials=50,
    )
    assert set(found.frame.status) == {"ok"}
    assert {"x.shape[0] = 31", "x.shape[1] = n = 9", "offsets.shape[0] = 5"} < set(
        found.frame.change
    )


def test_what_a_function_relies_on_is_kept_and_said(tmp_path):
    def mean(p, x):
        return (p * x).sum(1)[: 8 * (len(x) // 8)]

    def reference(p, x):
        return (p.double() * x).sum(1) / p.sum(1)

    found = fuzz(
        mean, reference, torch.rand(8, 4).softmax(1), torch.randn(8, 4), vary="shape", trials=30
    )
    assert sentences(found) == ["wrong when p.shape[0] is not a multiple of 8"]
    assert "The values of p were not varied" in found.doubts[0]
    assert "p.shape[1] was not varied" in found.doubts[1]
    with pytest.raises(AssertionError, match="has shape"):
        run_pasted(found.failures[0].code, tmp_path)


def test_refusals_errors_crashes_and_wrong_values_are_told_apart():
    def function(x):
        if len(x) == 0:
            raise RuntimeError("no rows")
        if len(x) == 1:
            ctypes.string_at(0)
        if len(x) == 2:
            return x.view(-1, 7)
        return x.exp() + (len(x) == 3)

    found = fuzz(function, exp, torch.randn(8, 4), vary="shape", trials=60)
    status = found.frame.set_index("change").status
    assert [status[f"x.shape[0] = {n}"] for n in range(5)] == [
        "refused",
        "error",
        "error",
        "wrong",
        "ok",
    ]
    assert [x.status for x in found.failures] == ["wrong", "error", "error"]
    assert "Segmentation fault" in found.failures[1].message
    with pytest.raises(AssertionError, match=r"1\. Wrong when x.shape\[0\] is 3"):
        found.assert_ok()
    assert found._repr_html_().count("<details>") == 3
    labels = [text.get_text() for text in found.plot().axes[0].get_yticklabels()]
    plt.close("all")
    assert labels == ["x.shape[0]", "x.shape[1]"]


@numba.njit
def compiled_double(x):
    if len(x) == 1:
        raise ValueError("too short")
    return 2 * x.reshape(2, -1).ravel()


def checked_double(x):
    torch._check(len(x) != 1)
    return 2 * x.reshape(2, -1).ravel()


@pytest.mark.parametrize("function", [checked_double, compiled_double])
def test_a_librarys_value_error_is_no_refusal(function):
    found = fuzz(function, lambda x: 2 * x, np.linspace(1, 2, 8), vary="shape", trials=20)
    assert found.frame.set_index("change").status["x.shape[0] = 1"] == "refused"
    assert sentences(found) == ["an error when x.shape[0] is not a multiple of 2"]


def test_an_example_that_passes_by_luck(tmp_path):
    x = torch.linspace(-1, 1, 16)
    function = wrong_if(lambda x: x[0] < -1)
    (failure,) = fuzz(function, exp, x, vary="layout").failures
    assert failure.sentence == "wrong when x has other values like the example's"
    with pytest.raises(AssertionError, match="are off"):
        run_pasted(failure.code, tmp_path)


def test_a_reference_that_zips_two_arrays_ties_them():
    def function(x, lengths):
        return torch.where(torch.arange(x.shape[1]) < lengths[:, None], x, 0).sum(1)

    def reference(x, lengths):
        return torch.stack([row[:n].double().sum() for row, n in zip(x, lengths, strict=False)])

    found = fuzz(function, reference, torch.randn(4, 9), torch.tensor([3, 9, 7, 1]), trials=20)
    assert found.ok, found
    assert "x.shape[0] = lengths.shape[0] = 7" in set(found.frame.change)


def test_large_integers_are_data_and_a_numpy_integer_is_a_size():
    x = np.arange(1, 9) * 2**40
    found = fuzz(lambda x, n: 2 * x[:n], lambda x, n: x + x, x, np.int64(8), trials=9)
    assert found.ok, found
    assert "x.shape[0] = n = 13" in set(found.frame.change)
    assert not any("not varied" in doubt for doubt in found.doubts)


def test_a_result_that_underflows_whole_is_not_judged():
    found = fuzz(lambda x: (x / 2).exp() ** 2, exp, torch.randn(4, 8), vary="values")
    assert found.ok, found
    assert "x is 3 times larger" in set(found.frame.change)
    assert "x has a mean of -100" not in set(found.frame.change)


def test_the_gates_doubts_of_the_example_are_kept():
    function, reference = (lambda x: x / x), torch.ones_like
    found = fuzz(function, reference, torch.randn(8), allow_weak_gate=True, trials=1)
    assert found.doubts[-1].startswith("With the example: not rechecked on new values")


def test_an_output_buffer_may_be_empty_and_where_may_raise():
    def function(x, out):
        torch.exp(x, out=out)

    def reference(x, out):
        out.copy_(exp(x))

    inputs = torch.randn(4, 8), torch.zeros(4, 8)
    assert fuzz(function, reference, *inputs, vary="shape", trials=40).ok
    found = fuzz(function, reference, *inputs, where=lambda x, _: x[3, 0] < 9, trials=9)
    assert found.ok
    assert "x.shape[0] = out.shape[0] = 1" not in set(found.frame.change)


def test_a_module_keeps_its_dtype_and_its_width_is_a_doubt():
    layer = torch.nn.Linear(8, 3, bias=False)
    found = fuzz(
        layer, lambda x: x.double() @ layer.weight.double().T, torch.randn(4, 8), trials=40
    )
    assert found.ok
    assert found.doubts[0] == "No other size was found to be allowed for x.shape[1]."


def test_without_a_reference_a_write_that_a_view_loses_is_wrong():
    def function(x):
        x.contiguous().mul_(2)

    found = fuzz(function, None, torch.randn(4, 8), trials=60)
    assert sentences(found) == ["wrong when x is not contiguous"]
    assert fuzz(lambda a, b: a.add_(1) + b, None, *[torch.randn(4, 8)] * 2, vary="layout").ok


def test_a_sentence_blames_only_the_array_that_matters():
    def function(x, y):
        return x + y + (not x.any())

    found = fuzz(function, lambda x, y: x + y, torch.randn(4, 8), torch.randn(4, 8), vary="values")
    assert sentences(found) == ["wrong when x is all zeros"]


class Doubler:
    fails_at = 1

    def run(self, x, least):
        return 2 * x.clamp(min=least) + (len(x) == self.fails_at)


DOUBLER = Doubler()


def scaling(factor, least):
    return lambda x, _, least=least: DOUBLER.run(x, least) * factor


def twice(factor):
    return lambda x, _: x / factor


@pytest.mark.parametrize("function", [DOUBLER.run, scaling(1.0, -torch.inf)])
def test_pasted_code_names_methods_closures_and_globals(function, tmp_path, monkeypatch):
    found = fuzz(function, twice(0.5), torch.randn(4, 8), -torch.inf, vary="shape", trials=8)
    with pytest.raises(AssertionError, match="are off"):
        run_pasted(found.failures[0].code, tmp_path)
    monkeypatch.setattr(DOUBLER, "fails_at", None)
    run_pasted(found.failures[0].code, tmp_path)


@numba.njit(parallel=True)
def unrolled_sum(x):
    total = 0.0
    for i in numba.prange(len(x) // 4):
        total += x[4 * i] + x[4 * i + 1] + x[4 * i + 2] + x[4 * i + 3]
    return total


@pytest.mark.slow
def test_a_numba_function_on_numpy_arrays(tmp_path):
    found = fuzz(unrolled_sum, np.sum, np.random.default_rng(0).random(64), vary="shape", trials=30)
    assert sentences(found) == ["wrong when a.shape[0] is not a multiple of 4"]
    assert isinstance(found.failures[0].inputs[0], np.ndarray)
    with pytest.raises(AssertionError):
        run_pasted(found.failures[0].code, tmp_path)


def test_where_rules_inputs_out_and_a_seed_gives_the_run_again():
    x, function = torch.randn(8, 64), wrong_if(lambda x: x.shape[1] % 16)
    before, state = x.clone(), torch.get_rng_state()
    run = partial(
        fuzz, function, exp, x, vary="shape", where=lambda x: x.shape[1] % 16 == 0, trials=60
    )
    first, again, other = run(seed=1), run(seed=1), run(seed=2)
    assert first.ok
    assert len(first.frame) == 60
    assert first.frame.equals(again.frame)
    assert not first.frame.equals(other.frame)
    assert torch.equal(x, before)
    assert torch.equal(torch.get_rng_state(), state)


def test_the_budget_ends_a_hang_and_no_input_is_no_pass():
    def function(x):
        time.sleep(0 if x.shape == (8, 4) else 3600)
        return x.exp()

    found = wb.fuzz(function, exp, torch.randn(8, 4), vary="shape", budget=0.5)
    assert not found.ok
    assert "nothing is known" in repr(found)
    assert "raise budget=" in found.doubts[0]


@pytest.mark.parametrize(
    ("function", "keywords", "error", "said"),
    [
        (torch.neg, {}, ValueError, "The example does not pass.*values of output are off"),
        (lambda x: 1 / 0, {}, ValueError, "The example does not pass.*ZeroDivisionError"),
        (lambda x: ctypes.string_at(0), {}, ValueError, "The example does not pass.*crashed"),
        (torch.exp, {"vary": "size"}, ValueError, "vary = 'size' is unknown"),
        (torch.exp, {"vary": ()}, ValueError, "vary is empty"),
        (torch.exp, {"budget": -1}, ValueError, "budget = -1"),
        (torch.exp, {"trials": 0}, ValueError, "trials = 0"),
        (torch.exp, {"where": 3}, TypeError, "where = 3"),
        (torch.exp, {"where": lambda x: False}, ValueError, "rules the example out"),
        (torch.exp, {"tolerance": 1}, TypeError, "tolerance"),
    ],
)
def test_wrong_calls(function, keywords, error, said):
    with pytest.raises(error, match=said):
        wb.fuzz(function, exp, torch.randn(8, 4), **keywords)
