import pytest
import torch

import workbench as wb
from tests.experiments import QUICK, by_variant


def product(slip=1.0, overwrites=False):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(context, q, k):
            context.save_for_backward(q, k)
            return q * k

        @staticmethod
        def backward(context, upstream):
            q, k = context.saved_tensors
            dq = upstream * k
            return dq, (upstream.mul_(q) if overwrites else upstream * q) * slip

    return lambda q, k, count: Product.apply(q, k)


def experiment(variants, **changes):
    definition = {
        "cases": [{}],
        "inputs": lambda: (torch.randn(8, 32), torch.randn(8, 32), torch.arange(3)),
        "reference": lambda q, k, count: q.double() * k.double(),
        "backward": True,
    }
    return wb.Experiment("product", variants=variants, **definition | changes).run(**QUICK)


VARIANTS = {"right": product(), "in place": product(overwrites=True), "slips": product(1.01)}


def test_a_wrong_backward_is_wrong():
    results = experiment(VARIANTS)
    assert by_variant(results) == {"right": "ok", "in place": "ok", "slips": "wrong"}
    assert "of 256 values of dk are off" in results.frame.message[2]
    assert experiment(VARIANTS, backward=False).ok


@pytest.mark.parametrize(
    ("changes", "ok"),
    [
        ({"rtol": {"dk": 0.02}}, True),
        ({"rtol": {2: 0.02}}, True),
        ({"rtol": {"dq": 0.02, "output": 0.02}}, False),
        ({"backward": ["q"]}, True),
        ({"check": lambda y, q, k, count: y.equal(q * k)}, False),
        ({"check": lambda y, q, k, count: y.equal(q * k), "rtol": 0.02}, True),
    ],
)
def test_what_is_judged_and_how_closely(changes, ok):
    assert experiment(VARIANTS, **changes).ok == ok


def test_gradients_pass_through_prepare_and_grad_mode():
    def flipped(q, k, count):
        return q.T.contiguous(), k.T

    variants = {
        "right": wb.Variant(lambda q, k: (q * k).T, prepare=flipped),
        "detached": wb.Variant(lambda q, k: (q * k.detach()).T, prepare=flipped),
    }
    with torch.no_grad():
        assert by_variant(experiment(variants)) == {"right": "ok", "detached": "wrong"}


def test_an_output_that_is_returned_twice_and_a_constant_gradient():
    x = torch.randn(64)
    wb.assert_matches(lambda x: (2 * x,) * 2, lambda x: (2 * x, 2 * x), x, backward=True)
    wb.assert_matches(torch.sum, lambda x: x.double().sum(), x, backward=True)


def test_a_modules_parameters_and_a_gradient_that_is_zero_by_structure():
    def normed(x, layer):
        return torch.nn.functional.batch_norm(layer(x), None, None, training=True)

    def reference(x, layer):
        y = torch.nn.functional.linear(x.double(), layer.weight.double(), layer.bias.double())
        return (y - y.mean(0)) * (y.var(0, correction=0) + 1e-5).rsqrt()

    inputs = torch.randn(32, 16), torch.nn.Linear(16, 8)
    wb.assert_matches(normed, reference, *inputs, backward=True)
    with pytest.raises(AssertionError, match=r"dlayer\.weight"):
        wb.assert_matches(
            lambda x, f: normed(x, lambda x: x @ f.weight.detach().T + f.bias),
            *(reference, *inputs),
            backward=True,
        )
    assert (inputs[0].requires_grad, inputs[1].weight.grad) == (False, None)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"backward": ["v"]}, "backward names 'v'; choose from ['q', 'k', 'count']"),
        ({"backward": ["count"]}, "no floating torch tensor"),
        ({"reference": lambda q, k, count: (q * k).detach()}, "an output that autograd can follow"),
    ],
)
def test_mistakes_are_named(changes, words):
    assert words in experiment(VARIANTS, **changes).frame.message[0]
