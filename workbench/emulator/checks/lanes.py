"""The lanes of one access to memory, and every check and count that goes with it."""

from collections.abc import Callable

import numpy as np

from workbench.emulator.checks import poison
from workbench.emulator.checks.causes import ADDRESS, MASKED, kind_of
from workbench.emulator.executor.floats import is_float
from workbench.emulator.executor.memory import Region
from workbench.emulator.executor.scheduler import Group
from workbench.emulator.executor.ttir import Operation
from workbench.emulator.executor.values import Array, spread
from workbench.kernels.cpu.emulation import access, checks
from workbench.kernels.cpu.emulation.regions import END, LOAD, STORE, UPDATE

ALL_LANES = np.zeros(0, bool)
_ROW_ALIGNMENT = 16
_VERBS = {LOAD: "loads", STORE: "stores to", UPDATE: "updates"}
_DONE = {LOAD: "loaded", STORE: "stored to", UPDATE: "updated"}


class Lanes:
    """They lie in a row, program by program. Programs with the same operands share theirs."""

    def __init__(
        self,
        op: Operation,
        group: Group,
        pointers: Array,
        mask: Array | None,
        *values: Array | None,
    ) -> None:
        self._op, self._group, self._launch = op, group, group.launch
        self._memory, self._site = group.launch.memory, group.launch.sites[id(op)]
        self._needs = self._memory.needs(self._site)
        self.regions = self._needs.regions
        rows = max(len(x) for x in (pointers, mask, *values) if x is not None)
        shared = not (self._needs.stamps or self._site.role == UPDATE)
        self.shape = (rows if shared else len(group.programs), *self._site.tile)
        self.pointers = self.flat(pointers)
        self.is_masked = mask is not None and not mask.all()
        self.mask = self.flat(mask) if mask is not None and self.is_masked else ALL_LANES
        self._sharers = len(group.programs) // self.shape[0]
        self._blamed: Array | None = None  # Lanes whose address has been reported as wrong.

    def flat(self, value: Array) -> Array:
        return spread(value, self.shape).ravel()

    @property
    def argument(self) -> str | None:
        return self._locate(int(np.argmax(self.mask)) if self.is_masked else 0)[0].name

    def check_uses(self, mask: int | None, *values: int) -> None:
        """Report the taints of the pointers, and of the operands at these places."""
        if not (taints := self._group.taints):
            return
        operands, verb = self._op.operands, "a store" if self._site.writes else "a load"
        uses = [(0, ADDRESS), *((place, verb) for place in values), (mask, f"the mask of {verb}")]
        for place, use in uses:
            if place is not None and place < len(operands) and operands[place] in taints:
                taint = spread(taints[operands[place]], self._shape_with(taints[operands[place]]))
                if self.is_masked and place != mask:
                    taint = taint * self.mask.reshape(self.shape)
                if taint.any():
                    self._launch.taints.report(
                        self._group, taint, use, self._op.place, self.argument
                    )
                    self._blamed = kind_of(taint) > MASKED if place == 0 else self._blamed

    def unwritten(self) -> Array | None:
        """The taint of the lanes that would read what nothing has written."""
        if not self._needs.poison:
            return None
        found = np.zeros(len(self.pointers), bool)
        word = poison.word(self._site.width, is_float(self._site.element))
        if not checks.find_poison(self.pointers, self.mask, self.regions, word, found):
            return None
        region, index = self._locate(int(np.argmax(found)))
        story = f"{region.name} is read where nothing has written it, first at [{index}]"
        lanes = found.reshape(self.shape)
        return self._launch.taints.mark(lanes, "uninitialized", self._op.place, story, region.name)

    def run(self, loop: Callable[..., int], values: Array, *more: Array | int) -> None:
        """Make the access by a compiled loop, whose first array has the element's width."""
        if self._memory.is_blank:
            if not self._site.writes:
                values[:] = 0
            return
        site, table = self._site, self.regions
        if self._needs.view:
            self._check_view()
        if site.by_copy_engine:
            self._check_rows()
        orders = site.acquires or site.releases
        if self._needs.stamps and not orders:
            self._check_races(values)
        if faults := loop(self.pointers, self.mask, table, values, *more):
            self._report_faults(faults)
        if orders:
            self._order(values)
        self._launch.traffic.add(site, self.pointers, self.mask, table, self._sharers)

    def _shape_with(self, value: Array) -> tuple[int, ...]:
        return (max(len(value), self.shape[0]), *self.shape[1:])

    def _locate(self, lane: int) -> tuple[Region, int]:
        index, offset = map(int, self._memory.locate(self.pointers[lane]))
        return self._memory.regions[index], offset // self._site.width

    def _report(self, kind: str, lane: int, what: str, count: int) -> None:
        program = self._group.programs[lane * self.shape[0] // len(self.pointers)]
        verb = _VERBS[self._site.role if self._site.writes else LOAD]
        message = f"program {self._launch.coordinates(program)} {verb} {what}"
        argument = self._locate(lane)[0].name
        self._launch.report(kind, self._op.place, argument, message, count * self._sharers)

    def _report_faults(self, faults: int) -> None:
        width = self._site.width
        refused = access.refused(self.pointers, width, self.regions)
        refused &= self.mask if self.is_masked else True
        if (blamed := self._blamed) is not None:
            refused &= ~self.flat(blamed[: self.shape[0]])
        if not refused.any():
            return
        lane, kind = int(np.argmax(refused)), "out_of_bounds"
        region, index = self._locate(lane)
        first, last = -(-region.first // width), region.end // width - 1
        number, offset = self._memory.locate(self.pointers[lane])
        if region.storage is None or self.regions[number, END] != region.end:
            address = offset + region.address if region.storage is None else self.pointers[lane]
            what = f"address {int(address):#x}, which is in no tensor"
        elif first <= index <= last:
            kind, what = "undefined", f"{width} bytes of {region.name} at a misaligned address"
        else:
            holds = f"elements {first} to {last}" if first <= last else "no elements"
            what = f"{region.name}[{index}], but its allocation holds {holds}"
        self._report(kind, lane, what, min(faults, int(refused.sum())))

    def _check_view(self) -> None:
        memory, width = self._memory, self._site.width
        lane, count = checks.outside_view(
            self.pointers, self.mask, self.regions, width, memory.views
        )
        if count:
            region, index = self._locate(lane)
            what = (
                f"{region.name}[{index}], inside the storage but outside the view that was passed"
            )
            self._report("outside_view", lane, what, int(count))

    def _check_rows(self) -> None:
        length = self.shape[-1]
        askew = self._memory.addresses(self.pointers[::length]) % _ROW_ALIGNMENT != 0
        if self.is_masked:
            askew &= self.mask.reshape(-1, length).any(1)
        if askew.any():
            region, index = self._locate(lane := int(np.argmax(askew)) * length)
            what = (
                f"a descriptor's row at {region.name}[{index}], but its base, strides and last "
                f"offset must be multiples of {_ROW_ALIGNMENT} bytes"
            )
            self._report("undefined", lane, what, int(askew.sum()))

    def _order(self, values: Array) -> None:
        """An atomic comes after what it acquires, and before what its release lets follow."""
        ordering, site = self._launch.ordering, self._site
        addresses = self._memory.addresses(self.pointers) * (self.mask if self.is_masked else True)
        addresses = addresses.reshape(self.shape[0], -1)
        stamps = ordering.note_atomic(self._group.programs, addresses, site.acquires, site.releases)
        if self._needs.stamps:
            self._check_races(values, stamps)

    def _check_races(self, values: Array, stamps: Array | None = None) -> None:
        ordering, site = self._launch.ordering, self._site
        stamps = ordering.stamps(self._group.programs) if stamps is None else stamps
        found = np.empty((4 * self._needs.cells * len(self.pointers), 4), np.int32)
        bits = values.view(f"i{values.itemsize}")
        rows = checks.find_conflicts(
            self.pointers, self.mask, self.regions, bits, site.role, stamps, found
        )
        for lane, other, role, count in found[:rows].tolist() if rows else ():
            stamp = int(stamps[lane * len(stamps) // len(self.pointers)])
            if site in self._launch.racing and ordering.has_atomics:
                return  # Searching on would take long, and add only to the count.
            if not ordering.is_ordered(other, stamp):
                self._launch.racing.add(site)
                region, index = self._locate(lane)
                theirs = self._launch.coordinates(ordering.owner(other))
                what = f"{region.name}[{index}], which program {theirs} has {_DONE[role]}"
                what += ", with nothing to order the two"
                self._report(
                    "race",
                    lane,
                    what,
                    count if ordering.has_atomics else int(found[:rows, 3].sum()),
                )
                return
