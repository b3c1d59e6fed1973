"""Casts to floats.

A cast rounds once, and saturates if its result has 8 bits. But where a target has no instruction
for an fp8 cast, Triton emits a short routine, and some of those cut corners. `_ROUTINES` has them.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from workbench.emulator.ir import Operation
from workbench.emulator.ir.floats import decode, encode
from workbench.emulator.ir.values import DTYPES, NARROW, Array, as_signed, as_unsigned
from workbench.emulator.operations.registry import Run, operation
from workbench.triton_support.specialization import Specialization
from workbench.triton_support.targets import Target

Routine = Callable[[Array, str, str], Array]
"""It takes a value, its type and the result's type."""

_TOWARD_ZERO = "0"


def _rounded(x: Array, source: str, result: str, toward_zero: bool = False) -> Array:
    return encode(decode(x, source), result, toward_zero)


def _cut_to_f16(x: Array, source: str) -> Array:
    """The NaN that NVIDIA's `cvt` gives has every bit set but the sign."""
    if source == "f16":
        return x
    return np.where(np.isnan(x), np.int16(0x7FFF), encode(x, "f16", toward_zero=True))


def _upper_byte(x: Array, source: str, _result: str, plus: int = 0) -> Array:
    """E5M2 is the upper byte of an f16. Adding half of its last place first rounds ties away from
    zero, and may carry: from a large number into inf, and from a NaN into the sign."""
    return (_cut_to_f16(x, source) + np.int16(plus) >> 8).astype(np.int8)


def _rebiased(x: Array, _source: str, _result: str) -> Array:
    """Convert bf16 to E5M2 by integer arithmetic, which is right only for normal results."""
    magnitude = np.clip(x & 0x7FFF, 0x3800, 0x57E0) - 0x3800 + 0x10 >> 5
    return np.asarray(magnitude | x >> 8 & 0x80).astype(np.int8)


def _through_cut_f16(x: Array, source: str, result: str) -> Array:
    """What was just above a tie becomes one, and may then round down."""
    return _rounded(_cut_to_f16(x, source), "f16", result)


def _keeping_no_inf(x: Array, source: str, result: str) -> Array:
    """AMD's formats have no inf, and give NaN for it."""
    values = decode(x, source)
    return encode(np.where(np.isinf(values), np.nan, values), result)


def _through_f16(x: Array, source: str, result: str) -> Array:
    """It rounds twice. The kernel runs in a mode in which a finite f16 result saturates."""
    largest = NARROW["f16"].largest
    halves = _rounded(np.where(np.isinf(x), x, np.clip(x, -largest, largest)), source, "f16")
    return _keeping_no_inf(halves, "f16", result)


def _saturating_late(x: Array, source: str, result: str) -> Array:
    """It saturates from 480 up. What rounds up to 480 gets that code, which is E4M3's NaN."""
    values = decode(x, source)
    return encode(np.where(np.abs(np.abs(values) - 472) < 8, np.nan, values), result)


def _as_if_finite(x: Array, source: str, result: str) -> Array:
    """It moves the fields and rescales, so that the codes of inf and NaN come out as numbers."""
    format = NARROW[source]
    fields = (x & 0x7F).astype(np.int32) << 23 - format.mantissa_bits
    magnitudes = fields.view(np.float32) * 2.0 ** (126 + format.min_exponent)
    return encode(np.where(x < 0, -magnitudes, magnitudes), result)


def _as_if_e5m2(x: Array, _source: str, result: str) -> Array:
    """It uses gfx942's instruction, which reads the OCP format on gfx950: each value doubles."""
    return _rounded(x, "f8E5M2", result)


