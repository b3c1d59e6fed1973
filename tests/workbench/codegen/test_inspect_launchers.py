"""`wb.inspect` on launchers that use `torch.cuda`, and that read what their kernels wrote."""

import pytest
import torch

import workbench as wb
from workbench.emulator import EmulationError, tracing

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def count(x_ptr, n_ptr, ASSEMBLY: tl.constexpr = False):
    n = tl.sum(tl.load(x_ptr + tl.arange(0, 16)) > 0)
    if ASSEMBLY:
        n = tl.inline_asm_elementwise(
            "shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [n], tl.int32, True, 1
        )
    tl.store(n_ptr, n)


@triton.jit
def work(x_ptr):
    tl.store(x_ptr + tl.program_id(0), -1.0)


def launcher(x, assembly=False):
    assert x.is_cuda
    n = torch.empty(1, dtype=torch.int32, device="cuda")
    with torch.cuda.device(x.device):
        x.add_(1)
        count[(1,)](x, n, assembly)
    for _ in range((n + 1).item() // 4):
        work[(16,)](x, num_warps=2 if torch.version.hip else 4)
    return x.sum()


@pytest.mark.parametrize("target", ["sm_90", "gfx950"])
def test_launches_that_follow_from_a_kernels_result(target):
    x = torch.arange(16.0) - 5
    for _ in range(2):
        found = wb.inspect(lambda: launcher(x), target=target)
        assert [code.name for code in found] == ["count", "work", "work", "work"]
        assert torch.equal(x, torch.arange(16.0) - 5)
    assert f'"ttg.num-warps" = {2 if target == "gfx950" else 4}' in found[1].ir["ttgir"]


@pytest.mark.parametrize(
    ("device", "assembly", "reason"), [("meta", False, "meta tensor"), ("cpu", True, "shfl")]
)
def test_it_says_why_it_cannot_know_them(device, assembly, reason):
    with pytest.raises(EmulationError, match=f"reads, with item.*count cannot be run.*{reason}"):
        wb.inspect(launcher, torch.ones(16, device=device), assembly)


def test_a_kernel_that_cannot_run_is_no_obstacle_where_nothing_depends_on_it():
    def independent(x):
        n = torch.empty(1, dtype=torch.int32, device=x.device)
        count[(1,)](x, n, True)
        work[(int(x.sum()),)](x)
        return n * 2

    assert len(wb.inspect(independent, torch.ones(16))) == 2


class Work(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        gradient = gradient.clone()
        launcher(gradient)
        return gradient


def test_a_backward_pass_leaves_no_gradient():
    x = torch.ones(16, requires_grad=True)
    assert len(wb.inspect(lambda x: Work.apply(x).sum().backward(), x)) == 5
    assert x.grad is None


def test_meta_tensors_allocate_nothing():
    def large(x):
        assert x.is_cuda
        work[(len(x),)](torch.zeros(x.shape, device="cuda") + x)

    assert len(wb.inspect(large, torch.empty(2**20, 2**20, device="meta"))) == 1


@pytest.mark.parametrize(
    "sized",
    [
        lambda x, n: x[:n],
        lambda x, n: x.narrow(0, 0, n),
        lambda x, n: x.new_empty((n, 1)),
        lambda x, n: torch.empty([n, 1]),
    ],
)
def test_a_kernels_result_as_a_size(sized):
    def function(x, assembly):
        n = torch.zeros((), dtype=torch.int32, device=x.device)
        count[(1,)](x, n, assembly)
        for _ in range(len(sized(x, n)) // 8):
            work[(1,)](x)

    assert len(wb.inspect(function, torch.ones(16), False)) == 3
    with pytest.raises(EmulationError, match="shfl"):
        wb.inspect(function, torch.ones(16), True)


def test_a_modules_state_is_put_back():
    norm, others = torch.nn.BatchNorm1d(16), [torch.ones(2), torch.ones(2)]
    norm.bias.grad = torch.ones(16)

    def step(x):
        norm(x).sum().backward()
        torch._foreach_add_(others, 1)
        work[(1,)](norm.bias.grad)

    wb.inspect(step, torch.randn(4, 16))
    assert not norm.running_mean.any()
    assert norm.weight.grad is None
    assert [x.tolist() for x in (norm.bias.grad[:2], *others)] == [[1, 1]] * 3


def test_beside_meta_tensors_a_real_one_is_the_hosts():
    def function(x, lengths):
        assert (x.is_cuda, lengths.is_cuda) == (True, False)
        work[(int(lengths + torch.ones(1, device=lengths.device)),)](x)

    assert len(wb.inspect(function, torch.empty(4, device="meta"), torch.tensor([2]))) == 1


def work_on_a_copy(x):
    assert x.is_cuda
    work[(16,)](torch.zeros(16, device="cuda") + x)


@pytest.mark.parametrize("machine", ["mocked", pytest.param("real", marks=pytest.mark.needs_gpu)])
def test_a_machine_with_a_gpu_adopts_cpu_meta_and_emulated_tensors_too(machine, monkeypatch):
    if machine == "mocked":
        monkeypatch.setattr(torch._C, "_has_cuda", True)
        monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: 1, raising=False)
    with wb.emulate():
        emulated = torch.ones(16, device="cuda")
    for x in (torch.ones(16), torch.ones(16, device="meta"), emulated):
        assert len(wb.inspect(work_on_a_copy, x)) == 1


def test_a_real_gpus_tensor_turns_the_placing_off_however_it_comes(monkeypatch):
    real, counter, seen = torch.ones(16), torch.zeros(()), []
    monkeypatch.setattr(tracing, "_is_on_a_real_gpu", lambda tensor: tensor is real)

    def launch(x):
        seen.append((counter.is_cuda, counter.add_(1).item()))
        work[(16,)](x + 1)

    assert len(wb.inspect(launch, real)) == len(wb.inspect(lambda: launch(real))) == 1
    assert seen == [(False, 1), (True, 1), (False, 1)]


@pytest.mark.needs_gpu
def test_a_real_gpus_tensor_may_be_an_argument_or_come_from_a_closure():
    x = torch.ones(16, device="cuda")
    assert len(wb.inspect(work_on_a_copy, x)) == len(wb.inspect(lambda: work_on_a_copy(x))) == 1


def test_the_callers_tensors_are_cpu_tensors_afterwards():
    class Identity(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, gradient: work[(16,)](gradient) and gradient)

    x, gradient = torch.ones(16, requires_grad=True), torch.ones(16)
    assert len(wb.inspect(lambda: Identity.apply(x).backward(gradient))) == 1
    with wb.emulate():
        assert (x.is_cuda, gradient.is_cuda) == (False, False)
