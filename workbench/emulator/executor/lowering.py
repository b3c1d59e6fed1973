"""Turn TTIR's loops, branches and calls into basic blocks, and its other operations into steps."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from workbench.emulator.executor.barriers import EXCHANGES
from workbench.emulator.executor.dataflow import base_pointers, reachable
from workbench.emulator.executor.flow import BasicBlock, Edge, Function, Step, Watch
from workbench.emulator.executor.hints import hint_steps
from workbench.emulator.executor.scheduler import Combiner, DeadlockError, Group
from workbench.emulator.ir import Block, Location, Module, Operation
from workbench.emulator.ir.values import DTYPES, Array, as_unsigned
from workbench.emulator.operations import DEFINITIONS, UnsupportedError, role_of
from workbench.emulator.operations.separably import with_shortcut
from workbench.triton_support.specialization import Specialization

_POLLS_BEFORE_A_TIMEOUT = 1000


def lower(module: Module, kernel: Specialization) -> Function:
    return _Lowering(kernel, module.functions, count(-1, -1)).function(module.entry.regions[0])


def _step(op: Operation, kernel: Specialization, bodies: list[Combiner]) -> Step:
    if op.name not in DEFINITIONS:
        return _refusal(op, op.name)
    for kind in (*op.operand_types, *op.result_types):
        if kind.element not in DTYPES:
            return _refusal(op, f"{op.name} on the type {kind.element}")
    definition = DEFINITIONS[op.name]
    try:
        run = definition.build(op, kernel, *bodies)
    except UnsupportedError as what:
        return _refusal(op, str(what))
    captured = [value for body in bodies for value in body.captured]
    step = Step(run, op.operands + captured, op.results, definition.effect, op)
    step.takes_separable = definition.takes_separable
    if definition.separable and op.result_types[0].shape and (cut := definition.separable(op)):
        step.function, step.takes_separable = with_shortcut(cut, run), True
    return step


def _barrier_steps(op: Operation) -> Iterator[Step]:
    """A reduction across warps is a barrier too."""

    def wait(group: Group) -> None:
        if (threads := group.launch.threads) and op in threads.waits:
            group.launch.clocks.pass_barrier(group.programs)

    if op.name in EXCHANGES:
        yield Step(wait, [], [], effect=True)


def _refusal(op: Operation, what: str) -> Step:
    """Make a step that fails if a program reaches it."""

    def refuse(group: Group) -> None:
        raise group.launch.error(op.location, f"the emulator cannot run {what}.")

    return Step(refuse, [], op.results, effect=True)


class _Lowering:
    """`fresh` numbers the values that TTIR has no name for."""

    def __init__(
        self, kernel: Specialization, functions: Mapping[str, Operation], fresh: Iterator[int]
    ) -> None:
        self._kernel, self._functions, self._fresh = kernel, functions, fresh
        self._blocks: list[BasicBlock] = []
        self._open_whiles = 0

    def function(self, region: list[Block]) -> Function:
        ends = [block.operations[-1] for block in region if not block.operations[-1].successors]
        end = BasicBlock([next(self._fresh) for _ in (ends[0].operands if ends else ())])
        self._start(BasicBlock(region[0].parameters))
        self._region(region, end)
        self._start(end)
        return Function(self._blocks)

    def _start(self, block: BasicBlock) -> None:
        self._blocks.append(block)

    def _jump(self, target: BasicBlock, arguments: list[int], watch: Watch | None = None) -> None:
        self._blocks[-1].edges = [Edge(target, arguments, watch)]

    def _enter(self, block: BasicBlock, arguments: list[int]) -> None:
        self._jump(block, arguments)
        self._start(block)

    def _branch(self, location: Location, condition: int, taken: Edge, other: Edge) -> None:
        block = self._blocks[-1]
        block.condition, block.edges, block.location = condition, [taken, other], location

    def _emit(self, function: Callable[..., Any], *operands: int, effect: bool = False) -> int:
        result = next(self._fresh)
        self._blocks[-1].steps.append(Step(function, list(operands), [result], effect))
        return result

    def _region(self, region: list[Block], after: BasicBlock) -> None:
        """Lower a region from the current block on. What it yields or returns goes to `after`."""
        labelled = {block.label: BasicBlock(block.parameters) for block in region[1:]}
        for block in region:
            if block is not region[0]:
                self._start(labelled[block.label])
            end = self._body(block)
            targets = [labelled[label] for label in end.successors]
            if end.name == "cf.cond_br":
                split = 1 + end.integers("operandSegmentSizes")[1]
                taken, other = end.operands[1:split], end.operands[split:]
                self._branch(
                    end.location, end.operands[0], Edge(targets[0], taken), Edge(targets[1], other)
                )
            elif end.successors and end.name != "cf.br":
                self._blocks[-1].steps.append(_refusal(end, end.name))
                self._jump(self._blocks[-1], self._blocks[-1].parameters)
            else:
                self._jump(targets[0] if targets else after, end.operands)

    def _body(self, block: Block) -> Operation:
        """Lower all of a block but its terminator, and return that."""
        control = {
            "scf.if": self._if,
            "scf.for": self._for,
            "scf.while": self._while,
            "tt.call": self._call,
            "tt.atomic_poll": self._poll,
        }
        for operation in block.operations[:-1]:
            if operation.name in control:
                control[operation.name](operation)
                self._blocks[-1].steps += hint_steps(operation)
                continue
            regions = operation.regions if operation.name in DEFINITIONS else []
            inner = partial(_Lowering, self._kernel, self._functions, self._fresh)
            bodies = [Combiner(inner().function(each)) for each in regions]
            self._blocks[-1].steps += (
                _step(operation, self._kernel, bodies),
                *hint_steps(operation),
                *_barrier_steps(operation),
            )
        return block.operations[-1]

    def _if(self, operation: Operation) -> None:
        after = BasicBlock(operation.results)
        regions = [region for region in operation.regions if region[0].operations]
        arms = [BasicBlock([]) for _ in regions]
        self._branch(
            operation.location,
            operation.operands[0],
            Edge(arms[0], []),
            Edge([*arms, after][1], []),
        )
        for arm, region in zip(arms, regions, strict=True):
            self._start(arm)
            self._region(region, after)
        self._start(after)

    def _for(self, operation: Operation) -> None:
        (block,), (start, stop, step, *initial) = operation.regions[0], operation.operands
        index, *carried = block.parameters
        unsigned = operation.flag("unsignedCmp")

        def is_below(index: Array, stop: Array) -> Array:
            return np.less(as_unsigned(index), as_unsigned(stop)) if unsigned else index < stop

        def checked_step(group: Group, start: Array, stop: Array, step: Array) -> Array:
            group.launch.recent.enter_loop(accesses)
            if not step.all() and (endless := (step == 0) & is_below(start, stop)).any():
                chosen = np.broadcast_to(endless, group.programs.shape)
                raise DeadlockError(operation.location, group.programs[chosen])
            return _leap(start, stop, step) if group.launch.memory.skips_iterations else step

        accesses = [op for op in operation.walk() if any(role_of(op))]
        step = self._emit(checked_step, start, stop, step, effect=True)
        top, body, after = map(BasicBlock, (block.parameters, [], operation.results))
        self._enter(top, [start, *initial])
        self._branch(
            operation.location,
            self._emit(is_below, index, stop),
            Edge(body, []),
            Edge(after, carried),
        )
        self._start(body)
        yielded = self._body(block).operands
        self._jump(top, [self._emit(np.add, index, step), *yielded])
        self._start(after)

    def _while(self, operation: Operation) -> None:
        (test,), (repeated,) = operation.regions
        top, body, after = map(
            BasicBlock, (test.parameters, repeated.parameters, operation.results)
        )
        after.follows_loops = not self._open_whiles
        self._open_whiles += 1
        self._enter(top, operation.operands)
        condition, *passed = self._body(test).operands
        self._branch(operation.location, condition, Edge(body, passed), Edge(after, passed))
        self._start(body)
        self._jump(top, self._body(repeated).operands, _watch(operation, self._functions))
        self._open_whiles -= 1
        self._start(after)

    def _call(self, operation: Operation) -> None:
        region = self._functions[operation.attributes["callee"]].regions[0]
        after = BasicBlock(operation.results)
        self._enter(BasicBlock(region[0].parameters), operation.operands)
        self._region(region, after)
        self._start(after)

    def _poll(self, operation: Operation) -> None:
        """Load until every element has shown its value. A timeout is a number of tries."""
        pointers, expected, *timeout = operation.operands
        matched, tries, shown = next(self._fresh), next(self._fresh), next(self._fresh)
        top, again, after = map(BasicBlock, ([matched, tries], [], operation.results))

        def goes_on(matched: Array, tries: Array) -> Array:
            waits = ~matched.reshape(len(matched), -1).all(1)
            return waits & (tries < _POLLS_BEFORE_A_TIMEOUT)

        nothing = self._emit(lambda value: np.zeros(value.shape, bool), expected)
        self._enter(top, [nothing, self._emit(lambda: np.zeros(1, int))])
        look = DEFINITIONS[operation.name].build(operation, self._kernel)
        top.steps.append(Step(look, [pointers], [shown], effect=True))
        matched = self._emit(lambda old, x, y: old | (x == y), matched, shown, expected)
        self._branch(
            operation.location,
            self._emit(goes_on, matched, tries),
            Edge(again, []),
            Edge(after, [matched]),
        )
        self._start(again)
        counted = self._emit(lambda tries: tries + bool(timeout), tries)
        self._jump(top, [matched, counted], Watch([shown, tries], True, operation.location))
        after.follows_loops = not self._open_whiles
        self._start(after)


def _leap(start: Array, stop: Array, step: Array) -> Array:
    """Step from a loop's first iteration to its last, unless a second such step would wrap."""
    leap = (stop - start - 1) // np.maximum(step, 1) * step
    return np.where((step > 0) & (leap > 0) & (stop + leap > stop), leap, step)


