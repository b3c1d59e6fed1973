"""The fake CUDA refuses what a card refuses, and nothing else. A real GPU is asked too."""

import copy
import io
import multiprocessing
import pickle

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader

import workbench as wb
from workbench.codegen import interpret_cpu_launches
from workbench.emulator import EmulationError

MADE_BEFORE = torch.ones(4)
TWO_DEVICES = "same device, but found at least two devices, cuda:0 and cpu!"
CPU_POINTER = r"cannot be accessed from Triton \(cpu tensor\?\)"
FORKED = "Cannot re-initialize CUDA in forked subprocess"


@triton.jit
def fill(out_ptr):
    tl.store(out_ptr + tl.arange(0, 4), 2.0)


def cpu(*shape, **options):
    return torch.ones(shape, **options)


def cuda(*shape, **options):
    return torch.ones(shape, device="cuda", **options)


def index(device):
    return torch.tensor([0, 1], device=device)


def leaf(*shape):
    return cuda(*shape, requires_grad=True)


def assigned(tensor, where, value):
    tensor[where] = value
    return tensor


def step_with_state_from_before_the_move():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adagrad(model.parameters())
    model.cuda()(cuda(2)).sum().backward()
    optimizer.step()


class ReturnsCpuGradient(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, gradient: torch.ones(gradient.shape))


class OnBothSides(torch.autograd.Function):
    @staticmethod
    def forward(_, x, y):
        return x.clone(), y.clone()

    @staticmethod
    def backward(_, of_x, of_y):
        return of_x * cuda(4), of_y * cpu(4)


on_both_sides = OnBothSides.apply  # Libraries bind it when they are imported.


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, device=inner.device)
        self.inner = inner
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return cls(func(*tree_map_only(cls, lambda x: x.inner, args), **kwargs or {}))


def scaled_mm(scale_a, scale_b):
    a = cuda(256, 128 * len(scale_b)).to(torch.float8_e4m3fn)
    return torch._scaled_mm(a, a.T, scale_a, scale_b, out_dtype=torch.float32)


