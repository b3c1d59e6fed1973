"""`wb.fuzz` finds each kind of fault in a Triton kernel, says when it strikes, and shows it."""

from functools import partial

import pytest
import torch

import workbench as wb
from tests.workbench.fuzzing import planted
from tests.workbench.fuzzing.pasting import run_pasted

fuzz = partial(wb.fuzz, target="sm_90", budget=600)


def only_failure(found):
    (failure,) = found.failures
    assert not found.ok
    return failure


def test_a_dropped_group_is_explained_by_the_kernels_own_name_for_the_axis(tmp_path):
    inputs = torch.randn(8, 256), torch.rand(8, 2)
    found = fuzz(
        planted.drops_a_group, planted.scaled_sum_reference, *inputs, vary="shape", trials=40
    )
    failure = only_failure(found)
    assert failure.sentence == "wrong when K (x.shape[1]) is not a multiple of 128"
    assert [tuple(x.shape) for x in failure.inputs] == [(1, 1), (1, 1)]
    assert "x.shape[1] = 192, scales.shape[1] = 2" in set(found.frame.change)
    mask = found.coverage.query("what == 'mask'").iloc[0]
    assert ("k < K" in mask.source, mask.seen_true, mask.seen_false) == (True, True, False)
    with pytest.raises(AssertionError, match="values of output are off"):
        run_pasted(failure.code, tmp_path)
    run_pasted(failure.code.replace("drops_a_group", "scaled_sum"), tmp_path)


def test_a_right_kernel_passes_and_has_its_masks_seen_both_ways():
    inputs = torch.randn(8, 256), torch.rand(8, 2)
    found = fuzz(planted.scaled_sum, planted.scaled_sum_reference, *inputs, trials=36)
    assert found.ok, found
    assert set(found.frame.kind) == {"shape", "layout", "values", "dtype"}
    assert found.coverage[["seen_true", "seen_false"]].all(axis=None)


@pytest.mark.parametrize(
    ("fault", "vary", "sentence", "reason"),
    [
        ("no mask", "shape", "wrong when n (x.shape[1]) is not a multiple of 256", "out_of_bounds"),
        ("filler", "shape", "wrong when n (x.shape[1]) is not a multiple of 256", "output"),
        ("strides", "layout", "wrong when the last stride of x is not 1", "output"),
        ("no max", "values", "wrong when x is 100 times larger", "NaN"),
        ("int32", "shape", "wrong when x.shape[0] is 8,388,612 or more", "int32_overflow"),
    ],
)
def test_faults_of_a_softmax(fault, vary, sentence, reason, tmp_path):
    function = partial(planted.softmax, fault=fault)
    found = fuzz(function, planted.softmax_reference, torch.randn(4, 256), vary=vary, trials=24)
    failure = only_failure(found)
    assert failure.sentence.startswith(sentence)
    assert reason in failure.message
    assert ("refused" in set(found.frame.status)) == (vary == "shape")
    with pytest.raises(AssertionError):
        run_pasted(failure.code, tmp_path)
    run_pasted(failure.code.replace(repr(fault), "None"), tmp_path)


def test_indices_stay_in_range_and_grow_until_an_offset_overflows(tmp_path):
    inputs = torch.randn(32, 16), torch.randperm(64) % 32
    narrow = lambda table, index: planted.gather(table, index, wide=False)  # noqa: E731
    found = fuzz(narrow, planted.gather_reference, *inputs, vary="shape", trials=40)
    failure = only_failure(found)
    assert failure.sentence.startswith("wrong when table.shape[0] is 134,217,760 or more")
    assert found.frame.set_index("change").status["table.shape[0] = 1"] == "ok"
    with pytest.raises(AssertionError, match="Overflow"):
        run_pasted(failure.code, tmp_path)


@pytest.mark.parametrize("multiplies", [False, True])
def test_nan_where_the_reference_does_not_look(multiplies):
    function = partial(planted.cache_sum, multiplies=multiplies)
    inputs = torch.randn(4, 32), torch.tensor([32, 7, 20, 11])
    found = fuzz(function, planted.cache_sum_reference, *inputs, vary="values", trials=30)
    assert found.frame.change.str.contains("which the reference ignores").any()
    assert ["is NaN in cache[" in x.sentence for x in found.failures] == [True] * multiplies


def test_the_gradient_is_given_other_layouts_too(tmp_path):
    found = fuzz(
        planted.Double.apply,
        lambda x: 2 * x,
        torch.randn(4, 64),
        vary="layout",
        backward=True,
        trials=15,
    )
    failure = only_failure(found)
    assert failure.sentence == "wrong when the output's gradient is not contiguous"
    with pytest.raises(AssertionError, match="dx"):
        run_pasted(failure.code, tmp_path)


@pytest.mark.parametrize(
    ("fault", "vary", "reason"),
    [("no mask", "shape", "out_of_bounds"), ("strides", "layout", "a view and its copy")],
)
def test_without_a_reference(fault, vary, reason, tmp_path):
    function = partial(planted.softmax, fault=fault)
    failure = only_failure(fuzz(function, None, torch.randn(4, 256), vary=vary, trials=25))
    assert reason in failure.reason
    with pytest.raises(AssertionError):
        run_pasted(failure.code, tmp_path)
    run_pasted(failure.code.replace(repr(fault), "None"), tmp_path)


def test_inside_a_block_its_tensors_stay_on_the_gpu(tmp_path):
    with wb.emulate("sm_90"):
        x = torch.randn(4, 64, device="cuda")
        found = wb.fuzz(planted.double, lambda x: 2 * x, x, vary="layout", budget=600, trials=8)
    with pytest.raises(AssertionError, match="output"):
        run_pasted(only_failure(found).code, tmp_path)
