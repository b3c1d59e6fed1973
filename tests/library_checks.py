"""Checks of Liger's and FLA's operators, unchanged, against float64 references in plain torch.

Both libraries choose branches when they are imported, so a target needs a process of its own:

    python -m tests.library_checks LIBRARY TARGET {match,inspect}
"""

import importlib
import os
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional

import workbench as wb

# Of the largest value of a result. Sums of a hundred float32 terms are off by a few 2**-24, and
# one step in float16 or TF32 would be off by 2**-11.
TOLERANCE = 2**-18
EPS = 1e-3  # Large enough to be missed.
# This kernel of Liger's zeroes its counters in one warp and adds to them in the others, and its
# PTX has no barrier between the two.
TRUE_FINDINGS = {("race", "_moe_router_histogram_kernel")}


class Operator(NamedTuple):
    """`inputs` gives its arguments. Those with `requires_grad` have their gradients checked."""

    path: str
    inputs: Callable[[], list]
    reference: Callable

    def __call__(self, *inputs):
        module, _, names = self.path.partition(":")
        function = importlib.import_module(module)
        for name in names.split("."):
            function = getattr(function, name)
        return function(*inputs)


def normal(*shape, scale=1.0):
    return (scale * torch.randn(shape)).requires_grad_()


def rms_norm(x, weight, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def layer_norm(x, weight, bias, eps):
    return rms_norm(x - x.mean(-1, keepdim=True), weight, eps) + bias


def rope_inputs():
    angles = torch.randn(1, 9, 12).repeat(1, 1, 2)
    return [normal(2, 6, 9, 24), normal(2, 3, 9, 24), angles.cos(), angles.sin()]


def rope(q, k, cos, sin):
    def rotated(x):
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    return rotated(q), rotated(k)


def cross_entropy_inputs():
    labels = torch.randint(1000, (7,))
    labels[2] = -100  # Ignored.
    return [normal(7, 1000), labels]


def moe_inputs():
    """Four experts, two a token. Expert 0 has more than a tile of tokens, and expert 3 has none."""
    tokens, hidden, inner = 150, 96, 48
    experts = torch.stack([torch.zeros(tokens), torch.randint(1, 3, (tokens,))], 1).int()
    up, down = normal(4, 2 * inner, hidden, scale=0.1), normal(4, hidden, inner, scale=0.1)
    return [normal(tokens, hidden), up, down, experts, torch.rand(tokens, 2).requires_grad_()]


def moe(x, gate_up, down, experts, weights):
    gate, up = torch.einsum("th,tkih->tki", x, gate_up[experts]).chunk(2, -1)
    return torch.einsum("tki,tkhi,tk->th", functional.silu(gate) * up, down[experts], weights)


def heads():
    """As [batch, tokens, heads, width]: more than a tile of tokens, and a ragged last one."""
    return [normal(2, 150, 2, 32) for _ in "qkv"]


def causal_attention(q, k, v):
    scores = torch.einsum("bshd,bthd->bhst", q, k) / q.shape[-1] ** 0.5
    future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return torch.einsum("bhst,bthd->bshd", scores.masked_fill(future, -torch.inf).softmax(-1), v)


def gla_inputs():
    log_decay = functional.logsigmoid(torch.randn(2, 150, 2, 32)) / 16
    return [*heads(), log_decay.requires_grad_()]


def gated_linear_attention(q, k, v, log_decay):
    state, outputs = 0, []
    for t in range(q.shape[1]):
        state = state * log_decay[:, t, :, :, None].exp() + k[:, t, :, :, None] * v[:, t, :, None]
        outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state))
    return torch.stack(outputs, 1) / q.shape[-1] ** 0.5


def gate_and_up():
    return [normal(2, 9, 200), normal(2, 9, 200)]


LIGER = "liger_kernel.transformers.functional:liger_"
OPERATORS = {
    "liger_kernel": {
        # More rows than a GPU has multiprocessors: a program of the backward pass takes several.
        "rms_norm": Operator(
            f"{LIGER}rms_norm", lambda: [normal(3, 100, 200), normal(200), EPS], rms_norm
        ),
        "layer_norm": Operator(
            f"{LIGER}layer_norm",
            lambda: [normal(3, 100, 200), normal(200), normal(200), EPS],
            layer_norm,
        ),
        "rope": Operator(f"{LIGER}rope", rope_inputs, rope),
        "swiglu": Operator(f"{LIGER}swiglu", gate_and_up, lambda a, b: functional.silu(a) * b),
        "geglu": Operator(
            f"{LIGER}geglu", gate_and_up, lambda a, b: functional.gelu(a, approximate="tanh") * b
        ),
        "cross_entropy": Operator(
            f"{LIGER}cross_entropy", cross_entropy_inputs, functional.cross_entropy
        ),
        "moe": Operator("liger_kernel.ops.fused_moe:LigerFusedMoEFunction.apply", moe_inputs, moe),
    },
    "fla": {
        "attention": Operator("fla.ops.attn:parallel_attn", heads, causal_attention),
        "gla": Operator("fla.ops.gla:chunk_gla", gla_inputs, gated_linear_attention),
    },
}


