"""PTX's moves and conversions. Of several operands, a conversion puts the first in the top bits."""

from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.emulator.assembly import bits, floats
from workbench.emulator.assembly.floats import F32, FORMATS, ROUNDINGS, Rounding
from workbench.emulator.assembly.program import AssemblyError, Function, Instruction, Special
from workbench.emulator.assembly.ptx.arithmetic import limiter, reader, with_usual_nan
from workbench.emulator.assembly.ptx.statement import S32, U32, Kind, Statement, instruction
from workbench.emulator.ir.values import Array, as_unsigned

_SPECIALS = {
    **{f"%{x}.{axis}": f"{x}.{axis}" for x in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"},
    **{f"%{name}": name for name in ("laneid", "warpid", "smid", "nsmid")},
    **dict.fromkeys(("%clock", "%clock64", "%globaltimer", "%globaltimer_lo"), "time"),
}
_TO_WHOLE = {f"{name}i": ROUNDINGS[name] for name in ("rn", "rz", "rm", "rp")}
_E8M0_BIAS, _E8M0_NAN = 127, 255


def _or_special(statement: Statement, function: Function, kind: Kind) -> Instruction:
    if (name := _SPECIALS.get(statement.inputs[0])) is None:
        return statement.build(function, kind)
    return Instruction(
        targets=statement.targets,
        effect=Special(name),
        complete=lambda x: function(x.astype(kind.dtype)),
    )


@instruction("mov")
def _move(statement: Statement) -> Instruction:
    """A vector's first register has the lowest bits."""
    kind, (results, parts) = statement.kind(), map(len, statement.operands)
    width = kind.bits * kind.lanes // max(results, parts)
    if parts > 1:
        return statement.build(lambda *x: bits.join(x, width), *[Kind(f"b{width}")] * parts)
    if results > 1:
        return statement.build(lambda x: bits.split(x, width, results), kind, results=results)
    return _or_special(statement, lambda x: x, kind)


@instruction("cvta")
def _convert_address(statement: Statement) -> Instruction:
    statement.has("to")
    statement.choice("global")
    return statement.build(lambda x: x, statement.kind())


@instruction("cvt", on_floats=False)
def _between_integers(statement: Statement) -> Instruction:
    if statement.has("pack"):
        return _pack(statement)
    dtype, source = statement.kind().dtype, statement.kind()
    convert = bits.saturated if statement.has("sat") else np.ndarray.astype
    return _or_special(statement, lambda x: convert(x, dtype), source)


def _pack(statement: Statement) -> Instruction:
    """Two saturated fields, under the low bits of a third operand if there is room."""
    name = statement.choice(*(f"{sign}{width}" for sign in "su" for width in (2, 4, 8, 16)))
    width = int(name[1:])
    low = -(1 << width - 1) * (name[0] == "s")
    for each in ("sat", "s32", "b32"):
        statement.has(each)

    def compute(x: Array, y: Array, rest: Array | int = 0) -> Any:
        a, b = (np.clip(v, low, low + (1 << width) - 1) & (1 << width) - 1 for v in (x, y))
        return (rest << width | a) << width | b

    return statement.build(compute, *[S32] * len(statement.inputs))


@instruction("cvt", on_floats=True)
def _convert(statement: Statement) -> Instruction:
    result, source, flushes = statement.kind(), statement.kind(), statement.has("ftz")
    mode = statement.choice(*ROUNDINGS, *_TO_WHOLE, "rs")
    rounding, to_whole = ROUNDINGS.get(mode, np.rint), _TO_WHOLE.get(mode, lambda x: x)
    read = _reader(source, result, rounding, flushes)
    write = _writer(statement, result, source, flushes)
    is_scaled = source.bits <= 8 and statement.has("scaled::n2::ue8m0")
    count, scales = result.lanes // source.lanes, Kind("ue8m0", 2)

    def compute(*operands: Array) -> Array:
        values = [
            to_whole(read(x)) for each in operands[count - 1 :: -1] for x in source.split(each)
        ]
        if is_scaled:
            values = list(map(np.multiply, values, map(_scale, scales.split(operands[-1]))))
        roundings = _stochastic(operands[-1], result) if mode == "rs" else [rounding] * len(values)
        codes = list(map(write, values, roundings))
        return codes[0] if len(codes) == 1 else bits.join(codes, result.bits)

    return statement.build(
        compute, *[source] * count, *[U32] * (mode == "rs"), *[scales] * is_scaled
    )


def _scale(code: Array) -> Array:
    return np.where(code == _E8M0_NAN, np.nan, np.ldexp(1.0, code.astype(np.int32) - _E8M0_BIAS))


def _reader(source: Kind, result: Kind, rounding: Rounding, flushes: bool) -> Function:
    if not source.is_float:
        return lambda x: floats.of_integers(x, FORMATS[result.name], rounding)
    if source.name == "ue8m0":
        return _scale
    if source.name not in FORMATS:
        raise AssemblyError("on this type")
    return reader(FORMATS[source.name], flushes and source.name == "f32")


def _writer(
    statement: Statement, result: Kind, source: Kind, flushes: bool
) -> Callable[[Array, Rounding], Array]:
    if not result.is_float:
        statement.has("sat")
        # With 64 bits on either side, NaN sets just the top bit.
        nan = bits.constant((64 in (source.bits, result.bits)) << result.bits - 1, result.dtype)
        return lambda x, _: np.where(np.isnan(x), nan, bits.saturated(x, result.dtype))
    saturates, limit = statement.has("satfinite"), limiter(statement)
    if result.name == "ue8m0":
        return lambda x, rounding: _to_scale(limit(x), rounding, saturates)
    if (format := F32 if result.name == "tf32" else FORMATS.get(result.name)) is None:
        raise AssemblyError("on this type")
    kept = 10 if result.name == "tf32" else None

    def write(x: Array, rounding: Rounding) -> Array:
        x = limit(x)
        codes = floats.encode(x, format, rounding, saturates=saturates, mantissa_bits=kept)
        codes = with_usual_nan(codes, x, format)
        if kept:
            return codes >> 13 << 13
        return floats.flushed(codes, format) if flushes and format is F32 else codes

    return write


def _to_scale(x: Array, rounding: Rounding, saturates: bool) -> Array:
    """The power of two below the magnitude, or above it."""
    fraction, exponent = np.frexp(np.clip(np.abs(x), 2.0**-_E8M0_BIAS, 2.0**128))
    codes = exponent + (_E8M0_BIAS - 1) + ((fraction > 0.5) & (rounding is np.ceil))
    return np.where(np.isnan(x), _E8M0_NAN, np.minimum(codes, _E8M0_NAN - saturates)).astype("u1")


def _stochastic(random: Array, result: Kind) -> list[Rounding]:
    """The rounding of each element, from the lowest up."""
    halves = bits.split(as_unsigned(random), 16, 2)
    if result.lanes == 2:
        width = F32.mantissa_bits - FORMATS[result.name].mantissa_bits
        return [floats.stochastic(half & (1 << width) - 1, width) for half in halves]
    if result.bits == 4:
        a, b, c, d = bits.split(random, 8, 4)
        halves = [bits.join([a, c], 8), bits.join([b, d], 8)]
    return [floats.stochastic(x, 16) for half in halves for x in (half, bits.reversed_bits(half))]
