"""Matrix products: as the target's tensor cores compute them, or else in IEEE arithmetic."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.emulator.ir import Operation, Type
from workbench.emulator.ir.floats import decode, encode, is_float, values_of
from workbench.emulator.ir.values import NARROW, Array, as_unsigned, whole_tile
from workbench.emulator.memory.state import Batch
from workbench.emulator.operations import tensor_cores
from workbench.emulator.operations.float_casts import routine_for
from workbench.emulator.operations.matrix_instructions import (
    Instruction,
    instruction_of,
    is_tf32,
    scaled_formats,
)
from workbench.emulator.operations.registry import Run, UnsupportedError, operation
from workbench.emulator.operations.subnormals import flushed
from workbench.emulator.operations.taint_rules import Function, Taints, Values, or_clean, worst
from workbench.emulator.operations.tensor_cores import Factor
from workbench.formats.elements import E2M1
from workbench.formats.tensor_cores import TF32_FRACTION_BITS
from workbench.triton_support.specialization import Specialization
from workbench.triton_support.targets import Target

_E8M0 = np.append(np.ldexp(1.0, np.arange(255) - 127), np.nan)
_TF32_WARNING = (
    "this f32 tl.dot runs in TF32, which keeps 10 of its inputs' 23 fraction bits; for f32, pass "
    'input_precision="ieee"'
)
_FP8_INSTRUCTION_DEPTH = 32


def _flops(op: Operation, kernel: Specialization) -> dict[str, int]:
    rows = op.result_types[0].shape[-2]
    depth = op.operand_types[0].shape[-1] * op.operand_types[0].shape[-2] // rows
    depth *= 2 if op.attributes.get("a_elem_type") == "4" else 1  # A byte holds two E2M1.
    return {instruction_of(op, kernel).unit: 2 * op.result_types[0].size * depth}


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
def _dot(op: Operation, kernel: Specialization) -> Run:
    left, right, total = op.operand_types
    if not is_float(left.element) and left.element != "i8":
        raise UnsupportedError(f"tl.dot on {left.element}")
    instruction, elements = instruction_of(op, kernel), [x.element for x in op.operand_types]
    in_tf32 = is_tf32(op) and instruction.unit == "tf32"

    def floats(batch: Batch, a: Array, b: Array, c: Array) -> Array:
        a = whole_tile(decode(a, left.element), left.shape)
        b = whole_tile(decode(b, right.element), right.shape)
        c, launch = decode(c, total.element), batch.launch
        if in_tf32:
            launch.report("tf32", op.location, None, _TF32_WARNING, len(batch.programs))
        if launch.options.models_adders and (in_tf32 or left.element in NARROW):
            return encode(_product(instruction, kernel.target, elements, a, b, c), total.element)
        if left.element in NARROW:
            return encode(_plus(a @ b, c), total.element)
        return encode(
            tensor_cores.chained_product(a, b, c.astype(a.dtype, copy=False)), total.element
        )

    def integers(_batch: Batch, a: Array, b: Array, c: Array) -> Array:
        a = whole_tile(a.astype(np.float64), left.shape)  # Sums of products of bytes are exact.
        b = whole_tile(b.astype(np.float64), right.shape)
        return _plus((a @ b).astype(np.int64).astype(c.dtype), c)

    return floats if is_float(left.element) else integers


def _product(
    instruction: Instruction, target: Target, elements: Sequence[str], a: Array, b: Array, c: Array
) -> Array:
    """a @ b + c, as the instruction computes it. `elements` are the types of the three."""
    left, right = (instruction.widened_to or element for element in elements[:2])
    if instruction.unit == "tf32":  # AMD calls it xf32.
        kept = np.int32(-1 << 23 - TF32_FRACTION_BITS)
        a, b = ((x.view(np.int32) & kept).view(np.float32) for x in (a, b))
    if instruction.unit == "f16" and target.flushes_in_matrix_units:
        least = 2.0 ** NARROW[left].min_exponent
        return flushed(_plus(flushed(a, least) @ flushed(b, least), flushed(c)))
    if (adder := target.adders.get(instruction.unit)) is None:
        return _plus(a @ b, c)

    depth, promoted_after = a.shape[-1], instruction.promoted_after
    if not 0 < promoted_after <= depth:
        order = instruction.order(depth, left)
        factors = Factor.of(a[..., order], left), Factor.of(b[..., order, :], right)
        return tensor_cores.product(*factors, c, adder, in_f16=elements[2] == "f16")
    # Triton starts the short accumulator afresh, and adds it to a true f32 one.
    length = promoted_after + -promoted_after % _FP8_INSTRUCTION_DEPTH
    for start in range(0, depth, length):
        part = slice(start, start + length)
        factors = Factor.of(a[..., part], left), Factor.of(b[..., part, :], right)
        c = c + tensor_cores.product(*factors, np.zeros_like(c), adder)
    return c


def _plus(product: Array, c: Array) -> Array:
    return np.add(product, c, out=product if len(c) <= len(product) else None)


@operation("tt.dot_scaled", effect=True, taint=_taint, flops=_flops)
def _dot_scaled(op: Operation, kernel: Specialization) -> Run:
    if "six-bit" in (formats := scaled_formats(op)):
        raise UnsupportedError("tl.dot_scaled on six-bit floats")
    along_k = [op.attributes.get(f"{side}_k_pack") != "false" for side in ("lhs", "rhs")]
    has_scale, types = op.integers("operandSegmentSizes")[3:], op.operand_types
    instruction, target = instruction_of(op, kernel), kernel.target

    def run(batch: Batch, *operands: Array) -> Array:
        tiles = [whole_tile(x, kind.shape) for x, kind in zip(operands, types, strict=True)]
        wide = instruction.widened_to if batch.launch.options.models_adders else None
        given, sides = zip(tiles[3:], types[3:], strict=True), []
        for side, codes in enumerate((tiles[0], tiles[1].mT)):  # Both are now [rows, K].
            element = formats[side]
            if wide and element != "e2m1":
                codes, element = routine_for(target, element, wide)(codes, element, wide), wide
            values = _elements(codes, element, -1 if along_k[side] else -2)
            ones = np.ones((1,) * values.ndim)
            sides.append((values, _scales(values, *next(given)) if has_scale[side] else ones))
        c = decode(tiles[2], types[2].element)
        if wide:
            a, b = (_scaled_in(wide, *side, target, op.flag("fastMath")) for side in sides)
            total = _product(instruction, target, [*formats, types[2].element], a, b.mT, c)
        elif batch.launch.options.models_adders and instruction.unit in target.adders:
            total = tensor_cores.scaled_product(sides, formats, c, target.adders[instruction.unit])
        else:
            total = np.multiply(*sides[0]) @ np.multiply(*sides[1]).mT + c
        return encode(total, types[2].element)

    return run


def _scaled_in(wide: str, values: Array, scales: Array, target: Target, fast_math: bool) -> Array:
    """Without a scaled product, Triton scales the elements in 16 bits.

    It shifts the scale's byte into a float's exponent, where 0 means zero and 255 inf, and makes
    255 NaN again unless `fast_math`. In f16 the scale itself may then overflow, or vanish.
    """
    if not target.has_scaled_casts:
        shifted = flushed(np.nan_to_num(scales, nan=np.inf) if fast_math else scales)
        scales = decode(encode(shifted.astype(np.float32), wide), wide)
    return decode(encode((values * scales).astype(np.float32), wide), wide)


def _elements(codes: Array, element: str, packed_axis: int) -> Array:
    if element != "e2m1":
        return decode(codes, element).astype(np.float64)
    shape = list(codes.shape)
    shape[packed_axis] *= 2
    nibbles = np.stack([codes & 15, as_unsigned(codes) >> 4], packed_axis).reshape(shape)
    return values_of(E2M1).astype(np.float64)[nibbles]


def _scales(values: Array, scales: Array, kind: Type) -> Array:
    """Return the scale of each of `values`."""
    factors = _E8M0[as_unsigned(scales)] if kind.element == "i8" else decode(scales, kind.element)
    factors = factors.reshape(len(factors), *[1] * (values.ndim - factors.ndim), *kind.shape)
    return np.repeat(factors.astype(np.float64), values.shape[-1] // factors.shape[-1], -1)
