"""What the programs of one launch share."""

from collections.abc import Callable
from dataclasses import dataclass

from workbench.emulator.executor.memory import Memory
from workbench.emulator.executor.ttir import Place
from workbench.emulator.executor.values import Array
from workbench.emulator.findings import EmulationError, Finding


@dataclass
class LaunchState:
    kernel: str
    grid: tuple[int, int, int]
    memory: Memory
    report: Callable[[Finding], None]

    def program_ids(self, programs: Array, axis: int) -> Array:
        x, y, _ = self.grid
        ids: Array = programs // (1, x, x * y)[axis] % self.grid[axis]
        return ids

    def coordinates(self, program: Array) -> tuple[int, ...]:
        return tuple(int(self.program_ids(program, axis)) for axis in range(3))

    def error(self, place: Place, message: str) -> EmulationError:
        return EmulationError(f"{place}: in {self.kernel}, {message}")
