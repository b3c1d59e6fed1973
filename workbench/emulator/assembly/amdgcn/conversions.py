"""AMDGCN's conversions. Of two operands, a conversion puts the first in the lowest bits."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.emulator.assembly import bits, floats
from workbench.emulator.assembly.amdgcn.statement import Statement, dtype_of, instruction
from workbench.emulator.assembly.floats import F32, FORMATS
from workbench.emulator.assembly.program import AssemblyError, Instruction
from workbench.emulator.ir.values import Array
from workbench.formats.elements import ElementFormat

_PLAIN = "(f16|f32|f64|[iu]16|[iu]32)"


def _format(statement: Statement, name: str) -> ElementFormat:
    """gfx942's fp8 formats are its own, and gfx950's are the OCP's."""
    suffix = "fnuz" if statement.target == "gfx942" else ""
    return FORMATS[{"fp8": f"e4m3{suffix}", "bf8": f"e5m2{suffix}", "fp4": "e2m1"}.get(name, name)]


def _scale(x: Array) -> Array:
    """Only the exponent of a scale counts."""
    exponent = (x >> 23 & 255).astype(np.int32)
    return np.where(exponent == 255, np.nan, np.ldexp(1.0, exponent - 127))


def _inserted(old: Array, codes: Sequence[Array], width: int, position: int) -> Any:
    size = width * len(codes)
    field = bits.join(codes, width).astype(np.uint32) << size * position
    return old & ~np.uint32((1 << size) - 1 << size * position) | field


@instruction(f"v_cvt_{_PLAIN}_{_PLAIN}")
def _plain(statement: Statement, result: str, source: str) -> Instruction:
    def compute(x: Array) -> Array:
        x = floats.decode(x, FORMATS[source]) if source[0] == "f" else x.astype(np.float64)
        if result[0] == "f":
            return floats.encode(x, FORMATS[result])
        return bits.saturated(np.trunc(x), dtype_of(result)).view(f"u{dtype_of(result).itemsize}")

    return statement.build(compute, result, source)


@instruction(r"v_cvt_f32_ubyte([0-3])")
def _from_byte(statement: Statement, byte: str) -> Instruction:
    return statement.build(
        lambda x: floats.encode((x >> 8 * int(byte) & 255) * 1.0, F32), "f32", "b32"
    )


@instruction(r"v_cvt_pk(rtz)?_(f16|bf16)_f32")
def _to_halves(statement: Statement, toward_zero: str | None, result: str) -> Instruction:
    def half(x: Array) -> Array:
        rounding = np.trunc if toward_zero else np.rint
        return floats.encode(floats.decode(x, F32), FORMATS[result], rounding)

    return statement.build(lambda *x: bits.join(map(half, x), 16), "b32", "f32", "f32")


@instruction(r"v_pack_b32_f16")
def _pack(statement: Statement) -> Instruction:
    first, second, *_ = statement.flags("op_sel")
    return statement.build(
        lambda x, y: x >> 16 * first & 0xFFFF | y >> 16 * second << 16, "b32", "b32", "b32"
    )


@instruction(r"v_cvt_(scalef32_)?(pk_)?(f32|f16|bf16)_(fp8|bf8|fp4)")
def _widen(
    statement: Statement, scaled: str | None, packed: str | None, result: str, source: str
) -> Instruction:
    """`op_sel` numbers the part of the register that it reads."""
    if result != "f32" and not packed:
        raise AssemblyError
    narrow, wide, count = _format(statement, source), FORMATS[result], 2 if packed else 1
    low, high, *_ = statement.flags("op_sel") if scaled else [0, 0]
    first = count * (low + 2 * high * (narrow.bits * count == 8))

    def compute(x: Array, scale: Array | None = None) -> Array:
        values = [floats.decode(code, narrow) for code in bits.split(x, narrow.bits, first + count)]
        factor = 1 if scale is None else _scale(scale)
        return bits.join([floats.encode(each * factor, wide) for each in values[first:]], wide.bits)

    return statement.build(compute, "b32", "b32", *["f32"] * bool(scaled))


@instruction(r"v_cvt_(scalef32_)?pk_(fp8|bf8|fp4)_(f32|f16|bf16)")
def _narrow(statement: Statement, scaled: str | None, result: str, source: str) -> Instruction:
    """`op_sel` numbers the part that it writes, and the rest of the register stays.

    FP4 saturates. An fp8 result that is too large is inf or NaN.
    """
    narrow, wide = _format(statement, result), FORMATS[source]
    kinds, flags = ["f32", "f32"] if wide is F32 else ["b32"], statement.flags("op_sel")
    position = flags[2] + 2 * flags[3] if narrow.bits == 4 else flags[len(kinds) + bool(scaled)]

    def compute(*operands: Array) -> Any:
        pair = operands[:2] if wide is F32 else bits.split(operands[0], 16, 2)
        values = [floats.decode(x, wide) / (_scale(operands[-2]) if scaled else 1) for x in pair]
        if narrow.bits == 4:
            values = [np.where(np.isnan(x), np.copysign(np.inf, x), x) for x in values]
        codes = [floats.encode(x, narrow, saturates=narrow.bits == 4) for x in values]
        return _inserted(operands[-1], codes, narrow.bits, position)

    return statement.build(compute, "b32", *kinds, *["f32"] * bool(scaled), merges=True)
