"""All that one launch costs, operation by operation."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cached_property

from workbench.emulator.counts.bounds import Bound, arithmetic_us, bound
from workbench.emulator.counts.placement import Compiled
from workbench.emulator.ir import Location, Operation
from workbench.emulator.ir.graph import Graph
from workbench.emulator.ir.layouts import fields_of
from workbench.emulator.operations import flops_of
from workbench.profiling.advice import Advice, Kind
from workbench.profiling.gpu.accesses import Access
from workbench.profiling.gpu.counting import Counted
from workbench.profiling.gpu.shared import Crossing, crossings
from workbench.triton_support.barriers import Place
from workbench.triton_support.recompiling import Change, recompiled
from workbench.triton_support.specialization import Specialization

DOTS = ("tt.dot", "tt.dot_scaled")


class Costs:
    """Cycles are those of all multiprocessors together."""

    def __init__(self, counted: Counted) -> None:
        self.counted, self.launch, self.visits = counted, counted.launch, counted.visits
        self.kernel, self.target = counted.launch.kernel, counted.launch.target
        self.compiled = Compiled.of(self.kernel)
        self.graph = self.compiled.graph
        sites = sorted(counted.survey.touches, key=lambda site: site.index)
        self.accesses = [Access(counted, site) for site in sites]
        self._each = {op: flops_of(op, self.kernel) for op in self.visits}
        self._changed: dict[Change, Specialization | None] = {}

    @cached_property
    def flops(self) -> dict[Operation, Counter[str]]:
        """Of each operation that has any, by unit."""
        return {
            op: Counter({unit: x * self.visits[op] for unit, x in self._each[op].items()})
            for op in self.graph.module.operations
            if self.visits[op] and +self._each[op]
        }

    @cached_property
    def crossings(self) -> list[Crossing]:
        return crossings(self.kernel, self.times)

    @cached_property
    def bound(self) -> Bound:
        flops = sum(self.flops.values(), Counter[str]())
        unit = max(flops, key=lambda x: arithmetic_us(self.target, {x: flops[x]}), default="")
        # Without arithmetic, the count of operations still tells whether programs are alike.
        work = self.counted.survey.by_program(lambda op: self._each[op][unit] if unit else 1)
        sectors = sum(access.sectors for access in self.accesses)
        programs, dram_bytes = self.counted.programs, self.counted.dram_bytes
        return bound(self.target, programs, dram_bytes, flops, sectors, work)

    def arithmetic_cycles(self, operations: Iterable[Operation] | None = None) -> float:
        chosen = self.flops if operations is None else self.flops.keys() & set(operations)
        flops = sum((self.flops[op] for op in chosen), Counter[str]())
        return arithmetic_us(self.target, flops) * self.cycles_a_microsecond

    @property
    def cycles_a_microsecond(self) -> int:
        return self.target.clock_mhz * self.target.multiprocessors

    @property
    def access_cycles(self) -> float:
        return sum(access.cycles for access in self.accesses)

    @cached_property
    def largest_tile(self) -> int:
        return max((x.size for op in self.visits for x in op.operand_types), default=1)

    @property
    def busy(self) -> int:
        """The multiprocessors that get a program."""
        return min(self.counted.programs, self.target.multiprocessors)

    def advice(self, kind: Kind, location: Location, message: str, cycles: float) -> Advice:
        microseconds = cycles / self.busy / self.target.clock_mhz
        return Advice(kind, self.kernel.name, *location, message, microseconds)

    def changed(self, change: Change) -> Specialization | None:
        """The kernel compiled again, if it then compiles and fits the target."""
        if change not in self._changed:
            kernel = recompiled(self.launch, change)
            self._changed[change] = kernel if kernel and kernel.occupancy.programs else None
        return self._changed[change]

    def iterations(self, loop: Operation) -> int:
        return max((self.visits[op] for op in loop.regions[-1][0].operations), default=0)

    def times(self, op: Operation, final: Graph) -> float:
        """How often an operation of the last TTGIR runs. It may have been moved out of a loop."""
        loops = [each.inlined_at for each in final.loops_around(op)]
        before = [x for x in self._by_place[op.inlined_at] if x in self.visits]
        for twin in before:
            if [each.inlined_at for each in self.graph.loops_around(twin)] == loops:
                return self.visits[twin]
        if not loops:
            return self.counted.programs
        around = [self.iterations(x) for x in self._by_place[loops[-1]] if x.regions]
        return max(around or [self.visits[x] for x in before], default=0)

    def instructions(self, op: Operation) -> int | None:
        """The instructions that warps issue for arithmetic, at one for each element or fragment."""
        if op.name not in DOTS:
            size = max(x.size for x in (*op.operand_types, *op.result_types))
            return self.visits[op] * math.ceil(size / self.target.warp_size)
        final = (x for x in self.compiled.final.module.operations if x.inlined_at == op.inlined_at)
        dot = next((x for x in final if re.search(r"[._]dot(_scaled)?$", x.name)), None)
        if dot is None:  # The tensor memory's instructions are issued by one thread.
            return None
        shape = fields_of(dot.result_types[0]).get("instrShape", [self.target.warp_size])
        depth = 32 * dot.operand_types[0].size // dot.operand_types[0].bytes
        each = math.prod(shape) * (depth if len(shape) == 2 else 1)
        return self.flops[op].total() // (2 * each)

    def feeding(self, dot: Operation) -> list[Access]:
        """The loads whose tiles become a dot's two operands."""
        behind = self.graph.behind(dot.operands[:2], lambda op: op.name in ("tt.load", *DOTS))
        sizes = {x.size for x in dot.operand_types[:2]}
        return [x for x in self.accesses if x.site.size in sizes and {*x.op.results} & {*behind}]

    def beside(self, dot: Operation) -> list[Access]:
        """The accesses whose masks tell how much of a dot is wanted."""
        stores = [x for x in self.accesses if x.site.writes]
        return self.feeding(dot) + [
            each
            for each in stores
            if each.site.tile == dot.result_types[0].shape
            and dot.results[0] in self.graph.behind(each.op.operands[1:2])
        ]

    @cached_property
    def _by_place(self) -> dict[Place, list[Operation]]:
        found = defaultdict(list)
        for op in self.graph.module.operations:
            found[op.inlined_at].append(op)
        return found
