"""What is kept of a launch. What needs the whole compiler is worked out on demand."""

import math
from functools import cached_property
from typing import Any

from workbench.emulator.counts.operations import count_flops
from workbench.emulator.counts.warps import count_by_warp
from workbench.emulator.executor.state import LaunchState
from workbench.triton_support.launch import Launch
from workbench.triton_support.targets import CompileError


class Record:
    """The counts are of the programs that ran."""

    def __init__(self, launch: Launch, state: LaunchState) -> None:
        self._launch = Launch(launch.kernel, {}, launch.grid)  # It must not keep the tensors alive.
        self._traffic, self._config = state.traffic, launch.config
        self.target = launch.target.name
        self.programs, self.programs_run = math.prod(launch.grid), state.programs_run
        self.flops = count_flops(state.visits, launch.target, state.warps)

    @cached_property
    def columns(self) -> dict[str, Any]:
        traffic = self._traffic
        return {
            "kernel": self._launch.kernel.name,
            "programs": self.programs,
            "programs_run": self.programs_run,
            "grid": self._launch.grid,
            "config": self._config,
            "bytes_read": traffic.bytes_read,
            "bytes_written": traffic.bytes_written,
            "unique_bytes": traffic.unique_bytes,
            "flops": sum(self.flops.values()),
            **{f"flops_{unit}": amount for unit, amount in self.flops.items()},
            **self._compiled_columns(),
        }

    def _compiled_columns(self) -> dict[str, Any]:
        launch = self._launch
        try:
            registers, spill_bytes = launch.kernel.usage
        except CompileError:  # Its later passes may refuse what its front end has taken.
            return {}
        return {
            **count_by_warp(launch.kernel, self._traffic)._asdict(),
            "occupancy": launch.occupancy.share,
            "limited_by": launch.occupancy.limited_by,
            "registers": registers,
            "spill_bytes": spill_bytes,
        }
