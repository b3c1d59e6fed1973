"""PTX's instructions that reach beyond registers: branches, memory, fences and barriers."""

import re
from typing import Any

from workbench.emulator.assembly import bits
from workbench.emulator.assembly.program import (
    Access,
    AssemblyError,
    Barrier,
    Fence,
    Instruction,
    Jump,
    Trap,
)
from workbench.emulator.assembly.ptx.statement import U64, Kind, Statement, instruction
from workbench.emulator.ir.values import Array

_ADDRESS = re.compile(r"\[\s*([\w$%]+)\s*([-+].*)?\]")
_CACHE_HINT = re.compile(
    r"c[agsuv]|lu|nc|w[bt]|L[12]::(evict_\w+|no_allocate|\d+B|cache_hint)|level::\w+"
)
_ORDERS = ("weak", "volatile", "relaxed", "acquire", "release", "acq_rel")
_SCOPES = ("cta", "gpu", "sys")


def _take_hints(statement: Statement) -> None:
    statement.modifiers[:] = [x for x in statement.modifiers if not _CACHE_HINT.fullmatch(x)]


@instruction("bra")
def _branch(statement: Statement) -> Instruction:
    statement.has("uni")
    if (label := statement.operands[0][0]) not in statement.labels:
        raise AssemblyError("to a label outside its assembly")
    return Instruction(effect=Jump(statement.labels[label]))


@instruction("trap")
def _trap(_statement: Statement) -> Instruction:
    return Instruction(effect=Trap())


@instruction("griddepcontrol nanosleep prefetch prefetchu")
def _nothing(statement: Statement) -> Instruction:
    """Launches never overlap here, no time passes, and there is no cache."""
    statement.choice("wait", "launch_dependents", "u32", "global")
    statement.choice("L1", "L2")
    _take_hints(statement)
    return Instruction()


@instruction("cp")
def _bulk_prefetch(statement: Statement) -> Instruction:
    if not all(map(statement.has, ("async", "bulk", "prefetch", "L2", "global"))):
        raise AssemblyError
    _take_hints(statement)
    return Instruction()


@instruction("createpolicy")
def _cache_policy(statement: Statement) -> Instruction:
    statement.has("fractional")
    _take_hints(statement)
    policy = bits.constant(0, statement.kind().dtype)
    return Instruction(targets=statement.targets, compute=lambda: policy)


@instruction("bar barrier")
def _barrier(statement: Statement) -> Instruction:
    if not statement.has("sync"):
        raise AssemblyError
    if statement.has("warp"):  # A warp's threads never part here.
        return Instruction()
    for modifier in ("cta", "aligned"):
        statement.has(modifier)
    return Instruction(effect=Barrier(statement.number() if statement.inputs else None))


@instruction("fence membar")
def _fence(statement: Statement) -> Instruction:
    """A fence for one program, or between kinds of access, orders nothing between programs."""
    is_proxy = statement.has("proxy")
    if is_proxy:
        statement.choice("alias", "async", "tensormap::generic")
        statement.choice("global", "shared::cta", "shared::cluster")
    order = statement.choice("sc", "acq_rel", "acquire", "release").replace("sc", "")
    if statement.choice(*_SCOPES, "gl") == "cta" or is_proxy:
        return Instruction()
    return Instruction(effect=Fence(order or "acq_rel"))


@instruction("ld ldu st atom red")
def _access(statement: Statement) -> Instruction:
    opcode, kind = statement.opcode, statement.kind()
    action = {"ld": "load", "ldu": "load", "st": "store"}.get(opcode) or statement.choice(
        "add", "and", "or", "xor", "exch", "cas", "min", "max"
    )
    if not action:
        raise AssemblyError("with this operation")
    if "L2::cache_hint" in statement.modifiers:
        statement.operands.pop()
    _take_hints(statement)
    statement.has("noftz")
    count = int(statement.choice("v2", "v4", "v8")[1:] or 1) * kind.lanes
    access = Access(
        f"u{action}" if action in ("min", "max") and kind.name[0] == "u" else action,
        kind.name if kind.is_float else f"i{kind.bits}",
        count,
        statement.choice(*_ORDERS) or ("relaxed" if opcode in ("atom", "red") else "weak"),
        statement.choice(*_SCOPES) == "cta",
        statement.choice("global", "local", "param", "const", "shared") or "global",
    )
    gives = opcode not in ("st", "red")
    (address,), *values = statement.operands[gives:]
    found = _ADDRESS.fullmatch(address)
    if not found or (offset := bits.integer(found[2] or "0")) is None:
        raise AssemblyError("with this address")

    def compute(base: Array, *operands: Array) -> list[Array]:
        return [
            base + bits.constant(offset, U64.dtype),
            *(x for v in operands for x in kind.split(v)),
        ]

    def complete(*elements: Array) -> list[Any]:
        if kind.lanes == 1:
            return [x.view(kind.dtype) for x in elements]
        return [bits.join(elements[i : i + 2], kind.bits) for i in range(0, count, 2)]

    sources = [statement.source(found[1], Kind("u64"))]
    sources += [statement.source(text, kind) for value in values for text in value]
    return Instruction(sources, statement.targets if gives else (), compute, access, complete)
