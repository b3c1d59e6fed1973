"""What the checks keep beside an allocation during one launch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from workbench.emulator.ir.values import Array
from workbench.emulator.memory.sites import Site
from workbench.emulator.memory.unwritten import LAZY_BYTES, has_exact_map, lazy_zeros, marks_of
from workbench.emulator.native.races import LINE
from workbench.emulator.native.regions import DETAILS, LOAD, STORE, UPDATE, address

COLUMNS = DETAILS + 1
WHOLE = (-1,)
"""This is the view of a tensor that fills its storage."""


@dataclass(slots=True)
class Needs:
    """The checks that one site needs, for the arguments of one launch."""

    regions: Array
    """The table of regions, in which those that it cannot rightly reach are empty."""
    shadows: list["Shadow"]
    view: bool = False
    epochs: bool = False
    atomics_meet: bool = False
    poison: bool = False
    written: bool = False
    """Whether it may reach an allocation that has a map of its written bytes."""
    cells: int = 1
    """The most cells that one of its elements has in any shadow."""


class Plan:
    """What an allocation's shadow must hold, for the sites that may reach it."""

    def __init__(self, sites: Sequence[Site], has_handovers: bool) -> None:
        self.is_reached, self.is_written = bool(sites), any(site.writes for site in sites)
        self.cell_bits = min((site.width for site in sites), default=1).bit_length() - 1
        kinds = {site.kind for site in sites}
        self.atomics_meet = any(site.is_for_one_program for site in sites)
        self.has_epochs = self.atomics_meet or STORE in kinds or (LOAD in kinds and self.is_written)
        is_simple = [(site.kind, site.repeats) for site in sites] == [(STORE, False)]
        self.has_details = self.has_epochs and (has_handovers or not is_simple)
        epochs, places = 0, []  # native/races.py draws the layout.
        for kind, size in ((STORE, 4), (LOAD, 8), (UPDATE, 8)):
            places.append(epochs if kind in kinds else -1)
            epochs += size * (kind in kinds)
        self.record = epochs << self.has_details
        self.columns = self.record, *places, epochs * self.has_details


class Plans(dict[tuple[int | None, ...], Plan]):
    """A kernel's plans, by the positions of the arguments that share an allocation."""

    def __init__(self, sites: Sequence[Site]) -> None:
        self.sites = sites
        self.may_reach_anything = any(site.roots is None for site in sites)

    def __missing__(self, positions: tuple[int | None, ...]) -> Plan:
        sites = [site for site in self.sites if any(map(site.may_reach, positions))]
        self[positions] = Plan(sites, any(site.releases for site in self.sites))
        return self[positions]


class Shadow:
    """It has a cell for each element, at the narrowest width at which the kernel touches one."""

    def __init__(self, storage: torch.UntypedStorage | None, plan: Plan) -> None:
        self._storage, self.marks, self.plan = storage, marks_of(storage), plan
        self._addresses = 0, 0, 0
        if storage is None or not plan.is_reached:
            return
        cells = (storage.nbytes() >> plan.cell_bits) + 1
        lines, touched = (cells // LINE + 1) * plan.has_epochs, 16 * (cells // 64 + 1)
        self._zeros = lazy_zeros(touched + 4 + lines * (4 + plan.record))
        self._addresses = (start := address(self._zeros)), 0, 0
        if lines:
            self._blocks = _unfilled(lines * LINE * plan.record)
            self._addresses = start, start + touched, address(self._blocks)

    @property
    def written(self) -> Array | None:
        return self.marks.written if self.marks else None

    @property
    def columns(self) -> tuple[int, ...]:
        written = 0 if self.written is None else address(self.written)
        is_poisoned = self.marks is not None
        return self.plan.cell_bits, is_poisoned, written, *self._addresses, *self.plan.columns

    @cached_property
    def is_exact(self) -> bool:
        """Whether a single byte that holds poison is sure to be unwritten."""
        return self._storage is None or self.marks is None or has_exact_map(self._storage)


def _unfilled(size: int) -> Array:
    return np.empty(size, np.uint8) if size < LAZY_BYTES else lazy_zeros(size)


def view_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """Give the view's contiguous bytes, then each other axis's stride and size, outermost first."""
    if tensor.nbytes == tensor.untyped_storage().nbytes() and tensor.is_contiguous():
        return WHOLE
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
