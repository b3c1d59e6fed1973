import linecache
import pickle
import subprocess
import sys

import pytest
import torch

from workbench.codegen import interpret_cpu_launches, pickle_with_kernels
from workbench.observation import observe

triton = pytest.importorskip("triton")
tl = triton.language

CELL = """
import torch
import triton
import triton.language as tl

OFFSET = tl.constexpr(3.0)

@triton.jit
def shift(x):
    return x + OFFSET

@triton.autotune([triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 32})], key=["n"])
@triton.heuristics({"EVEN": lambda arguments: arguments["n"] % 32 == 0})
@triton.jit(do_not_specialize=["n"])
def kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    tl.static_assert(BLOCK > 16)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + index, shift(tl.load(x_ptr + index, index < n)), index < n)

def add_three(x):
    out = torch.empty_like(x)
    kernel[lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]),)](x, out, len(x))
    return out
"""


@pytest.fixture
def cell(monkeypatch):
    """Names defined as a notebook defines them: in __main__, with their source in no file."""
    filename = "/nowhere/ipykernel/1.py"
    monkeypatch.setitem(linecache.cache, filename, (0, None, CELL.splitlines(True), filename))
    names = {"__name__": "__main__"}
    exec(compile(CELL, filename, "exec"), names)
    return names


def test_autotuned_launch_is_interpreted_and_leaves_no_trace(cell):
    names = set(cell)
    x = torch.randn(50)
    with observe() as seen, interpret_cpu_launches():
        assert torch.equal(cell["add_three"](x), x + 3)
    assert "emulator" in seen.untimed
    assert set(cell) == names
    assert not cell["kernel"].cache
    with pytest.raises(RuntimeError, match="outside of the scope"):
        cell["shift"](1)


def test_notebook_kernels_reach_another_process(cell, monkeypatch):
    """There the interpreter runs first, which must not break the compiler."""
    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
    worker = """
import pickle, sys, torch
import workbench as wb
from workbench.codegen import interpret_cpu_launches
assert "triton" not in sys.modules and "numba" not in sys.modules
add_three = pickle.load(sys.stdin.buffer)
with interpret_cpu_launches():
    print(add_three(torch.ones(2)).tolist())
print(wb.inspect(add_three, torch.ones(2))[0].config[:9])
"""
    payload = pickle_with_kernels(cell["add_three"])
    done = subprocess.run([sys.executable, "-c", worker], input=payload, capture_output=True)
    assert done.stdout.decode().splitlines() == ["[4.0, 4.0]", "BLOCK: 32"], done.stderr.decode()


def test_pickling_keeps_options_and_importable_kernels(cell):
    assert pickle.loads(pickle_with_kernels(cell["kernel"])).fn.fn.do_not_specialize == ["n"]
    assert pickle.loads(pickle_with_kernels(tl.sum)) is tl.sum


def make_looping_kernel(factor):
    factor = tl.constexpr(factor)

    @triton.jit
    def kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr = 4):
        total = 0.0
        for start in range(0, n, BLOCK):
            total += tl.load(x_ptr + start + tl.arange(0, BLOCK)).sum()
        tl.store(out_ptr, total * factor)

    return kernel


def test_closures_methods_defaults_and_run_time_loops():
    out = torch.zeros(1)
    for factor in (2, 5):
        with interpret_cpu_launches():
            make_looping_kernel(factor)[(1,)](torch.arange(8.0), out, 8)
        assert out.item() == 28 * factor


@triton.jit
def bf16_kernel(x_ptr, y_ptr, rounded_ptr, sum_ptr, product_ptr):
    index = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    x, y = tl.load(x_ptr + index).to(tl.bfloat16), tl.load(y_ptr + index)
    tl.store(rounded_ptr + index, x)
    tl.store(sum_ptr + index, tl.where(x > y, x + y, x * 3.0))
    tl.store(product_ptr + index, tl.dot(x, y))


def test_bf16_rounds_and_computes_as_on_a_gpu():
    x, y = torch.randn(16, 16), torch.randn(16, 16).bfloat16()
    rounded, total, product = torch.empty_like(y), torch.empty_like(y), torch.empty_like(x)
    with interpret_cpu_launches():
        bf16_kernel[(1,)](x, y, rounded, total, product)
    assert torch.equal(rounded, x.bfloat16())
    assert torch.equal(total, torch.where(rounded > y, rounded + y, rounded * 3))
    torch.testing.assert_close(product, rounded.float() @ y.float())


def test_a_failing_kernel_leaves_the_language_as_it_was():
    load = tl.load
    with pytest.raises(Exception, match="power of 2"), interpret_cpu_launches():
        make_looping_kernel(1)[(1,)](torch.zeros(8), torch.zeros(1), 8, BLOCK=3)
    assert tl.load is load
