"""Triton's own runtime works as on a card: compiled kernels, hooks, caches and errors."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest
import torch
import triton
import triton.language as tl
from triton import knobs
from triton.compiler import ASTSource, CompiledKernel
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

import workbench as wb
from tests.findings import assert_finds, found, zeros
from tests.tiles import jit
from workbench.codegen import interpret_cpu_launches
from workbench.emulator import EmulationError


@triton.jit(launch_metadata=lambda grid, _, arguments: {"grid": grid, "n": arguments["n"]})
def count_up(out_ptr, n, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    tl.store(out_ptr + index, index, index < n)


def compiled_by_hand():
    return triton.compile(ASTSource(count_up, {"out_ptr": "*fp32", "n": "i32"}, {"BLOCK": 8}))


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_a_kernel_that_was_compiled_by_hand_is_checked(target):
    findings = found(lambda: compiled_by_hand()[1, 1, 1](zeros(4), 5), target=target)
    assert_finds(findings, "out_of_bounds", count_up, "tl.store", "out_ptr")


@pytest.mark.parametrize("stage", ["ttir", "ttgir"])
def test_an_ir_file_runs(gpu, tmp_path, stage):
    (file := tmp_path / f"kernel.{stage}").write_text(compiled_by_hand().asm[stage])
    triton.compile(str(file))[1, 1, 1](out := zeros(4), 3)
    assert out.tolist() == [0, 1, 2, 0]
    assert gpu.launches[["kernel", "bytes_written"]].values.tolist() == [["count_up", 12]]


def test_an_override_is_what_runs(gpu, tmp_path):
    usual = count_up.warmup(torch.float32, 3, 8, grid=(1,))
    (file := tmp_path / "kernel.ttgir").write_text(usual.asm["ttgir"].replace(" slt,", " sle,"))
    count_up[(1,)](out := zeros(4), 3, 8, ir_override=str(file))
    assert out.tolist() == [0, 1, 2, 3]
    (file := tmp_path / "kernel.ptx").write_text(usual.asm["ptx"])
    with pytest.raises(EmulationError, match="given as ptx"):
        count_up[(1,)](out, 3, 8, ir_override=str(file))


def test_the_raw_launcher(gpu):
    kernel = count_up.warmup(out := zeros(4), 3, 8, grid=(1,))
    assert type(kernel) is CompiledKernel
    assert not out.any()
    head = 1, 1, 1, 0, kernel.function, kernel.packed_metadata, None, None, None
    kernel.run(*head, out, 3, 8)
    assert out.tolist() == [0, 1, 2, 0]
    with pytest.raises(TypeError, match="takes 3 arguments"):
        kernel.run(*head, out, 3)


def test_a_compiled_kernel_takes_cpu_tensors_where_its_function_does():
    with interpret_cpu_launches():
        count_up.warmup(out := torch.zeros(4), 3, 8, grid=(1,))[1, 1, 1](out, 3, 8)
    assert out.tolist() == [0, 1, 2, 0]


def test_a_loaded_kernel_stays_with_its_target_and_its_block():
    with wb.emulate("sm_90"):
        launch = (kernel := compiled_by_hand())[1, 1, 1]
        raw = kernel.run
    with wb.emulate("gfx942"), pytest.raises(RuntimeError, match="compiled for cuda 90"):
        launch(zeros(4), 3)
    with pytest.raises(RuntimeError, match="block has ended"):
        raw(1, 1, 1, *[None] * 6, torch.zeros(4), 3)


def test_hooks_are_called_once_and_in_order(gpu, monkeypatch):
    events, out = [], zeros(4)
    hooks = {
        "jit_cache_hook": lambda **_: events.append("compile"),
        "jit_post_compile_hook": lambda **_: events.append("compiled"),
        "kernel_load_start_hook": lambda *_: events.append("load"),
        "kernel_load_end_hook": lambda *_: events.append("loaded"),
        "launch_enter_hook": lambda x: events.append((x.get()["grid"], out.sum().item())),
        "launch_exit_hook": lambda x: events.append((x.get()["n"], out.sum().item())),
    }
    for name, hook in hooks.items():
        monkeypatch.setattr(knobs.runtime, name, hook)
    count_up.device_caches.clear()
    count_up[(1,)](out, 3, 8)
    assert events == ["compile", "compiled", "load", "loaded", ((1,), 0), (3, 3)]

    configs = [triton.Config({"BLOCK": block}) for block in (8, 16)]
    triton.autotune(configs, [])(count_up)[(1,)](out, 4)
    assert [x for x in events[6:] if isinstance(x, tuple)] == [((1,), 3), (4, 6)]


def test_a_hook_can_skip_a_kernel_and_preload_it_later(gpu, monkeypatch):
    seen, out = [], zeros(4)
    count_up.device_caches.clear()
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **x: seen.append(x) or True)
    assert count_up[(1,)](out, 3, 8) is None
    assert triton.autotune([triton.Config({"BLOCK": 8})], [])(count_up)[(1,)](out, 3) is None
    assert not out.any()
    monkeypatch.undo()
    kernel = count_up.preload(seen[0]["compile"]["specialization_data"])
    assert count_up[(1,)](out, 3, 8) is kernel


def test_each_target_has_its_own_cache():
    for target, backend in (("sm_90", "cuda"), ("gfx942", "hip")):
        with wb.emulate(target):
            count_up[(1,)](zeros(4), 3, 8)
            kernels = count_up.device_caches[0][0].values()
            assert {kernel.metadata.target.backend for kernel in kernels} == {backend}
    assert not count_up.device_caches


def test_a_changed_global_is_tritons_error(gpu):
    kernel = jit("VALUE = tl.constexpr(1)\n@triton.jit\ndef kernel(x):\n    tl.store(x, VALUE)\n")
    kernel[(1,)](zeros(1))
    kernel.fn.__globals__["VALUE"] = tl.constexpr(2)
    with pytest.raises(RuntimeError, match="Global variable VALUE has changed"):
        kernel[(1,)](zeros(1))


@triton.constexpr_function
def half_bytes():
    return torch.float16.itemsize


@triton.jit
def store_half_bytes(out_ptr):
    tl.store(out_ptr, half_bytes())


def test_a_kernel_may_name_torch(gpu):
    store_half_bytes[(1,)](out := zeros(1))
    assert out.item() == 2


def test_a_launcher_that_falls_back_gets_out_of_resources():
    def launch():
        try:
            count_up[(1,)](zeros(4), 3, 8, num_warps=32)
        except triton.OutOfResources as error:
            errors.append((error.name, error.required, error.limit))
            count_up[(1,)](zeros(4), 3, 8)

    errors = []
    assert not found(launch, target="gfx942")
    assert len(wb.inspect(launch, target="gfx942")) == 1
    assert errors == [("threads", 2048, 1024)] * 2


@triton.jit
def clear_rows(out_ptr):
    rows = tl.make_tensor_descriptor(out_ptr, [24, 8], [8, 1], [8, 8])
    rows.store([8 * tl.program_id(0), 0], tl.zeros([8, 8], tl.float32))


def test_the_allocator_is_asked_for_the_grids_scratch_on_the_gpu(gpu):
    def launch(device):
        triton.set_allocator(lambda *x: asked.append(x) or torch.empty(x[0], device=device))
        clear_rows[(3,)](zeros(24, 8))

    asked = []
    copy_context().run(launch, "cuda")
    assert asked == [(3 * 128, 128, 0)]
    with pytest.raises(ValueError, match="cpu tensor"):
        copy_context().run(launch, "cpu")


@triton.jit
def vendor(out_ptr):
    tl.store(out_ptr, 1 if tl.target_info.is_hip() else 2)


def test_a_thread_of_the_compiler_sees_the_target():
    with wb.emulate("gfx942"), ThreadPoolExecutor(1) as pool, triton.AsyncCompileMode(pool):
        vendor[(1,)](out := zeros(1))
    assert out.item() == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other thread would use the real GPU")
def test_a_launch_from_another_thread_says_why_it_fails(gpu):
    with ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="thread that opened it"):
        pool.submit(count_up[(1,)], zeros(4), 3, 8).result()


@gluon.jit
def in_gluon(out_ptr):
    gl.store(out_ptr, 1.0)


def test_a_gluon_kernel_says_why_it_does_not_run(gpu):
    with pytest.raises(EmulationError, match="in_gluon is a Gluon kernel"):
        in_gluon[(1,)](zeros(1))
    assert "st.global" in wb.inspect(in_gluon[(1,)], zeros(1))[0].assembly


@triton.jit
def centre(x_ptr, BLOCK: tl.constexpr):
    x = tl.load(x_ptr + tl.arange(0, BLOCK))
    tl.store(x_ptr + tl.arange(0, BLOCK), x - tl.sum(x))


@pytest.mark.parametrize(("target", "block"), [("sm_80", 64), ("sm_90", 2048), ("sm_100", 2048)])
def test_registers_and_spills_are_those_of_cuobjdump(tmp_path, target, block):
    with wb.emulate(target):
        kernel = centre.warmup(torch.float32, block, grid=(1,), num_warps=1, maxnreg=32)
    (file := tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    report = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", file], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", report).groups())
    assert (kernel.n_regs, 4 * kernel.n_spills) == (registers, stack)
    assert bool(stack) == (block > 64)
