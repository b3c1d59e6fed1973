"""Two accesses race if they touch one cell, one of them writes, and nothing orders them.

Between programs, only a release and an acquire order them. Within a program, a barrier does, and so
does being in one warp, whose threads take each instruction together.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from workbench.emulator.ir.values import Array
from workbench.emulator.memory.ordering import Atomics
from workbench.emulator.memory.sites import Site
from workbench.emulator.native import races
from workbench.emulator.native.races import SAME_STORE, SEVERAL, SITE_BITS, UNKNOWN, WARP_BITS
from workbench.emulator.native.regions import UPDATE

if TYPE_CHECKING:
    from workbench.emulator.memory.access import Access


class _Conflict(NamedTuple):
    element: int
    their_epoch: int
    their_detail: int
    elements: int
    detail: int


class RaceCheck:
    """The check of one access. Making it moves the programs' clocks on to that access."""

    def __init__(self, access: Access) -> None:
        self._access, self._site, self._launch = access, access.site, access.batch.launch
        self._programs, threads = access.batch.programs, self._launch.threads
        warps = threads.warps.get(self._site) if threads else None
        self._warps = _unknown(self._site.size) if warps is None else warps
        self._epochs, self._details = self._launch.clocks.reach(self._site, self._programs, threads)

    def order(self, addresses: Array, changed: Array | bool) -> Array:
        """Log an atomic that acquires or releases. Returns the epochs of its own access."""
        clocks, ordering = self._launch.clocks, self._launch.ordering
        before, during = self._epochs, ordering.new_epochs(len(self._programs))
        warps = frozenset(self._warps.tolist())
        by_program = (x.reshape(len(during), -1) for x in (addresses, addresses * changed))
        ordering.note(
            Atomics(self._site, warps, self._programs, before, during, self._details, *by_program)
        )
        clocks.begin_epochs(self._programs, during + 2)
        return during

    def check(self, stored: Array, epochs: Array | None = None) -> None:
        """A plain store of the bytes `stored` is made on the way."""
        access, site, launch = self._access, self._site, self._launch
        epochs = self._epochs if epochs is None else epochs
        room = 5 * access.needs.cells * access.footprint.elements + len(epochs)
        found = np.empty((room, races.CONFLICT_FIELDS), np.int32)
        rows = races.find_conflicts(
            *(access.footprint.runs, access.regions, stored, site.width),
            *(site.kind, epochs, self._details, self._warps),
            *(site.kind == UPDATE and access.needs.atomics_meet, found),
        )
        if not rows or (site in launch.racing and launch.ordering.has_atomics):
            return  # Searching on would take long, and add only to the count.
        judged, by_program = set(), epochs.tolist()
        for conflict in map(_Conflict._make, found[:rows].tolist()):
            epoch = by_program[conflict.element // site.size]
            if (key := (epoch, *conflict[1:3], conflict.detail)) in judged:
                continue
            judged.add(key)
            if verdict := self._judge(conflict, epoch):
                what, severity = verdict
                is_alone = not launch.ordering.has_atomics
                count = int(found[:rows, 3].sum()) if is_alone else conflict.elements
                access.report("race", conflict.element, what, count, severity)
                if severity == "error":
                    launch.racing.add(site)
                    return

    def check_prefetches(self, addresses: Callable[[], Array]) -> None:
        launch, site = self._launch, self._site
        for prefetch in launch.threads.prefetches if launch.threads else ():
            if site not in prefetch[:2] or not launch.memory.may_meet(
                prefetch.load, prefetch.store
            ):
                continue
            if site.writes:
                launch.recent.note_store(prefetch, np.setdiff1d(addresses(), 0))
            elif (stale := launch.recent.stale(prefetch, addresses())).any():
                what = (
                    f", which its loop has just {prefetch.store.deed} at "
                    f"{self._line(prefetch.store)}. The compiler starts this load before that; put "
                    "tl.debug_barrier() in the loop, or pass num_stages=1"
                )
                self._access.report("race", int(np.argmax(stale)), what, int(stale.sum()))

    def _judge(self, conflict: _Conflict, epoch: int) -> tuple[str, str] | None:
        """If the two accesses race, the end of the finding's message and its severity."""
        if conflict.their_detail == SAME_STORE:
            return " twice in one store, with different values", "error"
        ordering, other = self._launch.ordering, self._other_site(conflict.their_detail)
        owner = ordering.owner(abs(conflict.their_epoch))
        are_atomic = other.kind == self._site.kind == UPDATE
        if (
            conflict.their_epoch < 0
        ):  # Every program stores those bytes, or else one has handed them over.
            if ordering.has_atomics:
                return None
            owner = ordering.owner(epoch)
        if owner == ordering.owner(epoch):
            if are_atomic or not races.are_unordered(conflict.their_detail, conflict.detail):
                return None
            mine, theirs = _warp(conflict.detail), _warp(conflict.their_detail)
            return (
                f" in {mine}, which it has {other.deed} in {theirs} at {self._line(other)}, with "
                "no barrier between; put tl.debug_barrier() there"
            ), "error"
        if are_atomic and not (other.is_for_one_program or self._site.is_for_one_program):
            return None

        earlier, unreleased = ordering.released_from(conflict.their_epoch, conflict.their_detail)
        later, unacquired = ordering.acquired_by(epoch, conflict.detail)
        is_ordered = ordering.is_ordered(earlier, later)
        if is_ordered and not (
            ordering.has_volatile and not ordering.is_ordered(earlier, later, False)
        ):
            return None
        program = self._launch.coordinates(owner)
        what = f", which program {program} has {other.deed} at {self._line(other)}"
        if is_ordered:
            return (
                f"{what}. Only a volatile load orders the two, and that is no fence; poll with "
                'an atomic of sem="acquire"'
            ), "warning"
        if (atomic := unreleased or unacquired) and ordering.is_ordered(
            conflict.their_epoch, epoch
        ):
            return (
                f"{what}. The atomic at {self._line(atomic)} orders only its own warp; put "
                f"tl.debug_barrier() {'before' if unreleased else 'after'} it"
            ), "error"
        if are_atomic:
            return f'{what}, and scope="cta" is atomic only within one program', "error"
        return f"{what}, with nothing to order the two", "error"

    def _other_site(self, detail: int) -> Site:
        sites = self._launch.site_list
        return self._site if detail < 0 else sites[detail >> WARP_BITS & (1 << SITE_BITS) - 1]

    def _line(self, site: Site) -> str:
        there = site.op.location
        return f"line {there.line}" if there.file == self._site.op.location.file else str(there)


def _warp(detail: int) -> str:
    return "several warps" if detail & SEVERAL == SEVERAL else f"warp {detail & SEVERAL}"


@cache
def _unknown(elements: int) -> Array:
    return np.full(elements, UNKNOWN, np.int32)
