"""The elements that one access touches, as runs; native/runs.py says what those are."""

import math
from functools import cached_property

import numpy as np

from workbench.emulator.ir.separable import Separable, Value, dense
from workbench.emulator.ir.values import Array, spread
from workbench.emulator.native.runs import FIELDS, find_runs

UNMASKED = np.zeros(0, bool)
_ZERO, _TRUE = np.zeros((1, 1, 1), np.int64), np.ones((1, 1, 1), bool)
_NO_MASK = np.zeros((1, 1, 0), bool)
_SPARE_RUNS = 64


class Footprint:
    """Its elements lie in a row, program by program. `shape` is the programs and then the tile."""

    def __init__(
        self,
        pointers: Value,
        mask: Value | None,
        shape: tuple[int, ...],
        width: int,
        regions: Array,
    ) -> None:
        self.shape, self.size, self.regions = shape, math.prod(shape), regions
        self._pointers, self._mask = pointers, mask
        columns = shape[-1] if len(shape) > 1 else 1
        rows = self.size // shape[0] // columns
        heads, tails, row_mask, masks = _ZERO, pointers, _TRUE, _NO_MASK
        if isinstance(tails, Separable):
            heads, tails = self._by_rows(tails.head, 1), tails.tail
        if isinstance(mask, Separable):
            row_mask, mask = self._by_rows(mask.head, 1), mask.tail
        if mask is not None and (mask.size > 1 or not mask.item()):
            masks = self._by_rows(mask, columns)
        tails = self._by_rows(tails, columns)
        self.heads, self.tails = heads, tails
        """The pointers, as the compiled loops take them."""
        operands = heads, tails, row_mask, masks, shape[0], rows, width, regions
        for room in (2 * shape[0] * rows + _SPARE_RUNS, self.size):
            runs = np.empty((room, FIELDS), np.int64)
            count, self.elements, self.faults = find_runs(*operands, runs)
            if count >= 0:
                break
        self.runs = runs[:count]
        self.is_masked = self.elements < self.size

    @classmethod
    def of(cls, pointers: Array, width: int, regions: Array) -> "Footprint":
        """The footprint of a flat array of pointers."""
        return cls(pointers[None], None, (1, len(pointers)), width, regions)

    @cached_property
    def pointers(self) -> Array:
        """Each element's pointer. This and `mask` are slow, and few accesses need them."""
        return spread(dense(self._pointers), self.shape).ravel()

    @cached_property
    def mask(self) -> Array:
        if self._mask is None or not self.is_masked:
            return UNMASKED
        return spread(dense(self._mask), self.shape).ravel()

    @property
    def row_starts(self) -> Array:
        """The first pointer of each row, as [programs, rows]."""
        starts = self.heads[..., 0] + self.tails[..., 0]
        return spread(starts, (self.shape[0], math.prod(self.shape[1:-1])))

    def program(self, row: int) -> tuple[Array, Array]:
        """One program's `pointers` and `mask`."""

        def own(value: Value) -> Array:
            value = value[row : row + 1] if len(value) > 1 else value
            return spread(dense(value), (1, *self.shape[1:])).ravel()

        has_mask = self._mask is not None and self.is_masked
        return own(self._pointers), own(self._mask) if has_mask else UNMASKED  # type: ignore[arg-type]

    def _by_rows(self, part: Array, columns: int) -> Array:
        """`part` as [programs, rows, columns], of which the first two may be 1."""
        if part.ndim <= 3 and part.flags.carray and (part.ndim == 1 or part.shape[-1] == columns):
            return part if part.ndim == 3 else part.reshape(-1, 1, columns)
        middle = part.shape[1:-1]
        if len(middle) > 1 and math.prod(middle) > 1:
            middle = self.shape[1:-1]
        if part.ndim > 1:
            part = spread(part, (len(part), *middle, columns))
        if not part.flags.carray:  # Numba would compile anew.
            part = part.copy()
        return part.reshape(len(part), -1, columns)
