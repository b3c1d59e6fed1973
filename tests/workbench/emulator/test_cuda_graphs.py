"""CUDA graphs record, replay and refuse. Where a test takes `any_gpu`, a real GPU is asked too."""

import copy
import math

import pytest
import torch
import triton
import triton.language as tl
import triton.testing
from torch import nn
from torch.nn import functional
from triton.tools.tensor_descriptor import TensorDescriptor

import workbench as wb
from workbench.emulator import EmulationError

WAITS, PAGEABLE = "not permitted when stream is capturing", "unless the CPU tensor is pinned"


@triton.jit
def scale_kernel(x_ptr, out_ptr, n, factor, BLOCK: tl.constexpr = 64):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + index, tl.load(x_ptr + index, index < n) * factor, index < n)


def scale(x, factor=2.0, extra=0):
    out = torch.empty_like(x)
    scale_kernel[(triton.cdiv(x.numel(), 64),)](x, out, x.numel() + extra, factor)
    return out


class Scale(torch.autograd.Function):
    forward = staticmethod(lambda _, x: scale(x))
    backward = staticmethod(lambda _, gradient: scale(gradient.contiguous()))


class Scaling(nn.Module):
    def forward(self, x):
        return Scale.apply(x)


def captured(function, **options):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), **options):
        result = function()
    return graph, result


def numbers(*shape):
    return torch.arange(math.prod(shape), dtype=torch.float32, device="cuda").view(shape)


def test_a_capture_runs_nothing_and_a_replay_runs_no_python(any_gpu):
    x, total, factor, calls = numbers(4), numbers(4) * 0, torch.tensor(3.0), []

    def step():
        calls.append(torch.cuda.is_current_stream_capturing())
        return total.add_(scale(x + 1, len(calls) + 1.0) * factor)[1:].flip(0)

    scale(x)
    graph, y = captured(step)
    assert (total.tolist(), torch.cuda.is_current_stream_capturing()) == ([0] * 4, False)
    graph.replay()
    assert y.tolist() == [24, 18, 12]
    x.fill_(9)
    factor.fill_(100)  # A CPU scalar's value was captured.
    graph.replay()
    assert (y.tolist(), calls) == ([84, 78, 72], [True])


def test_each_replay_is_counted_and_checked():
    with wb.emulate() as gpu:
        x = numbers(4)
        graph, y = captured(lambda: scale(x, extra=1).sum())
        assert (len(gpu.launches), len(gpu.findings), bool(y.isnan())) == (0, 0, True)
        graph.replay()
        graph.replay()
    assert (len(gpu.launches), y.item()) == (2, 12)
    assert {finding.kind for finding in gpu.findings} == {"out_of_bounds"}


def test_a_replay_sees_unwritten_memory():
    with wb.emulate() as gpu:
        x = numbers(4)
        graph, _ = captured(lambda: scale(x, extra=-1).half().sum())
        graph.replay()
    assert [finding.kind for finding in gpu.findings] == ["uninitialized"]


def assigned(x, where, value):
    x = x.clone()
    x[where] = value
    return x


