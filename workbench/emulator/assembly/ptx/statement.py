"""One statement of PTX, and the table of the builders that make an instruction of one.

A builder takes each modifier that it knows. One that is left over is an error.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from workbench.emulator.assembly import bits, floats
from workbench.emulator.assembly.program import AssemblyError, Function, Instruction, Source
from workbench.emulator.ir.values import Array

_TYPE = re.compile(r"(pred|[bsu](?:8|16|32|64)|b?f16|t?f32|f64|u?e\dm\d)(?:x([24]))?")
_DECIMAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.I)
_EXACT_FLOAT = re.compile(r"(-?)0(?:f([\da-f]{8})|d([\da-f]{16}))", re.I)


class Kind(NamedTuple):
    """A type, such as `f16x2`: the name of an element, and how many a register holds."""

    name: str
    lanes: int = 1

    @property
    def is_float(self) -> bool:
        return not re.fullmatch(r"pred|[bsu]\d+", self.name)

    @property
    def bits(self) -> int:
        """The bits that one element takes up."""
        if self.name == "pred" or "m" in self.name:
            return 4 if self.name == "e2m1" else 8
        return int(self.name.lstrip("bsutf"))

    @property
    def dtype(self) -> np.dtype[Any]:
        """How a register of this type is held. Floats are held as their bits."""
        if self.name == "pred":
            return np.dtype(bool)
        is_signed = self.name[0] == "s" and self.lanes == 1
        return np.dtype(f"{'i' if is_signed else 'u'}{max(self.bits * self.lanes // 8, 1)}")

    def split(self, x: Array) -> list[Array]:
        if self.lanes == 1:
            return [x]
        return [part.view(Kind(self.name).dtype) for part in bits.split(x, self.bits, self.lanes)]

    def lanewise(self, function: Function) -> Function:
        """Apply a function of single elements to each of those in a register."""
        if self.lanes == 1:
            return function
        return lambda *operands: bits.join(map(function, *map(self.split, operands)), self.bits)


PRED, U32, S32, U64, F32 = map(Kind, ("pred", "u32", "s32", "u64", "f32"))


@dataclass
class Statement:
    opcode: str
    modifiers: list[str]
    operands: list[list[str]]
    """Each is a list, since `{a, b}` and `p|q` name several registers."""
    names: Mapping[str, str]
    """The registers in scope, each with a name that is unique in the program."""
    labels: Mapping[str, int]

    def has(self, modifier: str) -> bool:
        return bool(self.choice(modifier))

    def choice(self, *modifiers: str) -> str:
        """Take the first of these that is there, or give ""."""
        if found := next((each for each in self.modifiers if each in modifiers), ""):
            self.modifiers.remove(found)
        return found

    def kind(self) -> Kind:
        """Take the next type."""
        for modifier in self.modifiers:
            if found := _TYPE.fullmatch(modifier):
                self.modifiers.remove(modifier)
                return Kind(found[1], int(found[2] or 1))
        raise AssemblyError("on this type")

    @property
    def is_on_floats(self) -> bool:
        found = filter(None, map(_TYPE.fullmatch, self.modifiers))
        return any(Kind(each[1]).is_float for each in found)

    @property
    def inputs(self) -> list[str]:
        return [text for operand in self.operands[1:] for text in operand]

    def build(self, compute: Function, *kinds: Kind, results: int = 1, **more: Any) -> Instruction:
        """The usual instruction: its first operand takes the results, and the rest have `kinds`."""
        if len(self.inputs) != len(kinds) or len(self.operands[0]) != results:
            raise AssemblyError("with these operands")
        return Instruction(
            list(map(self.source, self.inputs, kinds)), self.targets, compute, **more
        )

    @property
    def targets(self) -> list[str | None]:
        return [None if text == "_" else self.register(text) for text in self.operands[0]]

    def register(self, text: str) -> str:
        if text not in self.names:
            raise AssemblyError(f"with the operand {text}")
        return self.names[text]

    def source(self, text: str, kind: Kind) -> Source:
        value = None if text in self.names else _constant(text, kind)
        return Source(self.register(text) if value is None else value, kind.dtype)

    def number(self) -> int:
        """Take the last operand, which is a constant."""
        if (value := bits.integer(self.operands.pop()[0])) is None:
            raise AssemblyError("with these operands")
        return value


def _constant(text: str, kind: Kind) -> Array | None:
    format = floats.F64 if kind.bits * kind.lanes == 64 else floats.F32
    if found := _EXACT_FLOAT.fullmatch(text):
        written = floats.F32 if found[2] else floats.F64
        sign = bool(found[1]) << written.bits - 1
        code = bits.constant(int(found[2] or found[3], 16) ^ sign, bits.unsigned(written.bits))
        if written is format:
            return code.astype(kind.dtype)
        value = floats.decode(code, written)
    elif (whole := bits.integer(text)) is not None and kind not in (F32, Kind("f64")):
        return bits.constant(whole, kind.dtype)
    elif _DECIMAL.fullmatch(text) and kind.bits >= 32 and kind.lanes == 1:
        value = np.array([float(text)])
    else:
        return None
    return floats.encode(value, format).astype(kind.dtype)


Builder = Callable[[Statement], Instruction]
BUILDERS: dict[tuple[str, bool], Builder] = {}
"""By opcode, and by whether the statement has a float among its types."""


def instruction(opcodes: str, *, on_floats: bool | None = None) -> Callable[[Builder], Builder]:
    def register(builder: Builder) -> Builder:
        for is_float in (False, True) if on_floats is None else (on_floats,):
            BUILDERS.update({(opcode, is_float): builder for opcode in opcodes.split()})
        return builder

    return register
