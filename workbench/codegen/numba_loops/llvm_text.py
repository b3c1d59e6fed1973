"""Read the text of an LLVM module: its blocks, its loops, and where each instruction came from."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

from numba.core import config

from workbench.codegen.control_flow import find_loops
from workbench.codegen.numba_loops.line_table import NUMBAS

_NAME = r'(?:"[^"]*"|[-\w$.]+)'
_TYPE = re.compile(r"(?:<(\d+) x )?\b(half|bfloat|float|double|ptr|i\d+)\b")
_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64, "ptr": 64}
_FLOAT_ARITHMETIC = ("fadd", "fsub", "fmul", "fdiv", "frem")
_MATH_LIBRARY = re.compile(
    r"llvm\.(exp|log|pow\b|a?sin|a?cos|a?tan)"
    r"|(a?(sin|cos|tan)h?|atan2|exp(2|m1)?|log(2|10|1p)?|pow|erfc?|cbrt|hypot)f?$"
)
_MASKED = re.compile(r"llvm\.masked\.(?:(load|gather|expandload)|store|scatter|compressstore)")


class Frame(NamedTuple):
    """A line, or the line on which a loop starts."""

    file: str
    line: int
    function: str
    is_users: bool
    is_loop: bool = False
    number: int = 0
    """A loop's number among those of its line."""


Path = tuple[Frame, ...]
"""The calls and the loops around something, the outermost first."""


def loop_of(path: Path) -> Path:
    """The innermost loop on a path, or () if it has none."""
    return path[: max((i + 1 for i, frame in enumerate(path) if frame.is_loop), default=0)]


def is_within(inner: Path, outer: Path) -> bool:
    return len(inner) > len(outer) and inner[: len(outer)] == outer


def users_frame(path: Path) -> Frame | None:
    return next((frame for frame in reversed(path) if frame.is_users and frame.line), None)


def numbas_function(path: Path) -> str | None:
    """The function of Numba's own, such as its `sum`, that the user's last line calls."""
    start = max((i + 1 for i, frame in enumerate(path) if frame.is_users), default=0)
    return path[start].function if start < len(path) else None


@dataclass(eq=False)
class Operation:
    """One instruction. `index` and `last_index` are its lines in the module's text."""

    index: int
    last_index: int
    result: str
    opcode: str
    """Masked accesses are "load" and "store" too."""
    callee: str
    operands: str
    location: int | None

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The lanes and the element's bits of what it computes or stores."""
        text = self.operands.rpartition(" to ")[2] if self.is_cast else self.operands
        found = list(_TYPE.finditer(text.partition(", !")[0]))
        if not found:
            return 1, 0
        lanes, element = found[min(self.opcode == "select", len(found) - 1)].groups()
        return int(lanes or 1), _BITS.get(element) or int(element[1:])

    @property
    def is_cast(self) -> bool:
        return bool(re.fullmatch(r"\w+ext|\w*trunc|\w+to\w+|bitcast", self.opcode))

    @property
    def is_access(self) -> bool:
        return self.opcode in ("load", "store")

    @property
    def has_floats(self) -> bool:
        return bool(re.search(r"(?<![%@.])\b(half|bfloat|float|double)\b", self.operands))

    @property
    def flops(self) -> int:
        is_fused = self.callee.startswith(("llvm.fma.", "llvm.fmuladd."))
        return self.shape[0] * (2 * is_fused + (self.opcode in _FLOAT_ARITHMETIC))

    @property
    def is_scalar_math(self) -> bool:
        """Without Intel's SVML, a vector's `exp` is a call of the C library for each element."""
        return bool(_MATH_LIBRARY.match(self.callee)) and not config.USING_SVML

    @cached_property
    def inputs(self) -> list[str]:
        return re.findall(f"%({_NAME})", self.operands)


@dataclass(eq=False)
class Block:
    name: str
    operations: list[Operation] = field(default_factory=list)
    successors: list[str] = field(default_factory=list)