def _watch(loop: Operation, functions: Mapping[str, Operation]) -> Watch:
    """Trace a `while` loop's condition back to what can change between its iterations."""
    (test,), (repeated,) = loop.regions
    condition, *passed = test.operations[-1].operands
    inside = [*test.operations, *repeated.operations]
    sources = {
        result: [operand for each in operation.walk() for operand in each.operands]
        for operation in inside
        for result in operation.results
    }
    handed_on = (*repeated.operations[-1].operands, *passed)
    for parameter, source in zip((*test.parameters, *repeated.parameters), handed_on, strict=True):
        sources[parameter] = [source]
    deciding = reachable([condition], sources)

    readers = [
        operation
        for operation in inside
        if deciding.intersection(operation.results)
        and any(_polls(each) or role_of(each).reads for each in operation.walk())
    ]
    # A loop may end itself through memory: then what it stores there decides too.
    bases = base_pointers(each for function in functions.values() for each in function.walk())
    read = {bases(op.operands[0]) for x in readers for op in x.walk() if role_of(op).reads}
    stores = [op for op in loop.walk() if role_of(op).writes and bases(op.operands[0]) in read]
    deciding |= reachable((operand for op in stores for operand in op.operands), sources)

    nested = [op for each in inside for op in each.walk() if op.name == "scf.while"]
    return Watch(
        [value for op in readers for value in op.results if value in deciding]
        + [parameter for parameter in test.parameters if parameter in deciding],
        any(_polls(op) for each in (*readers, *nested) for op in each.walk()),
        loop.location,
    )


def _polls(operation: Operation) -> bool:
    return (
        role_of(operation).is_atomic or operation.name == "tt.call" or operation.flag("isVolatile")
    )
