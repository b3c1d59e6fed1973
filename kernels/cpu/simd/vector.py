"""A vector type whose operators emit LLVM instructions.

Operands follow NumPy's rules, or are refused. Two vectors must have one dtype. A scalar takes the
vector's dtype, but a float never becomes an integer, and a constant must fit.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba.core import cgutils

Scalar: TypeAlias = Any
"""A number in `@compiled` code, which `@inline` code sees as a `Vector` of no lanes."""

_Binary: TypeAlias = Callable[["Vector", Any], "Vector"]

I32 = ir.IntType(32)
_RANKS = {"b": 0, "i": 1, "u": 1, "f": 2}  # a scalar converts by itself only upwards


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


def _operator(symbol: str, **instructions: str) -> _Binary:
    """`instructions` has LLVM's name for each kind of dtype that the operator takes."""

    def emit(self: "Vector", other: Any) -> "Vector":
        left, right = broadcast(self, other)
        if left.kind not in instructions:
            raise TypeError(f"{symbol} does not take {left.dtype}; convert it with astype.")
        if symbol in ("<<", ">>") and not isinstance(other, Vector):
            counts = np.asarray(other)
            if counts.min() < 0 or counts.max() >= bits_of(left.dtype):
                raise ValueError(f"A shift of {left.dtype} by {other} is undefined.")
        return left.map(getattr(left.builder, instructions[left.kind]), right)

    return emit


def _reflected(emit: _Binary) -> _Binary:
    return lambda self, other: emit(self.like(other), self)


def _comparison(symbol: str) -> _Binary:
    real = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"  # NaN differs from everything

    def emit(self: "Vector", other: Any) -> "Vector":
        left, right = broadcast(self, other)
        name = {"i": "icmp_signed", "f": real}.get(left.kind, "icmp_unsigned")
        compare = getattr(left.builder, name)
        return left.map(lambda a, b: compare(symbol, a, b), right, dtype="bool")

    return emit