@dataclass(eq=False)
class Loop:
    """A loop of the code. One of the source may become several, or none."""

    blocks: list[Block]
    header: Block
    is_innermost: bool

    @property
    def operations(self) -> list[Operation]:
        return [each for block in self.blocks for each in block.operations]

    @property
    def exits(self) -> list[Operation]:
        names = {block.name for block in self.blocks}
        return [x.operations[-1] for x in self.blocks if not names.issuperset(x.successors)]

    @property
    def back_edges(self) -> list[Operation]:
        return [x.operations[-1] for x in self.blocks if self.header.name in x.successors]


@dataclass(eq=False)
class Function:
    name: str
    blocks: list[Block]

    @property
    def operations(self) -> list[Operation]:
        return [each for block in self.blocks for each in block.operations]

    @property
    def has_lines(self) -> bool:
        return any(each.location for each in self.operations)

    @cached_property
    def predecessors(self) -> dict[str, list[Block]]:
        found = defaultdict(list)
        for block in self.blocks:
            for name in dict.fromkeys(block.successors):
                found[name].append(block)
        return found

    @cached_property
    def loops(self) -> list[Loop]:
        numbers = {block.name: number for number, block in enumerate(self.blocks)}
        edges = [(numbers[x.name], numbers[to]) for x in self.blocks for to in x.successors]
        found = [*find_loops(edges), *({start} for start, to in edges if start == to)]
        return [
            Loop(
                [self.blocks[number] for number in sorted(loop)],
                self.blocks[min((b for a, b in edges if b in loop and a not in loop), default=0)],
                not any(other < loop for other in found),
            )
            for loop in found
        ]


class Module:
    def __init__(self, text: str) -> None:
        self.lines = text.split("\n")
        self.functions = list(_functions(self.lines))
        self.metadata = {
            int(number): node for number, node in re.findall(r"^!(\d+) = (.*)", text, re.MULTILINE)
        }
        self.path = cache(self._path)
        """The path to a location, within the function whose code holds it."""

    @cached_property
    def callers(self) -> dict[str, Path]:
        """The path to each function that was not inlined: that of its first call by the user."""
        names = {function.name for function in self.functions}
        mentions = defaultdict(list)
        for function in self.functions:
            for each in function.operations:
                for name in names.intersection(re.findall(f"@({_NAME})", each.operands)):
                    mentions[name].append((function.name, self.path(each.location)))

        def path_to(name: str, seen: frozenset[str]) -> Path:
            calls = [x for x in mentions[name] if x[0] not in seen and x[1]]
            paths = ((*path_to(caller, seen | {caller}), *path) for caller, path in calls)
            return next(paths, ())

        return {name: path_to(name, frozenset([name])) for name in names}

    def _path(self, location: int | None) -> Path:
        if location is None:
            return ()
        node = self._scope(location)
        loops: list[int] = []
        file = self._number(node, "file")
        while "!DISubprogram" not in self.metadata[node]:
            if "!DILexicalBlock(" in self.metadata[node]:
                loops.insert(0, node)
            node = self._scope(node)
        name = self._text(node, "name")

        def frame(its_file: int | None, has_line: int, is_loop: bool) -> Frame:
            assert its_file is not None
            is_users = self._text(its_file, "directory") != NUMBAS
            line, number = (self._number(has_line, key) or 0 for key in ("line", "column"))
            return Frame(self._text(its_file, "filename"), line, name, is_users, is_loop, number)

        return (
            *self.path(self._number(location, "inlinedAt")),
            *(frame(self._number(loop, "file"), loop, True) for loop in loops),
            frame(file, location, False),
        )

    def location_of(self, loop: Loop) -> int | None:
        """A location in the source's loop that this one is, and in no loop within that."""
        for operations in (loop.back_edges, loop.operations):
            if inside := [x.location for x in operations if loop_of(self.path(x.location))]:
                return min(inside, key=lambda location: len(loop_of(self.path(location))))
        return None

    def hints(self, loop: Loop) -> dict[str, int]:
        """The properties that a loop has in its metadata, where they are numbers."""
        edges = " ".join(self.lines[edge.last_index] for edge in loop.back_edges)
        nodes = " ".join(self.metadata[int(n)] for n in re.findall(r"!llvm\.loop !(\d+)", edges))
        hints = " ".join(self.metadata[int(n)] for n in re.findall(r"!(\d+)", nodes))
        return {name: int(n) for name, n in re.findall(r'!"([\w.]+)", i32 (\d+)', hints)}

    def _scope(self, node: int) -> int:
        return self._number(node, "scope") or 0

    def _number(self, node: int, name: str) -> int | None:
        found = re.search(rf"[( ]{name}: !?(\d+)", self.metadata[node])
        return int(found[1]) if found else None

    def _text(self, node: int, name: str) -> str:
        found = re.search(rf'[( ]{name}: "([^"]*)"', self.metadata[node])
        escaped = (found[1] if found else "").encode()
        return re.sub(rb"\\(\\|\w\w)", lambda x: _unescape(x[1]), escaped).decode(errors="replace")


