import inspect
import threading

import pytest
import torch

import workbench as wb
from workbench.codegen import CompileError, NoLaunchError, interpret_cpu_launches

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def double(x_ptr, out_ptr, n, step, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK >= 32, "BLOCK is too small")
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + index * step, index < n)
    tl.store(out_ptr + index, x * 2, index < n)


@triton.jit
def twice(source, destination, count, stride, SIZE: tl.constexpr):
    """The same as `double`, in other words and on other lines."""
    where = tl.program_id(0) * SIZE + tl.arange(0, SIZE)

    values = tl.load(source + where * stride, where < count)
    tl.store(destination + where, values * 2, where < count)


@triton.jit
def normalize(x_ptr, BLOCK: tl.constexpr):
    x = tl.load(x_ptr + tl.arange(0, BLOCK))
    tl.store(x_ptr + tl.arange(0, BLOCK), x / tl.sum(x))


@triton.jit
def matmul(a_ptr, b_ptr, out_ptr, M: tl.constexpr):
    rows, inner = tl.arange(0, M), tl.arange(0, 64)
    a = tl.load(a_ptr + rows[:, None] * 64 + inner[None, :])
    b = tl.load(b_ptr + inner[:, None] * M + rows[None, :])
    if a.dtype == tl.uint8:
        blocks = rows[:, None] * 4 + tl.arange(0, 4)[None, :]
        a_scales, b_scales = tl.load(a_ptr + blocks), tl.load(b_ptr + blocks)
        product = tl.dot_scaled(a, a_scales, "e2m1", b, b_scales, "e2m1")
    else:
        product = tl.dot(a, b)
    tl.store(out_ptr + rows[:, None] * M + rows[None, :], product)


def launch(x, kernel=double, block=1024, **options):
    out = torch.zeros(len(x), dtype=x.dtype, device=x.device)
    kernel[(triton.cdiv(len(x), block),)](x, out, len(x), x.stride(0), block, **options)
    return out


def meta(count, dtype=torch.bfloat16):
    return torch.empty(count, dtype=dtype, device="meta")


def patchable():
    things = (triton.JITFunction, triton.runtime.Autotuner, type(triton.runtime.driver), tl.tensor)
    return [*map(inspect.getmembers, (*things, tl.core)), tl.load, dict(double.device_caches)]


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_an_entry_a_launch_and_nothing_runs(target):
    x, outputs = torch.ones(2048), []
    first, second = wb.inspect(lambda: outputs.extend([launch(x), launch(x[:1000])]), target=target)
    assert (first.name, first.target, first.load_bits, first.store_bits) == (
        "double",
        target,
        128,
        128,
    )
    assert second.load_bits == 32
    assert 0 < first.registers < 64
    assert (first.spill_bytes, first.warnings, first.cross_lane_ops) == (0, (), {})
    assert "tt.load" in first.ir["ttir"]
    assert len(first.lines("load")) == sum(first.loads.values())
    assert not any(out.any() for out in outputs)


@pytest.mark.parametrize(
    ("x", "options", "reason"),
    [
        (meta(1000), {}, "but n = 1000 is not a multiple of 16."),
        (meta(1025)[1:], {}, "but x_ptr points 2 bytes past a 16-byte boundary."),
        (meta(2048)[::2], {}, "but step = 2 is a stride other than 1."),
        (meta(1001)[1:], {}, "16-byte boundary, and n = 1000 is not a multiple of 16."),
        (meta(1024), {"block": 128}, "use a larger block or fewer warps."),
    ],
)
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_scalar_loads_are_traced_to_their_cause(x, options, reason, target):
    (code,) = wb.inspect(launch, x, target=target, **options)
    assert code.load_bits == 16
    (warning,) = code.warnings
    assert warning.endswith(reason)


def test_an_innocent_argument_is_not_blamed():
    (code,) = wb.inspect(wb.softmax, meta(1024), vector_bits=16)
    assert "No pointer or integer argument" in code.warnings[0]


@pytest.mark.parametrize(("target", "warps"), [("sm_90", 32), ("gfx942", 16)])
def test_spills_and_shared_memory(target, warps):
    x = meta(2**17, torch.float32)
    (code,) = wb.inspect(normalize[(1,)], x, len(x), num_warps=warps, target=target)
    assert code.spill_bytes > 0
    assert code.shared_bytes > 0
    assert code.warnings[0].startswith("Spills")


def test_a_kernel_that_cannot_launch():
    assert (
        "2048 threads" in wb.inspect(launch, meta(2**14), block=2**14, num_warps=64)[0].warnings[0]
    )


