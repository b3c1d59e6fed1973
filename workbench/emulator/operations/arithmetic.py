"""Arithmetic, element by element."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from workbench.emulator.ir import Operation
from workbench.emulator.ir.floats import decode, encode, is_float
from workbench.emulator.ir.values import (
    DTYPES,
    NARROW,
    Array,
    as_bits,
    as_signed,
    as_unsigned,
    spread,
)
from workbench.emulator.native.arithmetic import fused_multiply_add, powers_of_two
from workbench.emulator.operations import separably
from workbench.emulator.operations.registry import Flops, Run, operation
from workbench.emulator.operations.subnormals import flushing
from workbench.emulator.operations.taint_rules import Function, Taints, Values, or_clean
from workbench.kernels.cpu.simd import BEST_ISA
from workbench.triton_support.specialization import Specialization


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


def exp2(x: Array) -> Any:
    """NumPy's is quick only with AVX-512. Elsewhere it asks the C library for each element."""
    if BEST_ISA.vector_bits == 512 or x.dtype != np.float32 or not x.flags.carray:
        return np.exp2(x)
    powers_of_two(x.ravel(), (out := np.empty_like(x)).ravel())
    return out


def erf(x: Array) -> Any:
    from scipy import special  # It is slow to import.

    return special.erf(x)


def _divide_toward_zero(x: Array, y: Array) -> Any:
    return x // y if x.min() >= 0 and y.min() > 0 else (x - np.fmod(x, y)) // y


def on_floats(function: Callable[..., Any], element: str) -> Run:
    """A narrow float computes in f32, which has enough bits for the second rounding to be right."""
    if element not in NARROW:
        return function
    return lambda *operands: encode(function(*[decode(x, element) for x in operands]), element)


def each_element(count: int) -> Flops:
    """The flops of an operation that spends `count` on each float that it gives."""

    def flops(op: Operation, _kernel: Specialization) -> dict[str, int]:
        kind = op.result_types[0]
        unit = "f64" if kind.element == "f64" else "f32"
        return {unit: count * kind.size} if is_float(kind.element) else {}

    return flops


def _float(name: str, function: Function, flops: int = 1, *, commutes: bool = False) -> None:
    @operation(name, flops=each_element(flops), ufunc=function if commutes else None)
    def build(op: Operation, kernel: Specialization) -> Run:
        return on_floats(flushing(function, op, kernel), op.result_types[0].element)


def _signed(name: str, function: Function, *, commutes: bool = False, **facts: Any) -> None:
    @operation(name, ufunc=function if commutes else None, **facts)
    def build(op: Operation, _kernel: Specialization) -> Run:
        if op.result_types[0].element != "i1":
            return function
        return lambda *operands: function(*map(as_signed, operands)) & 1 != 0


def _unsigned(name: str, function: Function, **facts: Any) -> None:
    @operation(name, **facts)
    def build(op: Operation, _kernel: Specialization) -> Run:
        dtype = DTYPES[op.result_types[0].element]
        return lambda x, y: function(as_unsigned(x), as_unsigned(y)).view(dtype)


def _bitwise(name: str, function: np.ufunc, **facts: Any) -> None:
    operation(name, ufunc=function, **facts)(lambda _op, _kernel: function)


def _by_zero(_op: Operation, _kernel: Specialization, _x: Array, y: Array) -> tuple[Array, str]:
    return y == 0, "an integer is divided by zero"


def _too_far(_op: Operation, _kernel: Specialization, _x: Array, y: Array) -> tuple[Array, str]:
    bits = 8 * y.itemsize
    return as_unsigned(y) >= bits, f"an integer of {bits} bits is shifted by {bits} or more"


def _exact_shift(x: Any, y: Any) -> Any:
    return x * 2 ** (min(y, 32) if isinstance(y, int) else np.clip(y, 0, 32))


def _zero_absorbs(_op: Operation, _function: Function, values: Values, taints: Taints) -> Any:
    """A clean 0 settles a product or an `and`, whatever the other side is."""
    (x, y), (of_x, of_y) = values, map(or_clean, taints, values)
    return np.maximum(of_x * ((y != 0) | (of_y > 0)), of_y * ((x != 0) | (of_x > 0)))


def _ones_absorb(op: Operation, function: Function, values: Values, taints: Taints) -> Any:
    return _zero_absorbs(op, function, [~value for value in values], taints)


_float("arith.addf", np.add, commutes=True)
_float("arith.subf", np.subtract)
_float("arith.mulf", np.multiply, commutes=True)
_float("arith.divf", np.divide)
_float("arith.negf", np.negative, flops=0)  # A GPU folds it into the instruction that follows.
_float("arith.maximumf", np.maximum, commutes=True)
_float("arith.minimumf", np.minimum, commutes=True)
_float("arith.maxnumf", np.fmax, commutes=True)
_float("arith.minnumf", np.fmin, commutes=True)
_float("math.ceil", np.ceil)
_float("math.cos", np.cos)
_float("math.erf", erf)
_float("math.exp", np.exp)
_float("math.exp2", exp2)
_float("math.floor", np.floor)
_float("math.log", np.log)
_float("math.log2", np.log2)
_float("math.rsqrt", lambda x: 1 / np.sqrt(x))
_float("math.sin", np.sin)
_float("math.sqrt", np.sqrt)
_float("tt.approx_divf", np.divide)
_float("tt.precise_divf", np.divide)
_float("tt.precise_sqrt", np.sqrt)

