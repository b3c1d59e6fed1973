"""Arguments by name, and scratch."""

import gc
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch

from workbench.kernels.cpu.runtime import Workspace, kernel, partition
from workbench.kernels.cpu.simd import Access, Pointer, cast, inline, read, write

F64 = Access("float64")


def axpy(task: int, scratch: Pointer, x: Pointer, y: Pointer, a: float, offset: int):
    write(y, task, a * read(x, task) + offset)


@pytest.fixture
def chosen():
    return kernel(axpy, y=F64, x=F64)


@pytest.mark.parametrize("fixed", [(), ("a",), ("offset", "x"), ("y", "offset", "a", "x")])
def test_any_argument_is_given_early_or_late_in_any_order(chosen, fixed):
    x, y = torch.randn(2, 100, dtype=torch.float64)
    late = {"offset": -(2**40), "y": y, "a": -0.1, "x": x}
    early = {name: late.pop(name) for name in fixed}
    chosen.bind(tasks=100, threads=3, **early)(**late)
    assert torch.equal(y, -0.1 * x - 2**40)


def test_a_launch_keeps_its_tables_alive(chosen):
    launch = chosen.bind(tasks=50, threads=1, x=np.arange(50.0), a=2, offset=0)
    gc.collect()
    _reusing_freed_memory = [np.full(50, -1.0) for _ in range(100)]
    launch(y=(y := torch.empty(50, dtype=torch.float64)))
    assert y.tolist() == list(range(0, 100, 2))


def test_wrong_names_and_kinds_are_refused(chosen):
    x = torch.ones(1, dtype=torch.float64)
    launch = chosen.bind(tasks=1, threads=1, a=1.0)
    mistakes = {
        "needs y": lambda: kernel(axpy, x=F64),
        "takes no z": lambda: kernel(axpy, x=F64, y=F64, z=F64),
        "an Access is for a Pointer": lambda: kernel(axpy, x=F64, y="float64"),
        "takes no b": lambda: chosen.bind(tasks=1, threads=1, b=1),
        "needs offset": lambda: launch(x=x, y=x),
        "takes no a": lambda: launch(x=x, y=x, a=2.0),
        "positional": lambda: launch(x, x, 1),
        "integer": lambda: launch(x=x, y=x, offset=1.5),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(TypeError, match=message):
            mistake()
    assert x.item() == 1


def test_the_parts_of_a_workspace_follow_each_other(chosen):
    workspace = Workspace(first=24, second=24)
    memory = workspace.allocate()
    values = memory.view(torch.float64).copy_(torch.arange(6))
    parts = {"x": workspace["first"], "y": workspace["second"]}
    chosen.bind(tasks=3, threads=1, a=10, offset=1, **parts)(workspace=memory)
    assert values.tolist() == [0, 1, 2, 1, 11, 21]


class Scratch(NamedTuple):
    head: Any
    body: Any
    tail: Any


@inline
def scratch_sizes(count):
    return Scratch(head=8, body=8 * count, tail=8)


def fill_scratch(task: int, scratch: Pointer, out: Pointer, count: int):
    parts = partition(scratch, scratch_sizes(count))
    write(cast(parts.tail, "int64"), 0, -2)
    write(cast(parts.head, "int64"), 0, -1)
    for index in range(count):
        write(cast(parts.body, "int64"), index, task)
    for index in range(count + 2):
        write(out, task * (count + 2) + index, read(cast(scratch, "int64"), index))


@pytest.mark.parametrize("threads", [1, 4])
def test_each_thread_has_its_own_scratch_as_declared(threads):
    out, nbytes = torch.zeros(200, 1002, dtype=torch.int64), sum(scratch_sizes(1000))
    chosen = kernel(fill_scratch, out=Access("int64"))
    chosen.bind(tasks=200, threads=threads, scratch_bytes=nbytes, count=1000)(out=out)
    assert out.tolist() == [[-1, *[task] * 1000, -2] for task in range(200)]


def through_scratch(task: int, scratch: Pointer, x: Pointer, out: Pointer, count: int):
    kept = cast(scratch, "float64")
    for index in range(count):
        write(kept, index, read(x, index))
    for index in range(count):
        write(out, task * count + index, read(kept, index))


def test_callers_of_one_small_unary_launch_share_nothing():
    chosen = kernel(through_scratch, x=F64, out=F64)
    launch = chosen.bind_unary(tasks=50, threads=1, scratch_bytes=8000, count=1000)

    def is_right(value):
        x, out = torch.full((1000,), value).double(), torch.empty(50_000, dtype=torch.float64)
        launch(x.data_ptr(), out.data_ptr())
        return bool((out.numpy() == value).all())

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(1, 200)))
    with pytest.raises(ValueError, match="no memory"):
        launch(0, 0)
    with pytest.raises(TypeError, match="needs count"):
        chosen.bind_unary(tasks=1, threads=1)
