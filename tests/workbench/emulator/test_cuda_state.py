"""The fake CUDA's generators, memory counts, tensor types and optimizers."""

import gc
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import workbench as wb

DRAWS = {
    "randn": lambda x: torch.randn(64, device=x.device),
    "randint": lambda x: torch.randint_like(x, 1000),
    "randperm": lambda x: torch.randperm(64, device=x.device),
    "dropout": functional.dropout,
    "bernoulli": lambda x: (x / 2).bernoulli(),
    "multinomial": lambda x: x.multinomial(8),
    "normal": lambda x: torch.normal(x, x),
    "init": lambda x: torch.nn.init.trunc_normal_(x.clone()),
    "gamma": lambda x: torch.distributions.Gamma(x, x).sample(),
}


@pytest.mark.parametrize("name", DRAWS)
def test_each_side_draws_from_its_own_generator(gpu, name):
    draw, host, device = DRAWS[name], torch.ones(64), torch.ones(64, device="cuda")
    torch.manual_seed(3)
    on_gpu, on_cpu = draw(device), draw(host)
    assert not torch.equal(on_gpu.cpu(), on_cpu)
    torch.manual_seed(3)
    assert torch.equal(draw(host), on_cpu)
    state = torch.get_rng_state()
    torch.cuda.manual_seed(3)
    assert torch.equal(draw(device), on_gpu)
    assert not torch.equal(draw(device), on_gpu)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.cuda.initial_seed() == 3


def test_the_gpus_state_is_saved_and_restored(gpu):
    state = torch.cuda.get_rng_state()
    with torch.random.fork_rng():
        first = torch.rand(4, device="cuda")
    with torch.random.fork_rng(devices=[]):
        assert torch.equal(torch.rand(4, device="cuda"), first)
    assert not torch.equal(torch.rand(4, device="cuda"), first)
    torch.cuda.set_rng_state(state)
    assert torch.equal(torch.rand(4, device="cuda"), first)


def test_a_seed_from_before_the_block_holds():
    def draw():
        with wb.emulate():
            return torch.rand(4, device="cuda").tolist()

    torch.manual_seed(0)
    first, second = draw(), draw()
    torch.manual_seed(0)
    assert draw() == first != second


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_draws_the_same_mask_again(gpu, reentrant):
    x = torch.ones(256, device="cuda", requires_grad=True)
    y = checkpoint(functional.dropout, x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, y)


@triton.autotune([triton.Config({"BLOCK": n}) for n in (16, 32)], [])
@triton.jit
def clear(x_ptr, BLOCK: tl.constexpr):
    tl.store(x_ptr + tl.arange(0, BLOCK) % 16, 0.0)


def test_memory_counts_the_live_gpu_tensors(gpu):
    def counts():
        return torch.cuda.memory_allocated() - start, torch.cuda.max_memory_allocated() - start

    gc.collect()
    start, free = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[0]
    torch.cuda.reset_peak_memory_stats()
    x = torch.ones(1024, device="cuda", requires_grad=True)
    view, _on_host = x[:5], x.cpu()
    assert counts() == (4096, 4096)
    assert torch.cuda.mem_get_info()[0] == free - 4096
    x.sum().backward()  # The sum takes a block of 512 bytes, and the gradient stays.
    assert counts() == (8192, 8192 + 512)
    del x, _on_host
    assert torch.cuda.memory_stats()["allocated_bytes.all.current"] == start + 8192
    del view
    torch.cuda.memory.reset_peak_memory_stats()
    assert counts() == (0, 0)
    clear[(1,)](torch.ones(16, device="cuda"))
    torch.cuda.reset_peak_memory_stats()
    assert counts() == (0, 0)
    grown = torch.empty(0, device="cuda").resize_(256)
    assert counts() == (grown.nbytes, 1024)


def test_properties():
    with wb.emulate("gfx942"):
        properties = torch.cuda.get_device_properties()
        assert (properties.clock_rate, len(str(properties.uuid))) == (2_100_000, 36)
        assert torch.cuda.is_tf32_supported()
    with wb.emulate("gfx90a"):
        assert not torch.cuda.is_tf32_supported()


def test_tensor_types(gpu):
    x, y = torch.cuda.FloatTensor(2, 3), torch.cuda.LongTensor([2, 3])
    assert (x.shape, x.is_cuda, y.tolist(), y.is_cuda) == ((2, 3), True, [2, 3], True)
    assert isinstance(x, torch.cuda.FloatTensor)
    assert not isinstance(x.cpu(), torch.cuda.FloatTensor | torch.cuda.LongTensor)
    assert torch.ones(2).type(torch.cuda.HalfTensor).type() == "torch.cuda.HalfTensor"


@pytest.mark.filterwarnings("ignore:This instance was constructed with capturable")
@pytest.mark.parametrize("how", [{}, {"foreach": False}, {"fused": True}])
def test_a_capturable_optimizer_with_a_scaler_steps_as_the_cpus(gpu, how):
    x, plain = (torch.ones(4, device=side, requires_grad=True) for side in ("cuda", "cpu"))
    optimizer = torch.optim.AdamW([x], torch.tensor(0.1).cuda(), capturable=True, **how)
    reference, scaler = torch.optim.AdamW([plain], 0.1), torch.amp.GradScaler()
    for _ in range(2):
        scaler.scale(x.square().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        plain.square().sum().backward()
        reference.step()
        x.grad = plain.grad = None
    assert scaler.is_enabled()
    assert optimizer.state[x]["step"].is_cuda
    torch.testing.assert_close(x.cpu(), plain)


FIRST_USE = """
import sys, torch, triton, triton.language as tl, workbench as wb

@triton.jit
def increment(x_ptr):
    tl.store(x_ptr + tl.arange(0, 16), tl.load(x_ptr + tl.arange(0, 16)) + 1)

class Timeout(BaseException): ...

class Interrupter:
    seen = set()

    def find_spec(self, name, *_):
        if name.startswith("numba") and name not in self.seen:
            self.seen.add(name)
            raise Timeout(name)

with wb.emulate():
    sys.meta_path.insert(0, Interrupter())
    while True:
        try:
            increment[(1,)](x := torch.zeros(16, device="cuda", dtype=torch.bfloat16))
            break
        except Timeout:
            pass
    sys.meta_path.pop(0)
    assert x.tolist() == [1] * 16
    wb.assert_matches(lambda x: 2 * x, lambda x: 2 * x.double(), torch.randn(64).cuda())
"""


@pytest.mark.slow
def test_timeouts_in_the_first_launchs_imports_break_nothing_and_the_gate_imports(tmp_path):
    (tmp_path / "first.py").write_text(FIRST_USE)
    done = subprocess.run([sys.executable, tmp_path / "first.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@triton.jit
def annotated(x_ptr: torch.Tensor):
    tl.store(x_ptr, 1.0)


def test_a_kernel_may_name_torch(gpu):
    annotated[(1,)](x := torch.zeros(1, device="cuda"))
    assert (x.item(), type(torch)) == (1, type(sys))


@pytest.mark.slow
def test_a_compiled_function_takes_a_misaligned_view(gpu):
    x, compiled = torch.arange(8.0, device="cuda"), torch.compile(lambda x: x * 2 + 1)
    assert [compiled(x[i : i + 2]).tolist() for i in (0, 1)] == [[1, 3], [3, 5]]
