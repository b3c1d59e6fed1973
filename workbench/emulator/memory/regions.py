"""The memory that a launch may touch, and pointers into it.

A pointer is no address. It remembers the argument that it came from, so that running off one
tensor is seen even where another tensor lies there:

    pointer = region * 2**48 + bytes from that argument's first element

Region 0 is empty, and holds the pointers made of integers that lead nowhere.
"""

import gc
import math
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from workbench.emulator.findings import EmulationError
from workbench.emulator.ir.values import Array
from workbench.emulator.memory.shadows import COLUMNS, WHOLE, Needs, Plans, Shadow, view_of
from workbench.emulator.memory.sites import Site
from workbench.emulator.memory.snapshots import CHUNK_BYTES, WHOLE_BYTES, Snapshot
from workbench.emulator.memory.unwritten import Marks, marks_of, set_marks
from workbench.emulator.native.checks import mark_chunks
from workbench.emulator.native.regions import REGION_BITS, to_addresses

_MOST_REGIONS = 1 << (63 - REGION_BITS)
_NO_PLANS = Plans(())
_ELEMENTS_AN_ACCESS = 4096  # A larger tile takes as long as several.
_live_storages: weakref.WeakValueDictionary[int, torch.UntypedStorage]
_live_storages = weakref.WeakValueDictionary()


class Region(NamedTuple):
    """An argument's address, and its allocation as bytes before and after that."""

    name: str | None
    address: int
    first: int
    end: int
    storage: torch.UntypedStorage | None
    position: int | None = None
    """The argument's position among the kernel's parameters."""
    view: tuple[int, ...] = WHOLE


_NOWHERE, _EMPTY_TABLE = Region(None, 0, 0, 0, None), np.zeros((1, COLUMNS), np.int64)


