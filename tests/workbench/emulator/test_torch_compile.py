"""Under a target, `torch.compile` writes that card's kernels, and they run like any other."""

import importlib.util
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import workbench as wb
from workbench.emulator.fake_cuda.compiling.gradients import gradients

ROOT = Path(__file__).parents[3]

pytestmark = pytest.mark.filterwarnings("ignore:TensorFloat32", "ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture
def gpu():
    """Inductor's kernels are right, so even a warning would be a false alarm."""
    with wb.emulate("sm_90") as emulation:
        yield emulation
    assert not emulation.findings


def randn(*shape, **options):
    return torch.randn(shape, device="cuda", **options)


def assert_compiles(function, *inputs, tolerance=1e-5, **options):
    """The results and the gradients are the eager ones."""
    leaves = [x for x in inputs if x.requires_grad]
    leaves += function.parameters() if isinstance(function, nn.Module) else ()
    results = []
    for each in (torch.compile(function, **{"fullgraph": True} | options), function):
        output = each(*inputs)
        results.append((output, leaves and torch.autograd.grad(output.square().sum(), leaves)))
    assert_close(*results, atol=tolerance, rtol=tolerance)


def gated(x, weight):
    return torch.softmax(torch.relu(x @ weight), -1)


@pytest.mark.parametrize(("target", "warps"), [("sm_90", 2), ("gfx942", 1)])
def test_forward_and_backward_are_the_cards_kernels(target, warps):
    with wb.emulate(target) as gpu:
        assert_compiles(gated, randn(33, 20, requires_grad=True), randn(20, 50, requires_grad=True))
    forward, backward = gpu.launches.itertuples()
    assert forward.kernel.startswith("triton_per_fused__softmax")
    assert "softmax_backward" in backward.kernel
    assert f"num_warps: {warps}," in forward.config
    assert forward.bytes_read == 33 * 50 * 4
    assert forward.configs_run > 1
    assert not gpu.findings


def test_amd_gets_its_own_block_sizes():
    from torch._inductor.runtime import hints, triton_heuristics

    def has_amds_option(target):
        with wb.emulate(target):
            meta = {"device": hints.DeviceProperties.create(torch.device("cuda", 0))}
            options = {"inductor_meta": {"max_autotune_pointwise": True}, "return_configs": True}
            configs = triton_heuristics.pointwise({"x": 1 << 20}, meta, **options)
        return any("waves_per_eu" in config.kwargs for config in configs)

    assert [has_amds_option(x) for x in ("sm_90", "gfx942", "sm_90")] == [False, True, False]


def embedded(table, index):
    return functional.cross_entropy(functional.embedding(index, table), index % 7)


def attention(x):
    return functional.scaled_dot_product_attention(x, x, x, is_causal=True)


def convolution():
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU()).cuda()


def index():
    return torch.randint(20, (33,), device="cuda")


@pytest.mark.parametrize(
    "case",
    [
        lambda: (embedded, randn(20, 7, requires_grad=True), index()),
        lambda: (attention, randn(1, 2, 16, 16, requires_grad=True)),
        lambda: (convolution(), randn(2, 2, 6, 6)),
        lambda: (lambda x: x.cumsum(0), randn(20_000).abs()),
    ],
    ids=["atomics", "attention", "convolution", "split scan"],
)
def test_right_kernels_give_no_finding(gpu, case):
    assert_compiles(*case(), tolerance=1e-4)
    assert len(gpu.launches)


def test_an_optimizers_step(gpu):
    weights = [nn.Parameter(torch.ones(5, device="cuda")) for _ in range(2)]
    gradient = randn(5)
    for weight, prepare in zip(weights, (torch.compile, lambda step: step), strict=True):
        weight.grad = gradient
        prepare(torch.optim.AdamW([weight]).step)()
    assert_close(*weights)
    assert len(gpu.launches)


@triton.jit
def increment(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + index, tl.load(x_ptr + index, index < n, 0) + 1, index < n)


