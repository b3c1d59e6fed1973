"""Loads and stores of some lanes only. The memory of the others is not touched."""

from typing import Any

from llvmlite import ir

from . import halves
from .arithmetic import maximum, minimum, where
from .bridge import inline
from .memory import from_stored, full, step_of, to_stored
from .pointer import Pointer
from .vector import I32, Scalar, Vector, call, ir_type, stack


@inline
def lane_index(pointer: Pointer) -> Vector:
    """For each lane of a step, its element's distance from the step's start."""
    lanes, order = pointer.access.lanes, halves.lane_order(pointer.access)
    indices = full(pointer.cast("int32", lanes), order)
    return stack([indices + start for start in range(0, step_of(pointer), lanes)])


@inline
def first_lanes(pointer: Pointer, count: Scalar) -> Vector:
    """The mask of a step's first `count` elements; `count` may be any integer."""
    clamped = maximum(minimum(pointer.last.like(count), step_of(pointer)), 0)
    return lane_index(pointer) < clamped


@inline
def masked_load(pointer: Pointer, index: Scalar, mask: Vector, other: Any = 0) -> Vector:
    """As `load`, with `other` in the lanes where `mask` is false."""
    access = pointer.access
    zero = ir.Constant(ir_type(access.stored_dtype, access.lanes), None)
    stored = Vector(pointer.builder, access.stored_dtype, (zero,))
    name = f"llvm.masked.load.{stored.suffix}.p0"
    registers = tuple(
        call(pointer.builder, name, zero.type, address, I32(1), enabled, zero)
        for address, enabled in _addresses_and_masks(pointer, index, mask)
    )
    return where(mask, from_stored(Vector(pointer.builder, stored.dtype, registers), access), other)


@inline
def masked_store(pointer: Pointer, index: Scalar, values: Vector, mask: Vector) -> None:
    stored = to_stored(values, pointer.access)
    name = f"llvm.masked.store.{stored.suffix}.p0"
    places = _addresses_and_masks(pointer, index, mask)
    for register, (address, enabled) in zip(stored.registers, places, strict=True):
        call(pointer.builder, name, ir.VoidType(), register, address, I32(1), enabled)


def _addresses_and_masks(
    pointer: Pointer, index: Scalar, mask: Vector
) -> list[tuple[ir.Value, ir.Value]]:
    """For each register, with the mask's lanes in memory order."""
    access = pointer.access
    if access.gather:
        raise TypeError("A gathering pointer takes no mask; give its count to `strided`.")
    if (mask.dtype, mask.lanes, len(mask.registers)) != ("bool", access.lanes, access.loads):
        raise TypeError(f"{mask} is no mask for one step of {access}.")
    order = halves.lane_order(access)
    in_memory_order = mask.shuffle([order.index(element) for element in range(access.lanes)])
    return [
        ((pointer + index + position * access.lanes).typed(access.lanes), enabled)
        for position, enabled in enumerate(in_memory_order.registers)
    ]