def copied(values, device, dtype):
    def copy(x):
        kind = dtype if x.is_floating_point() else x.dtype
        return x.detach().to(device, kind, copy=True).requires_grad_(x.requires_grad)

    return [copy(x) if isinstance(x, torch.Tensor) else x for x in values]


def forward_and_backward(function, *inputs):
    """The outputs, then the inputs' gradients. Every call draws the same output gradients."""
    outputs = function(*inputs)
    outputs = [x for x in outputs if x is not None] if isinstance(outputs, tuple) else [outputs]
    kept = [x.detach().clone() for x in outputs]  # A backward pass may write over them.
    draws = torch.Generator().manual_seed(1)
    upstream = [torch.randn(x.shape, generator=draws).to(x) for x in outputs]
    leaves = [x for x in inputs if isinstance(x, torch.Tensor) and x.requires_grad]
    return [*kept, *torch.autograd.grad(outputs, leaves, upstream)]


def check_values(name, operator, target):
    inputs = operator.inputs()
    expected = forward_and_backward(operator.reference, *copied(inputs, "cpu", torch.float64))
    with wb.emulate(target) as gpu:
        results = forward_and_backward(operator, *copied(inputs, "cuda", torch.float32))
    errors = [x for x in gpu.findings.errors if (x.kind, x.kernel) not in TRUE_FINDINGS]
    assert not errors, errors
    assert len(gpu.launches) >= 2, f"{name} did not run its Triton kernels."
    for index, (result, truth) in enumerate(zip(results, expected, strict=True)):
        assert result.shape == truth.shape
        error = (result - truth).abs().max() / truth.abs().max()
        assert error <= TOLERANCE, f"Result {index} of {name} is off by {error:.2g}."


def check_inspection(name, operator, target):
    """`wb.inspect` lists what a run launches, all of it can launch, and the inputs are kept."""
    inputs = operator.inputs()
    with wb.emulate(target) as gpu:
        forward_and_backward(operator, *copied(inputs, "cuda", torch.float32))
    given = copied(inputs, "cpu", torch.float32)
    codes = wb.inspect(forward_and_backward, operator, *given, target=target)
    assert [code.name for code in codes] == list(gpu.launches.kernel), name
    assert_can_launch(codes)
    torch.testing.assert_close(given, inputs, rtol=0, atol=0)


def assert_can_launch(codes):
    refusals = [(x.name, text) for x in codes for text in x.warnings if "Cannot launch" in text]
    assert not refusals, refusals


def check_cross_entropy_can_launch(target):
    """Its 32 warps would be 2,048 threads on AMD, where it halves them."""
    operator = OPERATORS["liger_kernel"]["cross_entropy"]
    assert_can_launch(wb.inspect(operator, *operator.inputs(), target=target))


def check_moe_launches(target):
    """Its launcher sizes the later grids by a count that the routing kernels write."""
    operator = OPERATORS["liger_kernel"]["moe"]
    inputs = operator.inputs()
    with wb.emulate(target) as gpu:
        operator(*copied(inputs, "cuda", torch.float32))
    assert len(gpu.launches) == 6
    for _ in range(4):
        codes = wb.inspect(operator, *inputs, target=target)
        assert [code.name for code in codes] == list(gpu.launches.kernel)


def check_attention_takes_its_hopper_branch():
    q = torch.randn(1, 256, 2, 64, dtype=torch.bfloat16)
    (code,) = wb.inspect(OPERATORS["fla"]["attention"], q, q, q, target="sm_90")
    assert code.matrix_ops
    assert all(name.startswith("wgmma") for name in code.matrix_ops), code.matrix_ops
    assert code.spill_bytes == 0
    assert '"ttg.num-warps" = 8' in code.ir["ttgir"]  # Its other branches have 4 and 2.


def main(library, target, task):
    torch.manual_seed(0)
    os.environ["TRITON_F32_DEFAULT"] = "ieee"  # Or NVIDIA's f32 products would be TF32.
    check = {"match": check_values, "inspect": check_inspection}[task]
    for name, operator in OPERATORS[library].items():
        check(name, operator, target)
    if task == "match" and library == "liger_kernel":
        check_cross_entropy_can_launch(target)
        check_moe_launches(target)
    elif task == "match" and target == "sm_90":
        check_attention_takes_its_hopper_branch()


if __name__ == "__main__":
    main(*sys.argv[1:])
