"""A pointer that knows its element type and how much one step of a loop reads through it."""

from dataclasses import dataclass, replace
from typing import Any

from llvmlite import ir

from .isa import BEST_ISA, InstructionSet
from .vector import Scalar, Vector, bits_of, ir_type

BYTE_POINTER = ir.IntType(8).as_pointer()


@dataclass(frozen=True)
class Access:
    """The compile-time half of a pointer."""

    dtype: str
    lanes: int = 1
    """Elements in one load."""
    loads: int = 1
    """Loads in one step."""
    gather: bool = False
    """Elements are a stride apart, and lanes past the end repeat the last one."""
    stream: bool = False
    """Stores bypass the cache; they must be aligned to their size."""
    any_order: bool = False
    """Lanes may come in whichever order is cheapest; `lane_index` says which."""
    never_ties: bool = False
    """No true result lies halfway between two bfloat16, so rounding need not look for that."""
    short_nans: bool = False
    """Every NaN that is stored has an empty low half, so rounding to bfloat16 cannot carry."""
    isa: InstructionSet = BEST_ISA

    @property
    def itemsize(self) -> int:
        return bits_of(self.dtype) // 8

    @property
    def stored_dtype(self) -> str:
        return "uint16" if self.dtype in ("float16", "bfloat16") else self.dtype

    @property
    def compute_dtype(self) -> str:
        return "float32" if self.dtype in ("float16", "bfloat16") else self.dtype


@dataclass(frozen=True, eq=False)
class Pointer:
    builder: ir.IRBuilder
    access: Access
    address: ir.Value
    stride: Vector
    last: Vector

    def __add__(self, elements: Scalar) -> "Pointer":
        offset = self.stride.like(elements) * self.access.itemsize
        return replace(self, address=self.builder.gep(self.address, offset.registers))

    def __sub__(self, elements: Scalar) -> "Pointer":
        return self.__add__(-self.stride.like(elements))

    def __eq__(self, other: object) -> bool:
        raise TypeError("Pointers cannot be compared; compare their indices.")

    def cast(self, dtype: str, lanes: int = 1, loads: int = 1) -> "Pointer":
        """The same address, with a plain access of another shape."""
        return replace(self, access=Access(dtype, lanes, loads, isa=self.access.isa))

    def with_access(self, **changes: Any) -> "Pointer":
        return replace(self, access=replace(self.access, **changes))

    def typed(self, lanes: int = 0) -> ir.Value:
        target = ir_type(self.access.stored_dtype, lanes).as_pointer()
        return self.builder.bitcast(self.address, target)
