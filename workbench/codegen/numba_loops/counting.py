"""Run a Numba function with a counter in each block of its optimized code.

A vector loop comes with a scalar one, which runs when the arrays overlap, a stride is not 1, or
there are too few iterations. Only a run shows which of them does the work.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.codegen.numba_loops.llvm_text import Block, Function, Module
from workbench.codegen.numba_loops.twins import Rewritten, optimized_ir


@dataclass
class Counts:
    """One overload of a function, and how often each block of it has run."""

    compiled: Any
    module: Module
    blocks: list[Block]
    counters: NDArray[np.int64]

    def by_block(self) -> dict[Block, int]:
        return dict(zip(self.blocks, self.counters.tolist(), strict=True))


class Counted(Rewritten):
    """The counters are added after the optimizer has run, so they change none of its choices."""

    def __init__(self, original: Any) -> None:
        self.counts: dict[tuple[Any, ...], Counts] = {}
        super().__init__(original)

    def rewrite(self, compiled: Any) -> str:
        module = Module(optimized_ir(compiled))
        functions = [x for x in module.functions if x.has_lines]
        blocks = [block for function in functions for block in function.blocks]
        counts = Counts(compiled, module, blocks, np.zeros(len(blocks), np.int64))
        self.counts[tuple(compiled.signature.args)] = counts

        lines, address = list(module.lines), counts.counters.ctypes.data
        for function in functions:
            _add_counters(function, lines, address)
            address += len(function.blocks) * counts.counters.itemsize
        return "\n".join(lines)


def _add_counters(function: Function, lines: list[str], address: int) -> None:
    """A call counts on its own stack, and adds to the totals as it returns, so threads may too."""

    def put_first(block: Block, code: list[str]) -> None:
        index = next(each.index for each in block.operations if each.opcode != "phi")
        lines[index] = "\n".join([*code, lines[index]])

    for n, block in enumerate(function.blocks):
        if block.operations[-1].opcode == "ret":
            totals = [
                f"%wb.total.{n}.{each} = load i64, ptr %wb.counter.{each}\n"
                f"%wb.sum.{n}.{each} = atomicrmw add ptr "
                f"inttoptr (i64 {address + 8 * each} to ptr), i64 %wb.total.{n}.{each} monotonic"
                for each in range(len(function.blocks))
            ]
            end = block.operations[-1].index
            lines[end] = "\n".join([*totals, lines[end]])
        put_first(
            block,
            [
                f"%wb.old.{n} = load i64, ptr %wb.counter.{n}",
                f"%wb.new.{n} = add i64 %wb.old.{n}, 1",
                f"store i64 %wb.new.{n}, ptr %wb.counter.{n}",
            ],
        )
    put_first(
        function.blocks[0],
        [
            f"%wb.counter.{n} = alloca i64\nstore i64 0, ptr %wb.counter.{n}"
            for n in range(len(function.blocks))
        ],
    )
