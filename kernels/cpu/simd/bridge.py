"""Teach Numba our vectors and pointers, and let it call the Python functions that emit them."""

import operator
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.registry import cpu_target
from numba.core.typing.templates import (
    AbstractTemplate,
    AttributeTemplate,
    infer_getattr,
    infer_global,
)
from numba.extending import lower_builtin, lower_getattr_generic, models, register_model

from .pointer import BYTE_POINTER, Access, Pointer
from .vector import Vector, ir_type

Function = TypeVar("Function", bound=Callable[..., Any])

# No fast-math, which would delete the tests for inf and NaN; no exception on 0/0; no heap.
NUMBA_OPTIONS = {"error_model": "numpy", "_nrt": False}


class VectorType(types.Type):
    def __init__(self, dtype: str, lanes: int, registers: int) -> None:
        self.element, self.lanes, self.registers = dtype, lanes, registers
        self.ir = ir.ArrayType(ir_type(dtype, lanes), registers)
        super().__init__(f"Vector({dtype}x{lanes}x{registers})")


class PointerType(types.Type):
    ir = ir.LiteralStructType([BYTE_POINTER, ir_type("int64"), ir_type("int64")])

    def __init__(self, access: Access) -> None:
        self.access = access
        super().__init__(f"Pointer({access.dtype}x{access.lanes}x{access.loads})")

    @property
    def key(self) -> Hashable:
        return self.access

    @property
    def mangling_args(self) -> tuple[str, tuple[str, ...]]:
        return repr(self.access), ()


class ConstantType(types.Type):
    """A Python value that `@compiled` code carries, at no cost, to `@inline` code.

    `@compiled` code may read its integer attributes.
    """

    ir = BYTE_POINTER

    def __init__(self, value: Hashable) -> None:
        self.value = value
        super().__init__(f"Constant({value!r})")

    @property
    def key(self) -> Hashable:
        return type(self.value), self.value


@infer_getattr
class _ConstantAttributes(AttributeTemplate):
    key = ConstantType

    def generic_resolve(self, constant: ConstantType, name: str) -> types.Type | None:
        value = getattr(constant.value, name, None)
        return types.literal(value) if type(value) is int else None


@lower_getattr_generic(ConstantType)
def _lower_attribute(context: Any, _builder: Any, kind: ConstantType, _: Any, name: str) -> Any:
    return context.get_constant(types.int64, getattr(kind.value, name))


@lower_builtin(operator.is_, ConstantType, types.Any)
@lower_builtin(operator.is_, types.Any, ConstantType)
@lower_builtin(operator.is_, ConstantType, ConstantType)
@lower_builtin(operator.is_, ConstantType, types.none)
@lower_builtin(operator.is_, types.none, ConstantType)
def _refuse_identity(context: Any, _builder: Any, signature: Any, _values: Any) -> Any:
    """Numba would answer by the types. `None` is passed as itself, so a constant is never it."""
    if types.none in signature.args:
        return context.get_constant(types.boolean, False)
    raise TypeError("`is` cannot see a constant's value; test it in an @inline function.")


for _type in (VectorType, PointerType, ConstantType):
    register_model(_type)(lambda manager, each: models.PrimitiveModel(manager, each, each.ir))


def _to_python(builder: ir.IRBuilder, kind: types.Type, value: ir.Value) -> Any:
    def member(index: int) -> ir.Value:
        return builder.extract_value(value, index)

    if isinstance(kind, VectorType):
        return Vector(builder, kind.element, tuple(map(member, range(kind.registers))))
    if isinstance(kind, PointerType):
        stride, last = (Vector(builder, "int64", (member(index),)) for index in (1, 2))
        return Pointer(builder, kind.access, member(0), stride, last)
    if isinstance(kind, types.BaseTuple):
        members = [_to_python(builder, each, member(index)) for index, each in enumerate(kind)]
        is_named = isinstance(kind, types.BaseNamedTuple)
        return kind.instance_class(*members) if is_named else tuple(members)
    if isinstance(kind, ConstantType):
        return kind.value
    if kind == types.none:
        return None
    if isinstance(kind, types.Literal):
        return kind.literal_value
    return Vector(builder, str(kind), (value,))


