"""What one load, store or atomic costs, and what is true of its real addresses."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from workbench.emulator.counts.bounds import L1_BYTES_A_CYCLE
from workbench.emulator.counts.placement import WIDEST_BYTES, Compiled, Limits
from workbench.emulator.counts.warps import play
from workbench.emulator.ir.values import Array
from workbench.emulator.memory.sites import Site
from workbench.emulator.memory.traffic import INACTIVE
from workbench.lanes.layouts.memory import fewest_sectors
from workbench.lanes.shapes import SECTOR_BYTES
from workbench.profiling.gpu.counting import Counted

FULL, FEW_ELEMENTS = "128 bits", "elements a thread"


class Extent(NamedTuple):
    """How much of one axis of a tile the masks leave, where they leave anything."""

    mean: float
    most: int


class Access:
    """Its counts are of the whole launch."""

    def __init__(self, counted: Counted, site: Site) -> None:
        self.site, self.op = site, site.op
        self.compiled = Compiled.of(counted.launch.kernel)
        self.placement = self.compiled.placements[site]
        touches = counted.survey.touches[site]
        self.patterns, self.elements = touches.met, touches.elements * counted.scale
        self.is_certain = touches.has_all_patterns and not counted.unknown
        """Whether its patterns are all that the counted programs have, on real values."""
        self.slots = counted.visits[site.op] * site.size
        self.sectors, self.executed = play(self.patterns, self.placement.elements, self.elements)
        self._threads = counted.launch.threads

    @property
    def name(self) -> str:
        return "load" if not self.site.writes else "atomic" if self.site.reads else "store"

    @property
    def bits(self) -> int | None:
        return None if self.placement.is_bulk else 8 * self.site.width * self.placement.vector

    @property
    def bytes(self) -> float:
        return self.elements * self.site.width

    @property
    def masked_share(self) -> float:
        return max(round(1 - self.elements / self.slots, 12), 0.0)

    @cached_property
    def ideal_sectors(self) -> int:
        """The sectors that the same instructions would touch if their elements were adjacent."""
        rows = self.placement.elements.reshape(len(self.placement.elements), -1)
        fewest = active = 0
        for pattern, count in self.patterns:
            addresses = pattern[rows]
            fewest += count * fewest_sectors(addresses, addresses != INACTIVE, self.site.width)
            active += count * int(np.count_nonzero(pattern != INACTIVE))
        return round(fewest * self.elements / active) if active else 0

    @property
    def cycles(self) -> float:
        """One to issue each instruction, and those in which its sectors pass."""
        return self.executed + self.sectors * SECTOR_BYTES / L1_BYTES_A_CYCLE

    @property
    def wasted_cycles(self) -> float:
        """Those that it would not take at full width, on adjacent elements."""
        issued = self.executed * (self.bits or 128) / 128
        return self.cycles - issued - self.ideal_sectors * SECTOR_BYTES / L1_BYTES_A_CYCLE

    @cached_property
    def is_scattered(self) -> bool:
        """True if it touches twice the sectors it needs, even with each thread's run as one.

        A run's later instructions find their sectors in L1. And an instruction that starts inside
        a sector touches one more, which is no scattering.
        """
        rows, joined = self.placement.elements, max(self.placement.run // self.placement.vector, 1)
        rows = rows.reshape(-1, joined if len(rows) % joined == 0 else 1, *rows.shape[1:])
        sectors, executed = play(self.patterns, rows, self.elements)
        return sectors >= 2 * self.ideal_sectors and sectors - self.ideal_sectors > executed

    @property
    def widest(self) -> int:
        return max(WIDEST_BYTES // self.site.width, 1)

    @cached_property
    def axis(self) -> int:
        """The axis along which its vectors lie, or would."""
        if self.placement.run > 1:
            return self.placement.axis

        def promise(axis: int) -> tuple[int, int, bool]:
            proved = self.compiled.limits(self.site, axis).contiguity
            return proved, self._truth(axis).contiguity, axis == self.placement.axis

        return max(range(len(self.site.tile)), key=promise)

    @property
    def room(self) -> int:
        """The most elements that a thread could move at once, in a tile of this shape."""
        each = max(self.site.size // self._threads, 1)
        return min(each, self.site.tile[self.axis], self.widest) if self.site.tile else 1

    @cached_property
    def limited_by(self) -> str:
        vector = self.placement.vector
        if self.placement.is_bulk:
            return "TMA"
        if vector >= self.widest:
            return FULL
        if self.op.flag("assembly"):
            return "inline assembly"
        is_strided = self.site.size > 1 and self.truth.contiguity == 1 and self.is_scattered
        if vector >= self.room and not is_strided:
            return FEW_ELEMENTS
        limits = self.compiled.limits(self.site, self.axis)
        if limits.contiguity <= vector:  # Only a run has an alignment.
            return "contiguity"
        binding = [name for name, limit in limits._asdict().items() if limit <= vector]
        return " and ".join(binding) or ("atomic" if self.name == "atomic" else "layout")

    @cached_property
    def truth(self) -> Limits:
        """The widths that its real addresses and masks would allow."""
        return self._truth(self.axis)

    @cached_property
    def extents(self) -> list[Extent]:
        tile = self.site.tile
        masks = [((pattern != INACTIVE).reshape(tile), count) for pattern, count in self.patterns]
        masks = [(mask, count) for mask, count in masks if mask.any()]
        found = []
        for axis in range(len(tile)) if masks else ():
            others = tuple(set(range(len(tile))) - {axis})
            used = [int(mask.any(others).sum()) for mask, _ in masks]
            found.append(Extent(np.average(used, weights=[x for _, x in masks]), max(used)))
        return found

    @property
    def idle_share(self) -> float:
        """Of its runs, those in which the mask leaves nothing."""
        idle = sum(count for pattern, count in self.patterns if (pattern == INACTIVE).all())
        return idle / sum(count for _, count in self.patterns)

    @cached_property
    def typical(self) -> Array:
        """The pattern with the most elements. Of equals, one that starts inside a sector."""

        def weight(met: tuple[Array, int]) -> tuple[int, bool]:
            return met[1] * int(np.count_nonzero(met[0] != INACTIVE)), bool(met[0][0] > 0)

        return max(self.patterns, key=weight)[0]

    def _truth(self, axis: int) -> Limits:
        tile, width = self.site.tile, self.site.width
        tiles = np.stack([pattern for pattern, _ in self.patterns]).reshape(-1, *tile)
        rows = np.moveaxis(tiles, axis + 1, -1)
        contiguity = alignment = mask = 1
        for size in (2**x for x in range(1, min(self.widest, tile[axis]).bit_length())):
            groups = rows.reshape(-1, size)
            is_active = groups != INACTIVE
            groups, is_active = groups[is_active.any(1)], is_active[is_active.any(1)]
            starts = np.where(is_active, groups - width * np.arange(size), INACTIVE)
            first = starts.max(1, keepdims=True)
            if len(groups) and ((starts == first) | ~is_active).all() and is_active.mean() > 0.5:
                contiguity = size
                alignment = alignment if (first % (size * width)).any() else size
            mask = size if is_active.all() else mask
        return Limits(contiguity, alignment, mask)
