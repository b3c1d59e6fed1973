"""What code that was written for a GPU sees under `wb.emulate`, and that nothing stays after."""

import copy
import importlib
import inspect
import math
import sys
import threading
from functools import partial

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
import triton.testing
from torch.utils.checkpoint import checkpoint

import workbench as wb
from workbench.codegen import device_target
from workbench.emulator.emulation import suspended
from workbench.emulator.fake_cuda import autograd, compiling, self_check
from workbench.triton_support.targets import TARGETS


@triton.jit
def scale_kernel(x_ptr, out_ptr, n, factor, BLOCK: tl.constexpr = 64):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + index, tl.load(x_ptr + index, index < n) * factor, index < n)


def scale(x, factor=2.0):
    assert x.is_cuda
    assert x.device == torch.device("cuda", torch.cuda.current_device())
    out = torch.zeros(x.shape, dtype=x.dtype, device="cuda")
    with torch.cuda.device(x.device):
        scale_kernel[(triton.cdiv(x.numel(), 64),)](x.contiguous(), out, x.numel(), factor)
    return out


class Scale(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
    def forward(context, x):
        return scale(x)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")
    def backward(context, gradient):
        return scale(gradient)


@pytest.mark.parametrize(
    ("target", "name", "capability", "hip", "warp"),
    [("sm_90", "H100", (9, 0), False, 32), ("gfx950", "MI350X", (9, 5), True, 64)],
)
def test_code_sees_the_target(target, name, capability, hip, warp):
    with wb.emulate(target):
        properties, driver = torch.cuda.get_device_properties(0), triton.runtime.driver.active
        assert torch.cuda.is_available()
        assert name in torch.cuda.get_device_name()
        assert torch.cuda.get_device_capability("cuda") == capability
        assert (bool(torch.version.hip), bool(torch.version.cuda)) == (hip, not hip)
        assert driver.get_current_target().backend == ("hip" if hip else "cuda")
        assert properties.warp_size == driver.utils.get_device_properties(0)["warpSize"] == warp
        assert device_target("cuda") == target
        gb_per_s = 2 * properties.memory_clock_rate * properties.memory_bus_width / 8e6
        assert gb_per_s == pytest.approx(TARGETS[target].gb_per_s)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.cuda(),
        lambda x: x.cuda(0, non_blocking=True),
        lambda x: x.to("cuda:0", torch.float32),
        lambda x: x.to(0),
        lambda x: x.to(torch.device(0)),
        lambda x: x.to(torch.ones(1, device="cuda")),
        lambda x: x.type_as(torch.ones(1, device="cuda")),
        lambda x: x.pin_memory().to(device="cuda", non_blocking=True),
        lambda x: torch.as_tensor(x.numpy(), device="cuda"),
        lambda x: torch.tensor(x.tolist(), device="cuda"),
        lambda x: torch.empty_like(x, device="cuda").copy_(x),
        lambda x: torch.cat([x.cuda()[:2], x.cuda()[2:]]).sort().values,
        lambda x: copy.deepcopy(torch.nn.Parameter(x.cuda())).data,
    ],
)
def test_a_move_to_the_gpu_copies_and_so_does_the_move_back(gpu, make):
    x = torch.arange(4.0)
    moved = make(x)
    assert (moved.is_cuda, moved.is_cpu, moved.get_device(), x.is_cuda) == (True, False, 0, False)
    assert moved.cuda() is moved
    back = moved.cpu()
    moved += 1
    assert back.device.type == "cpu"
    assert x.tolist() == back.tolist() == [0, 1, 2, 3]


def test_a_gpu_tensor_is_one_again_in_the_next_block():
    with wb.emulate():
        x = torch.ones(3, device="cuda")
    assert not x.is_cuda
    with wb.emulate("gfx942"):
        assert scale(x).tolist() == [2, 2, 2]


def test_a_second_gpu_and_a_launch_on_a_meta_tensor_are_refused(gpu):
    with pytest.raises(RuntimeError, match="no cuda:1"):
        torch.ones(1, device="cuda:1")
    with pytest.raises(ValueError, match="x_ptr is a meta tensor"):
        scale_kernel[(1,)](torch.ones(4, device="meta"), torch.empty(4).cuda(), 4, 1.0)


