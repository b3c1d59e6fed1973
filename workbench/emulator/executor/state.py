"""What the programs of one launch share."""

from collections import Counter
from dataclasses import dataclass, field

from workbench.emulator.checks.causes import Causes
from workbench.emulator.checks.races import Ordering
from workbench.emulator.counts.traffic import Traffic
from workbench.emulator.executor.flow import BasicBlock
from workbench.emulator.executor.memory import Memory
from workbench.emulator.executor.sites import Site
from workbench.emulator.executor.ttir import Place
from workbench.emulator.executor.values import Array
from workbench.emulator.findings import EmulationError, Finding, Findings
from workbench.triton_support.targets import Target


@dataclass
class LaunchState:
    kernel: str
    grid: tuple[int, int, int]
    target: Target | None
    warps: int
    sites: dict[int, Site]
    memory: Memory
    ordering: Ordering
    findings: Findings
    taints: Causes = field(default_factory=Causes)
    traffic: Traffic = field(default_factory=Traffic)
    racing: set[Site] = field(default_factory=set)
    visits: Counter[BasicBlock] = field(default_factory=Counter)
    """By programs."""
    programs_run: int = 0
    stopped_at: Place | None = None
    """Where programs of a sample waited in vain."""

    def program_ids(self, programs: Array, axis: int) -> Array:
        x, y, _ = self.grid
        ids: Array = programs // (1, x, x * y)[axis] % self.grid[axis]
        return ids

    def coordinates(self, program: Array | int) -> tuple[int, ...]:
        x, y, _ = self.grid
        return int(program) % x, int(program) // x % y, int(program) // (x * y)

    def report(
        self, kind: str, place: Place, argument: str | None, message: str, count: int = 1
    ) -> None:
        self.findings.add(Finding(kind, self.kernel, *place, argument, message, count))

    def error(self, place: Place, message: str) -> EmulationError:
        return EmulationError(f"{place}: in {self.kernel}, {message}")
