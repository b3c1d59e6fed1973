"""Why an access is no wider, in the kernel's own names, and what would widen it."""

import re
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from workbench.emulator.counts.placement import steering_operands
from workbench.emulator.ir.axes import Facts
from workbench.emulator.ir.graph import Graph
from workbench.lanes.shapes import counted
from workbench.profiling.gpu.accesses import FEW_ELEMENTS, Access
from workbench.profiling.gpu.costs import Costs
from workbench.profiling.gpu.culprits import (
    Suspect,
    as_constant,
    broken_by,
    culprits_of,
    listed,
    spelled,
)
from workbench.triton_support.recompiling import Change, Hint

_OTHERS = {
    "atomic": "the target has no wider atomic of this kind",
    "inline assembly": "its inline assembly says so",
}


class Cause(NamedTuple):
    text: str
    """It goes on from "because"."""
    remedy: str = ""
    change: Change | None = None
    """It tries the remedy."""
    trial: str = "Compiled so"


def cause_of(access: Access, costs: Costs) -> Cause | None:
    """Return None for an access at full width."""
    if access.limited_by in _OTHERS:
        return Cause(_OTHERS[access.limited_by])
    if access.limited_by == "layout":
        return Cause(_borrowed_layout(access))
    if access.limited_by == FEW_ELEMENTS:
        return _few_elements(access, costs)
    if access.bits in (None, 128):
        return None
    culprits, true = culprits_of(access, costs), min(*access.truth, access.room)
    for name in (x.name for x in culprits if x.name):
        if hasattr(costs.launch.variables[name], "block_shape"):
            text = f"{costs.target.name} has no TMA, and {name}'s strides are not compiled in"
            return Cause(text, "Make the descriptor in the kernel, or pass pointers and strides.")
    text = spelled(culprits) or broken_by(access, costs)
    if true > access.placement.vector:
        return _unproved(access, costs, culprits, text, true)
    if access.truth.contiguity <= access.placement.vector:
        return Cause(broken_by(access, costs))
    if not culprits and access.limited_by == "mask":
        plainer = "apply the rest with tl.where" if access.name == "load" else "store whole vectors"
        return Cause(text, f"Mask only what would leave the tensor, and {plainer}.")
    return _unaligned(access, culprits, text)


def _borrowed_layout(access: Access) -> str:
    """The compiler has saved a conversion, at the price of a narrower access."""
    run, layout = access.placement.run, access.placement.layout
    if access.placement.vector < run:
        copies = access.compiled.copies.get((False, access.op.inlined_at), [])
        if any("to_local" in op.name for op in copies):
            return "it is copied straight into shared memory, whose layout has shorter runs"
        return "the compiler has split it, for a reason that is not known"
    owner = "a dot's operand" if "dot_op" in layout else "another tile"
    owner = (
        "a dot's result"
        if owner == "another tile" and re.search("mma|mfma|linear", layout)
        else owner
    )
    return (
        f"it takes the layout of {owner}, which gives a thread {counted(run, 'adjacent element')}"
    )


