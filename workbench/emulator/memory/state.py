"""The state of a running launch, and of the programs that run together."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from workbench.emulator.findings import EmulationError, Finding, Findings
from workbench.emulator.ir import Location, Operation
from workbench.emulator.ir.values import Array
from workbench.emulator.memory.ordering import Ordering
from workbench.emulator.memory.prefetches import RecentStores
from workbench.emulator.memory.regions import Memory
from workbench.emulator.memory.sites import Site
from workbench.emulator.memory.taints import Causes
from workbench.emulator.memory.threads import Clocks, Threads
from workbench.emulator.memory.traffic import Traffic
from workbench.emulator.options import Options
from workbench.triton_support.targets import Target


@dataclass
class LaunchState:
    kernel: str
    grid: tuple[int, int, int]
    target: Target
    sites: dict[Operation, Site]
    memory: Memory
    ordering: Ordering
    clocks: Clocks
    findings: Findings
    options: Options
    random: np.random.Generator | None = None
    """In the other order, it shuffles whatever a card may take in any order."""
    threads: Threads | None = None
    """It is None if no program can touch an element twice, or hand one over."""
    recent: RecentStores = field(default_factory=RecentStores)
    taints: Causes = field(default_factory=Causes)
    traffic: Traffic = field(default_factory=Traffic)
    racing: set[Site] = field(default_factory=set)
    visits: Counter[Any] = field(default_factory=Counter)
    """How many programs have run each of the executor's basic blocks."""
    programs_run: int = 0
    stopped_at: Location | None = None
    """If programs of a sample have waited in vain, this is their loop."""

    @cached_property
    def site_list(self) -> list[Site]:
        return list(self.sites.values())

    def program_ids(self, programs: Array, axis: int) -> Array:
        x, y, _ = self.grid
        ids: Array = programs // (1, x, x * y)[axis] % self.grid[axis]
        return ids

    def coordinates(self, program: Array | int) -> tuple[int, ...]:
        x, y, _ = self.grid
        return int(program) % x, int(program) // x % y, int(program) // (x * y)

    def report(
        self,
        kind: str,
        location: Location,
        argument: str | None,
        message: str,
        count: int = 1,
        severity: str = "",
    ) -> None:
        self.findings.add(Finding(kind, self.kernel, *location, argument, message, count, severity))

    def error(self, location: Location, message: str) -> EmulationError:
        return EmulationError(f"{location}: in {self.kernel}, {message}")


@dataclass(slots=True)
class Batch:
    """Programs that run in lockstep. Each value has a leading axis over them."""

    launch: LaunchState
    programs: Array
    """Their numbers, counted through the grid with its first axis fastest."""
    taints: dict[int, Array]
    """The taint of each value that has elements which must not be used."""


def derangement(random: np.random.Generator, count: int) -> Array:
    """A random order of so many things, in which none keeps its place unless it is alone."""
    cycle, order = random.permutation(count), np.empty(count, np.int64)
    order[cycle] = np.roll(cycle, 1)
    return order
