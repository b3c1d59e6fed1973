"""Matrix products: as the target's tensor cores compute them, or else in IEEE arithmetic."""

from typing import Any

import numpy as np

from workbench.emulator.ir import Operation, Type
from workbench.emulator.ir.floats import decode, encode, is_float, values_of
from workbench.emulator.ir.values import NARROW, Array, as_unsigned, whole_tile
from workbench.emulator.memory.state import Batch
from workbench.emulator.operations import tensor_cores
from workbench.emulator.operations.registry import Run, UnsupportedError, operation
from workbench.emulator.operations.taint_rules import Function, Taints, Values, or_clean, worst
from workbench.emulator.operations.tensor_cores import Factor
from workbench.formats.elements import E2M1
from workbench.formats.tensor_cores import TF32_FRACTION_BITS
from workbench.triton_support.specialization import Specialization
from workbench.triton_support.targets import Target

_SCALED_ELEMENTS = {0: "f8E4M3FN", 1: "f8E5M2", 4: "e2m1", 5: "bf16", 6: "f16"}
_E8M0 = np.append(np.ldexp(1.0, np.arange(255) - 127), np.nan)
_TF32, _IEEE = "0", "2"
_TF32_WARNING = (
    "this f32 tl.dot runs in TF32, which keeps 10 of its inputs' 23 fraction bits; for f32, pass "
    'input_precision="ieee"'
)
_FP8_INSTRUCTION_DEPTH = 32


def is_tf32(op: Operation) -> bool:
    return op.attributes.get("inputPrecision") == _TF32 and op.operand_types[0].element == "f32"


def unit_of(op: Operation, target: Target, warps: int) -> str:
    """The arithmetic unit that Triton gives a product to."""
    element = op.operand_types[0].element
    if op.name == "tt.dot_scaled":
        formats = set(scaled_formats(op))
        rows = op.result_types[0].shape[-2]
        is_mixed = "e2m1" in formats and len(formats) > 1
        is_native = target.has_native_fp4 and rows >= target.scaled_dot_rows
        is_native &= not formats & {"bf16", "f16"} and (target.mixes_fp4 or not is_mixed)
        return "f16" if not is_native else "fp4" if formats == {"e2m1"} else "fp8"
    if element.startswith("f8"):
        return "fp8" if _has_fp8_instruction(op, target, warps) else "f16"
    if element == "f32":  # The precisions that split an f32 use the narrow units, several times.
        precision = op.attributes.get("inputPrecision", _IEEE)
        return "f32" if precision == _IEEE else "tf32" if precision in (_TF32, "1") else "f16"
    return {"f64": "f64", "i8": "int8"}.get(element, "f16")


def _has_fp8_instruction(op: Operation, target: Target, warps: int) -> bool:
    """Hopper and Blackwell have one only for the tiles that four warps take together."""
    if not target.has_warpgroup_mma:
        return "fp8" in target.tflops
    shape = op.result_types[0].shape
    fits = len(shape) == 2 and shape[0] % 64 == 0 and shape[1] % 8 == 0 and warps % 4 == 0
    is_exact = op.integer("maxNumImpreciseAcc") < 32 and op.result_types[0].element == "f32"
    return fits and not (_promotes(target) and is_exact)


def _promotes(target: Target) -> bool:
    """Whether Triton heeds `max_num_imprecise_acc`: only for Hopper's short fp8 accumulator."""
    return target.has_warpgroup_mma and target.adders["fp8"].result_bits < 23


def _flops(op: Operation, target: Target, warps: int) -> dict[str, int]:
    rows = op.result_types[0].shape[-2]
    depth = op.operand_types[0].shape[-1] * op.operand_types[0].shape[-2] // rows
    depth *= 2 if op.attributes.get("a_elem_type") == "4" else 1  # A byte holds two E2M1.
    return {unit_of(op, target, warps): 2 * op.result_types[0].size * depth}


def _taint(op: Operation, _function: Function, values: Values, taints: Taints) -> Any:
    """An element taints its whole row or column, since even zero times NaN is NaN."""

    def unpacked(taint: Array, side: str, axis: int) -> Array:
        is_packed = op.attributes.get(f"{side}_k_pack") == "false" and taint.shape[axis] > 1
        return taint.repeat(2, axis) if is_packed else taint

    a, b, c, *scales = map(or_clean, taints, values)
    rows = unpacked(a.max(-1, keepdims=True), "lhs", -2)
    columns = unpacked(b.max(-2, keepdims=True), "rhs", -1)
    has_left = op.integers("operandSegmentSizes")[3] if scales else 0
    by_row = [scale.max(-1, keepdims=True) for scale in scales]
    return worst([rows, columns, c, *by_row[:has_left], *(x.mT for x in by_row[has_left:])])


