"""Make operations of Triton's IR, all at one place in the source."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from workbench.emulator.ir import Block, Operation, Type
from workbench.emulator.operations.inline_assembly.pieces import Piece
from workbench.emulator.operations.taint_rules import Function

BOOLEAN = Type((), "i1")


class Value(NamedTuple):
    number: int
    type: Type


class Builder:
    def __init__(self, place: Operation, fresh: Iterator[int]) -> None:
        self._place, self._fresh = place, fresh
        self.operations: list[Operation] = []

    def emit(
        self, name: str, operands: Sequence[Value], types: Sequence[Type] = (), **fields: Any
    ) -> list[Value]:
        results = [Value(next(self._fresh), kind) for kind in types]
        self.operations.append(
            (Piece if "function" in fields else Operation)(
                name,
                [each.number for each in operands],
                [each.number for each in results],
                [each.type for each in operands],
                list(types),
                self._place.location,
                self._place.inlined_at,
                **fields,
            )
        )
        return results

    def apply(
        self, name: str, function: Function, kind: Type, *operands: Value, **more: Any
    ) -> Value:
        return self.emit(name, operands, [kind], function=function, **more)[0]

    def any_of(self, flags: Value) -> Value:
        """Whether any of a program's flags is set."""
        return self.apply("asm.control", lambda x: x.reshape(len(x), -1).any(1), BOOLEAN, flags)

    def when(self, condition: Value, body: Callable[[], object]) -> None:
        outer, self.operations = self.operations, []
        body()
        self.emit("scf.yield", [])
        block, self.operations = Block(operations=self.operations), outer
        self.emit("scf.if", [condition], regions=[[block], [Block()]])

    def repeat(self, start: Value, body: Callable[[Value], Sequence[Value]]) -> Value:
        """`body` takes a value, and gives whether to go on and the next value."""
        outer, blocks = self.operations, []
        for end, inside in (("scf.condition", body), ("scf.yield", lambda value: [value])):
            parameter, self.operations = Value(next(self._fresh), start.type), []
            self.emit(end, inside(parameter))
            blocks.append([Block("", [parameter.number], [start.type], self.operations)])
        self.operations = outer
        return self.emit("scf.while", [start], [start.type], regions=blocks)[0]