def test_default_devices_and_generators():
    with wb.emulate():
        with torch.device("cuda"):
            assert torch.nn.Linear(2, 2).weight.is_cuda
            assert not torch.ones(1, device="cpu").is_cuda
            with wb.emulate("gfx942"):
                assert torch.zeros(3).is_cuda
        generator = torch.Generator("cuda").manual_seed(1)
        assert isinstance(generator, torch.Generator)
        torch.set_default_device("cuda")
        x = torch.randn(4, generator=generator)
        assert x.is_cuda
    assert not torch.ones(1).is_cuda


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_model_trains(gpu, reentrant):
    model, plain = torch.nn.Linear(4, 3), torch.nn.Linear(4, 3)
    plain.load_state_dict(model.state_dict())
    x = torch.randn(5, 4, requires_grad=True)

    def forward(x):
        return Scale.apply(model(x))[1:].sin()

    optimizer = torch.optim.AdamW(model.cuda().parameters())
    y = (
        forward(x.cuda())
        if reentrant is None
        else checkpoint(forward, x.cuda(), use_reentrant=reentrant)
    )
    y.sum().backward()
    optimizer.step()
    (2 * plain(x.detach()))[1:].sin().sum().backward()
    assert (model.weight.grad.is_cuda, x.grad.is_cuda) == (True, False)
    torch.testing.assert_close(model.weight.grad.cpu(), plain.weight.grad)
    assert len(gpu.launches) == (2 if reentrant is None else 3)


def test_autocast(gpu):
    x = torch.ones(4, 4, device="cuda")
    with torch.autocast("cuda"):
        assert torch.is_autocast_enabled()
        assert (x @ x).dtype == torch.get_autocast_dtype("cuda") == torch.float16
        assert Scale.apply(x @ x).dtype == (x @ x).softmax(0).dtype == torch.float32
    assert not torch.is_autocast_enabled()
    assert torch.mm(x.half(), x.half(), out_dtype=torch.float32).dtype == torch.float32


@pytest.mark.parametrize("device_types", [None, "cuda"])
def test_a_librarys_operator_runs_its_cuda_kernel(gpu, device_types):
    @torch.library.custom_op(
        f"emulated::scale_{device_types}", mutates_args=(), device_types=device_types
    )
    def operator(x: torch.Tensor) -> torch.Tensor:
        return scale(x)

    operator.register_autograd(lambda context, gradient: scale(gradient, 3.0))
    x = torch.ones(3, device="cuda", requires_grad=True)
    y = operator(x)
    y.sum().backward()
    assert (y.is_cuda, y.tolist(), x.grad.tolist()) == (True, [2, 2, 2], [3, 3, 3])


def test_time_is_never_a_measurement(gpu):
    calls = []
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.stream(torch.cuda.Stream()):
        start.record()
        end.record(torch.cuda.current_stream())
    torch.cuda.synchronize()
    assert start.elapsed_time(end) == math.inf
    assert math.isnan(triton.testing.do_bench(lambda: calls.append(1)))
    assert all(map(math.isnan, triton.testing.do_bench(lambda: 0, quantiles=[0.5, 0.2, 0.8])))
    assert calls == [1]


def test_an_autotuner_launches_once_and_stays_untuned(gpu):
    configs = [triton.Config({"BLOCK": n}) for n in (16, 32)]
    tuned = triton.autotune(configs, ["n"], restore_value=["out_ptr"])(scale_kernel)
    x = torch.ones(100, device="cuda")
    tuned[lambda meta: (triton.cdiv(100, meta["BLOCK"]),)](x, x, 100, 3.0)
    assert x.eq(3).all()
    assert not tuned.cache
    (launch,) = gpu.launches.itertuples()
    assert (launch.kernel, launch.programs, launch.config[:9]) == ("scale_kernel", 7, "BLOCK: 16")


