"""Measure the CPU's bandwidth at each memory level, and its peak arithmetic."""

import time
from collections.abc import Callable
from functools import partial

import torch

from workbench.kernels.cpu.caches import cache_bytes
from workbench.kernels.cpu.probes import plan as probes
from workbench.machine.load import LoadMeter
from workbench.machine.roofs import Ceilings
from workbench.tensors import empty

_PAGE = 4096
_ROUNDS = 8
_BYTES_PER_THREAD = 128 << 20
_ARITHMETIC_ITERATIONS = 1_000_000
_DRAM_BYTES = 256 << 20, 2 << 30


def measure_cpu_ceilings(threads: int) -> Ceilings:
    """Each ceiling is the best that any probe reached. Rounds visit every probe in turn, so
    that a noisy moment does not fall on all the tries of one."""
    capacities = {f"L{level}": size for level, size in cache_bytes(threads).items()}
    working_sets = probe_working_sets(capacities)
    memory = empty((working_sets["DRAM"] + threads * _PAGE,), torch.uint8).fill_(1)
    zeros = torch.zeros(_PAGE, dtype=torch.uint8, device="cpu")

    runs: list[tuple[str, Callable[[], int]]] = []
    for level, size in working_sets.items():
        share = max(_PAGE, size // threads // _PAGE * _PAGE)
        arguments = memory, share, max(1, _BYTES_PER_THREAD // share), threads
        runs += [
            (level, partial(probes.run_memory_probe, pattern, *arguments))
            for pattern in probes.PATTERNS
            if level == "DRAM" or not pattern.startswith("streaming")
        ]
    for unit in probes.UNITS:
        probe = probes.run_arithmetic_probe
        runs.append((unit, partial(probe, unit, zeros, _ARITHMETIC_ITERATIONS, threads)))

    for _, run in runs:  # They compile, on one thread.
        run()
    load = LoadMeter(threads)
    best = dict.fromkeys([*working_sets, *probes.UNITS], 0.0)
    for name, run in runs * _ROUNDS:
        start = time.perf_counter_ns()
        best[name] = max(best[name], run() / (time.perf_counter_ns() - start))
    return Ceilings(
        {level: best[level] for level in working_sets},
        {unit: best[unit] for unit in probes.UNITS},
        capacity_bytes=capacities,
        busy=load.was_busy(),
    )


def probe_working_sets(capacities: dict[str, int]) -> dict[str, int]:
    """For each level, a size well inside it and well past the level before."""
    sizes, previous = {}, None
    for level, capacity in capacities.items():
        sizes[level] = min(capacity // 2, 3 * (previous or capacity))
        previous = capacity
    least, most = _DRAM_BYTES
    return {**sizes, "DRAM": min(max(least, 8 * max(capacities.values())), most)}
