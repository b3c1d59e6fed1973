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
        fuzz(wrong_if(condition), exp, torch.randn(8, 64), vary="shape", trials=130)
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
