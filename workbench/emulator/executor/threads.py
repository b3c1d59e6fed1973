"""Read from the compiled code which warp makes each access, and where the barriers are.

The emulator runs TTIR, which has neither. TTGIR has each access's layout, and the LLVM IR has every
barrier, also those that reductions and layout conversions need. All three stages keep an
operation's place in the source, and that matches them up.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import takewhile

import numpy as np

from workbench.emulator.executor.barriers import ACCESS, EXCHANGES, Barriers
from workbench.emulator.executor.dataflow import reachable
from workbench.emulator.ir import Module, Operation
from workbench.emulator.ir.layouts import layout_of
from workbench.emulator.ir.stages import read
from workbench.emulator.ir.values import Array
from workbench.emulator.memory.prefetches import Prefetch
from workbench.emulator.memory.sites import Site
from workbench.emulator.memory.threads import Threads
from workbench.emulator.native.races import SEVERAL, UNKNOWN
from workbench.triton_support.specialization import Specialization

_LOADS = re.compile(r"load|copy_global_to_local")
_MIXES_WARPS = re.compile(r"to_local|local_alloc|local_store|dot|cf\.cond_br|tt\.call")


def read_threads(source: Specialization, ours: Module, sites: list[Site]) -> Threads:
    module = read(source, "ttgir")
    barriers = Barriers(module, source.compiled.asm["llir"])
    # With warp specialization, a layout's warps are not the program's.
    copies = {} if module.named("ttg.warp_specialize") else _match(sites, module)
    owners = _Owners(module, barriers, source.options.num_warps, _scalar_stores(ours))
    warps = {
        site: reduce(_either, (owners.of(op, site) for op in ops)) for site, ops in copies.items()
    }
    is_separated = np.zeros((len(sites) + 1, len(sites)), bool)
    for later, ops in copies.items():
        fenced = reduce(int.__or__, map(barriers.fenced_before, ops))
        fenced &= ~barriers.unfenced_before(
            ops[0]
        )  # A pipelined load is first made before its loop.
        for earlier, theirs in copies.items():
            is_separated[earlier.index, later.index] = fenced & barriers.bits(theirs) != 0
    waiting = {op.inlined_at for op in module.named(*EXCHANGES) if op in barriers}
    waits = {op for op in ours.named(*EXCHANGES) if op.inlined_at in waiting}
    return Threads(warps, is_separated, waits, list(_prefetches(module, copies)))


def _scalar_stores(module: Module) -> set[object]:
    """The places of the stores that mask a tile of one address, as Inductor writes a scalar."""
    splats = {op.results[0] for op in module.named("tt.splat")}
    stores = [op for op in module.named("tt.store") if op.operands[0] in splats]
    return {op.inlined_at for op in stores if len(op.operands) > 2}


def _prefetches(module: Module, copies: dict[Site, list[Operation]]) -> Iterator[Prefetch]:
    """A pipelined load has a copy before its loop for each iteration that it runs ahead."""
    for loop in module.named("scf.for"):
        order = {op: position for position, op in enumerate(loop.walk())}
        inside = [site for site, ops in copies.items() if not order.keys().isdisjoint(ops)]
        for load in (site for site in inside if not site.writes):
            early = list(takewhile(lambda op: op not in order, copies[load]))  # noqa: B023
            own = order[copies[load][len(early)]]
            for store in (site for site in inside if site.writes and early):
                follows = any(order.get(op, 0) > own for op in copies[store])
                if iterations := len(early) - (not follows and load.index < store.index):
                    yield Prefetch(load, store, iterations)


def _match(sites: list[Site], module: Module) -> dict[Site, list[Operation]]:
    """Unrolling gives several sites one place, and pipelining gives one site several copies."""
    ours, theirs = defaultdict(list), defaultdict(list)
    for site in sites:
        ours[site.op.inlined_at, site.writes].append(site)
    for op in module.operations:
        if ACCESS.search(op.name):
            theirs[op.inlined_at, not _LOADS.search(op.name)].append(op)
    copies = {}
    for key, alike in ours.items():
        for position, site in enumerate(alike if theirs[key] else ()):
            copies[site] = (
                [theirs[key][position]] if len(alike) == len(theirs[key]) else theirs[key]
            )
    return copies


def _either(one: Array, other: Array) -> Array:
    differing = np.where((one == UNKNOWN) | (other == UNKNOWN), UNKNOWN, SEVERAL)
    return np.where(one == other, one, differing).astype(np.int32)


class _Owners:
    """Several warps may hold copies of an element. The first one stores it, and all load it."""

    def __init__(
        self, module: Module, barriers: Barriers, warps: int, scalar_stores: set[object]
    ) -> None:
        self._module, self._barriers, self._warps = module, barriers, warps
        self._scalar_stores = scalar_stores
        self._users: dict[int, list[Operation]] = defaultdict(list)
        self._flows: dict[int, list[int]] = defaultdict(list)
        for op in module.operations:
            self._note(op)

    def of(self, op: Operation, site: Site) -> Array:
        holders = self._holders(op)
        if site.by_tma or holders is None or holders.shape[1] != site.size:
            return np.full(site.size, UNKNOWN, np.int32)
        first: Array = holders.argmax(0).astype(np.int32)
        is_shared = holders.sum(0) > 1
        if not site.writes and is_shared.any() and self._copies_are_used(op, set(first.tolist())):
            first[is_shared] = SEVERAL
        return first

    def _holders(self, op: Operation) -> Array | None:
        """Return a table of warps by elements, which is true where that warp holds that element."""
        tile = next((kind for kind in op.operand_types if kind.shape), None)
        if tile is None:
            return None if "tma" in op.name else np.ones((self._warps, 1), bool)
        if (layout := layout_of(tile)) is None:
            return None
        holders = np.zeros((layout.warps, layout.size), bool)
        np.put_along_axis(holders, layout.elements().reshape(layout.warps, -1), True, 1)
        return holders

    def _copies_are_used(self, load: Operation, first_warps: set[int]) -> bool:
        """A stale copy does no harm unless something that it leads to leaves its warp."""
        values = reachable(load.results, self._flows)
        for op in {load, *(op for value in values for op in self._users[value])}:
            is_explicit = "barrier" in op.name
            if _MIXES_WARPS.search(op.name) or (op in self._barriers and not is_explicit):
                return True
            is_store = ACCESS.search(op.name) and not _LOADS.search(op.name)
            if is_store and op.inlined_at not in self._scalar_stores:
                holders = self._holders(op)
                if holders is None or not first_warps.issuperset(holders.argmax(0).tolist()):
                    return True
        return False

    def _note(self, op: Operation) -> None:
        """Record where an operation's operands go. A condition goes to all that it controls."""
        blocks = [region[0] for region in op.regions if region[0].operations]
        yields = [block.operations[-1].operands for block in blocks]
        deciding, carried = op.operands, list[tuple[int, ...]]()
        if op.name == "scf.for":
            deciding, inside = op.operands[:3], blocks[0].parameters[1:]
            carried = [*zip(op.operands[3:], yields[0], inside, op.results, strict=True)]
        elif op.name == "scf.if":
            carried = [*zip(*yields, op.results, strict=True)]
        elif op.name == "scf.while":
            (test, body), deciding = blocks, yields[0][:1]
            carried = [*zip(op.operands, yields[1], test.parameters, strict=True)]
            carried += zip(yields[0][1:], body.parameters, op.results, strict=True)
        for values in carried:
            for position, value in enumerate(values):
                self._flows[value] += values[position + 1 :]
        self._use(deciding, op.walk())

    def _use(self, values: list[int], operations: Iterable[Operation]) -> None:
        for op in operations:
            for value in values:
                self._users[value].append(op)
                self._flows[value] += op.results
