"""Say when a function fails: find the conditions that hold for its failures, and for no pass."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from workbench.fuzzing.changes import Dimension, Edit, Resize, describe
from workbench.fuzzing.trials import Trial

_MOST_ALTERNATIVES = 3

Quantity = Callable[[Trial], int]


class Condition(NamedTuple):
    words: str
    holds: Callable[[Trial], bool]


class Conditions:
    def __init__(
        self, example: Trial, rows: Sequence[Trial], dimensions: Sequence[Dimension]
    ) -> None:
        self._example, self._rows, self._dimensions = example, rows, dimensions
        self._passed = [example, *(x for x in rows if x.outcome.status == "ok")]

    def name(self, dimension: Dimension) -> str:
        """Use a kernel's own name for it, if an argument has had its size in every launch."""
        seen = [x for x in (self._example, *self._rows) if x.outcome.integers]
        sizes = [dimension.axis.size(trial.shapes) for trial in seen]
        names = [
            {name for name, value in trial.outcome.integers if value == size}
            for trial, size in zip(seen, sizes, strict=True)
            if size
        ]
        shared = set.intersection(*names) if len(set(sizes)) > 1 else set()
        best = min(
            (x for x in shared if "stride" not in x.lower()),
            key=lambda x: (len(x), x),
            default=None,
        )
        return f"{best} ({dimension.axis})" if best else str(dimension.axis)

    def one_for(self, failures: Sequence[Trial]) -> Condition | None:
        """Return a single condition that explains all of these, if there is one."""
        found = self._candidates(failures[0], failures, pairs=False)
        return next((each for each in found if all(map(each.holds, failures))), None)

    def sentence(self, failures: Sequence[Trial]) -> str:
        left, chosen = sorted(failures, key=_edits_several), list[str]()
        while left and len(chosen) < _MOST_ALTERNATIVES:
            exact = Condition(describe(left[0].changes), partial(operator.is_, left[0]))
            found = [*self._candidates(left[0], failures, pairs=True), exact]
            best = max(found, key=lambda each: sum(map(each.holds, left)))
            chosen.append(best.words)
            left = [trial for trial in left if not best.holds(trial)]
        return f"when {', or '.join(chosen)}{', among others' * bool(left)}"

    def _candidates(
        self, trial: Trial, failures: Sequence[Trial], pairs: bool
    ) -> Iterator[Condition]:
        """An array that is empty, all zeros or never made may hide a fault, and shows nothing.
        Nor does a view with an axis of size 1, since it may be contiguous."""
        own = {change for failure in failures for change in failure.changes}
        passed = [
            each
            for each in self._passed
            if not (each.is_empty or _is_thin_view(each)) and each.is_huge <= trial.is_huge
            if all(change in own or change.kind != "values" for change in each.changes)
        ]
        atoms = [atom for atom in self._atoms(trial, failures, passed) if atom.holds(trial)]
        doubts = [{id(each) for each in passed if atom.holds(each)} for atom in atoms]
        yield from (atom for atom, doubt in zip(atoms, doubts, strict=True) if not doubt)
        doubted = [pair for pair in zip(atoms, doubts, strict=True) if pair[1]]
        for (one, first), (other, second) in itertools.combinations(doubted if pairs else (), 2):
            if first.isdisjoint(second):
                yield Condition(f"{one.words} and {other.words}", _both(one, other))

    def _atoms(
        self, trial: Trial, failures: Sequence[Trial], passed: Sequence[Trial]
    ) -> Iterator[Condition]:
        """Yield the conditions that might explain a trial, the plainest first."""
        resized = [change.subject for change in trial.changes if isinstance(change, Resize)]
        for dimension in resized:
            yield from _of_a_size(
                self.name(dimension), _size_of(dimension), trial, failures, passed
            )
        for dimension, other in itertools.product(resized, self._dimensions):
            if other.axis != dimension.axis and (other in resized or other.size == dimension.size):
                yield from self._of_two_sizes(dimension, other)
        for array in dict.fromkeys(x.axis.name for x in resized):
            if len(trial.shapes[array]) > 1:
                yield from _of_a_size(
                    f"the size of {array}", _elements_of(array), trial, failures, passed
                )
        for change in trial.changes:
            if isinstance(change, Edit):
                yield from _of_an_edit(change)

    def _of_two_sizes(self, one: Dimension, other: Dimension) -> Iterator[Condition]:
        first, second, names = _size_of(one), _size_of(other), (self.name(one), self.name(other))
        yield Condition("{} differs from {}".format(*names), lambda x: first(x) != second(x))
        yield Condition("{} is over {}".format(*names), lambda x: first(x) > second(x))
        yield Condition("{} is under {}".format(*names), lambda x: first(x) < second(x))


def _of_a_size(
    name: str, size: Quantity, trial: Trial, failures: Sequence[Trial], passed: Sequence[Trial]
) -> Iterator[Condition]:
    value, good = size(trial), sorted({size(each) for each in passed})

    def condition(words: str, test: Callable[[int], bool]) -> Condition:
        return Condition(f"{name} {words}", lambda each: test(size(each)))

    def not_a_multiple(of: int) -> Condition:
        return condition(f"is not a multiple of {of:,}", lambda n: n % of != 0)

    def over(limit: int) -> Condition:
        return condition(f"is over {limit:,}", lambda n: n > limit)

    yield condition(f"is {value:,}", lambda n: n == value)
    if above := min((n for n in map(size, failures) if n > good[-1]), default=0):
        yield condition(f"is {above:,} or more", lambda n: n >= above)
    powers = [2**i for i in range(good[-1].bit_length() - 1, 0, -1)]
    yield from map(not_a_multiple, dict.fromkeys(x for x in (math.gcd(*good), *powers) if x > 1))
    yield condition("is not a power of two", lambda n: n & n - 1 != 0)
    if below := max((n for n in map(size, failures) if n < good[0]), default=0):
        yield condition(f"is {below:,} or less", lambda n: n <= below)
    yield from (over(limit) for limit in powers if limit in good)


def _of_an_edit(edit: Edit) -> Iterator[Condition]:
    def in_layouts(*families: str) -> Callable[[Trial], bool]:
        return lambda trial: any(
            isinstance(x, Edit) and x.subject == edit.subject and x.family in families
            for x in trial.changes
        )

    def is_made(trial: Trial) -> bool:
        """It may have been made of other arrays too."""
        edits = (x for x in trial.changes if isinstance(x, Edit))
        return any(x.words == edit.words and set(edit.names) <= set(x.names) for x in edits)

    yield Condition(str(edit), is_made)
    if edit.kind == "layout":
        (name,) = edit.names
        yield Condition(f"the last stride of {name} is not 1", in_layouts("inner"))
        yield Condition(f"{name} is not contiguous", in_layouts("inner", "rows", "expanded"))


def _edits_several(trial: Trial) -> bool:
    return any(isinstance(x, Edit) and len(x.names) > 1 for x in trial.changes)


def _is_thin_view(trial: Trial) -> bool:
    is_thin = any(isinstance(x, Resize) and x.size == 1 for x in trial.changes)
    return is_thin and any(x.kind == "layout" for x in trial.changes)


def _size_of(dimension: Dimension) -> Quantity:
    return lambda trial: dimension.axis.size(trial.shapes)


def _elements_of(array: str) -> Quantity:
    return lambda trial: math.prod(trial.shapes[array])


def _both(one: Condition, other: Condition) -> Callable[[Trial], bool]:
    return lambda trial: one.holds(trial) and other.holds(trial)