def gradient(function):
    def call(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(function(x).square().sum(), x)[0]

    return call


def attention(x):
    return functional.scaled_dot_product_attention(*[x.expand(1, 2, 4, 4) / 9] * 3, is_causal=True)


REPLAYED = {
    "a frozen batch norm": gradient(lambda x: functional.batch_norm(x, *x.detach()[:2])),
    "a frozen input": gradient(lambda x: functional.conv1d(x.detach()[None], x[..., None])),
    "attention": gradient(attention),
    "bags": gradient(lambda x: functional.embedding_bag(x.long() % 4, x, mode="sum")),
    "a product into out": lambda x: torch.mm(x.half(), x.half(), out=x.new_empty(0).half()),
    "views": lambda x: (x[None] @ x.T).reshape(2, -1).chunk(2)[1].T.contiguous(),
    "factories": lambda x: torch.where(x > 3, 1.0, torch.eye(4, device="cuda") + x),
    "several results": lambda x: x.neg().sort().indices + x.max(0).indices,
    "a mask's fill": lambda x: assigned(x, x > 5, 0.0),
    "a slice's fill": lambda x: assigned(x, 1, 7.0),
    "GPU indices": lambda x: assigned(x, x[0].long() % 4, x[1]),
    "one_hot": lambda x: functional.one_hot(x.long() % 4, 4),
    "layer norm": lambda x: functional.layer_norm(x.bfloat16(), (4,)),
    "a loss": lambda x: functional.cross_entropy(x, x[0].long() % 4),
    "a known size": lambda x: x.repeat_interleave(x[0].long() * 0 + 2, 0, output_size=8),
    "inference mode": torch.inference_mode()(lambda x: functional.linear(x, x).softmax(0)),
    "autocast": lambda x: torch.autocast("cuda", cache_enabled=False)(torch.mm)(x, x),
    "the host's own work": lambda x: x * torch.arange(4).sum().item(),
}


@pytest.mark.parametrize("name", REPLAYED)
def test_a_replay_gives_what_a_call_does(any_gpu, name):
    function, x = REPLAYED[name], numbers(4, 4)
    function(x)
    graph, y = captured(lambda: function(x))
    x.copy_(x.flip(1) + 2)
    graph.replay()
    torch.testing.assert_close(y, function(x), rtol=0, atol=0)


REFUSED = {
    "item": (lambda x: x.sum().item(), WAITS),
    "a branch": (lambda x: bool(x[0]), WAITS),
    "a size": (lambda x: x[: x[1].long()], WAITS),
    "nonzero": (torch.nonzero, WAITS),
    "unique": (torch.unique, WAITS),
    "a mask": (lambda x: x[x > 0], WAITS),
    "assigned under a mask": (lambda x: assigned(x, x >= 0, x), WAITS),
    "synchronize": (lambda x: torch.cuda.synchronize(), WAITS),
    "its stream": (lambda x: torch.cuda.current_stream().synchronize(), WAITS),
    "cpu": (lambda x: x.cpu(), PAGEABLE),
    "tolist": (lambda x: x.tolist(), PAGEABLE),
    "cuda": (lambda x: torch.ones(4).cuda(), PAGEABLE),
    "a constant": (lambda x: torch.tensor(1.0, device="cuda"), PAGEABLE),
    "copy_": (lambda x: x.copy_(torch.ones(4), non_blocking=True), PAGEABLE),
    "a list of indices": (lambda x: x[[0, 1]], PAGEABLE),
    "a number at indices": (lambda x: assigned(x, x.long(), 1.0), PAGEABLE),
}


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("name", REFUSED)
def test_what_a_capture_refuses(gpu, name):
    (function, words), x = REFUSED[name], numbers(4)
    with pytest.raises(RuntimeError) as raised:
        captured(lambda: function(x))
    assert words in str(raised.value.__context__ or raised.value)
    assert (x + 1).tolist() == [1, 2, 3, 4]


def test_a_caught_refusal_still_spoils_the_capture(gpu):
    x, graph = numbers(4), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        with pytest.raises(torch.AcceleratorError, match=WAITS):
            x[0].item()
        with pytest.raises(torch.AcceleratorError, match="previous error during capture"):
            graph.capture_end()
    with pytest.raises(RuntimeError, match="without a preceding successful capture"):
        graph.replay()
    with pytest.raises(RuntimeError, match="non-default stream"):
        graph.capture_begin()


def test_a_graph_is_captured_once_until_it_is_reset(any_gpu):
    x = numbers(4)
    graph, _ = captured(x.neg_)
    with pytest.raises(RuntimeError, match="already owns"), torch.cuda.graph(graph):
        pass
    graph.reset()
    with torch.cuda.graph(graph):
        x += 1
    graph.replay()
    assert x.tolist() == [1, 2, 3, 4]


def test_pinned_memory_is_copied_in_each_replay(any_gpu):
    given, taken = torch.zeros(4).pin_memory(), torch.zeros(4).pin_memory()
    graph, _ = captured(lambda: taken.copy_(given.to("cuda", non_blocking=True) + 1, True))
    given.fill_(4)
    graph.replay()
    torch.cuda.synchronize()
    assert taken.tolist() == [5] * 4


def test_only_a_stream_that_has_joined_is_captured(gpu):
    x, y, side = numbers(2), numbers(2), torch.cuda.Stream()

    def fork(joins):
        with torch.cuda.stream(side):
            y.add_(1)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.add_(1)
        if joins:
            torch.cuda.current_stream().wait_stream(side)

    graph, _ = captured(lambda: fork(True))
    assert (x.tolist(), y.tolist()) == ([0, 1], [1, 2])
    graph.replay()
    assert (x.tolist(), y.tolist()) == ([1, 2], [1, 2])
    with pytest.raises(RuntimeError, match="unjoined work"):
        captured(lambda: fork(False))


def test_random_numbers_advance(any_gpu):
    x = numbers(64) + 1
    graph, (mask, noise) = captured(lambda: (functional.dropout(x), torch.randn(4, device="cuda")))

    def draw():
        graph.replay()
        return mask.tolist(), noise.tolist()

    torch.cuda.manual_seed(1)
    first, second = draw(), draw()
    torch.cuda.manual_seed(1)
    assert draw() == first
    assert all(a != b for a, b in zip(first, second, strict=True))


def test_an_autotuned_kernel_needs_a_warm_up(gpu):
    tuned = triton.autotune([triton.Config({"BLOCK": n}) for n in (32, 64)], ["n"])(scale_kernel)
    x, y = numbers(8), numbers(8)
    with pytest.raises(RuntimeError, match="first autotuning of scale_kernel"):
        captured(lambda: tuned[(1,)](x, y, 8, 2.0))
    tuned[(1,)](x := numbers(8), y, 8, 2.0)
    gpu.forget()
    graph, _ = captured(lambda: tuned[(1,)](x, y, 8, 3.0))
    graph.replay()
    assert torch.equal(y, 3 * x)
    x = None
    with pytest.raises(EmulationError, match="since been freed"):
        graph.replay()


@pytest.mark.parametrize("use", [scale, torch.exp])
@pytest.mark.parametrize("frees", [list.clear, lambda held: held[0].resize_(9999)])
def test_a_replay_on_freed_memory_is_an_error(gpu, use, frees):
    held = [numbers(4)]
    graph, _ = captured(lambda: use(held[0][1:]))
    graph.replay()
    frees(held)
    with pytest.raises(EmulationError, match=r"test_cuda_graphs.py:\d+: .* \[3\], whose memory"):
        graph.replay()


def test_a_shared_pool_keeps_what_one_graph_hands_to_the_next(any_gpu):
    x, held = numbers(4), []
    first, _ = captured(lambda: held.append(x + 1))
    second, y = captured(lambda: held.pop() * 2, pool=first.pool())
    first.replay()
    second.replay()
    assert y.tolist() == [2, 4, 6, 8]


@triton.jit
def negate(x_desc):
    x_desc.store([0, 0], -x_desc.load([0, 0]))


def test_a_descriptor_and_a_librarys_operator_are_captured(gpu):
    operator = torch.library.custom_op(
        "emulated::captured", lambda x: scale(x + 1), mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    x = numbers(8, 16)
    graph, y = captured(
        lambda: (negate[(1,)](TensorDescriptor.from_tensor(x, [8, 16])), operator(x))[1]
    )
    graph.replay()
    assert torch.equal(y, 2 - 2 * numbers(8, 16))


def network():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), Scaling(), nn.Tanh()).cuda()