class Memory:
    """`on_write` is told of each allocation that the launch may write, before it can.

    The `snapshots` are made to keep whatever is overwritten.
    """

    is_blank = False
    """Whether it holds nothing, as for meta tensors: loads give 0, and stores do nothing."""
    known: Collection[object] = ()
    """The storages whose values a load gives all the same."""
    skips_iterations = False
    """Whether a `for` loop takes only its first and its last iteration."""

    def __init__(
        self,
        on_write: Callable[[torch.UntypedStorage], None] = lambda _: None,
        snapshots: Sequence[Snapshot] = (),
    ) -> None:
        self._snapshots, self._has_chunks = snapshots, False
        self.regions = [_NOWHERE]
        self.table = _EMPTY_TABLE
        """The regions as the compiled loops read them."""
        self.written: set[torch.UntypedStorage] = set()
        self._on_write, self._scanned = on_write, False
        self._plans = _NO_PLANS
        self._shadows: dict[torch.UntypedStorage | None, Shadow] = {}
        self._needs: dict[Site, Needs] = {}

    def add(
        self,
        name: str,
        address: int,
        tensor: torch.Tensor | None = None,
        position: int | None = None,
    ) -> int:
        """Return a pointer to `address`, which may reach all of its allocation."""
        storage = self._storage_at(address) if tensor is None else tensor.untyped_storage()
        if len(self.regions) == _MOST_REGIONS:
            raise ValueError(f"A launch can reach at most {_MOST_REGIONS - 1:,} tensors.")
        first = 0 if storage is None else storage.data_ptr() - address
        end = 0 if storage is None else first + storage.nbytes()
        view = WHOLE if tensor is None else view_of(tensor)
        self.regions.append(Region(name, address, first, end, storage, position, view))
        return len(self.regions) - 1 << REGION_BITS

    def prepare(self, plans: Plans) -> None:
        """Once the arguments are added, give their allocations the shadows that the sites need."""
        self._plans = plans
        self._make_table()

    def needs(self, site: Site) -> Needs:
        if (needs := self._needs.get(site)) is not None:
            return needs
        table, roots = np.zeros(self.table.shape, np.int64), site.roots
        self._needs[site] = needs = Needs(table, [], epochs=roots is None)
        for number, region in enumerate(self.regions):
            if region.storage is not None and (roots is None or region.position in roots):
                table[number] = self.table[number]
                needs.shadows.append(shadow := self._shadows[region.storage])
                needs.view |= region.view != WHOLE
                needs.epochs |= shadow.plan.has_epochs
                needs.atomics_meet |= shadow.plan.atomics_meet
                needs.poison |= site.reads and shadow.marks is not None
                needs.written |= shadow.written is not None
                needs.cells = max(needs.cells, site.width >> shadow.plan.cell_bits)
        return needs

    @property
    def has_details(self) -> bool:
        """Whether the race check must know the warps and the barriers."""
        may_grow = self._plans.may_reach_anything and not self.is_blank
        return may_grow or any(shadow.plan.has_details for shadow in self._shadows.values())

    @cached_property
    def views(self) -> Array:
        """The regions' views, as the compiled loop reads them."""
        longest = max(len(region.view) for region in self.regions)
        return np.array([(*x.view, *[0] * (longest - len(x.view))) for x in self.regions])

    def may_meet(self, one: Site, other: Site) -> bool:
        """Whether two sites may reach one allocation."""
        return not set(self.needs(one).shadows).isdisjoint(self.needs(other).shadows)

    def before_writing(self, runs: Array) -> None:
        """Have the snapshots keep the chunks of large allocations that these runs lie in."""
        for number, region in enumerate(
            self.regions if self._snapshots and self._has_chunks else ()
        ):
            if region.storage is not None and (size := region.end - region.first) > WHOLE_BYTES:
                chunks = np.zeros(size // CHUNK_BYTES + 1, bool)
                mark_chunks(runs, self.table, number, CHUNK_BYTES, chunks)
                starts = (np.flatnonzero(chunks) * CHUNK_BYTES).tolist()
                for snapshot in self._snapshots if starts else ():
                    snapshot.keep(region.storage, [(x, x + CHUNK_BYTES) for x in starts])

    def expect_poison(self, pointers: Array, is_ambiguous: bool) -> None:
        """A kernel is about to copy poison to these elements, whose allocations may have none."""
        for number in np.unique(self.locate(pointers)[0]).tolist():
            storage = self.regions[number].storage
            if storage is not None and marks_of(storage) is None:
                marks = Marks(np.ones(storage.nbytes(), bool) if is_ambiguous else None)
                set_marks(storage, marks)
                self._shadows[storage].marks = marks
        self._make_table()

    def _make_table(self) -> None:
        positions: dict[torch.UntypedStorage | None, tuple[int | None, ...]] = {None: ()}
        for region in self.regions:
            if region.storage is not None:
                positions[region.storage] = (*positions.get(region.storage, ()), region.position)
        for storage, own in positions.items():
            if storage not in self._shadows:
                self._shadows[storage] = Shadow(storage, plan := self._plans[own])
                if storage is not None and plan.is_written:
                    self._expect_writes(storage)
        rows = [
            (x.address, x.first, x.end, *self._shadows[x.storage].columns) for x in self.regions
        ]
        self.table = np.array(rows, np.int64)
        self._needs.clear()
        vars(self).pop("views", None)

    def _expect_writes(self, storage: torch.UntypedStorage) -> None:
        self.written.add(storage)
        self._on_write(storage)
        self._has_chunks |= (is_large := storage.nbytes() > WHOLE_BYTES)
        for snapshot in self._snapshots if storage.nbytes() and not is_large else ():
            snapshot.keep(storage, [(0, storage.nbytes())])

    def locate(self, pointers: Array) -> tuple[Array, Array]:
        """Return each pointer's region, and its bytes from that region's address."""
        regions = pointers + (1 << REGION_BITS - 1) >> REGION_BITS
        regions = np.where((regions > 0) & (regions < len(self.regions)), regions, 0)
        return regions, pointers - (regions << REGION_BITS)

    def addresses(self, pointers: Array) -> Array:
        to_addresses(flat := pointers.flatten(), self.table)
        return flat.reshape(pointers.shape)

    def offsets(self, pointers: Array) -> Array:
        """Return each pointer's bytes from the start of its allocation, which a card aligns."""
        regions, offsets = self.locate(pointers)
        return offsets - self.table[regions, 1]  # type: ignore[no-any-return]

    def pointers(self, addresses: Array) -> Array:
        """Turn addresses into pointers, as a kernel does when it reads a table of them."""
        wanted = addresses.ravel()
        # What leads nowhere must not pass for a pointer into some region.
        found = np.clip(wanted, -(1 << REGION_BITS - 1), (1 << REGION_BITS - 1) - 1)
        pending = np.flatnonzero(wanted)
        while len(pending):
            address = int(wanted[pending[0]])
            if (index := self._region_at(address)) is None:
                pending = pending[wanted[pending] != address]
                continue
            region = self.regions[index]
            offsets = wanted[pending] - region.address
            inside = (offsets >= region.first) & (offsets < region.end)
            found[pending[inside]] = offsets[inside] + (index << REGION_BITS)
            pending = pending[~inside]
        return found.reshape(addresses.shape)

    def _region_at(self, address: int) -> int | None:
        start, first, end = self.table.T[:3]
        if len(known := np.flatnonzero((start + first <= address) & (address < start + end))):
            return int(known[0])
        if (storage := self._storage_at(address)) is None:
            return None
        name = f"the tensor at {storage.data_ptr():#x}"
        pointer = self.add(name, storage.data_ptr())
        self._make_table()
        return pointer >> REGION_BITS

    def _storage_at(self, address: int) -> torch.UntypedStorage | None:
        for storage in _live_storages.values():
            if 0 <= address - storage.data_ptr() < storage.nbytes():
                return storage
        if self._scanned or not address:
            return None
        self._scanned = True
        _live_storages.update({id(storage): storage for storage in _scan_for_storages()})
        return self._storage_at(address)


class BlankMemory(Memory):
    is_blank = True

    def __init__(
        self, most_accesses: int, skips_iterations: bool, known: Collection[object]
    ) -> None:
        super().__init__()
        self.known = known
        self._accesses_left, self.skips_iterations = most_accesses, skips_iterations

    def needs(self, site: Site) -> Needs:
        self._accesses_left -= 1 + math.prod(site.tile) // _ELEMENTS_AN_ACCESS
        if self._accesses_left < 0:
            raise EmulationError("Without values, this launch is too long to follow.")
        return Needs(self.table, [])


def _scan_for_storages() -> Iterator[torch.UntypedStorage]:
    """Nothing ties a bare address to its tensor, so look through all that are alive."""
    for candidate in gc.get_objects():
        if issubclass(type(candidate), torch.Tensor) and candidate.is_cpu:
            try:
                storage = candidate.untyped_storage()
                if storage.device.type == "cpu" and storage.data_ptr():
                    yield storage
            except RuntimeError:  # Sparse, fake and wrapped tensors have no memory of their own.
                continue