def _few_elements(access: Access, costs: Costs) -> Cause:
    size, threads, warps = access.site.size, costs.launch.threads, costs.kernel.options.num_warps
    if not access.site.tile:
        return Cause("it is of one element")
    if 2 * size < costs.largest_tile:  # Its size follows from another tile's.
        return Cause(f"its tile has {size:,} elements for {threads} threads")
    if access.site.tile[access.axis] == access.room < size // threads:
        return Cause(f"its tile is only {access.room} wide", "Use a wider tile.")
    fewer = max(size // access.widest // costs.target.warp_size, 1)
    text = f"its tile has {size:,} elements for {threads} threads"
    remedy = f"Use a tile of {threads * access.widest:,} elements"
    if fewer >= warps or size <= costs.target.warp_size:
        return Cause(text, f"{remedy}.")
    change = Change(options=(("num_warps", fewer),))
    return Cause(text, f"{remedy}, or fewer warps.", change, f"Compiled with num_warps={fewer}")


def _unproved(access: Access, costs: Costs, culprits: list[Suspect], text: str, true: int) -> Cause:
    """The real addresses allow more than was proved."""
    holds = "Its addresses allow" if access.is_certain else "The addresses that were seen allow"
    bits = 8 * min(access.truth) * access.site.width
    opening = f"{holds} {bits} bits, which the compiler cannot prove."
    if costs.counted.unknown and not all(x.name for x in culprits):
        opening = "The values that its addresses depend on were not given."
    known = {x.value: partial(as_constant, x.number) for x in culprits if x.name and x.number}
    if known and min(access.compiled.limits(access.site, access.axis, known)) >= true:
        constants = tuple((x.name, x.number) for x in culprits if x.name and x.number)
        names = listed([name for name, _ in constants])
        remedies = [f"Declare {names} tl.constexpr"]
        if all(number % true == 0 for _, number in constants):
            name = constants[0][0]
            remedies.append(f"write {name} // {true} * {true}, if that never changes it")
        remedies += ["mask only the last block"] * (access.limited_by == "mask")
        remedy = f"{opening} {'; or '.join(remedies)}."
        return Cause(text, remedy, Change(constants=constants), f"Compiled with {names} constant")

    remedy, hints = _on_culprit(access, costs, culprits, true) or _on_operands(access, costs, true)
    return Cause(text, f"{opening} {remedy}", Change(hints=tuple(hints)))


def _on_culprit(
    access: Access, costs: Costs, culprits: list[Suspect], true: int
) -> tuple[str, list[Hint]] | None:
    """A hint on the one number that is not known, such as a loaded offset."""
    op = costs.graph.makers.get(culprits[0].value) if len(culprits) == 1 else None
    if op is None or culprits[0].number is not None or op.name == "tt.get_program_id":
        return None
    for factor in (2, 4, 8, 16):
        supposed = {culprits[0].value: partial(Facts.aligned, factor=factor)}
        if min(access.compiled.limits(access.site, access.axis, supposed)) >= true:
            sizes = (factor,) * max(len(op.result_types[0].shape), 1)
            call = f"tl.multiple_of(…, {list(sizes) if sizes[1:] else factor})"
            hints = list(_hints(costs.graph, culprits[0].value, "tt.divisibility", sizes))
            return f"If that value is a multiple of {factor} for all inputs, say so: {call}.", hints
    return None


def _on_operands(access: Access, costs: Costs, true: int) -> tuple[str, list[Hint]]:
    """Hints on the addresses and the mask. AMD's compiler keeps those on offsets only."""
    (value, *masks), graph = steering_operands(access.op), costs.graph
    name, multiple = "pointers", true * access.site.width
    if (op := graph.makers.get(value)) and op.name == "tt.addptr":
        base = access.compiled.facts[op.operands[0]].axes[access.axis]
        if base.constancy >= true and base.divisibility >= multiple:
            value, name, multiple = op.operands[1], "offsets", true
    proved, hints = access.compiled.limits(access.site, access.axis), list[Hint]()

    def hinted(function: str, attribute: str, operand: str, on: int, size: int) -> str:
        sizes = [size if axis == access.axis else 1 for axis in range(len(access.site.tile))]
        hints.extend(_hints(graph, on, f"tt.{attribute}", tuple(sizes)))
        return f"tl.{function}({operand}, {sizes if sizes[1:] else size})"

    calls = []
    if min(proved.contiguity, proved.alignment) < true:
        calls.append(hinted("multiple_of", "divisibility", name, value, multiple))
    if proved.contiguity < true:
        calls.append(hinted("max_contiguous", "contiguity", calls.pop(), value, true))
    if masks and proved.mask < true:
        calls.append(hinted("max_constancy", "constancy", "mask", masks[0], true))
    return f"If that holds for all inputs, say so: {listed(calls)}.", hints


def _unaligned(access: Access, culprits: list[Suspect], text: str) -> Cause:
    """The elements are adjacent, but their runs start or end inside a vector."""
    numbers = [x for x in culprits if x.number is not None and abs(x.number) > 1]
    pad = listed(
        [f"{x.name or x.number} to {x.number + -x.number % 16}" for x in numbers if x.number]
    )
    if access.truth.alignment > access.placement.vector:
        peel = "peel the last block: only it needs the mask"
    elif pad:  # AMD's compiler would drop a hint on the pointers.
        peel = (
            f"peel: round the first offset up and the end down, as in end // {access.widest} * "
            f"{access.widest}, and move the few elements outside them apart"
        )
    else:
        peel = (
            "peel: take the elements before the first 16-byte boundary and after the last apart, "
            "and the rest with no mask and with tl.multiple_of(pointers, 16)"
        )
    remedy = f"Pad {pad}, or {peel}." if pad else f"Align the data to 16 bytes, or {peel}."
    names = tuple(x.name for x in culprits if x.name)
    if not names:
        return Cause(text, remedy)
    were = "were a multiple" if len(names) == 1 else "were multiples"
    return Cause(text, remedy, Change(names), f"Compiled as if {listed(names)} {were} of 16")


def _hints(graph: Graph, value: int, attribute: str, sizes: tuple[int, ...]) -> Iterator[Hint]:
    """What a loop carries takes its hint where it is computed."""
    for each in graph.behind([value], lambda _: True):
        if op := graph.makers.get(each):
            yield Hint(op.name, graph.module.named(op.name).index(op), attribute, sizes)
