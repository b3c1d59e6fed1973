"""AMDGCN's arithmetic, bit operations and comparisons."""

import operator
from collections.abc import Iterable
from functools import partial, reduce
from typing import Any

import numpy as np

from workbench.emulator.assembly import bits, floats
from workbench.emulator.assembly.amdgcn.statement import Statement, dtype_of, instruction
from workbench.emulator.assembly.floats import F32, F64, FORMATS
from workbench.emulator.assembly.program import Function, Instruction
from workbench.emulator.ir.values import Array

_24 = np.array([24], np.uint32)


def _either(names: Iterable[str]) -> str:
    return f"({'|'.join(names)})"


def _least(*operands: Array) -> Array:
    return reduce(floats.minimum if operands[0].dtype.kind == "f" else np.minimum, operands)


def _greatest(*operands: Array) -> Array:
    return reduce(floats.maximum if operands[0].dtype.kind == "f" else np.maximum, operands)


def _median(x: Array, y: Array, z: Array) -> Array:
    """With a NaN among them, it gives the least."""
    middle = _greatest(_least(x, y), _least(_greatest(x, y), z))
    return np.where((x != x) | (y != y) | (z != z), _least(x, y, z), middle)


def _count(n: Array) -> Any:
    return n & 8 * n.itemsize - 1


def _short_product(x: Array, y: Array) -> Any:
    return bits.extract(x, _24 * 0, _24) * bits.extract(y, _24 * 0, _24)


def _permute(high: Array, low: Array, selector: Array) -> Array:
    """Each byte of the selector picks one of eight bytes, the sign of an odd one, 0 or 255."""
    pool = bits.join([low, high], 32)

    def byte(n: Array) -> Array:
        sign = (pool >> 16 * (n & 3) + 15 & 1) * 255
        picked = np.where(n < 8, pool >> 8 * (n & 7), sign).astype(np.uint8)
        return np.where(n < 12, picked, (n > 12) * np.uint8(255))

    return bits.join(map(byte, bits.split(selector, 8, 4)), 8)


_ORDERING: dict[str, tuple[Function, int]] = {  # Each function, with the number of its operands.
    **{"min": (_least, 2), "min3": (_least, 3), "med3": (_median, 3)},
    **{"max": (_greatest, 2), "max3": (_greatest, 3)},
}
_OF_INTEGERS: dict[str, tuple[Function, int]] = {
    **_ORDERING,
    **{name: (getattr(operator, f"__{name}__"), 2) for name in ("add", "sub", "and", "or", "xor")},
    "add3": (lambda x, y, z: x + y + z, 3),
    "add_lshl": (lambda x, y, n: x + y << _count(n), 3),
    "alignbit": (lambda x, y, n: (bits.join([y, x], 32) >> (n & 31)).astype("u4"), 3),
    "alignbyte": (lambda x, y, n: (bits.join([y, x], 32) >> 8 * (n & 3)).astype("u4"), 3),
    "and_or": (lambda x, y, z: x & y | z, 3),
    "ashrrev": (lambda n, x: x >> _count(n), 2),
    "bfe": (lambda x, start, length: bits.extract(x, start & 31, length & 31), 3),
    "bfi": (lambda mask, x, y: mask & x | ~mask & y, 3),
    "bfrev": (bits.reversed_bits, 1),
    "bcnt_u32": (lambda x, y: np.bitwise_count(x) + y, 2),
    "ffbl": (lambda x: bits.bit_length(x & -x) - 1, 1),
    "lshl_add": (lambda x, n, y: (x << _count(n)) + y, 3),
    "lshl_or": (lambda x, n, y: x << _count(n) | y, 3),
    "lshlrev": (lambda n, x: x << _count(n), 2),
    "lshrrev": (lambda n, x: x >> _count(n), 2),
    "mad": (lambda x, y, z: x * y + z, 3),
    "mov": (lambda x: x, 1),
    "mul_hi": (bits.high_product, 2),
    "mul_lo": (operator.mul, 2),
    "not": (operator.invert, 1),
    "or3": (lambda x, y, z: x | y | z, 3),
    "perm": (_permute, 3),
    "subrev": (lambda x, y: y - x, 2),
    "xad": (lambda x, y, z: (x ^ y) + z, 3),
    "xnor": (lambda x, y: ~(x ^ y), 2),
}
_TRANSCENDENTAL: dict[str, Function] = {  # On f32 these flush subnormals. Angles are in turns.
    "cos": lambda x: np.cos(2 * np.pi * np.fmod(x, 1)),
    "exp": np.exp2,
    "log": np.log2,
    "rcp": np.reciprocal,
    "rsq": lambda x: 1 / np.sqrt(x),
    "sin": lambda x: np.sin(2 * np.pi * np.fmod(x, 1)),
    "sqrt": np.sqrt,
}
_OF_FLOATS: dict[str, tuple[Function, int]] = {
    **_ORDERING,
    **{name: (function, 1) for name, function in _TRANSCENDENTAL.items()},
    **{name: (getattr(np, name), 1) for name in ("ceil", "floor", "trunc")},
    "add": (np.add, 2),
    "fma": (floats.fma, 3),
    "mul": (np.multiply, 2),
    "rndne": (np.rint, 1),
    "sub": (np.subtract, 2),
    "subrev": (lambda x, y: y - x, 2),
}
_COMPARISONS: dict[str, Function] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "lg": lambda x, y: (x < y) | (x > y),
    "o": lambda x, y: (x == x) & (y == y),
    "u": lambda x, y: (x != x) | (y != y),
}


