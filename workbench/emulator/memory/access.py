"""One load, store or atomic of a batch, with every check and count that goes with it."""

from collections.abc import Callable

import numpy as np

from workbench.emulator.ir import Operation
from workbench.emulator.ir.floats import is_float
from workbench.emulator.ir.values import Array, spread
from workbench.emulator.memory.races import RaceCheck
from workbench.emulator.memory.regions import Region
from workbench.emulator.memory.state import Batch
from workbench.emulator.memory.taints import ADDRESS, HINT, kind_of
from workbench.emulator.memory.unwritten import SAFE_BYTES, pattern
from workbench.emulator.native import access, checks
from workbench.emulator.native.regions import END, UPDATE

UNMASKED = np.zeros(0, bool)
_ROW_ALIGNMENT = 16
_YES, _NO = np.ones(1, np.uint8), np.zeros(1, np.uint8)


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
        self._op, self.batch, self._launch = op, batch, batch.launch
        self._memory, self.site = batch.launch.memory, batch.launch.sites[op]
        self.needs = self._memory.needs(self.site)
        self.regions = self.needs.regions
        rows = max(len(x) for x in (pointers, mask, *values) if x is not None)
        shared = not (self.needs.epochs or self.site.kind == UPDATE)
        self.shape = (rows if shared else len(batch.programs), *self.site.tile)
        self.pointers = self.flat(pointers)
        self.is_masked = mask is not None and not mask.all()
        self.mask = self.flat(mask) if mask is not None and self.is_masked else UNMASKED
        self._sharers = len(batch.programs) // self.shape[0]
        self._blamed: Array | None = None  # Elements whose address has been reported as wrong.
        self._copied: Array | None = None  # Elements of a store that copy what is unwritten.

    def flat(self, value: Array) -> Array:
        return spread(value, self.shape).ravel()

    @property
    def argument(self) -> str | None:
        return self._locate(int(np.argmax(self.mask)) if self.is_masked else 0)[0].name

    def check_uses(self, mask: int | None, *values: int) -> Array | None:
        """Report the taints of the pointers, and of the operands at these positions.

        A load through a false hint does no harm until its result is used: that taint is returned.
        """
        if not (taints := self.batch.taints):
            return None
        operands, verb = self._op.operands, "a store" if self.site.writes else "a load"
        uses = [(0, ADDRESS), *((each, verb) for each in values), (mask, f"the mask of {verb}")]
        passed_on = None
        for position, use in uses:
            if position is None or position >= len(operands) or operands[position] not in taints:
                continue
            taint = taints[operands[position]]
            taint = spread(taint, (max(len(taint), self.shape[0]), *self.shape[1:]))
            if self.is_masked and position != mask:
                taint = taint * self.mask.reshape(self.shape)
            if not self.site.writes and (hinted := taint * (kind_of(taint) == HINT)).any():
                passed_on, taint = (
                    np.maximum(hinted, 0 if passed_on is None else passed_on),
                    taint - hinted,
                )
            if self.site.copies and position in values:
                self._copied = self._launch.taints.is_unwritten_at(taint, self.site.copies)
                taint = taint * ~self._copied
            if taint.any():
                self._launch.taints.report(self.batch, taint, use, self._op.location, self.argument)
                self._blamed = kind_of(taint) > HINT if position == 0 else self._blamed
        return passed_on

    def unwritten(self) -> Array | None:
        """The taint of the elements that would read what nothing has written."""
        if not self.needs.poison:
            return None
        found = self._find_poison(self.site.width)
        if found is not None and self._is_ambiguous and self.site.width < SAFE_BYTES:
            is_exact = all(shadow.is_exact for shadow in self.needs.shadows)
            found = found if is_exact else self._find_poison(SAFE_BYTES)
        if found is None:
            return None
        region, at = self._locate(int(np.argmax(found)))
        message = f"{region.name} is read where nothing has written it, first at [{at}]"
        elements, location = found.reshape(self.shape), self._op.location
        return self._launch.taints.mark(elements, "uninitialized", location, message, region.name)

    def run(
        self,
        loop: Callable[..., int],
        values: Array,
        *more: Array | float,
        changed: Callable[[], Array] | None = None,
    ) -> None:
        """Make the access by a compiled loop, whose first array has the element's width.

        After an atomic, `changed` says which elements it has changed.
        """
        if self._memory.is_blank:
            if not self.site.writes:  # The loop gives 0 outside the tensors that are known.
                loop(self.pointers, self.mask, self.regions, values, *more)
            return
        site, table = self.site, self.regions
        if site.writes:
            self._memory.before_writing(self.pointers, self.mask)
        if self.needs.view:
            self._check_view()
        if site.by_tma:
            self._check_descriptor()
        orders = site.acquires or site.releases or site.has_fences
        races = RaceCheck(self) if self.needs.epochs or orders or self._launch.threads else None
        if races and self.needs.epochs and not orders:
            races.check(values)
            races.check_prefetches(self._addresses)
        if faults := loop(self.pointers, self.mask, table, values, *more):
            self._report_faults(faults)
        if races and orders:  # Its own access comes after what it acquires.
            epochs = races.order(self._addresses(), changed() if changed else True)
            if self.needs.epochs:
                races.check(values, epochs)
        if site.writes and self.needs.written:
            checks.mark_written(self.pointers, self.mask, table, site.width, _YES)
        if self._copied is not None and self._copied.any():
            self._copy_poison(self.flat(self._copied[: self.shape[0]]))
        if self._launch.options.counts:
            self._launch.traffic.add(site, self.pointers, self.mask, table, self._sharers)

    def report(self, kind: str, index: int, what: str, count: int, severity: str = "") -> None:
        """`what` goes on from the element, as in "program (0, 0, 0) loads x_ptr[3]"."""
        region, at = self._locate(index)
        self._report(kind, index, f"{region.name}[{at}]{what}", count, severity)

    @property
    def _is_ambiguous(self) -> bool:
        return self.site.width == 1 or not is_float(self.site.element)

    def _addresses(self) -> Array:
        """A masked element has the address 0."""
        return self._memory.addresses(self.pointers) * (self.mask if self.is_masked else 1)

    def _find_poison(self, width: int) -> Array | None:
        found = np.zeros(len(self.pointers), bool)
        is_any = checks.find_poison(self.pointers, self.mask, self.regions, pattern(width), found)
        return found if is_any else None

    def _copy_poison(self, copied: Array) -> None:
        """A plain copy of what is unwritten is no use of it, but leaves the copy unwritten."""
        pointers, words = self.pointers[copied], pattern(self.site.width)
        self._memory.expect_poison(pointers, self._is_ambiguous)
        table = self._memory.needs(self.site).regions
        access.store(
            pointers, UNMASKED, table, words[self._memory.addresses(pointers) % len(words)]
        )
        checks.mark_written(pointers, UNMASKED, table, self.site.width, _NO)

    def _locate(self, index: int) -> tuple[Region, int]:
        number, offset = map(int, self._memory.locate(self.pointers[index]))
        return self._memory.regions[number], offset // self.site.width

    def _report(self, kind: str, index: int, what: str, count: int, severity: str = "") -> None:
        program = self.batch.programs[index * self.shape[0] // len(self.pointers)]
        message = f"program {self._launch.coordinates(program)} {self.site.verb} {what}"
        argument = self._locate(index)[0].name
        self._launch.report(
            kind, self._op.location, argument, message, count * self._sharers, severity
        )

    def _report_faults(self, faults: int) -> None:
        width = self.site.width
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
        views, width = self._memory.views, self.site.width
        index, count = checks.outside_view(self.pointers, self.mask, self.regions, width, views)
        if count:
            what = ", inside the storage but outside the view that was passed"
            self.report(
                "outside_view", index, what, int(count), "error" if self.site.writes else ""
            )

    def _check_descriptor(self) -> None:
        """TMA has rules that the pointers which stand in for a descriptor do not have."""
        length = self.shape[-1]
        askew = self._memory.addresses(self.pointers[::length]) % _ROW_ALIGNMENT != 0
        if self.is_masked:
            askew &= self.mask.reshape(-1, length).any(1)
        if askew.any():
            what = (
                " as a descriptor's row, but its base, strides and last offset must be multiples "
                f"of {_ROW_ALIGNMENT} bytes"
            )
            self.report("undefined", int(np.argmax(askew)) * length, what, int(askew.sum()))
        if self.is_masked and self.site.by_tma in ("tt.descriptor_store", "tt.descriptor_reduce"):
            # Only a negative offset masks a tile's first element and leaves a later one.
            masks, size = self.mask.reshape(self.shape[0], -1), self.site.size
            is_before = self._memory.locate(self.pointers[::size])[1] < 0
            if (negative := ~masks[:, 0] & (masks.any(1) | is_before)).any():
                what = " through a descriptor at a negative offset, which TMA forbids"
                self.report("undefined", int(np.argmax(negative)) * size, what, int(negative.sum()))