@pytest.mark.parametrize(("target", "layout"), [("sm_90", "wgmma"), ("gfx942", "MFMA")])
def test_matrix_instructions_and_their_layouts(target, layout):
    (code,) = wb.inspect(matmul[(1,)], meta(4096), meta(4096), meta(4096), 64, target=target)
    assert layout.lower() in next(iter(code.matrix_ops))
    assert code.fp4 is None
    assert any(layout in each.name and each.shape == (64, 64) for each in code.layouts)


@pytest.mark.parametrize(
    ("target", "rows", "fp4"),
    [("sm_90", 64, "emulated"), ("sm_100", 64, "emulated"), ("sm_100", 128, "native")],
)
def test_fp4_is_native_or_emulated(target, rows, fp4):
    packed = meta(2**14, torch.uint8)
    (code,) = wb.inspect(matmul[(1,)], packed, packed, meta(2**14), rows, target=target)
    assert code.fp4 == fp4
    assert any("emulated" in text for text in code.warnings) == ((target, rows) == ("sm_100", 64))


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_the_hash_follows_the_machine_code_alone(target):
    def code_hash(*args):
        return wb.inspect(launch, *args, target=target)[0].code_hash

    assert code_hash(meta(1024)) == code_hash(meta(4096), twice) != code_hash(meta(1000))


def test_an_autotuned_kernel_is_shown_and_left_untuned():
    configs = [triton.Config({"BLOCK": block}) for block in (16, 1024, 128)]
    tuned = triton.autotune(configs, key=["n"], reset_to_zero=["out_ptr"])(double)
    x = torch.ones(1024)
    (code,) = wb.inspect(tuned[(1,)], x, x, 1024, 1)
    assert "BLOCK: 1024" in code.config  # The first fails its static_assert.
    assert code.load_bits == 128
    assert [other.load_bits for other in code.other_configs] == [32]
    assert not tuned.cache
    assert x.all()

    tuned.cache[1024, "torch.float32", "torch.float32"] = configs[2]
    assert "BLOCK: 128" in wb.inspect(tuned[(1,)], x, x, 1024, 1)[0].config


def test_a_launcher_that_asks_about_the_device_and_the_kernel():
    """As that of Triton's softmax tutorial does."""

    def persistent(x):
        driver = triton.runtime.driver.active
        device = driver.utils.get_device_properties(driver.get_active_torch_device().index)
        assert driver.get_current_target().backend == "hip"
        kernel = double.warmup(x, x, len(x), 1, BLOCK=1024, grid=(1,))
        kernel._init_handles()
        programs = device["multiprocessor_count"] * device["max_num_regs"] // kernel.n_regs
        kernel[(programs, 1, 1)](x, x, len(x), 1, 1024)

    assert len(wb.inspect(persistent, meta(1024), target="gfx950")) == 1


def test_a_compile_error_is_readable_and_leaves_nothing_patched():
    before = patchable()
    with pytest.raises(CompileError, match=r"(?s)double does not compile for sm_90.*too small"):
        wb.inspect(launch, meta(64), block=16)
    assert patchable() == before
    assert wb.softmax(torch.zeros(2)).tolist() == [0.5, 0.5]


def test_inspecting_and_interpreting_alternate(monkeypatch):
    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")  # A cache hit would hide a broken compiler.
    before = patchable()
    for _ in range(2):
        x = torch.ones(512)
        with interpret_cpu_launches():
            normalize[(1,)](x, 512)
            assert wb.inspect(normalize[(1,)], x, 512)[0].load_bits == 128
        assert (x == 1 / 512).all()
    assert patchable() == before


def test_another_thread_is_not_inspected():
    results = []

    def function():
        other = threading.Thread(target=lambda: results.append(wb.softmax(x, backend="triton")))
        other.start()
        other.join()
        launch(x)

    x = torch.zeros(2)
    assert [code.name for code in wb.inspect(function)] == ["double"]
    assert results[0].tolist() == [0.5, 0.5]


@pytest.mark.needs_gpu
def test_real_launches_between_inspections():
    x = torch.ones(1024, device="cuda")
    for target in ("gfx942", "sm_100"):
        assert wb.inspect(launch, x, target=target)[0].target == target
        assert (launch(x) == 2).all()


def test_display():
    def function():
        for count in (1024, 1000, 1024):
            launch(meta(count))

    found = wb.inspect(function)
    assert repr(found).startswith("[0] and 1 more double for sm_90\n  loads: 1 × 128 bits")
    assert "n = 1000" in found._repr_html_()
    assert found.frame["load_bits"].tolist() == [128, 16, 128]


