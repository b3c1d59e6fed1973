"""Follow only a launch's addresses, masks and branches, and count what each program touches.

All else is left out, so a product of matrices costs nothing and most kernels need no values. That
is what lets meta tensors of any size be counted.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from workbench.emulator.counts import meeting
from workbench.emulator.counts.placement import steering_operands
from workbench.emulator.executor.dataflow import handovers, reachable
from workbench.emulator.executor.flow import BasicBlock, Function, Step
from workbench.emulator.executor.kernel import Kernel, prepared
from workbench.emulator.executor.run import run
from workbench.emulator.findings import EmulationError, Findings
from workbench.emulator.ir import Operation
from workbench.emulator.ir.values import Array, spread
from workbench.emulator.memory.regions import Memory
from workbench.emulator.memory.sites import Site
from workbench.emulator.memory.state import Batch
from workbench.emulator.memory.traffic import INACTIVE, most_patterns
from workbench.emulator.native.regions import REGION_BITS
from workbench.emulator.options import Options
from workbench.lanes.shapes import SECTOR_BYTES
from workbench.triton_support.launch import Launch

_NOTHING = np.zeros(1, np.int64)
_LEAST_EFFORT = 256  # A smaller tile takes as long to count as this one.


@dataclass
class Touches:
    """What the programs have touched at one site."""

    elements: int = 0
    """Those that no mask has left out."""
    patterns: dict[int, Array] = field(default_factory=dict)
    """One program's addresses, from the sector of its first element. Only the first are kept."""
    counts: Counter[int] = field(default_factory=Counter)
    has_all_patterns: bool = True
    sectors: list[Array] = field(default_factory=list)
    """The numbers of the sectors, with repeats."""
    _sectors_of: dict[int, Array] = field(default_factory=dict)

    def add(self, addresses: Array, mask: Array | None, sharers: int) -> None:
        """Both have a row for each program, or one that all `sharers` have."""
        firsts = addresses[:, 0] // SECTOR_BYTES
        offsets = addresses - (SECTOR_BYTES * firsts)[:, None]
        size = offsets.shape[1]
        self.elements += sharers * int(offsets.size if mask is None else np.count_nonzero(mask))
        keys = (offsets if mask is None else offsets * mask + mask - 1) @ _salts(size)
        rows_of = defaultdict(list)
        for row, key in enumerate(keys.tolist()):
            rows_of[key].append(row)
        for key, rows in rows_of.items():
            active = slice(None) if mask is None else mask[rows[0]]
            if key not in self.patterns and len(self.patterns) < most_patterns(size):
                self.patterns[key] = np.full(size, INACTIVE)
                self.patterns[key][active] = offsets[rows[0]][active]
                self._sectors_of[key] = np.unique(offsets[rows[0]][active] // SECTOR_BYTES)
            if key in self.patterns:
                self.counts[key] += sharers * len(rows)
                sectors = self._sectors_of[key]
            else:
                self.has_all_patterns = False
                sectors = offsets[rows[0]][active] // SECTOR_BYTES
            self.sectors.append((firsts[rows][:, None] + sectors).ravel())

    @property
    def met(self) -> list[tuple[Array, int]]:
        """Each pattern that is kept, and how often it was met."""
        return [(self.patterns[key], count) for key, count in self.counts.items()]


@dataclass
class Survey:
    """Its counts are of the programs that were followed."""

    touches: dict[Site, Touches] = field(default_factory=lambda: defaultdict(Touches))
    """In the order in which they were first reached."""
    arrivals: dict[BasicBlock, list[Array]] = field(default_factory=lambda: defaultdict(list))
    """The programs that have run each basic block, once for each time."""
    programs: int = 0
    effort: int = 0
    """The elements that were looked at."""

    @property
    def visits(self) -> Counter[Operation]:
        visits: Counter[Operation] = Counter()
        for block, arrivals in self.arrivals.items():
            times = sum(map(len, arrivals))
            visits.update({step.op: times for step in block.steps if step.op})
        return visits

    def by_program(self, cost: Callable[[Operation], float]) -> Array:
        """For each program, the sum of the costs of the operations that it ran."""
        programs = {block: np.concatenate(x) for block, x in self.arrivals.items()}
        numbers = np.unique(np.concatenate([_NOTHING, *programs.values()]))
        totals = np.zeros(len(numbers))
        for block, arrived in programs.items():
            each = sum(cost(step.op) for step in block.steps if step.op)
            totals += each * np.bincount(np.searchsorted(numbers, arrived), minlength=len(numbers))
        return totals


def steering_sites(kernel: Kernel) -> list[Site]:
    """The loads and atomics whose results decide an address, a mask or a branch."""
    needed = _needed(kernel)
    return [site for site in kernel.sites.values() if needed.intersection(site.op.results)]


def meeting_sites(kernel: Kernel) -> list[Site]:
    """Those that steer by what other programs write, and that can be followed without values."""
    sources = _sources(kernel)
    sites = meeting.tickets(kernel, sources)
    sites += [site for poll in meeting.polls(kernel, sources) for site in poll.sites]
    return [site for site in steering_sites(kernel) if site in sites]


def survey(
    launch: Launch, memory: Memory, programs: int | None, origins: Mapping[str, int]
) -> Survey:
    """Follow so many `programs`. Unless `memory` is blank, the launch is also run in earnest.

    `origins` gives each argument an address, in a space where allocations do not overlap.
    """
    kernel, found = prepared(launch.kernel), Survey()
    needed, sources = _needed(kernel), _sources(kernel)
    tickets = {x.op for x in meeting.tickets(kernel, sources) if needed.intersection(x.op.results)}

    def touch(site: Site) -> Callable[..., None]:
        def look(batch: Batch, pointers: Array, mask: Array | None = None) -> None:
            mask = None if mask is None or mask.all() else mask
            rows = max(len(pointers), 1 if mask is None else len(mask))
            pointers = spread(pointers, (rows, *site.tile)).reshape(rows, -1)
            mask = None if mask is None else spread(mask, (rows, *site.tile)).reshape(rows, -1)
            # A tile may choose between tensors, but nearly all lie in one.
            regions = memory.locate(pointers[:, :1] if len(site.roots or ()) == 1 else pointers)[0]
            starts = [origins.get(x.name or "", x.address) for x in memory.regions]
            addresses = pointers + (np.array(starts)[regions] - (regions << REGION_BITS))
            found.touches[site].add(addresses, mask, len(batch.programs) // rows)
            found.effort += len(batch.programs) * max(site.size, _LEAST_EFFORT)
            if memory.is_blank:
                memory.needs(site)  # It ends a launch that is too long to follow.

        return look

    def steps(step: Step) -> Iterator[Step]:
        if site := step.op and kernel.sites.get(step.op):
            yield Step(touch(site), steering_operands(site.op), [], effect=True)
        if not memory.is_blank:
            yield step
        elif step.op in tickets:
            yield meeting.take_ticket(step)
        elif needed.intersection(step.results):
            yield Step(step.function, step.operands, step.results, step.effect, step.op)
        else:  # A loop may hand its results on, though nothing looks at them.
            yield from (Step(lambda: _NOTHING, [], [x]) for x in step.results if x in handed_on)

    handed_on = {argument for _, argument in handovers(kernel.function)}
    blocks = kernel.function.rewritten(steps).blocks
    for original, block in zip(kernel.function.blocks, blocks, strict=True):
        block.steps.append(Step(_arrival(found, original), [], [], effect=True))
    for poll in meeting.polls(kernel, sources) if memory.is_blank else ():
        meeting.run_once(poll, blocks)
    options = Options(launch.target, programs=programs, models_adders=False, prints=False)
    if stuck := run(launch, options, memory, Findings(), Function(blocks)).stopped_at:
        raise EmulationError(f"In the programs that were followed, line {stuck.line} never ends.")
    found.programs = min(total := math.prod(launch.grid), programs or total)
    return found


def _arrival(found: Survey, block: BasicBlock) -> Callable[[Batch], None]:
    return lambda batch: found.arrivals[block].append(batch.programs)


def _needed(kernel: Kernel) -> set[int]:
    wanted = [x for site in kernel.sites.values() for x in steering_operands(site.op)]
    for block in kernel.function.blocks:
        wanted += [] if block.condition is None else [block.condition]
        wanted += [x for edge in block.edges if edge.watch for x in edge.watch.values]
    return reachable(wanted, _sources(kernel))


def _sources(kernel: Kernel) -> dict[int, list[int]]:
    sources = defaultdict(list)
    for parameter, argument in handovers(kernel.function):
        sources[parameter].append(argument)
    for step in (step for block in kernel.function.blocks for step in block.steps):
        for result in step.results:
            sources[result] += step.operands
    return sources


@cache
def _salts(size: int) -> Array:
    return np.random.default_rng(0).integers(1, 2**62, size) | 1
