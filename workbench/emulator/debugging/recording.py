"""Record the variables of one program of each launch, in bounded memory.

The kernel with its assignments marked is not quite the compiled one: a value that is looked at
cannot be fused away. So it runs apart, just before the launch, and all that it writes is undone.
"""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from workbench.emulator.debugging.wording import dtype_name
from workbench.emulator.executor.flow import BasicBlock, Edge, Function, Step
from workbench.emulator.executor.kernel import prepared
from workbench.emulator.executor.run import run
from workbench.emulator.findings import EmulationError, Findings
from workbench.emulator.ir import Type
from workbench.emulator.ir.floats import decode, is_float
from workbench.emulator.ir.values import DTYPES, Array, as_unsigned
from workbench.emulator.memory.regions import Memory
from workbench.emulator.memory.snapshots import Snapshot
from workbench.emulator.memory.state import Batch
from workbench.emulator.options import Options
from workbench.triton_support.launch import Launch
from workbench.triton_support.specialization import Specialization
from workbench.triton_support.variables import Assignment, Marked, marked

_VALUE_BYTES = 512  # What Python needs to keep a value, beside its elements.
_IS_CHOSEN = 1 << 40  # The number of a value that no kernel has.
_marked: weakref.WeakKeyDictionary[Specialization, Marked | None] = weakref.WeakKeyDictionary()


class Visit(NamedTuple):
    """A launch, with the program that was recorded of it, or None."""

    number: int
    kernel: str
    grid: tuple[int, int, int]
    config: str | None
    program: tuple[int, ...] | None


class Value(NamedTuple):
    """What one assignment gave a variable, once."""

    time: int
    visit: Visit
    assignment: Assignment
    iteration: int
    """How often the line had run before, in this launch."""
    ordinal: int
    """The same, through all the launches."""
    kind: Type
    dtype: str
    """torch's name for it. A pointer's names its argument too, as in `x_ptr + int64`."""
    data: Array
    """An axis along which it does not change may have length 1."""

    def numbers(self) -> Array:
        element = self.kind.element
        data = decode(self.data, element) if is_float(element) else self.data
        return np.broadcast_to(data, self.kind.shape)

    def tensor(self) -> torch.Tensor:
        with torch._C.DisableTorchFunction():
            bits = torch.from_numpy(np.broadcast_to(self.data, self.kind.shape).copy())
            return bits.view(getattr(torch, self.dtype.rpartition(" ")[2]))


@dataclass
class History:
    """The values that one line of one kernel has given one variable."""

    values: list[Value] = field(default_factory=list)
    count: int = 0
    """With those that were dropped."""
    iterations: int = 0
    launch: int = -1
    firsts: dict[str, int] = field(default_factory=dict)
    """The ordinals of the first value with an inf and the first with a NaN, which stay."""


