"""Count the bytes of the live GPU tensors, as torch's allocator reports them.

Nothing is cached, so as much is reserved as is allocated. Like a card's, the counts belong to the
process and outlive a block.
"""

import weakref
from collections import deque
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import torch

_ATTRIBUTE = "_workbench_allocation"
_BLOCK_BYTES = 512
"""torch rounds each allocation up to a multiple of this."""


@dataclass
class _Counter:
    current: int = 0
    peak: int = 0
    allocated: int = 0
    freed: int = 0

    def add(self, amount: int) -> None:
        self.current += amount
        self.allocated += amount
        self.peak = max(self.peak, self.current)

    def remove(self, amount: int) -> None:
        self.current -= amount
        self.freed += amount


_COUNTERS = _blocks, _bytes, _requested = _Counter(), _Counter(), _Counter()
_STATISTICS = {
    **dict.fromkeys(("allocation", "active", "segment"), _blocks),
    **dict.fromkeys(("allocated_bytes", "active_bytes", "reserved_bytes"), _bytes),
    **dict.fromkeys(("inactive_split", "inactive_split_bytes"), _Counter()),
    "requested_bytes": _requested,
}


class _Allocation(weakref.ref[torch.UntypedStorage]):
    """Its callback runs no Python, since an interrupt that landed there would be lost."""

    __slots__ = ("size",)
    size: int

    @property
    def shares(self) -> tuple[tuple[_Counter, int], ...]:
        return (
            (_blocks, 1),
            (_bytes, self.size + -self.size % _BLOCK_BYTES),
            (_requested, self.size),
        )


_live: dict[int, _Allocation] = {}
_freed: deque[_Allocation] = deque()


def count(storage: torch.UntypedStorage, *, is_on_gpu: bool) -> None:
    """Count a storage at its present size, in place of what it counted for before."""
    if (before := vars(storage).pop(_ATTRIBUTE, None)) in _live:
        _freed.append(_live[before])
    if is_on_gpu and storage.device.type == "cpu" and (size := storage.nbytes()):
        _settle()
        allocation = _Allocation(storage, _freed.append)
        allocation.size, _live[id(allocation)] = size, allocation
        setattr(storage, _ATTRIBUTE, id(allocation))
        for counter, amount in allocation.shares:
            counter.add(amount)


def _settle() -> None:
    with suppress(IndexError):  # Another thread may take the last one.
        while _freed:
            if _live.pop(id(allocation := _freed.popleft()), None) is not None:
                for counter, amount in allocation.shares:
                    counter.remove(amount)


def allocated(device: object = None) -> int:
    _settle()
    return _bytes.current


def peak(device: object = None) -> int:
    return _bytes.peak


def nested_statistics(device: object = None) -> dict[str, Any]:
    _settle()
    pools = {name: {"all": asdict(counter)} for name, counter in _STATISTICS.items()}
    return {**pools, "num_alloc_retries": 0, "num_ooms": 0}


def statistics(device: object = None) -> dict[str, int]:
    _settle()
    flat = {
        f"{name}.all.{key}": value
        for name, counter in _STATISTICS.items()
        for key, value in asdict(counter).items()
    }
    return {**flat, "num_alloc_retries": 0, "num_ooms": 0}


def reset_peaks(device: object = None) -> None:
    _settle()
    for counter in _COUNTERS:
        counter.peak = counter.current


def reset_totals(device: object = None) -> None:
    _settle()
    for counter in _COUNTERS:
        counter.allocated = counter.freed = 0
