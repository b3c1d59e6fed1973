"""An overrun in a user's Numba function is a finding, and not a crash or a lucky pass."""

import numba
import numpy as np
import pytest
import torch

import workbench as wb
from tests.experiments import QUICK, doubling, failure
from workbench.codegen import bounds


@numba.njit(parallel=True)
def one_too_far(x, out):
    for i in numba.prange(len(x) + 1):
        out[i] = 2 * x[i]
    return out


@numba.njit
def peek(x, i):
    return x[i + 1]


@numba.njit
def reads_past(x):
    out = np.empty_like(x)
    for i in range(len(x)):
        out[i] = 2 * x[i] if peek(x, i) != 12345 else 0
    return out


def with_room(x):
    """A view of a longer array, so that the read is harmless where nothing checks it."""
    return reads_past(np.append(x.numpy(), np.float32(0))[:-1])


def parallel(x):
    return one_too_far(x.numpy(), np.empty(len(x), np.float32))


def test_an_overrun_is_found_at_its_line_in_a_prange_and_in_a_callee():
    waived = wb.Variant(with_room, waive="out_of_bounds")
    frame = doubling({"a": parallel, "b": with_room, "waived": waived}).run(**QUICK).frame
    assert list(frame.status) == ["wrong", "wrong", "ok"]
    for message, function, lines in zip(frame.message, (one_too_far, peek), (3, 2), strict=False):
        line = function.py_func.__code__.co_firstlineno + lines
        assert f"py:{line}: out_of_bounds in {function.__name__}: index 8 is out of" in message
    assert "out_of_bounds" in failure(parallel, lambda x: 2 * x.double(), torch.randn(8))


def test_inspect_raises_it_and_a_long_run_names_the_function(monkeypatch):
    with pytest.raises(IndexError, match=r"out_of_bounds in one_too_far(.|\n)*out\[i\] = 2"):
        wb.inspect(parallel, torch.randn(8), target="cpu")
    monkeypatch.setattr(bounds, "_MOST_PYTHON_LINES", 4)
    with pytest.raises(IndexError, match="in one_too_far: an index is out of bounds"):
        wb.inspect(parallel, torch.randn(8), target="cpu")


def test_the_verdict_is_on_the_function_itself_and_not_on_its_checked_copy():
    factor = 3

    @numba.njit
    def scale(x):
        return x * np.float32(factor)

    scale(np.ones(1, np.float32))  # Numba freezes the factor here, and the copy sees the next.
    factor = 2
    assert "off" in failure(lambda x: scale(x.numpy()), lambda x: 2 * x.double(), torch.randn(8))
