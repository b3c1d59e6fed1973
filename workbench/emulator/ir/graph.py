"""Where each value of a module comes from, and which loops and branches lie around an operation."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from workbench.emulator.ir.nodes import Module, Operation, Type

LOOPS = ("scf.for", "scf.while")


class Graph:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.makers: dict[int, Operation] = {}
        """The operation that computes each value. A `for` loop makes its counter."""
        self.merges: dict[int, list[int]] = defaultdict(list)
        """For a value that a loop, a branch or a call hands on, those that it may be."""
        self.types: dict[int, Type] = {}
        """Of every value, in the order of the text."""
        self.around: dict[Operation, tuple[Operation, ...]] = {}
        """The operations that enclose each, from the outermost in."""
        for function in module.functions.values():
            self._visit(function, ())

    def loops_around(self, op: Operation) -> list[Operation]:
        return [each for each in self.around[op] if each.name in LOOPS]

    def sources(self, value: int) -> list[int]:
        if value in self.merges or value not in self.makers:
            return self.merges.get(value, [])
        op = self.makers[value]
        return op.operands[0:3:2] if op.name == "scf.for" else op.operands

    def behind(
        self, values: Iterable[int], stops: Callable[[Operation], bool] = lambda _: False
    ) -> list[int]:
        """These values and all that they are computed from, in the order of the text."""
        found, pending = set(), list(values)
        while pending:
            if (value := pending.pop()) not in found:
                found.add(value)
                if value not in self.makers or not stops(self.makers[value]):
                    pending += self.sources(value)
        return [value for value in self.types if value in found]

    def _visit(self, op: Operation, around: tuple[Operation, ...]) -> None:
        self.around[op] = around
        for region in op.regions:
            labelled = {block.label: block.parameters for block in region}
            for block in region:
                self.types.update(zip(block.parameters, block.types, strict=True))
                for inner in block.operations:
                    self._visit(inner, (*around, op))
                    passed = inner.operands[inner.name == "cf.cond_br" :]
                    self._merge([x for label in inner.successors for x in labelled[label]], passed)
        self.types.update(zip(op.results, op.result_types, strict=True))
        blocks = [region[0] for region in op.regions if region[0].operations]
        ends = [block.operations[-1].operands for block in blocks]
        if op.name == "scf.for":
            counter, *carried = blocks[0].parameters
            self.makers[counter] = op
            for values in (carried, op.results):
                self._merge(values, op.operands[3:], ends[0])
        elif op.name == "scf.while":
            self._merge(blocks[0].parameters, op.operands, ends[1])
            for values in (blocks[1].parameters, op.results):
                self._merge(values, ends[0][1:])
        elif op.name == "scf.if":
            self._merge(op.results, *ends)
        else:
            self.makers.update(dict.fromkeys(op.results, op))
            if op.name == "tt.call":
                callee = self.module.functions[op.attributes["callee"]]
                self._merge(callee.regions[0][0].parameters, op.operands)

    def _merge(self, values: list[int], *incoming: list[int]) -> None:
        for value, *sources in zip(values, *incoming, strict=False):
            self.merges[value] += sources
