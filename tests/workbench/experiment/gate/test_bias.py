"""Small systematic mistakes fail, though no single element is out of tolerance."""

import itertools

import pytest
import torch
from torch.nn import functional as nn

import workbench as wb
from tests.experiments import QUICK, by_variant, doubling, failure, in_float64, passes
from workbench.experiment.definition import Definition
from workbench.experiment.gate.arithmetic import Arithmetic
from workbench.experiment.gate.checker import CaseChecker


def softmax(x, padding=0):
    return nn.pad(x.float(), (0, padding)).softmax(-1)[:, : x.shape[1]].to(x.dtype)


def rms_norm(x, padding=0):
    wide = x.double() if x.dtype == torch.float64 else x.float()
    return (wide * (wide.square().sum(-1, keepdim=True) / (x.shape[1] + padding)).rsqrt()).to(
        x.dtype
    )


@pytest.mark.parametrize("rows", [8, 64])
@pytest.mark.parametrize(
    ("function", "reference"),
    [(softmax, lambda x: x.double().softmax(-1)), (rms_norm, in_float64(rms_norm))],
)
def test_padding_that_counts_as_part_of_the_row(function, reference, rows):
    x = torch.randn(rows, 1000).bfloat16()
    passes(function, reference, x)
    assert "output is biased" in failure(lambda x: function(x, 24), reference, x)


def test_a_mistake_in_one_row_names_the_row():
    def one_row_padded(x):
        return torch.cat([rms_norm(x[:40]), rms_norm(x[40:41], 40), rms_norm(x[41:])])

    x = torch.randn(64, 1000).bfloat16()
    assert "row of output that starts at [40, 0]" in failure(
        one_row_padded, in_float64(rms_norm), x
    )


def test_a_loss_that_skips_a_tenth_of_the_vocabulary():
    def loss(logits, labels, seen=None):
        picked = logits.float().gather(1, labels[:, None])[:, 0]
        return (logits[:, :seen].float().logsumexp(1) - picked).bfloat16()

    reference = in_float64(lambda x, y: nn.cross_entropy(x, y, reduction="none"))
    inputs = torch.randn(96, 5000).bfloat16(), torch.randint(5000, (96,))
    passes(loss, reference, *inputs)
    assert "biased" in failure(lambda x, y: loss(x, y, 4500), reference, *inputs)


@pytest.mark.parametrize(("dtype", "is_weak"), [(torch.bfloat16, True), (torch.float32, False)])
def test_a_mean_loss_that_other_labels_would_give_too_is_a_weak_gate(dtype, is_weak):
    def loss(logits, labels):
        return nn.cross_entropy(logits.float(), labels).to(dtype)

    inputs = torch.randn(512, 1000).to(dtype), torch.randint(1000, (512,))
    if is_weak:
        assert "weak gate: the result for a shuffled" in failure(
            loss, in_float64(nn.cross_entropy), *inputs
        )
    passes(loss, in_float64(nn.cross_entropy), *inputs, allow_weak_gate=is_weak)


def test_a_sum_is_no_weak_gate_for_ignoring_the_order():
    passes(torch.sum, in_float64(torch.sum), torch.rand(1000).bfloat16())


@pytest.mark.parametrize(("decay", "words"), [(0, "1.000010 times"), (0.02, "0.99999")])
def test_an_optimizer_with_the_wrong_weight_decay(decay, words):
    def step(weights, momentum, decay=0.01):
        return weights * (1 - 1e-3 * decay) - 1e-3 * momentum

    inputs = torch.randn(2, 64, 512)
    passes(step, in_float64(step), *inputs)
    assert words in failure(lambda *x: step(*x, decay), in_float64(step), *inputs)