@pytest.mark.parametrize(
    ("function", "target", "error", "message"),
    [
        (lambda: None, "sm_90", NoLaunchError, "launched no Triton kernel"),
        (lambda: None, "cpu", NoLaunchError, "called no Numba function"),
        (launch, "h100", ValueError, "target = 'h100'.*sm_90"),
        (double, "sm_90", TypeError, r"kernel\[grid\]"),
        (3, "sm_90", TypeError, "cannot be called"),
    ],
)
def test_wrong_calls(function, target, error, message):
    with pytest.raises(error, match=message):
        wb.inspect(function, target=target)


def test_the_global_interpreter_is_explained(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(RuntimeError, match="Unset it"):
        wb.inspect(launch, meta(1024))


@triton.jit
def weigh(operands, out_ptr, BLOCK: tl.constexpr, n=1024):
    index = tl.arange(0, BLOCK)
    x, weights = tl.load(operands[0] + index, index < n), tl.load(operands[1] + index, index < n)
    tl.store(out_ptr + index, x * weights, index < n)


def test_a_narrow_operand_in_a_tuple_is_blamed_too():
    x, weights = torch.empty(1024), torch.empty(1025, dtype=torch.float16)
    (code,) = wb.inspect(weigh[(1,)], (x, weights[1:]), x, 1024)
    assert code.warnings == (
        "Scalar loads: 16 bits, one element, at a time. They would be vectors, but operands[1] "
        "points 2 bytes past a 16-byte boundary.",
    )


def test_a_triton_launcher_under_the_cpu_target():
    with pytest.raises(NoLaunchError, match="pass a GPU target"):
        wb.inspect(launch, torch.ones(64), target="cpu")


@triton.jit
def finish(x_ptr, out_ptr, n, HOW: tl.constexpr):
    index = tl.arange(0, 1024)
    x = tl.load(x_ptr + index)
    if HOW == "sine":
        tl.store(out_ptr + index, tl.sin(x) + tl.cos(2 * x))
    elif HOW == "atomic":
        tl.atomic_add(out_ptr + index, x, index < n, sem="relaxed")
    elif HOW == "sums":
        tl.store(out_ptr + tl.arange(0, 16), tl.sum(x.reshape(16, 64), 1))
    else:
        tl.store(out_ptr + index, x, index < n)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_libdevices_tables_and_scratch_are_no_loads_and_no_spills(dtype):
    (code,) = wb.inspect(finish[(1,)], meta(1024, dtype), meta(1024, dtype), 1024, "sine")
    assert (set(code.loads), code.spill_bytes, code.warnings) == ({128}, 0, ())


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_atomics_count_as_stores(target, dtype):
    (code,) = wb.inspect(
        finish[(1,)], meta(1024, dtype), meta(1024, dtype), 1024, "atomic", target=target
    )
    threads = 128 if target == "sm_90" else 256
    assert (
        sum(bits * count for bits, count in code.stores.items()) * threads == 8192 * dtype.itemsize
    )
    assert not code.warnings


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_scalar_stores_beside_wide_loads(target):
    def warnings(n, how):
        return wb.inspect(finish[(1,)], meta(1024), meta(1024), n, how, target=target)[0].warnings

    assert warnings(1000, "plain") == (
        "Scalar stores: 16 bits, one element, at a time. They would be vectors, but n = 1000 is "
        "not a multiple of 16.",
    )
    assert warnings(1024, "plain") == warnings(1000, "sums") == ()


@triton.jit
def mixed_matmul(a_ptr, b_ptr, out_ptr):
    rows = tl.arange(0, 128)
    a = tl.load(a_ptr + rows[:, None] * 128 + rows[None, :])
    b = tl.load(b_ptr + tl.arange(0, 64)[:, None] * 128 + rows[None, :])
    scales = tl.load(b_ptr + rows[:, None] * 4 + tl.arange(0, 4)[None, :])
    product = tl.dot_scaled(a, None, "bf16", b, scales, "e2m1")
    tl.store(out_ptr + rows[:, None] * 128 + rows[None, :], product)


@pytest.mark.parametrize("target", ["sm_100", "gfx950"])
def test_a_wide_operand_is_why_fp4_is_emulated(target):
    (code,) = wb.inspect(mixed_matmul[(1,)], meta(1), meta(1, torch.uint8), meta(1), target=target)
    assert code.warnings[-1].endswith("both operands in FP4 or FP8, and one is bf16.")
