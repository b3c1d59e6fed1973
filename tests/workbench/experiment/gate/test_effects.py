"""What a call does to its inputs is judged with what it returns."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import workbench as wb
from tests.experiments import QUICK, by_variant, doubling, failure, passes


def attend(cache, key, slot=3, scale=1.0):
    updated = cache.index_copy(0, torch.tensor([3]), key[None])
    if slot is not None:
        cache[slot] = key * scale
    return updated @ key


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"slot": None}, "the reference writes to cache, and the variant leaves it"),
        ({"slot": 4}, "values of cache are off"),
        ({"scale": 1.012}, "cache is biased"),
    ],
)
def test_a_cache_must_be_written_as_the_reference_writes_it(options, words):
    inputs = torch.randn(200, 128).bfloat16(), torch.randn(128).bfloat16()
    passes(attend, attend, *inputs)
    assert words in failure(lambda *x: attend(*x, **options), attend, *inputs)


def test_a_configuration_that_skips_the_write_does_not_win_a_tuning():
    tuning = wb.tune(
        lambda cache, key, slot: attend(cache, key, slot),
        space={"slot": [3, None]},
        inputs=lambda: (torch.randn(32, 16), torch.randn(16)),
        reference=attend,
        rounds=3,
        ceilings=False,
    )
    assert sorted(tuning.frame.status) == ["ok", "wrong"]


@pytest.mark.parametrize("make", [torch.randn, np.random.rand])
def test_a_function_that_only_works_in_place_may_return_nothing(make):
    def step(weights, gradient, rate=0.1):
        weights -= rate * gradient

    inputs = make(500), make(500)
    passes(step, step, *inputs)
    passes(lambda *x: step(*x, 0.101), step, *inputs, rtol={"weights": 0.01})
    assert "values of weights are off" in failure(lambda *x: step(*x, 0.101), step, *inputs)


def test_an_update_that_is_too_small_to_see_is_a_weak_gate():
    def step(weights, gradient):
        weights -= 0.004 * gradient * weights

    inputs = torch.randn(500).bfloat16(), torch.rand(500).bfloat16() * 2 - 1
    assert "not writing weights would pass" in failure(step, step, *inputs)


def destroying(x, weight):
    return (x * weight, weight.zero_())[0]


def product(x, weight):
    return x.double() * weight


@pytest.mark.parametrize("declared", ["weight", 1, ["x", "weight"], True])
def test_an_input_may_be_used_up_only_if_that_is_declared(declared):
    inputs = torch.randn(2, 100)
    assert "pass overwrites='weight'" in failure(destroying, product, *inputs)
    assert "it changes weight" in failure(destroying, product, *inputs, overwrites="x")
    passes(destroying, product, *inputs, overwrites=declared)


def test_overwrites_names_its_mistakes():
    with pytest.raises(ValueError, match=r"overwrites names 'w'; choose from \['x', 'weight'\]"):
        wb.assert_matches(torch.mul, product, *torch.randn(2, 100), overwrites="w")
    with pytest.raises(TypeError, match=r"overwrites = 1\.5"):
        wb.Variant(destroying, overwrites=1.5)


def test_one_stray_write_in_a_large_input_is_seen():
    def scribbling(x, weight):
        return (x * weight, weight[54_321:54_322].add_(1))[0]

    assert "it changes weight" in failure(scribbling, product, *torch.randn(2, 10**6))


def test_returning_one_view_excuses_no_write_to_its_neighbour():
    def in_place(q, k, overruns=False):
        q.mul_(k)
        k[:, :overruns] = 0
        return q

    q, k = torch.randn(16, 64).chunk(2, 1)
    passes(in_place, product, q, k)
    assert "it changes weight" in failure(lambda q, k: in_place(q, k, True), product, q, k)


def test_output_buffers_and_workspaces_need_no_declaration():
    x, spare = torch.randn(2, 100)
    passes(lambda x: x.mul_(2), lambda x: 2 * x, x)
    passes(lambda x, out: torch.add(x, x, out=out), lambda x, out: 2 * x, x, spare)
    passes(lambda x, scratch: scratch.copy_(x) * 2, lambda x, scratch: 2 * x, x, spare)
    in_prepare = wb.Variant(torch.clone, prepare=lambda x: x.mul_(2))
    passes(in_prepare, lambda x: 2 * x, x)


def test_a_write_that_prepare_has_taken_out_of_sight_is_flagged():
    variants = {
        "view": wb.Variant(attend, prepare=lambda cache, key: (cache[:], key)),
        "copy": wb.Variant(attend, prepare=lambda cache, key: (cache.clone(), key)),
    }
    inputs = lambda n: (torch.randn(32, 16), torch.randn(16))  # noqa: E731
    results = doubling(variants, inputs=inputs, reference=attend).run(**QUICK)
    messages = by_variant(results, "message")
    assert ["is not judged" in text for text in messages.values()] == [False, True]
    with pytest.warns(UserWarning, match="copy: the write to cache is not judged"):
        results.assert_ok()


def test_a_check_judges_the_output_and_effects_are_still_judged():
    variants = {"right": attend, "lazy": lambda *x: attend(*x, slot=None)}
    results = doubling(
        variants,
        inputs=lambda n: (torch.randn(32, 16), torch.randn(16)),
        reference=attend,
        check=lambda output, expected: torch.allclose(output, expected),
    ).run(**QUICK)
    assert by_variant(results) == {"right": "ok", "lazy": "wrong"}


@pytest.mark.parametrize("backward", [False, True])
def test_a_forward_pass_that_overwrites_an_input_that_needs_a_gradient(backward):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            output = x * x
            context.save_for_backward(x)
            x.data.mul_(2)  # The gradient is kept where the input was.
            return output

        @staticmethod
        def backward(context, upstream):
            return upstream * context.saved_tensors[0]

    x, reference = torch.randn(100, requires_grad=not backward), lambda x: x.double().square()
    with pytest.warns(UserWarning, match="overwrites x, which needs a gradient"):
        wb.assert_matches(Square.apply, reference, x, backward=backward)
    passes(Square.apply, reference, x, backward=backward, overwrites="x")


def replacing(state, x):
    state["mean"] = 0.9 * state["mean"] + x
    return 2 * x


def updating(state, x):
    state["mean"].mul_(0.9).add_(x)
    return 2 * x


def keeping(state, x):
    state["mean"] = x
    return 2 * x


def adding(state, x):
    state["last"] = x + 1
    return 2 * x


@pytest.mark.parametrize(
    ("function", "reference"),
    [(replacing, replacing), (updating, replacing), (keeping, keeping), (adding, adding)],
)
def test_putting_a_new_array_into_an_input_is_a_write(function, reference):
    inputs = {"mean": torch.randn(100)}, torch.randn(100)
    passes(function, reference, *inputs)
    assert "the reference writes to state[" in failure(lambda state, x: 2 * x, reference, *inputs)


def test_the_arrays_in_an_object_are_inputs_too():
    def append(cache, key):
        cache.keys = torch.cat([cache.keys, key])
        return 2 * key

    cache, key = SimpleNamespace(keys=torch.randn(4, 16)), torch.randn(2, 16)
    cache.owner = cache
    passes(append, append, cache, key)
    assert "writes to cache.keys" in failure(lambda cache, key: 2 * key, append, cache, key)


def test_a_module_must_update_its_buffers_but_may_be_converted():
    def reference(norm, x):
        return norm.double()(x.double())

    def without_statistics(norm, x):
        return torch.nn.functional.batch_norm(x, None, None, norm.weight, norm.bias, True)

    inputs = torch.nn.BatchNorm1d(16), torch.randn(32, 16)
    passes(lambda norm, x: norm(x), reference, *inputs)
    assert "writes to norm.running_mean" in failure(without_statistics, reference, *inputs)


def test_a_module_of_16_bits_may_return_16_bits():
    table, tokens = torch.nn.Embedding(50, 16).bfloat16(), torch.randint(50, (32,))
    passes(lambda m, x: m(x), lambda m, x: m.double()(x), table, tokens)


def test_an_output_buffer_is_poisoned_even_if_nobody_returns_it():
    def relu(x, out):
        out.copy_(x.relu())

    def positives_only(x, out):
        out[x > 0] = x[x > 0]

    def never_cleared(x, out):
        out += x.relu()

    inputs = torch.randn(100), torch.zeros(100)
    passes(relu, relu, *inputs)
    assert "unwritten" in failure(positives_only, relu, *inputs)
    assert "the reference writes to out" in failure(never_cleared, relu, *inputs)
