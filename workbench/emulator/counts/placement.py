"""How each access of a kernel lies over its warps' instructions.

The last TTGIR gives an access its layout, and the assembly its width. Both are found by the
access's place in the source, which every stage of the compiler keeps.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np

from workbench import lanes
from workbench.emulator.executor.kernel import prepared
from workbench.emulator.ir import Operation, Type
from workbench.emulator.ir.axes import Facts, Supposed, prove
from workbench.emulator.ir.graph import Graph
from workbench.emulator.ir.layouts import layout_of
from workbench.emulator.ir.stages import read
from workbench.emulator.ir.values import Array
from workbench.emulator.memory.sites import Site
from workbench.emulator.operations import role_of
from workbench.triton_support.assembly import read_instructions
from workbench.triton_support.barriers import Place
from workbench.triton_support.layouts import linear_bases
from workbench.triton_support.specialization import Specialization

WIDEST_BYTES = 16
_MASKS = {"tt.load": 1, "tt.atomic_load": 1, "tt.atomic_cas": 3}  # The others' is the third.
_LOADS = re.compile(r"^tt\.(atomic_|descriptor_)?load|buffer_load|copy_global_to_local|tma_gather")
_WRITES = re.compile(r"^tt\.(store|atomic_(?!load))|buffer_(store|atomic)")


class Placement(NamedTuple):
    elements: Array
    """It is [instructions, lanes, vector]: which of the tile's elements each lane touches."""
    axis: int = 0
    run: int = 1
    """A thread holds so many elements side by side, along `axis`."""
    per_warp: int = 1
    """Each warp has so many of the instructions, one after another."""
    layout: str = ""
    is_bulk: bool = False
    """Whether TMA moves the tile, by one instruction."""

    @property
    def vector(self) -> int:
        return int(self.elements.shape[2])


class Limits(NamedTuple):
    """The elements that an instruction could move, for all that is proved of each."""

    contiguity: int
    alignment: int
    mask: int


