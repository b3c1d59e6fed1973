"""One load, store or atomic of a batch, with every check and count that goes with it."""

from collections.abc import Callable
from functools import partial

import numpy as np

from workbench.emulator.ir import Operation
from workbench.emulator.ir.floats import is_float
from workbench.emulator.ir.separable import Value
from workbench.emulator.ir.values import Array, spread
from workbench.emulator.memory.footprints import Footprint
from workbench.emulator.memory.races import RaceCheck
from workbench.emulator.memory.regions import Region
from workbench.emulator.memory.state import Batch
from workbench.emulator.memory.taints import ADDRESS, HINT, kind_of
from workbench.emulator.memory.unwritten import SAFE_BYTES, pattern
from workbench.emulator.native import access, checks
from workbench.emulator.native.regions import END, STORE, UPDATE
from workbench.emulator.native.runs import INDEX, POINTER, START

_ROW_ALIGNMENT = 16
_NO_BYTES, _NO_FLAGS = np.zeros(0, np.uint8), np.zeros(0, bool)


class Access:
    """Its elements lie in a row, program by program. Programs with equal operands share theirs."""

    def __init__(
        self,
        op: Operation,
        batch: Batch,
        pointers: Value,
        mask: Value | None,
        *values: Value | None,
    ) -> None:
        self._op, self.batch, self._launch = op, batch, batch.launch
        self._memory, self.site = batch.launch.memory, batch.launch.sites[op]
        self.needs = self._memory.needs(self.site)
        self.regions = self.needs.regions
        rows = len(batch.programs)
        if len(pointers) < rows and not (self.needs.epochs or self.site.kind == UPDATE):
            rows = max(len(x) for x in (pointers, mask, *values) if x is not None)
        self.shape = (rows, *self.site.tile)
        self.footprint = Footprint(pointers, mask, self.shape, self.site.width, self.regions)
        self.is_masked = self.footprint.is_masked
        self._sharers = len(batch.programs) // self.shape[0]
        self._blamed: Array | None = None  # Elements whose address has been reported as wrong.
        self._copied: Array | None = None  # Elements of a store that copy what is unwritten.

    def flat(self, value: Array) -> Array:
        return spread(value, self.shape).ravel()

    @property
    def argument(self) -> str | None:
        runs = self.footprint.runs
        pointer = runs[0, POINTER] if len(runs) else self.footprint.row_starts[0, 0]
        return self._memory.regions[int(self._memory.locate(pointer)[0])].name

    def check_uses(self, mask: int | None, *values: int) -> Array | None:
        """Report the taints of the pointers, and of the operands at these positions.

        A load through a false hint does no harm until its result is used: that taint is returned.
        """
        if not (taints := self.batch.taints) or taints.keys().isdisjoint(self._op.operands):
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
                taint = taint * self.footprint.mask.reshape(self.shape)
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

    def load(self, out: Array) -> None:
        """`out` is contiguous. Its masked elements are left as they are."""
        data = out.reshape(-1).view(np.uint8)
        self._run(partial(access.load, self.footprint.runs, self.site.width, data))

    def store(self, values: Array) -> None:
        data = self.flat(values).view(np.uint8)
        data = data if data.flags.writeable else data.copy()  # Numba would compile anew.
        self._run(partial(access.store, self.footprint.runs, self.site.width, data), data)

    def update(
        self, loop: Callable[..., None], *operands: Array | float, changed: Callable[[], Array]
    ) -> None:
        """Make an atomic by a compiled loop. Then `changed` says which elements it changed."""
        where = self.footprint.pointers, self.footprint.mask, self.regions
        self._run(partial(loop, *where, *operands), changed=changed)

    def _run(
        self,
        make: Callable[[], None],
        stored: Array = _NO_BYTES,
        changed: Callable[[], Array] | None = None,
    ) -> None:
        if self._memory.is_blank:
            if not self.site.writes:  # The loop gives 0 outside the tensors that are known.
                make()
            return
        site, footprint = self.site, self.footprint
        if site.writes:
            self._memory.before_writing(footprint.runs)
        if self.needs.view:
            self._check_view()
        if site.by_tma:
            self._check_descriptor()
        orders = site.acquires or site.releases or site.has_fences
        races = RaceCheck(self) if self.needs.epochs or orders or self._launch.threads else None
        is_checked = self.needs.epochs and not orders
        if races and is_checked:
            races.check(stored)
            races.check_prefetches(self._addresses)
        if not (is_checked and site.kind == STORE):
            make()
        if footprint.faults:
            self._report_faults()
        if races and orders:  # Its own access comes after what it acquires.
            epochs = races.order(self._addresses(), changed() if changed else True)
            if self.needs.epochs:
                races.check(stored, epochs)
        if site.writes and self.needs.written:
            checks.mark_written(footprint.runs, self.regions, site.width, True)
        if self._copied is not None and (copied := self._copied[: self.shape[0]]).any():
            self._copy_poison(self.flat(copied))
        if self._launch.options.counts:
            self._launch.traffic.add(site, footprint, self._sharers)

    def report(self, kind: str, index: int, what: str, count: int, severity: str = "") -> None:
        """`what` goes on from the element, as in "program (0, 0, 0) loads x_ptr[3]"."""
        region, at = self._locate(index)
        self._report(kind, index, f"{region.name}[{at}]{what}", count, severity)

    @property
    def _is_ambiguous(self) -> bool:
        return self.site.width == 1 or not is_float(self.site.element)

    def _addresses(self) -> Array:
        """A masked element has the address 0."""
        addresses = self._memory.addresses(self.footprint.pointers)
        return addresses * self.footprint.mask if self.is_masked else addresses

    def _find_poison(self, span: int) -> Array | None:
        where = self.footprint.runs, self.regions, self.site.width, span
        if not checks.find_poison(*where, _NO_FLAGS):
            return None
        checks.find_poison(*where, found := np.zeros(self.footprint.size, bool))
        return found

    def _copy_poison(self, copied: Array) -> None:
        """A plain copy of what is unwritten is no use of it, but leaves the copy unwritten."""
        pointers, width = self.footprint.pointers[copied], self.site.width
        self._memory.expect_poison(pointers, self._is_ambiguous)
        table, words = self._memory.needs(self.site).regions, pattern(width)
        runs = Footprint.of(pointers, width, table).runs
        poison = words[self._memory.addresses(pointers) % len(words)]
        access.store(runs, width, poison.view(np.uint8))
        checks.mark_written(runs, table, width, False)

    def _locate(self, index: int) -> tuple[Region, int]:
        number, offset = map(int, self._memory.locate(self.footprint.pointers[index]))
        return self._memory.regions[number], offset // self.site.width

    def _report(self, kind: str, index: int, what: str, count: int, severity: str = "") -> None:
        program = self.batch.programs[index * self.shape[0] // self.footprint.size]
        message = f"program {self._launch.coordinates(program)} {self.site.verb} {what}"
        argument = self._locate(index)[0].name
        self._launch.report(
            kind, self._op.location, argument, message, count * self._sharers, severity
        )

    def _report_faults(self) -> None:
        runs, width = self.footprint.runs, self.site.width
        refused = runs[runs[:, START] == 0]
        if (blamed := self._blamed) is not None:
            refused = refused[~self.flat(blamed[: self.shape[0]])[refused[:, INDEX]]]
        if not len(refused):
            return
        index, pointer, kind = int(refused[0, INDEX]), refused[0, POINTER], "out_of_bounds"
        region, at = self._locate(index)
        first, last = -(-region.first // width), region.end // width - 1
        number, offset = self._memory.locate(pointer)
        if region.storage is None or self.regions[number, END] != region.end:
            address = offset + region.address if region.storage is None else pointer
            what = f"address {int(address):#x}, which is in no tensor"
        elif first <= at <= last:
            kind, what = "undefined", f"{width} bytes of {region.name} at a misaligned address"
        else:
            holds = f"elements {first} to {last}" if first <= last else "no elements"
            what = f"{region.name}[{at}], but its allocation holds {holds}"
        self._report(kind, index, what, len(refused))

    def _check_view(self) -> None:
        views, width = self._memory.views, self.site.width
        index, count = checks.outside_view(self.footprint.runs, width, views)
        if count:
            what = ", inside the storage but outside the view that was passed"
            self.report(
                "outside_view", index, what, int(count), "error" if self.site.writes else ""
            )

    def _check_descriptor(self) -> None:
        """TMA has rules that the pointers which stand in for a descriptor do not have."""
        length, mask, starts = self.shape[-1], self.footprint.mask, self.footprint.row_starts
        askew = self._memory.addresses(starts.ravel()) % _ROW_ALIGNMENT != 0
        if self.is_masked:
            askew &= mask.reshape(-1, length).any(1)
        if askew.any():
            what = (
                " as a descriptor's row, but its base, strides and last offset must be multiples "
                f"of {_ROW_ALIGNMENT} bytes"
            )
            self.report("undefined", int(np.argmax(askew)) * length, what, int(askew.sum()))
        if self.is_masked and self.site.by_tma in ("tt.descriptor_store", "tt.descriptor_reduce"):
            # Only a negative offset masks a tile's first element and leaves a later one.
            masks, size = mask.reshape(self.shape[0], -1), self.site.size
            is_before = self._memory.locate(starts[:, 0])[1] < 0
            if (negative := ~masks[:, 0] & (masks.any(1) | is_before)).any():
                what = " through a descriptor at a negative offset, which TMA forbids"
                self.report("undefined", int(np.argmax(negative)) * size, what, int(negative.sum()))
