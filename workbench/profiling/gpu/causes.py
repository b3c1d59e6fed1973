"""Why an access is no wider, in the kernel's own names, and what would widen it.

The proof of its width is run again, as if the numbers that go into its addresses were multiples of
16. Each supposition that is not needed is dropped, and those that remain are the culprits.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from workbench.emulator.counts.placement import steering_operands
from workbench.emulator.ir import Operation
from workbench.emulator.ir.axes import Facts
from workbench.emulator.ir.graph import Graph
from workbench.lanes.shapes import counted
from workbench.profiling.gpu.accesses import FEW_ELEMENTS, Access
from workbench.profiling.gpu.costs import Costs
from workbench.tensors import tensor_behind
from workbench.triton_support.recompiling import Change, Hint

_SYMBOLS = {
    **{"remsi": "%", "remui": "%", "divsi": "//", "divui": "//", "muli": "*", "subi": "-"},
    **{"shli": "<<", "shrsi": ">>", "shrui": ">>", "andi": "&", "ori": "|", "xori": "^"},
    **{"addi": "+", "addptr": "+", "select": "tl.where", "cmpi": "comparison"},
    **{"minsi": "minimum", "maxsi": "maximum", "get_program_id": "program id"},
}
_PASS_ALIGNMENT_ON = (
    *("addi", "subi", "muli", "addptr", "splat", "broadcast", "expand_dims", "trans", "for"),
    *("extsi", "extui", "trunci", "bitcast", "select", "cmpi", "make_range", "shli"),
)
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


class _Suspect(NamedTuple):
    value: int
    suppose: Callable[[Facts], Facts]
    text: str
    name: str | None = None
    """It has one if it is an argument, and a `number` if it is a known integer."""
    number: int | None = None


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
    culprits, true = _culprits(access, costs), min(*access.truth, access.room)
    text = _spelled(culprits) or _broken_by(access, costs)
    if true > access.placement.vector:
        return _unproved(access, costs, culprits, text, true)
    if access.truth.contiguity <= access.placement.vector:
        return Cause(_broken_by(access, costs))
    if not culprits and access.limited_by == "mask":
        plainer = "apply the rest with tl.where" if access.name == "load" else "store whole vectors"
        return Cause(text, f"Mask only what would leave the tensor, and {plainer}.")
    return _unaligned(access, culprits, text)


def _spelled(culprits: list[_Suspect]) -> str:
    """Those that fail to be multiples of one number share a clause."""
    subjects = defaultdict(list)
    for text in dict.fromkeys(x.text for x in culprits):
        subject, verb, factor = text.partition(" is not a multiple of ")
        subjects[factor if verb else text].append(subject if verb else None)
    return ", and ".join(
        f"{_listed(names)} {'are not multiples' if names[1:] else 'is not a multiple'} of {key}"
        if names[0]
        else key
        for key, names in subjects.items()
    )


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
    if fewer >= warps:
        return Cause(text, f"{remedy}.")
    change = Change(options=(("num_warps", fewer),))
    return Cause(text, f"{remedy}, or fewer warps.", change, f"Compiled with num_warps={fewer}")


def _unproved(
    access: Access, costs: Costs, culprits: list[_Suspect], text: str, true: int
) -> Cause:
    """The real addresses allow more than was proved."""
    holds = "Its addresses allow" if access.is_certain else "The addresses that were seen allow"
    opening = f"{holds} {8 * true * access.site.width} bits, which the compiler cannot prove."
    if costs.counted.unknown and not all(x.name for x in culprits):
        opening = "The values that its addresses depend on were not given."
    known = {x.value: partial(_as_constant, x.number) for x in culprits if x.name and x.number}
    if known and min(access.compiled.limits(access.site, access.axis, known)) >= true:
        constants = tuple((x.name, x.number) for x in culprits if x.name and x.number)
        names = _listed([name for name, _ in constants])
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
    access: Access, costs: Costs, culprits: list[_Suspect], true: int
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
    return f"If that holds for all inputs, say so: {_listed(calls)}.", hints


def _unaligned(access: Access, culprits: list[_Suspect], text: str) -> Cause:
    """The elements are adjacent, but their runs start or end inside a vector."""
    numbers = [x for x in culprits if x.number is not None and abs(x.number) > 1]
    pad = _listed(
        [f"{x.name or x.number} to {x.number + -x.number % 16}" for x in numbers if x.number]
    )
    if access.truth.alignment > access.placement.vector:
        peel = "peel the last block: only it needs the mask"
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
    return Cause(text, remedy, Change(names), f"Compiled as if {_listed(names)} {were} of 16")


def _culprits(access: Access, costs: Costs) -> list[_Suspect]:
    def width(suspects: list[_Suspect]) -> int:
        supposed = {x.value: x.suppose for x in suspects}
        return min(*access.compiled.limits(access.site, access.axis, supposed), access.room)

    needed = sorted(_suspects(access, costs), key=lambda x: (x.number is not None, bool(x.name)))
    if (best := width(needed)) <= access.placement.vector:
        return []
    for suspect in list(needed):  # What a user can least easily change is dropped first.
        if width(others := [x for x in needed if x is not suspect]) >= best:
            needed = others
    return needed


def _suspects(access: Access, costs: Costs) -> Iterator[_Suspect]:
    graph, facts = costs.graph, access.compiled.facts
    arguments = _arguments(costs)
    for value in graph.behind(steering_operands(access.op), _is_opaque):
        op, kind = graph.makers.get(value), graph.types[value]
        least = min(axis.divisibility for axis in facts[value].axes)
        if least >= (16 if kind.pointee else access.room) or kind.element == "i1":
            continue
        if value in arguments:
            yield _argument(value, *arguments[value])
        elif op and op.name == "arith.constant" and (number := facts[value].value) is not None:
            names = [name for name, x in _constants(costs).items() if x == number and x != 1]
            said = f"{names[0]} = {number}" if len(names) == 1 else f"the constant {number}"
            text = f"{said} is not a multiple of {access.room}"
            yield _Suspect(value, _as_multiple, text, None, number)
        elif op and op.name.partition(".")[2] not in _PASS_ALIGNMENT_ON:
            yield _Suspect(value, Facts.aligned, f"{_described(op)} may be any number")


def _argument(value: int, name: str, given: Any) -> _Suspect:
    if (tensor := tensor_behind(given)) is not None:
        if past := tensor.storage_offset() * tensor.itemsize % 16:
            text = f"{name} points {past} bytes past a 16-byte boundary"
            return _Suspect(value, Facts.aligned, text, name)
        return _Suspect(value, Facts.aligned, f"{name} is excluded from specialization", name)
    number = int(given) if isinstance(given, int) else None
    if number is None or number == 1 or number % 16 == 0:
        suppose = partial(_as_constant, 1) if number == 1 else Facts.aligned
        return _Suspect(value, suppose, f"{name} is excluded from specialization", name, number)
    return _Suspect(
        value, Facts.aligned, f"{name} = {number} is not a multiple of 16", name, number
    )


def _broken_by(access: Access, costs: Costs) -> str:
    """Name the last operation that loses a run, or the load that the indices come from."""
    graph, facts = costs.graph, access.compiled.facts
    pointers, *masks = steering_operands(access.op)
    if access.limited_by == "mask":
        ops = [graph.makers.get(x) for x in graph.behind(masks, _is_opaque) if _varies(facts[x])]
        tests = [op for op in ops if op and op.name in ("arith.cmpi", "arith.cmpf", "tt.load")]
        return f"{_described(tests[-1]) if tests else 'its mask'} may change at any element"
    arguments = _arguments(costs)
    values = [x for x in graph.behind([pointers], _is_opaque) if x in graph.makers]
    tile, axis, goal = access.site.tile, access.axis, max(access.room, 2)
    sized = [x for x in values if tile[axis] in graph.types[x].shape and _varies(facts[x])]
    for op in (graph.makers[x] for x in reversed(sized) if _longest_run(facts[x]) < goal):
        if op.name == "tt.load":
            return f"its indices are loaded, at line {op.location.line}"
        if op.name == "tt.addptr" or op.name.partition(".")[2] in ("expand_dims", "broadcast"):
            continue
        if any(_longest_run(facts[x]) >= goal for x in op.operands if x in facts):
            for x in op.operands if op.name == "arith.muli" else ():
                names = [arguments[y] for y in graph.behind([x]) if y in arguments]
                if not _varies(facts[x]) and (facts[x].value or len(names) == 1):
                    stride = facts[x].value or "{} = {}".format(*names[0])
                    return f"its indices are multiplied by {stride}, at line {op.location.line}"
            return f"{_described(op)} breaks the run of its indices"
    if facts[pointers].axes[axis].constancy > 1:
        return "neighbouring elements have the same address"
    return "its indices are not known to count up by one"


def _hints(graph: Graph, value: int, attribute: str, sizes: tuple[int, ...]) -> Iterator[Hint]:
    """What a loop carries takes its hint where it is computed."""
    for each in graph.behind([value], lambda _: True):
        if op := graph.makers.get(each):
            yield Hint(op.name, graph.module.named(op.name).index(op), attribute, sizes)


def _arguments(costs: Costs) -> dict[int, tuple[str, Any]]:
    parameters = costs.graph.module.entry.regions[0][0].parameters
    return dict(zip(parameters, costs.launch.parameters, strict=True))


def _constants(costs: Costs) -> dict[str, int]:
    arguments, free = costs.launch.arguments, costs.launch.variables
    return {name: x for name, x in arguments.items() if type(x) is int and name not in free}


def constants_equal_to(costs: Costs, number: int) -> list[str]:
    return [name for name, value in _constants(costs).items() if value == number]


def _described(op: Operation) -> str:
    name = op.name.partition(".")[2]
    what = "value loaded" if name == "load" else _SYMBOLS.get(name, name)
    return f"the {what} at line {op.location.line}"


def _is_opaque(op: Operation) -> bool:
    return op.name == "tt.load" or op.name.startswith("tt.atomic")


def _varies(facts: Facts) -> bool:
    return facts.value is None and any(axis.constancy == 1 for axis in facts.axes)


def _longest_run(facts: Facts) -> int:
    return max(axis.contiguity for axis in facts.axes)


def _as_constant(number: int, facts: Facts) -> Facts:
    return Facts.constant(number, tuple(axis.constancy for axis in facts.axes))


def _as_multiple(facts: Facts) -> Facts:
    """A factor of 1 keeps a run, so it stays."""
    return facts.aligned()._replace(value=facts.value if facts.value == 1 else None)


def _listed(words: Any) -> str:
    *others, last = list(dict.fromkeys(words)) or [""]
    return f"{', '.join(others)} and {last}" if others else str(last)
