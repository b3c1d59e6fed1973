import importlib.util
import sys

import numba
import numpy as np
import pytest
import torch

import workbench as wb
from workbench.kernels.cpu.simd import HOST_FEATURES, IS_X86

X = np.ones(100, np.float32)
HAS_FMA = not IS_X86 or "fma" in HOST_FEATURES


def axpy(x, y, a=2):
    for i in range(len(x)):
        y[i] += np.float32(a) * x[i]


def total(x):
    result = np.float32(0)
    for i in range(len(x)):
        result += x[i]
    return result


def test_vector_width_and_fma():
    y = np.zeros_like(X)
    (fused,) = wb.inspect(numba.njit(fastmath=True)(axpy), X, y, target="cpu")
    assert (y == 2).all()
    assert fused.name == "axpy"
    assert fused.load_bits == fused.store_bits == fused.vector_bits >= 128
    assert bool(fused.fma_ops) == HAS_FMA
    assert not fused.warnings
    assert "cpython" not in fused.assembly
    assert not wb.inspect(numba.njit(axpy), X, y, a=3.0, target="cpu")[0].fma_ops


def test_a_wrapper_shows_each_call_with_the_overload_that_it_used():
    strict, loose = numba.njit(total), numba.njit("f4(f4[::1])", fastmath=True)(total)
    usual = type(strict).__call__
    found = wb.inspect(lambda: (strict(X), strict(X.astype("f8")), loose(X)), target="cpu")
    assert [code.load_bits for code in found[:2]] == [32, 64]
    assert "fastmath" in found[0].warnings[0]
    assert found[2].load_bits >= 128
    assert type(strict).__call__ is usual


def test_numbas_own_helpers_are_no_launches():
    function = numba.njit(total)
    found = wb.inspect(lambda: function(numba.typed.List([1.0])), target="cpu")
    assert [code.name for code in found] == ["total"]


def test_a_parallel_loop():
    @numba.njit(parallel=True)
    def square(x, y):
        for i in numba.prange(len(x)):
            y[i] = x[i] * x[i]

    threads = torch.get_num_threads()
    assert wb.inspect(square, X, X.copy(), target="cpu")[0].load_bits >= 128
    torch.set_num_threads(threads)  # Numba's pool resets it.


def test_the_hash_sees_constants_and_no_names():
    def code_hash(function):
        return wb.inspect(numba.njit(function), X, target="cpu")[0].code_hash

    def named(values):
        return values[0] * 3.5

    assert code_hash(named) == code_hash(lambda x: x[0] * 3.5) != code_hash(lambda x: x[0] * 4.5)


def test_a_function_from_the_disk_cache(tmp_path, monkeypatch):
    path = tmp_path / "cached_kernel.py"
    path.write_text("import numba\n@numba.njit(cache=True)\ndef scale(x):\n    x *= 3\n")
    seen = []
    for hits in (0, 1):
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, path.stem, module)
        spec.loader.exec_module(module)
        seen += wb.inspect(module.scale, X.copy(), target="cpu")
        assert len(module.scale.stats.cache_hits) == hits
    assert seen[0].loads == seen[1].loads != {}
    assert seen[0].code_hash == seen[1].code_hash


@pytest.mark.parametrize(
    ("dtype", "bits"),
    [(torch.float32, 32), (torch.float32, 128), (torch.bfloat16, 16), (torch.bfloat16, 64)],
)
def test_our_softmax_loads_the_width_asked_for(dtype, bits):
    x = torch.randn(4, 1000, dtype=dtype)
    (code,) = wb.inspect(wb.softmax, x, vector_bits=bits, target="cpu")
    assert code.load_bits == bits


def test_an_array_expression_whose_branches_reuse_registers():
    (code,) = wb.inspect(numba.njit(lambda x: x * 2 + 1), X, target="cpu")
    assert max(code.loads) >= 128


def with_64_accumulators(x, y):
    sums = np.zeros(64, np.float32)
    for i in range(len(x) // 64):
        for j in range(64):
            sums[j] += (x[i * 64 + j] - y[i * 64 + j]) ** 2
    return sums.sum()


def of_a_known_length(x, y):
    for i in range(64):
        y[i] += x[i]


def with_a_longer_scalar_loop(x, y):
    for i in range(64):
        y[i] += x[i]
    for i in range(len(x)):
        y[0] += x[i] * x[i // 2] * x[i // 3] * x[i // 5] * x[i // 7] * x[i // 11]


def filling(x, y):
    for i in range(len(x)):
        y[i] = 3


@pytest.mark.parametrize(
    "function", [with_64_accumulators, of_a_known_length, with_a_longer_scalar_loop, filling]
)
def test_vector_code_is_not_called_scalar(function):
    (code,) = wb.inspect(numba.njit(function), X, X.copy(), target="cpu")
    assert code.store_bits >= 128
    assert code.load_bits is None if function is filling else code.load_bits == code.vector_bits
    assert not code.warnings


def test_code_without_a_loop_has_no_warning():
    assert not wb.inspect(numba.njit(lambda x: x[0] + x[1]), X, target="cpu")[0].warnings
