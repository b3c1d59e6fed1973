"""PTX's arithmetic on integers, and its operations on bits."""

import operator
from typing import Any

import numpy as np

from workbench.emulator.assembly import bits
from workbench.emulator.assembly.program import AssemblyError, Function, Instruction, Source
from workbench.emulator.assembly.ptx.statement import S32, U32, Kind, Statement, instruction
from workbench.emulator.ir.values import Array, as_unsigned

_CARRY = "carry flag"


def _quotient(x: Array, y: Array) -> Any:
    return np.where(y == 0, bits.constant(-1, x.dtype), (x - np.fmod(x, y)) // y)


def _extended(x: Array, length: Array) -> Any:
    return bits.extract(x, np.zeros(1, np.uint32), length)


def _insert(field: Array, x: Array, start: Array, length: Array) -> Any:
    start = np.minimum(start & 255, 64).astype(x.dtype)
    mask = bits.low_bits(length & 255, x.dtype) << start
    return x & ~mask | field << start & mask


def _shift(shift: Function) -> Function:
    return lambda x, count: shift(x, np.minimum(count, 64).astype(x.dtype))


_PLAIN: dict[str, tuple[Function, str]] = {
    # A letter for each operand: "t" has the instruction's type, and "u" is a u32.
    "abs": (np.abs, "t"),
    "and": (operator.and_, "tt"),
    "bfe": (lambda x, start, length: bits.extract(x, start & 255, length & 255), "tuu"),
    "bfi": (_insert, "ttuu"),
    "brev": (bits.reversed_bits, "t"),
    "clz": (lambda x: 8 * x.itemsize - bits.bit_length(x), "t"),
    "cnot": (lambda x: (x == 0).astype(x.dtype), "t"),
    "div": (_quotient, "tt"),
    "neg": (np.negative, "t"),
    "not": (operator.invert, "t"),
    "or": (operator.or_, "tt"),
    "popc": (np.bitwise_count, "t"),
    "rem": (np.fmod, "tt"),
    "sad": (lambda x, y, z: np.maximum(x, y) - np.minimum(x, y) + z, "ttt"),
    "shl": (_shift(operator.lshift), "tu"),
    "shr": (_shift(operator.rshift), "tu"),
    "xor": (operator.xor, "tt"),
}


@instruction(" ".join(_PLAIN), on_floats=False)
def _plain(statement: Statement) -> Instruction:
    (function, letters), kind = _PLAIN[statement.opcode], statement.kind()
    return statement.build(kind.lanewise(function), *(kind if x == "t" else U32 for x in letters))


@instruction("min max", on_floats=False)
def _extreme(statement: Statement) -> Instruction:
    pick, kind = np.minimum if statement.opcode == "min" else np.maximum, statement.kind()
    function = (lambda x, y: np.maximum(pick(x, y), 0)) if statement.has("relu") else pick
    return statement.build(kind.lanewise(function), kind, kind)


@instruction("add sub addc subc", on_floats=False)
def _sum(statement: Statement) -> Instruction:
    kind, subtracts = statement.kind(), statement.opcode.startswith("sub")
    combine = operator.sub if subtracts else operator.add
    if kind == S32 and statement.has("sat"):
        return statement.build(
            lambda x, y: bits.saturated(combine(x.astype(np.int64), y), x.dtype), kind, kind
        )
    return _carrying(statement, statement.build(kind.lanewise(combine), kind, kind), subtracts)


def _carrying(statement: Statement, made: Instruction, subtracts: bool = False) -> Instruction:
    """Have a sum take the carry flag, as `addc` does, and set it, as `.cc` does."""
    takes, sets, plain = statement.opcode.endswith("c"), statement.has("cc"), made.compute

    def compute(*operands: Array) -> list[Array]:
        *terms, carry = operands if takes else (*operands, np.zeros(1, bool))
        total = as_unsigned(plain(*terms))
        if subtracts:
            first = as_unsigned(terms[0])
            return [total - carry, (total > first) | (total < carry)][: 1 + sets]
        last = as_unsigned(terms[-1])
        return [total + carry, (total < last) | (total + carry < total)][: 1 + sets]

    if takes or sets:
        made.sources = [*made.sources, *[Source(_CARRY, np.dtype(bool))] * takes]
        made.targets, made.compute = [*made.targets, *[_CARRY] * sets], compute
    return made


@instruction("mul mad madc mul24 mad24", on_floats=False)
def _product(statement: Statement) -> Instruction:
    part, kind = statement.choice("lo", "hi", "wide"), statement.kind()
    result = Kind(f"{kind.name[0]}{2 * kind.bits}") if part == "wide" else kind
    length = np.array([24], np.uint32)

    def product(x: Array, y: Array) -> Any:
        if statement.opcode.endswith("24"):
            whole = _extended(x, length).astype(np.int64) * _extended(y, length)
            return (whole >> 16 * (part == "hi")).astype(x.dtype)
        return bits.high_product(x, y) if part == "hi" else x.astype(result.dtype) * y

    if statement.opcode.startswith("mul"):
        return statement.build(product, kind, kind)
    made = statement.build(lambda x, y, z: product(x, y) + z, kind, kind, result)
    return _carrying(statement, made)


@instruction("dp4a dp2a")
def _dot_product(statement: Statement) -> Instruction:
    lanes, first = int(statement.opcode[2]), 2 * (statement.choice("lo", "hi") == "hi")
    left = Kind(f"{statement.kind().name[0]}{32 // lanes}", lanes)
    right = Kind(f"{statement.kind().name[0]}8", 4)

    def compute(x: Array, y: Array, z: Array) -> Any:
        pairs = zip(left.split(x), right.split(y)[first:], strict=False)
        return sum((a.astype(np.int32) * b for a, b in pairs), z)

    return statement.build(compute, left, right, S32)


@instruction("bfind")
def _find_bit(statement: Statement) -> Instruction:
    kind, gives_shift = statement.kind(), statement.has("shiftamt")

    def compute(x: Array) -> Any:
        place = bits.bit_length(np.where(x < 0, ~x, x)) - 1
        return np.where(gives_shift & (place >= 0), kind.bits - 1 - place, place)

    return statement.build(compute, kind)


def _count(statement: Statement) -> Function:
    """How a count of bits is held to 32."""
    if statement.choice("wrap", "clamp") == "wrap":
        return lambda count: count & 31
    return lambda count: np.minimum(count, 32)


@instruction("bmsk")
def _bit_mask(statement: Statement) -> Instruction:
    held, kind = _count(statement), statement.kind()
    return statement.build(
        lambda start, length: bits.low_bits(held(length), kind.dtype) << held(start), U32, U32
    )


@instruction("szext")
def _extend(statement: Statement) -> Instruction:
    held = _count(statement)
    return statement.build(lambda x, length: _extended(x, held(length)), statement.kind(), U32)


@instruction("shf")
def _funnel_shift(statement: Statement) -> Instruction:
    held, is_left, kind = _count(statement), statement.choice("l", "r") == "l", statement.kind()

    def compute(low: Array, high: Array, count: Array) -> Any:
        shift = 32 - held(count) if is_left else held(count)
        return (bits.join([low, high], 32) >> shift).astype(np.uint32)

    return statement.build(compute, kind, kind, U32)


@instruction("lop3")
def _three_way(statement: Statement) -> Instruction:
    table, kind = statement.number(), statement.kind()
    return statement.build(lambda a, b, c: bits.truth_table(a, b, c, table), kind, kind, kind)


_PERMUTATIONS = {  # The selector that each value of the last operand's two low bits stands for.
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


@instruction("prmt")
def _permute(statement: Statement) -> Instruction:
    """Each nibble of the selector picks one of eight bytes. Its top bit picks just the sign."""
    mode, kind = statement.choice(*_PERMUTATIONS), statement.kind()

    def compute(low: Array, high: Array, selector: Array) -> Array:
        selector = np.array(_PERMUTATIONS[mode], np.uint32)[selector & 3] if mode else selector
        pool, nibbles = bits.join([low, high], 32), bits.split(selector, 4, 4)
        picked = [(pool >> 8 * (nibble & 7)).astype(np.int8) for nibble in nibbles]
        return bits.join(map(lambda x, n: x >> (7 * (n >> 3)).view(np.int8), picked, nibbles), 8)

    if kind.bits != 32:
        raise AssemblyError("on this type")
    return statement.build(compute, kind, kind, kind)