_offset = partial(_signed, keeps_overflow=True)  # Offsets are made with these.
_offset("arith.addi", np.add, commutes=True, exact=operator.add, separable=separably.add)
_offset("arith.subi", np.subtract, exact=operator.sub, separable=separably.subtract)
_offset(
    "arith.muli",
    np.multiply,
    commutes=True,
    exact=operator.mul,
    taint=_zero_absorbs,
    separable=separably.multiply,
)
_offset("arith.divsi", _divide_toward_zero, undefined=_by_zero)
_offset("arith.shli", np.left_shift, exact=_exact_shift, undefined=_too_far)
_offset("arith.maxsi", np.maximum, commutes=True)
_offset("arith.minsi", np.minimum, commutes=True)
_signed("arith.remsi", np.fmod, undefined=_by_zero)
_signed("arith.shrsi", np.right_shift, undefined=_too_far)
_signed("math.absi", np.abs)
_unsigned("arith.divui", np.floor_divide, undefined=_by_zero)
_unsigned("arith.remui", np.remainder, undefined=_by_zero)
_unsigned("arith.maxui", np.maximum)
_unsigned("arith.minui", np.minimum)
_unsigned("arith.shrui", np.right_shift, undefined=_too_far)
_unsigned("tt.mulhiui", multiply_high)
_bitwise("arith.andi", np.bitwise_and, taint=_zero_absorbs, separable=separably.both)
_bitwise("arith.ori", np.bitwise_or, taint=_ones_absorb)
_bitwise("arith.xori", np.bitwise_xor)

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


@operation("math.absf")
def _magnitude(op: Operation, _kernel: Specialization) -> Run:
    if (narrow := NARROW.get(op.result_types[0].element)) is None:
        return np.abs
    return lambda x: x & narrow.magnitude_mask


@operation("math.fma", flops=each_element(2))
def _fused(op: Operation, kernel: Specialization) -> Run:
    element = op.result_types[0].element
    is_through_f32 = element == "bf16" and not kernel.target.is_nvidia  # AMD has no bf16 FMA.
    if element in NARROW and not is_through_f32:
        return on_floats(_fma_to_odd, element)
    return on_floats(flushing(fma, op, kernel), element)


def _fma_to_odd(x: Array, y: Array, z: Array) -> Any:
    """A product of narrow floats is exact in f64. An inexact sum gets an odd last bit, so
    that a second rounding takes it for no tie."""
    product = x.astype(np.float64) * y
    total = product + z
    lost = (product - (total - (total - product))) + (z - (total - product))
    is_even = (np.abs(lost) > 0) & (as_bits(total) & 1 == 0)
    return np.where(is_even, np.nextafter(total, lost * np.inf), total)


@operation("arith.remf", flops=each_element(1))
def _remainder(op: Operation, kernel: Specialization) -> Run:
    """NVIDIA's is not exact: where the quotient rounds up to an integer, it has the wrong sign."""

    def by_division(x: Array, y: Array) -> Any:
        return np.where(np.isinf(y), x, fma(-np.trunc(x / y), y, x))

    function = by_division if kernel.target.is_nvidia else np.fmod
    return on_floats(function, op.result_types[0].element)


@operation("tt.clampf", flops=each_element(2))
def _clamp(op: Operation, kernel: Specialization) -> Run:
    """A NaN that does not propagate gives the lower bound. But from sm_90 on, Triton may clamp to
    ±limit with one `min.xorsign.abs`. That keeps a NaN's sign, and the card's NaNs are positive."""
    element = op.result_types[0].element
    if op.integer("propagateNan"):
        return on_floats(lambda x, low, high: np.minimum(np.maximum(x, low), high), element)
    by_magnitude = f"xorsign.abs.{element}" in kernel.compiled.asm.get("ptx", "")

    def clamp(x: Array, low: Array, high: Array) -> Any:
        if by_magnitude and (low == -high).all():
            return np.fmax(np.fmin(x, high), low)
        return np.fmin(np.fmax(x, low), high)

    return on_floats(clamp, element)


@operation("arith.cmpi", separable=separably.compare)
def _compare_integers(op: Operation, _kernel: Specialization) -> Run:
    predicate = op.integer("predicate")
    compare, view = _INTEGER_PREDICATES[predicate], as_unsigned if predicate > 5 else as_signed
    if predicate <= 5 and op.operand_types[0].element != "i1":
        return compare
    return lambda x, y: compare(view(x), view(y))


@operation("arith.cmpf")
def _compare_floats(op: Operation, _kernel: Specialization) -> Run:
    predicate, element = op.integer("predicate"), op.operand_types[0].element
    compare = _FLOAT_PREDICATES[_OPPOSITES.get(predicate, predicate)]
    if predicate in _OPPOSITES:
        return lambda x, y: ~compare(decode(x, element), decode(y, element))
    return lambda x, y: compare(decode(x, element), decode(y, element))


def _selected(_op: Operation, select: Function, values: Values, taints: Taints) -> Any:
    chosen = select(values[0], *map(or_clean, taints[1:], values[1:]))
    if (condition := taints[0]) is None:
        return chosen
    return np.maximum(chosen, condition[..., *[None] * (chosen.ndim - condition.ndim)])


@operation("arith.select", taint=_selected, keeps_overflow=True)
def _select(op: Operation, _kernel: Specialization) -> Run:
    # One condition may choose between two whole tiles.
    axes = len(op.result_types[0].shape) - len(op.operand_types[0].shape)
    to_tile = (..., *[None] * axes)
    return lambda condition, x, y: np.where(condition[to_tile], x, y)
