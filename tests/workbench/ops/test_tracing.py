"""Under torch's tracers and transforms, an operation is right or is refused."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import workbench as wb

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


RECORDERS = {
    "make_fx": lambda f, x: make_fx(f)(x),
    "make_fx, fake": lambda f, x: make_fx(f, tracing_mode="fake")(x),
    "make_fx, pre-dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(x),
    "jit.trace": lambda f, x: torch.jit.trace(f, x),
    "export": lambda f, x: torch.export.export(Module(f), (x,)).module(),
}


@pytest.mark.parametrize("recorder", RECORDERS)
@pytest.mark.parametrize("with_out", [False, True])
def test_a_recorded_softmax_runs_on_new_values(recorder, with_out):
    def function(x):
        return wb.softmax(x, 0, out=torch.empty_like(x) if with_out else None)

    recorded, x = RECORDERS[recorder](function, torch.randn(5, 64)), torch.randn(5, 64)
    assert_close(recorded(x), x.softmax(0))


def test_a_compiled_softmax_is_one_graph_at_any_shape():
    compiled = torch.compile(lambda x: wb.softmax(x * 2), backend="aot_eager", fullgraph=True)
    for shape in ((3, 8), (5, 70)):
        x, gradient = torch.randn(shape, requires_grad=True), torch.randn(shape)
        ours, theirs = compiled(x), (x * 2).softmax(-1)
        assert_close(ours, theirs)
        assert_close(*(torch.autograd.grad(y, x, gradient) for y in (ours, theirs)))


def with_tangent(function):
    def run(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent

    return run


@pytest.mark.parametrize(
    "transform",
    [
        with_tangent,
        torch.vmap,
        lambda f: torch.vmap(f, 1, 1),
        lambda f: torch.vmap(torch.vmap(f)),
        torch.func.jacfwd,
        torch.func.jacrev,
        lambda f: torch.vmap(torch.func.hessian(lambda x: f(x).square().sum())),
    ],
)
def test_a_transformed_softmax(transform):
    x = torch.randn(3, 5, dtype=torch.float64)
    assert_close(transform(lambda x: wb.softmax(x, 0))(x), transform(lambda x: x.softmax(0))(x))


def squared(x):
    a = wb.mx.quantize(x * 2)
    return wb.mx.gemm(a, a) + a.dequantize().sum()


def test_mx_runs_between_compiled_graphs_at_any_shape():
    compiled = torch.compile(squared, backend="aot_eager")
    for shape in ((3, 32), (5, 64), (7, 96)):
        x = torch.randn(shape)
        assert torch.equal(compiled(x), squared(x))


@pytest.mark.parametrize(
    "tracer",
    [
        *RECORDERS.values(),
        lambda f, x: torch.vmap(f)(x[None]),
        lambda f, x: with_tangent(f)(x),
        lambda f, x: torch.func.jacrev(f)(x),
    ],
)
def test_mx_refuses_the_other_tracers(tracer):
    with pytest.raises(RuntimeError, match="quantize cannot be traced"):
        tracer(squared, torch.randn(3, 32))


def test_a_mode_that_only_watches_is_no_tracer():
    x = torch.randn(3, 32)
    with FlopCounterMode(display=False):
        watched = squared(x)
    assert torch.equal(watched, squared(x))
