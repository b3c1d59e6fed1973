"""Follow values that must not be used, and report those that are.

Reading past a mask, reading unwritten memory, dividing by zero and wrapping round are all harmless
in a lane that is then thrown away. So such a lane is only tainted. A taint is an array beside the
value, with the number of its cause in each bad lane and 0 elsewhere; most values have none. It is
reported, at its cause, when it reaches a store, an address or a branch.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from workbench.emulator.checks.causes import OVERFLOW, kind_of
from workbench.emulator.executor.dataflow import handovers, reachable
from workbench.emulator.executor.flow import Function, Step
from workbench.emulator.executor.scheduler import Group
from workbench.emulator.executor.ttir import Operation
from workbench.emulator.executor.values import Array, as_unsigned
from workbench.kernels.cpu.emulation.arithmetic import magnitude

Taints = Sequence[Array | None]
Rule = Callable[[Group, Sequence[Array], Taints], Any]

_MOVES = {
    f"tt.{name}"
    for name in (
        "splat",
        "unsplat",
        "broadcast",
        "expand_dims",
        "reshape",
        "trans",
        "join",
        "split",
        "cat",
    )
}
_WRAPS: dict[str, Callable[..., Any]] = {
    "arith.addi": np.add,
    "arith.subi": np.subtract,
    "arith.muli": np.multiply,
    "arith.shli": lambda x, y: x * 2 ** np.minimum(y, 32),
    "arith.trunci": lambda x: x,
}
# A wrapped offset stays wrong through these. Any other operation, as in a hash, takes it as meant.
_KEEP_OVERFLOW = {
    *_MOVES,
    *_WRAPS,
    *("arith.extsi", "arith.select", "arith.maxsi", "arith.minsi", "arith.divsi"),
    *("tt.addptr", "tt.bitcast", "tt.int_to_ptr"),
}
_DIVISIONS = ("arith.divsi", "arith.divui", "arith.remsi", "arith.remui")
_SHIFTS = ("arith.shli", "arith.shrsi", "arith.shrui")


def instrument(function: Function) -> None:
    steps = [step for block in function.blocks for step in block.steps]
    sources: dict[int, list[int]] = defaultdict(list)
    for parameter, argument in handovers(function):
        sources[parameter].append(argument)
    for step in steps:
        if step.op and step.op.name in _KEEP_OVERFLOW:
            sources.update(dict.fromkeys(step.results, step.operands))
    offsets = [
        step.operands[-1]
        for step in steps
        if step.op and step.op.name in ("tt.addptr", "tt.int_to_ptr")
    ]
    in_addresses = reachable(offsets, sources)
    for step in steps:
        step.passes_taint = _rule(step)
        if step.op:
            step.makes_taint = _cause(step.op, not in_addresses.isdisjoint(step.results))


def _cause(op: Operation, in_address: bool) -> Callable[..., Array | None] | None:
    element = op.result_types[0].element if op.results else None
    causes: list[Callable[..., Array | None]] = []
    if op.name in _WRAPS and in_address and element == "i32":
        causes.append(partial(_overflow, op))
    if op.name in _DIVISIONS or op.name in _SHIFTS or op.name == "tt.gather":
        causes.append(partial(_undefined, op))
    if len(causes) < 2:
        return causes[0] if causes else None
    return lambda *arguments: _worst([cause(*arguments) for cause in causes])


def _overflow(op: Operation, group: Group, *operands: Array) -> Array | None:
    sizes = [magnitude(x.ravel()) for x in operands]
    if (sum(sizes) if op.name == "arith.subi" else _WRAPS[op.name](*sizes)) < 2**31:
        return None
    exact = _WRAPS[op.name](*(x.astype(np.int64) for x in operands))
    if not (wraps := (exact < -(2**31)) | (exact >= 2**31)).any():
        return None
    story = f"an int32 comes to {exact[wraps][0]:,} and wraps round"
    return group.launch.taints.mark(wraps, "int32_overflow", op.place, story)


def _undefined(op: Operation, group: Group, _x: Array, y: Array) -> Array | None:
    if op.name in _DIVISIONS:
        bad, story = y == 0, "an integer is divided by zero"
    elif op.name in _SHIFTS:
        bits = 8 * y.itemsize
        bad, story = (
            as_unsigned(y) >= bits,
            f"an integer of {bits} bits is shifted by {bits} or more",
        )
    else:
        length = op.operand_types[0].shape[op.integer("axis")]
        bad, story = as_unsigned(y) >= length, f"tl.gather has an index outside 0 to {length - 1}"
    return group.launch.taints.mark(bad, "undefined", op.place, story) if bad.any() else None


def _worst(taints: Taints) -> Any:
    present = [taint for taint in taints if taint is not None]
    return reduce(np.maximum, present) if present else None


def _or_clean(taint: Array | None, like: Array) -> Array:
    return np.zeros((1,) * like.ndim, np.int16) if taint is None else taint


def _rule(step: Step) -> Rule | None:
    if (op := step.op) is None:
        return (lambda _group, _values, taints: _worst(taints)) if step.results else None
    if op.name.startswith(("tt.load", "tt.store", "tt.atomic")) or not op.results:
        return None  # An access looks at its own lanes.
    rule = _moved if op.name in _MOVES else _RULES.get(op.name, _elementwise)

    def passes(group: Group, values: Sequence[Array], taints: Taints) -> Any:
        if op.name not in _KEEP_OVERFLOW and group.launch.taints.has_overflow:
            taints = [None if t is None else t * (kind_of(t) != OVERFLOW) for t in taints]
        return rule(step, values, taints)

    return passes


def _elementwise(_step: Step, _values: Sequence[Array], taints: Taints) -> Any:
    return _worst(taints)


def _moved(step: Step, values: Sequence[Array], taints: Taints) -> Any:
    return step.function(*map(_or_clean, taints, values))


def _selected(step: Step, values: Sequence[Array], taints: Taints) -> Any:
    x, y = map(_or_clean, taints[1:], values[1:])
    chosen = step.function(values[0], x, y)
    if (condition := taints[0]) is None:
        return chosen
    return np.maximum(chosen, condition[..., *[None] * (chosen.ndim - condition.ndim)])


def _absorbed(step: Step, values: Sequence[Array], taints: Taints) -> Any:
    """A sound 0 settles a product or an `and`, whatever the other side is; all ones, an `or`."""
    assert step.op is not None
    x, y = (~value if step.op.name == "arith.ori" else value for value in values)
    of_x, of_y = map(_or_clean, taints, values)
    return np.maximum(of_x * ((y != 0) | (of_y > 0)), of_y * ((x != 0) | (of_x > 0)))


def _combined(step: Step, values: Sequence[Array], taints: Taints) -> Any:
    assert step.op is not None
    op, rank = step.op, values[0].ndim
    taint = _worst([None if t is None else t[..., *[None] * (rank - t.ndim)] for t in taints])
    if op.name == "tt.map_elementwise":
        return taint
    if op.name == "tt.reduce":
        return taint.max(op.integer("axis") + 1)
    flip = partial(np.flip, axis=op.integer("axis") + 1) if op.flag("reverse") else np.asarray
    return flip(np.maximum.accumulate(flip(taint), op.integer("axis") + 1))


def _multiplied(step: Step, values: Sequence[Array], taints: Taints) -> Any:
    """Even zero times what may be NaN is NaN."""
    assert step.op is not None
    a, b, c, *scales = map(_or_clean, taints, values)
    rows, columns = a.max(-1, keepdims=True), b.max(-2, keepdims=True)
    rows, columns = _unpacked(rows, step.op, "lhs", -2), _unpacked(columns, step.op, "rhs", -1)
    has_left = step.op.integers("operandSegmentSizes")[3] if scales else 0
    by_row = [scale.max(-1, keepdims=True) for scale in scales]
    return _worst([rows, columns, c, *by_row[:has_left], *(x.mT for x in by_row[has_left:])])


def _unpacked(taint: Array, op: Operation, side: str, axis: int) -> Array:
    is_packed = op.attributes.get(f"{side}_k_pack") == "false" and taint.shape[axis] > 1
    return taint.repeat(2, axis) if is_packed else taint


def _gathered(step: Step, values: Sequence[Array], taints: Taints) -> Any:
    return _worst([step.function(_or_clean(taints[0], values[0]), values[1]), taints[1]])


def _counted(_step: Step, values: Sequence[Array], taints: Taints) -> Any:
    taint = _or_clean(taints[0], values[0]) * (values[1] if len(values) > 1 else True)
    return _worst([taint, *taints[1:]]).max(1, keepdims=True)


_RULES: dict[str, Callable[[Step, Sequence[Array], Taints], Any]] = {
    "arith.select": _selected,
    **dict.fromkeys(("arith.andi", "arith.ori", "arith.muli"), _absorbed),
    **dict.fromkeys(("tt.reduce", "tt.scan", "tt.map_elementwise"), _combined),
    **dict.fromkeys(("tt.dot", "tt.dot_scaled"), _multiplied),
    "tt.gather": _gathered,
    "tt.histogram": _counted,
}