REFUSED = {
    "add": (lambda: cuda(4) + cpu(4), TWO_DEVICES),
    "made before the block": (lambda: cuda(4) * MADE_BEFORE, TWO_DEVICES),
    "made from one": (lambda: cuda(4) * (MADE_BEFORE.exp() + 1), TWO_DEVICES),
    "from NumPy": (lambda: cuda(4) - torch.from_numpy(np.ones(4)), TWO_DEVICES),
    "pinned": (lambda: cuda(4) + cpu(4).pin_memory(), TWO_DEVICES),
    "one element is no scalar": (lambda: cuda(4) + cpu(1), TWO_DEVICES),
    "a GPU scalar": (lambda: cpu(4) * cuda(), TWO_DEVICES),
    "into a CPU scalar": (lambda: cpu().add_(cuda()), TWO_DEVICES),
    "out": (lambda: torch.exp(cuda(4), out=cpu(4)), TWO_DEVICES),
    "arange of a GPU number": (lambda: torch.arange(cuda(4).sum()) + cuda(4), TWO_DEVICES),
    "inference mode": (torch.inference_mode()(lambda: cuda(2, 2) @ cpu(2, 2)), "mat2 is on cpu"),
    "cat": (lambda: torch.cat([cuda(4), cpu(4)]), "same device"),
    "stack of scalars": (lambda: torch.stack([cuda(), cpu()]), "same device"),
    "gather": (lambda: cuda(4).gather(0, index("cpu")), "index is on cpu"),
    "mask": (lambda: cuda(4).masked_fill(cpu(4).bool(), 0), "same device"),
    "a GPU number under a mask": (lambda: cpu(4).masked_fill(cpu(4).bool(), cuda()), "same device"),
    "labels": (lambda: functional.cross_entropy(cuda(2, 3), index("cpu")), "target is on cpu"),
    "GPU indices": (lambda: cpu(4)[index("cuda")], "indices should be either on cpu or"),
    "scattered values": (lambda: assigned(cuda(4), index("cuda"), cpu(2)), "same device"),
    "foreach": (lambda: torch._foreach_add([cuda(4)], [cpu(4)]), "same device"),
    "Linear": (lambda: nn.Linear(4, 4)(cuda(2, 4)), "mat1 is on cuda:0, different from other"),
    "Embedding": (lambda: nn.Embedding(4, 4).cuda()(index("cpu")), "is on cpu"),
    "LayerNorm": (lambda: nn.LayerNorm(4).cuda().to("cpu")(cuda(2, 4)), "weight is on cpu"),
    "Conv1d": (
        lambda: nn.Conv1d(1, 1, 1)(cuda(1, 1, 4)),
        r"Input type \(torch.cuda.FloatTensor\) and weight type \(torch.FloatTensor\)",
    ),
    "optimizer": (step_with_state_from_before_the_move, "same device"),
    "upstream gradient": (lambda: leaf(4).exp().backward(cpu(4)), "expected device cuda:0 but"),
    "returned gradient": (
        lambda: ReturnsCpuGradient.apply(leaf(4)).sum().backward(),
        "ReturnsCpuGradientBackward returned an invalid gradient at index 0 - expected device",
    ),
    "assigned gradient": (lambda: setattr(leaf(4), "grad", cpu(4)), "assign a gradient"),
    "CPU generator": (
        lambda: torch.rand(4, device="cuda", generator=torch.Generator()),
        "Expected a 'cuda' device type for generator but found 'cpu'",
    ),
    "GPU generator": (
        lambda: cpu(4).normal_(generator=torch.Generator("cuda")),
        "Expected a 'cpu' device type for generator but found 'cuda'",
    ),
    "scales of 1x128 blocks by row": (
        lambda: scaled_mm(cuda(256, 4), cuda(4, 256)),
        "Invalid scal",
    ),
    "scales of tiles unpadded": (lambda: scaled_mm(cuda(2, 256).T, cuda(2, 2).T), "Invalid scal"),
    "pinning": (lambda: cuda(4).pin_memory(), "only dense CPU tensors can be pinned"),
    "GPU lengths": (lambda: rnn.pack_padded_sequence(cuda(2, 1), cuda(1).long()), "1D CPU int64"),
    "GPU sections": (lambda: cuda(4).tensor_split(index("cuda")), "to be on cpu"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_mixed_devices_are_refused(any_gpu, name):
    call, words = REFUSED[name]
    with pytest.raises(RuntimeError, match=words):
        call()


def unpacked():
    packed = rnn.pack_padded_sequence(cuda(3, 2, 4), torch.tensor([2, 3]), enforce_sorted=False)
    return rnn.pad_packed_sequence(nn.LSTM(4, 4).cuda()(packed)[0])


def gradients():
    x, y = leaf(4), cpu(4, requires_grad=True)
    return torch.autograd.grad((x + y.cuda()).exp().sum(), (x, y))


def custom_gradients():
    x, y = leaf(4), cpu(4, requires_grad=True)
    first, second = on_both_sides(x, y)
    (first + second.cuda()).exp().sum().backward()
    return x.grad, y.grad


def hooked_gradients():
    layer, kept = nn.Linear(4, 4).cuda(), []
    layer.register_full_backward_hook(lambda _, inputs, outputs: kept.extend(inputs + outputs))
    layer(leaf(4)).exp().sum().backward()
    return kept


def ctc_loss():
    lengths = torch.tensor([4]), torch.tensor([2])
    return functional.ctc_loss(cuda(4, 1, 3).log_softmax(2), index("cpu")[None] + 1, *lengths)


def scripted():
    return torch.jit.CompilationUnit("def twice(x):\n    return x + x\n").twice(cuda(4))


ALLOWED = {
    "a CPU scalar": (lambda: (cpu() * cuda(4), cuda() + cpu()), "cuda cuda"),
    "scalars in where": (lambda: torch.where(cuda(4) > 0, cpu(), cuda(4)), "cuda"),
    "copy_": (lambda: (cuda(4).copy_(cpu(4)), cpu(4).copy_(cuda(4))), "cuda cpu"),
    "CPU indices": (lambda: (cuda(4)[index("cpu")], cuda(4)[cpu(4).bool()]), "cuda cuda"),
    "assigned slice": (lambda: assigned(cuda(4), slice(2), cpu(2)), "cuda"),
    "assigned from the GPU": (lambda: assigned(cpu(2, 4), 0, cuda(4)), "cpu"),
    "assigned at CPU indices": (lambda: assigned(cuda(4), index("cpu"), cuda(2)), "cuda"),
    "a GPU number as an index": (lambda: cpu(4, 4)[cuda().long()].exp(), "cpu"),
    "a GPU number as a size": (
        lambda: (cpu(4).repeat(cuda().long()), torch.ones(cuda().long())),
        "cpu cpu",
    ),
    "a GPU number as a value": (
        lambda: (
            cpu(4).fill_(cuda()),
            cpu(4).index_fill(0, index("cpu"), cuda()),
            assigned(cpu(4), cpu(4).bool(), cuda()),
        ),
        "cpu cpu cpu",
    ),
    "a list of GPU numbers": (lambda: torch.tensor([cuda(), cuda()]), "cpu"),
    "only a shape": (lambda: (cuda(4).view_as(cpu(2, 2)), cpu(1).expand_as(cuda(4))), "cuda cpu"),
    "new_tensor": (lambda: (cuda(1).new_tensor(cpu(4)), cpu(1).new_tensor(cuda(4))), "cuda cpu"),
    "new_tensor of a scalar": (lambda: cpu().new_tensor(cuda(4)), "cpu"),
    "broadcast": (lambda: torch.broadcast_tensors(cuda(4), cpu(1)), "cuda cpu"),
    "foreach": (lambda: torch._foreach_mul([cuda(4), cpu(4)], [cuda(4), cpu(4)]), "cuda cpu"),
    "sections": (lambda: cuda(4).tensor_split(torch.tensor([2])), "cuda cuda"),
    "packed sequences": (unpacked, "cuda cpu"),
    "CTC lengths": (ctc_loss, "cuda"),
    "sparse": (lambda: torch.sparse_coo_tensor([[0]], cpu(1), device="cuda").to_dense(), "cuda"),
    "a module to a tensor": (lambda: nn.Linear(4, 4).to(cuda(1))(cuda(4)), "cuda"),
    "type names": (
        lambda: (cpu(4).type(cuda(1).type()), cuda(4).type(torch.LongTensor)),
        "cuda cpu",
    ),
    "scales by block": (lambda: scaled_mm(cuda(4, 256).T, cuda(2, 4).T), "cuda"),
    "a lazy module": (lambda: nn.LazyLinear(4).cuda()(cuda(4)), "cuda"),
    "a distribution": (lambda: torch.distributions.Uniform(cuda(4), 2).sample(), "cuda"),
    "gradients": (gradients, "cuda cpu"),
    "custom gradients": (custom_gradients, "cuda cpu"),
    "vmap": (
        lambda: torch.vmap(torch.func.grad(lambda x: (x * cuda(4)).sum()))(cuda(2, 4)),
        "cuda",
    ),
    "hooked gradients": (hooked_gradients, "cuda cuda"),
    "TorchScript": (scripted, "cuda"),
    "a subclass's inner tensor": (lambda: Wrapper(cuda(4)).exp().inner, "cuda"),
    "a copied generator": (
        lambda: cuda(4).normal_(generator=copy.deepcopy(torch.Generator("cuda"))),
        "cuda",
    ),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ALLOWED)
def test_what_cuda_allows_runs_and_lands_on_the_right_side(any_gpu, name):
    call, sides = ALLOWED[name]
    result = call()
    results = result if isinstance(result, tuple | list) else [result]
    assert " ".join(x.device.type for x in results) == sides
    for x in results:  # The side is certain, and not only how an unknown one reads.
        with pytest.raises(RuntimeError, match="same device"):
            torch.cat([x.flatten(), cpu(1) if x.is_cuda else cuda(1)])


def test_a_gpu_tensor_that_comes_back_by_a_way_we_cannot_follow_is_not_refused(any_gpu):
    torch.save(x := cuda(4), file := io.BytesIO())
    file.seek(0)
    y, kept = 1 * leaf(4), []
    y.grad_fn.register_prehook(lambda gradients: kept.append(gradients[0].detach()))
    y.sum().backward()
    for back in (torch.load(file), pickle.loads(pickle.dumps(x)), torch.from_dlpack(x), *kept):
        torch.testing.assert_close(back, x)
        assert (back * 2 + x).tolist() == [3] * 4


@pytest.mark.parametrize("convert", [torch.Tensor.numpy, np.asarray])
def test_numpy_takes_only_cpu_tensors(any_gpu, convert):
    with pytest.raises(TypeError):
        convert(cuda(4))
    assert convert(cuda(4).cpu()).shape == (4,)


def test_a_forced_numpy_array_is_a_copy(any_gpu):
    x = cuda(4)
    with pytest.raises(TypeError, match=r"can't convert cuda:0 device type tensor to numpy\. Use"):
        x.numpy()
    x.numpy(force=True)[:] = 0
    assert x.all()


def test_assert_close_compares_devices(any_gpu):
    with pytest.raises(AssertionError, match="'device' do not match: cuda:0 != cpu"):
        torch.testing.assert_close(cuda(4), cpu(4))
    with pytest.raises(AssertionError, match="Mismatched elements: 4 / 4"):
        torch.testing.assert_close(cuda(4), 2 * cpu(4), check_device=False)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_an_optimizer_resumes_with_parameters_on_both_sides(any_gpu, options):
    first, second = nn.Linear(4, 4), nn.Linear(4, 4).cuda()
    parameters = [*first.parameters(), *second.parameters()]
    optimizer = torch.optim.AdamW(parameters, **options)
    for _ in range(2):
        second(first(cpu(4)).cuda()).sum().backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.load_state_dict(
            tree_map_only(torch.Tensor, torch.Tensor.cpu, optimizer.state_dict())
        )
    assert [optimizer.state[x]["exp_avg"].is_cuda for x in parameters] == [False, False, True, True]


def test_a_kernel_reaches_pinned_memory_and_no_other_of_the_host(any_gpu):
    for x in (cpu(4), MADE_BEFORE, cpu(4).pin_memory().clone()):
        with pytest.raises(ValueError, match=CPU_POINTER):
            fill[(1,)](x)
    for x in (cpu(4).pin_memory(), cpu(4, pin_memory=True)):
        fill[(1,)](x)
        torch.cuda.synchronize()
        assert (x.is_pinned(), x.is_cuda, x.numpy().tolist()) == (True, False, [2] * 4)


def test_launches_that_are_meant_for_the_emulator_take_cpu_tensors(any_gpu):
    x = torch.randn(4, 64)
    torch.testing.assert_close(wb.softmax(x, backend="triton"), x.softmax(-1))
    a = wb.mx.quantize(x)
    assert wb.mx.check(wb.mx.gpu_gemm(a, a), a, a).ok
    assert len(wb.inspect(fill[(1,)], x)) == 1
    with interpret_cpu_launches():
        fill[(1,)](x)
    assert x[0, :4].tolist() == [2] * 4
    with pytest.raises(ValueError, match=CPU_POINTER):
        fill[(1,)](x)


def in_a_worker(function):
    context = multiprocessing.get_context("fork")
    loader = DataLoader(
        [0], num_workers=1, collate_fn=lambda _: function(), multiprocessing_context=context
    )
    (result,) = loader
    return result


def test_a_forked_worker_has_the_cpu_and_no_gpu(gpu):
    x = cuda(4)
    for use in (lambda: cuda(4), x.exp, torch.cuda.current_device, lambda: fill[(1,)](x)):
        with pytest.raises(RuntimeError, match=FORKED):
            in_a_worker(use)
    batch = in_a_worker(lambda: MADE_BEFORE * len(x) * torch.cuda.is_available())
    assert (batch.cuda() + x).tolist() == [5] * 4
    with pytest.raises(RuntimeError, match=TWO_DEVICES):
        batch + x


def test_a_forked_worker_raises_what_it_finds_in_a_launch_on_cpu_tensors(gpu):
    with pytest.raises(EmulationError, match="out_of_bounds"):
        in_a_worker(interpret_cpu_launches()(lambda: fill[(1,)](cpu(3))))
