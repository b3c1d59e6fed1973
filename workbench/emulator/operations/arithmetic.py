"""Constants, and arithmetic element by element."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.emulator.executor.floats import NARROW, decode, encode, is_float
from workbench.emulator.executor.ttir import Operation
from workbench.emulator.executor.values import (
    DTYPES,
    Array,
    as_bits,
    as_signed,
    as_unsigned,
    spread,
)
from workbench.emulator.operations.registry import Run, operation
from workbench.kernels.cpu.emulation.arithmetic import fused_multiply_add


def fma(*operands: Array) -> Any:
    shape = np.broadcast_shapes(*(each.shape for each in operands))
    return fused_multiply_add(*(spread(each, shape).ravel() for each in operands)).reshape(shape)


def multiply_high(x: Array, y: Array) -> Any:
    """The upper half of the product of two unsigned integers."""
    if x.itemsize < 8:
        return (x.astype(np.uint64) * y >> 8 * x.itemsize).astype(x.dtype)
    x_high, x_low, y_high, y_low = x >> 32, x & 0xFFFFFFFF, y >> 32, y & 0xFFFFFFFF
    middle = x_high * y_low + (x_low * y_low >> 32)
    return x_high * y_high + (middle >> 32) + (x_low * y_high + (middle & 0xFFFFFFFF) >> 32)


def erf(x: Array) -> Any:
    from scipy import special  # It is slow to import.

    return special.erf(x)


def _divide_toward_zero(x: Array, y: Array) -> Any:
    return x // y if x.min() >= 0 and y.min() > 0 else (x - np.fmod(x, y)) // y


FLOAT: dict[str, Callable[..., Any]] = {
    "arith.addf": np.add,
    "arith.subf": np.subtract,
    "arith.mulf": np.multiply,
    "arith.divf": np.divide,
    "arith.remf": np.fmod,
    "arith.negf": np.negative,
    "arith.maximumf": np.maximum,
    "arith.minimumf": np.minimum,
    "arith.maxnumf": np.fmax,
    "arith.minnumf": np.fmin,
    "math.ceil": np.ceil,
    "math.cos": np.cos,
    "math.erf": erf,
    "math.exp": np.exp,
    "math.exp2": np.exp2,
    "math.floor": np.floor,
    "math.fma": fma,
    "math.log": np.log,
    "math.log2": np.log2,
    "math.rsqrt": lambda x: 1 / np.sqrt(x),
    "math.sin": np.sin,
    "math.sqrt": np.sqrt,
    "tt.approx_divf": np.divide,
    "tt.precise_divf": np.divide,
    "tt.precise_sqrt": np.sqrt,
}
BITWISE = {"arith.andi": np.bitwise_and, "arith.ori": np.bitwise_or, "arith.xori": np.bitwise_xor}
SIGNED: dict[str, Callable[..., Any]] = {
    "arith.addi": np.add,
    "arith.subi": np.subtract,
    "arith.muli": np.multiply,
    "arith.divsi": _divide_toward_zero,
    "arith.remsi": np.fmod,
    "arith.maxsi": np.maximum,
    "arith.minsi": np.minimum,
    "arith.shli": np.left_shift,
    "arith.shrsi": np.right_shift,
    "math.absi": np.abs,
}
_UNSIGNED: dict[str, Callable[..., Any]] = {
    "arith.divui": np.floor_divide,
    "arith.remui": np.remainder,
    "arith.maxui": np.maximum,
    "arith.minui": np.minimum,
    "arith.shrui": np.right_shift,
    "tt.mulhiui": multiply_high,
}
_ORDER = [np.less, np.less_equal, np.greater, np.greater_equal]
_INTEGER_PREDICATES = [np.equal, np.not_equal, *_ORDER, *_ORDER]  # The last four are unsigned.
_FLOAT_PREDICATES: list[Callable[..., Any]] = [  # The ordered ones, which NaN fails.
    lambda x, y: np.zeros(np.broadcast_shapes(x.shape, y.shape), bool),
    np.equal,
    np.greater,
    np.greater_equal,
    np.less,
    np.less_equal,
    lambda x, y: (x < y) | (x > y),
    lambda x, y: (x == x) & (y == y),
]
_OPPOSITES = {8: 6, 9: 5, 10: 4, 11: 3, 12: 2, 13: 1, 14: 7, 15: 0}  # Of the unordered ones.


def on_floats(function: Callable[..., Any], element: str) -> Run:
    """A narrow float computes in f32, which has enough bits for the second rounding to be right."""
    if element not in NARROW:
        return function
    return lambda *operands: encode(function(*[decode(x, element) for x in operands]), element)


@operation(*FLOAT)
def _float(op: Operation) -> Run:
    return on_floats(FLOAT[op.name], op.result_types[0].element)


@operation("math.absf")
def _magnitude(op: Operation) -> Run:
    if (narrow := NARROW.get(op.result_types[0].element)) is None:
        return np.abs
    return lambda x: x & narrow.sign_bit - 1


@operation("tt.clampf")
def _clamp(op: Operation) -> Run:
    lower, upper = (np.minimum, np.maximum) if op.integer("propagateNan") else (np.fmin, np.fmax)
    return on_floats(lambda x, low, high: lower(upper(x, low), high), op.result_types[0].element)


@operation(*BITWISE)
def _bitwise(op: Operation) -> Run:
    return BITWISE[op.name]


@operation(*SIGNED)
def _signed(op: Operation) -> Run:
    function = SIGNED[op.name]
    if op.result_types[0].element != "i1":
        return function
    return lambda *operands: function(*map(as_signed, operands)) & 1 != 0


@operation(*_UNSIGNED)
def _unsigned(op: Operation) -> Run:
    function, dtype = _UNSIGNED[op.name], DTYPES[op.result_types[0].element]
    return lambda x, y: function(as_unsigned(x), as_unsigned(y)).view(dtype)


@operation("arith.cmpi")
def _compare_integers(op: Operation) -> Run:
    predicate = op.integer("predicate")
    compare, view = _INTEGER_PREDICATES[predicate], as_unsigned if predicate > 5 else as_signed
    return lambda x, y: compare(view(x), view(y))


@operation("arith.cmpf")
def _compare_floats(op: Operation) -> Run:
    predicate, element = op.integer("predicate"), op.operand_types[0].element
    compare = _FLOAT_PREDICATES[_OPPOSITES.get(predicate, predicate)]
    if predicate in _OPPOSITES:
        return lambda x, y: ~compare(decode(x, element), decode(y, element))
    return lambda x, y: compare(decode(x, element), decode(y, element))


@operation("arith.select")
def _select(op: Operation) -> Run:
    # One condition may choose between two whole tiles.
    axes = len(op.result_types[0].shape) - len(op.operand_types[0].shape)
    to_tile = (..., *[None] * axes)
    return lambda condition, x, y: np.where(condition[to_tile], x, y)


@operation("arith.constant", "ub.poison")
def _constant(op: Operation) -> Run:
    (kind,) = op.result_types
    text = op.attributes["value"] if op.name == "arith.constant" else "0"
    if text.startswith("0x") and len(text) > 2 + 2 * DTYPES[kind.element].itemsize:
        values = np.frombuffer(bytes.fromhex(text[2:]), DTYPES[kind.element]).copy()
    else:
        values = np.hstack([_literal(word, kind.element) for word in re.findall(r"[-+\w.]+", text)])
    value = values.reshape(1, *(kind.shape if len(values) > 1 else [1] * len(kind.shape)))
    return lambda: value


def _literal(word: str, element: str) -> Array:
    dtype = DTYPES[element]
    if word in ("true", "false"):
        return np.array([word == "true"])
    if is_float(element) and not word.startswith("0x"):
        return encode(np.array([float(word)]), element)
    bits = np.array([int(word, 0) % 2**64], np.uint64).astype(f"u{dtype.itemsize}")
    return as_bits(bits).view(dtype)
