"""Under torch's tracers and transforms, an operation is right or is refused."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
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
        torch.func.functionalize,
        lambda f: torch.func.jacfwd(torch.func.jacfwd(f)),
        lambda f: torch.vmap(torch.func.hessian(lambda x: f(x).square().sum())),
    ],
)
def test_a_transformed_softmax(transform):
    x = torch.randn(3, 5, dtype=torch.float64)
    assert_close(transform(lambda x: wb.softmax(x, 0))(x), transform(lambda x: x.softmax(0))(x))


DERIVATIVES = {
    "dual": with_tangent,
    "jvp": lambda f: lambda x: torch.func.jvp(f, (x,), (x.cos(),))[1],
    "grad": lambda f: torch.func.grad(lambda x: f(x).square().sum()),
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_derivatives_within_and_of_a_graph(name):
    x, derive = torch.randn(3, 5, dtype=torch.float64), DERIVATIVES[name]
    expected = derive(lambda x: x.softmax(-1))(x)
    torch.compiler.reset()
    assert_close(torch.compile(derive(wb.softmax), backend="aot_eager")(x), expected)
    for recorder in ("make_fx", "export"):
        assert_close(derive(RECORDERS[recorder](lambda x: wb.softmax(x), x))(x), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_transform_keeps_the_values_and_the_masks(dtype):
    def function(x):
        return wb.softmax(x, masked_rows="zero")

    x, vector = torch.randn(2, 3, 40).to(dtype)
    x[0, :9] = x[1] = -torch.inf
    values, tangent = torch.func.jvp(function, (x,), (vector,))
    assert torch.equal(values, function(x))
    assert_close(tangent, torch.autograd.grad(function(x.requires_grad_()), x, vector)[0])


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


def test_mx_refuses_a_batched_operand():
    a = wb.mx.quantize(torch.randn(3, 32))
    with pytest.raises(RuntimeError, match="dequantize cannot be traced"):
        torch.vmap(lambda *parts: wb.mx.MXTensor(*parts).dequantize())(a.data, a.scales)


def test_nothing_fake_is_kept_for_a_later_call():
    x, out = torch.randn(2, 3, 32)
    a = wb.mx.quantize(x.expand(1, 7, 1, 3, 32))

    def on_a_thread_without_scratch():
        with FakeTensorMode(allow_non_fake_inputs=True):
            wb.softmax(x, out=out)
            with pytest.raises(ValueError, match="no memory"):
                wb.mx.gemm(a, a)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(on_a_thread_without_scratch).result()
    assert_close(out, x.softmax(-1))
    assert_close(wb.mx.gemm(a, a), a.dequantize() @ a.dequantize().mT)
