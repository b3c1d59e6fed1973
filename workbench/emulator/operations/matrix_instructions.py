"""Find the instruction that Triton chose for a matrix product.

Its choice depends on the shape, the types, the warps and its own version, so it is read from the
compiled kernel's TTGIR, where the product still has its place in the source.
"""

import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from workbench.emulator.ir import Operation
from workbench.emulator.ir.stages import read
from workbench.emulator.ir.values import DTYPES, Array
from workbench.triton_support.specialization import Specialization

_PRODUCTS = (
    *("tt.dot", "tt.dot_scaled"),
    *("ttng.warp_group_dot", "ttng.tc_gen5_mma", "ttng.tc_gen5_mma_scaled"),
)
_SCALED_ELEMENTS = {0: "f8E4M3FN", 1: "f8E5M2", 4: "e2m1", 5: "bf16", 6: "f16"}
_TF32, _TF32X3, _IEEE = "0", "1", "2"


class Instruction(NamedTuple):
    unit: str
    """One of `targets.UNITS`."""
    widened_to: str | None = None
    """The type that the operands are converted to first."""
    k_width: int = 0
    """For NVIDIA's `mma.sync`, how many consecutive k a thread holds."""
    promoted_after: int = 0
    """For Hopper's fp8, how many k the short accumulator takes before it is added to an f32."""

    def order(self, depth: int, element: str) -> Array | slice:
        """The order in which it takes k.

        An `mma.sync` takes two registers from each of four threads. A thread that has loaded a
        narrower type holds more consecutive k than fit a register, and Triton deals those out to
        successive instructions. So for fp8 widened to f16, the first takes k % 4 < 2.
        """
        per_register = max(4 // DTYPES[element].itemsize, 1)
        registers = self.k_width // per_register
        if registers <= 1 or depth < 4 * self.k_width:
            return slice(None)
        k = np.arange(depth)
        if depth == 4 * self.k_width:  # Then both registers come from one run of k.
            return k.reshape(4, registers, per_register).swapaxes(0, 1).ravel()
        return k.reshape(-1, 8, registers, per_register).swapaxes(1, 2).ravel()


def is_tf32(op: Operation) -> bool:
    """Whether a product is allowed to run in TF32."""
    return op.attributes.get("inputPrecision") == _TF32 and op.operand_types[0].element == "f32"


def scaled_formats(op: Operation) -> list[str]:
    return [_SCALED_ELEMENTS.get(op.integer(f"{side}_elem_type"), "six-bit") for side in "ab"]


@lru_cache(maxsize=64)  # The flops ask at each launch.
def instruction_of(op: Operation, kernel: Specialization) -> Instruction:
    compiled, element = _compiled(op, kernel), op.operand_types[0].element
    layout = compiled.operand_types[0].layout or ""
    width = re.search(r"nvidia_mma.*kWidth = (\d+)", layout) if compiled.name == "tt.dot" else None
    unit, widened_to, promoted_after = {"f64": "f64", "i8": "int8"}.get(element, "f16"), None, 0
    if op.name == "tt.dot_scaled":
        formats = set(scaled_formats(op))
        if compiled.name.endswith("scaled"):
            unit = "fp4" if formats == {"e2m1"} else "fp8"
        else:
            unit, widened_to = "f16", "f16" if "f16" in formats else "bf16"
    elif element.startswith("f8"):
        if compiled.name == "tt.dot" and not compiled.operand_types[0].element.startswith("f8"):
            widened_to = "f16"
        else:
            unit = "fp8"
        if compiled.name == "ttng.warp_group_dot" and op.result_types[0].element == "f32":
            promoted_after = op.integer("maxNumImpreciseAcc")
    elif element == "f32":  # The precisions that split an f32 use the narrow units, several times.
        precision = op.attributes.get("inputPrecision", _IEEE)
        unit = {_IEEE: "f32", _TF32: "tf32", _TF32X3: "tf32"}.get(precision, "f16")
    if "ttg.blocked" in layout and unit not in ("f64", "int8"):
        unit = "f32"  # No matrix instruction fits the tile, so it is multiplied element by element.
    return Instruction(unit, widened_to, int(width[1]) if width else 0, promoted_after)


def _compiled(op: Operation, kernel: Specialization) -> Operation:
    """Products that share a place, as those of an unrolled loop do, are paired in order."""
    before, after = (
        [each for each in read(kernel, stage).named(*_PRODUCTS) if each.inlined_at == op.inlined_at]
        for stage in ("pointers", "ttgir")
    )
    if not after:  # Its result is never used.
        return op
    return after[before.index(op) if len(before) == len(after) else 0]
