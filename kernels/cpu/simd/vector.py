"""A vector type whose operators emit LLVM instructions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba.core import cgutils

Scalar: TypeAlias = Any
"""A number in `@compiled` code, which `@inline` code sees as a `Vector` of no lanes."""

I32 = ir.IntType(32)


def ir_type(dtype: str, lanes: int = 0) -> ir.Type:
    floats = {"float16": ir.HalfType(), "float32": ir.FloatType(), "float64": ir.DoubleType()}
    element = floats.get(dtype) or ir.IntType(1 if dtype == "bool" else bits_of(dtype))
    return ir.VectorType(element, lanes) if lanes else element


def bits_of(dtype: str) -> int:
    return 16 if dtype == "bfloat16" else 8 * np.dtype(dtype).itemsize


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _operator(signed: str, unsigned: str, real: str = "") -> Callable[["Vector", Any], "Vector"]:
    def emit(self: "Vector", other: Any) -> "Vector":
        left, right = broadcast(self, other)
        name = {"i": signed, "f": real}.get(left.kind, unsigned)
        return left.map(getattr(left.builder, name), right)

    return emit


def _comparison(symbol: str) -> Callable[["Vector", Any], "Vector"]:
    def emit(self: "Vector", other: Any) -> "Vector":
        left, right = broadcast(self, other)
        name = {"i": "icmp_signed", "f": "fcmp_ordered"}.get(left.kind, "icmp_unsigned")
        compare = getattr(left.builder, name)
        return left.map(lambda a, b: compare(symbol, a, b), right, dtype="bool")

    return emit


@dataclass(frozen=True, eq=False)
class Vector:
    """One or more registers of `lanes` elements each.

    An operation is emitted for every register before the next one starts. That interleaves
    independent dependency chains, as unrolling by hand would, at any width down to one lane.
    """

    builder: ir.IRBuilder
    dtype: str
    registers: tuple[ir.Value, ...]

    @property
    def lanes(self) -> int:
        return int(getattr(self.registers[0].type, "count", 0))

    @property
    def kind(self) -> str:
        return np.dtype(self.dtype).kind

    @property
    def suffix(self) -> str:
        """How LLVM spells this type in an intrinsic's name."""
        element = f"{'f' if self.kind == 'f' else 'i'}{bits_of(self.dtype)}"
        return f"v{self.lanes}{element}" if self.lanes else element

    def map(self, emit: Callable[..., ir.Value], *others: "Vector", dtype: str = "") -> "Vector":
        columns = zip(self.registers, *(other.registers for other in others), strict=True)
        return Vector(self.builder, dtype or self.dtype, tuple(emit(*each) for each in columns))

    def intrinsic(self, name: str, *others: "Vector", dtype: str = "") -> "Vector":
        """Call an intrinsic whose result fills a register as wide as this one."""
        result = self.view(dtype or self.dtype).registers[0].type
        return self.map(lambda *each: call(self.builder, name, result, *each), *others, dtype=dtype)

    def like(self, value: Any) -> "Vector":
        """A number, a list with a number a lane, or a smaller vector, in this vector's shape."""
        if not isinstance(value, Vector):
            numbers = np.asarray(value).astype(self.dtype)
            constant = np.broadcast_to(numbers, self.lanes or ()).tolist()
            value = replace(self, registers=(ir.Constant(self.registers[0].type, constant),))
        value = value.astype(self.dtype).splat(self.lanes)
        copies = len(self.registers) // len(value.registers)
        return replace(self, registers=value.registers * copies)

    def splat(self, lanes: int) -> "Vector":
        if self.lanes == lanes:
            return self
        empty = ir.Constant(ir_type(self.dtype, 1), ir.Undefined)
        one_lane = self.map(lambda value: self.builder.insert_element(empty, value, I32(0)))
        return one_lane.shuffle([0] * lanes)

    def astype(self, dtype: str) -> "Vector":
        if dtype == self.dtype:
            return self
        grows = bits_of(dtype) > bits_of(self.dtype) or self.dtype == "bool"
        match self.kind, np.dtype(dtype).kind:
            case "f", "f":
                name = "fpext" if grows else "fptrunc"
            case "f", _:
                name = "fptosi"
            case _, "f":
                name = "sitofp" if self.kind == "i" else "uitofp"
            case _:
                name = "trunc" if not grows else "sext" if self.kind == "i" else "zext"
        convert, target = getattr(self.builder, name), ir_type(dtype, self.lanes)
        return self.map(lambda value: convert(value, target), dtype=dtype)

    def view(self, dtype: str) -> "Vector":
        """The same bits as elements of another type."""
        target = ir_type(dtype, self.lanes * bits_of(self.dtype) // bits_of(dtype))
        return self.map(lambda value: self.builder.bitcast(value, target), dtype=dtype)

    def shuffle(self, picks: Sequence[int], other: "Vector | None" = None) -> "Vector":
        """Pick lanes of each register; `other`'s lanes are numbered after ours."""
        mask = ir.Constant(ir.VectorType(I32, len(picks)), list(picks))
        return self.map(lambda a, b: self.builder.shuffle_vector(a, b, mask), other or self)

    def lane(self, index: int) -> Scalar:
        return self.map(lambda value: self.builder.extract_element(value, I32(index)))

    def split(self) -> list["Vector"]:
        return [replace(self, registers=(register,)) for register in self.registers]

    def joined(self) -> "Vector":
        """All lanes as one register, which LLVM spreads over as many real ones as it needs."""
        return self.fold(lambda low, high: low.shuffle(range(2 * low.lanes), high))

    def fold(self, combine: Callable[["Vector", "Vector"], "Vector"]) -> "Vector":
        """Combine the registers, a power of two of them, pairwise into one."""
        parts = self.split()
        while len(parts) > 1:
            parts = [combine(a, b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

    def reduce(self, combine: Callable[["Vector", "Vector"], "Vector"]) -> Scalar:
        value = self.fold(combine)
        while half := value.lanes // 2:
            value = combine(value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
        return value.lane(0)

    __add__ = __radd__ = _operator("add", "add", "fadd")
    __sub__ = _operator("sub", "sub", "fsub")
    __mul__ = __rmul__ = _operator("mul", "mul", "fmul")
    __truediv__ = _operator("", "", "fdiv")
    __and__ = _operator("and_", "and_")
    __or__ = _operator("or_", "or_")
    __xor__ = _operator("xor", "xor")
    __lshift__ = _operator("shl", "shl")
    __rshift__ = _operator("ashr", "lshr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals = _comparison("==")

    def __rsub__(self, other: Any) -> "Vector":
        return self.like(other) - self

    def __rtruediv__(self, other: Any) -> "Vector":
        return self.like(other) / self

    def __neg__(self) -> "Vector":
        return self.map(self.builder.fneg if self.kind == "f" else self.builder.neg)


def broadcast(*values: Any) -> list[Vector]:
    """Give every value the shape and dtype of the largest vector among them."""
    vectors = [value for value in values if isinstance(value, Vector)]
    largest = max(vectors, key=lambda vector: vector.lanes * len(vector.registers))
    return [largest.like(value) for value in values]


def stack(vectors: Sequence[Vector]) -> Vector:
    registers = tuple(register for vector in vectors for register in vector.registers)
    return replace(vectors[0], registers=registers)
