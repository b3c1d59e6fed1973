"""Run one launch: bind its arguments, and hand its programs to the scheduler in batches."""

import math
import operator
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from workbench.emulator.executor import ttir
from workbench.emulator.executor.dataflow import written_parameters
from workbench.emulator.executor.floats import encode, is_float
from workbench.emulator.executor.flow import Function
from workbench.emulator.executor.lowering import lower
from workbench.emulator.executor.memory import Memory
from workbench.emulator.executor.scheduler import PATIENCE, DeadlockError, Group, Scheduler
from workbench.emulator.executor.state import LaunchState
from workbench.emulator.executor.values import DTYPES, Array
from workbench.emulator.findings import EmulationError, Finding
from workbench.tensors import tensor_behind
from workbench.triton_support.launch import Launch
from workbench.triton_support.specialization import TRITON_FOLDER, Specialization

_BATCH_ELEMENTS = 1 << 17  # Of a batch's largest tile: enough to hide Python, and near the L2.
_BATCH_BYTES = 64 << 20  # Of all the values that a batch holds at once.


@dataclass
class _Kernel:
    function: Function
    types: list[ttir.Type]
    batch: int
    written: set[int] | None


@dataclass
class Outcome:
    programs_run: int = 0
    stopped_at: ttir.Place | None = None
    """Where programs of a sample waited in vain."""


_kernels: weakref.WeakKeyDictionary[Specialization, _Kernel] = weakref.WeakKeyDictionary()


def run(
    launch: Launch,
    report: Callable[[Finding], None],
    sample: int | None = None,
    memory: Memory | None = None,
) -> Outcome:
    """Run all the programs, or `sample` of them from the first to the last."""
    kernel, total = _prepared(launch.kernel), math.prod(launch.grid)
    count = min(total, sample or total)
    state = LaunchState(launch.kernel.name, launch.grid, memory or Memory(), report)
    first, target = kernel.function.blocks[0], launch.target

    # Programs that wait for each other must not outnumber those that the GPU holds at once.
    batch = min(kernel.batch, target.multiprocessors) if kernel.function.polls else kernel.batch

    outcome = Outcome()

    def finish(group: Group) -> None:
        outcome.programs_run += len(group.programs)

    def batches(arguments: dict[int, Array]) -> Iterator[Group]:
        for start in range(0, count, batch):
            programs = np.arange(start, min(start + batch, count))
            if count < total:
                programs = np.array([i * (total - 1) // (count - 1) for i in programs.tolist()])
            yield Group(state, first, programs, dict(arguments))

    resident = target.multiprocessors * max(target.threads_per_multiprocessor // launch.threads, 1)
    with torch._C.DisableTorchFunction(), np.errstate(all="ignore"):
        named = zip(launch.parameters, kernel.types, strict=True)
        arguments = [_argument(name, value, kind, state.memory) for (name, value), kind in named]
        pending = batches(dict(zip(first.parameters, arguments, strict=True)))
        try:
            Scheduler(finish).run(pending, resident)
        except DeadlockError as stuck:
            if count == total:  # In a sample, they may be waiting for programs that were left out.
                raise state.error(stuck.place, _never_ends(stuck, state, pending)) from None
            outcome.stopped_at = stuck.place
    return outcome


def written_arguments(launch: Launch) -> set[str]:
    """The names of those that the kernel may write to."""
    written = None if launch.kernel.is_gluon else _prepared(launch.kernel).written
    names = [name for name, _ in launch.parameters]
    return set(names) if written is None else {names[place] for place in written}


def _never_ends(stuck: DeadlockError, state: LaunchState, pending: Iterator[Group]) -> str:
    message = (
        f"program {state.coordinates(stuck.programs.min())} waits for ever: nothing that could "
        f"end this loop changes, in {PATIENCE:,} turns of every program that is running."
    )
    if next(pending, None):
        message += " The other programs cannot start, since these fill the GPU."
    return message


def _prepared(kernel: Specialization) -> _Kernel:
    if kernel not in _kernels:
        place = ttir.Place(*kernel.defined_at)
        if kernel.is_gluon:
            raise EmulationError(f"{place}: {kernel.name} is a Gluon kernel, which has no TTIR.")
        functions = ttir.parse(kernel.ttir, TRITON_FOLDER, place)
        region = ttir.entry(functions).regions[0]
        function = lower(region, functions)
        operations = [operation for each in functions.values() for operation in each.walk()]
        _kernels[kernel] = _Kernel(
            function,
            region[0].types,
            _batch_size(function, operations),
            written_parameters(function, operations),
        )
    return _kernels[kernel]


def _batch_size(function: Function, operations: list[ttir.Operation]) -> int:
    types = {
        value: kind
        for op in operations
        for value, kind in zip(
            op.operands + op.results, op.operand_types + op.result_types, strict=True
        )
    }
    sizes = {
        value: kind.size * DTYPES.get(kind.element, DTYPES["i64"]).itemsize
        for value, kind in types.items()
    }
    peak = 1
    for block in function.blocks:
        held = sum(sizes.get(value, 0) for value in (*block.live, *block.parameters))
        for step in block.steps:
            held += sum(sizes.get(value, 0) for value in step.results)
            peak = max(peak, held)
            held -= sum(sizes.get(value, 0) for value in step.last_uses)
    largest = max((kind.size for kind in types.values()), default=1)
    return max(min(_BATCH_ELEMENTS // largest, _BATCH_BYTES // peak), 1)


def _argument(name: str, value: Any, kind: ttir.Type, memory: Memory) -> Array:
    if kind.element == "ptr":
        return np.array([_pointer(name, value, memory)], np.int64)
    if is_float(kind.element):
        return encode(np.array([float(value)]), kind.element)
    return np.array([operator.index(value) % 2**64], np.uint64).astype(DTYPES[kind.element])


def _pointer(name: str, value: Any, memory: Memory) -> int:
    if (tensor := tensor_behind(value)) is None:
        address = value.data_ptr() if hasattr(value, "data_ptr") else value or 0
        return memory.add(name, operator.index(address))
    if tensor.is_meta:
        raise ValueError(f"{name} is a meta tensor, which holds no values; pass a real one.")
    if not tensor.is_cpu:
        raise ValueError(f"{name} is on a real GPU ({tensor.device}); make it while emulating.")
    storage = tensor.untyped_storage()
    if storage.device.type != "cpu" or (storage.nbytes() and not storage.data_ptr()):
        raise ValueError(f"{name} is a {type(tensor).__name__} without memory; pass a real tensor.")
    return memory.add(name, value.data_ptr() or storage.data_ptr(), storage)
