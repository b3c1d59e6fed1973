"""What the checks keep beside an allocation during one launch."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from workbench.emulator.ir.values import Array
from workbench.emulator.memory.sites import Site
from workbench.emulator.memory.unwritten import LAZY_BYTES, has_exact_map, lazy_zeros, marks_of
from workbench.emulator.native.races import LINE
from workbench.emulator.native.regions import DETAILS, LOAD, STORE, UPDATE

COLUMNS = DETAILS + 1
WHOLE = (-1,)
"""This is the view of a tensor that fills its storage."""


class Needs(NamedTuple):
    """The checks that one site needs, for the arguments of one launch."""

    regions: Array
    """The table of regions, in which those that it cannot rightly reach are empty."""
    shadows: Sequence["Shadow"] = ()
    view: bool = False
    epochs: bool = False
    atomics_meet: bool = False
    poison: bool = False
    written: bool = False
    """Whether it may reach an allocation that has a map of its written bytes."""
    cells: int = 1
    """The most cells that one of its elements has in any shadow."""


class Shadow:
    """It has a cell for each element, at the narrowest width at which the kernel touches one."""

    def __init__(
        self, storage: torch.UntypedStorage | None, sites: Sequence[Site], has_handovers: bool
    ) -> None:
        self._storage, self.marks = storage, marks_of(storage)
        self.cell_bits = min((site.width for site in sites), default=1).bit_length() - 1
        cells = (storage.nbytes() >> self.cell_bits) + 1 if storage is not None and sites else 0
        kinds = {site.kind for site in sites}
        self.atomics_meet = any(site.is_for_one_program for site in sites)
        self.has_epochs = self.atomics_meet or STORE in kinds
        self.has_epochs |= LOAD in kinds and any(site.writes for site in sites)
        is_simple = [(site.kind, site.repeats) for site in sites] == [(STORE, False)]
        self.has_details = self.has_epochs and (has_handovers or not is_simple)

        record, places = 0, []  # native/races.py draws the layout.
        for kind, size in ((STORE, 4), (LOAD, 8), (UPDATE, 8)):
            places.append(record if kind in kinds else -1)
            record += size * (kind in kinds)
        details = record * self.has_details
        record += details
        lines, touched = (cells // LINE + 1) * self.has_epochs, 16 * (cells // 64 + 1)
        self._zeros = lazy_zeros(touched + 4 + lines * (4 + record))
        self._blocks = _unfilled(lines * LINE * record)
        start = self._zeros.ctypes.data
        addresses = (start + touched, self._blocks.ctypes.data) if lines else (0, 0)
        self._columns = start, *addresses, record, *places, details

    @property
    def written(self) -> Array | None:
        return self.marks.written if self.marks else None

    @property
    def columns(self) -> tuple[int, ...]:
        written = 0 if self.written is None else self.written.ctypes.data
        return self.cell_bits, self.marks is not None, written, *self._columns

    @cached_property
    def is_exact(self) -> bool:
        """Whether a single byte that holds poison is sure to be unwritten."""
        return self._storage is None or self.marks is None or has_exact_map(self._storage)


def _unfilled(size: int) -> Array:
    return np.empty(size, np.uint8) if size < LAZY_BYTES else lazy_zeros(size)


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
