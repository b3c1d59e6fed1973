"""Where values can come from, whatever the inputs."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

from workbench.emulator.executor.flow import Function
from workbench.emulator.ir import Operation
from workbench.emulator.memory.sites import Roots


def reachable(starts: Iterable[int], neighbours: Mapping[int, Iterable[int]]) -> set[int]:
    found, pending = set(), list(starts)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += neighbours.get(value, ())
    return found


def base_pointers(operations: Iterable[Operation]) -> Callable[[int], int]:
    """Map a pointer to the one that it is an offset of, within one loop or branch."""
    parents = {
        op.results[0]: op.operands[0]
        for op in operations
        if op.name in ("tt.addptr", "tt.splat", "tt.broadcast", "tt.expand_dims", "tt.bitcast")
    }

    def base(pointer: int) -> int:
        while pointer in parents:
            pointer = parents[pointer]
        return pointer

    return base


def handovers(function: Function) -> Iterator[tuple[int, int]]:
    """Yield each parameter of a block, with each value that is passed for it."""
    for block in function.blocks:
        for edge in block.edges:
            yield from zip(edge.target.parameters, edge.arguments, strict=True)


def pointer_roots(function: Function, operations: list[Operation]) -> Callable[[int], Roots]:
    """Map a pointer to the parameters that it may have come from."""
    sources, positions = (
        defaultdict(list),
        {x: i for i, x in enumerate(function.blocks[0].parameters)},
    )
    for parameter, argument in handovers(function):
        sources[parameter].append(argument)
    for op in operations:
        kinds = zip(op.operands, op.operand_types, strict=True)
        pointers = [x for x, kind in kinds if kind.element == "ptr" and op.name != "tt.load"]
        for result, kind in zip(op.results, op.result_types, strict=True):
            if kind.element == "ptr" and not op.name.startswith(("scf.", "tt.call")):
                sources[result] += pointers
    undefined = {op.results[0] for op in operations if op.name == "ub.poison"}

    def roots(pointer: int) -> Roots:
        ends = {x for x in reachable([pointer], sources) - undefined if not sources.get(x)}
        return frozenset(map(positions.__getitem__, ends)) if ends <= positions.keys() else None

    return roots
