"""Follow values that must not be used, and report those that are.

Reading past a mask, reading unwritten memory, dividing by zero and wrapping round are all harmless
in an element that is then thrown away. So such an element is only tainted. A taint is an array
beside the value, with the number of its cause in each bad element and 0 elsewhere; most values have
none. It is reported, at its cause, when it reaches a store, an address or a branch.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from workbench.emulator.executor.dataflow import handovers, reachable
from workbench.emulator.executor.flow import Function, Step
from workbench.emulator.ir import Operation
from workbench.emulator.ir.separable import Value, dense
from workbench.emulator.ir.values import Array
from workbench.emulator.memory.state import Batch
from workbench.emulator.memory.taints import OVERFLOW, kind_of
from workbench.emulator.operations import DEFINITIONS
from workbench.emulator.operations.separably import magnitude
from workbench.emulator.operations.taint_rules import Taints, Values, worst
from workbench.triton_support.specialization import Specialization

Cause = Callable[..., Array | None]


def instrument(function: Function, kernel: Specialization) -> None:
    """Give each step the functions that make its result's taint, and that pass on its operands'."""
    steps = [step for block in function.blocks for step in block.steps]
    in_addresses = _values_in_addresses(function, steps)
    for step in steps:
        if step.op:
            step.passes_taint = _rule(step, step.op)
            step.makes_taint = _cause(step.op, kernel, not in_addresses.isdisjoint(step.results))
        elif step.results:
            step.passes_taint = lambda _batch, _values, taints: worst(taints)


def _values_in_addresses(function: Function, steps: list[Step]) -> set[int]:
    sources: dict[int, list[int]] = defaultdict(list)
    for parameter, argument in handovers(function):
        sources[parameter].append(argument)
    offsets = []
    for step in steps:
        if step.op and (definition := DEFINITIONS[step.op.name]).keeps_overflow:
            sources.update(dict.fromkeys(step.results, step.operands))
            offsets += step.operands[-1:] * definition.makes_address
    return reachable(offsets, sources)


def _rule(step: Step, op: Operation) -> Callable[..., Any] | None:
    definition = DEFINITIONS[op.name]
    if (rule := definition.taint) is None or not op.results:
        return None

    def passes(batch: Batch, values: Values, taints: Taints) -> Any:
        if batch.launch.taints.has_overflow and not definition.keeps_overflow:
            taints = [None if t is None else t * (kind_of(t) != OVERFLOW) for t in taints]
        return rule(op, step.function, values, taints)

    return passes


def _cause(op: Operation, kernel: Specialization, is_in_address: bool) -> Cause | None:
    definition, causes = DEFINITIONS[op.name], list[Cause]()
    if definition.exact and is_in_address and op.result_types[0].element == "i32":
        causes.append(partial(_overflow, op, definition.exact))
    if definition.undefined:
        causes.append(partial(_undefined, op, partial(definition.undefined, op, kernel)))
    if len(causes) < 2:
        return causes[0] if causes else None
    return lambda *arguments: worst([cause(*arguments) for cause in causes])


def _overflow(op: Operation, exact: Callable[..., Any], batch: Batch, *xs: Value) -> Array | None:
    sizes = list(map(magnitude, xs))
    if max(sum(sizes), exact(*sizes)) < 2**31:
        return None
    results = exact(*(dense(x).astype(np.int64) for x in xs))
    if not (wraps := (results < -(2**31)) | (results >= 2**31)).any():
        return None
    message = f"an int32 comes to {results[wraps][0]:,} and wraps round"
    return batch.launch.taints.mark(wraps, "int32_overflow", op.location, message)


def _undefined(
    op: Operation, find: Callable[..., tuple[Array, str]], batch: Batch, *operands: Array
) -> Array | None:
    bad, message = find(*operands)
    kind = DEFINITIONS[op.name].undefined_kind
    return batch.launch.taints.mark(bad, kind, op.location, message) if bad.any() else None
