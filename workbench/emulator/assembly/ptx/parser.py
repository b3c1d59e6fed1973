"""Read PTX: statements, labels and declarations, in blocks that each have their own names."""

import re
from collections import ChainMap
from collections.abc import Iterator, Mapping

from workbench.emulator.assembly.program import AssemblyError, Guard, Instruction, Program
from workbench.emulator.assembly.ptx.statement import BUILDERS, Statement

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.S)
_PIECE = re.compile(r"\s*(?:([{}])|([\w$%]+)\s*:(?!:)|([^;]*);|(\S.*))", re.S)
_DECLARATION = re.compile(r"\.reg\s*\.\w+\s+([^.]*)")
_STATEMENT = re.compile(r"(?:@\s*(!?)\s*([\w$%]+)\s+)?([\w.:]*)\s*(.*)")
_OPERAND = re.compile(r"\s*(?:\{([^}]*)\}|(\[[^]]*\]|[^,]+))\s*,?")


def parse(text: str, registers: Mapping[str, str]) -> Program:
    """`registers` maps each name that the text may use without declaring it to a register."""
    statements = list(_statements(_COMMENT.sub("", text), registers))  # Now all labels are known.
    return [_instruction(*each) for each in statements]


def _statements(
    text: str, registers: Mapping[str, str]
) -> Iterator[tuple[str, Mapping[str, str], Mapping[str, int]]]:
    names, labels, count = ChainMap(dict(registers)), ChainMap[str, int](), 0
    for number, (brace, label, statement, rest) in enumerate(_PIECE.findall(text)):
        statement = " ".join((statement or rest).split())
        if brace == "{":
            names, labels = names.new_child(), labels.new_child()
        elif brace:
            names, labels = names.parents, labels.parents
        elif label:
            labels[label] = count
        elif declared := _DECLARATION.fullmatch(statement):
            for stem, many in re.findall(r"([\w$%]+)\s*(?:<\s*(\d+)\s*>)?", declared[1]):
                several = [f"{stem}{index}" for index in range(int(many))] if many else [stem]
                names.update({name: f"{name} {number}" for name in several})
        elif statement and not statement.startswith(".pragma"):
            count += 1
            yield statement, names, labels


def _instruction(text: str, names: Mapping[str, str], labels: Mapping[str, int]) -> Instruction:
    parts = _STATEMENT.fullmatch(text)
    assert parts is not None, "it matches any line"
    negation, guard, name, rest = parts.groups()
    opcode, *modifiers = name.split(".")
    operands = [
        [each.strip() for each in (vector.split(",") if vector else [single])]
        for vector, single in _OPERAND.findall(rest)
    ]
    if operands and "|" in operands[0][0]:
        operands[0] = [each.strip() for each in operands[0][0].split("|")]
    statement = Statement(opcode, modifiers, operands, names, labels)
    try:
        if (builder := BUILDERS.get((opcode, statement.is_on_floats))) is None:
            raise AssemblyError
        made = builder(statement)
        if statement.modifiers:
            raise AssemblyError(f"with the modifier .{statement.modifiers[0]}")
        made.guard = Guard(statement.register(guard), not negation) if guard else None
    except AssemblyError as detail:
        what = f"the PTX instruction {name or text} {detail}".rstrip()
        raise AssemblyError(f"{what}, in {text!r}") from None
    made.text = text
    return made
