"""Measure a GPU's bandwidth and arithmetic."""

import statistics
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch

from workbench.kernels.gpu import probes
from workbench.machine.roofs import Ceilings

_TRIALS = 10
_BUSY_SPREAD = 1.25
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
    """Measure the bandwidth of L2 and DRAM, and the rate of each arithmetic unit that it has."""
    properties = torch.cuda.get_device_properties(device)
    free_bytes, _ = torch.cuda.mem_get_info(device)
    sizes = Sizes(
        l2_bytes=properties.L2_cache_size,
        dram_bytes=min(2**31, free_bytes // 2),
        programs=properties.multi_processor_count * _PROGRAMS_A_MULTIPROCESSOR,
    )
    spreads: list[float] = []
    with torch.cuda.device(device):
        found = run_probes(device, sizes, partial(_best_rate, spreads), properties.name)
    # Another process takes the device in slices, which stretch some trials and not others.
    return replace(found, busy=statistics.median(spreads) > _BUSY_SPREAD)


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

    def matrix(dtype: torch.dtype, side: int = sizes.matrix_side, precision: str = "ieee") -> float:
        a, b, out = (noise(side * side, dtype).view(side, side) for _ in range(3))
        backend = torch.backends.cuda.matmul
        before, backend.fp32_precision = backend.fp32_precision, precision
        try:
            return rate(lambda: 2 * side * torch.matmul(a, b.T, out=out).numel())
        finally:
            backend.fp32_precision = before

    def narrow(product: Callable[..., torch.Tensor], dtype: torch.dtype) -> float:
        side = sizes.matrix_side
        a, b = ((100 * noise(side * side)).to(dtype).view(side, side) for _ in range(2))
        return rate(lambda: 2 * side * product(a, b.T).numel())

    one = torch.ones((), dtype=torch.float32, device=device)
    scaled = partial(torch._scaled_mm, scale_a=one, scale_b=one, out_dtype=torch.bfloat16)
    optional: list[tuple[str, Callable[[], float]]] = [
        ("tf32", partial(matrix, torch.float32, precision="tf32")),
        ("int8", partial(narrow, torch._int_mm, torch.int8)),
        ("fp8", partial(narrow, scaled, torch.float8_e4m3fn)),
        ("fp8", partial(narrow, scaled, torch.float8_e4m3fnuz)),  # An MI300X's.
    ]
    # An H100's tensor cores do f64 at twice the rate of its multiply-adds. The matrices are
    # smaller here, since a consumer card would take a minute.
    gflops = {
        unit: max(multiply_add(dtype), matrix(dtype, sizes.matrix_side // 2))
        for unit, dtype in _FLOATS.items()
    }
    gflops |= {unit: matrix(dtype) for unit, dtype in _MATRIX_UNITS.items()}
    for unit, probe in optional:
        with suppress(RuntimeError, ValueError):  # The device has no such unit.
            gflops[unit] = gflops.get(unit) or probe()
    return Ceilings(
        {"L2": l2(), "DRAM": dram()}, gflops, capacity_bytes={"L2": sizes.l2_bytes}, name=name
    )


def _best_rate(spreads: list[float], work: Work) -> float:
    # Nothing waits between the trials, so the host stays ahead and no launch gap is timed.
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_TRIALS + 1)]
    work()
    for event in events:
        amount = work()
        event.record()
    torch.cuda.synchronize()
    milliseconds = [start.elapsed_time(stop) for start, stop in pairwise(events)]
    spreads.append(statistics.fmean(milliseconds) / min(milliseconds))
    return float(amount / min(milliseconds) / 1e6)
