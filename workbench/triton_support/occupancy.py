"""How many programs a multiprocessor holds at once, and whether it holds any."""

import math
from typing import NamedTuple

from workbench.triton_support.targets import Target

_SCHEDULERS = 4  # Each has its own quarter of the registers, on both vendors' GPUs.
_NVIDIA_GRID_SIDE = 65535  # Of its second and third axes.


class Occupancy(NamedTuple):
    programs: int
    share: float
    """Their share of the threads that a multiprocessor can hold."""
    limited_by: str


def occupancy(target: Target, threads: int, registers: int, shared_bytes: int) -> Occupancy:
    """`registers` are a thread's, and the other two a program's."""
    warps = math.ceil(threads / target.warp_size)
    per_warp = _rounded_up(max(registers, 1), 8) * target.warp_size
    by_registers = target.registers_per_multiprocessor // _SCHEDULERS // per_warp * _SCHEDULERS
    reserved = target.reserved_shared_bytes
    shared = _rounded_up(shared_bytes + reserved, 128 if target.is_nvidia else 512)
    limits = {
        "threads": target.threads_per_multiprocessor // threads * (threads <= target.max_threads),
        "programs": target.programs_per_multiprocessor,
        "registers": by_registers // warps,
        "shared memory": (target.shared_bytes + reserved) // max(shared, 1),
    }
    limit = min(limits, key=limits.__getitem__)
    return Occupancy(
        limits[limit], limits[limit] * threads / target.threads_per_multiprocessor, limit
    )


def why_it_cannot_launch(
    target: Target,
    threads: int,
    grid: tuple[int, ...],
    shared_bytes: int = 0,
    tensor_memory: int = 0,
) -> list[str]:
    reasons = []
    if threads > target.max_threads:
        reasons.append(
            f"{threads} threads are past the limit of {target.max_threads}; lower num_warps"
        )
    if shared_bytes > target.shared_bytes:
        reasons.append(
            f"{shared_bytes} bytes of shared memory are past the limit of {target.shared_bytes}; "
            "use smaller blocks or lower num_stages"
        )
    if tensor_memory > target.tensor_memory_columns:
        reasons.append(
            f"{tensor_memory} columns of tensor memory are past the limit of "
            f"{target.tensor_memory_columns}; use smaller blocks"
        )
    if target.is_nvidia and max(grid[1:]) > _NVIDIA_GRID_SIDE:
        reasons.append(
            f"the grid {grid} is past {_NVIDIA_GRID_SIDE} on its second or third axis; put the "
            "long one first"
        )
    return reasons


def _rounded_up(amount: int, unit: int) -> int:
    return amount + -amount % unit
