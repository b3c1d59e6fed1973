"""Where values can come from, whatever the inputs."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

from workbench.emulator.executor.flow import Function
from workbench.emulator.executor.ttir import Operation

WRITES = ("tt.store", "tt.atomic_store", "tt.atomic_rmw", "tt.atomic_cas")


def reachable(starts: Iterable[int], neighbours: Mapping[int, Iterable[int]]) -> set[int]:
    found, pending = set(), list(starts)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += neighbours.get(value, ())
    return found


def base_pointers(operations: Iterable[Operation]) -> Callable[[int], int]:
    """From a pointer to the one that it is an offset of, within one loop or branch."""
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
    """Each parameter of a block, with each value that is passed for it."""
    for block in function.blocks:
        for edge in block.edges:
            yield from zip(edge.target.parameters, edge.arguments, strict=True)


def written_parameters(function: Function, operations: list[Operation]) -> set[int] | None:
    """The places of the parameters that it may write through. None if it makes up pointers."""
    sources, made_up = defaultdict(list), set()
    for parameter, argument in handovers(function):
        sources[parameter].append(argument)
    for op in operations:
        kinds = zip(op.operands, op.operand_types, strict=True)
        pointers = [operand for operand, kind in kinds if kind.element == "ptr"]
        for result, kind in zip(op.results, op.result_types, strict=True):
            if kind.element == "ptr":
                sources[result] += pointers
                if op.name in ("tt.int_to_ptr", "tt.load"):
                    made_up.add(result)
    roots = reachable((op.operands[0] for op in operations if op.name in WRITES), sources)
    places = {place for place, value in enumerate(function.blocks[0].parameters) if value in roots}
    return None if roots & made_up else places