def test_a_warmed_up_kernel_can_be_asked_and_launched(gpu):
    x, y = torch.ones(2, 64, device="cuda")
    kernel = scale_kernel.warmup(x, x, 64, 1.0, grid=(1,))
    assert 0 < kernel.n_regs < 64
    assert "ld.global" in kernel.asm["ptx"]
    kernel[1, 1, 1](x, y, 64, 5.0, 64)
    assert (x[0], y[0]) == (1, 5)


def test_a_sample_runs_the_first_and_the_last_program_and_says_so():
    with wb.emulate(programs=3) as gpu:
        assert scale(torch.ones(128, device="cuda")).all()
        assert gpu.whole
        y = scale(torch.ones(101, 64, device="cuda"))
    assert y[:, 0].nonzero().flatten().tolist() == [0, 50, 100]
    assert gpu.launches.programs_run.tolist() == [2, 3]
    assert "values are not whole" in repr(gpu)
    assert "values are not whole" in gpu._repr_html_()


def snapshot():
    owners = (
        torch.cuda,
        torch.version,
        torch.autograd,
        torch.autocast,
        triton.testing,
        torch.Tensor,
    )
    owners += (triton.JITFunction, triton.runtime.Autotuner, type(triton.runtime.driver))
    return [
        [(type(owner), dict(inspect.getmembers(owner, callable))) for owner in owners],
        (torch.version.hip, torch.version.cuda, torch.Generator, torch.compile, type(torch)),
        (torch.overrides._get_current_function_mode_stack(), torch.get_default_device()),
        dict(scale_kernel.device_caches),
    ]


@pytest.mark.filterwarnings("ignore")  # Listing torch's members touches deprecated ones.
def test_nothing_stays_patched_after_an_error():
    def fail():
        with wb.emulate("gfx942"), wb.emulate("sm_90"):
            scale(torch.ones(1, device="cuda"))
            torch.set_default_device("cuda")
            raise KeyError

    before = snapshot()
    with pytest.raises(KeyError):
        fail()
    assert snapshot() == before


def test_another_thread_sees_the_machine_as_it_is():
    seen, truth = [], (torch.cuda.is_available(), torch.version.hip)
    with wb.emulate("gfx942"):
        other = threading.Thread(
            target=lambda: seen.append((torch.cuda.is_available(), torch.version.hip))
        )
        other.start()
        other.join()
    assert seen == [truth]


LIBRARY = """
import functools, torch, triton, triton.language as tl

IS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9

@functools.cache
def backend():
    return triton.runtime.driver.active.get_current_target().backend

@triton.jit
def kernel(x_ptr):
    tl.store(x_ptr, 1)
"""


def test_a_library_that_keeps_its_first_answer(tmp_path, monkeypatch, recwarn):
    (tmp_path / "keeps_answers.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    for _ in range(2):
        with wb.emulate("sm_90"):
            library = importlib.import_module("keeps_answers")
            with suspended(), wb.emulate("sm_90"):  # The gate opens its block so.
                library.kernel[(1,)](torch.ones(1, device="cuda"))
            assert (library.IS_HOPPER, library.backend()) == (True, "cuda")
    assert not [each for each in recwarn if "keeps_answers" in str(each.message)]
    with wb.emulate("gfx950"):
        assert library.backend() == "hip"
        with pytest.warns(UserWarning, match="keeps_answers .* was imported for sm_90"):
            library.kernel[(1,)](torch.ones(1, device="cuda"))
    del sys.modules["keeps_answers"]


def test_our_own_operations_take_their_gpu_path(gpu):
    x = torch.randn(3, 64, device="cuda")
    torch.testing.assert_close(wb.softmax(x), x.softmax(-1))
    a = wb.mx.quantize(x)
    assert wb.mx.check(wb.mx.gpu_gemm(a, a), a, a).ok
    assert gpu.launches.kernel.tolist() == ["softmax_in_registers", "mxfp4_gemm"]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"target": "cpu"}, ValueError, "target = 'cpu'.*sm_90"),
        ({"programs": 1}, ValueError, "programs = 1.*2 or more"),
        ({"programs": True}, TypeError, "programs = True"),
    ],
)
def test_wrong_calls(arguments, error, message):
    with pytest.raises(error, match=message):
        wb.emulate(**arguments)


