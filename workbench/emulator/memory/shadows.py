"""What the checks keep beside an allocation during one launch."""

import mmap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from workbench.emulator.ir.values import Array
from workbench.emulator.memory.sites import Site
from workbench.emulator.memory.unwritten import is_poisoned
from workbench.emulator.native.regions import LOAD, STORE, UPDATE, UPDATERS

COLUMNS = UPDATERS + 1
WHOLE = (-1,)
"""This is the view of a tensor that fills its storage."""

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
    """The most cells that one of its elements has in any shadow."""


class Shadow:
    """It has a cell for each element, at the narrowest width at which the kernel touches one."""

    def __init__(self, storage: torch.UntypedStorage | None, sites: Sequence[Site]) -> None:
        self.cell_bits = min((site.width for site in sites), default=1).bit_length() - 1
        cells = (storage.nbytes() >> self.cell_bits) + 1 if storage is not None and sites else 0
        kinds = {site.kind for site in sites}
        self.has_stamps = STORE in kinds or (LOAD in kinds and any(site.writes for site in sites))
        self.is_poisoned = storage is not None and is_poisoned(storage)
        sizes = [4 * (STORE in kinds), 8 * (LOAD in kinds), 8 * (UPDATE in kinds)]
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
    """Give the view's contiguous bytes, then each other axis's stride and size, outermost first."""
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
