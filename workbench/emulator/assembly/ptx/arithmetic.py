"""PTX's arithmetic on floats. An approximation gives the nearest float to the true value."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from workbench.emulator.assembly import floats
from workbench.emulator.assembly.floats import F64, ROUNDINGS, Rounding
from workbench.emulator.assembly.program import AssemblyError, Function, Instruction
from workbench.emulator.assembly.ptx.statement import Kind, Statement, instruction
from workbench.emulator.ir.values import Array
from workbench.formats.elements import ElementFormat


def format_of(kind: Kind) -> ElementFormat:
    if kind.name not in ("f16", "bf16", "f32", "f64"):
        raise AssemblyError("on this type")
    return floats.FORMATS[kind.name]


def reader(format: ElementFormat, flushes: bool) -> Callable[[Array], Array]:
    return lambda x: floats.decode(floats.flushed(x, format) if flushes else x, format)


def with_usual_nan(codes: Array, x: Array, format: ElementFormat) -> Array:
    """NVIDIA's NaN has every bit set but the sign. A format without one has its largest there."""
    if format is F64 or not (is_nan := np.isnan(x)).any():
        return codes
    return np.where(is_nan, codes.dtype.type(format.magnitude_mask), codes)


def limiter(statement: Statement) -> Function:
    """What `.sat` or `.relu` does to a result."""
    limits: dict[str, Function] = {
        "sat": floats.unit_interval,
        "relu": lambda x: np.where(x <= 0, 0.0, x),
    }
    return limits.get(statement.choice(*limits), lambda x: x)


def _build(
    statement: Statement, kind: Kind, function: Function, rounding: Rounding = np.rint
) -> Instruction:
    format, flushes, limit = format_of(kind), statement.has("ftz"), limiter(statement)
    read = reader(format, flushes)

    def compute(*operands: Array) -> Array:
        x = limit(function(*map(read, operands)))
        codes = with_usual_nan(floats.encode(x, format, rounding), x, format)
        return floats.flushed(codes, format) if flushes else codes

    count = kind.lanes * (2 if statement.opcode in ("fma", "mad") else 1)
    flops = {"f64" if format is F64 else "f32": count}
    return statement.build(kind.lanewise(compute), *[kind] * len(statement.inputs), flops=flops)


def _rounding(statement: Statement) -> Rounding:
    return ROUNDINGS[statement.choice("rn", "rz", "rm", "rp") or "rn"]


@instruction("add sub fma mad", on_floats=True)
def _sum(statement: Statement) -> Instruction:
    kind, rounding = statement.kind(), _rounding(statement)
    adds = floats.add if statement.opcode in ("add", "sub") else floats.fma
    total = partial(adds, format=format_of(kind), rounding=rounding)
    function = (lambda x, y: total(x, -y)) if statement.opcode == "sub" else total
    return _build(statement, kind, function, rounding)


_ROUNDED: dict[str, tuple[Function, Function]] = {  # The value, and the excess for `directed`.
    "mul": (np.multiply, lambda near, x, y: x * y - near),
    "div": (np.divide, lambda near, x, y: x / y - near if y else 0),
    "rcp": (np.reciprocal, lambda near, x: 1 / x - near if x else 0),
    "sqrt": (np.sqrt, lambda near, x: x - near * near),
}


@instruction(" ".join(_ROUNDED), on_floats=True)
def _rounded(statement: Statement) -> Instruction:
    (function, excess), kind = _ROUNDED[statement.opcode], statement.kind()
    rounding = _rounding(statement)
    if statement.choice("approx", "full") == "approx" and statement.opcode == "div":
        return _build(statement, kind, _fast_quotient)
    if kind.name != "f64":
        return _build(statement, kind, function, rounding)
    return _build(statement, kind, lambda *x: floats.directed(function(*x), rounding, excess, *x))


def _fast_quotient(x: Array, y: Array) -> Any:
    """It multiplies by a reciprocal, which is 0 where it would be subnormal."""
    return x / np.where(np.abs(y) > 2.0**126, y * np.inf, y)


_APPROXIMATIONS: dict[str, Function] = {
    "cos": np.cos,
    "ex2": np.exp2,
    "lg2": np.log2,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sin": np.sin,
    "tanh": np.tanh,
}


@instruction(" ".join(_APPROXIMATIONS), on_floats=True)
def _approximation(statement: Statement) -> Instruction:
    statement.has("approx")
    return _build(statement, statement.kind(), _APPROXIMATIONS[statement.opcode])


@instruction("min max", on_floats=True)
def _extreme(statement: Statement) -> Instruction:
    pick = floats.minimum if statement.opcode == "min" else floats.maximum
    keeps_nan, xors_signs, by_magnitude = map(statement.has, ("NaN", "xorsign", "abs"))

    def function(*operands: Array) -> Any:
        result = reduce(pick, map(np.abs, operands) if by_magnitude else operands)
        if xors_signs:
            result = np.where(np.signbit(operands[0]) ^ np.signbit(operands[1]), -result, result)
        if keeps_nan:
            result = np.where(reduce(np.logical_or, map(np.isnan, operands)), np.nan, result)
        return result

    return _build(statement, statement.kind(), function)


@instruction("abs neg copysign", on_floats=True)
def _sign(statement: Statement) -> Instruction:
    kind, flushes = statement.kind(), statement.has("ftz")
    format = format_of(kind)
    magnitude, sign = format.magnitude_mask, format.magnitude_mask + 1
    functions: dict[str, Function] = {
        "abs": lambda x: x & magnitude,
        "neg": lambda x: x ^ sign,
        "copysign": lambda x, y: x & sign | y & magnitude,
    }
    function = functions[statement.opcode]
    compute = (lambda x: floats.flushed(function(x), format)) if flushes else function
    return statement.build(kind.lanewise(compute), *[kind] * len(statement.inputs))
