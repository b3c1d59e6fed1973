"""Read the listing that LLVM prints for a Numba function."""

import hashlib
import re

from workbench.codegen import aarch64, x86
from workbench.codegen.control_flow import find_loops, jumps
from workbench.instructions import Instruction, by_width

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
        """Those of the innermost loops, where the time goes; if they load nothing, look wider."""
        read = x86.read_x86 if self._is_x86 else aarch64.read_aarch64
        innermost, looping, everywhere = [], [], []
        for code in self._functions.values():
            loops = list(find_loops(jumps(code)))
            leaves = [loop for loop in loops if not any(other < loop for other in loops)]
            for index, instruction in read(code):
                everywhere.append(instruction)
                always = instruction.role == "cross-lane"  # A reduction follows its loop.
                if always or any(index in loop for loop in loops):
                    looping.append(instruction)
                if always or any(index in loop for loop in leaves):
                    innermost.append(instruction)
        return next((x for x in (innermost, looping) if by_width(x, "load")), everywhere)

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


def _is_code(line: str) -> bool:
    return bool(re.match(r"\.?LBB", line)) or not (line.startswith(".") or line.endswith(":"))
