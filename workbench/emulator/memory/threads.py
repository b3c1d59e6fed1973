"""Which warp touches each element of an access, and how many barriers a program has passed."""

from dataclasses import dataclass

import numpy as np

from workbench.emulator.ir import Operation
from workbench.emulator.ir.values import Array
from workbench.emulator.memory.prefetches import Prefetch
from workbench.emulator.memory.sites import Site
from workbench.emulator.native import clocks

_MOST_SLOTS = 1 << 26  # A sample of a larger grid shares them.
_NO_TABLE, _NO_SITES = np.zeros((0, clocks.COLUMNS), np.int32), np.zeros((0, 0), bool)


@dataclass
class Threads:
    """What the compiled code says of a kernel's sites. executor/threads.py reads it."""

    warps: dict[Site, Array]
    """For each site that the compiler has kept, the warp that touches each element."""
    is_separated: Array
    """Whether every way from one site to another crosses a barrier. The last row is the start."""
    waits: set[Operation]
    """The reductions and their like that hold a barrier."""
    prefetches: list[Prefetch]


class Clocks:
    """The state of each program that the race check needs."""

    def __init__(self, programs: int) -> None:
        self._slots, self._table = min(programs, _MOST_SLOTS), _NO_TABLE

    def pass_barrier(self, programs: Array) -> None:
        clocks.pass_barrier(self._kept(), programs)

    def reach(self, site: Site, programs: Array, threads: Threads | None) -> tuple[Array, Array]:
        """Move the programs on to a site, and return each one's epoch and detail of the access."""
        epochs, details = np.empty(len(programs), np.int32), np.empty(len(programs), np.int32)
        table = self._kept() if threads else self._table
        is_separated = threads.is_separated if threads and site in threads.warps else _NO_SITES
        clocks.reach(table, programs, site.index, bool(threads), is_separated, epochs, details)
        return epochs, details

    def begin_epochs(self, programs: Array, epochs: Array) -> None:
        self._kept()[programs % self._slots, clocks.EPOCH] = epochs

    def _kept(self) -> Array:
        if self._table is _NO_TABLE:
            self._table = np.zeros((self._slots, clocks.COLUMNS), np.int32)
        return self._table