def add_into_new(x):
    out = torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    scale_kernel[(1,)](torch.ones(4, dtype=x.dtype, device="cuda"), out, 4, 1.0)
    return out


def test_gradients_are_on_the_gpu_however_they_come(gpu):
    x, seen = torch.ones(4, dtype=torch.float64, device="cuda", requires_grad=True), []
    assert torch.autograd.gradcheck(Scale.apply, x)
    y = Scale.apply(x)
    y.register_hook(lambda gradient: seen.append(gradient.is_cuda))
    y.cpu().backward(torch.ones(4, dtype=torch.float64))
    assert seen == [True]


def test_what_is_plainly_the_hosts_is_refused_and_what_is_unknown_is_not(gpu, tmp_path):
    norm = torch.nn.LayerNorm(4)
    for x in (norm.weight, copy.deepcopy(norm).cuda().cpu().weight, torch.from_numpy(np.ones(4))):
        with pytest.raises(ValueError, match="is a CPU tensor"):
            add_into_new(x)
    torch.save(torch.ones(4, device="cuda"), tmp_path / "x.pt")
    assert add_into_new(torch.load(tmp_path / "x.pt")).all()
    assert torch.load(tmp_path / "x.pt", map_location="cuda").is_cuda
    assert torch.ones(2, 2, device="cuda").to_sparse().values().is_cuda


def test_a_meta_tensor_stays_one_and_infects_nothing(gpu):
    assert torch.empty_like(torch.ones(2, device="cuda"), device="meta").device.type == "meta"
    assert not torch.ones(2, device="cuda").is_meta


def test_torchs_own_questions_about_triton(gpu):
    assert torch.utils._triton.has_triton()
    assert torch.utils._triton.has_triton_tma_device()
    with torch.random.fork_rng(devices=[0]):
        assert torch.cuda.default_generators[0].initial_seed() == torch.cuda.initial_seed()


@pytest.mark.skipif(torch.__version__ < "2.14", reason="needs torch 2.14")
def test_the_accelerators_generator_is_cudas(gpu):
    torch.manual_seed(5)
    assert torch.accelerator.random.initial_seed(0) == 5
    assert torch.accelerator.random.get_rng_state().equal(torch.cuda.get_rng_state())


@pytest.mark.parametrize(
    "module",
    [torch, torch.cuda, torch.cuda.nvtx, torch.accelerator, torch.autograd, triton.testing],
    ids=lambda module: module.__name__,
)
def test_each_fake_is_the_kind_of_thing_that_it_replaces(module):
    def kinds():
        members = {name: getattr(module, name) for name in list(vars(module))}
        return {name: (inspect.isclass(x), callable(x)) for name, x in members.items()}

    real = kinds()
    with wb.emulate():
        assert real.items() <= kinds().items()
        assert isinstance(None, torch.cuda.CUDAGraph | torch.cuda.Stream | torch.Generator | None)


class WithContextApart(torch.autograd.Function):
    forward = staticmethod(lambda factor, x: scale(x, factor))
    setup_context = staticmethod(lambda context, inputs, output: None)
    backward = staticmethod(lambda _, gradient: (None, scale(gradient)))


class Boxed(torch.autograd.Function):
    boxed_grads_call = True
    forward = staticmethod(lambda _, x: scale(x))
    backward = staticmethod(lambda _, gradients: scale(gradients.pop()))


def since(version, *values):
    is_older = torch.__version__ < version
    return pytest.param(
        *values, marks=pytest.mark.skipif(is_older, reason=f"needs torch {version}")
    )


@pytest.mark.parametrize(
    "bound_before_the_block",
    [
        Scale.apply,
        partial(WithContextApart.apply, 2.0),
        since("2.13", Boxed.apply),
        since("2.13", lambda x, apply=WithContextApart.apply: apply(2.0, x=x)),
    ],
    ids=["plain", "setup_context", "boxed", "keyword"],
)
def test_every_kind_of_custom_backward_sees_the_gpu(gpu, bound_before_the_block):
    x = torch.ones(3, device="cuda", requires_grad=True)
    bound_before_the_block(x).neg().sum().backward()
    assert (x.grad.tolist(), len(gpu.launches)) == ([-2, -2, -2], 2)
    assert Scale.forward is vars(Scale)["forward"].__func__


