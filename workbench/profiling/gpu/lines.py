"""A launch's rows of `Profile.lines`, and the remarks that stand beside its source."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from workbench.emulator.ir import Location, Operation
from workbench.lanes.shapes import counted, spell
from workbench.profiling.gpu.accesses import FULL, Access
from workbench.profiling.gpu.causes import cause_of
from workbench.profiling.gpu.costs import DOTS, Costs
from workbench.profiling.gpu.loop_advice import Loop
from workbench.profiling.gpu.shared import Crossing
from workbench.profiling.source_view import Remark, source_of

_ARITHMETIC = {**dict.fromkeys(DOTS, "dot"), "tt.reduce": "reduce", "tt.scan": "scan"}
_SUMMED = ("executed", "sectors", "ideal_sectors", "bank_conflicts", "flops", "bytes")


@dataclass
class Line:
    """Operations of one kind that come from one line, by one chain of calls."""

    location: Location
    callers: tuple[Location, ...]
    op: str
    vector_bits: int | None = None
    limited_by: str | None = None
    cause: str | None = None
    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_SUMMED, 0))
    shared_bytes: int = 0
    ways: int | None = 1
    """The most lanes on one bank. It is None if the addresses depend on data."""
    slots: float = 0
    masked: float = 0

    def add(self, slots: float = 0, masked_share: float = 0, **counts: float) -> None:
        self.slots, self.masked = self.slots + slots, self.masked + slots * masked_share
        for name, count in counts.items():
            self.counts[name] += round(count)

    @property
    def masked_share(self) -> float:
        return self.masked / self.slots if self.slots else 0.0

    def row(self, kernel: str, times: int) -> dict[str, Any]:
        return {
            **{"kernel": kernel, "line": self.location.line, "source": source_of(*self.location)},
            **{"op": self.op, "vector_bits": self.vector_bits, "limited_by": self.limited_by},
            **{name: times * count for name, count in self.counts.items()},
            **{"shared_bytes": self.shared_bytes, "masked_share": self.masked_share},
            "cause": self.cause,
            "file": self.location.file,
            "called_from": self.callers[-1].line if self.callers else None,
        }

    def text(self, times: int) -> str:
        counts = {name: times * count for name, count in self.counts.items()}
        facts = [f"{brief(counts['executed'])} instructions"] * bool(counts["executed"])
        if self.limited_by:
            width = f"{self.vector_bits} bits" if self.vector_bits else "by TMA"
            is_narrow = self.vector_bits and self.limited_by != FULL
            facts.insert(0, f"{width}, limited by {self.limited_by}" if is_narrow else width)
            ideal = counts["ideal_sectors"]
            more = f" for {brief(ideal)}" * (counts["sectors"] > ideal)
            facts.append(f"{brief(counts['sectors'])} sectors{more}")
        elif counts["flops"]:
            facts.append(f"{brief(counts['flops'])} flops")
        elif not self.shared_bytes:
            facts.append("by shuffles")
        else:
            facts.insert(0, f"{self.shared_bytes:,} bytes of shared memory")
            conflicts = f"{brief(counts['bank_conflicts'])} bank conflicts, up to {self.ways}-way"
            known = conflicts if counts["bank_conflicts"] else "no bank conflicts"
            facts.append(known if self.ways else "bank conflicts not known")
        facts += [f"{self.masked_share:.0%} masked"] * (self.masked_share >= 0.005)
        return f"{self.op}: {'; '.join(facts)}"


def lines_of(costs: Costs) -> list[Line]:
    lines: dict[object, Line] = {}

    def line(op: Operation, name: str, *facts: Any) -> Line:
        key = op.location, op.callers, name, *facts
        return lines.setdefault(key, Line(op.location, op.callers, name, *facts))

    for access in costs.accesses:
        cause = cause_of(access, costs)
        own = line(access.op, access.name, access.bits, access.limited_by, cause and cause.text)
        _add_access(own, access)
    for crossing in costs.crossings:
        _add_crossing(line(crossing.op, crossing.name), crossing)
    for op, flops in costs.flops.items():
        beside = costs.beside(op) if op.name in DOTS else []
        masked = max((x.masked_share for x in beside), default=0)
        line(op, _ARITHMETIC.get(op.name, "arithmetic")).add(
            flops.total(), masked, flops=flops.total(), executed=costs.instructions(op) or 0
        )
    return sorted(lines.values(), key=lambda x: [y.line for y in (*x.callers[::-1], x.location)])


def _add_access(line: Line, access: Access) -> None:
    line.add(access.slots, access.masked_share, executed=access.executed, sectors=access.sectors)
    directions = access.site.reads + access.site.writes
    line.add(ideal_sectors=access.ideal_sectors, bytes=access.bytes * directions)


def _add_crossing(line: Line, crossing: Crossing) -> None:
    cost = crossing.cost
    line.add(executed=cost.instructions, bank_conflicts=cost.conflicts)
    line.shared_bytes = max(line.shared_bytes, crossing.shared_bytes)
    line.ways = max(line.ways, cost.ways) if line.ways and cost.is_known else None


def remarks(
    lines: list[Line], loops: list[Loop], slow: Collection[Location], times: int
) -> Iterator[Remark]:
    """Each line's costs. A line that calls a function also says what the call costs in all."""
    calls: dict[Location, list[Line]] = defaultdict(list)
    for line in lines:
        for caller in line.callers[::-1]:
            calls[caller].append(line)
    for caller, inner in calls.items():
        totals = {x: times * sum(line.counts[x] for line in inner) for x in ("sectors", "flops")}
        facts = "; ".join(f"{brief(total)} {name}" for name, total in totals.items() if total)
        is_slow = any(line.location in slow for line in inner)
        yield Remark(*caller, f"inlined: {facts or inner[0].op}", is_slow)
    for loop in loops:
        state = "pipelined" if not loop.waiting else "not pipelined"
        state = "partly pipelined" if 0 < len(loop.waiting) < len(loop.loads) else state
        text = f"loop: {counted(round(loop.iterations), 'iteration')}; {state}"
        yield Remark(*loop.op.location, text, loop.op.location in slow)
    chains = defaultdict(set)
    for line in lines:
        chains[line.location].add(line.callers)
    for line in lines:
        is_shared = line.callers and len(chains[line.location]) > 1
        origin = f" (from line {line.callers[-1].line})" if is_shared else ""
        yield Remark(*line.location, line.text(times) + origin, line.location in slow)


def tile_of(shape: tuple[int, ...]) -> str:
    return f"{spell(shape)} tile" if shape[1:] else f"tile of {math.prod(shape):,}"


def brief(count: float) -> str:
    """A count in full up to a million, and then to three figures."""
    for power, prefix in ((15, "P"), (12, "T"), (9, "G"), (6, "M")):
        if count >= 0.9995 * 10**power:
            return f"{count / 10**power:.3g} {prefix}"
    return f"{count:,.0f}"