def _to_numba(builder: ir.IRBuilder, result: Any) -> tuple[types.Type, ir.Value]:
    context = cpu_target.target_context
    if isinstance(result, Vector) and result.lanes:
        kind = VectorType(result.dtype, result.lanes, len(result.registers))
        return kind, cgutils.pack_array(builder, result.registers)
    if isinstance(result, Vector):
        (register,) = result.registers
        return numba.from_dtype(np.dtype(result.dtype)), register
    if isinstance(result, Pointer):
        members = [result.address, *result.stride.registers, *result.last.registers]
        return PointerType(result.access), cgutils.pack_struct(builder, members)
    if isinstance(result, tuple):
        kinds, values = zip(*(_to_numba(builder, each) for each in result), strict=True)
        kind = types.BaseTuple.from_types(kinds, type(result))
        return kind, context.make_tuple(builder, kind, values)
    if isinstance(result, ConstantType):
        return result, context.get_dummy_value()
    if result is None:
        return types.none, context.get_dummy_value()
    kind = numba.typeof(result)
    return kind, context.get_constant(kind, result)


def _register(called: Any, function: Callable[..., Any], patterns: list[tuple[Any, ...]]) -> None:
    def emit(builder: ir.IRBuilder, kinds: Any, values: Any) -> tuple[types.Type, ir.Value]:
        pairs = zip(kinds, values, strict=True)
        return _to_numba(builder, function(*(_to_python(builder, *pair) for pair in pairs)))

    @cache
    def result_type(kinds: tuple[types.Type, ...]) -> types.Type:
        """Run the function once into a module that is thrown away."""
        parameters = [cpu_target.target_context.get_value_type(kind) for kind in kinds]
        trial = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), parameters), "trial")
        return emit(ir.IRBuilder(trial.append_basic_block()), kinds, trial.args)[0]

    class Typing(AbstractTemplate):
        key = staticmethod(called)
        prefer_literal = True

        def generic(self, kinds: tuple[types.Type, ...], keywords: Any) -> Any:
            ours = any(isinstance(kind, VectorType | PointerType) for kind in kinds)
            if called in _OPERATORS and not ours:
                return None
            return result_type(tuple(kinds))(*kinds)

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return emit(builder, signature.args, values)[1]

    infer_global(called, types.Function(Typing))
    for pattern in patterns:
        lower_builtin(called, *pattern)(lower)


def inline(function: Function) -> Function:
    """Let `@compiled` code call `function`, which runs once, while compiling."""
    _register(function, function, [(types.VarArg(types.Any),)])
    return function


def compiled(function: Function) -> Function:
    """Numba code that becomes part of the kernel that calls it."""
    return cast(Function, numba.njit(inline="always", **NUMBA_OPTIONS)(function))


def subroutine(function: Function) -> Function:
    """Numba code that is compiled once, however many places in a kernel call it."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, **NUMBA_OPTIONS)(function))


def _vector_operators(*names: str) -> list[Any]:
    """`operator`'s functions of these names, and their in-place forms."""
    forms = [f"__{prefix}{name}__" for name in names for prefix in ("", "i")]
    return [getattr(operator, form) for form in forms if hasattr(operator, form)]


_BINARY = _vector_operators(
    *("add", "sub", "mul", "truediv", "and", "or", "xor", "lshift", "rshift"),
    *("lt", "le", "gt", "ge", "eq", "ne"),
)
_UNARY = [*_vector_operators("neg", "invert"), abs]
_OPERATORS = (*_BINARY, *_UNARY)
for _operator in _BINARY:
    _pairs = [(VectorType, types.Any), (types.Number, VectorType), (PointerType, types.Integer)]
    _register(_operator, _operator, _pairs)
for _operator in _UNARY:
    _register(_operator, _operator, [(VectorType,)])