class Compiled:
    """What the compiler has made of a kernel's accesses. It does not keep the kernel alive."""

    def __init__(self, source: Specialization) -> None:
        self._module, self.final = prepared(source).module, Graph(read(source, "ttgir"))
        self.widths = emitted_widths(source)
        self.copies = final_accesses(self.final)
        sites = list(prepared(source).sites.values())
        self.placements = {site: self._place(source, site, sites) for site in sites}

    @classmethod
    def of(cls, source: Specialization) -> "Compiled":
        memo = prepared(source).memo
        if "placements" not in memo:
            memo["placements"] = cls(source)
        compiled: Compiled = memo["placements"]
        return compiled

    @cached_property
    def graph(self) -> Graph:
        """Of the module that the emulator runs."""
        return Graph(self._module)

    @cached_property
    def facts(self) -> dict[int, Facts]:
        steering = [x for site in self._accesses for x in steering_operands(site)]
        return prove(self.graph, self.graph.behind(steering))

    def limits(self, site: Site, axis: int, supposed: Supposed | None = None) -> Limits:
        operands, graph = steering_operands(site.op), self.graph
        facts = prove(graph, graph.behind(operands), supposed) if supposed else self.facts
        pointers, *mask = (facts[value].axes[axis] for value in operands)
        alignment = max(pointers.divisibility // site.width, 1)
        return Limits(pointers.contiguity, alignment, mask[0].constancy if mask else WIDEST_BYTES)

    @property
    def _accesses(self) -> list[Operation]:
        return [op for op in self._module.operations if any(role_of(op))]

    def _place(self, source: Specialization, site: Site, sites: list[Site]) -> Placement:
        warps, warp_size = source.options.num_warps, source.target.warp_size
        if site.op.flag("assembly"):  # It has a row a thread.
            rows: Array = np.arange(site.size).reshape(site.tile[0] if site.tile else 1, -1)
            return Placement(rows.reshape(-1, min(len(rows), warp_size), rows.shape[1]))
        if not site.tile:  # Every warp loads it, and one writes it.
            return Placement(np.zeros((1 if site.writes else warps, 1, 1), np.int64))
        if site.by_tma:
            return Placement(np.arange(site.size).reshape(1, 1, -1), is_bulk=True)
        owners = owners_of(tile := self._tile(source, site, sites), source)
        axis, run = _run(owners[0], site.tile)
        emitted = self.widths.get((site.writes, site.op.inlined_at), ())
        possible = {x // site.width for x in emitted if site.width <= x <= run * site.width}
        if len(possible) != 1:  # Several accesses share its place, as in an unrolled loop.
            proved = min(*self.limits(site, axis), run, WIDEST_BYTES // site.width)
            possible = {
                min((x for x in possible if x >= proved), default=max(possible or [proved]))
            }
        (vector,) = possible
        rows = owners.reshape(*owners.shape[:2], -1, vector).swapaxes(1, 2)
        rows = rows.reshape(-1, *rows.shape[2:])
        if site.writes:  # Every warp loads its copy of a small tile, and one of them writes it.
            rows = rows[np.sort(np.unique(rows[:, 0, 0], return_index=True)[1])]
        return Placement(rows, axis, run, owners.shape[2] // vector, str(tile.layout))

    def _tile(self, source: Specialization, site: Site, sites: list[Site]) -> Type:
        key = site.writes, site.op.inlined_at
        twins = [x for x in sites if (x.writes, x.op.inlined_at, x.tile) == (*key, site.tile)]
        tiles = [x for op in self.copies.get(key, ()) for x in _tiles(op, site.tile)]
        if not tiles:  # A later pass has removed it, or has lost its place.
            coalesced = [op for op in read(source, "coalesced").operations if any(role_of(op))]
            plain = [x for x in sites if not x.op.flag("assembly")]
            return coalesced[plain.index(site)].operand_types[0]
        return tiles[twins.index(site) % len(tiles)]


def steering_operands(op: Operation) -> list[int]:
    """An access's pointers, and its mask if it has one."""
    position = _MASKS.get(op.name, 2)
    masks = [x for x in op.operands[position : position + 1] if op.name != "tt.atomic_poll"]
    return [op.operands[0], *masks]


def emitted_widths(source: Specialization) -> dict[tuple[bool, Place], set[int]]:
    """The bytes that a lane moves at each place, by whether it writes."""
    widths = defaultdict(set)
    for each in read_instructions(source.compiled.asm):
        if each.bits:
            widths[each.role == "store", each.source].add(each.bits // 8)
    return dict(widths)


def final_accesses(final: Graph) -> dict[tuple[bool, Place], list[Operation]]:
    """The accesses to global memory at each place. A pipeline has made several of one."""
    copies = defaultdict(list)
    for op in final.module.operations:
        if (writes := bool(_WRITES.search(op.name))) or _LOADS.search(op.name):
            copies[writes, op.inlined_at].append(op)
    return dict(copies)


def layout_in(tile: Type, source: Specialization) -> lanes.Layout:
    """Triton is asked, which is slower, where `wb.lanes` has no model or refuses the shape."""
    with suppress(ValueError):
        if layout := layout_of(tile):
            return layout
    return lanes.linear(tile.shape, *linear_bases(tile.shape, str(tile.layout), source.target))


def owners_of(tile: Type, source: Specialization) -> Array:
    """The elements that each lane of each warp holds, each of them once."""
    layout = layout_in(tile, source)
    elements = layout.elements().reshape(layout.warps, layout.lanes, -1)
    return elements[..., np.sort(np.unique(elements[0, 0], return_index=True)[1])]


def _tiles(op: Operation, shape: tuple[int, ...]) -> Iterator[Type]:
    yield from [x for x in op.operand_types if x.layout and x.shape == shape][:1]


def _run(warp: Array, shape: tuple[int, ...]) -> tuple[int, int]:
    """The axis along which a warp's threads hold neighbours, and how many each holds."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    axes = {stride: axis for axis, stride in enumerate(strides) if shape[axis] > 1}
    held = warp[0]
    if len(held) > 1 and (step := int(held[1])) in axes:
        counts_up = held[: shape[axes[step]]] == step * np.arange(min(len(held), shape[axes[step]]))
        return axes[step], int(np.argmin([*counts_up, False]))
    return next((axes[x] for x in warp[:, 0].tolist() if x in axes), len(shape) - 1), 1
