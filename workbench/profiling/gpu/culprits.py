"""Find the numbers or the operation that keep an access's width from being proved.

The proof is run again, as if the numbers that go into its addresses were multiples of 16. Each
supposition that is not needed is dropped, and those that remain are the culprits.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from workbench.emulator.counts.placement import steering_operands
from workbench.emulator.ir import Operation
from workbench.emulator.ir.axes import Facts
from workbench.profiling.gpu.accesses import Access
from workbench.profiling.gpu.costs import Costs
from workbench.tensors import tensor_behind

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


class Suspect(NamedTuple):
    value: int
    suppose: Callable[[Facts], Facts]
    text: str
    name: str | None = None
    """It has one if it is an argument, and a `number` if it is a known integer."""
    number: int | None = None


def culprits_of(access: Access, costs: Costs) -> list[Suspect]:
    def width(suspects: list[Suspect]) -> int:
        supposed = {x.value: x.suppose for x in suspects}
        return min(*access.compiled.limits(access.site, access.axis, supposed), access.room)

    needed = sorted(_suspects(access, costs), key=lambda x: (x.number is not None, bool(x.name)))
    if (best := width(needed)) <= access.placement.vector:
        return []
    for suspect in list(needed):  # What a user can least easily change is dropped first.
        if width(others := [x for x in needed if x is not suspect]) >= best:
            needed = others
    return needed


def _suspects(access: Access, costs: Costs) -> Iterator[Suspect]:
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
            yield Suspect(value, _as_multiple, text, None, number)
        elif op and op.name.partition(".")[2] not in _PASS_ALIGNMENT_ON:
            yield Suspect(value, Facts.aligned, f"{_described(op)} may be any number")


def _argument(value: int, name: str, given: Any) -> Suspect:
    if (tensor := tensor_behind(given)) is not None:
        if past := tensor.storage_offset() * tensor.itemsize % 16:
            text = f"{name} points {past} bytes past a 16-byte boundary"
            return Suspect(value, Facts.aligned, text, name)
        return Suspect(value, Facts.aligned, f"{name} is excluded from specialization", name)
    number = int(given) if isinstance(given, int) else None
    if number is None or number == 1 or number % 16 == 0:
        suppose = partial(as_constant, 1) if number == 1 else Facts.aligned
        return Suspect(value, suppose, f"{name} is excluded from specialization", name, number)
    return Suspect(value, Facts.aligned, f"{name} = {number} is not a multiple of 16", name, number)


def broken_by(access: Access, costs: Costs) -> str:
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


def spelled(culprits: list[Suspect]) -> str:
    """Those that fail to be multiples of one number share a clause."""
    subjects = defaultdict(list)
    for text in dict.fromkeys(x.text for x in culprits):
        subject, verb, factor = text.partition(" is not a multiple of ")
        subjects[factor if verb else text].append(subject if verb else None)
    return ", and ".join(
        f"{listed(names)} {'are not multiples' if names[1:] else 'is not a multiple'} of {key}"
        if names[0]
        else key
        for key, names in subjects.items()
    )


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


def as_constant(number: int, facts: Facts) -> Facts:
    return Facts.constant(number, tuple(axis.constancy for axis in facts.axes))


def _as_multiple(facts: Facts) -> Facts:
    """A factor of 1 keeps a run, so it stays."""
    return facts.aligned()._replace(value=facts.value if facts.value == 1 else None)


def listed(words: Any) -> str:
    *others, last = list(dict.fromkeys(words)) or [""]
    return f"{', '.join(others)} and {last}" if others else str(last)
