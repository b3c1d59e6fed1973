"""Lane-wise arithmetic and reductions that have no operator."""

import operator
from typing import Any

from llvmlite import ir

from .bridge import inline
from .isa import BEST_ISA, IS_ARM, IS_X86
from .vector import Scalar, Vector, bits_of, broadcast, stack


def _repeated(vector: Vector, registers: int) -> Vector:
    return stack([vector] * registers) if len(vector.registers) == 1 else vector


@inline
def where(condition: Vector, chosen: Any, otherwise: Any) -> Vector:
    if condition.dtype != "bool":
        raise TypeError(f"The condition is {condition}; pass a comparison.")
    chosen, otherwise = broadcast(chosen, otherwise)
    lanes = max(condition.lanes, chosen.lanes)
    registers = max(len(condition.registers), len(chosen.registers))
    chosen, otherwise = (_repeated(each.splat(lanes), registers) for each in (chosen, otherwise))
    condition = _repeated(condition, registers)
    return condition.map(condition.builder.select, chosen, otherwise, dtype=chosen.dtype)


@inline
def maximum(first: Any, second: Any) -> Vector:
    """The larger one, or `second` if either is NaN: x86's rule, so that it is one instruction."""
    first, second = broadcast(first, second)
    return where(first > second, first, second)


@inline
def minimum(first: Any, second: Any) -> Vector:
    first, second = broadcast(first, second)
    return where(first < second, first, second)


@inline
def multiply_add(first: Any, second: Any, addend: Any) -> Vector:
    """`first * second + addend`, fused where the CPU can."""
    left, *others = broadcast(first, second, addend)
    if left.kind != "f":
        return left * others[0] + others[1]
    return left.intrinsic(f"llvm.fmuladd.{left.suffix}", *others)


@inline
def fused_multiply_add(first: Any, second: Any, addend: Any) -> Vector:
    """`first * second + addend`, rounded once. A CPU without the instruction calls libm."""
    left, *others = broadcast(first, second, addend)
    return left.intrinsic(f"llvm.fma.{left.suffix}", *others)


@inline
def sum_registers(vector: Vector) -> Vector:
    """One register: the lane-wise sum of all."""
    return vector.fold(operator.add)


@inline
def reduce_max(vector: Vector) -> Scalar:
    return vector.reduce(maximum)


@inline
def reduce_min(vector: Vector) -> Scalar:
    return vector.reduce(minimum)


@inline
def reduce_sum(vector: Vector) -> Scalar:
    return vector.reduce(operator.add)


@inline
def any_lane(condition: Vector) -> Scalar:
    (register,) = condition.fold(operator.or_).registers
    builder, word = condition.builder, ir.IntType(max(condition.lanes, 1))
    is_set = builder.icmp_unsigned("!=", builder.bitcast(register, word), word(0))
    return Vector(builder, "bool", (is_set,))


@inline
def astype(vector: Vector, dtype: str) -> Any:
    return vector.astype(dtype)


@inline
def astype_like(vector: Any, model: Any) -> Any:
    return vector.astype(model.dtype)


@inline
def power_of_two(exponent: Any) -> Any:
    """2^exponent as float64, for an integer from -1022 to 1023."""
    return ((exponent.astype("int64") + 1023) << 52).view("float64")


@inline
def copysign(vector: Vector, source: Vector) -> Vector:
    return vector.intrinsic(f"llvm.copysign.{vector.suffix}", vector.like(source))


@inline
def opaque(vector: Vector, pinned: bool = True) -> Vector:
    """The same value, which the optimizer may not see through.

    If `pinned`, it may not drop it either, nor move it past a memory access.
    """
    fits_a_register = vector.lanes * bits_of(vector.dtype) <= BEST_ISA.vector_bits
    if not (fits_a_register and (IS_X86 or IS_ARM)):
        return vector
    kind = vector.registers[0].type
    constraint = "=v,0" if IS_X86 else "=w,0"
    signature = ir.FunctionType(kind, [kind])
    return vector.map(lambda value: vector.builder.asm(signature, "", constraint, [value], pinned))
