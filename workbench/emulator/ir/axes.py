"""What the compiler can prove of a tile of integers or pointers, along each of its axes.

These are the three facts from which Triton chooses an access's width:

    contiguity    the tile falls into runs of so many elements, which count up by one
    divisibility  the first of each run is a multiple of this; for pointers, in bytes
    constancy     the tile falls into runs of so many equal elements

Triton does not show them, so they are derived here by its rules, which prove less than is true.
"""

import operator
import re
from collections.abc import Callable, Mapping
from functools import reduce
from math import gcd
from types import MappingProxyType
from typing import NamedTuple

from workbench.emulator.ir.graph import Graph
from workbench.emulator.ir.nodes import Operation
from workbench.emulator.ir.values import DTYPES

_ANY = 1 << 62  # It divides 0.
_CASTS = ("arith.extsi", "arith.extui", "arith.trunci", "tt.bitcast")
_BELOW, _ABOVE = ("2", "5", "6", "9"), ("3", "4", "7", "8")  # < and >=; <= and >.
_FOLDS: dict[str, Callable[[int, int], int]] = {
    **{"addi": operator.add, "subi": operator.sub, "muli": operator.mul},
    **{"andi": operator.and_, "ori": operator.or_, "xori": operator.xor},
}


class Axis(NamedTuple):
    contiguity: int = 1
    divisibility: int = 1
    constancy: int = 1

    @property
    def of_each(self) -> int:
        """What divides every element."""
        return self.divisibility if self.contiguity == 1 else 1


class Facts(NamedTuple):
    axes: tuple[Axis, ...]
    """A scalar has one."""
    value: int | None = None

    @classmethod
    def constant(cls, value: int, shape: tuple[int, ...]) -> "Facts":
        return cls(tuple(Axis(1, value & -value or _ANY, size) for size in shape or (1,)), value)

    def aligned(self, factor: int = 16) -> "Facts":
        axes = (x._replace(divisibility=max(x.divisibility, factor)) for x in self.axes)
        return Facts(tuple(axes))


Supposed = Mapping[int, Callable[[Facts], Facts]]


def prove(
    graph: Graph, values: list[int], supposed: Supposed = MappingProxyType({})
) -> dict[int, Facts]:
    """The facts of `values`, which hold all their sources. `supposed` alters those of some."""
    entry = graph.module.entry
    told = re.findall(r"\{(.*?)\}", entry.attributes.get("arg_attrs", ""))
    arguments = dict(zip(entry.regions[0][0].parameters, told, strict=False))
    facts: dict[int, Facts] = {}
    has_changed = True
    while has_changed:  # Round a loop, facts only get weaker.
        has_changed = False
        for value in values:
            shape = graph.types[value].shape or (1,)
            known = [facts[x] for x in graph.sources(value) if x in facts]
            if value in graph.merges and known:
                new = reduce(_either, known)
            elif len(known) < len(graph.sources(value)):
                continue
            elif op := graph.makers.get(value):
                new = _hinted(op, _of(op, known, shape), len(shape))
            else:
                found = re.search(r"divisibility = (\d+)", arguments.get(value, ""))
                new = Facts((Axis(1, int(found[1]) if found else 1),) * len(shape))
            new = supposed[value](new) if value in supposed else new
            new = _either(facts.get(value, new), new)
            has_changed |= new != facts.get(value)
            facts[value] = new
    return facts


def _either(one: Facts, other: Facts) -> Facts:
    axes = tuple(map(_either_axis, one.axes, other.axes))
    return Facts(axes, one.value if one.value == other.value else None)


def _either_axis(a: Axis, b: Axis) -> Axis:
    """A run that is cut short starts anywhere."""
    is_cut = a.contiguity != b.contiguity and _ANY not in (a.contiguity, b.contiguity)
    contiguity, divisibility, constancy = map(gcd, a, b)
    return Axis(contiguity, gcd(divisibility, contiguity * is_cut), constancy)


def _hinted(op: Operation, facts: Facts | None, rank: int) -> Facts:
    axes = facts.axes if facts else (Axis(),) * rank
    for field in Axis._fields if op.name != "scf.for" else ():
        if f"tt.{field}" in op.attributes:
            sizes = op.integers(f"tt.{field}") * rank  # Equal sizes are written once.
            axes = tuple(x._replace(**{field: n}) for x, n in zip(axes, sizes, strict=False))
    return Facts(axes, facts.value if facts else None)