@pytest.mark.parametrize("beta", [0.999, 0.9999])
def test_a_constant_that_is_computed_in_f32_is_no_bias(beta):
    def second_moment(gradient, moment, beta=beta):
        return beta * moment + (1 - beta) * gradient**2

    inputs, reference = (torch.randn(64, 256), torch.zeros(64, 256)), in_float64(second_moment)
    passes(lambda *x: second_moment(*x, torch.tensor(beta)), reference, *inputs)
    assert "biased" in failure(lambda *x: second_moment(*x) * 1.00001, reference, *inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tiny_row_that_is_left_at_zero(dtype):
    scales = torch.ones(64, 1).index_fill(0, torch.tensor(9), 1e-6)
    x, w = (torch.randn(64, 128) * scales).to(dtype), torch.randn(128, 64).to(dtype)
    passes(torch.mm, in_float64(torch.mm), x, w)
    message = failure(lambda x, w: x @ w * (scales == 1), in_float64(torch.mm), x, w)
    assert "zero: unwritten, or dropped, confined to one row, [9, :]" in message


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_row_of_zeros_may_be_reached_by_cancelling(dtype):
    def before(x):
        return nn.pad(x.double().cumsum(0), (0, 0, 1, -1))

    def from_the_end(x, leak=0):
        after = x.float().flip(0).cumsum(0).flip(0)
        return (x.float().sum(0) - after + leak * (torch.arange(len(x)) == 0)[:, None]).to(dtype)

    x = (torch.randn(64, 128) * torch.rand(64, 128) ** 4).to(dtype)
    assert from_the_end(x)[0].any()
    passes(from_the_end, before, x)
    assert "one row" in failure(lambda x: from_the_end(x, 0.2), before, x)


def test_a_sort_that_leaves_neighbours_swapped():
    def swapped(x):
        return x.sort().values.view(len(x), -1, 2).flip(-1).view(x.shape)

    x = torch.rand(4, 4096).bfloat16()
    assert "are off" in failure(swapped, lambda x: x.double().sort().values, x)


def test_a_sum_that_is_taken_one_term_at_a_time_is_no_bias():
    def sequential(x):
        weights = x.numpy().astype("f4")
        return weights / weights.cumsum(-1, dtype="f4")[:, -1:]

    for _ in range(5):
        passes(sequential, lambda x: x.double() / x.double().sum(-1, True), torch.rand(2, 50_000))


def test_tensor_cores_may_truncate_a_long_sum_of_one_sign():
    pytest.importorskip("triton")
    from tests.tiles import jit

    kernel = jit(
        "@triton.jit\ndef kernel(a_ptr, b_ptr, out_ptr, K: tl.constexpr):\n"
        "    i, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)\n"
        "    for k in range(0, K, 64):\n"
        "        a = tl.load(a_ptr + i[:, None] * K + k + i[None, :])\n"
        "        total = tl.dot(a, tl.load(b_ptr + (k + i[:, None]) * 64 + i[None, :]), total)\n"
        "    tl.store(out_ptr + i[:, None] * 64 + i[None, :], total)\n"
    )

    def product(a, b):
        kernel[(1,)](a, b, out := torch.empty(64, 64, device=a.device), a.shape[1])
        return out

    a, b = torch.rand(64, 8192).half(), torch.rand(8192, 64).half()
    with wb.emulate("sm_80"):
        share = float((product(a.cuda(), b.cuda()).cpu() / (a.double() @ b.double())).mean())
    assert share < 1 - 256 * 2**-23
    passes(product, in_float64(torch.mm), a, b, target="sm_80")
    # The same loss is a mistake on a CPU, and so is as much of a gain on the GPU.
    assert failure(lambda a, b: a.float() @ b.float() * share, in_float64(torch.mm), a, b)
    gained = failure(
        lambda a, b: product(a, b) / share**2, in_float64(torch.mm), a, b, target="sm_80"
    )
    assert "times the reference's" in gained


@pytest.mark.parametrize(
    ("reference", "is_excused"),
    [(lambda x: x.double() @ x.double().T, True), (lambda x: x.double().softmax(-1), False)],
)
def test_a_real_gpu_is_taken_to_truncate_only_where_matrices_are_multiplied(reference, is_excused):
    x = torch.rand(32, 8192).half()
    gate = CaseChecker(Definition(tuple, {}, reference), (x,), None, None, int).gate
    output = (gate.expected.output * 0.9985).half()
    assert gate.judge(output, Arithmetic.on_a_gpu(None, [x.dtype])).ok == is_excused
    assert not gate.judge(output, Arithmetic()).ok


def test_the_error_does_not_depend_on_what_was_judged_before():
    variants = {
        "rounded once": lambda x, w: (x.double() @ w.double()).relu().bfloat16(),
        "in two halves": lambda x, w: (x[:, :32] @ w[:32] + x[:, 32:] @ w[32:]).relu(),
        "wrong": lambda x, w: (x @ w).relu() * 1.02,
    }
    errors = []
    for order in itertools.permutations(variants):
        experiment = doubling(
            {name: variants[name] for name in order},
            inputs=lambda n: tuple(torch.randn(2, 64, 64).bfloat16()),
            reference=lambda x, w: (x.double() @ w.double()).relu(),
        )
        errors.append(by_variant(experiment.run(recheck=False, **QUICK), "error"))
    assert all(each == errors[0] for each in errors)
    assert [errors[0][name] > 1 for name in variants] == [False, False, True]
