"""A simulated thread block, vectorized over lanes: shuffles, shared memory and barriers."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from workbench.lanes.precision import Array, broadcast
from workbench.lanes.shapes import Indices, as_count, as_counts, check_size
from workbench.lanes.simulator.trace import Operation, Step, Trace
from workbench.notebook_host import Remark, tell_report
from workbench.observation import mark_untimed

INACTIVE = -1


class Block:
    """`warps` warps of `lanes` lanes; `batch` is the shape of a grid of such blocks.

    Registers are arrays of [*batch, ..., threads], in warp-major order. An array with fewer
    threads is run by the first warps alone. Lanes of one warp run in lockstep, so races are
    between warps.
    """

    def __init__(
        self,
        warps: int = 1,
        lanes: int = 32,
        *,
        batch: Sequence[int] = (),
        trace: Trace | None = None,
    ) -> None:
        self.warps, self.lanes = as_count("warps", warps), as_count("lanes", lanes)
        self.batch = as_counts("batch", batch)
        if not isinstance(trace, Trace | None):
            raise TypeError(f"trace = {trace!r} is not a Trace; pass another tile's .trace.")
        self.trace = Trace() if trace is None else trace
        self._shared: list[SharedMemory] = []
        mark_simulated()

    def shuffle_xor(self, values: ArrayLike, offset: int) -> Array:
        """Each lane reads lane `lane ^ offset`, or itself where there is no such lane."""
        offset = as_count("offset", offset, least=0)
        return self._exchange("shuffle_xor", values, np.arange(self.lanes) ^ offset, offset)

    def shuffle_down(self, values: ArrayLike, offset: int) -> Array:
        """Each lane reads lane `lane + offset`, or itself where there is no such lane."""
        offset = as_count("offset", offset, least=0)
        return self._exchange("shuffle_down", values, np.arange(self.lanes) + offset, offset)

    def shuffle(self, values: ArrayLike, source_lane: ArrayLike) -> Array:
        """Each lane reads the lane of its own warp that `source_lane` names."""
        sources = np.asarray(source_lane)
        if sources.dtype.kind not in "iu" or ((sources < 0) | (sources >= self.lanes)).any():
            raise ValueError(f"source_lane = {sources} is no lane; use 0 to {self.lanes - 1}.")
        by_warp = self._by_warp("values", values)
        sources = broadcast("source_lane", sources, np.shape(values)).reshape(by_warp.shape)
        self._record("shuffle_index", by_warp.size // self.lanes)
        return np.take_along_axis(by_warp, sources, axis=-1).reshape(np.shape(values))

    def shared(self, slots: int, dtype: np.typing.DTypeLike = np.float32) -> "SharedMemory":
        """Allocate `slots` values of shared memory in each block."""
        self._shared.append(SharedMemory(self, as_count("slots", slots), dtype))
        return self._shared[-1]

    def barrier(self) -> None:
        self._record("barrier", math.prod(self.batch))
        for memory in self._shared:
            memory._synchronize()

    def _record(self, op: Operation, instructions: int, offset: int | None = None) -> None:
        mark_simulated()
        self.trace.steps.append(Step(op, instructions, offset))

    def __repr__(self) -> str:
        return f"Block(warps={self.warps}, lanes={self.lanes}, batch={self.batch})"

    def _exchange(self, op: Operation, values: ArrayLike, sources: Indices, offset: int) -> Array:
        by_warp = self._by_warp("values", values)
        self._record(op, by_warp.size // self.lanes, offset)
        sources = np.where(sources < self.lanes, sources, np.arange(self.lanes))
        return by_warp[..., sources].reshape(np.shape(values))

    def _by_warp(self, name: str, values: ArrayLike) -> Array:
        array = np.asarray(values)
        warps, partial = divmod(array.shape[-1] if array.ndim else 0, self.lanes)
        if partial or not 1 <= warps <= self.warps:
            raise ValueError(
                f"{name} has shape {array.shape}; its last axis must be the threads, "
                f"up to {self.warps} whole warps of {self.lanes}."
            )
        return array.reshape(*array.shape[:-1], warps, self.lanes)


class SharedMemory:
    """Slots that all warps of a block reach. Addresses are [..., threads]; -1 masks a lane."""

    def __init__(self, block: Block, slots: int, dtype: np.typing.DTypeLike) -> None:
        check_size(slots)
        self._block = block
        self._values = np.zeros((*block.batch, slots), dtype)
        self._written = np.zeros(slots, dtype=bool)
        self._synchronize()

    def store(self, addresses: ArrayLike, values: ArrayLike) -> None:
        active, slots, warps = self._access("shared_store", addresses)
        stored = broadcast("values", values, (*self._block.batch, *active.shape))
        self._values[..., slots] = stored[..., active]
        self._written[slots] = True
        _widen(self._writers, slots, warps)
        self._report(self._readers, slots, warps, "writes", "may still be reading")
        self._report(self._writers, slots, warps, "writes", "writes too")

    def load(self, addresses: ArrayLike) -> Array:
        """The values at `addresses`; a masked lane gets zero."""
        active, slots, warps = self._access("shared_load", addresses)
        if (unwritten := slots[~self._written[slots]]).size:
            raise ValueError(f"Shared slot {unwritten[0]} was never written; store to it first.")
        _widen(self._readers, slots, warps)
        self._report(self._writers, slots, warps, "reads", "may not have written yet")
        loaded = np.zeros((*self._block.batch, *active.shape), self._values.dtype)
        loaded[..., active] = self._values[..., slots]
        return loaded

    def __repr__(self) -> str:
        return f"<shared memory: {len(self._written)} slots of {self._values.dtype}>"

    def _synchronize(self) -> None:
        """For each slot, the lowest and the highest warp to touch it since the last barrier."""
        nobody = np.tile([[self._block.warps], [-1]], len(self._written))
        self._readers, self._writers = nobody, nobody.copy()

    def _access(self, op: Operation, addresses: ArrayLike) -> tuple[Array, Indices, Indices]:
        """Record an access; return which lanes take part, and the slot and the warp of each."""
        by_warp = self._block._by_warp("addresses", addresses)
        size = len(self._written)
        if by_warp.dtype.kind not in "iu" or ((by_warp < INACTIVE) | (by_warp >= size)).any():
            raise ValueError(
                f"addresses run from {by_warp.min()} to {by_warp.max()}; "
                f"use integers from 0 to {size - 1}, or -1 to mask a lane."
            )
        active = by_warp != INACTIVE
        self._block._record(op, int(active.any(axis=-1).sum()) * math.prod(self._block.batch))
        return active.reshape(np.shape(addresses)), by_warp[active], active.nonzero()[-2]

    def _report(self, span: Indices, slots: Indices, warps: Indices, act: str, risk: str) -> None:
        lowest, highest = span[:, slots]
        if (clash := np.flatnonzero((lowest < warps) | (highest > warps))).size:
            at = clash[0]
            other = lowest[at] if lowest[at] < warps[at] else highest[at]
            race = (
                f"warp {warps[at]} {act} shared slot {slots[at]}, which warp {other} {risk}; "
                "put a barrier between them"
            )
            if not self._block.trace.races:
                tell_report("lanes", checks=1, failures=[Remark("race", race)])
            self._block.trace.races.append(race)


def mark_simulated() -> None:
    mark_untimed("it runs on a simulated warp")


def _widen(span: Indices, slots: Indices, warps: Indices) -> None:
    np.minimum.at(span[0], slots, warps)
    np.maximum.at(span[1], slots, warps)