@dataclass(frozen=True, eq=False, repr=False)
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
        """A scalar, a list with a number a lane, or one register, in this vector's shape."""
        if not isinstance(value, Vector):
            constant = np.broadcast_to(_exactly(value, self.dtype), self.lanes or ()).tolist()
            value = replace(self, registers=(ir.Constant(self.registers[0].type, constant),))
        if value.dtype != self.dtype and (value.lanes or _RANKS[value.kind] > _RANKS[self.kind]):
            raise TypeError(f"{value} does not mix with {self}; convert one with astype.")
        counts_fit = len(value.registers) in (1, len(self.registers))
        if value.lanes not in (0, self.lanes) or not counts_fit:
            raise TypeError(f"{value} does not have the shape of {self}.")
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
        if dtype == "bool":
            return self != 0
        if dtype == "bfloat16":
            raise TypeError("No vector holds bfloat16; store float32 through a bfloat16 pointer.")
        grows = bits_of(dtype) > bits_of(self.dtype) or self.dtype == "bool"
        match self.kind, np.dtype(dtype).kind:
            case "f", "f":
                name = "fpext" if grows else "fptrunc"
            case "f", kind:
                name = "fptosi" if kind == "i" else "fptoui"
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
        second = self if other is None else other
        return self.map(lambda a, b: self.builder.shuffle_vector(a, b, mask), second)

    def lane(self, index: int) -> Scalar:
        return self.map(lambda value: self.builder.extract_element(value, I32(index)))

    def split(self) -> list["Vector"]:
        return [replace(self, registers=(register,)) for register in self.registers]

    def joined(self) -> "Vector":
        """All lanes as one register, which LLVM spreads over as many real ones as it needs."""
        if len(self.registers).bit_count() != 1:
            raise TypeError(f"{self} cannot be joined; use a power of two of registers.")
        return self.fold(lambda low, high: low.shuffle(range(2 * low.lanes), high))

    def fold(self, combine: _Binary) -> "Vector":
        """Combine the registers pairwise into one."""
        parts = self.split()
        while len(parts) > 1:
            unpaired = parts[-1:] if len(parts) % 2 else []
            parts = [*map(combine, parts[::2], parts[1::2]), *unpaired]
        return parts[0]

    def reduce(self, combine: _Binary) -> Scalar:
        """Combine all lanes of all registers pairwise into a scalar."""
        value, unpaired = self.fold(combine), []
        while half := value.lanes // 2:
            if value.lanes % 2:
                unpaired.append(value.lane(2 * half))
            value = combine(value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
        return functools.reduce(combine, unpaired, value.lane(0))

    __add__ = __radd__ = _operator("+", i="add", u="add", f="fadd")
    __sub__ = _operator("-", i="sub", u="sub", f="fsub")
    __mul__ = __rmul__ = _operator("*", i="mul", u="mul", f="fmul")
    __truediv__ = _operator("/", f="fdiv")
    __and__ = __rand__ = _operator("&", i="and_", u="and_", b="and_")
    __or__ = __ror__ = _operator("|", i="or_", u="or_", b="or_")
    __xor__ = __rxor__ = _operator("^", i="xor", u="xor", b="xor")
    __lshift__ = _operator("<<", i="shl", u="shl")
    __rshift__ = _operator(">>", i="ashr", u="lshr")
    __rsub__ = _reflected(__sub__)
    __rtruediv__ = _reflected(__truediv__)
    __rlshift__ = _reflected(__lshift__)
    __rrshift__ = _reflected(__rshift__)
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    __eq__ = _comparison("==")  # type: ignore[assignment]
    __ne__ = _comparison("!=")  # type: ignore[assignment]
    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to us

    def __neg__(self) -> "Vector":
        return self.map(self.builder.fneg) if self.kind == "f" else 0 - self

    def __invert__(self) -> "Vector":
        if self.kind == "f":
            raise TypeError(f"~ does not take {self.dtype}; view it as integers.")
        return self.map(self.builder.not_)

    def __abs__(self) -> "Vector":
        if self.kind == "f":
            return self.intrinsic(f"llvm.fabs.{self.suffix}")
        return (self < 0).map(self.builder.select, -self, self, dtype=self.dtype)

    def __bool__(self) -> bool:
        raise TypeError(f"{self} has no truth value while compiling; choose with `where`.")

    def __repr__(self) -> str:
        if not self.lanes:
            return f"a {self.dtype} scalar"
        return f"Vector({self.dtype} x {self.lanes} lanes x {len(self.registers)})"


def _exactly(value: Any, dtype: str) -> np.ndarray[Any, Any]:
    """Constants as `dtype`. A float is rounded; an integer must keep its value."""
    given = np.asarray(value)
    if given.dtype.kind not in _RANKS or _RANKS[given.dtype.kind] > _RANKS[np.dtype(dtype).kind]:
        raise TypeError(f"{value!r} does not mix with {dtype}; convert the vector with astype.")
    converted = given.astype(dtype)
    if converted.dtype.kind != "f" and converted.tolist() != given.tolist():
        raise ValueError(f"{value!r} does not fit {dtype}.")
    return converted


def broadcast(*values: Any) -> list[Vector]:
    """Give every value the shape and dtype of the largest vector among them."""
    vectors = [value for value in values if isinstance(value, Vector)]
    model = max(vectors, key=lambda vector: vector.lanes * len(vector.registers))
    if not model.lanes:
        model = model.astype(np.result_type(*(vector.dtype for vector in vectors)).name)
    return [model.like(value) for value in values]


def stack(vectors: Sequence[Vector]) -> Vector:
    """One vector with the registers of all."""
    if len({(vector.dtype, vector.lanes) for vector in vectors}) != 1:
        raise TypeError(f"{list(vectors)} differ in dtype or in lanes.")
    registers = tuple(register for vector in vectors for register in vector.registers)
    return replace(vectors[0], registers=registers)
