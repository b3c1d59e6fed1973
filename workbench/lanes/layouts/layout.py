"""The owner map: which element each slot of each lane of each warp holds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from workbench.charts.pictured import Pictured
from workbench.lanes.shapes import (
    PADDING,
    Indices,
    Shape,
    ShapeLike,
    as_axis,
    as_count,
    as_counts,
    as_shape,
    check_permutation,
    check_size,
    counted,
    spell,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Holder(NamedTuple):
    warp: int
    lane: int
    slot: int


@dataclass(frozen=True)
class Conversion:
    """The cheapest means that takes one layout to another, and the element that calls for it."""

    needs: Literal["nothing", "register moves", "shuffles", "shared memory"]
    reason: str

    def __repr__(self) -> str:
        return f"Needs {self.needs}: {self.reason}."


class Layout(Pictured):
    """A map from (warp, lane, slot) to an element of a tile of `shape`.

    `elements` is [warps, lanes, slots], or [lanes, slots] for one warp, of row-major indices.
    An element may be held many times (replication) and a slot may hold nothing (padding, -1).
    """

    def __init__(self, shape: ShapeLike, elements: ArrayLike, *, name: str = "layout") -> None:
        self._shape = as_shape("shape", shape)
        self.name = name
        owners = np.asarray(elements)
        if owners.dtype.kind not in "iu":
            raise TypeError(f"elements has dtype {owners.dtype}; pass integer indices.")
        if owners.ndim not in (2, 3):
            raise ValueError(
                f"elements has shape {owners.shape}; pass [warps, lanes, slots] or [lanes, slots]."
            )
        check_size(max(owners.size, self.size))
        if (outside := owners[(owners < PADDING) | (owners >= self.size)]).size:
            raise ValueError(
                f"elements holds {outside[0]}, outside a {spell(self.shape)} tile; "
                f"use 0 to {self.size - 1}, or -1 for padding."
            )
        self._owners: Indices = np.array(owners, dtype=np.int64, ndmin=3, order="C")
        self._owners.flags.writeable = False
        copies = np.bincount(self._owners.ravel() + 1, minlength=self.size + 1)[1:]
        if not copies.all():
            raise ValueError(
                f"No lane holds element {self._coordinates(int(copies.argmin()))} of the "
                f"{spell(self.shape)} tile; a layout must cover its whole shape."
            )
        self._replication = int(copies.max())

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def warps(self) -> int:
        return int(self._owners.shape[0])

    @property
    def lanes(self) -> int:
        """Lanes in one warp."""
        return int(self._owners.shape[1])

    @property
    def slots(self) -> int:
        """Registers in one lane, padding included."""
        return int(self._owners.shape[2])

    @property
    def replication(self) -> int:
        """The most copies that any element has."""
        return self._replication

    @property
    def padding(self) -> int:
        """How many slots hold nothing."""
        return int(np.count_nonzero(self._owners == PADDING))

    def elements(self) -> Indices:
        """Row-major indices as a read-only [warp-major lanes, slots] array; padding is -1."""
        return self._owners.reshape(-1, self.slots)

    def holders(self, *index: int | Sequence[int]) -> list[Holder]:
        """Everyone who holds the element at `index`, which has one coordinate an axis."""
        where = as_counts("index", index[0] if len(index) == 1 else index, least=0)
        if len(where) != len(self.shape) or any(np.greater_equal(where, self.shape)):
            raise ValueError(
                f"index = {where} is not in a {spell(self.shape)} tile; "
                "pass one coordinate an axis, each below that axis's size."
            )
        element = np.ravel_multi_index(where, self.shape)
        return [Holder(*place) for place in np.argwhere(self._owners == element).tolist()]

    def held_by(self, lane: int, *, warp: int = 0) -> list[Shape | None]:
        """The coordinates that a lane holds, slot by slot; None for padding."""
        for name, value, count in (("lane", lane, self.lanes), ("warp", warp, self.warps)):
            if as_count(name, value, least=0) >= count:
                raise ValueError(f"{name} = {value} does not exist; pass 0 to {count - 1}.")
        held = self._owners[warp, lane].tolist()
        return [None if element == PADDING else self._coordinates(element) for element in held]

    def reshape(self, shape: ShapeLike) -> Layout:
        """The same registers seen as a tile of another shape: nothing moves."""
        new_shape = as_shape("shape", shape)
        if math.prod(new_shape) != self.size:
            raise ValueError(
                f"shape = {spell(new_shape)} has {math.prod(new_shape)} elements and this layout "
                f"has {self.size}; a reshape must keep their number."
            )
        return Layout(new_shape, self._owners, name=f"reshaped {self.name}")

    def transpose(self, axes: Sequence[int] | None = None) -> Layout:
        """The same registers seen with the axes permuted (by default reversed): nothing moves."""
        rank = len(self.shape)
        order = tuple(reversed(range(rank))) if axes is None else as_counts("axes", axes, least=0)
        check_permutation("axes", order, rank)
        shape = tuple(self.shape[axis] for axis in order)
        renumbered = np.arange(self.size).reshape(shape).transpose(np.argsort(order).tolist())
        return Layout(shape, self._renumber(renumbered), name=f"transposed {self.name}")

    def sliced(self, axis: int) -> Layout:
        """Who holds what once `axis` has been reduced away: Triton's slice layout."""
        axis = as_axis("axis", axis, len(self.shape))
        shape = self.shape[:axis] + self.shape[axis + 1 :]
        kept = np.expand_dims(np.arange(math.prod(shape)).reshape(shape), axis)
        owners = self._renumber(np.broadcast_to(kept, self.shape))
        return Layout(shape, without_repeated_slots(owners), name=f"sliced {self.name}")

    def conversion_to(self, other: Layout) -> Conversion:
        """What it takes to get from this layout to `other`."""
        check_layout("other", other)
        if (other.shape, other.warps, other.lanes) != (self.shape, self.warps, self.lanes):
            raise ValueError(
                f"other = {other!r} does not match {self!r}; "
                "a conversion keeps the shape, the warps and the lanes."
            )
        wanted = other._owners != PADDING
        if (missing := wanted & ~self._within_reach(other, self.warps)).any():
            return Conversion("shared memory", other._wish(missing, "only other warps hold"))
        if (missing := wanted & ~self._within_reach(other, self.warps * self.lanes)).any():
            return Conversion("shuffles", other._wish(missing, "another lane of its warp holds"))
        common = min(self.slots, other.slots)
        wanted[..., :common] &= self._owners[..., :common] != other._owners[..., :common]
        if wanted.any():
            return Conversion("register moves", other._wish(wanted, "it holds in another slot"))
        return Conversion("nothing", "every element is already in its slot")

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the tile as a grid coloured by lane."""
        from workbench.lanes.drawing.pictures import draw_layout

        return draw_layout(ax, self, self._summary())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Layout):
            return NotImplemented
        return self.shape == other.shape and np.array_equal(self._owners, other._owners)

    def __hash__(self) -> int:
        return hash((self.shape, self._owners.shape, self._owners.tobytes()))

    def __repr__(self) -> str:
        return f"<{self.name} {spell(self.shape)}: {self._summary()}>"

    def _summary(self) -> str:
        facts = [
            f"{counted(self.warps, 'warp')} of {counted(self.lanes, 'lane')}",
            f"{counted(self.slots, 'slot')} a lane",
        ]
        if self.replication > 1:
            facts.append(f"replicated {self.replication} times")
        if self.padding:
            facts.append(f"{counted(self.padding, 'slot')} of padding")
        return ", ".join(facts)

    def _coordinates(self, element: int) -> Shape:
        return tuple(int(index) for index in np.unravel_index(element, self.shape))

    def _renumber(self, new_index: NDArray[Any]) -> Indices:
        return np.where(self._owners == PADDING, PADDING, new_index.ravel()[self._owners])

    def _within_reach(self, other: Layout, groups: int) -> NDArray[np.bool_]:
        """For each slot of `other`: does its own group of lanes hold that element here?"""
        group_base = np.arange(groups)[:, None] * (self.size + 1)
        held = self._owners.reshape(groups, -1) + group_base
        wanted = other._owners.reshape(groups, -1) + group_base
        return np.isin(wanted, held).reshape(other._owners.shape)

    def _wish(self, missing: NDArray[np.bool_], where_it_is: str) -> str:
        warp, lane, slot = np.unravel_index(missing.argmax(), missing.shape)
        element = self._coordinates(self._owners[warp, lane, slot])
        return f"lane {lane} of warp {warp} wants {element} in slot {slot}, which {where_it_is}"


def check_layout(name: str, layout: object) -> None:
    if not isinstance(layout, Layout):
        raise TypeError(
            f"{name} = {layout!r} is not a Layout; build one with wb.lanes.distribute or blocked."
        )


def row_ids(rows: Indices) -> Indices:
    """Number the rows of a 2-D array so that equal rows, and only those, get equal numbers."""
    as_bytes = np.ascontiguousarray(rows).view(f"V{rows.shape[1] * rows.itemsize}")
    return np.unique(as_bytes.ravel(), return_inverse=True)[1]


def without_repeated_slots(owners: Indices) -> Indices:
    """Drop each slot (the last axis) that repeats an earlier one in every lane."""
    ids = row_ids(owners.reshape(-1, owners.shape[-1]).T)
    return owners[..., np.sort(np.unique(ids, return_index=True)[1])]
