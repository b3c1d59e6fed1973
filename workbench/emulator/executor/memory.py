"""The memory that a launch may touch, and pointers into it.

A pointer is no address. It remembers the argument that it came from, so that running off one
tensor is seen even where another tensor lies there:

    pointer = region * 2**48 + bytes from that argument's first element

Region 0 is empty, and holds the pointers made of integers that lead nowhere.
"""

import gc
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from workbench.emulator.executor.values import Array
from workbench.kernels.cpu.access import REGION_BITS

_MOST_REGIONS = 1 << (63 - REGION_BITS)
_live_storages: weakref.WeakValueDictionary[int, torch.UntypedStorage]
_live_storages = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Region:
    """An argument's address, and its allocation as bytes before and after that."""

    name: str | None
    address: int
    first: int
    end: int
    storage: torch.UntypedStorage | None


class Memory:
    """`on_reach` is told of each allocation before the launch can touch it."""

    def __init__(self, on_reach: Callable[[torch.UntypedStorage], None] = lambda _: None) -> None:
        self._on_reach = on_reach
        self.regions = [Region(None, 0, 0, 0, None)]
        self._table: Array | None = None
        self._scanned = False

    @property
    def table(self) -> Array:
        """The regions as the compiled loops read them."""
        if self._table is None or len(self._table) != len(self.regions):
            rows = [(each.address, each.first, each.end) for each in self.regions]
            self._table = np.array(rows, np.int64)
        return self._table

    def add(self, name: str, address: int, storage: torch.UntypedStorage | None = None) -> int:
        """A pointer to `address`, which may reach all of its allocation."""
        storage = self._storage_at(address) if storage is None else storage
        if len(self.regions) == _MOST_REGIONS:
            raise ValueError(f"A launch can reach at most {_MOST_REGIONS - 1:,} tensors.")
        first = end = 0
        if storage is not None:
            self._on_reach(storage)
            first = storage.data_ptr() - address
            end = first + storage.nbytes()
        self.regions.append(Region(name, address, first, end, storage))
        return len(self.regions) - 1 << REGION_BITS

    def locate(self, pointers: Array) -> tuple[Array, Array]:
        """Each pointer's region, and its bytes from that region's address."""
        regions = pointers + (1 << REGION_BITS - 1) >> REGION_BITS
        regions = np.where((regions > 0) & (regions < len(self.regions)), regions, 0)
        return regions, pointers - (regions << REGION_BITS)

    def addresses(self, pointers: Array) -> Array:
        regions, offsets = self.locate(pointers)
        return self.table[regions, 0] + offsets  # type: ignore[no-any-return]

    def pointers(self, addresses: Array) -> Array:
        """For integers that a kernel casts to pointers, as it does with a table of them."""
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
        start, first, end = self.table.T
        if len(known := np.flatnonzero((start + first <= address) & (address < start + end))):
            return int(known[0])
        if (storage := self._storage_at(address)) is None:
            return None
        name = f"the tensor at {storage.data_ptr():#x}"
        return self.add(name, storage.data_ptr(), storage) >> REGION_BITS

    def _storage_at(self, address: int) -> torch.UntypedStorage | None:
        for storage in _live_storages.values():
            if 0 <= address - storage.data_ptr() < storage.nbytes():
                return storage
        if self._scanned or not address:
            return None
        self._scanned = True
        _live_storages.update({id(storage): storage for storage in _scan_for_storages()})
        return self._storage_at(address)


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
