"""Whether one program's access happens before another's.

A program's run is cut into epochs at each atomic that could order it, and each access is marked
with its epoch. The compiled loop lists the epochs that meet on a cell. Only then is the log of
atomics made into a graph, in which one epoch comes before another if a chain of releases and
acquires leads from it to the other.

An atomic orders only what its own warps do, and what a barrier ties to them. A fence releases
through the program's later atomics, and acquires what its earlier ones have read.
"""

import heapq
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from workbench.emulator.ir.values import Array
from workbench.emulator.memory.sites import Site
from workbench.emulator.native.races import BARRIER_SHIFT, NO_DETAIL, SEVERAL, UNKNOWN

_ATOMIC, _RELEASE, _FOLLOWING = range(3)
_MOST_SEARCHED = 1 << 18  # The epochs that the searches may remember, all together.


class Atomics(NamedTuple):
    """One atomic of a batch. Each array has an entry for each program."""

    site: Site
    warps: frozenset[int]
    programs: Array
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
    owner: int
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
        self._firsts: list[int] = []  # The first epoch of each batch that has been read.
        self._closers: dict[int, int] = {}  # The epoch of the atomic that ends an epoch.
        self._openers: dict[int, _Atomic] = {}  # Those that have been asked for.
        self._fenced: dict[int, list[int]] = {}  # The releases that each fence acquires.
        self._released: dict[int, int] = {}  # The atomic or the fence that each release publishes.
        self._releases: dict[int, list[int]] = defaultdict(list)  # On each address, in turn.
        self._last_fences: dict[int, int] = {}  # Of each program, as is the next.
        self._unacquired: dict[int, set[int]] = {}
        self._searches: dict[tuple[int, bool], _Search] = {}
        self._searched = 0

    def new_epochs(self, programs: int) -> Array:
        first, self._last = self._last + 1, self._last + 3 * programs
        return np.arange(first, self._last, 3, dtype=np.int32)

    def note(self, atomics: Atomics) -> None:
        self._log.append(atomics)
        self.has_atomics = True
        self.has_volatile |= atomics.site.is_volatile

    def owner(self, epoch: int) -> int:
        if len(self._firsts) < len(self._log):
            self._read_log()
        return self._owner(epoch)

    def _owner(self, epoch: int) -> int:
        if atomic := self._openers.get(epoch):
            return atomic.owner
        batch, row, _ = self._place(epoch)
        return epoch - 1 if batch is None else int(batch.programs[row]) % (1 << 30)

    def released_from(self, epoch: int, detail: int) -> tuple[int, Site | None]:
        """The first epoch whose end publishes an access, and an atomic that has failed to."""
        missed = None
        while (atomic := self._closed_by(epoch)) and not atomic.covers(detail):
            epoch = atomic.during + 2
            missed = missed or (atomic.batch.site if atomic.batch.site.releases else None)
        return epoch, missed

    def acquired_by(self, epoch: int, detail: int) -> tuple[int, Site | None]:
        """The last epoch whose start an access comes after, and an atomic that it does not."""
        missed = None
        while (atomic := self._opened_by(epoch)) and not atomic.covers(detail):
            epoch = atomic.before
            missed = missed or (atomic.batch.site if atomic.batch.site.acquires else None)
        return epoch, missed

    def is_ordered(self, earlier: int, later: int, trusts_volatile: bool = True) -> bool:
        """`owner` must have been asked since the last atomic."""
        if (key := (later, trusts_volatile)) not in self._searches:
            if self._searched > _MOST_SEARCHED:
                self._searches, self._searched = {}, 0
            self._searches[key] = _Search({later}, [-later])
        reached, frontier = self._searches[key].reached, self._searches[key].frontier
        end = self._end_of(earlier)
        while earlier not in reached and frontier and -frontier[0] >= end:
            for node in self._just_before(-heapq.heappop(frontier), trusts_volatile):
                if node not in reached:
                    reached.add(node)
                    heapq.heappush(frontier, -node)
                    self._searched += 1
        return earlier in reached

    def _place(self, epoch: int) -> tuple[Atomics | None, int, int]:
        """An epoch's batch and row, and whether it is the atomic, its release or what follows."""
        if not (index := bisect_right(self._firsts, epoch)):
            return None, 0, _FOLLOWING
        return self._log[index - 1], *divmod(epoch - self._firsts[index - 1], 3)

    def _opened_by(self, epoch: int) -> _Atomic | None:
        if epoch not in self._openers:
            batch, row, phase = self._place(epoch)
            if batch is None or phase != _FOLLOWING:
                return None
            before, during, detail = int(batch.before[row]), epoch - phase, int(batch.details[row])
            self._openers[epoch] = _Atomic(batch, self._owner(epoch), before, during, detail)
        return self._openers[epoch]

    def _seen(self, during: int) -> list[int]:
        """The releases that an atomic has read: on each of its addresses, the last before it."""
        batch, row, _ = self._place(during)
        assert batch is not None
        known = filter(None, map(self._releases.get, batch.addresses[row].tolist()))
        return [each[bisect_right(each, during) - 1] for each in known if each[0] < during]

    def _closed_by(self, epoch: int) -> _Atomic | None:
        return (
            self._opened_by(self._closers[epoch] + _FOLLOWING) if epoch in self._closers else None
        )

    def _just_before(self, epoch: int, trusts_volatile: bool) -> list[int]:
        batch, row, phase = self._place(epoch)
        if batch is None:
            return []
        if phase == _FOLLOWING:
            return [epoch - _FOLLOWING]
        seen = self._seen(epoch - phase)
        if phase == _RELEASE:  # It passes on those that the cell already holds.
            return [self._released[epoch], *seen]
        acquires = batch.site.acquires and (trusts_volatile or not batch.site.is_volatile)
        return [int(batch.before[row]), *(seen if acquires else ()), *self._fenced.get(epoch, ())]

    def _end_of(self, epoch: int) -> float:
        """No epoch with a lower number than this comes after it."""
        if epoch in self._closers:
            return self._closers[epoch]
        return epoch + _RELEASE if self._place(epoch)[2] == _ATOMIC else np.inf

    def _read_log(self) -> None:
        """Most atomics are failed tries at a lock, which change nothing and need no more work."""
        for batch in self._log[len(self._firsts) :]:
            site, epochs = batch.site, batch.during.tolist()
            self._firsts.append(epochs[0])
            self._closers.update(zip(batch.before.tolist(), epochs, strict=True))
            rows = np.flatnonzero(batch.changed.any(1)).tolist()
            for row in range(len(epochs)) if site.has_fences else rows:
                during = epochs[row]
                fence = self._through_fences(site, during) if site.has_fences else None
                if released := during if site.releases else fence:
                    self._released[during + _RELEASE] = released
                    for address in set(batch.changed[row].tolist()) - {0}:
                        self._releases[address].append(during + _RELEASE)

    def _through_fences(self, site: Site, during: int) -> int | None:
        """Note a fence or an atomic. Returns the epoch of the fence that a write releases."""
        program = self._owner(during)
        self._unacquired.setdefault(program, set()).update(self._seen(during) if site.reads else ())
        if site.is_fence and site.acquires:
            self._fenced[during] = list(self._unacquired.pop(program))
        if site.is_fence and site.releases:
            self._last_fences[program] = during
        return self._last_fences.get(program) if site.writes else None
