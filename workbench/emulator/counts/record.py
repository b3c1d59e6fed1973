"""What is kept of a launch. What needs the machine code is worked out on demand."""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from workbench.emulator.counts.bounds import Bound, bound
from workbench.emulator.counts.coverage import Way, ways_of
from workbench.emulator.counts.warps import count_by_warp
from workbench.emulator.executor.kernel import prepared
from workbench.emulator.findings import Finding
from workbench.emulator.memory.state import LaunchState
from workbench.emulator.memory.traffic import Traffic
from workbench.emulator.operations import flops_of
from workbench.triton_support.launch import Launch
from workbench.triton_support.specialization import Specialization


class Coverage(NamedTuple):
    """How many configurations of an autotuned kernel are run, for one specialization of it."""

    key: Hashable
    run: int
    total: int


@dataclass
class Record:
    """Its counts are of the programs that ran. It keeps none of the launch's tensors alive."""

    kernel: Specialization
    grid: tuple[int, int, int]
    config: str | None
    programs_run: int
    flops: dict[str, int]
    """The operations that each arithmetic unit has done."""
    traffic: Traffic
    findings: tuple[Finding, ...]
    visits: Counter[Any]
    """How many programs have run each of the executor's basic blocks."""
    integers: dict[str, int]
    """The arguments that are integers, constants too."""
    coverage: Coverage | None = None
    is_shuffled: bool = False

    @classmethod
    def of(cls, launch: Launch, state: LaunchState) -> "Record":
        flops: dict[str, int] = {}
        known = prepared(launch.kernel).memo.setdefault("flops", {})
        for block, programs in state.visits.items():
            if block not in known:
                ops = (step.op for step in block.steps if step.op)
                known[block] = [x for op in ops for x in (+flops_of(op, launch.kernel)).items()]
            for unit, amount in known[block]:
                flops[unit] = flops.get(unit, 0) + programs * amount
        counts = state.programs_run, flops, state.traffic
        return cls(
            launch.kernel,
            launch.grid,
            launch.config and str(launch.config),
            *counts,
            tuple(state.findings),
            state.visits,
            {name: value for name, value in launch.arguments.items() if type(value) is int},
        )

    @property
    def target(self) -> str:
        return self.kernel.target.name

    @property
    def programs(self) -> int:
        return math.prod(self.grid)

    @property
    def is_whole(self) -> bool:
        return self.programs_run == self.programs

    @property
    def ways(self) -> set[Way]:
        return set(ways_of(self.kernel.name, prepared(self.kernel), self.traffic, self.visits))

    @property
    def alternatives(self) -> int:
        """How many values of `Options.alternative` it takes to run this launch in every way."""
        orders = 2 if prepared(self.kernel).order_matters else 1
        return max(orders, self.coverage.run if self.coverage else 1)

    @property
    def variation(self) -> str | None:
        """In words, which of its alternatives this launch was, if it has any."""
        ways = [f"the configuration ({self.config})"] * bool(
            self.coverage and self.coverage.run > 1
        )
        ways += ["another order of programs, atomics or reduced elements"] * self.is_shuffled
        return f"{self.kernel.name} with {' and '.join(ways)}" if ways else None

    @property
    def bound(self) -> Bound:
        """A sample's work is scaled to the whole grid. Its distinct bytes cannot be."""
        scale, run = self.programs / max(self.programs_run, 1), max(self.programs_run, 1)
        flops = {unit: scale * amount for unit, amount in self.flops.items()}
        work = None if any(count % run for count in self.visits.values()) else np.ones(1)
        unique, sectors = self.traffic.unique_bytes, scale * self.columns["sectors"]
        return bound(self.kernel.target, self.programs, unique, flops, sectors, work)

    @cached_property
    def columns(self) -> dict[str, Any]:
        """The launch's row in `Emulation.launches`."""
        return {
            "kernel": self.kernel.name,
            "programs": self.programs,
            "programs_run": self.programs_run,
            "grid": self.grid,
            "config": self.config,
            "configs_run": self.coverage and self.coverage.run,
            "configs": self.coverage and self.coverage.total,
            "bytes_read": self.traffic.bytes_read,
            "bytes_written": self.traffic.bytes_written,
            "unique_bytes": self.traffic.unique_bytes,
            "flops": sum(self.flops.values()),
            **{f"flops_{unit}": amount for unit, amount in self.flops.items()},
            **count_by_warp(self.kernel, self.traffic)._asdict(),
            "occupancy": self.kernel.occupancy.share,
            "limited_by": self.kernel.occupancy.limited_by,
            "registers": self.kernel.usage[0],
            "spill_bytes": self.kernel.usage[1],
        }
