"""What both instruction sets do with the bits of integers."""

import ast
import operator
import re
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import numpy as np

from workbench.emulator.ir.values import Array, as_unsigned

_OPERATORS: dict[type, Callable[..., int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: lambda x, y: x << y % 64,
    ast.RShift: operator.rshift,
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
    ast.UAdd: operator.pos,
}


def integer(text: str) -> int | None:
    """The value of an integer in C's notation, or of a simple expression of them."""

    def value(node: ast.expr) -> int:
        match node:
            case ast.Constant(value=int(number)):
                return number
            case ast.UnaryOp():
                return _OPERATORS[type(node.op)](value(node.operand))
            case ast.BinOp():
                return _OPERATORS[type(node.op)](value(node.left), value(node.right))
        raise KeyError(node)

    text = re.sub(r"\b0(?=\d)", "0o", re.sub(r"(?<=[\da-fA-F])U\b", "", text.strip()))
    try:
        return value(ast.parse(text, mode="eval").body) if re.match(r"[\d(~+-]", text) else None
    except (SyntaxError, KeyError):
        return None


def unsigned(bits: int) -> np.dtype[Any]:
    return np.dtype(f"u{max(bits // 8, 1)}")


def constant(value: int, dtype: np.dtype[Any]) -> Array:
    return np.array([value % 2**64], np.uint64).astype(dtype)


def split(x: Array, bits: int, count: int) -> list[Array]:
    """The lowest `count` fields of `x`, from the lowest up."""
    fields = [(as_unsigned(x) >> bits * index).astype(unsigned(bits)) for index in range(count)]
    return [each & (1 << bits) - 1 for each in fields] if bits < 8 else fields


def join(fields: Iterable[Array], bits: int) -> Array:
    parts = list(map(as_unsigned, fields))
    dtype = unsigned(bits * len(parts))
    shifted: list[Array] = [x.astype(dtype) << bits * i for i, x in enumerate(parts)]
    return reduce(operator.or_, shifted)


def bit_length(x: Array) -> Array:
    x = as_unsigned(x)
    for shift in (1, 2, 4, 8, 16, 32):
        x = x | x >> shift
    return np.asarray(np.bitwise_count(x), np.int32)


def reversed_bits(x: Array) -> Array:
    backwards = np.packbits(np.unpackbits(x.byteswap().view(np.uint8)), bitorder="little")
    return backwards.view(x.dtype)


def low_bits(count: Array, dtype: np.dtype[Any]) -> Any:
    """NumPy shifts by the width or more as a GPU does that clamps the count."""
    return ~(~np.zeros(1, dtype) << np.minimum(count, 64).astype(dtype))


def extract(x: Array, start: Array, length: Array) -> Any:
    """A field of `x`. If that is signed, the field's last bit is extended."""
    field = x >> np.minimum(start, 64).astype(x.dtype)
    spare = (8 * x.itemsize - np.minimum(length, 8 * x.itemsize)).astype(x.dtype)
    return field << spare >> spare


def high_product(x: Array, y: Array) -> Any:
    if x.itemsize < 8:
        return (x.astype(f"{x.dtype.kind}8") * y >> 8 * x.itemsize).astype(x.dtype)
    (a, b), (c, d) = ((as_unsigned(v) >> 32, as_unsigned(v) & 0xFFFFFFFF) for v in (x, y))
    carried = (b * d >> 32) + (a * d & 0xFFFFFFFF) + (b * c & 0xFFFFFFFF)
    high = (a * c + (a * d >> 32) + (b * c >> 32) + (carried >> 32)).astype(x.dtype)
    return high - (x < 0) * y - (y < 0) * x


def truth_table(a: Array, b: Array, c: Array, table: int) -> Any:
    """Any function of three bits. Bit 4a + 2b + c of `table` is its value."""
    rows = [
        (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        for row in range(8)
        if table >> row & 1
    ]
    return reduce(operator.or_, rows, np.zeros(1, a.dtype))


def saturated(x: Array, dtype: np.dtype[Any]) -> Array:
    """Integers of any type, or whole floats, held to the range of `dtype`. NaN gives 0."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    is_low, is_high = x <= low, x >= high
    inside = np.where(is_low | is_high | (x != x), 0, x).astype(dtype)
    return np.where(is_low, dtype.type(low), np.where(is_high, dtype.type(high), inside))
