"""AMDGCN's instructions that reach beyond registers."""

import re

from workbench.emulator.assembly.amdgcn.statement import Statement, instruction
from workbench.emulator.assembly.program import (
    AssemblyError,
    Barrier,
    Fence,
    Instruction,
    Special,
    Trap,
)

_DIES = {"gfx942": 8, "gfx950": 8}


@instruction(r"s_(?:waitcnt|nop|sleep|setprio)|v_nop")
def _nothing(_statement: Statement) -> Instruction:
    return Instruction()


@instruction(r"s_barrier")
def _barrier(_statement: Statement) -> Instruction:
    return Instruction(effect=Barrier())


@instruction(r"s_trap")
def _trap(_statement: Statement) -> Instruction:
    return Instruction(effect=Trap())


@instruction(r"buffer_(wbl2|inv)")
def _fence(statement: Statement, action: str) -> Instruction:
    """Writing the cache back releases, and dropping it acquires. `sc1` is for the whole GPU."""
    statement.has("sc0")
    order = "release" if action == "wbl2" else "acquire"
    return Instruction(effect=Fence(order) if statement.has("sc1") else None)


@instruction(r"s_mem(?:real)?time")
def _clock(statement: Statement) -> Instruction:
    return Instruction(targets=[statement.register(statement.operands[0])], effect=Special("time"))


@instruction(r"s_getreg_b32")
def _hardware_id(statement: Statement) -> Instruction:
    """Programs take the dies in turn. Within a die, all are on the first compute unit."""
    target, field = statement.operands
    found = re.fullmatch(r"hwreg\(HW_REG_(HW|XCC)_ID, ?(\d+), ?(\d+)\)", field)
    if not found or (found[1] == "HW" and int(found[2]) < 8):  # Those bits number the wave.
        raise AssemblyError(f"with the operand {field}")
    dies = _DIES.get(statement.target, 1) if found[1] == "XCC" else 1
    return Instruction(
        targets=[statement.register(target)],
        effect=Special("smid"),
        complete=lambda x: x % dies >> int(found[2]) & (1 << int(found[3])) - 1,
    )
