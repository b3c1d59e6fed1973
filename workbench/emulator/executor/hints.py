"""Hold `tl.multiple_of`, `tl.max_contiguous` and `tl.max_constancy` against the values at hand.

The compiler trusts a hint, and makes one wide access of several elements. So an element that breaks
its hint is tainted, and so is whatever is loaded through it. Kernels often break a hint in the
padding of their last tile, which they then throw away, and that is no finding.
"""

import linecache
import re
from collections.abc import Callable, Iterator

import numpy as np

from workbench.emulator.executor.flow import Step
from workbench.emulator.ir import Location, Operation
from workbench.emulator.ir.values import DTYPES, Array, whole_tile
from workbench.emulator.memory.state import Batch

Check = Callable[[Array, list[int], int], tuple[Array, Array]]
"""A check takes the values, the claim for each axis and the step between neighbours. It returns
the elements that break the claim, and the values that it was held against."""
_LINES_SEARCHED = 50


def _run_starts(values: Array, sizes: list[int], step: int) -> tuple[Array, Array]:
    """The claim is of the first element of each contiguous run."""
    starts = values
    for axis in range(1, values.ndim):
        goes_on = np.diff(values, axis=axis, prepend=values.take([0], axis)) == step
        if goes_on.any():
            index = _index(values, axis)
            first = np.maximum.accumulate(np.where(goes_on, 0, index), axis)
            starts = starts - step * (index - first)
    return starts % max(sizes) != 0, starts


def _groups(values: Array, sizes: list[int], step: int) -> tuple[Array, Array]:
    """Each group of so many elements must go on from its first by `step`."""
    broken = np.zeros(values.shape, bool)
    for axis, size in enumerate(sizes, 1):
        if size > 1:
            index = _index(values, axis)
            firsts = values.take(index.ravel() // size * size, axis)
            broken |= values != firsts + step * (index % size)
    return broken, values


def _index(values: Array, axis: int) -> Array:
    return np.arange(values.shape[axis]).reshape(-1, *[1] * (values.ndim - 1 - axis))


_HINTS: dict[str, tuple[str, Check, str]] = {
    "tt.divisibility": ("multiple_of", _run_starts, "is not a multiple"),
    "tt.contiguity": ("max_contiguous", _groups, "does not count up from the first of its group"),
    "tt.constancy": (
        "max_constancy",
        lambda values, sizes, _step: _groups(values, sizes, 0),
        "differs from the first of its group",
    ),
}


def hint_steps(op: Operation) -> Iterator[Step]:
    """The steps that check the hints on an operation's result."""
    if len(op.results) == 1 and op.result_types[0].element[0] in "ip":
        for attribute in _HINTS.keys() & op.attributes.keys():
            yield Step(_checker(op, attribute), op.results, [], effect=True)


def _checker(op: Operation, attribute: str) -> Callable[[Batch, Array], None]:
    (name, check, fault), kind = _HINTS[attribute], op.result_types[0]
    sizes = op.integers(attribute)
    sizes *= max(len(kind.shape), 1) // len(sizes)  # Equal sizes are written once.
    step = DTYPES[kind.pointee].itemsize if kind.pointee in DTYPES else 1
    if op.name == "tt.load" and "tt.contiguity" not in op.attributes:
        step = 0  # The compiler knows of no runs in what is loaded.
    claim = f"tl.{name}(…, {sizes[0] if len(sizes) == 1 else sizes})"

    def run(batch: Batch, value: Array) -> None:
        value = batch.launch.memory.offsets(value) if kind.pointee else value.astype(np.int64)
        broken, seen = check(whole_tile(value, kind.shape), sizes[: len(kind.shape) or None], step)
        if broken.any():
            row, *element = first = tuple(map(int, np.argwhere(broken)[0]))
            shown = f"byte {seen[first]} of its allocation" if kind.pointee else f"{seen[first]}"
            where = f"program {batch.launch.coordinates(batch.programs[row])}"
            where = f"element {element} of {where}" if element else where
            message = f"{claim} is false in {where}: {shown} {fault}"
            taint = batch.launch.taints.mark(broken, "false_hint", _line_of(op, name), message)
            batch.taints[op.results[0]] = np.maximum(taint, batch.taints.get(op.results[0], 0))

    return run


def _line_of(op: Operation, hint: str) -> Location:
    """The IR puts a hint on the operation that made the value, which may be some lines above."""
    file, line = op.location
    names = set(re.findall(r"\w+", linecache.getline(file, line).partition("=")[0]))
    for number in range(line, line + _LINES_SEARCHED):
        if (
            hint in (words := set(re.findall(r"\w+", linecache.getline(file, number))))
            and names & words
        ):
            return Location(file, number)
    return op.location
