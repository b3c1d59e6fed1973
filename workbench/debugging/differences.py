"""Find the first variable on which two traces differ.

The two may be of different code, so variables are paired by name. If as many lines assign a name in
both, the lines are paired in order. Otherwise only the last of each are.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Self

import numpy as np

from workbench.emulator.findings import place_name

if TYPE_CHECKING:
    from workbench.emulator.debugging.recording import History, Value


class Difference(str):
    """The variable's name. It shows as a sentence, and its attributes are of the first trace."""

    name: str
    kernel: str
    line: int
    iteration: int
    message: str

    @classmethod
    def at(cls, value: Value, what: str) -> Self:
        found, assignment = cls(value.assignment.name), value.assignment
        found.name, found.kernel, found.line = assignment.name, value.visit.kernel, assignment.line
        found.iteration = value.iteration
        found.message = (
            f"{place_name(assignment.file, found.line)}: in {found.kernel}, {found.name} differs "
            f"at iteration {found.iteration}: {what}."
        )
        return found

    def __repr__(self) -> str:
        return self.message


def first_difference(
    ours: Iterable[History], theirs: Iterable[History], rtol: float, atol: float
) -> Difference | None:
    own, other = _by_name(ours), _by_name(theirs)
    if not (names := own.keys() & other.keys()):
        raise ValueError("other has no variable with a name that this trace has.")
    found: list[tuple[Value, str]] = []
    for name in names:
        start = 0 if len(own[name]) == len(other[name]) else -1
        for pair in zip(own[name][start:], other[name][start:], strict=True):
            found += [first] if (first := next(_differences(*pair, rtol, atol), None)) else []
    return Difference.at(*min(found, key=lambda each: each[0].time)) if found else None


def _by_name(histories: Iterable[History]) -> dict[str, list[History]]:
    named = defaultdict(list)
    for history in histories:
        named[history.values[0].assignment.name].append(history)
    return named


def _differences(
    ours: History, theirs: History, rtol: float, atol: float
) -> Iterator[tuple[Value, str]]:
    counts = f"its line runs {ours.count:,} time{'s' * (ours.count != 1)}, against {theirs.count:,}"
    others = {value.ordinal: value for value in theirs.values}
    for value in ours.values:
        if value.ordinal >= theirs.count:
            yield value, counts
        elif (other := others.get(value.ordinal)) and (what := _compared(value, other, rtol, atol)):
            programs = f" (program {value.visit.program}, against {other.visit.program})"
            yield value, what + programs * (value.visit.program != other.visit.program)
    if ours.count < theirs.count:
        yield ours.values[-1], counts


def _compared(value: Value, other: Value, rtol: float, atol: float) -> str | None:
    x, y = value.numbers(), other.numbers()
    if x.shape != y.shape:
        return f"its shape is {x.shape}, against {y.shape}"
    if "f" in (x.dtype.kind, y.dtype.kind):
        differs = ~np.isclose(x.astype(np.float64), y, rtol, atol, equal_nan=True)
    else:
        differs = x != y
    if not differs.any():
        return None
    index = np.unravel_index(np.argmax(differs), x.shape)
    values = f"it is {x[index]!s}, against {y[index]!s}"
    where = f"in {differs.sum():,} of {x.size:,} elements, and at {list(map(int, index))} "
    return where + values if index else values
