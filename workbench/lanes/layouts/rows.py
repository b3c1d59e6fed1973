"""Which rows each lane holds a part of: all that a compiler knows before a reduction runs."""

import functools
from dataclasses import dataclass

import numpy as np

from workbench.lanes.layouts.layout import Layout, row_ids
from workbench.lanes.shapes import PADDING, Indices, check_size


@dataclass(frozen=True)
class RowMap:
    """A lane keeps one partial result for each row that it has a part of. -1 is always "none"."""

    count: int
    rows: Indices
    """[partials, threads]: the row of each partial."""
    groups: Indices
    """[partials, threads]: those with one number add up to a whole row, each element once.

    Where lanes are replicated, each copy of the tile has groups of its own. The first copy's
    numbers are the rows' own.
    """
    members: Indices
    """[turns, partials, threads]: the slots that are folded into each partial, in their order."""


@functools.lru_cache(maxsize=8)
def row_map(layout: Layout) -> RowMap:
    elements = layout.elements()
    count = layout.size // layout.shape[-1]
    copy = _copy_numbers(elements)
    thread, slot = np.nonzero(elements != PADDING)
    element = elements[thread, slot]

    pairs, pair = np.unique(thread * count + element // layout.shape[-1], return_inverse=True)
    pair_thread, pair_row = np.divmod(pairs, count)
    partial = rank_among_equals(pair_thread)
    rows = np.full((partial.max() + 1, len(elements)), PADDING)
    rows[partial, pair_thread] = pair_row

    # An element that one copy still holds twice counts only the first time.
    counts = rank_among_equals(copy[thread] * layout.size + element) == 0
    thread, slot, pair = thread[counts], slot[counts], pair[counts]
    turn = rank_among_equals(pair)
    check_size(int(turn.max() + 1) * rows.size)
    members = np.full((turn.max() + 1, *rows.shape), PADDING)
    members[turn, partial[pair], thread] = slot
    return RowMap(count, rows, np.where(rows == PADDING, PADDING, copy * count + rows), members)


def rank_among_equals(values: Indices) -> Indices:
    """For each value, how many equal ones come before it."""
    order = np.argsort(values, kind="stable")
    ordered = values[order]
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(values)) - np.searchsorted(ordered, ordered)
    return ranks


def _copy_numbers(elements: Indices) -> Indices:
    """Which copy of the tile each thread belongs to: all 0 unless whole copies can be told."""
    twins = row_ids(np.sort(elements, axis=1))
    busy = (elements != PADDING).any(axis=1)
    copies = np.bincount(twins)[twins[busy]]
    return rank_among_equals(twins) if copies.min() == copies.max() else np.zeros_like(twins)
