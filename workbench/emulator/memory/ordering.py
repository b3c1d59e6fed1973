"""Two programs race if they touch one cell, one of them writes, and nothing orders them.

A program's run is cut into segments at each atomic that could order it, and each access is stamped
with its segment. The compiled loop lists the stamps that meet on a cell. Only then is the log of
atomics made into a graph, in which one segment comes before another if a chain of releases and
acquires leads from it to the other.
"""

import heapq
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from workbench.emulator.ir.values import Array


class _Atomic(NamedTuple):
    before: Array
    during: Array
    """These are each program's segment before the atomic, and the atomic's own segment."""
    addresses: Array
    """[programs, elements], with 0 for an element that is masked."""
    acquires: bool
    releases: bool


@dataclass
class _Search:
    """A search backwards from one segment. It has gone only as far as was needed so far."""

    start: int
    reached: set[int] = field(default_factory=set)
    frontier: list[int] = field(default_factory=list)


class Ordering:
    """Segments are numbered in the order of time, from 1. The first are the programs' own."""

    def __init__(self, programs: int) -> None:
        self._last = min(programs, 1 << 30)
        self._current: dict[int, int] = {}
        self._log: list[_Atomic] = []
        self._earlier: dict[int, list[int]] = {}
        self._releases: dict[int, int] = {}  # The last on each address.
        self._owners: dict[int, int] = {}
        self._closed_by: dict[int, int] = {}
        self._search = _Search(0)

    def stamps(self, programs: Array) -> Array:
        if not self._current:
            return np.asarray(programs % (2**31 - 1) + 1, np.int32)
        return np.array([self._current.get(p, p + 1) for p in programs.tolist()], np.int32)

    def owner(self, segment: int) -> int:
        self._read_log()
        return self._owners.get(segment, segment - 1)

    @property
    def has_atomics(self) -> bool:
        return bool(self._current)

    def note_atomic(
        self, programs: Array, addresses: Array, acquires: bool, releases: bool
    ) -> Array:
        """Returns the stamps of its own access. The two numbers after each are for its release,
        and for the program's next segment."""
        during = (self._last + 1 + 3 * np.arange(len(programs))).astype(np.int32)
        self._log.append(_Atomic(self.stamps(programs), during, addresses, acquires, releases))
        self._last += 3 * len(programs)
        self._current.update(zip(programs.tolist(), (during + 2).tolist(), strict=True))
        return during

    def is_ordered(self, earlier: int, later: int) -> bool:
        if self.owner(earlier) == self.owner(later):
            return True
        if earlier not in self._closed_by:
            return False
        if self._search.start != later:
            self._search = _Search(later, {later}, [-later])
        reached, frontier = self._search.reached, self._search.frontier
        while earlier not in reached and frontier and -frontier[0] >= self._closed_by[earlier]:
            for node in self._earlier.get(-heapq.heappop(frontier), ()):
                if node not in reached:
                    reached.add(node)
                    heapq.heappush(frontier, -node)
        return earlier in reached

    def _read_log(self) -> None:
        log, self._log = self._log, []
        for atomic in log:
            rows = zip(
                atomic.before.tolist(), atomic.during.tolist(), atomic.addresses, strict=True
            )
            for before, during, elements in rows:
                release, after = during + 1, during + 2
                self._owners[during] = self._owners[after] = self._owners.get(before, before - 1)
                self._closed_by[before], self._closed_by[during] = during, release
                cells = set(elements.tolist()) - {0}
                seen = {self._releases[cell] for cell in cells if cell in self._releases}
                self._earlier[during] = [before, *(seen if atomic.acquires else ())]
                self._earlier[after] = [during]
                if atomic.releases:  # It passes on the releases that the cell already holds.
                    self._earlier[release] = [during, *seen]
                    self._releases.update(dict.fromkeys(cells, release))
