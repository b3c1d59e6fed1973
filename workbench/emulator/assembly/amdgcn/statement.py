"""Read AMDGCN, which has a statement on each line, and hold the table of its instructions.

A builder takes each modifier that it knows. One that is left over is an error.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.emulator.assembly import bits, floats
from workbench.emulator.assembly.program import (
    Access,
    AssemblyError,
    Function,
    Instruction,
    Program,
    Source,
)
from workbench.emulator.ir.values import Array

_COMMENT = re.compile(r"(?://|;)[^\n]*|/\*.*?\*/", re.S)
_WORD = re.compile(r"(?:\([^)]*\)|\[[^]]*\]|[^\s,])+")
_MODIFIER = re.compile(r"(\w+):(.+)|(clamp|glc|slc|nt|sc[01])")
_SIGNS = re.compile(r"(-|neg\()?(\||abs\()?([^|()]+)[|)]*")
_FIELDS = {  # The first bit and the width of what an SDWA instruction reads.
    "DWORD": (0, 32),
    **{f"BYTE_{i}": (8 * i, 8) for i in range(4)},
    **{f"WORD_{i}": (16 * i, 16) for i in range(2)},
}
_MASK = "mask of "


def dtype_of(kind: str) -> np.dtype[Any]:
    """How a register of a type such as "i32" or "f16" is held. Floats are held as their bits."""
    if kind == "mask":
        return np.dtype(bool)
    if kind.endswith("x2"):
        return bits.unsigned(16 * dtype_of(kind[:-2]).itemsize)
    return np.dtype(f"{'i' if kind[0] == 'i' else 'u'}{int(kind.lstrip('biuf')) // 8}")


@dataclass
class Statement:
    opcode: str
    operands: list[str]
    modifiers: dict[str, str]
    names: Mapping[str, str]
    target: str

    def has(self, modifier: str) -> bool:
        return self.modifiers.pop(modifier, None) is not None

    def flags(self, modifier: str, default: int = 0) -> list[int]:
        """Take a list such as `op_sel:[0,1]`, which has a flag for each operand."""
        given = re.findall(r"\d", self.modifiers.pop(modifier, ""))
        return [*map(int, given), *[default] * (4 - len(given))]

    def register(self, text: str, kind: str = "b32") -> str:
        """A comparison writes a bit for each thread of the wave. Here each has just its own."""
        if kind == "mask" and re.fullmatch(r"vcc|s\[\d+:\d+\]", text):
            return _MASK + text
        if kind == "mask" or not (text in self.names or re.fullmatch(r"[vs]\d+", text)):
            raise AssemblyError(f"with the operand {text}")
        return self.names.get(text, text)

    def source(self, position: int, kind: str) -> tuple[Source, Function]:
        """An operand, and the function that applies its modifiers."""
        text, dtype = self.operands[position], dtype_of(kind)
        if (value := _constant(text, kind)) is not None:
            return Source(value, dtype), lambda x: x
        if not (signs := _SIGNS.fullmatch(text)) or (
            not re.fullmatch(r"f\d+", kind) and (signs[1] or signs[2])
        ):
            raise AssemblyError(f"with the operand {text}")
        start, width = _FIELDS[self.modifiers.pop(f"src{position - 1}_sel", "DWORD")]
        sign = 1 << 8 * dtype.itemsize - 1

        def modified(x: Array) -> Any:
            x = (x >> start & (1 << width) - 1).astype(dtype) if width < 32 else x
            x = x & sign - 1 if signs[2] else x
            return x ^ sign if signs[1] else x

        held = np.dtype(np.uint32) if width < 32 else dtype
        return Source(self.register(signs[3], kind), held), modified

    def build(self, function: Function, result: str, *kinds: str, **more: Any) -> Instruction:
        """The usual instruction. With `merges`, the function takes the old result too."""
        if len(self.operands) != 1 + len(kinds):
            raise AssemblyError("with these operands")
        pairs = [self.source(position, kind) for position, kind in enumerate(kinds, 1)]
        if more.get("merges"):
            pairs.append(self.source(0, result))

        def compute(*operands: Array) -> Any:
            return function(*(modify(x) for (_, modify), x in zip(pairs, operands, strict=True)))

        target = self.register(self.operands[0], result)
        return Instruction([source for source, _ in pairs], [target], compute, **more)


def _constant(text: str, kind: str) -> Array | None:
    """An integer stands for its bits, even as a float. A float fills only a pair's low half."""
    if (whole := bits.integer(text)) is not None:
        return bits.constant(whole, dtype_of(kind))
    if not re.fullmatch(r"-?\d+\.\d*(e[-+]?\d+)?", text):
        return None
    format = floats.FORMATS[f"f{8 * dtype_of(kind.removesuffix('x2')).itemsize}"]
    return floats.encode(np.array([float(text)]), format).astype(dtype_of(kind))


Builder = Callable[..., Instruction]
BUILDERS: list[tuple[re.Pattern[str], Builder]] = []


def instruction(pattern: str) -> Callable[[Builder], Builder]:
    """The builder takes the statement, and then the groups of the pattern that its opcode fits."""

    def register(builder: Builder) -> Builder:
        BUILDERS.append((re.compile(pattern), builder))
        return builder

    return register


def parse(text: str, registers: Mapping[str, str], target: str) -> Program:
    """`registers` maps the names of the operands to registers. A semicolon starts a comment."""
    lines = [" ".join(line.split()) for line in _COMMENT.sub("", text).splitlines()]
    program = [_instruction(line, registers, target) for line in lines if line]
    _check_waits(program)
    return program


def _check_waits(program: Program) -> None:
    """A card fills a load's register later, and neither it nor the compiler waits unasked."""
    pending: list[Instruction] = []
    for each in program:
        if waits := re.match(r"s_waitcnt (?:0$|.*vmcnt\((\d+)\))", each.text):
            del pending[: max(len(pending) - int(waits[1] or 0), 0)]
        if any(name in load.writes for load in pending for name in each.reads):
            break
        pending += [each] * isinstance(each.effect, Access)
    if load := next((each for each in pending if each.writes), None):
        raise AssemblyError(
            f"{load.text!r} without an s_waitcnt vmcnt(0) before its result is used"
        )


def _instruction(text: str, names: Mapping[str, str], target: str) -> Instruction:
    name, *words = _WORD.findall(text)
    found = [(word, _MODIFIER.fullmatch(word)) for word in words]
    modifiers = {each[1] or each[3]: each[2] or "" for _, each in found if each}
    if modifiers.get("dst_sel") == "DWORD":
        del modifiers["dst_sel"]
        modifiers.pop("dst_unused", None)
    opcode = re.sub(r"_(e32|e64|sdwa)$", "", name.lower())
    operands = [word for word, each in found if not each]
    statement = Statement(opcode, operands, modifiers, names, target)
    try:
        fitting = ((builder, pattern.fullmatch(opcode)) for pattern, builder in BUILDERS)
        builder, parts = next((pair for pair in fitting if pair[1]), (None, None))
        if builder is None or parts is None:
            raise AssemblyError
        made = builder(statement, *parts.groups())
        if modifiers:
            raise AssemblyError(f"with the modifier {next(iter(modifiers))}")
    except AssemblyError as detail:
        what = f"the AMDGCN instruction {name} {detail}".rstrip()
        raise AssemblyError(f"{what}, in {text!r}") from None
    made.text = text
    return made
