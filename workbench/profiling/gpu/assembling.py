"""Put a function's launches together as one `Profile`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from workbench.codegen import NoLaunchError
from workbench.emulator import EmulationError
from workbench.emulator.ir import Location
from workbench.lanes.shapes import counted
from workbench.profiling.advice import Advice
from workbench.profiling.gpu import access_advice, launch_advice, loop_advice, shared_advice
from workbench.profiling.gpu.costs import Costs
from workbench.profiling.gpu.counting import Counted, count_launches
from workbench.profiling.gpu.lines import lines_of, remarks
from workbench.profiling.gpu.picture import Pictures
from workbench.profiling.result import Profile
from workbench.profiling.source_view import Listing, Remark
from workbench.triton_support.targets import Target

_RESOURCES = {"dram": "DRAM", "cache": "the L1 caches", "waves": "its busiest multiprocessor"}


def profile_launches(call: partial[object], target: Target, programs: int | None) -> Profile:
    if not (found := count_launches(call, target, programs)):
        name = getattr(call.func, "__name__", type(call.func).__name__)
        raise NoLaunchError(
            f"function = {name} launched no Triton kernel; for a Numba function, pass target='cpu'."
        )
    notes = [each for each in found if isinstance(each, str)]
    if len(notes) == len(found):
        raise EmulationError("\n".join(dict.fromkeys(notes)))
    alike: dict[object, list[int]] = {}
    for number, each in enumerate(found):
        if isinstance(each, Counted):
            alike.setdefault(_identity(each), []).append(number)

    rows, listings, pictures = [], [], Pictures()
    bounds: dict[int, dict[str, Any]] = {}
    advice: dict[object, Advice] = {}
    for numbers in alike.values():
        costs, times = Costs(found[numbers[0]]), len(numbers)
        lines, loops, name = lines_of(costs), loop_advice.loops_of(costs), costs.kernel.name
        own = sorted(_advise(costs, loops), key=lambda each: -each.cost)
        for each in own:
            key, cost = (each.kind, each.kernel, each.file, each.line), times * each.cost
            known = advice.get(key, replace(each, cost=0))
            advice[key] = replace(each if cost > known.cost else known, cost=known.cost + cost)
        rows += [line.row(name, times) | {"launch": numbers[0]} for line in lines]
        bounds |= dict.fromkeys(numbers, _bound_row(costs))
        beside = [*remarks(lines, loops, {Location(x.file, x.line) for x in own}, times)]
        marked = {(x.file, x.line) for x in beside}
        beside += [
            Remark(x.file, x.line, x.kind, True) for x in own if (x.file, x.line) not in marked
        ]
        listings.append(Listing(name, list(_summary(costs, times)), beside))
        notes += _notes(costs)
        pictures.add(costs)
    return Profile(
        target.name,
        rows,
        advice.values(),
        listings,
        bounds=[bounds[number] | {"launch": number} for number in sorted(bounds)],
        notes=list(dict.fromkeys(notes)),
        plot_access=pictures.plot,
    )


def _identity(each: Counted) -> object:
    """Launches that agree in this have the same costs, and are shown as one."""
    touches = [(x.elements, *sorted(x.counts.items())) for x in each.survey.touches.values()]
    visits = tuple(each.visits.values())
    return each.launch.kernel, each.launch.grid, each.dram_bytes, visits, *touches


def _advise(costs: Costs, loops: list[loop_advice.Loop]) -> Iterator[Advice]:
    yield from access_advice.on_accesses(costs, loop_advice.stalls(costs, loops))
    yield from access_advice.on_scalars(costs)
    yield from loop_advice.on_loops(costs, loops)
    yield from shared_advice.on_conversions(costs)
    yield from shared_advice.on_bank_conflicts(costs)
    yield from launch_advice.on_filling(costs)
    yield from launch_advice.on_masks(costs)
    yield from launch_advice.on_spills(costs)


def _bound_row(costs: Costs) -> dict[str, Any]:
    bound = costs.bound
    head = {"kernel": costs.kernel.name, "least_us": max(bound), "limited_by": bound.limited_by}
    counts = {"programs": costs.counted.programs, "programs_counted": costs.counted.survey.programs}
    return head | bound._asdict() | counts


def _summary(costs: Costs, times: int) -> Iterator[str]:
    kernel, bound = costs.kernel, costs.bound
    (registers, spilled), occupancy = kernel.usage, kernel.occupancy
    launches = f"{times:,} launches, each of " * (times > 1)
    programs, warps = counted(costs.counted.programs, "program"), kernel.options.num_warps
    spills = f" and {spilled:,} bytes of spills" * bool(spilled)
    yield (
        f"{launches}{programs} of {counted(warps, 'warp')} on {costs.target.multiprocessors} "
        f"multiprocessors; {registers} registers{spills}; a multiprocessor has room for "
        f"{counted(occupancy.programs, 'program')}."
    )
    resource = _RESOURCES.get(bound.limited_by, bound.limited_by)
    least = f"{max(bound):,.0f}" if max(bound) >= 100 else f"{max(bound):.3g}"
    yield f"On an {costs.target.card}, a launch needs at least {least} µs, for {resource}."


def _notes(costs: Costs) -> Iterator[str]:
    each, name = costs.counted, costs.kernel.name
    if each.scale != 1:
        yield (
            f"The counts of {name} are scaled from a sample of {each.survey.programs:,} of its "
            f"{each.programs:,} programs."
        )
    if each.unknown:
        yield (
            f"In {name}, addresses, masks or branches depend on {', '.join(each.unknown)}, whose "
            "values are not known and were taken as 0. Pass real CPU tensors for them, or for the "
            "inputs that they are computed from."
        )
    if each.meets_through:
        yield (
            f"The programs of {name} meet through {', '.join(each.meets_through)}. Here they take "
            "tickets in order, and a loop that polls runs once, so it may cost more than is shown."
        )
    if (tuning := each.launch.tuning) and len(tuning.configs) > 1:
        yield (
            f"{name} is autotuned over {len(tuning.configs):,} configurations. This is the first "
            f"that can launch: {each.launch.config}."
        )
    yield from (f"{name} cannot launch: {reason}." for reason in each.launch.obstacles())
