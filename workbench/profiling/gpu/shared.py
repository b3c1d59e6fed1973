"""A kernel's changes of layout, and its other traffic through shared memory.

The last TTGIR says how many bytes each operation moves. The LLVM IR says in which instructions,
and at which addresses. It may have unrolled a loop, so only its costs for each byte are used.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from workbench.emulator.counts.placement import Compiled, layout_in, owners_of
from workbench.emulator.ir import Operation, Type
from workbench.emulator.ir.graph import Graph
from workbench.lanes.layouts.memory import bank_turns
from workbench.lanes.shapes import PADDING, Indices
from workbench.triton_support.barriers import Place
from workbench.triton_support.shared_memory import SharedAccess, shared_accesses
from workbench.triton_support.specialization import Specialization
from workbench.triton_support.targets import Target

CONVERSION = "convert_layout"
_NAMES = {
    "ttg.convert_layout": CONVERSION,
    "ttg.local_load": "shared_load",
    **dict.fromkeys(("ttg.local_alloc", "ttg.local_store"), "shared_store"),
    "ttg.async_copy_global_to_local": "shared_store",
}


@dataclass
class Cost:
    instructions: float = 0
    turns: float = 0
    conflicts: float = 0
    """The turns beyond one for each group of lanes that the banks serve together."""
    bytes: float = 0
    ways: int = 1
    span: int = 0
    is_known: bool = True

    def add(self, other: "Cost", times: float) -> None:
        for name in ("instructions", "turns", "conflicts", "bytes"):
            setattr(self, name, getattr(self, name) + times * getattr(other, name))
        self.ways, self.span = max(self.ways, other.ways), max(self.span, other.span)
        self.is_known &= other.is_known


@dataclass
class Crossing:
    """One operation of the last TTGIR. Its cost is of the whole launch."""

    name: str
    op: Operation
    tile: Type
    times: float
    cost: Cost
    """It has no bytes if the elements stay in registers, or go by shuffles."""

    @property
    def shared_bytes(self) -> int:
        """A conversion may take its tile through a smaller buffer, a part at a time."""
        if not self.cost.bytes:
            return 0
        is_buffered = self.name == CONVERSION and self.cost.is_known
        return min(self.cost.span, self.tile.bytes) if is_buffered else self.tile.bytes


def crossings(kernel: Specialization, times: Callable[[Operation, Graph], float]) -> list[Crossing]:
    final = Compiled.of(kernel).final
    costs = costs_by_place(kernel)
    found = []
    for op in _without_prologues(final):
        name, total = _NAMES[op.name], Cost()
        stored = [] if name == "shared_load" else op.operand_types[:1]
        loaded = [] if name == "shared_store" else op.result_types[:1]
        tiles = {writes: x[0] for writes, x in ((True, stored), (False, loaded)) if x}
        if not tiles or not (count := times(op, final)):
            continue
        if name == CONVERSION:
            source, result = (layout_in(tile, kernel) for tile in tiles.values())
            if source.conversion_to(result).needs in ("nothing", "register moves"):
                continue
        if all((op.inlined_at, writes) in costs for writes in tiles):
            for writes, tile in tiles.items():
                cost, each = costs[op.inlined_at, writes], _element_bytes(op, tile)
                total.add(cost, count * owners_of(tile, kernel).size * each / cost.bytes)
        elif name != CONVERSION:
            continue
        tile = next(iter(tiles.values()))
        tile = tile._replace(element=str(tile.pointee)) if "copy" in op.name else tile
        found.append(Crossing(name, op, tile, count, total))
    return found


def costs_by_place(kernel: Specialization) -> dict[tuple[Place, bool], Cost]:
    """What one run of the instructions at each place costs a program, by whether they write."""
    groups, target = defaultdict(list), kernel.target
    warps = kernel.options.num_warps
    for each in shared_accesses(kernel.compiled.asm["llir"], warps, target.warp_size):
        groups[each.place, each.writes, each.lane_bytes, each.addresses is None].append(each)
    costs: dict[tuple[Place, bool], Cost] = defaultdict(Cost)
    for (place, writes, _, _), accesses in groups.items():
        costs[place, writes].add(_cost(accesses, warps, target), 1)
    return dict(costs)


def _cost(accesses: list[SharedAccess], warps: int, target: Target) -> Cost:
    count, lane_bytes = len(accesses) * warps, accesses[0].lane_bytes
    known = [each.addresses for each in accesses if each.addresses is not None]
    if not known:
        total = count * target.warp_size * lane_bytes
        return Cost(count, total / (4 * target.shared_banks), 0, total, is_known=False)
    rows: Indices = np.full((len(known), warps, target.warp_size), PADDING)
    for row, addresses in zip(rows, known, strict=True):
        row[:, : addresses.shape[1]] = addresses % (1 << 20)
    rows = rows.reshape(count, -1)
    if lane_bytes == 16 and not accesses[0].writes:
        rows = rows[:, target.lanes_of_wide_reads]
    turns, given = bank_turns(rows, lane_bytes, target.shared_banks), rows[rows != PADDING]
    span = int(np.ptp(given)) + lane_bytes
    conflicts = int((turns - 1).sum())
    return Cost(count, int(turns.sum()), conflicts, given.size * lane_bytes, int(turns.max()), span)


def _element_bytes(op: Operation, tile: Type) -> int:
    return Type((), str(tile.pointee) if "copy" in op.name else tile.element).bytes


def _without_prologues(final: Graph) -> Iterator[Operation]:
    """A pipeline does a loop's first and last iterations outside it, which its count includes."""
    copies = defaultdict(list)
    for op in final.module.named(*_NAMES):
        if op.operands:
            copies[_NAMES[op.name], op.inlined_at, op.operand_types[0].shape].append(op)
    for ops in copies.values():
        deepest = max(len(final.loops_around(op)) for op in ops)
        yield from (op for op in ops if len(final.loops_around(op)) == deepest)