@pytest.mark.filterwarnings("ignore:This instance was constructed with capturable")
@pytest.mark.parametrize("how", [{}, {"fused": True}])
def test_a_whole_training_step(gpu, how):
    x, models = torch.randn(8, 4, device="cuda"), [model := network(), copy.deepcopy(model)]
    optimizers = [torch.optim.Adam(each.parameters(), capturable=True, **how) for each in models]

    def step(which):
        optimizers[which].zero_grad()
        (loss := models[which](x).square().mean()).backward()
        optimizers[which].step()
        return loss

    step(0), step(1)
    graph, loss = captured(lambda: step(0))
    for _ in range(2):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(loss, step(1), rtol=0, atol=0)
    torch.testing.assert_close(*(each.state_dict() for each in models), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="capturable is False"), pytest.warns(match="is empty"):
        captured(torch.optim.Adam(model.parameters()).step)


def test_graphed_callables(any_gpu):
    plain = copy.deepcopy(model := network())
    graphed = torch.cuda.make_graphed_callables(model, (torch.randn(8, 4, device="cuda"),))
    x = torch.randn(8, 4, device="cuda")
    for each in (graphed, plain):
        each(x).square().sum().backward()
    torch.testing.assert_close(graphed[0].weight.grad, plain[0].weight.grad)


def test_do_bench_cudagraph_captures(gpu):
    x = numbers(4)
    assert math.isnan(triton.testing.do_bench_cudagraph(lambda: scale(x)))
    assert len(gpu.launches) == 2
    with pytest.raises(RuntimeError, match="previous error during capture"):
        triton.testing.do_bench_cudagraph(lambda: x.sum().item())


def test_inspect_lists_a_captured_launch_once():
    assert len(wb.inspect(lambda x: captured(lambda: scale(x))[0].replay(), torch.ones(4))) == 1


def test_a_capture_that_is_left_open_ends_with_its_block():
    with wb.emulate(), torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.CUDAGraph().capture_begin()
    with wb.emulate():
        assert numbers(2).neg().tolist() == [0, -1]


@pytest.mark.slow
def test_a_compiled_function_is_captured(gpu):
    def function(x):
        return (x.sin() + 1) @ x

    x, compiled = numbers(4, 4), torch.compile(function, fullgraph=True)
    compiled(x)
    graph, y = captured(lambda: compiled(x))
    x.neg_()
    graph.replay()
    torch.testing.assert_close(y, function(x))
    assert len(gpu.launches) == 2