def _packed(statement: Statement, function: Function, kind: str, count: int) -> Instruction:
    """Each half of the result is made from the halves that `op_sel` or `op_sel_hi` picks."""
    dtype = dtype_of(kind)
    width, is_float = 8 * dtype.itemsize, kind[0] == "f"
    picks = statement.flags("op_sel"), statement.flags("op_sel_hi", 1)
    signs = [statement.flags(name) if is_float else [0] * 4 for name in ("neg_lo", "neg_hi")]

    def half(operands: tuple[Array, ...], picked: list[int], negated: list[int]) -> Any:
        halves = (bits.split(x, width, 2)[i] for x, i in zip(operands, picked, strict=False))
        flipped = (x ^ flag << width - 1 for x, flag in zip(halves, negated, strict=False))
        return function(*(x.view(dtype) for x in flipped))

    def compute(*operands: Array) -> Array:
        return bits.join(map(partial(half, operands), picks, signs), width)

    return statement.build(compute, kind, *[f"{kind}x2"] * count)


@instruction(rf"v_(pk_)?{_either(_OF_INTEGERS)}_([biu](?:16|32))")
@instruction(r"[sv]_()(mov)_(b32|b64)")
def _on_integers(statement: Statement, packed: str | None, name: str, kind: str) -> Instruction:
    function, count = _OF_INTEGERS[name]
    if packed and kind.endswith("16"):
        return _packed(statement, function, kind, count)
    return statement.build(lambda *x: function(*x).view(f"u{x[0].itemsize}"), kind, *[kind] * count)


@instruction(r"v_(mul|mad)_([iu]32)_[iu]24")
def _multiply_24(statement: Statement, name: str, kind: str) -> Instruction:
    kinds = [kind] * (2 if name == "mul" else 3)
    return statement.build(lambda x, y, z=0: _short_product(x, y) + z, kind, *kinds)


@instruction(r"v_bitop3_(b16|b32)")
def _three_way(statement: Statement, kind: str) -> Instruction:
    table = int(statement.modifiers.pop("bitop3", "0"), 0)
    return statement.build(partial(bits.truth_table, table=table), kind, *[kind] * 3)


@instruction(rf"v_(pk_)?{_either(_OF_FLOATS)}_(f16|f32|f64)")
@instruction(r"v_()(fmac)_(f32|f64)")
def _on_floats(statement: Statement, packed: str | None, name: str, kind: str) -> Instruction:
    if name == "fmac":
        name, statement.operands = "fma", [*statement.operands, statement.operands[0]]
    (function, count), format = _OF_FLOATS[name], FORMATS[kind]
    if name == "fma":
        function = partial(function, format=format, rounding=np.rint)
    limit = floats.unit_interval if statement.has("clamp") else lambda x: x
    is_flushed = name in _TRANSCENDENTAL and format is F32
    flush = partial(floats.flushed, format=format) if is_flushed else lambda x: x

    def compute(*operands: Array) -> Array:
        x = function(*(floats.decode(flush(each), format) for each in operands))
        return flush(floats.encode(limit(x), format))

    made = (
        _packed(statement, compute, kind, count)
        if packed
        else statement.build(compute, kind, *[kind] * count)
    )
    made.flops = {"f64" if format is F64 else "f32": (1 + bool(packed)) * (1 + (name == "fma"))}
    return made


@instruction(r"v_ldexp_f32")
def _scale(statement: Statement) -> Instruction:
    return statement.build(
        lambda x, n: floats.encode(np.ldexp(floats.decode(x, F32), n), F32), "f32", "f32", "i32"
    )


@instruction(rf"v_cmp_(n?){_either(_COMPARISONS)}_([fiu](?:16|32|64))")
def _compare(statement: Statement, negation: str, name: str, kind: str) -> Instruction:
    read = partial(floats.decode, format=FORMATS[kind]) if kind[0] == "f" else lambda x: x
    return statement.build(
        lambda x, y: _COMPARISONS[name](read(x), read(y)) ^ bool(negation), "mask", kind, kind
    )


@instruction(r"v_cndmask_b32")
def _select(statement: Statement) -> Instruction:
    return statement.build(lambda x, y, mask: np.where(mask, y, x), "b32", "f32", "f32", "mask")
