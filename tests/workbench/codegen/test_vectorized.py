"""`wb.vectorized`. The widths are read back from the machine code, which it does not look at."""

import importlib.util
import math
import pickle
import sys
import threading

import numba
import numpy as np
import pytest
import torch

import workbench as wb
from tests.experiments import QUICK
from workbench.codegen.numba_loops import line_table
from workbench.codegen.numba_loops.vectorized import WIDEST_BITS
from workbench.experiment.storage.identity import Digester

X = np.random.default_rng(0).random(1003, np.float32)
WIDTHS = [bits for bits in (32, 64, 128, 256, 512) if bits <= WIDEST_BITS]


def squares(x):
    y = np.empty_like(x)
    for i in range(len(x)):
        y[i] = x[i] * x[i] + x[i]
    return y


def total(x):
    result = np.float32(0)
    for i in range(len(x)):
        result += x[i]
    return result


def code_of(function, *inputs):
    (code,) = wb.inspect(function, *(inputs or [X]), target="cpu")
    return code


@pytest.fixture(scope="module")
def original():
    return numba.njit(squares)


@pytest.mark.parametrize("bits", WIDTHS)
def test_the_code_has_the_width_and_the_same_result(original, bits):
    variant = wb.vectorized(original, bits)
    code = code_of(variant)
    assert code.load_bits == code.store_bits == max(code.loads) == bits
    np.testing.assert_array_equal(variant(X), X * X + X)
    assert not original.signatures


def test_the_elements_size_is_scalar_and_less_is_refused(original):
    doubles = X.astype(np.float64)
    assert code_of(wb.vectorized(original, 64), doubles).vector_bits == 64
    with pytest.raises(ValueError, match="elements of 64 bits; pass bits = 64"):
        wb.vectorized(original, 32)(doubles)


def test_a_copy_is_not_merged_into_wider_moves():
    @numba.njit
    def copy(x, y):
        for i in range(len(x)):
            y[i] = x[i]

    assert max(code_of(wb.vectorized(copy, 128), X, X.copy()).loads) == 128


def test_helpers_and_numbas_own_loops_follow_and_stay_as_they_were():
    helper = numba.njit(fastmath=True)(total)
    plain = numba.njit(fastmath=True)(lambda x: helper(x) + x.sum())
    before = code_of(plain)
    assert set(code_of(wb.vectorized(plain, 32)).loads) == {32}
    after = code_of(numba.njit(fastmath=True)(plain.py_func))
    assert after.code_hash == before.code_hash
    assert after.load_bits >= 128


def test_another_function_that_calls_it_gets_its_width(original):
    scalar = wb.vectorized(original, 32)
    assert set(code_of(numba.njit(lambda x: scalar(x))).loads) == {32}


def test_another_thread_compiles_as_usual_meanwhile(monkeypatch):
    expected, other = code_of(numba.njit(total, fastmath=True)), numba.njit(total, fastmath=True)
    thread = threading.Thread(target=other, args=[X])
    start = line_table.LineTable.__init__

    def start_with_the_thread(*arguments):
        if thread.ident is None:
            thread.start()
        start(*arguments)

    monkeypatch.setattr(line_table.LineTable, "__init__", start_with_the_thread)
    wb.vectorized(numba.njit(total, fastmath=True), 32)(X)
    thread.join()
    assert code_of(other).code_hash == expected.code_hash
    assert "!dbg" not in code_of(other).ir["llir"]


def test_the_disk_cache_is_neither_read_nor_written(tmp_path, monkeypatch):
    path = tmp_path / "cached_loops.py"
    path.write_text(
        "import numba\n@numba.njit(cache=True)\ndef inner(x):\n    x *= x\n"
        "@numba.njit(cache=True)\ndef outer(x):\n    inner(x)\n"
    )
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, path.stem, module)
    spec.loader.exec_module(module)

    assert code_of(wb.vectorized(module.outer, 32), X.copy()).load_bits == 32
    assert not list(tmp_path.rglob("*.nb[ic]"))
    assert code_of(module.outer, X.copy()).load_bits >= 128
    assert code_of(wb.vectorized(module.outer, 64), X.copy()).load_bits == 64