class Recorder:
    """`choose` takes a launch's number, kernel and grid, and gives a program in it, or None."""

    def __init__(
        self, choose: Callable[[int, str, tuple[int, ...]], tuple[int, ...] | None], max_bytes: int
    ) -> None:
        self._choose, self._max_bytes, self._limit = choose, max_bytes, max_bytes
        self._bytes = self._time = 0
        self.visits: list[Visit] = []
        self.histories: dict[tuple[str, Assignment], History] = {}
        """By the kernel's name and the assignment, in the order first computed."""
        self.notes: list[str] = []

    def record(self, launch: Launch, options: Options) -> None:
        number, name = len(self.visits), launch.kernel.name
        program = self._choose(number, name, launch.grid)
        visit = Visit(number, name, launch.grid, launch.config and str(launch.config), program)
        self.visits.append(visit)
        if program is None:
            return
        if launch.kernel not in _marked:
            _marked[launch.kernel] = marked(launch.kernel)
        if (twin := _marked[launch.kernel]) is None:
            self.notes.append(f"{name} was given as IR, which has no variables.")
            return
        real, kernel = prepared(launch.kernel), prepared(twin.kernel)
        kernel.batch, kernel.memo["threads"] = real.batch, None  # The launch itself checks races.
        chosen = int(np.ravel_multi_index(program, launch.grid, order="F"))
        function = kernel.function.rewritten(partial(self._steps, twin, visit, chosen))
        if not (real.order_matters or real.function.polls):  # No program needs another's work.
            function = _only(chosen, function)
        before, quiet = Snapshot(), replace(options, prints=False)
        try:
            memory = Memory(snapshots=[before])
            run(replace(launch, kernel=twin.kernel), quiet, memory, Findings(), function)
        except EmulationError as error:  # It may be in code that the compiler would have dropped.
            self.notes.append(f"The record of launch {number} ends early: {error}")
        finally:
            before.restore()

    def _steps(self, twin: Marked, visit: Visit, chosen: int, step: Step) -> Iterator[Step]:
        op = step.op
        if not (op and (assignment := twin.assignments.get(op.attributes.get("prefix", "")))):
            yield step
            return
        kind = op.operand_types[0]

        def keep(batch: Batch, value: Array) -> None:
            if len(rows := (batch.programs == chosen).nonzero()[0]):
                data = np.array(value[min(rows[0], len(value) - 1)])
                self._keep(visit, assignment, kind, *_readable(data, kind, assignment, batch))

        if kind.element in DTYPES:
            yield Step(keep, step.operands, [], effect=True)

    def _keep(
        self, visit: Visit, assignment: Assignment, kind: Type, dtype: str, data: Array
    ) -> None:
        if (history := self.histories.get(key := (visit.kernel, assignment))) is None:
            history = self.histories[key] = History()
        if history.launch != visit.number:
            history.launch, history.iterations = visit.number, 0
        counts = history.iterations, history.count
        history.values.append(Value(self._time, visit, assignment, *counts, kind, dtype, data))
        if is_float(kind.element) and not np.isfinite(numbers := decode(data, kind.element)).all():
            history.firsts.setdefault("nan" if np.isnan(numbers).any() else "inf", history.count)
        history.iterations, history.count = history.iterations + 1, history.count + 1
        self._time, self._bytes = self._time + 1, self._bytes + _size(history.values[-1])
        if self._bytes > self._limit:
            self._make_room()

    def _make_room(self) -> None:
        """Drop the middle of the longest histories, until a quarter of the room is free."""
        histories = self.histories.values()
        ends = max(len(history.values) for history in histories) // 2
        while self._bytes > self._max_bytes * 3 // 4 and ends > 1:
            ends = ends * 3 // 4
            for history in (x for x in histories if len(x.values) > 2 * ends):
                middle = history.values[ends:-ends]
                kept = [x for x in middle if x.ordinal in history.firsts.values()]
                history.values[ends:-ends] = kept
                self._bytes -= sum(map(_size, middle)) - sum(map(_size, kept))
        self._limit = max(self._max_bytes, self._bytes * 4 // 3)


def _size(value: Value) -> int:
    """It counts the whole tile, which is what a user gets back."""
    return value.kind.bytes + _VALUE_BYTES


def _readable(data: Array, kind: Type, assignment: Assignment, batch: Batch) -> tuple[str, Array]:
    """A pointer becomes its distance in elements from the argument that it came from."""
    if kind.element == "ptr":
        numbers, offsets = batch.launch.memory.locate(data)
        names = {batch.launch.memory.regions[x].name or "0" for x in np.unique(numbers).tolist()}
        width = DTYPES.get(str(kind.pointee), DTYPES["i8"]).itemsize
        return f"{' or '.join(sorted(names))} + int64", np.asarray(offsets // width)
    if assignment.is_unsigned and kind.element != "i1":
        return f"u{dtype_name(kind.element)}", as_unsigned(data)
    return dtype_name(kind.element), data


def _only(program: int, function: Function) -> Function:
    """Have the other programs return at once."""
    first, *_, last = function.blocks
    test = Step(lambda batch: batch.programs == program, [], [_IS_CHOSEN], effect=True)
    edges = [Edge(first, first.parameters), Edge(last, [])]
    return Function([BasicBlock(first.parameters, [test], _IS_CHOSEN, edges), *function.blocks])
