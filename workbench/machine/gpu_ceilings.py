"""Measure a GPU's bandwidth and arithmetic."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch

from workbench.kernels.gpu import probes
from workbench.machine.roofs import Ceilings

_TRIALS = 10
_PROGRAMS_A_MULTIPROCESSOR = 16
_FLOATS = {"f32": torch.float32, "f64": torch.float64}
_MATRIX_UNITS = {"f16": torch.float16, "bf16": torch.bfloat16}

Work = Callable[[], int]
"""Starts a probe, and returns how many bytes or operations that is."""


class Sizes(NamedTuple):
    """How much work fills the device for a millisecond or so."""

    l2_bytes: int
    dram_bytes: int
    programs: int
    steps: int = 256
    matrix_side: int = 8192


def measure_gpu_ceilings(device: torch.device) -> Ceilings:
    """L2 and DRAM bandwidth; f32 and f64 multiply-adds; f16 and bf16 on the matrix units."""
    properties = torch.cuda.get_device_properties(device)
    free_bytes, _ = torch.cuda.mem_get_info(device)
    sizes = Sizes(
        l2_bytes=properties.L2_cache_size,
        dram_bytes=min(2**31, free_bytes // 2),
        programs=properties.multi_processor_count * _PROGRAMS_A_MULTIPROCESSOR,
    )
    with torch.cuda.device(device):
        return run_probes(device, sizes, _best_rate, properties.name)


def run_probes(
    device: torch.device, sizes: Sizes, rate: Callable[[Work], float], name: str
) -> Ceilings:
    """`rate` gives the billions of bytes or operations a second at which a probe runs."""
    generator = torch.Generator(device).manual_seed(0)

    def noise(count: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.rand(count, generator=generator, device=device, dtype=dtype)

    def whole_tiles(nbytes: int) -> torch.Tensor:
        return noise(max(nbytes // (4 * probes.TILE), 1) * probes.TILE)

    def l2() -> float:
        # A quarter, since an H100 may keep a line in both halves of its L2.
        x, sums = whole_tiles(sizes.l2_bytes // 4), noise(sizes.programs)
        return rate(lambda: probes.read(x, sums, sizes.steps))

    def dram() -> float:
        x, y = (whole_tiles(sizes.dram_bytes // 2) for _ in range(2))
        steps = min(8, tiles := len(x) // probes.TILE)
        sums = noise(tiles // steps)
        return max(
            rate(lambda: probes.read(x, sums, steps)),
            rate(lambda: 2 * y.copy_(x).nbytes),
            rate(lambda: 2 * x.neg_().nbytes),
        )

    def multiply_add(dtype: torch.dtype) -> float:
        x = noise(sizes.programs * probes.TILE, dtype)
        return rate(lambda: probes.multiply_add(x, sizes.steps))

    def matrix(dtype: torch.dtype) -> float:
        side = sizes.matrix_side
        a, b, out = (noise(side * side, dtype).view(side, side) for _ in range(3))
        return rate(lambda: 2 * side * torch.matmul(a, b.T, out=out).numel())

    gflops = {unit: multiply_add(dtype) for unit, dtype in _FLOATS.items()}
    gflops |= {unit: matrix(dtype) for unit, dtype in _MATRIX_UNITS.items()}
    return Ceilings(
        {"L2": l2(), "DRAM": dram()}, gflops, capacity_bytes={"L2": sizes.l2_bytes}, name=name
    )


def _best_rate(work: Work) -> float:
    # Nothing waits between the trials, so the host stays ahead and no launch gap is timed.
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_TRIALS + 1)]
    work()
    for event in events:
        amount = work()
        event.record()
    torch.cuda.synchronize()
    milliseconds = min(start.elapsed_time(stop) for start, stop in pairwise(events))
    return float(amount / milliseconds / 1e6)
