"""Which warp touches each element of an access, and how many barriers a program has passed."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from workbench.emulator.ir import Operation
from workbench.emulator.ir.values import Array
from workbench.emulator.memory.prefetches import Prefetch
from workbench.emulator.memory.sites import Site
from workbench.emulator.native.races import BARRIER_SHIFT, SITE_BITS, WARP_BITS

_MOST_BARRIERS = 32749  # It fits their bits, and is no loop's round number of iterations.
_MOST_SLOTS = 1 << 26  # A sample of a larger grid shares them.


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
        self._slots = min(programs, _MOST_SLOTS)

    @cached_property
    def _table(self) -> Array:
        """The rows are each program's barriers, its last site plus one, and its epoch."""
        return np.zeros((3, self._slots), np.int32)

    def pass_barrier(self, programs: Array) -> None:
        self._table[0, programs % self._slots] += 1

    def reach(self, site: Site, programs: Array, threads: Threads) -> Array:
        """Move the programs on to a site, and return each one's detail of the access."""
        slots, (barriers, last, _) = programs % self._slots, self._table
        if site in threads.warps:
            barriers[slots] += threads.is_separated[last[slots] - 1, site.index]
            last[slots] = site.index + 1
        details: Array = barriers[slots] % _MOST_BARRIERS << BARRIER_SHIFT
        return details | site.index % (1 << SITE_BITS) << WARP_BITS

    def epochs(self, programs: Array) -> Array:
        """A program's first epoch is its own number plus one."""
        first = np.asarray(programs % (1 << 30) + 1, np.int32)
        if "_table" not in vars(self):
            return first
        epochs: Array = np.maximum(self._table[2, programs % self._slots], first)
        return epochs

    def begin_epochs(self, programs: Array, epochs: Array) -> None:
        self._table[2, programs % self._slots] = epochs