@operation("tt.dot", effect=True, taint=_taint, flops=_flops)
def _dot(op: Operation, _kernel: Specialization) -> Run:
    left, right, total = op.operand_types
    in_tf32 = is_tf32(op)
    if not is_float(left.element) and left.element != "i8":
        raise UnsupportedError(f"tl.dot on {left.element}")

    def floats(batch: Batch, a: Array, b: Array, c: Array) -> Array:
        a = whole_tile(decode(a, left.element), left.shape)
        b = whole_tile(decode(b, right.element), right.shape)
        c, launch = decode(c, total.element), batch.launch
        if in_tf32:
            launch.report("tf32", op.location, None, _TF32_WARNING, len(batch.programs))
        if (target := _modelled(batch)) and (in_tf32 or left.element in NARROW):
            return encode(_on_tensor_cores(op, target, launch.warps, a, b, c), total.element)
        return encode(_plus(a @ b, c), total.element)

    def integers(_batch: Batch, a: Array, b: Array, c: Array) -> Array:
        a = whole_tile(a.astype(np.float64), left.shape)  # Sums of products of bytes are exact.
        b = whole_tile(b.astype(np.float64), right.shape)
        return _plus((a @ b).astype(np.int64).astype(c.dtype), c)

    return floats if is_float(left.element) else integers


def _modelled(batch: Batch) -> Target | None:
    target = batch.launch.target
    return target if target.adders and batch.launch.models_adders else None


def _on_tensor_cores(
    op: Operation, target: Target, warps: int, a: Array, b: Array, c: Array
) -> Array:
    left, right, total = (kind.element for kind in op.operand_types)
    unit, in_f16 = unit_of(op, target, warps), total == "f16"
    if unit == "tf32":
        kept = np.int32(-1 << 23 - TF32_FRACTION_BITS)
        a, b = ((x.view(np.int32) & kept).view(np.float32) for x in (a, b))
    elif unit == "f16" and left.startswith("f8"):
        left = right = "f16"
    adder = target.adders[unit]
    depth, promoted_after = a.shape[-1], op.integer("maxNumImpreciseAcc")
    if not _promotes(target) or unit != "fp8" or in_f16 or promoted_after > depth:
        return tensor_cores.product(Factor.of(a, left), Factor.of(b, right), c, adder, in_f16)
    # Triton starts the short accumulator afresh, and adds it to a true f32 one.
    length = promoted_after + -promoted_after % _FP8_INSTRUCTION_DEPTH
    for start in range(0, depth, length):
        part = slice(start, start + length)
        factors = Factor.of(a[..., part], left), Factor.of(b[..., part, :], right)
        c = c + tensor_cores.product(*factors, np.zeros_like(c), adder)
    return c


def _plus(product: Array, c: Array) -> Array:
    return np.add(product, c, out=product if len(c) <= len(product) else None)


def scaled_formats(op: Operation) -> list[str]:
    return [_SCALED_ELEMENTS.get(op.integer(f"{side}_elem_type"), "six-bit") for side in "ab"]


@operation("tt.dot_scaled", effect=True, taint=_taint, flops=_flops)
def _dot_scaled(op: Operation, _kernel: Specialization) -> Run:
    if "six-bit" in (formats := scaled_formats(op)):
        raise UnsupportedError("tl.dot_scaled on six-bit floats")
    along_k = [op.attributes.get(f"{side}_k_pack") != "false" for side in ("lhs", "rhs")]
    has_scale, types = op.integers("operandSegmentSizes")[3:], op.operand_types

    def run(batch: Batch, *operands: Array) -> Array:
        tiles = [whole_tile(x, kind.shape) for x, kind in zip(operands, types, strict=True)]
        given, sides = zip(tiles[3:], types[3:], strict=True), []
        for side, codes in enumerate((tiles[0], tiles[1].mT)):  # Both are now [rows, K].
            values = _elements(codes, formats[side], -1 if along_k[side] else -2)
            ones = np.ones((1,) * values.ndim)
            sides.append((values, _scales(values, *next(given)) if has_scale[side] else ones))
        c = decode(tiles[2], types[2].element)
        if target := _modelled(batch):
            unit = unit_of(op, target, batch.launch.warps)
            total = tensor_cores.scaled_product(sides, formats, c, target.adders, unit)
        else:
            total = np.multiply(*sides[0]) @ np.multiply(*sides[1]).mT + c
        return encode(total, types[2].element)

    return run


def _elements(codes: Array, element: str, packed_axis: int) -> Array:
    if element != "e2m1":
        return decode(codes, element).astype(np.float64)
    shape = list(codes.shape)
    shape[packed_axis] *= 2
    nibbles = np.stack([codes & 15, as_unsigned(codes) >> 4], packed_axis).reshape(shape)
    return values_of(E2M1).astype(np.float64)[nibbles]


def _scales(values: Array, scales: Array, kind: Type) -> Array:
    """One for each of `values`."""
    factors = _E8M0[as_unsigned(scales)] if kind.element == "i8" else decode(scales, kind.element)
    factors = factors.reshape(len(factors), *[1] * (values.ndim - factors.ndim), *kind.shape)
    return np.repeat(factors.astype(np.float64), values.shape[-1] // factors.shape[-1], -1)