_FNUZ = "f8E4M3FNUZ f8E5M2FNUZ"
_ROUTINES: list[tuple[str, str, str, Routine]] = [
    # Prefixes of targets, sources, results and the routine. The first row that fits holds.
    ("sm_80 sm_86", "f32 f16", "f8E5M2", partial(_upper_byte, plus=0x80)),
    ("sm_80 sm_86", "bf16", "f8E5M2", _rebiased),
    ("sm_89", "f32", "f8E4M3FN f8E5M2", _through_cut_f16),
    ("sm_ gfx90a gfx942", "f8E5M2", "bf16", _as_if_finite),
    ("gfx90a gfx942", "f8E4M3FN", "bf16", _as_if_finite),
    ("gfx90a gfx942", "f16", "f8E4M3FN", _saturating_late),
    ("gfx90a", "f32", _FNUZ, _through_f16),
    ("gfx", "f32 f16 bf16", _FNUZ, _keeping_no_inf),
    ("gfx950", "f8E5M2FNUZ", "bf16", _as_if_e5m2),
    ("gfx90a gfx950", _FNUZ, "f32 f16 bf16", _as_if_finite),
]


def routine_for(target: Target, source: str, result: str) -> Routine:
    """How the target casts between two floats, when it is to round to nearest."""
    for targets, sources, results, routine in _ROUTINES:
        is_for_types = source in sources.split() and result in results.split()
        if is_for_types and target.name.startswith(tuple(targets.split())):
            return routine
    return _rounded


def _routine_of(op: Operation, target: Target) -> Routine:
    source, result = op.operand_types[0].element, op.result_types[0].element
    if op.attributes.get("rounding") != _TOWARD_ZERO:
        return routine_for(target, source, result)
    return _upper_byte if result == "f8E5M2" else partial(_rounded, toward_zero=True)


def _targets_differ(op: Operation, kernel: Specialization, x: Array) -> tuple[Array, str]:
    """Find each inf, NaN or overflow that the target's routine treats in a way of its own."""
    source, result = op.operand_types[0].element, op.result_types[0].element
    routine = routine_for(kernel.target, source, result)
    if routine is _rounded or op.attributes.get("rounding") == _TOWARD_ZERO:
        return np.zeros(1, bool), ""
    values = decode(x, source)
    unusual = ~(np.abs(values) <= (NARROW.get(result) or NARROW[source]).largest)
    if not unusual.any():
        return unusual, ""
    here, usual = (decode(cast(x, source, result), result) for cast in (routine, _rounded))
    first = np.argmax(differs := unusual & (here != usual) & ~(np.isnan(here) & np.isnan(usual)))
    return differs, (
        f"{values.flat[first]:g} is cast from {source} to {result}: that gives "
        f"{here.flat[first]:g} on {kernel.target.name}, in place of {usual.flat[first]:g}"
    )


@operation("arith.extf", "arith.truncf")
@operation("tt.fp_to_fp", undefined=_targets_differ, undefined_kind="undefined_cast")
def _between_floats(op: Operation, kernel: Specialization) -> Run:
    source, result = op.operand_types[0].element, op.result_types[0].element
    routine = _routine_of(op, kernel.target)
    return lambda x: routine(x, source, result)


@operation("arith.sitofp", "arith.uitofp")
def _from_integers(op: Operation, kernel: Specialization) -> Run:
    view = as_unsigned if op.name == "arith.uitofp" else as_signed
    element = op.result_types[0].element
    if element not in NARROW:
        return lambda x: view(x).astype(DTYPES[element])
    is_wide = DTYPES[op.operand_types[0].element].itemsize >= 4
    if element == "bf16" and is_wide and kernel.target.casts_integers_to_bf16:
        return lambda x: encode(_rounded_to_odd(view(x)), element)
    return lambda x: encode(view(x).astype(np.float32), element)


def _rounded_to_odd(x: Array) -> Array:
    """Integers as f64, with a last bit that remembers any that did not fit."""
    if x.itemsize == 8:
        x = np.where(np.abs(x.astype(np.float64)) < 2.0**53, x, (x | (x & 2047) + 2047) >> 11 << 11)
    return x.astype(np.float64)
