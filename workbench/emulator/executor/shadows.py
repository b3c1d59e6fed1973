"""What the checks keep beside an allocation during one launch."""

import mmap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from workbench.emulator.checks.poison import is_poisoned
from workbench.emulator.executor.sites import Site
from workbench.emulator.executor.values import Array
from workbench.kernels.cpu.emulation.regions import LOAD, STORE, UPDATE, UPDATERS

COLUMNS = UPDATERS + 1
WHOLE = (-1,)
"""The view of a tensor that fills its storage."""

_LARGE_BYTES = 1 << 26
_MAP_NORESERVE = 0x4000


class Needs(NamedTuple):
    """The checks that one site needs, for the arguments of one launch."""

    regions: Array
    """The table of regions, in which those that it cannot rightly reach are empty."""
    view: bool
    stamps: bool
    poison: bool
    cells: int
    """The most that one of its elements has in any shadow."""


class Shadow:
    """A cell for each element, at the narrowest width at which the kernel touches it."""

    def __init__(self, storage: torch.UntypedStorage | None, sites: Sequence[Site]) -> None:
        self.cell_bits = min((site.width for site in sites), default=1).bit_length() - 1
        cells = (storage.nbytes() >> self.cell_bits) + 1 if storage is not None and sites else 0
        roles = {site.role for site in sites}
        self.has_stamps = STORE in roles or (LOAD in roles and any(site.writes for site in sites))
        self.is_poisoned = storage is not None and is_poisoned(storage)
        sizes = [4 * (STORE in roles), 8 * (LOAD in roles), 8 * (UPDATE in roles)]
        self._arrays = [_zeros(cells * size) for size in (1, *(x * self.has_stamps for x in sizes))]
        addresses = [array.ctypes.data if len(array) else 0 for array in self._arrays]
        self.columns = (self.cell_bits, self.is_poisoned, *addresses)


def _zeros(size: int) -> Array:
    """Only the pages that are written take up memory."""
    if size < _LARGE_BYTES:
        return np.zeros(size, np.uint8)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    return np.frombuffer(mmap.mmap(-1, size, flags), np.uint8)


def view_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """Its contiguous bytes, then each other axis's stride in bytes and size, outermost first."""
    axes: list[int] = []
    span = run = tensor.itemsize * bool(tensor.numel())
    strides = (stride * tensor.itemsize for stride in tensor.stride())
    for stride, size in sorted(zip(strides, tensor.shape, strict=True)):
        if stride and size > 1 and run:
            if stride < span or (stride == span and not axes):  # Overlapping axes fill their span.
                run, axes = span + stride * (size - 1), []
            else:
                axes = [stride, size, *axes]
            span += stride * (size - 1)
    return WHOLE if run == tensor.untyped_storage().nbytes() else (run, *axes)