def data_operations(operations: Iterable[Operation]) -> list[Operation]:
    """Those that move or compute the loop's data, and not its counters and addresses."""
    operations = [x for x in operations if x.opcode not in ("getelementptr", "br", "switch")]
    return made_from([x for x in operations if x.is_access or x.has_floats], operations)


def made_from(sources: Iterable[Operation], operations: list[Operation]) -> list[Operation]:
    """The sources, and the operations that depend on them."""
    found = set(sources)
    while True:
        results = {each.result for each in found}
        if not (more := {x for x in operations if results.intersection(x.inputs)} - found):
            return [each for each in operations if each in found]
        found |= more


def working(operations: Iterable[Operation]) -> list[Operation]:
    """Those by which work is measured: any form of a loop does about as many for each element."""
    data = data_operations(operations)
    return [each for each in data if each.is_access or each.flops] or data


def only_calls_scalar_math(operations: list[Operation]) -> bool:
    """Such a loop may have vectors in the IR, but nothing is left of them in the machine's code."""
    return any(x.is_scalar_math for x in operations) and not any(x.flops for x in operations)


def lanes_of(operations: Iterable[Operation]) -> int:
    """How many elements the code works on at once. Interleaved loads are wider, but few."""
    widths = (each.shape[0] for each in operations if each.opcode != "shufflevector")
    counts = Counter(lanes for lanes in widths if lanes > 1)
    return max(counts, key=lambda lanes: (counts[lanes], -lanes), default=1)


def _functions(lines: list[str]) -> Iterator[Function]:
    blocks: list[Block] | None = None
    for index, line in enumerate(lines):
        if found := re.match(rf"define [^@]*@({_NAME})", line):
            name, blocks = found[1], []
        elif blocks is None or not line.strip():
            continue
        elif line == "}":
            yield Function(name, blocks)
            blocks = None
        elif found := re.match(rf"({_NAME}):", line):
            blocks.append(Block(found[1]))
        else:
            blocks = blocks or [Block("")]
            blocks[-1].successors += re.findall(rf"\blabel %({_NAME})", line)
            location = re.search(r"!dbg !(\d+)", line)
            if line.startswith("  ]"):  # A switch has a line a case, and its metadata comes last.
                blocks[-1].operations[-1].last_index = index
                blocks[-1].operations[-1].location = int(location[1]) if location else None
            elif found := re.match(rf"  (?:%({_NAME}) = )?(?:\w*tail )?(\w+) ?(.*)", line):
                result, opcode, operands = found.groups("")
                called = re.search(rf"@({_NAME})\(", operands) if opcode == "call" else None
                if masked := _MASKED.match(callee := called[1] if called else ""):
                    opcode = "load" if masked[1] else "store"
                number = int(location[1]) if location else None
                operands = re.sub(r"\b(range|nofpclass)\([^)]*\)", "", operands)
                blocks[-1].operations.append(
                    Operation(index, index, result, opcode, callee, operands, number)
                )


def _unescape(code: bytes) -> bytes:
    return code if code == b"\\" else bytes([int(code, 16)])
