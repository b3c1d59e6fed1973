"""AMDGCN's instructions that reach beyond registers."""

import re
from typing import Any

from workbench.emulator.assembly import bits
from workbench.emulator.assembly.amdgcn.statement import Statement, dtype_of, instruction
from workbench.emulator.assembly.program import (
    Access,
    AssemblyError,
    Barrier,
    Fence,
    Instruction,
    Special,
    Trap,
)
from workbench.emulator.ir.values import Array

_WIDTHS = {"byte": 8, "short": 16, "dword": 32, "dwordx2": 64}
_UPDATES = {"swap": "exch", "smin": "min", "smax": "max"}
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


@instruction(rf"global_(load|store)_([us]?)({'|'.join(_WIDTHS)})")
def _load_or_store(statement: Statement, action: str, sign: str, size: str) -> Instruction:
    """One that goes past the compute unit's cache is how LLVM spells a relaxed atomic."""
    is_coherent = statement.has("sc1") | statement.has("glc")
    access = Access(action, f"i{_WIDTHS[size]}", order="relaxed" if is_coherent else "weak")
    return _access(statement, access, gives=action == "load", is_signed=sign == "s")


@instruction(r"global_atomic_(swap|add|[su]min|[su]max|and|or|xor)(_x2)?()")
@instruction(r"global_atomic_(add)_()(f32|f64)")
def _atomic(statement: Statement, action: str, wide: str | None, floats: str) -> Instruction:
    statement.has("sc1")
    element = floats or ("i64" if wide else "i32")
    access = Access(_UPDATES.get(action, action), element, order="relaxed")
    return _access(statement, access, gives=statement.has("sc0") | statement.has("glc"))


def _access(
    statement: Statement, access: Access, gives: bool, is_signed: bool = False
) -> Instruction:
    """Its operands are a result, an address, a value, and `off` or a base for that address."""
    for hint in ("nt", "slc", "sc0"):
        statement.has(hint)
    offset = bits.constant(int(statement.modifiers.pop("offset", "0"), 0), dtype_of("u64"))
    first, last = int(gives), len(statement.operands) - 1
    parts = (
        [(first, "u64")] if statement.operands[last] == "off" else [(last, "u64"), (first, "u32")]
    )
    values = [(position, access.element) for position in range(first + 1, last)]
    dtype = dtype_of(("i" if is_signed else "u") + access.element[1:])

    def compute(*operands: Array) -> list[Any]:
        return [sum(operands[: len(parts)], offset), *operands[len(parts) :]]

    return Instruction(
        [statement.source(*each)[0] for each in (*parts, *values)],
        [statement.register(text) for text in statement.operands[:first]],
        compute,
        access,
        lambda x: x.view(dtype),
    )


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
