"""Advice on shared memory: changes of layout, and bank conflicts."""

from collections.abc import Callable, Iterator

from workbench.profiling.advice import Advice
from workbench.profiling.gpu.costs import Costs
from workbench.profiling.gpu.lines import tile_of
from workbench.profiling.gpu.shared import CONVERSION, Crossing, crossings
from workbench.triton_support.recompiling import Change

_CONVERSIONS = 0.25  # Of the cycles of arithmetic. With less, they get no advice.
_CONFLICTS = 0.5  # Of the cycles that the launch needs without them.


def on_conversions(costs: Costs) -> Iterator[Advice]:
    """A transpose must take each element across once, which is half of what it loads and stores."""
    conversions = _conversions(costs.crossings)
    crossed, moved = _crossed(conversions), sum(access.bytes for access in costs.accesses)
    cycles = sum(x.cost.turns + x.cost.instructions for x in conversions)
    if not conversions or crossed < moved or cycles < _CONVERSIONS * costs.arithmetic_cycles():
        return
    worst = max(conversions, key=lambda x: x.cost.turns)
    each = worst.times / costs.counted.programs
    message = (
        f"A {tile_of(worst.tile.shape)} changes its layout through {worst.shared_bytes:,} bytes "
        f"of shared memory, behind a barrier{f', {each:,.0f} times a program' * (each >= 2)}. "
        f"Conversions move {crossed / max(moved, 1):.1f} times the bytes that the launch loads and "
        "stores. Keep tiles that meet in one orientation, and transpose, reshape or reduce once, "
        f"{'after the loop' if each >= 2 else 'in the narrowest dtype'}."
    )
    message += _other_warps(costs, lambda found: _crossed(_conversions(found)), "they move")
    yield costs.advice("layout_conversion", worst.op.location, message, cycles)


def on_bank_conflicts(costs: Costs) -> Iterator[Advice]:
    def conflicts(found: list[Crossing]) -> float:
        return sum(x.cost.conflicts for x in found)

    extra, turns = conflicts(costs.crossings), sum(x.cost.turns for x in costs.crossings)
    least = max(costs.bound.dram_us, costs.bound.arithmetic_us) * costs.cycles_a_microsecond
    if not extra or extra < _CONFLICTS * max(costs.access_cycles + turns - extra, least):
        return
    worst = max(costs.crossings, key=lambda x: x.cost.conflicts)
    if worst.cost.ways <= 2:  # The compiler's own swizzles leave as much.
        return
    verb = {CONVERSION: "changes its layout in", "shared_load": "is read from"}
    message = (
        f"The {tile_of(worst.tile.shape)} {verb.get(worst.name, 'is written to')} shared memory "
        f"with up to {worst.cost.ways} lanes on one bank, which takes "
        f"{worst.cost.conflicts:,.0f} extra turns. {_remedy(costs, worst)}"
    )
    message += _other_warps(costs, conflicts, "the conflicts are")
    yield costs.advice("bank_conflicts", worst.op.location, message, extra)


def _remedy(costs: Costs, worst: Crossing) -> str:
    if worst.name == CONVERSION:
        return "Try another shape of tile, or convert it in a dtype of 32 bits."
    layouts = [str(x.tile.layout) for x in costs.crossings if x.op.location == worst.op.location]
    if any("dot_op" in x and "parent = #ttg.blocked" in x for x in layouts):
        return (
            "A dot that does not use the matrix units gets no swizzle. Use them, as with "
            'input_precision="tf32x3", or make its second operand contiguous along N.'
        )
    if worst.name == "shared_load" and "dot_op" not in str(worst.tile.layout):
        return "The pipeline stages it with no swizzle. Load it in the orientation that is used."
    return "The matrix units want both operands contiguous along K. Lay this one out so."


def _other_warps(costs: Costs, measure: Callable[[list[Crossing]], float], what: str) -> str:
    """The count of warps decides the layouts, so another may do away with the cost."""
    warps, now = costs.kernel.options.num_warps, measure(costs.crossings)
    for other in filter(None, (warps // 2, warps * 2)):
        kernel = costs.changed(Change(options=(("num_warps", other),)))
        if kernel and kernel.usage[1] <= costs.kernel.usage[1]:
            share = measure(crossings(kernel, costs.times)) / now
            if share < 0.5:
                return f" Compiled with num_warps={other}, {what} {1 - share:.0%} less."
    return ""


def _conversions(found: list[Crossing]) -> list[Crossing]:
    return [x for x in found if x.name == CONVERSION and x.cost.bytes]


def _crossed(conversions: list[Crossing]) -> float:
    return sum(x.times * x.tile.bytes for x in conversions)
