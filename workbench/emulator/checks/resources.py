"""Whether the target could launch a kernel. Most need so little that compiling can be skipped."""

import math

from workbench.emulator.executor.kernel import Kernel, prepared
from workbench.emulator.ir import Operation, Type
from workbench.triton_support.launch import Launch

# Tiles of 64-bit integers are mostly offsets, which stay in registers. Not so the results of these.
_EXCHANGES = ("tt.load", "tt.trans", "tt.scan")


def obstacles(launch: Launch) -> list[str]:
    kernel = prepared(launch.kernel)
    if "is_large" not in kernel.memo:
        stages = launch.kernel.options.num_stages
        kernel.memo["is_large"] = _most_shared_bytes(
            kernel, stages
        ) > launch.target.shared_bytes or (
            0 < launch.target.tensor_memory_columns < _most_columns(kernel)
        )
    return launch.obstacles(compiling=kernel.memo["is_large"])


def _most_shared_bytes(kernel: Kernel, stages: int) -> int:
    """More than Triton can need: it stages the loads of a loop, the operands of products, and one
    tile at a time on its way from a layout to another."""
    staged = 0
    for loop in (op for op in kernel.module.operations if op.name == "scf.for"):
        if "tt.num_stages" in loop.attributes or any(map(_is_product, loop.walk())):
            loads = [op.result_types[0] for op in loop.walk() if op.name == "tt.load"]
            depth = int(loop.attributes.get("tt.num_stages", stages))
            staged = max(staged, (depth + 1) * sum(map(_bytes, loads)))
    operands = {
        value: _bytes(kind) * (4 if op.name == "tt.dot_scaled" else 1)  # It may be decoded first.
        for op in filter(_is_product, kernel.module.operations)
        for value, kind in zip(op.operands[:2], op.operand_types, strict=False)
    }
    tiles = [
        _bytes(kind)
        for op in kernel.module.operations
        for kind in op.result_types
        if kind.element not in ("ptr", "i64") or op.name in _EXCHANGES
    ]
    gathered = [
        _bytes(op.operand_types[0]) for op in kernel.module.operations if op.name == "tt.gather"
    ]
    return staged + sum(operands.values()) + max(tiles + gathered, default=0)


def _most_columns(kernel: Kernel) -> int:
    """Of Blackwell's tensor memory, in which a product may keep its left side and two sums."""
    return sum(
        math.ceil(kind.size / kind.shape[-1] / 128) * kind.shape[-1] * copies
        for op in filter(_is_product, kernel.module.operations)
        for kind, copies in ((op.operand_types[0], 1), (op.result_types[0], 2))
    )


def _is_product(op: Operation) -> bool:
    return op.name in ("tt.dot", "tt.dot_scaled")


def _bytes(kind: Type) -> int:
    return kind.bytes
