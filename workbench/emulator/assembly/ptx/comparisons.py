"""PTX's comparisons, and the instructions that choose by one."""

import operator
from typing import Any

import numpy as np

from workbench.emulator.assembly import bits, floats
from workbench.emulator.assembly.program import AssemblyError, Function, Instruction
from workbench.emulator.assembly.ptx.arithmetic import format_of, reader
from workbench.emulator.assembly.ptx.statement import PRED, Kind, Statement, instruction
from workbench.emulator.ir.values import Array

_COMPARISONS: dict[str, Function] = {
    **{name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")},
    **{"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge},
    "ne": lambda x, y: (x < y) | (x > y),
    "num": lambda x, y: (x == x) & (y == y),
}
_OPPOSITES = {
    **{"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt"},
    "nan": "num",
}
_LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}


def _values(statement: Statement, kind: Kind) -> Function:
    return reader(format_of(kind), statement.has("ftz")) if kind.is_float else lambda x: x


def _comparison(statement: Statement, kind: Kind) -> tuple[Function, list[Kind]]:
    """A function that gives `setp`'s two predicates, and the types of its operands."""
    name, logic = statement.choice(*_COMPARISONS, *_OPPOSITES), statement.choice(*_LOGIC)
    if not name:
        raise AssemblyError("with this comparison")
    compare, read = _COMPARISONS[_OPPOSITES.get(name, name)], _values(statement, kind)
    is_negated = statement.operands[-1][0].startswith("!")
    statement.operands[-1][0] = statement.operands[-1][0].lstrip("! ")

    def compute(x: Array, y: Array, other: Array | None = None) -> list[Array]:
        pairs = zip(kind.split(x), kind.split(y), strict=True)
        found = [compare(read(a), read(b)) ^ (name in _OPPOSITES) for a, b in pairs]
        found = found if kind.lanes == 2 else [found[0], ~found[0]]
        return found if other is None else [_LOGIC[logic](p, other ^ is_negated) for p in found]

    return compute, [kind, kind, *[PRED] * bool(logic)]


@instruction("setp")
def _set_predicate(statement: Statement) -> Instruction:
    (compare, kinds), count = _comparison(statement, statement.kind()), len(statement.operands[0])
    return statement.build(lambda *x: compare(*x)[:count], *kinds, results=count)


@instruction("set")
def _set(statement: Statement) -> Instruction:
    """Truth is 1.0 in a float, and all ones in an integer."""
    result, kind = statement.kind(), statement.kind()
    compare, kinds = _comparison(statement, kind)
    width = result.bits * result.lanes // kind.lanes
    true = bits.constant(-1, bits.unsigned(width))
    if result.is_float:
        true = floats.encode(np.ones(1), format_of(result))
    return statement.build(
        lambda *x: bits.join([p * true for p in compare(*x)[: kind.lanes]], width), *kinds
    )


@instruction("selp")
def _select(statement: Statement) -> Instruction:
    kind = statement.kind()
    return statement.build(lambda x, y, p: np.where(p, x, y), kind, kind, PRED)


@instruction("slct")
def _select_by_sign(statement: Statement) -> Instruction:
    kind, tested = statement.kind(), statement.kind()
    read = _values(statement, tested)
    return statement.build(lambda x, y, z: np.where(read(z) >= 0, x, y), kind, kind, tested)


@instruction("testp")
def _classify(statement: Statement) -> Instruction:
    kind = statement.kind()
    format = format_of(kind)

    def is_subnormal(x: Array) -> Any:
        return (x != 0) & (np.abs(x) < 2.0**format.min_exponent)

    tests: dict[str, Function] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda x: x == x,
        "notanumber": np.isnan,
        "normal": lambda x: np.isfinite(x) & ~is_subnormal(x),  # PTX counts zero as normal.
        "subnormal": is_subnormal,
    }
    name = statement.choice(*tests)
    return statement.build(lambda x: tests[name](floats.decode(x, format)), kind)
