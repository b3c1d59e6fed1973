"""Lane-wise arithmetic and reductions that have no operator."""

import operator
from typing import Any

from llvmlite import ir

from . import host
from .bridge import inline
from .vector import Scalar, Vector, bits_of, broadcast


@inline
def where(condition: Vector, chosen: Any, otherwise: Any) -> Vector:
    chosen, otherwise = broadcast(chosen, otherwise)
    if condition.lanes:
        chosen, otherwise = chosen.splat(condition.lanes), otherwise.splat(condition.lanes)
    copies = len(chosen.registers) // len(condition.registers)
    condition = Vector(condition.builder, "bool", condition.registers * copies)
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
    return left.intrinsic(f"llvm.fmuladd.{left.suffix}", *others)


@inline
def fold_sum(vector: Vector) -> Vector:
    return vector.fold(operator.add)


@inline
def largest(vector: Vector) -> Scalar:
    return vector.reduce(maximum)


@inline
def smallest(vector: Vector) -> Scalar:
    return vector.reduce(minimum)


@inline
def total(vector: Vector) -> Scalar:
    return vector.reduce(operator.add)


@inline
def astype(vector: Vector, dtype: str) -> Any:
    return vector.astype(dtype)


@inline
def same_type(vector: Any, model: Any) -> Any:
    return vector.astype(model.dtype)


@inline
def power_of_two(exponent: Any) -> Any:
    """As float64."""
    return ((exponent.astype("int64") + 1023) << 52).view("float64")


def magnitude(vector: Vector) -> Vector:
    return vector.intrinsic(f"llvm.fabs.{vector.suffix}")


def with_sign_of(vector: Vector, source: Vector) -> Vector:
    return vector.intrinsic(f"llvm.copysign.{vector.suffix}", source)


@inline
def opaque(vector: Vector, pinned: bool = True) -> Vector:
    """The same value, which the optimizer may not see through.

    If `pinned`, it may not drop it either, nor move it past a memory access.
    """
    fits_a_register = vector.lanes * bits_of(vector.dtype) <= host.VECTOR_BITS
    if not (fits_a_register and (host.IS_X86 or host.IS_ARM)):
        return vector
    kind = vector.registers[0].type
    constraint = "=v,0" if host.IS_X86 else "=w,0"
    signature = ir.FunctionType(kind, [kind])
    return vector.map(lambda value: vector.builder.asm(signature, "", constraint, [value], pinned))
