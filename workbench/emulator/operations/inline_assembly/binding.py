"""Read an operation's assembly, and give its operands and results their registers."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from workbench.emulator.assembly import amdgcn, ptx
from workbench.emulator.assembly.program import AssemblyError, Program
from workbench.emulator.ir import Operation, Type
from workbench.emulator.operations.inline_assembly.packs import per_register
from workbench.triton_support.targets import Target

_ESCAPE = re.compile(r"\$\$|\$\{(\d*)(?::(\w*))?\}")


@dataclass(frozen=True)
class Binding:
    program: Program
    inputs: list[list[str]]
    """The registers of each operand."""
    outputs: list[list[str]]


def bind(op: Operation, target: Target) -> Binding:
    constraints = [each.strip() for each in op.attributes["constraints"].split(",")]
    operands = [each for each in constraints if each and not each.startswith("~")]
    names: dict[str, str] = {}
    for number, constraint in enumerate(operands):
        if constraint.isdigit():  # It is tied to that result's register.
            names[f"${number}"] = names[f"${constraint}"]
        elif fixed := re.fullmatch(r"=?&?\{(\w+)\}", constraint):
            names[f"${number}"] = fixed[1]
        elif re.fullmatch(r"=?&?[abcdfhilnrsv]", constraint):
            names[f"${number}"] = f"${number}"
        else:
            raise AssemblyError(f"assembly with the constraint {constraint!r}")

    text = _ESCAPE.sub(_unescaped, op.attributes["asm_string"])
    program = ptx.parse(text, names) if target.is_nvidia else amdgcn.parse(text, names, target.name)
    registers, pack = iter(names.values()), op.integer("packed_element")
    outputs = _share_out(registers, op.result_types, pack)
    return Binding(program, _share_out(registers, op.operand_types, pack), outputs)


def _unescaped(escape: re.Match[str]) -> str:
    """`${1:r}` is `$1`. The `${:uid}` that makes a label unique is not needed."""
    return "$" if escape[0] == "$$" else f"${escape[1]}" if escape[1] else "_"


def _share_out(registers: Iterator[str], kinds: Sequence[Type], pack: int) -> list[list[str]]:
    return [list(islice(registers, pack // per_register(x.element, pack))) for x in kinds]
