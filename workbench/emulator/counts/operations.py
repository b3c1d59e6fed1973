"""A launch's arithmetic, by the unit that does it. A masked lane computes too, so it counts."""

from collections import Counter
from collections.abc import Mapping

from workbench.emulator.executor.floats import is_float
from workbench.emulator.executor.flow import BasicBlock
from workbench.emulator.executor.ttir import Operation
from workbench.emulator.operations.arithmetic import FLOAT
from workbench.emulator.operations.dot import unit_of
from workbench.triton_support.targets import Target

_FREE = ("arith.negf",)  # A GPU folds it into the instruction that follows.
_PER_ELEMENT = {"math.fma": 2, "tt.clampf": 2, "tt.extern_elementwise": 1} | {
    name: 1 for name in FLOAT if name not in (*_FREE, "math.fma")
}


def count_flops(visits: Mapping[BasicBlock, int], target: Target, warps: int) -> dict[str, int]:
    flops: Counter[str] = Counter()
    for block, programs in visits.items():
        for op in (step.op for step in block.steps if step.op):
            for unit, amount in _flops(op, target, warps).items():
                flops[unit] += programs * amount
    return dict(+flops)


def _flops(op: Operation, target: Target, warps: int) -> Counter[str]:
    if op.name in ("tt.dot", "tt.dot_scaled"):
        rows = op.result_types[0].shape[-2]
        depth = op.operand_types[0].shape[-1] * op.operand_types[0].shape[-2] // rows
        depth *= 2 if op.attributes.get("a_elem_type") == "4" else 1  # Two E2M1 a byte.
        return Counter({unit_of(op, target, warps): 2 * op.result_types[0].size * depth})
    if op.regions:
        size = op.operand_types[0].size
        if op.name == "tt.map_elementwise":
            calls = size // op.integer("pack")
        else:
            calls = size - size // op.operand_types[0].shape[op.integer("axis")]
        inner = [_flops(each, target, warps) for each in op.walk() if not each.regions]
        return Counter({unit: calls * n for unit, n in sum(inner, Counter()).items()})
    if op.name in _PER_ELEMENT and is_float(element := op.result_types[0].element):
        unit = "f64" if element == "f64" else "f32"
        return Counter({unit: _PER_ELEMENT[op.name] * op.result_types[0].size})
    return Counter()
