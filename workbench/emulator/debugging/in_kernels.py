"""Follow infs and NaNs through a kernel.

A copy of its function gets one more value beside each float, with the keys, and one more step after
each operation, which passes them on by the rule that the operation has for taints. The scheduler
then carries the keys through loops and branches like any value, and needs to know nothing of them.

`tl.sort`, `tl.flip` and many casts work on a float's bits, so integers that are made of those have
keys too.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from workbench.emulator.debugging.events import Events
from workbench.emulator.debugging.in_memory import InMemory, Keys, Operands
from workbench.emulator.debugging.ledger import (
    CONSTANT,
    Keyed,
    classes_of,
    clean,
    is_meant,
    passed_on,
)
from workbench.emulator.debugging.shadows import Shadows
from workbench.emulator.executor.dataflow import handovers, reachable
from workbench.emulator.executor.flow import Function, Step
from workbench.emulator.executor.kernel import Kernel
from workbench.emulator.ir import Operation
from workbench.emulator.ir.floats import decode, is_float
from workbench.emulator.ir.values import Array
from workbench.emulator.memory.state import Batch
from workbench.emulator.operations import DEFINITIONS, role_of
from workbench.emulator.operations.taint_rules import Taints, worst

_KEYS = 1 << 40  # Added to a value's number, this gives that of its keys.


class InKernels:
    def __init__(self, events: Events, shadows: Shadows) -> None:
        self._events, self._memory = events, InMemory(events, shadows)
        self._functions: dict[Kernel, Function] = {}

    def following(self, kernel: Kernel) -> Function:
        if kernel not in self._functions:
            elements = _with_keys(kernel)
            given = [x for x in kernel.function.blocks[0].parameters if x in elements]
            self._functions[kernel] = kernel.function.rewritten(
                partial(self._steps, elements),
                beside={x: x + _KEYS for x in elements},
                first=[_stated(x, elements[x]) for x in given],
            )
        return self._functions[kernel]

    def _steps(self, elements: dict[int, str], step: Step) -> Iterator[Step]:
        yield step
        op, made = step.op, [x for x in step.results if x in elements]
        if op is None or op.name == "arith.constant":
            yield from (_stated(x, elements[x]) for x in made)
            return
        role, after = role_of(op), partial(_after, step, elements)
        if role.reads and role.writes:
            if made or not elements.keys().isdisjoint(step.operands):
                yield after(partial(self._memory.update, op), op.results[0])
        elif role.writes and not elements.keys().isdisjoint(step.operands):
            yield after(partial(self._memory.store, op), None)
        elif role.reads and made:
            yield after(partial(self._memory.load, op), made[0])
        else:
            for x in made:
                computed = after(partial(self._compute, step, step.results.index(x)), x)
                if is_float(elements[x]):
                    computed.function = _unless_finite(computed.function, elements[x])
                yield computed

    def _compute(
        self, step: Step, position: int, batch: Batch, values: Operands, keyed: Keys, result: Array
    ) -> Array:
        op = step.op
        assert op is not None
        taint, element = DEFINITIONS[op.name].taint, op.result_types[position].element
        taint = _within_a_run if op.name == "asm.compute" else taint

        def rule(keys: list[Array | None]) -> Any:
            found = taint(op, step.function, values, keys) if taint else None
            return found[position] if isinstance(found, tuple) else found

        if not is_float(element):
            found = rule([x and x.keys for x in keyed]) if any(keyed) else None
            return clean(result.ndim) if found is None else found.astype(np.int64)
        make = partial(self._events.computed, op, batch, values)
        alike = _meant_first if op.name == "arith.addf" else None
        return passed_on(classes_of(decode(result, element)), keyed, rule, make, alike)


def _with_keys(kernel: Kernel) -> dict[int, str]:
    """The element type of each value that has keys."""
    operations = kernel.module.operations
    blocks = [block for op in operations for region in op.regions for block in region]
    typed = [(op.results, op.result_types) for op in operations]
    typed += [(block.parameters, block.types) for block in blocks]
    elements = {x: kind.element for xs, types in typed for x, kind in zip(xs, types, strict=True)}
    floats = {x for x, element in elements.items() if is_float(element)}
    integers = {x for x, element in elements.items() if element[0] == "i" and element != "i1"}

    neighbours: dict[int, list[int]] = defaultdict(list)
    for parameter, argument in handovers(kernel.function):
        if {parameter, argument} <= integers:
            neighbours[argument].append(parameter)
            neighbours[parameter].append(argument)
    for op in (op for op in operations if op.name in DEFINITIONS and not any(role_of(op))):
        is_cast = op.name.endswith("bitcast")
        for operand in (x for x in op.operands if x in integers or is_cast):
            neighbours[operand] += integers.intersection(op.results)
    return {x: elements[x] for x in reachable(floats, neighbours)}


def _after(
    step: Step, elements: dict[int, str], follow: Callable[..., Any], result: int | None
) -> Step:
    """A step that calls `follow` with the batch, the operands, their keys and the result."""
    count = len(step.operands)
    places = {i: elements[x] for i, x in enumerate(step.operands) if x in elements}

    def run(batch: Batch, *values: Array) -> Any:
        keyed: list[Keyed | None] = [None] * count
        for (i, element), keys in zip(places.items(), values[count:], strict=False):
            if keys.any():
                classes = classes_of(decode(values[i], element)) if is_float(element) else None
                keyed[i] = Keyed(classes, keys)
        return follow(batch, values[:count], keyed, *values[count + len(places) :])

    results = [] if result is None else [result]
    operands = [*step.operands, *(step.operands[i] + _KEYS for i in places), *results]
    return Step(run, operands, [x + _KEYS for x in results], effect=True)


def _stated(value: int, element: str) -> Step:
    """A step that gives keys to a constant, or to a scalar argument."""
    return Step(
        lambda x: ~np.isfinite(decode(x, element)) * np.int64(CONSTANT), [value], [value + _KEYS]
    )


def _unless_finite(follow: Callable[..., Array], element: str) -> Callable[..., Array]:
    def run(batch: Batch, *values: Array) -> Array:
        is_finite = np.isfinite(decode(values[-1], element)).all()
        return clean(values[-1].ndim) if is_finite else follow(batch, *values)

    return run


def _within_a_run(_op: Operation, _function: Any, _values: Operands, keys: Taints) -> Any:
    """Inline assembly's rule for taints tries each cause in turn, and keys are too many."""
    return worst([None if each is None else each.max(-1, keepdims=True) for each in keys])


def _meant_first(keys: list[Array | None]) -> Any:
    """A sum with an inf that is meant would be one anyway, as in `row_max + log(0)`."""
    found = worst(keys)
    for each in keys:
        found = found if each is None else np.where(is_meant(each), each, found)
    return found
