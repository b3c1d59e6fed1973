"""Run programs in lockstep, as a GPU runs the threads of a warp.

A group of programs shares a place in the code. It splits at a branch on which they differ. The
group that is furthest behind runs next, so the parts meet again where the branches do, and merge.

A group in a `while` loop may be waiting for another, so it steps aside: at every iteration if
the loop polls, and now and then otherwise. When all have, a round ends. Rounds that repeat mean a
deadlock.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.emulator.executor.flow import BasicBlock, Edge, Function, Step, Watch
from workbench.emulator.ir import Location
from workbench.emulator.ir.separable import Separable, dense
from workbench.emulator.ir.values import Array, common_shape
from workbench.emulator.memory.state import Batch

PATIENCE = 10_000
"""Waiting loops count as endless after this many iterations in which nothing changes."""
_ITERATIONS_BEFORE_YIELDING = 256
_ROUNDS_BEFORE_MORE_PROGRAMS = 16


@dataclass(slots=True)
class Group(Batch):
    """A batch, with its place in the code and its values."""

    block: BasicBlock
    values: dict[int, Array]
    elements: Array | None = None
    """In a combiner, this says which element each of its results belongs to."""


class DeadlockError(Exception):
    def __init__(self, location: Location, programs: Array) -> None:
        self.location, self.programs = location, programs


class Scheduler:
    def __init__(self, finish: Callable[[Group], object] = lambda group: None) -> None:
        self._finish = finish
        self._ready: list[Group] = []
        self._waiting: list[tuple[Group, Watch]] = []
        self._watched: list[bytes] = []  # In this round.
        self._iterations = 0  # Since a group last stepped aside.
        # These three are since a group last left its loops.
        self._states: set[int] = set()
        self._rounds = self._idle_iterations = 0

    def run(self, start: Callable[[int], Group | None], resident: int) -> None:
        """Run the groups that `start` gives. It is told for how many programs there is room."""
        while True:
            while self._ready:
                self._advance(self._hindmost())
            room = resident - sum(len(group.programs) for group, _ in self._waiting)
            wanted = not self._waiting or self._end_round()
            if wanted and room > 0 and (batch := start(room)):
                self._ready.append(batch)
                self._note_progress()
            elif not self._waiting:
                return
            elif self._idle_iterations > PATIENCE:
                group, watch = self._waiting[0]
                raise DeadlockError(watch.location, group.programs)
            self._ready += [group for group, _ in self._waiting]
            self._waiting = []

    def _end_round(self) -> bool:
        """Whether the groups seem to wait for programs that have not started."""
        state, self._watched = hash(tuple(self._watched)), []
        self._rounds += 1
        if state in self._states:
            return True
        self._states = {state} if len(self._states) > PATIENCE else self._states
        self._states.add(state)
        self._idle_iterations = 0
        polls = any(watch.polls for _, watch in self._waiting)
        return polls and self._rounds > _ROUNDS_BEFORE_MORE_PROGRAMS

    def _hindmost(self) -> Group:
        if len(self._ready) == 1:
            return self._ready.pop()
        block = min((group.block for group in self._ready), key=lambda block: block.order)
        groups = [group for group in self._ready if group.block is block]
        self._ready = [group for group in self._ready if group.block is not block]
        return groups[0] if len(groups) == 1 else _merged(groups)

    def _advance(self, group: Group) -> None:
        """Run a group until it ends, splits, waits or catches up with another."""
        next_group = min((other.block.order for other in self._ready), default=np.inf)
        while (block := group.block).edges:
            if block.follows_loops:
                self._note_progress()
            run_steps(block, group)
            group.launch.visits[block] += len(group.programs)
            edge = block.edges[0]
            if block.condition is not None:
                taken = group.values[block.condition]
                if block.condition in group.taints:
                    group.launch.taints.report(
                        group, group.taints[block.condition], "a branch", block.location
                    )
                if not (count := np.count_nonzero(taken)):
                    edge = block.edges[1]
                elif count < len(taken):
                    self._ready += [_part(group, edge, taken), _part(group, block.edges[1], ~taken)]
                    return
            waits = edge.watch is not None and self._steps_aside(group, edge.watch)
            group.block, group.values = edge.target, _passed(group.values, edge)
            if group.taints:
                group.taints = _passed_taints(group.taints, edge)
            if waits:
                return
            if edge.target.order >= next_group:
                self._ready.append(group)
                return
        self._note_progress()
        self._finish(group)

    def _steps_aside(self, group: Group, watch: Watch) -> bool:
        self._iterations += 1
        self._idle_iterations += 1
        if not watch.polls and self._iterations < _ITERATIONS_BEFORE_YIELDING:
            return False
        self._iterations = 0
        self._watched.append(group.programs.tobytes())
        self._watched += [dense(group.values[value]).tobytes() for value in watch.values]
        self._waiting.append((group, watch))
        return True

    def _note_progress(self) -> None:
        self._states.clear()
        self._rounds = self._idle_iterations = 0


def run_steps(block: BasicBlock, group: Group) -> None:
    values, taints, value_of = group.values, group.taints, group.values.__getitem__
    for step in block.steps:
        operands = [*map(value_of, step.operands)]
        if not step.takes_separable and Separable in map(type, operands):
            operands = list(map(dense, operands))
        if taints or step.makes_taint:
            _track_taint(step, group, operands)
        result = step.function(group, *operands) if step.effect else step.function(*operands)
        if len(step.results) == 1:
            values[step.results[0]] = result
        elif step.results:
            values.update(zip(step.results, result, strict=True))
        for dead in step.last_uses:
            del values[dead]
            if taints:
                taints.pop(dead, None)


def _track_taint(step: Step, group: Group, operands: list[Array]) -> None:
    taint = None
    if step.passes_taint and not group.taints.keys().isdisjoint(step.operands):
        given = [group.taints.get(x) for x in step.operands]
        taint = step.passes_taint(group, list(map(dense, operands)), given)
        if not step.makes_taint and len(step.results) == 1 and any(taint is x for x in given):
            group.taints[step.results[0]] = taint  # It is known not to be empty.
            return
    if step.makes_taint and (new := step.makes_taint(group, *operands)) is not None:
        taint = new if taint is None else np.maximum(taint, new)
    if taint is not None:
        each = taint if isinstance(taint, tuple) else (taint,) * len(step.results)
        group.taints.update((x, t) for x, t in zip(step.results, each, strict=True) if t.any())


class Combiner:
    """A function of scalars that an operation applies to its elements, as a reduction does."""

    def __init__(self, function: Function) -> None:
        self._first = function.blocks[0]
        self.captured, self.is_plain = function.captured, function.is_plain

    def __call__(
        self, batch: Batch, arguments: Sequence[Array], captured: Sequence[Array]
    ) -> list[Array]:
        first, shape = self._first, common_shape(arguments)
        to_tile = (slice(None), *[None] * (len(shape) - 1))
        values = {name: x[to_tile] for name, x in zip(self.captured, captured, strict=True)}
        values.update(zip(first.parameters, arguments, strict=True))
        if self.is_plain:
            run_steps(first, Group(batch.launch, batch.programs, {}, first, values))
            results = [values[result] for result in first.edges[0].arguments]
            shape = np.broadcast_shapes(shape, *(result.shape for result in results))
            return [np.broadcast_to(result, shape) for result in results]

        # With branches, each element runs as if it were a program.
        shape = (len(batch.programs), *shape[1:])
        values = {name: np.broadcast_to(value, shape).ravel() for name, value in values.items()}
        programs = np.broadcast_to(batch.programs[to_tile], shape).ravel()
        finished: list[Group] = []
        start = Group(batch.launch, programs, {}, first, values, np.arange(len(programs)))
        pending = iter([start])
        Scheduler(finished.append).run(lambda _room: next(pending, None), len(programs))
        end = _merged(finished)
        assert end.elements is not None
        order = np.argsort(end.elements)
        results = [np.broadcast_to(end.values[name], order.shape) for name in end.block.parameters]
        return [result[order].reshape(shape) for result in results]


def _passed(values: dict[int, Array], edge: Edge) -> dict[int, Array]:
    passed = {name: values[name] for name in edge.target.live}
    for parameter, argument in zip(edge.target.parameters, edge.arguments, strict=True):
        passed[parameter] = values[argument]
    return passed


def _passed_taints(taints: dict[int, Array], edge: Edge) -> dict[int, Array]:
    passed = {name: taint for name, taint in taints.items() if name in edge.target.live}
    pairs = zip(edge.target.parameters, edge.arguments, strict=True)
    return passed | {parameter: taints[x] for parameter, x in pairs if x in taints}


def _part(group: Group, edge: Edge, chosen: Array) -> Group:
    rows = np.flatnonzero(chosen)
    # Neighbours, as on the two sides of a bound, need no copy.
    index = slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] < len(rows) else rows
    values, taints = (
        {name: x[index] if len(x) > 1 else x for name, x in arrays.items()}
        for arrays in (_passed(group.values, edge), _passed_taints(group.taints, edge))
    )
    elements = None if group.elements is None else group.elements[index]
    return Group(group.launch, group.programs[index], taints, edge.target, values, elements)


def _merged(groups: list[Group]) -> Group:
    first, sizes = groups[0], [len(group.programs) for group in groups]
    values = {name: _joined([g.values[name] for g in groups], sizes) for name in first.values}
    taints = {}
    for name, taint in (item for group in groups for item in group.taints.items()):
        clean = np.zeros((1,) * taint.ndim, taint.dtype)
        taints[name] = _joined([group.taints.get(name, clean) for group in groups], sizes)
    programs = np.concatenate([group.programs for group in groups])
    elements = None if first.elements is None else np.hstack([group.elements for group in groups])  # type: ignore[misc]
    return Group(first.launch, programs, taints, first.block, values, elements)


def _joined(parts: list[Any], sizes: list[int]) -> Any:
    if len(parts[0]) == 1 and all(part is parts[0] for part in parts):
        return parts[0]
    if all(isinstance(part, Separable) for part in parts):
        heads, tails = zip(*((part.head, part.tail) for part in parts), strict=True)
        shape = sum(sizes), *common_shape(parts)[1:]
        return Separable(_joined(list(heads), sizes), _joined(list(tails), sizes), shape)
    parts = list(map(dense, parts))
    whole, start = np.empty((sum(sizes), *common_shape(parts)[1:]), parts[0].dtype), 0
    for part, size in zip(parts, sizes, strict=True):
        whole[start : start + size], start = part, start + size
    return whole
