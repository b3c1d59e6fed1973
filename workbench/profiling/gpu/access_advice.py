"""Advice on accesses to global memory: those that are narrow, and those that are scattered."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from workbench.emulator.counts.placement import emitted_widths
from workbench.emulator.counts.survey import steering_sites
from workbench.emulator.executor.kernel import prepared
from workbench.emulator.memory.traffic import INACTIVE
from workbench.profiling.advice import Advice, Kind
from workbench.profiling.gpu.accesses import FEW_ELEMENTS, Access
from workbench.profiling.gpu.causes import Cause, cause_of
from workbench.profiling.gpu.costs import Costs

_NARROW_BITS = 32  # At 64 bits an access is nearly as good as at 128.
_SHARE_OF_A_CAUSE, _SHARE_OF_A_LINE = 0.15, 0.05
"""What is wasted must be so much of all the accesses' cycles, or it gets no advice."""
_SHORTEST_US = 2  # A launch itself takes about as long.


def on_accesses(costs: Costs, stalls: Mapping[Access, float]) -> Iterator[Advice]:
    """`stalls` are the cycles that loops wait, since these loads are too narrow to pipeline."""
    total = costs.access_cycles
    groups: dict[tuple[Kind, str], list[tuple[Access, Cause]]] = defaultdict(list)
    for access in costs.accesses:
        if access.site.tile and access.wasted_cycles > 0.01 * total and (kind := _kind(access)):
            cause = cause_of(access, costs) or Cause("")
            if kind == "uncoalesced" and access.limited_by == FEW_ELEMENTS:
                cause = Cause(cause.text)  # Wider accesses would be as scattered.
            if kind == "uncoalesced" or cause.remedy:
                groups[kind, cause.text].append((access, cause))
    for (kind, _), members in groups.items():
        members.sort(key=lambda member: -round(member[0].wasted_cycles / total, 2))
        wasted = sum(access.wasted_cycles + stalls.get(access, 0) for access, _ in members)
        if wasted < _SHARE_OF_A_CAUSE * total:
            continue
        (first, cause), *others = members
        describe = _scattered if kind == "uncoalesced" else _narrow
        fact, rest = describe(first, cause)
        message = " ".join(filter(None, (fact, rest, _tried(first, cause, costs))))
        yield costs.advice(kind, first.op.location, message, wasted)
        for access, cause in others:
            if access.wasted_cycles >= _SHARE_OF_A_LINE * total:
                message = f"{describe(access, cause)[0]} See line {first.op.location.line}."
                yield costs.advice(kind, access.op.location, message, access.wasted_cycles)


def on_scalars(costs: Costs) -> Iterator[Advice]:
    """A scalar that steers, such as a loaded index, or an atomic one, may have no other form."""
    steering = steering_sites(prepared(costs.kernel))
    scalars = [
        x
        for x in costs.accesses
        if x.site.size == 1 and x.name != "atomic" and x.site not in steering
    ]
    cycles, bound = sum(x.cycles for x in scalars), costs.bound
    least = max(bound.dram_us, bound.arithmetic_us, _SHORTEST_US) * costs.cycles_a_microsecond
    if cycles > max(least, costs.access_cycles - cycles):
        worst = max(scalars, key=lambda x: x.cycles)
        where = "iteration" if costs.graph.loops_around(worst.op) else "program"
        message = (
            f"The {worst.name} moves one element for all {costs.launch.threads} threads, "
            f"{worst.slots:,} times. Give each {where} a block of elements, with tl.arange."
        )
        yield costs.advice("narrow_access", worst.op.location, message, cycles)


def _kind(access: Access) -> Kind | None:
    if access.is_scattered:
        return "uncoalesced"
    is_narrow = access.bits is not None and access.bits <= _NARROW_BITS
    return "narrow_access" if is_narrow and access.truth.contiguity > 1 else None


def _narrow(access: Access, cause: Cause) -> tuple[str, str]:
    fact = f"The {access.name} moves {access.bits} bits at a time, not 128, because {cause.text}."
    return fact, cause.remedy


def _scattered(access: Access, cause: Cause) -> tuple[str, str]:
    fact = (
        f"The {access.name} is not coalesced: it touches {access.sectors:,} sectors where "
        f"{access.ideal_sectors:,} would do."
    )
    step, width = _lane_step(access), access.site.width
    apart = "scattered" if step is None else f"{abs(step):,} bytes apart"
    if cause.change:
        return fact, f"Neighbouring lanes are {apart}, because {cause.text}. {cause.remedy}"
    if "are loaded" in cause.text:
        remedy = "Sort the indices, or move 32 adjacent bytes or more for each."
    elif step is None or abs(step) <= width * access.placement.vector:
        remedy = "Give the tile 32 adjacent bytes or more along the tensor's contiguous axis."
        return fact, f"Its runs of adjacent elements are shorter than a sector. {remedy}"
    elif abs(step) <= 4 * width * access.placement.run:
        remedy = "Move the adjacent elements together, and use tl.split or tl.join."
    else:
        remedy = (
            "Give the tile an axis that runs along the tensor's contiguous one, as a second axis "
            "if the first must stay."
        )
    because = f", because {cause.text}" * (access.limited_by == "contiguity")
    return fact, f"Neighbouring lanes are {apart}{because}. {remedy}"


def _lane_step(access: Access) -> int | None:
    """The distance between most lanes and the next, if there is one."""
    firsts = access.typical[access.placement.elements[..., 0]]
    steps = np.diff(firsts)[(firsts[:, 1:] != INACTIVE) & (firsts[:, :-1] != INACTIVE)]
    values, counts = np.unique(steps[steps != 0], return_counts=True)
    return int(values[counts.argmax()]) if 2 * counts.max(initial=0) > counts.sum() else None


def _tried(access: Access, cause: Cause, costs: Costs) -> str:
    if not (kernel := cause.change and costs.changed(cause.change)):
        return ""
    widths = emitted_widths(kernel).get((access.site.writes, access.op.inlined_at), {0})
    if (bits := 8 * max(widths)) > (access.bits or 0):
        return f"{cause.trial}, it moves {bits} bits."
    return f"{cause.trial}, it is no wider, so something else holds it too."
