"""Loads and stores. Indices count elements, and 16-bit floats are converted on the way."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from llvmlite import ir

from . import halves
from .arithmetic import minimum
from .bridge import inline
from .isa import CACHE_LINE_BYTES, IS_X86
from .pointer import Access, Pointer
from .vector import I32, Scalar, Vector, call, ir_type, stack


@inline
def step_of(pointer: Pointer) -> int:
    """How many elements one `load` or `store` moves."""
    return pointer.access.lanes * pointer.access.loads


@inline
def one_register(pointer: Pointer) -> Pointer:
    """The same address, one register at a time and unaligned: for the tail of a loop."""
    return pointer.with_access(loads=1, stream=False)


@inline
def buffer_for(pointer: Pointer, memory: Pointer) -> Pointer:
    """`memory` as a place to keep what is loaded from `pointer`, without rounding."""
    return memory.cast(pointer.access.compute_dtype, pointer.access.lanes, pointer.access.loads)


@inline
def cast(pointer: Pointer, dtype: str) -> Pointer:
    return pointer.cast(dtype, pointer.access.lanes, pointer.access.loads)


@inline
def strided(pointer: Pointer, stride: Scalar, count: Scalar) -> Pointer:
    """Tell a gathering pointer where its `count` elements are. Other pointers ignore this."""
    return replace(pointer, stride=pointer.stride.like(stride), last=pointer.last.like(count) - 1)


@inline
def full(pointer: Pointer, value: Any) -> Vector:
    """`value` in the shape that `load(pointer, ...)` has."""
    access = pointer.access
    zero = ir.Constant(ir_type(access.compute_dtype, access.lanes), None)
    return Vector(pointer.builder, access.compute_dtype, (zero,) * access.loads).like(value)


@inline
def load(pointer: Pointer, index: Scalar) -> Vector:
    access = pointer.access
    registers = [_load_register(pointer, start) for start in _register_starts(pointer, index)]
    return from_stored(stack(registers), access)


@inline
def store(pointer: Pointer, index: Scalar, values: Vector) -> None:
    registers = to_stored(values, pointer.access).registers
    for start, register in zip(_register_starts(pointer, index), registers, strict=True):
        _store_register(pointer, start, register)


@inline
def gather(pointer: Pointer, stride: Scalar, count: Scalar, model: Pointer) -> Vector:
    """`count` elements a stride apart, and then the last again, as a load from `model` would be."""
    access = replace(model.access, dtype=pointer.access.dtype, gather=True)
    values = load(strided(replace(pointer, access=access), stride, count), 0)
    return values.astype(model.access.compute_dtype)


@inline
def read(pointer: Pointer, index: Scalar) -> Scalar:
    """One element; an integer comes as int64, since Numba turns mixed signs into floats."""
    value = load(pointer.cast(pointer.access.dtype), index).lane(0)
    return value if value.kind == "f" else value.astype("int64")


@inline
def write(pointer: Pointer, index: Scalar, value: Scalar) -> None:
    element = pointer.cast(pointer.access.dtype)
    store(element, index, full(element, value))


@inline
def prefetch(pointer: Pointer, index: Scalar) -> None:
    """Ask for the cache lines of one step. The address need not be valid."""
    if pointer.access.gather or pointer.access.stream:
        return
    for start in range(0, step_of(pointer), CACHE_LINE_BYTES // pointer.access.itemsize):
        address = (pointer + index + start).address
        call(pointer.builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))


@inline
def atomic_increment(counter: Pointer) -> Scalar:
    """Atomically add one to an int64, and return its old value."""
    old = counter.builder.atomic_rmw("add", counter.typed(), ir_type("int64")(1), "monotonic")
    return Vector(counter.builder, "int64", (old,))


@inline
def store_fence(anywhere: Pointer) -> None:
    """Order this thread's streaming stores before whatever it does next."""
    if IS_X86:
        call(anywhere.builder, "llvm.x86.sse.sfence", ir.VoidType())


@inline
def pointer_to(address: Scalar, access: Access | str) -> Pointer:
    builder = address.builder
    access = Access(access) if isinstance(access, str) else access
    raw = builder.inttoptr(address.registers[0], ir.IntType(8).as_pointer())
    return Pointer(builder, access, raw, address.like(1), address.like(0))


def from_stored(stored: Vector, access: Access) -> Vector:
    return stored if access.dtype == stored.dtype else halves.widen(stored, access)


def to_stored(values: Vector, access: Access) -> Vector:
    shape = access.compute_dtype, access.lanes, access.loads
    if (values.dtype, values.lanes, len(values.registers)) != shape:
        raise TypeError(f"{values} is not one step of {access}; convert it, or cast the pointer.")
    return values if access.dtype == values.dtype else halves.narrow(values, access)


def _register_starts(pointer: Pointer, index: Scalar) -> Iterator[Scalar]:
    """In int64, since a narrower index would wrap."""
    first = pointer.stride.like(index) if isinstance(index, Vector) else index
    return (first + start for start in range(0, step_of(pointer), pointer.access.lanes))


def _gathered(pointer: Pointer, index: Scalar) -> list[ir.Value]:
    lanes = range(pointer.access.lanes)
    places = [minimum(index + lane, pointer.last) * pointer.stride for lane in lanes]
    return [(pointer + place).typed() for place in places]


def _load_register(pointer: Pointer, index: Scalar) -> Vector:
    builder, access = pointer.builder, pointer.access
    if access.gather:
        register = ir.Constant(ir_type(access.stored_dtype, access.lanes), ir.Undefined)
        for lane, address in enumerate(_gathered(pointer, index)):
            register = builder.insert_element(register, builder.load(address, align=1), I32(lane))
    else:
        register = builder.load((pointer + index).typed(access.lanes), align=1)
    return Vector(builder, access.stored_dtype, (register,))


def _store_register(pointer: Pointer, index: Scalar, register: ir.Value) -> None:
    builder, access = pointer.builder, pointer.access
    if access.gather:
        for lane, address in enumerate(_gathered(pointer, index)):
            builder.store(builder.extract_element(register, I32(lane)), address, align=1)
        return
    alignment = access.lanes * access.itemsize if access.stream else 1
    instruction = builder.store(register, (pointer + index).typed(access.lanes), align=alignment)
    if access.stream:
        instruction.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))