@pytest.mark.parametrize(
    "gradient_of",
    [
        lambda f, x: torch.func.grad(lambda x: f(x).neg().sum())(x),
        lambda f, x: torch.autograd.grad(torch.vmap(f)(x).neg().sum(), x)[0],
        lambda f, x: torch.vmap(torch.func.grad(lambda x: f(x).neg().sum()))(x),
    ],
    ids=["grad", "vmap", "both"],
)
def test_a_custom_function_sees_the_gpu_under_a_transform(gpu, gradient_of):
    class Branching(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: seen.append(x.is_cuda) or 2 * x)
        setup_context = staticmethod(lambda context, inputs, output: None)
        backward = staticmethod(lambda _, gradient: seen.append(gradient.is_cuda) or 2 * gradient)

    seen = []
    gradient = gradient_of(Branching.apply, torch.ones(2, device="cuda", requires_grad=True))
    assert (seen, gradient.is_cuda, gradient.tolist()) == ([True, True], True, [-2, -2])


def test_the_autograd_of_a_custom_operator_sees_the_gpu(gpu):
    def setup_context(ctx, inputs, output):
        ctx.devices = inputs[0].device, output.device

    def backward(ctx, gradient):
        assert [device.type for device in ctx.devices] == ["cuda", "cuda"]
        return scale(gradient)

    operator = torch.library.custom_op(
        "fake_cuda_tests::remembers", scale, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    operator.register_autograd(backward, setup_context=setup_context)
    x = torch.ones(3, device="cuda", requires_grad=True)
    operator(x).sum().backward()
    assert (x.grad.tolist(), len(gpu.launches)) == ([2, 2, 2], 2)


def test_a_custom_jvp_sees_the_gpu(gpu):
    class Forward(torch.autograd.Function):
        forward = staticmethod(lambda _, x: scale(x))
        jvp = staticmethod(lambda _, tangent: scale(tangent))

    x, dual = torch.ones(3, device="cuda"), torch.autograd.forward_ad
    with dual.dual_level():
        _, tangent = dual.unpack_dual(Forward.apply(dual.make_dual(x, x.clone()).neg()))
    assert (tangent.tolist(), len(gpu.launches)) == ([-2, -2, -2], 2)


@pytest.mark.parametrize(
    "passed_by", ["_make_node", "_look_up", "_run_backward", "_custom_backward"]
)
def test_a_torch_that_passes_a_patch_of_autograd_by_is_noticed(monkeypatch, passed_by):
    monkeypatch.setattr(autograd, passed_by, lambda usual, *args, **kwargs: usual(*args, **kwargs))
    monkeypatch.setattr(self_check, "_has_passed", False)
    with wb.emulate():
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"would see CPU tensors.*this is torch 2"):
                Scale.apply(torch.ones(1, device="cuda", requires_grad=True)).sum().backward()


def test_the_check_of_autograd_leaves_no_trace(gpu, monkeypatch):
    monkeypatch.setattr(self_check, "_has_passed", False)
    counts = []
    for _ in range(2):
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        assert torch.func.grad(torch.sum)(torch.ones(2, device="cuda")).is_cuda
        counts.append(torch.cuda.memory_stats()["allocation.all.allocated"] - before)
        assert self_check._has_passed
    assert counts[0] == counts[1]


def test_a_patch_whose_target_has_gone_is_noticed(monkeypatch):
    importlib.import_module("torch._dynamo")
    monkeypatch.setitem(compiling._IN_EVERY_TORCH, "torch._inductor.moved", print)
    with pytest.raises(RuntimeError, match=r"torch\._inductor\.moved is gone"), wb.emulate():
        pass
    monkeypatch.delattr(torch.autograd, "_engine_run_backward")
    with pytest.raises(RuntimeError, match="has no _engine_run_backward"), wb.emulate():
        pass
    assert not torch.zeros(1).is_cuda
