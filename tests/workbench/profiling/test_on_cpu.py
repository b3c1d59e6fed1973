"""Loops that are each scalar in one known way, and the same loops once the advice is taken."""

import linecache
import math

import numba
import numpy as np
import pytest
import torch

import workbench as wb
from workbench.codegen import NoLaunchError
from workbench.codegen.cpu_code import CpuCode
from workbench.codegen.numba_loops.twins import Twins
from workbench.emulator.findings import OverrunError

X = np.random.default_rng(0).random(4096, np.float32) + 1


def profile(function, *inputs, **options):
    return wb.profile(numba.njit(**options)(function), *(inputs or (X, X.copy())), target="cpu")


def line_of(function, offset):
    return function.__code__.co_firstlineno + offset


def add(x, y):
    for i in range(len(x)):
        y[i] += x[i]


def total(x, y):
    result = np.float32(0)
    for i in range(len(x)):
        result += x[i]
    return result


def divide(x, y):
    for i in range(len(x)):
        y[i] = x[i] / y[i]


def iterate(x, y):
    count = 0
    for value in x:
        count += value > 1.5
    return count


def index(x, y):
    count = 0
    for i in range(len(x)):
        count += x[i] > 1.5
    return count


def shift(x, y):
    for i in range(int(x[0]), len(x) - 1):
        y[i] = x[i + 1] - x[i - 1]


def shift_unsigned(x, y):
    for i in range(int(x[0]), len(x) - 1):
        y[np.uint64(i)] = x[np.uint64(i + 1)] - x[np.uint64(i - 1)]


def largest(x, y):
    best = x[0]
    for i in range(len(x)):
        best = max(best, x[i])
    return best


