"""Reduce each row of a layout: in each lane, then by shuffles, then through shared memory."""

from collections.abc import Callable
from typing import Literal, get_args

import numpy as np

from workbench.lanes.drawing.subjects import Stage
from workbench.lanes.layouts.rows import RowMap, rank_among_equals
from workbench.lanes.precision import Array, Precision
from workbench.lanes.shapes import PADDING, Indices
from workbench.lanes.simulator.block import INACTIVE, Block, SharedMemory

Method = Literal["xor", "xor_descending", "down"]
METHODS = get_args(Method)


class Reducer:
    """Reduces the rows of one tile, again and again through the same shared slots."""

    def __init__(
        self, block: Block, rows: RowMap, precision: Precision, method: Method, barrier: bool
    ) -> None:
        self._block, self._rows, self._precision = block, rows, precision
        self._method, self._barrier_before_reuse = method, barrier
        self._slots: SharedMemory | None = None
        self.watch: Callable[[Stage], None] | None = None

    def reduce(self, registers: Array, operation: np.ufunc) -> Array:
        """From [blocks, slots, threads] to [blocks, partials, threads], each its row's result."""
        blocks, _, threads = registers.shape
        # Slot -1, "none", reads this extra register.
        neutral = np.full((blocks, 1, threads), self._neutral(operation), registers.dtype)
        operands = np.concatenate([registers, neutral], axis=1)
        partials = self._fold(operands[:, self._rows.members, np.arange(threads)], operation)
        self._show("in each lane", partials, self._rows.groups, np.full(threads, INACTIVE))

        partials, leaders = self._within_warps(partials, self._rows.groups, operation)
        leading = leaders[leaders != PADDING]
        if len(np.unique(leading)) == len(leading):
            return partials
        return self._through_shared_memory(partials, leaders, operation)

    def _neutral(self, operation: np.ufunc) -> float:
        if operation is np.add:
            return 0
        return -np.inf if self._precision.is_float else self._precision.lowest

    def _fold(self, turns: Array, operation: np.ufunc) -> Array:
        """Combine along axis 1, one after another, as a lane's own loop does."""
        total = turns[:, 0]
        for turn in range(1, turns.shape[1]):
            total = self._precision.apply(operation, total, turns[:, turn])
        return total

    def _within_warps(
        self, partials: Array, groups: Indices, operation: np.ufunc
    ) -> tuple[Array, Indices]:
        """Combine what shuffles can; also return the group of each lane that leads a result."""
        method = self._shuffle_down if self._method == "down" else self._butterfly
        return method(partials, groups, operation)

    def _butterfly(
        self, partials: Array, groups: Indices, operation: np.ufunc
    ) -> tuple[Array, Indices]:
        lanes = self._block.lanes
        thread = np.arange(groups.shape[1])
        offsets = [2**bit for bit in range(lanes.bit_length()) if lanes % 2 ** (bit + 1) == 0]
        crossed = 0
        for offset in offsets[::-1] if self._method == "xor_descending" else offsets:
            theirs = groups[:, thread ^ offset]
            both_hold = (groups != PADDING) & (theirs != PADDING)
            if not both_hold.any() or (groups != theirs)[both_hold].any():
                continue
            received = self._block.shuffle_xor(partials, offset)
            partials = self._precision.apply(operation, partials, received)
            groups = np.maximum(groups, theirs)  # An idle lane joins its partner's row.
            crossed |= offset
            self._show(f"xor {offset}", partials, groups, thread ^ offset)
        return partials, np.where(thread & crossed, PADDING, groups)

    def _shuffle_down(
        self, partials: Array, groups: Indices, operation: np.ufunc
    ) -> tuple[Array, Indices]:
        """Sum each run of evenly spaced lanes into its first, which then tells the others."""
        lanes = self._block.lanes
        thread = np.arange(groups.shape[1])
        lane = thread % lanes
        for stride in (stride for stride in range(1, lanes) if lanes % stride == 0):
            follows = (groups == groups[:, thread - stride]) & (groups != PADDING)
            if (follows := follows & (lane >= stride)).any():
                break
        else:
            return partials, groups
        starts = np.where(follows, 0, thread).reshape(len(groups), -1, stride)
        first = np.maximum.accumulate(starts, axis=1).reshape(groups.shape)

        offset = stride
        while offset <= (thread - first).max():
            in_run = (lane + offset < lanes) & (np.roll(first, -offset, axis=1) == first)
            received = self._block.shuffle_down(partials, offset)
            combined = self._precision.apply(operation, partials, received)
            partials = np.where(in_run, combined, partials)
            sources = np.where(in_run[0], thread + offset, INACTIVE)
            self._show(f"down {offset}", partials, groups, sources)
            offset *= 2
        partials = self._block.shuffle(partials, first % lanes)
        self._show("broadcast", partials, groups, first[0])
        return partials, np.where(follows, PADDING, groups)

    def _through_shared_memory(
        self, partials: Array, leaders: Indices, operation: np.ufunc
    ) -> Array:
        """Leaders write a slot each; warp 0 reduces each row's into its first; all read that."""
        block, rows = self._block, self._rows
        writer, partial = np.nonzero((leaders.T != PADDING) & (rows.count > leaders.T))
        row = leaders[partial, writer]
        parts = np.bincount(row, minlength=rows.count)
        first_slot = np.cumsum(parts) - parts
        addresses = np.full(leaders.shape, INACTIVE)
        addresses[partial, writer] = first_slot[row] + rank_among_equals(row)

        if self._slots is None:
            self._slots = block.shared(len(row), partials.dtype)
        elif self._barrier_before_reuse:
            block.barrier()
        self._slots.store(addresses, partials)
        block.barrier()

        lanes_a_row, groups, gathered = _deal_slots(parts, block.lanes)
        loaded = self._slots.load(gathered)
        loaded[:, gathered == INACTIVE] = self._neutral(operation)
        totals = self._fold(loaded, operation)
        writer_of_slot = np.append(writer[np.argsort(row, kind="stable")], INACTIVE)
        self._show("warp 0 reads", totals, groups, writer_of_slot[gathered[0, 0]])
        totals, leaders = self._within_warps(totals, groups, operation)
        self._slots.store(np.where(leaders == PADDING, INACTIVE, first_slot[leaders]), totals)
        block.barrier()

        holds = rows.rows != PADDING
        results = self._slots.load(np.where(holds, first_slot[rows.rows], INACTIVE))
        sources = np.where(holds[0], rows.rows[0] * lanes_a_row % block.lanes, INACTIVE)
        self._show("all read", results, rows.rows, sources)
        return results

    def _show(self, label: str, partials: Array, groups: Indices, sources: Indices) -> None:
        if self.watch:
            self.watch(Stage(label, partials[0, 0], groups[0] != PADDING, sources))


def _deal_slots(parts: Indices, lanes: int) -> tuple[int, Indices, Indices]:
    """Share out the slots, `parts` of them for each row, among the lanes of one warp.

    Returns the lanes a row, the [passes, lanes] rows and the [turns, passes, lanes] addresses.
    """
    most = int(parts.max())
    lanes_a_row = min(1 << (most - 1).bit_length(), lanes & -lanes)
    passes, turns = -(-len(parts) * lanes_a_row // lanes), -(-most // lanes_a_row)
    row, place = np.divmod(np.arange(passes * lanes).reshape(passes, lanes), lanes_a_row)
    row = np.where(row < len(parts), row, PADDING)
    part = np.arange(turns)[:, None, None] * lanes_a_row + place
    exists = (row != PADDING) & (part < parts[row])
    return lanes_a_row, row, np.where(exists, (np.cumsum(parts) - parts)[row] + part, INACTIVE)
