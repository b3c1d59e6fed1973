"""One load, store or atomic of a batch, with every check and count that goes with it."""

from collections.abc import Callable

import numpy as np

from workbench.emulator.ir import Operation
from workbench.emulator.ir.floats import is_float
from workbench.emulator.ir.values import Array, spread
from workbench.emulator.memory import unwritten
from workbench.emulator.memory.regions import Region
from workbench.emulator.memory.state import Batch
from workbench.emulator.memory.taints import ADDRESS, MASKED, kind_of
from workbench.emulator.native import access, checks
from workbench.emulator.native.regions import END, LOAD, STORE, UPDATE

UNMASKED = np.zeros(0, bool)
_ROW_ALIGNMENT = 16
_VERBS = {LOAD: "loads", STORE: "stores to", UPDATE: "updates"}
_DONE = {LOAD: "loaded", STORE: "stored to", UPDATE: "updated"}


class Access:
    """Its elements lie in a row, program by program. Programs with equal operands share theirs."""

    def __init__(
        self,
        op: Operation,
        batch: Batch,
        pointers: Array,
        mask: Array | None,
        *values: Array | None,
    ) -> None:
        self._op, self._batch, self._launch = op, batch, batch.launch
        self._memory, self._site = batch.launch.memory, batch.launch.sites[op]
        self._needs = self._memory.needs(self._site)
        self.regions = self._needs.regions
        rows = max(len(x) for x in (pointers, mask, *values) if x is not None)
        shared = not (self._needs.stamps or self._site.kind == UPDATE)
        self.shape = (rows if shared else len(batch.programs), *self._site.tile)
        self.pointers = self.flat(pointers)
        self.is_masked = mask is not None and not mask.all()
        self.mask = self.flat(mask) if mask is not None and self.is_masked else UNMASKED
        self._sharers = len(batch.programs) // self.shape[0]
        self._blamed: Array | None = None  # Elements whose address has been reported as wrong.

    def flat(self, value: Array) -> Array:
        return spread(value, self.shape).ravel()

    @property
    def argument(self) -> str | None:
        return self._locate(int(np.argmax(self.mask)) if self.is_masked else 0)[0].name

    def check_uses(self, mask: int | None, *values: int) -> None:
        """Report the taints of the pointers, and of the operands at these positions."""
        if not (taints := self._batch.taints):
            return
        operands, verb = self._op.operands, "a store" if self._site.writes else "a load"
        uses = [
            (0, ADDRESS),
            *((position, verb) for position in values),
            (mask, f"the mask of {verb}"),
        ]
        for position, use in uses:
            if position is not None and position < len(operands) and operands[position] in taints:
                taint = spread(
                    taints[operands[position]], self._shape_with(taints[operands[position]])
                )
                if self.is_masked and position != mask:
                    taint = taint * self.mask.reshape(self.shape)
                if taint.any():
                    self._launch.taints.report(
                        self._batch, taint, use, self._op.location, self.argument
                    )
                    self._blamed = kind_of(taint) > MASKED if position == 0 else self._blamed

    def unwritten(self) -> Array | None:
        """The taint of the elements that would read what nothing has written."""
        if not self._needs.poison:
            return None
        found = np.zeros(len(self.pointers), bool)
        word = unwritten.word(self._site.width, is_float(self._site.element))
        if not checks.find_poison(self.pointers, self.mask, self.regions, word, found):
            return None
        region, at = self._locate(int(np.argmax(found)))
        message = f"{region.name} is read where nothing has written it, first at [{at}]"
        elements = found.reshape(self.shape)
        return self._launch.taints.mark(
            elements, "uninitialized", self._op.location, message, region.name
        )

    def run(self, loop: Callable[..., int], values: Array, *more: Array | int) -> None:
        """Make the access by a compiled loop, whose first array has the element's width."""
        if self._memory.is_blank:
            if not self._site.writes:
                values[:] = 0
            return
        site, table = self._site, self.regions
        if self._needs.view:
            self._check_view()
        if site.by_tma:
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

    def _locate(self, index: int) -> tuple[Region, int]:
        number, offset = map(int, self._memory.locate(self.pointers[index]))
        return self._memory.regions[number], offset // self._site.width

    def _report(self, kind: str, index: int, what: str, count: int, severity: str = "") -> None:
        program = self._batch.programs[index * self.shape[0] // len(self.pointers)]
        verb = _VERBS[self._site.kind if self._site.writes else LOAD]
        message = f"program {self._launch.coordinates(program)} {verb} {what}"
        argument = self._locate(index)[0].name
        self._launch.report(
            kind, self._op.location, argument, message, count * self._sharers, severity
        )

    def _report_faults(self, faults: int) -> None:
        width = self._site.width
        refused = access.refused(self.pointers, width, self.regions)
        refused &= self.mask if self.is_masked else True
        if (blamed := self._blamed) is not None:
            refused &= ~self.flat(blamed[: self.shape[0]])
        if not refused.any():
            return
        index, kind = int(np.argmax(refused)), "out_of_bounds"
        region, at = self._locate(index)
        first, last = -(-region.first // width), region.end // width - 1
        number, offset = self._memory.locate(self.pointers[index])
        if region.storage is None or self.regions[number, END] != region.end:
            address = offset + region.address if region.storage is None else self.pointers[index]
            what = f"address {int(address):#x}, which is in no tensor"
        elif first <= at <= last:
            kind, what = "undefined", f"{width} bytes of {region.name} at a misaligned address"
        else:
            holds = f"elements {first} to {last}" if first <= last else "no elements"
            what = f"{region.name}[{at}], but its allocation holds {holds}"
        self._report(kind, index, what, min(faults, int(refused.sum())))

    def _check_view(self) -> None:
        memory, width = self._memory, self._site.width
        index, count = checks.outside_view(
            self.pointers, self.mask, self.regions, width, memory.views
        )
        if count:
            region, at = self._locate(index)
            what = f"{region.name}[{at}], inside the storage but outside the view that was passed"
            self._report(
                "outside_view", index, what, int(count), "error" if self._site.writes else ""
            )

    def _check_rows(self) -> None:
        length = self.shape[-1]
        askew = self._memory.addresses(self.pointers[::length]) % _ROW_ALIGNMENT != 0
        if self.is_masked:
            askew &= self.mask.reshape(-1, length).any(1)
        if askew.any():
            region, at = self._locate(index := int(np.argmax(askew)) * length)
            what = (
                f"a descriptor's row at {region.name}[{at}], but its base, strides and last "
                f"offset must be multiples of {_ROW_ALIGNMENT} bytes"
            )
            self._report("undefined", index, what, int(askew.sum()))

    def _order(self, values: Array) -> None:
        """An atomic comes after what it acquires, and before what its release lets follow."""
        ordering, site = self._launch.ordering, self._site
        addresses = self._memory.addresses(self.pointers) * (self.mask if self.is_masked else True)
        addresses = addresses.reshape(self.shape[0], -1)
        stamps = ordering.note_atomic(self._batch.programs, addresses, site.acquires, site.releases)
        if self._needs.stamps:
            self._check_races(values, stamps)

    def _check_races(self, values: Array, stamps: Array | None = None) -> None:
        ordering, site = self._launch.ordering, self._site
        stamps = ordering.stamps(self._batch.programs) if stamps is None else stamps
        found = np.empty((4 * self._needs.cells * len(self.pointers), 4), np.int32)
        bits = values.view(f"i{values.itemsize}")
        rows = checks.find_conflicts(
            self.pointers, self.mask, self.regions, bits, site.kind, stamps, found
        )
        for index, other, role, count in found[:rows].tolist() if rows else ():
            stamp = int(stamps[index * len(stamps) // len(self.pointers)])
            if site in self._launch.racing and ordering.has_atomics:
                return  # Searching on would take long, and add only to the count.
            if not ordering.is_ordered(other, stamp):
                self._launch.racing.add(site)
                region, at = self._locate(index)
                theirs = self._launch.coordinates(ordering.owner(other))
                what = f"{region.name}[{at}], which program {theirs} has {_DONE[role]}"
                what += ", with nothing to order the two"
                self._report(
                    "race",
                    index,
                    what,
                    count if ordering.has_atomics else int(found[:rows, 3].sum()),
                )
                return
