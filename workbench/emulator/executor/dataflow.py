"""Where values can come from, whatever the inputs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from workbench.emulator.executor.flow import Function
from workbench.emulator.executor.ttir import Operation

_WRITES = ("tt.store", "tt.atomic_store", "tt.atomic_rmw", "tt.atomic_cas")


def reachable(starts: Iterable[int], neighbours: Mapping[int, Iterable[int]]) -> set[int]:
    found, pending = set(), list(starts)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += neighbours.get(value, ())
    return found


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
    roots = reachable((op.operands[0] for op in operations if op.name in _WRITES), sources)
    places = {place for place, value in enumerate(function.blocks[0].parameters) if value in roots}
    return None if roots & made_up else places