def _of(op: Operation, operands: list[Facts], shape: tuple[int, ...]) -> Facts | None:
    name, first = op.name.partition(".")[2], next(iter(operands), Facts(()))
    if op.name in _CASTS:
        return first
    match name:
        case "constant":
            text = op.attributes["value"].replace("true", "1").replace("false", "0")
            return Facts.constant(int(text), shape) if re.fullmatch(r"-?\d+", text) else None
        case "poison":
            return Facts((Axis(_ANY, _ANY, _ANY),) * len(shape))
        case "make_range":
            return Facts((Axis(shape[0], gcd(op.integer("start"), _ANY)),))
        case "for":
            return Facts((Axis(1, gcd(*(x.axes[0].divisibility for x in operands))),))
        case "splat":
            return Facts(tuple(Axis(1, first.axes[0].divisibility, n) for n in shape), first.value)
        case "expand_dims":
            axes = list(first.axes)
            axes.insert(op.integer("axis"), Axis(1, gcd(*(x.of_each for x in axes))))
            return Facts(tuple(axes), first.value)
        case "broadcast":
            sizes = zip(first.axes, op.operand_types[0].shape, shape, strict=True)
            grown = (Axis(1, x.divisibility, new) if old == 1 else x for x, old, new in sizes)
            return Facts(tuple(grown), first.value)
        case "trans":
            return Facts(tuple(first.axes[i] for i in op.integers("order")), first.value)
        case "load":
            alike = zip(*(x.axes for x in operands[:2]), strict=True)
            return Facts(tuple(Axis(1, 1, gcd(*(x.constancy for x in each))) for each in alike))
        case "select":
            return _selected(op, *operands)
    if len(operands) != 2 or not (op.name.startswith("arith.") or name == "addptr"):
        return None
    a, b = operands
    if a.value is not None and b.value is not None and name in _FOLDS:
        return Facts.constant(_FOLDS[name](a.value, b.value), shape)
    if name[-1] == "f":
        return None
    return Facts(tuple(_binary(op, name, a, b, i, size) for i, size in enumerate(shape)))


def _selected(op: Operation, condition: Facts, a: Facts, b: Facts) -> Facts:
    if condition.value is not None:
        return a if condition.value else b
    either = _either(a, b)
    if not op.operand_types[0].shape:
        return either
    pairs = zip(either.axes, (x.constancy for x in condition.axes), strict=True)
    axes = (Axis(gcd(x.contiguity, n), x.divisibility, gcd(x.constancy, n)) for x, n in pairs)
    return Facts(tuple(axes), either.value)


def _binary(op: Operation, name: str, left: Facts, right: Facts, index: int, size: int) -> Axis:
    a, b = left.axes[index], right.axes[index]
    constancy = gcd(a.constancy, b.constancy)
    # A whole run against one number keeps its shape between the multiples of both.
    is_run, is_number = a.contiguity == size, b.constancy == size
    stretch = gcd(a.contiguity, a.divisibility, b.divisibility)
    match name:
        case "addi" | "subi" | "addptr":
            return _sum(op, a, b)
        case "muli" if 1 in (left.value, right.value):
            return a if right.value == 1 else b
        case "muli":
            return Axis(1, min(a.of_each * b.of_each, _ANY), constancy)
        case "shli":
            return Axis(1, min(a.of_each << (right.value or 0) % 64, _ANY), constancy)
        case "shrsi" | "shrui" if right.value is not None:
            return Axis(1, max(a.of_each >> right.value % 64, 1), constancy)
        case "divsi" | "divui" if right.value == 1:
            return a
        case "divsi" | "divui":
            is_shift = right.value is not None and abs(right.value) == b.divisibility
            divisibility = max(a.of_each // b.divisibility, 1) if is_shift else 1
            return Axis(1, divisibility, max(constancy, stretch * (is_run and is_number)))
        case "remsi" | "remui":
            divisibility = gcd(a.divisibility, b.divisibility) if b.constancy > 1 else 1
            return Axis(stretch if is_run and is_number else 1, divisibility, constancy)
        case "cmpi" if op.attributes["predicate"] in _BELOW and is_number:
            return Axis(constancy=max(constancy, stretch))
        case "cmpi" if op.attributes["predicate"] in _ABOVE and a.constancy == size:
            return Axis(constancy=max(constancy, gcd(b.contiguity, a.divisibility, b.divisibility)))
        case "maxsi" | "maxui" | "minsi" | "minui":
            return _either_axis(a, b)
    return Axis(constancy=constancy)


def _sum(op: Operation, a: Axis, b: Axis) -> Axis:
    pointee = op.operand_types[0].pointee
    step = DTYPES[pointee].itemsize if pointee in DTYPES else 1
    contiguity = gcd(a.contiguity, b.constancy)
    if op.name != "arith.subi":
        contiguity = max(contiguity, gcd(a.constancy, b.contiguity))
    divisibility = gcd(a.divisibility, b.divisibility * step)
    if min(a.contiguity, b.contiguity) > 1:
        cancels = op.name == "arith.subi" and a.contiguity == b.contiguity
        divisibility = divisibility if cancels else gcd(divisibility, 2)
    elif max(a.contiguity, b.contiguity) > 1:
        divisibility = gcd(divisibility, contiguity * step)
    return Axis(contiguity, divisibility, gcd(a.constancy, b.constancy))
