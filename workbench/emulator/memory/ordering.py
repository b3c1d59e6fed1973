"""Whether one program's access happens before another's.

A program's run is cut into epochs at each atomic that could order it, and each access is marked
with its epoch. The compiled loop lists the epochs that meet on a cell. Only then is the log of
atomics made into a graph, in which one epoch comes before another if a chain of releases and
acquires leads from it to the other.

An atomic orders only what its own warps do, and what a barrier ties to them. A fence releases
through the program's later atomics, and acquires what its earlier ones have read.
"""

import heapq
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from workbench.emulator.ir.values import Array
from workbench.emulator.memory.sites import Site
from workbench.emulator.native.races import BARRIER_SHIFT, NO_DETAIL, SEVERAL, UNKNOWN


class Atomics(NamedTuple):
    """One atomic of a batch. Each array has an entry for each program."""

    site: Site
    warps: frozenset[int]
    before: Array
    during: Array
    """The atomic's own epoch. The next number is its release, and then comes the next epoch."""
    details: Array
    addresses: Array
    """Each program has a row of addresses, with 0 for an element that is masked."""
    changed: Array
    """The same for the elements that it changed. No program can wait for any other release."""


class _Atomic(NamedTuple):
    batch: Atomics
    before: int
    during: int
    detail: int

    def covers(self, detail: int) -> bool:
        """Whether an access of the same program is ordered with it."""
        has_barrier = (detail ^ self.detail) >> BARRIER_SHIFT != 0
        is_own = not self.batch.warps.isdisjoint((detail & SEVERAL, SEVERAL, UNKNOWN))
        return detail == NO_DETAIL or has_barrier or is_own or detail & SEVERAL == UNKNOWN


@dataclass
class _Search:
    """A search backwards from one epoch. It has gone only as far as was needed so far."""

    reached: set[int] = field(default_factory=set)
    frontier: list[int] = field(default_factory=list)


class Ordering:
    """Epochs are numbered in the order of time, from 1. The first are the programs' own."""

    def __init__(self, programs: int) -> None:
        self._last = min(programs, 1 << 30)
        self.has_atomics = self.has_volatile = False
        self._log: list[Atomics] = []
        self._earlier: dict[int, list[int]] = {}
        self._polled: dict[int, list[int]] = {}  # The releases that a volatile load has seen.
        self._releases: dict[int, int] = {}  # The last on each address.
        self._last_fences: dict[int, int] = {}  # Of each program, as is the next.
        self._unacquired: dict[int, set[int]] = {}
        self._owners: dict[int, int] = {}
        self._closed_by: dict[int, _Atomic] = {}
        self._opened_by: dict[int, _Atomic] = {}
        self._searches: dict[tuple[int, bool], _Search] = {}

    def new_epochs(self, programs: int) -> Array:
        during = (self._last + 1 + 3 * np.arange(programs)).astype(np.int32)
        self._last += 3 * programs
        return during

    def note(self, atomics: Atomics) -> None:
        self._log.append(atomics)
        self.has_atomics = True
        self.has_volatile |= atomics.site.is_volatile

    def owner(self, epoch: int) -> int:
        self._read_log()
        return self._owners.get(epoch, epoch - 1)

    def released_from(self, epoch: int, detail: int) -> tuple[int, Site | None]:
        """The first epoch whose end publishes an access, and an atomic that has failed to."""
        missed = None
        while (atomic := self._closed_by.get(epoch)) and not atomic.covers(detail):
            epoch = atomic.during + 2
            missed = missed or (atomic.batch.site if atomic.batch.site.releases else None)
        return epoch, missed

    def acquired_by(self, epoch: int, detail: int) -> tuple[int, Site | None]:
        """The last epoch whose start an access comes after, and an atomic that it does not."""
        missed = None
        while (atomic := self._opened_by.get(epoch)) and not atomic.covers(detail):
            epoch = atomic.before
            missed = missed or (atomic.batch.site if atomic.batch.site.acquires else None)
        return epoch, missed

    def is_ordered(self, earlier: int, later: int, trusts_volatile: bool = True) -> bool:
        """`owner` must have been asked since the last atomic."""
        if (key := (later, trusts_volatile)) not in self._searches:
            if len(self._searches) > 8:  # One access asks from only a few epochs.
                self._searches.clear()
            self._searches[key] = _Search({later}, [-later])
        reached, frontier = self._searches[key].reached, self._searches[key].frontier
        while earlier not in reached and frontier and -frontier[0] > self._end_of(earlier) - 1:
            epoch = -heapq.heappop(frontier)
            polled = self._polled.get(epoch, ()) if trusts_volatile else ()
            for node in (*self._earlier.get(epoch, ()), *polled):
                if node not in reached:
                    reached.add(node)
                    heapq.heappush(frontier, -node)
        return earlier in reached

    def _end_of(self, epoch: int) -> float:
        """No epoch with a lower number than this comes after it."""
        if atomic := self._closed_by.get(epoch):
            return atomic.during
        return epoch + 1 if epoch + 2 in self._opened_by else np.inf

    def _read_log(self) -> None:
        log, self._log = self._log, []
        for batch in log:
            site, columns = batch.site, (x.tolist() for x in batch[2:])
            for before, during, detail, addresses, changed in zip(*columns, strict=True):
                release, after = during + 1, during + 2
                self._owners[during] = self._owners[after] = self._owners.get(before, before - 1)
                self._closed_by[before] = self._opened_by[after] = _Atomic(
                    batch, before, during, detail
                )
                cells = set(addresses) - {0}
                seen = [self._releases[cell] for cell in cells if cell in self._releases]
                self._earlier[during], self._earlier[after] = [before], [during]
                if site.acquires and site.is_volatile:
                    self._polled[during] = seen
                elif site.acquires:
                    self._earlier[during] += seen
                released = self._through_fences(site, during, seen) if site.has_fences else None
                # A release passes on those that the cell already holds.
                if released := during if site.releases else released:
                    self._earlier[release] = [released, *seen]
                    self._releases.update(dict.fromkeys(set(changed) - {0}, release))

    def _through_fences(self, site: Site, during: int, seen: list[int]) -> int | None:
        """Note a fence or an atomic. Returns the epoch of the fence that a write releases."""
        program = self._owners[during]
        self._unacquired.setdefault(program, set()).update(seen if site.reads else ())
        if site.is_fence and site.acquires:
            self._earlier[during] += self._unacquired.pop(program)
        if site.is_fence and site.releases:
            self._last_fences[program] = during
        return self._last_fences.get(program) if site.writes else None