def largest_of_64(x, y):
    best = x[:64].copy()
    for i in range(len(x) // 64):
        for j in range(64):
            best[j] = max(best[j], x[i * 64 + j])
    return best


def find(x, y):
    for i in range(len(x)):
        if x[i] < 0:
            return i
    return -1


def flag(x, y):
    found = False
    for i in range(len(x)):
        found |= x[i] < 0
    return found


def exponential(x, y):
    for i in range(len(x)):
        y[i] = math.exp(x[i])


def polynomial(x, y):
    for i in range(len(x)):
        y[i] = np.float32(1) + x[i] * (np.float32(1) + x[i] * np.float32(0.5))


@pytest.mark.parametrize(
    ("slow", "cause", "words", "mended", "options"),
    [
        (total, "order of a sum", "fastmath={'reassoc'}", total, {"fastmath": {"reassoc"}}),
        (divide, "early exit", "error_model='numpy'", divide, {"error_model": "numpy"}),
        (iterate, "stride", "in place of `for value in x`", index, {}),
        (shift, "indexing", "np.uint64", shift_unsigned, {}),
        (largest, "running maximum", "64 partial results", largest_of_64, {}),
        (find, "early exit", "keep a flag", flag, {}),
        (exponential, "call", "polynomial", polynomial, {}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_advice_names_the_change_and_the_change_works(slow, cause, words, mended, options):
    before = profile(slow)
    (advice,), (row,) = before.advice, before.lines.itertuples()
    assert (advice.kind, advice.kernel) == ("not_vectorized", slow.__name__)
    assert words in advice.message
    assert (row.line, row.vector_bits, row.limited_by) == (advice.line, 32, cause)
    assert row.source.startswith("for ")

    after = profile(mended, **options)
    assert not after.advice
    assert after.lines.lanes.max() > 1


def test_the_call_runs_once_and_is_counted():
    y, function = np.zeros_like(X), numba.njit(add)
    found = wb.profile(lambda: [function(X, y=y) for _ in range(3)], target="cpu")
    np.testing.assert_array_equal(y, X + X + X)
    assert list(found.lines.flops) == [3 * len(X)]
    assert not function.signatures
    assert list(found.lines.vector_bits) == [wb.inspect(function, X, y, target="cpu")[0].load_bits]
    assert "3 calls" in repr(found)


@pytest.mark.parametrize("source", [shift, largest_of_64])
def test_the_code_that_is_counted_is_the_originals(source):
    function = numba.njit(source)
    (original,) = wb.inspect(function, X, X.copy(), target="cpu")
    twin = Twins().compile(function, function.signatures[0])
    assert CpuCode("twin", twin.library.get_asm_str()).code_hash == original.code_hash


def test_vector_code_that_does_not_run_is_not_reported_as_running():
    function, shared = numba.njit(add), X.copy()

    def causes(*inputs):
        found = wb.profile(function, *inputs, target="cpu")
        assert list(found.lines.vector_bits) == [32]
        return list(found.lines.limited_by), found.advice[0].message

    assert causes(shared[:-1], shared[1:])[0] == ["overlap"]
    assert causes(X[:3], shared[:3])[0] == ["short loop"]
    cause, message = causes(X[::2], shared[::2])
    assert cause == ["stride"]
    assert "ascontiguousarray" in message


def test_nested_loops_in_the_wrong_order():
    def by_columns(a, b):
        for col in range(a.shape[1]):
            for row in range(a.shape[0]):
                b[row, col] = a[row, col] * a[row, col]

    found = profile(by_columns, X.reshape(64, 64), X.reshape(64, 64).copy())
    assert list(found.lines.op) == ["outer loop", "loop"]
    assert [each.line for each in found.advice] == [line_of(by_columns, 2)]
    assert "contiguous axis" in found.advice[0].message


def test_an_inner_loop_too_short_for_its_remedy():
    def row_sums(a, y):
        for row in range(a.shape[0]):
            for col in range(a.shape[1]):
                y[row] += a[row, col]

    assert (
        "only about 2 iterations" in profile(row_sums, X.reshape(-1, 2), X.copy()).advice[0].message
    )


def test_a_vector_loop_that_is_unrolled_whole():
    def blocks(x, y):
        for i in range(len(x) // 64):
            for j in range(64):
                y[j] += x[i * 64 + j]

    found = profile(blocks)
    assert not found.advice
    assert found.lines.vector_bits.max() >= 128


def test_a_helper_keeps_the_options_that_it_was_first_compiled_with():
    helper = numba.njit(total)
    assert not profile(lambda x, y: helper(x, y), fastmath=True).advice
    helper(X, X)
    (advice,) = profile(lambda x, y: helper(x, y), fastmath=True).advice
    assert advice.line == line_of(total, 2)
    assert "Give total fastmath" in advice.message


def test_array_expressions_and_numbas_own_loops_stand_at_the_users_line():
    def dot(x, y):
        return (x * y).sum()

    found = profile(dot)
    assert set(found.lines.line) == {line_of(dot, 1)}
    assert sorted(found.lines.lanes > 1) == [False, True]
    assert "reassoc" in found.advice[0].message


@pytest.mark.slow
def test_parallel_loops():
    def normalize(a, y):
        for row in numba.prange(a.shape[0]):
            squares = np.float32(0)
            for col in range(a.shape[1]):
                squares += a[row, col] * a[row, col]
            y[row] = squares
        for i in numba.prange(len(y)):
            y[i] *= y[i]

    threads = torch.get_num_threads()
    found = profile(normalize, X.reshape(64, 64), X.copy(), parallel=True)
    torch.set_num_threads(threads)  # Numba's pool resets it.
    rows = found.lines.set_index("line")
    assert rows.flops[line_of(normalize, 3)] == 2 * len(X)
    assert rows.vector_bits[line_of(normalize, 6)] >= 128
    assert [each.line for each in found.advice] == [line_of(normalize, 3)]


@pytest.mark.parametrize("inline", ["never", "always"])
def test_functions_from_two_cells_of_a_notebook(inline, monkeypatch):
    cells = {
        "<cell é 1>": f"@njit(inline={inline!r})\ndef scan(x):\n"
        "    last = x[0]\n    for i in range(len(x)):  # <b>\n"
        "        last = last * x[i] + x[i]\n    return last\n",
        "<cell 2>": "@njit\ndef outer(x):\n    return scan(x)\n",
    }
    namespace = {"__name__": "__main__", "njit": numba.njit}
    for name, source in cells.items():
        monkeypatch.setitem(linecache.cache, name, (0, None, source.splitlines(True), name))
        exec(compile(source, name, "exec"), namespace)
    found = wb.profile(namespace["outer"], X, target="cpu")
    (advice,) = found.advice
    assert (advice.file, advice.line) == ("<cell é 1>", 4)
    assert "needs a value from the one before" in advice.message
    assert "last = last * x[i] + x[i]" in repr(found)
    assert "# &lt;b&gt;" in found._repr_html_()


@pytest.mark.parametrize("bits", [32, 128])
def test_a_chosen_width_gets_no_advice(bits):
    found = wb.profile(wb.vectorized(numba.njit(add), bits), X, X.copy(), target="cpu")
    assert list(found.lines.vector_bits) == [bits]
    assert not found.advice


def test_what_is_not_a_numba_loop():
    def values(x):
        for i in range(len(x)):
            yield x[i]

    with pytest.raises(NoLaunchError, match="called no Numba function"):
        wb.profile(np.sum, X, target="cpu")
    assert profile(values, X).notes == ("values is a generator, and is left out.",)
    ours = wb.profile(wb.softmax, torch.ones(4, 1000), vector_bits=128, target="cpu")
    assert list(ours.lines.vector_bits) == [128]


def test_an_overrun_is_found_before_it_happens_and_a_call_takes_effect_once():
    @numba.njit
    def count_up(x, n):
        for i in range(n):
            x[i] += 1

    x = np.zeros(64)
    with pytest.raises(OverrunError):
        wb.profile(count_up, x[:32], 64, target="cpu")
    wb.profile(count_up, x, 64, target="cpu")
    assert (x == 1).all()

    listed = numba.typed.List([0.0] * 4)
    assert "ran unchecked" in wb.profile(count_up, listed, 4, target="cpu").notes[0]
    assert list(listed) == [1] * 4