def test_a_parallel_loop_and_a_stated_signature():
    @numba.njit("void(f4[::1], f4[::1])", parallel=True)
    def square(x, y):
        for i in numba.prange(len(x)):
            y[i] = x[i] * x[i]

    threads, y = torch.get_num_threads(), np.zeros_like(X)
    variant = wb.vectorized(square, 128)
    assert code_of(variant, X, y).vector_bits == 128
    torch.set_num_threads(threads)  # Numba's pool resets it.
    np.testing.assert_array_equal(y, X * X)
    with pytest.raises(TypeError, match="No matching definition"):
        variant(X.astype(np.float64), y)


def test_a_width_does_not_reorder_a_sum():
    strict = numba.njit(total)
    line = total.__code__.co_firstlineno + 2
    with pytest.raises(ValueError, match=rf"line {line} of total .* accumulates floats.*reassoc"):
        wb.vectorized(strict, 128)(X)
    assert wb.vectorized(strict, 32)(X) == X.cumsum(dtype=np.float32)[-1]


def test_a_dependence_limits_the_width():
    @numba.njit
    def smooth(x):
        for i in range(len(x) - 2):
            x[i + 2] += x[i]

    found, expected = X.copy(), X.copy()
    wb.vectorized(smooth, 64)(found)
    smooth.py_func(expected)
    np.testing.assert_array_equal(found, expected)
    with pytest.raises(ValueError, match="only 2 can run at once"):
        wb.vectorized(smooth, 128)(X.copy())


@pytest.mark.parametrize("function", [np.exp, np.tanh])
def test_a_loop_that_only_calls_the_c_library_takes_no_width(function):
    @numba.njit
    def apply(x):
        for i in range(len(x)):
            x[i] = function(x[i])

    with pytest.raises(ValueError, match="calls the C library's"):
        wb.vectorized(apply, 128)(X.copy())


def test_one_loop_that_cannot_take_it_is_an_error_unless_waived():
    @numba.njit
    def two_loops(x, y):
        for i in range(len(x)):
            y[i] = math.exp(x[i])
        for i in range(len(x)):
            y[i] *= x[i]

    with pytest.raises(ValueError, match=r"exp for one element at a time.*strict=False"):
        wb.vectorized(two_loops, 128)(X, X.copy())
    assert code_of(wb.vectorized(two_loops, 128, strict=False), X, X.copy()).vector_bits == 128


def test_wrong_arguments(original):
    def counting(n):
        yield from range(n)

    with pytest.raises(TypeError, match="function = squares is not a Numba function"):
        wb.vectorized(squares, 128)
    with pytest.raises(TypeError, match=r"bits = 128\.0 is not an integer"):
        wb.vectorized(original, 128.0)
    with pytest.raises(ValueError, match="bits = 100 is no vector's width"):
        wb.vectorized(original, 100)
    with pytest.raises(ValueError, match=f"bits = {2 * WIDEST_BITS} is wider than this CPU's"):
        wb.vectorized(original, 2 * WIDEST_BITS)
    with pytest.raises(ValueError, match="is a generator"):
        wb.vectorized(numba.njit(counting), 128)
    with pytest.raises(ValueError, match="has no loop"):
        wb.vectorized(numba.njit(lambda x: x[0]), 128)(X)


def test_a_store_tells_widths_apart_and_knows_the_same_again(original):
    def digest(function, bits):
        return Digester().digest(wb.vectorized(function, bits))

    assert digest(original, 32) == digest(numba.njit(squares), 32) != digest(original, 128)
    assert digest(original, 32) != digest(numba.njit(squares, fastmath=True), 32)
    assert pickle.loads(pickle.dumps(wb.vectorized(original, 32))) is wb.vectorized(original, 32)


@pytest.mark.parametrize("isolate", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_widths_are_variants_of_one_experiment(isolate, tmp_path):
    @numba.njit
    def twice(x):
        return x + x

    variants = {str(bits): wb.vectorized(twice, bits) for bits in (32, 128)}
    experiment = wb.Experiment(
        "widths",
        cases=[{"n": 64}],
        inputs=lambda n: X[:n].copy(),
        variants=variants,
        reference=lambda x: 2 * x,
        inspect=True,
    )
    experiment.run(store=tmp_path, isolate=isolate, **QUICK).assert_ok()
    assert list(wb.load(tmp_path).frame["load_bits"]) == [32, 128]
