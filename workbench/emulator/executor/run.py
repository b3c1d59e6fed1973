"""Run one launch: bind its arguments, and hand its programs to the scheduler in batches."""

import math
import operator
from functools import partial
from typing import Any

import numpy as np
import torch

from workbench.emulator.executor.flow import Function
from workbench.emulator.executor.kernel import prepared
from workbench.emulator.executor.orders import Order
from workbench.emulator.executor.scheduler import PATIENCE, DeadlockError, Group, Scheduler
from workbench.emulator.executor.threads import read_threads
from workbench.emulator.findings import Findings
from workbench.emulator.ir import Type
from workbench.emulator.ir.floats import encode_argument, is_float
from workbench.emulator.ir.values import DTYPES, Array
from workbench.emulator.memory.ordering import Ordering
from workbench.emulator.memory.regions import Memory
from workbench.emulator.memory.state import LaunchState
from workbench.emulator.memory.threads import Clocks
from workbench.emulator.options import Options
from workbench.tensors import storage_of, tensor_behind
from workbench.triton_support.launch import Launch

_CPU = torch.device("cpu")


def run(
    launch: Launch,
    options: Options,
    memory: Memory,
    findings: Findings,
    function: Function | None = None,
) -> LaunchState:
    """`function` is a copy of the kernel's own with more steps in it, to run in its place."""
    kernel, total, target = prepared(launch.kernel), math.prod(launch.grid), launch.target
    count, first = min(total, options.programs or total), (function or kernel.function).blocks[0]
    state = LaunchState(
        launch.kernel.name,
        launch.grid,
        target,
        kernel.sites,
        memory,
        Ordering(total),
        Clocks(total),
        findings,
        options,
        np.random.default_rng(options.seed) if options.shuffles else None,
    )
    # Programs that wait for each other must not outnumber those that the GPU holds at once.
    waits = kernel.function.polls
    each = launch.kernel.occupancy.programs if waits else target.programs_per_multiprocessor
    resident = target.multiprocessors * max(each, 1)
    batch = min(kernel.batch, target.multiprocessors) if waits else kernel.batch
    order = Order(total, count, batch, resident, state.random)

    def start(arguments: dict[int, Array], room: int) -> Group | None:
        if not order.has_more:
            return None
        return Group(state, order.take(room if waits else batch), {}, first, dict(arguments))

    def finish(group: Group) -> None:
        state.programs_run += len(group.programs)

    with torch._C.DisableTorchFunction(), np.errstate(all="ignore"):
        types = kernel.module.entry.regions[0][0].types
        named = enumerate(zip(launch.parameters, types, strict=True))
        arguments = [
            _argument(*pair, kind, position, state.memory) for position, (pair, kind) in named
        ]
        state.memory.prepare(kernel.plans)
        if memory.has_details:
            if "threads" not in kernel.memo:
                kernel.memo["threads"] = read_threads(launch.kernel, kernel.module, state.site_list)
            state.threads = kernel.memo["threads"]
        values = dict(zip(first.parameters, arguments, strict=True))
        try:
            Scheduler(finish).run(partial(start, values), resident)
        except DeadlockError as stuck:
            if count == total:  # In a sample, they may be waiting for programs that were left out.
                raise state.error(stuck.location, _never_ends(stuck, state, order)) from None
            state.stopped_at = stuck.location
    return state


def written_arguments(launch: Launch) -> set[str]:
    """The names of the arguments that the kernel may write to."""
    names = [name for name, _ in launch.parameters]
    if launch.kernel.why_it_cannot_run:
        return set(names)
    sites = [site for site in prepared(launch.kernel).sites.values() if site.writes]
    return {name for i, name in enumerate(names) if any(site.may_reach(i) for site in sites)}


def _never_ends(stuck: DeadlockError, state: LaunchState, order: Order) -> str:
    message = (
        f"program {state.coordinates(stuck.programs.min())} waits for ever: nothing that could "
        f"end this loop changes, in {PATIENCE:,} iterations of every program that is running."
    )
    if order.has_more:
        message += " The other programs cannot start, since these fill the GPU."
    return "\n".join([message, *map(repr, state.findings.errors)])


def _argument(name: str, value: Any, kind: Type, position: int, memory: Memory) -> Array:
    if kind.element == "ptr":
        return np.array([_pointer(name, value, position, memory)], np.int64)
    if is_float(kind.element):
        return encode_argument(float(value), kind.element)
    return np.array([operator.index(value) % 2**64], np.uint64).astype(DTYPES[kind.element])


def _pointer(name: str, value: Any, position: int, memory: Memory) -> int:
    tensor = tensor_behind(value)
    if memory.is_blank and (tensor is None or storage_of(tensor) not in memory.known):
        return memory.add(name, 0)
    if tensor is None:
        address = value.data_ptr() if hasattr(value, "data_ptr") else value or 0
        return memory.add(name, operator.index(address), position=position)
    if tensor.is_meta:
        raise ValueError(f"{name} is a meta tensor, which holds no values; pass a real one.")
    if not tensor.is_cpu:
        raise ValueError(f"{name} is on a real GPU ({tensor.device}); make it while emulating.")
    storage = tensor.untyped_storage()
    if storage.device != _CPU or (storage.nbytes() and not storage.data_ptr()):
        raise ValueError(f"{name} is a {type(tensor).__name__} without memory; pass a real tensor.")
    return memory.add(name, value.data_ptr() or storage.data_ptr(), tensor, position)
