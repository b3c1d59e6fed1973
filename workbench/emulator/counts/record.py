"""What is kept of a launch. What needs the whole compiler is worked out on demand."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from workbench.emulator.counts.warps import count_by_warp
from workbench.emulator.findings import Finding
from workbench.emulator.memory.state import LaunchState
from workbench.emulator.memory.traffic import Traffic
from workbench.emulator.operations import flops_of
from workbench.triton_support.launch import Launch
from workbench.triton_support.specialization import Specialization
from workbench.triton_support.targets import CompileError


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

    @classmethod
    def of(cls, launch: Launch, state: LaunchState) -> "Record":
        flops: Counter[str] = Counter()
        for block, programs in state.visits.items():
            for op in (step.op for step in block.steps if step.op):
                for unit, amount in flops_of(op, state.target, state.warps).items():
                    flops[unit] += programs * amount
        counts = state.programs_run, dict(+flops), state.traffic
        return cls(launch.kernel, launch.grid, launch.config, *counts, tuple(state.findings))

    @property
    def target(self) -> str:
        return self.kernel.target.name

    @property
    def programs(self) -> int:
        return math.prod(self.grid)

    @property
    def is_whole(self) -> bool:
        return self.programs_run == self.programs

    @cached_property
    def columns(self) -> dict[str, Any]:
        """The launch's row in `Emulation.launches`."""
        return {
            "kernel": self.kernel.name,
            "programs": self.programs,
            "programs_run": self.programs_run,
            "grid": self.grid,
            "config": self.config,
            "bytes_read": self.traffic.bytes_read,
            "bytes_written": self.traffic.bytes_written,
            "unique_bytes": self.traffic.unique_bytes,
            "flops": sum(self.flops.values()),
            **{f"flops_{unit}": amount for unit, amount in self.flops.items()},
            **self._compiled_columns(),
        }

    def _compiled_columns(self) -> dict[str, Any]:
        try:
            registers, spill_bytes = self.kernel.usage
        except CompileError:  # Its later passes may refuse what its front end has taken.
            return {}
        return {
            **count_by_warp(self.kernel, self.traffic)._asdict(),
            "occupancy": self.kernel.occupancy.share,
            "limited_by": self.kernel.occupancy.limited_by,
            "registers": registers,
            "spill_bytes": spill_bytes,
        }
