"""Read the listing that LLVM prints for a Numba function."""

import hashlib
import re
from dataclasses import dataclass
from functools import cached_property

from workbench.codegen import aarch64, x86
from workbench.codegen.control_flow import find_loops, jumps
from workbench.instructions import Instruction, Role, by_width, main_width

# Numba adds wrappers that unbox Python objects, and its reference counting.
_PLUMBING = re.compile(r"_?(_ZN7cpython|cfunc\.|NRT_|nrt_)")
_LOCAL_LABEL = re.compile(r"\.?L(BB|tmp|func|oh)")
_TABLE_LABEL = re.compile(r"\.?[Ll]CPI|[_.L]*const\.array")
_SYMBOL = re.compile(r"[\w.]*(?:_ZN|const\.|LBB|CPI|JTI)[\w.$]*")
_ADDRESS = re.compile(r"\$\d{14,15}\b")


class Listing:
    """The functions that do the work, without Numba's plumbing."""

    def __init__(self, assembly: str) -> None:
        self._is_x86 = bool(re.search(r"%r\w+|\bretq\b", assembly))
        comment = r"#.*" if self._is_x86 else r"//.*|;.*"
        blocks: dict[str, list[str]] = {}
        block: list[str] = []
        for raw in assembly.splitlines():
            line = " ".join(re.sub(comment, "", raw).split())
            if line.endswith(":") and not _LOCAL_LABEL.match(line):
                block = blocks.setdefault(line[:-1].strip('"'), [])
            elif line:
                block.append(line)

        self._functions = {
            name: code
            for name, lines in blocks.items()
            if not _PLUMBING.match(name) and (code := list(filter(_is_code, lines)))
        }
        # The C entry of a `cfunc` may have swallowed the function that it wraps.
        if not self._functions:
            self._functions = {
                name: list(filter(_is_code, lines))
                for name, lines in blocks.items()
                if "cfunc." in name
            }
        self._tables = {
            name: [
                line
                for line in lines
                if re.match(r"\.(byte|[hx]?word|short|long|quad|zero|asci)", line)
            ]
            for name, lines in blocks.items()
            if _TABLE_LABEL.match(name)
        }

    def __str__(self) -> str:
        return "\n\n".join(
            "\n".join([f"{name}:", *(line if line.endswith(":") else f"\t{line}" for line in code)])
            for name, code in self._functions.items()
        )

    def instructions(self) -> list[Instruction]:
        """Those of the inner loops, where the time goes; if they touch no memory, look wider."""
        everywhere = [each for function in self._read for each in function.instructions]
        looping = [each for function in self._read for each in function.looping]
        if not (found := next((x for x in (self.inner_loops(), looping) if _accesses(x)), None)):
            return everywhere
        # A reduction follows its loop, so cross-lane operations count wherever they are.
        return [each for each in found if each.role != "cross-lane"] + [
            each for each in everywhere if each.role == "cross-lane"
        ]

    def inner_loops(self) -> list[Instruction]:
        """Those of each innermost loop, and of each innermost vector loop."""
        return [each for body in self._bodies for each in body]

    def vector_loops(self) -> list[Instruction]:
        """Those of the inner loops that load, store or compute whole vectors."""
        return [
            each
            for body in self._bodies
            if max(by_width(body, "load", "store", "arithmetic", "fma"), default=0) >= 128
            for each in body
        ]

    @cached_property
    def _bodies(self) -> list[list[Instruction]]:
        return [body for function in self._read for body in function.inner_loops()]

    @cached_property
    def _read(self) -> list["_Function"]:
        read = x86.read_x86 if self._is_x86 else aarch64.read_aarch64
        return [
            _Function(list(read(code)), list(find_loops(jumps(code))), set(range(len(code))))
            for code in self._functions.values()
        ]

    def vector_registers(self) -> int:
        pattern = x86.VECTOR_REGISTER if self._is_x86 else aarch64.VECTOR_REGISTER
        return len(
            {n for code in self._functions.values() for n in pattern.findall("\n".join(code))}
        )

    def digest(self) -> str:
        """Symbols are numbered as they appear, and the constants that they name are included."""
        numbers: dict[str, str] = {}
        text = _SYMBOL.sub(lambda name: numbers.setdefault(name[0], f"@{len(numbers)}"), str(self))
        tables = [self._tables.get(name) for name in numbers]
        return hashlib.sha256(f"{_ADDRESS.sub('$@', text)}{tables}".encode()).hexdigest()[:16]


@dataclass(frozen=True)
class _Function:
    numbered: list[tuple[int, Instruction]]
    loops: list[set[int]]
    lines: set[int]

    @property
    def instructions(self) -> list[Instruction]:
        return self._at(self.lines)

    @property
    def looping(self) -> list[Instruction]:
        return self._at(set().union(*self.loops))

    def inner_loops(self) -> list[list[Instruction]]:
        """LLVM unrolls a vector loop of a known length whole, and keeps a scalar loop beside it for
        arrays that overlap. The vector code is then the body of the next loop out, or of none.
        """
        vector = [loop for loop in self.loops if _is_wide(self._body(loop), "load")]
        outside = self._body(self.lines)
        if _is_wide(outside, "load") and _is_wide(outside, "arithmetic", "fma"):
            vector.append(self.lines)
        chosen = _innermost(self.loops)
        chosen += [loop for loop in _innermost(vector) if loop not in chosen]
        return [self._body(loop) for loop in sorted(chosen, key=min)]

    def _body(self, loop: set[int]) -> list[Instruction]:
        return self._at(loop.difference(*(inner for inner in self.loops if inner < loop)))

    def _at(self, lines: set[int]) -> list[Instruction]:
        return [each for line, each in self.numbered if line in lines]


def _innermost(loops: list[set[int]]) -> list[set[int]]:
    return [loop for loop in loops if not any(other < loop for other in loops)]


def _is_wide(instructions: list[Instruction], *roles: Role) -> bool:
    return (main_width(by_width(instructions, *roles)) or 0) >= 128


def _accesses(instructions: list[Instruction]) -> bool:
    return bool(by_width(instructions, "load", "store"))


def _is_code(line: str) -> bool:
    return bool(re.match(r"\.?LBB", line)) or not (line.startswith(".") or line.endswith(":"))
