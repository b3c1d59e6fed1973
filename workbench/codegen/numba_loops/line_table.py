"""Mark each instruction that Numba emits with its line, and with the loop that it belongs to.

Numba's own debug information changes the code: it stops inlining and turns bounds checks on. This
is only a table of lines, which LLVM carries through inlining, unrolling and vectorizing. Each loop
is a lexical block, so an instruction still names its loop when no loop is left in the code.
"""

import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba.core.analysis import compute_cfg_from_blocks
from numba.core.cgutils import get_or_insert_named_metadata
from numba.core.ir import Loc
from numba.parfors.parfor import Parfor

from workbench.codegen.control_flow import find_loops

NUMBAS = "numba"
"""The directory of every file that the user did not write."""

_NUMBA_FOLDER = f"{Path(numba.__file__).parent}{os.sep}"


class _Start(NamedTuple):
    file: str
    line: int
    number: int = 0
    """It tells apart the loops that the array expressions of one line become."""


class LineTable:
    """The table of one function, while Numba lowers it."""

    def __init__(self, lowering: Any, caller: "LineTable | None") -> None:
        """`caller` is the function in the middle of whose lowering this one is compiled."""
        self._lowering, self._module = lowering, lowering.module
        self._identity = lowering.func_ir.func_id
        self._statements: list[Any] = []  # Those that are being lowered.
        self._name: str = self._identity.func_name
        self._parfor = None
        if caller and self._name.startswith("__numba_parfor"):
            self._name, self._parfor = caller._name, caller._place_of_parfor()
        self._file = self._file_node(lowering.func_ir.loc.filename)
        self._unit = self._node(
            "DICompileUnit",
            language=ir.DIToken("DW_LANG_C"),
            file=self._file,
            emissionKind=ir.DIToken("NoDebug"),
        )
        self._module.add_named_metadata("llvm.dbg.cu", self._unit)
        number = ir.IntType(32)
        version = self._module.add_metadata([number(2), "Debug Info Version", number(3)])
        get_or_insert_named_metadata(self._module, "llvm.module.flags").add(version)

        self._scopes: dict[tuple[Any, ...], Any] = {}
        self._loops: dict[int, tuple[_Start, ...]] = {}
        self._on_line: Counter[tuple[str, int]] = Counter()
        blocks = lowering.func_ir.blocks
        loops = compute_cfg_from_blocks(blocks).loops().values()
        for loop in sorted(loops, key=lambda each: -len(each.body)):
            body = [blocks[label] for label in sorted(loop.body)]
            where = self._placed(_start_of(body, blocks[loop.header]))
            start = _Start(where.filename, where.line)
            for statement in (x for label in loop.body for x in blocks[label].body):
                self._loops[id(statement)] = (*self._loops.get(id(statement), ()), start)

    def lower(self, statement: Any, emit: Callable[[], None]) -> None:
        """A statement such as `a + b` on arrays is a loop itself, as shows once it is lowered."""
        builder = self._lowering.builder
        around = self._loops.get(id(statement), ())
        # What a parallel loop leaves in this function is Numba's bookkeeping, and has no line.
        where = statement.loc.with_lineno(0) if isinstance(statement, Parfor) else statement.loc
        where, outer = self._placed(where), builder.debug_metadata
        builder.debug_metadata = self._location(where, around)
        known = len(builder.function.blocks)
        self._statements.append(statement)
        emit()
        self._statements.pop()
        if self._statements:
            builder.debug_metadata = outer
        added = builder.function.blocks[known:]
        numbers = {id(block): number for number, block in enumerate(added)}
        edges = [
            (number, numbers[id(to)])
            for number, block in enumerate(added)
            for to in (block.terminator.operands if block.terminator else ())
            if id(to) in numbers
        ]
        if any(to <= start for start, to in edges):
            self._on_line[where.filename, where.line] += 1
            start = _Start(where.filename, where.line, self._on_line[where.filename, where.line])
            for number in set().union(*find_loops(edges)):
                for instruction in added[number].instructions:
                    instruction.set_metadata("dbg", self._location(where, (*around, start)))

    def is_users(self, file: str) -> bool:
        if self._identity.func_name.startswith("__numba_array_expr"):
            return False
        if file == "<string>":  # Both Numba and users make functions with exec.
            return not str(self._identity.func.__module__).startswith("numba.")
        return not file.startswith(_NUMBA_FOLDER)

    def _placed(self, where: Any) -> Any:
        """Numba writes a parallel loop as a function of its own, around the user's statements."""
        is_written = where.filename == "<string>" or not self.is_users(where.filename)
        return self._parfor if self._parfor and is_written else where

    def _place_of_parfor(self) -> Any:
        """One that stands for a function such as `np.sum` says where that was called."""
        parfor = next(x for x in reversed(self._statements) if isinstance(x, Parfor))
        replaced = parfor.patterns[0][-1]
        called_at = replaced[-1] if isinstance(replaced, tuple) and replaced else None
        return called_at if isinstance(called_at, Loc) else parfor.loc

    def _location(self, where: Any, loops: tuple[_Start, ...]) -> Any:
        in_file = self._module.add_debug_info(
            "DILexicalBlockFile",
            {
                "scope": self._scope(loops),
                "file": self._file_node(where.filename),
                "discriminator": 0,
            },
        )
        return self._module.add_debug_info(
            "DILocation", {"line": max(where.line or 0, 0), "scope": in_file}
        )

    def _scope(self, loops: tuple[_Start, ...]) -> Any:
        function = self._lowering.builder.function
        if (key := (function.name, *loops)) not in self._scopes:
            if loops:
                file, line, number = loops[-1]
                self._scopes[key] = self._node(
                    "DILexicalBlock",
                    scope=self._scope(loops[:-1]),
                    file=self._file_node(file),
                    line=max(line or 0, 0),
                    column=number if line else 0,
                )
            else:
                no_types = {"types": self._module.add_metadata([])}
                self._scopes[key] = self._node(
                    "DISubprogram",
                    name=self._name,
                    file=self._file,
                    type=self._module.add_debug_info("DISubroutineType", no_types),
                    isDefinition=True,
                    unit=self._unit,
                )
                function.set_metadata("dbg", self._scopes[key])
        return self._scopes[key]

    def _file_node(self, file: str) -> Any:
        directory = "" if self.is_users(file) else NUMBAS
        return self._module.add_debug_info("DIFile", {"filename": file, "directory": directory})

    def _node(self, kind: str, **fields: object) -> Any:
        return self._module.add_debug_info(kind, fields, is_distinct=True)


def _start_of(body: list[Any], header: Any) -> Any:
    """Python puts a `while` loop's test at its end, so its header has the line of its body."""
    first = header.terminator.loc
    ends = [block.terminator.loc for block in body]
    return min(
        (each for each in ends if each.filename == first.filename and each.line),
        key=lambda each: each.line,
        default=first,
    )