def incremented(x, beyond=0):
    out = torch.empty_like(x)
    increment[(4,)](x, out, len(x) + beyond, 16)
    return out


def test_a_users_kernel_is_checked_inside_the_graph():
    with wb.emulate() as gpu:
        assert_compiles(lambda x: incremented(x.sin()) * 2, randn(50))
        assert not gpu.findings
        torch.compile(incremented, fullgraph=True)(randn(50), 1)
    assert {(x.kind, x.kernel) for x in gpu.findings} == {("out_of_bounds", "increment")}


class Incremented(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return incremented(x)

    @staticmethod
    def backward(_, gradient):
        return incremented(gradient) if gradient.is_cuda else gradient


def test_a_custom_function_is_traced_with_its_gpu_branch(gpu):
    assert_compiles(lambda x: Incremented.apply(x), randn(50, requires_grad=True))
    assert gpu.launches.kernel.tolist().count("increment") == 4


def test_a_custom_operator(gpu):
    @torch.library.custom_op("workbench_compiled::increment", mutates_args=(), device_types="cuda")
    def operator(x: torch.Tensor) -> torch.Tensor:
        return incremented(x)

    operator.register_fake(torch.empty_like)
    operator.register_autograd(lambda _, gradient: gradient)
    assert_compiles(lambda x: operator(x.sin()).cos(), randn(50, requires_grad=True))
    assert gpu.launches.kernel.tolist().count("increment") == 2


def test_dynamic_shapes_compile_once(gpu):
    compiled = torch.compile(lambda x: (2 * x).sum(1), dynamic=True, mode="reduce-overhead")
    compiled(randn(5, 70))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(compiled(x := randn(9, 73)), 2 * x.sum(1))
    assert gpu.launches.bytes_read.tolist() == [4 * 5 * 70, 4 * 9 * 73]


def test_a_graph_break(gpu):
    class Loud(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            print(end="")
            return x.cos()

    def function(x):
        return Loud.apply(x.sin()) + 1

    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(function, fullgraph=True)(randn(8))
    assert_compiles(function, randn(8), fullgraph=False)
    assert [name.split("_")[3] for name in gpu.launches.kernel] == ["sin", "cos", "add"]


def asks(x):
    with torch.cuda.device(x.device):
        number = torch.cuda.get_device_properties(x.device).multi_processor_count
    torch.cuda.synchronize()
    number += torch.cuda.get_device_capability()[1] + 1000 * bool(torch.version.hip)
    made = torch.tensor([number], device=torch.cuda.current_device())
    made = made * torch.tensor(1.0, device=x.device) + torch.tensor([0, 1], device=x.device)[0]
    return x + made if x.is_cuda and torch.cuda.is_available() else x


def test_traced_code_sees_each_target():
    compiled = torch.compile(asks, fullgraph=True)
    for target, number in (("sm_90", 132), ("gfx942", 1308), ("sm_90", 132)):
        with wb.emulate(target):
            compiled(x := torch.zeros(1, device="cuda"))
        with wb.emulate(target) as gpu, torch.compiler.set_stance("fail_on_recompile"):
            assert compiled(x).item() == number
        assert len(gpu.launches) == 1


def test_code_stays_on_its_side_and_in_its_block(monkeypatch):
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)

    def function(x):
        return x + x.is_cuda + 2 * torch.cuda.is_initialized()

    def view_of_inductor():
        from torch._inductor.runtime.hints import TRITON_MAX_BLOCK
        from torch.utils._triton import has_triton

        return has_triton(), TRITON_MAX_BLOCK["X"], os.environ.get("TRITON_CACHE_DIR")

    compiled, x = torch.compile(function, backend="aot_eager"), torch.zeros(())
    before = compiled(x).item(), view_of_inductor()
    with wb.emulate("gfx942"):
        assert [compiled(x).item(), compiled(x.cuda()).item(), compiled(x).item()] == [2, 3, 2]
        assert torch.compile(function)(x.cuda()).item() == 3
        assert view_of_inductor() == (True, 8192, None)
    assert (compiled(x).item(), view_of_inductor()) == before


def test_no_graph_is_cached_on_disk(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    assert_compiles(torch.sin, randn(9, requires_grad=True))
    assert {file.suffix for file in tmp_path.rglob("*") if file.is_file()} == {".py"}


def test_many_targets_do_not_use_up_the_recompile_limit():
    compiled = torch.compile(lambda x: x + 1, backend="eager", fullgraph=True)
    with torch._dynamo.config.patch(recompile_limit=2):
        for target in ("sm_80", "sm_90", "gfx942"):
            with wb.emulate(target):
                assert compiled(randn(1)).is_cuda
        assert compiled(torch.ones(1)) == 2


def test_cpu_tensors_in_the_graph(gpu):
    def function(x, scale, shift):
        return (x * scale + shift.cuda()).cpu()

    assert_compiles(function, randn(8), torch.tensor(2.0), torch.ones(8))
    with pytest.raises(Exception, match="cuda:0"):
        torch.compile(lambda x, y: x + y, fullgraph=True)(randn(8), torch.ones(8))


def test_autocast_is_cudas(gpu):
    def function(x):
        return (x @ x).relu(), x.bfloat16().exp()

    with torch.autocast("cuda", torch.bfloat16):
        outputs = torch.compile(function, fullgraph=True)(randn(16, 16))
    assert [x.dtype for x in outputs] == [torch.bfloat16, torch.float32]
    assert torch.compile(function)(randn(16, 16))[0].dtype == torch.float32


def test_a_users_mode_is_traced_and_ours_stay(gpu):
    class Subtracting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return (torch.sub if func is torch.add else func)(*args, **kwargs or {})

    def function(x):
        with mode:
            y = torch.add(x, 1)
            torch._dynamo.graph_break()
            return torch.add(y, 1)

    mode, before = Subtracting(), torch.overrides._get_current_function_mode_stack()
    y = torch.compile(function, backend="eager")(torch.zeros(1, device="cuda"))
    assert (y.item(), y.is_cuda) == (-2, True)
    assert torch.overrides._get_current_function_mode_stack() == before


def product(a, b):
    return (a @ b).relu()


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_the_candidates_of_max_autotune_are_configurations(target):
    compiled = torch.compile(product, mode="max-autotune")
    for configs in ("first", "cover"):
        with wb.emulate(target, configs=configs) as gpu:
            a, b = randn(24, 32).half(), randn(32, 40).half()
            assert_close(compiled(a, b), product(a, b))
        (launch,) = gpu.launches.itertuples()
        assert launch.kernel.startswith("triton_tem_fused_mm_relu")
        assert ("matrix_instr_nonkdim" in launch.config) == (target == "gfx942")
        assert (launch.configs_run > 1) == (configs == "cover")
        assert launch.configs > launch.configs_run
        assert not gpu.findings


def test_a_later_candidate_that_is_wrong_is_found(tmp_path):
    from torch._inductor.utils import run_and_get_code

    options = {"max_autotune": True, "test_configs.max_mm_configs": 2}
    with wb.emulate(configs="all") as gpu:
        inputs = [randn(24, 32).half(), randn(32, 40).half()]
        _, (code,) = run_and_get_code(torch.compile(product, options=options), *inputs)
        assert (gpu.configs_run, gpu.findings) == ((2, 2), [])
        (file := tmp_path / "output_code.py").write_text(
            " -= tl.dot".join(code.rsplit(" += tl.dot", 1))
        )
        runpy.run_path(str(file))["call"](inputs)
    assert [finding.kind for finding in gpu.findings] == ["config_mismatch"]


def scaled(x):
    return (x * 2).sum(1)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_inspect(device):
    compiled, x = torch.compile(scaled), torch.ones(64, 256, device=device)
    for target, instruction in (("sm_90", "ld.global"), ("gfx942", "_load_dword")):
        (code,) = wb.inspect(compiled, x, target=target)
        assert code.name.startswith("triton_per_fused_mul_sum")
        assert instruction in code.assembly


def test_the_gate_judges_each_configuration():
    x = torch.randn(64, 50)
    variants = {"right": torch.compile(scaled), "wrong": torch.compile(lambda x: x.sum(1))}
    experiment = wb.Experiment(
        "compiled",
        cases=wb.grid(rows=[64]),
        inputs=lambda rows: (x[:rows],),
        variants=variants,
        reference=scaled,
        target="sm_90",
    )
    frame = experiment.run().frame
    assert frame.status.tolist() == ["untimed", "wrong"]
    assert frame.configs_run[0] > 1
    wb.assert_matches(variants["right"], scaled, x, target="gfx942")


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_an_overrun_that_is_planted_in_saved_output(tmp_path, target):
    from torch._inductor.utils import run_and_get_code

    with wb.emulate("sm_90"):
        _, (code,) = run_and_get_code(torch.compile(torch.sin), randn(100))
    planted = code.replace("xindex < xnumel", "xindex <= xnumel")
    for text, kinds in ((code, set()), (planted, {"out_of_bounds"})):
        (file := tmp_path / "output_code.py").write_text(text)
        with wb.emulate(target) as gpu:
            (y,) = runpy.run_path(str(file))["call"]([x := randn(100)])
            assert_close(y, x.sin())
        assert {finding.kind for finding in gpu.findings} == kinds


class Halves(torch.autograd.Function):
    @staticmethod
    def forward(_, factor, x, constant):
        return factor * x + constant, x / 2

    @staticmethod
    def backward(_, first, second):
        return None, 3 * first + second / 2, None


def test_the_compilers_gradients_are_autograds():
    shapes = {(3, 4): torch.float32, (4,): torch.float64, (): torch.float32, (2,): torch.float32}
    x, row, scalar, unused = (
        torch.randn(s, dtype=t, requires_grad=True) for s, t in shapes.items()
    )
    shared = (x * row + scalar).sin()
    changed = shared.clone()
    changed[1].mul_(row)
    outputs = [Halves.apply(3, changed, torch.ones(4))[0] * shared, shared.split(2)[1], shared, x]
    seeds, inputs = [torch.randn_like(y) for y in outputs], [x, row, scalar, unused, shared]
    expected = torch.autograd.grad(outputs, inputs, seeds, retain_graph=True, allow_unused=True)
    with torch.no_grad():
        assert_close(gradients(outputs, seeds, inputs), expected)


def test_a_hook_on_a_gradient(gpu):
    def function(x):
        (y := x.sin()).register_hook(lambda gradient: 2 * gradient)
        return y * y

    assert_compiles(function, randn(9, requires_grad=True), fullgraph=False)


@pytest.mark.slow
def test_helion():
    pytest.importorskip("helion")
    from tests.helion_matmul import matmul

    for target in ("sm_90", "gfx942"):
        with wb.emulate(target) as gpu:
            a, b = randn(40, 32).half(), randn(32, 24).half()
            assert_close(matmul(a, b), a @ b)
        assert gpu.launches.programs.tolist() == [4, 6]
        assert not gpu.findings


@pytest.mark.slowest
def test_a_tiny_llama_trains_a_step():
    if not all(map(importlib.util.find_spec, ("transformers", "liger_kernel"))):
        pytest.skip("needs transformers and liger-kernel")
    command = [sys.executable, "-m", "workbench", "emulate", "tests/tiny_llama.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr[-4000:]
    assert "The step matches" in done.stdout
    assert "launches, no findings" in done.stdout + done.stderr
    for kernel in ("triton_poi_fused", "_rms_norm_backward_kernel", "liger_cross_entropy_kernel"):
        assert kernel in done.stdout
