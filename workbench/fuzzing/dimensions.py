"""Work out which axes are tied, by asking the reference which changes of size it takes.

Axes of one size start as one group. A part of it that can change alone is a dimension of its own.
A group that cannot change at all is tried with others that it may be a multiple of.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from workbench.fuzzing.changes import Changes, Dimension, Resize, Tie
from workbench.fuzzing.distributions import Indices
from workbench.fuzzing.example import Axis, Shapes
from workbench.fuzzing.recipes import Recipe, Writer

_MOST_PARTS = 400  # Of one group, this many are tried.
_MOST_FOLLOWERS = 3

Group = tuple[Axis, ...]


class Ties:
    """`answer` is the reference's. A function's own would hide its faults, so where there
    is no reference it is not `trusted`, and is asked only what must follow a group."""

    def __init__(
        self, writer: Writer, answer: Callable[[Recipe], Shapes | None], trusted: bool
    ) -> None:
        self._writer, self._answer, self._trusted = writer, answer, trusted
        self._example, self._shapes = writer.example, writer.example.shapes

    def dimensions(self) -> list[Dimension]:
        by_size: dict[int, Group] = {}
        for axis in self._example.axes:
            by_size[axis.size(self._shapes)] = (*by_size.get(axis.size(self._shapes), ()), axis)
        by_size.pop(0, None)
        self._bind_sequences()
        groups, wholes = [], []
        for size, group in by_size.items():
            parts = self._ones(group) if size == 1 else self._parts(group)
            groups += parts
            wholes += [self._dimension(group)] * (size > 1 and len(parts) > 1)
        found = [each for group in groups for each in self._with_followers(group, groups)]
        found += filter(self._is_free, wholes)
        self._bind_indices(found)
        return [replace(each, step=self._step(each)) for each in dict.fromkeys(found)]

    def _results(self, changes: Changes, writer: Writer | None = None) -> Shapes | None:
        recipe = (writer or self._writer).recipe(changes)
        return self._answer(recipe) if recipe else None

    def _takes(self, changes: Changes, writer: Writer | None = None) -> bool:
        return self._results(changes, writer) is not None

    def _dimension(self, group: Group) -> Dimension:
        return Dimension(tuple(map(Tie, group)), group[0].size(self._shapes))

    def _is_free(self, dimension: Dimension, is_part: bool = False) -> bool:
        """A part of a group is tied if it may only be longer: the reference ignores its end."""
        size = dimension.size

        def takes(other: int) -> bool:
            return self._takes((Resize(dimension, other),))

        shorter = size // 2 if size > 3 else size - 1
        if (longer := self._results((Resize(dimension, 2 * size),))) is not None:
            if is_part and longer == self._results(()) and self._is_cut(dimension, longer):
                return False
            return not is_part or shorter < 2 or takes(shorter) or not takes(2 * size + 1)
        return shorter >= 2 and takes(shorter) and len(dimension.ties) > 1

    def _is_cut(self, dimension: Dimension, usual: Shapes) -> bool:
        """Whether the results shrink with it. `zip` lets the shortest array decide."""
        return self._results((Resize(dimension, dimension.size - 1),)) not in (None, usual)

    def _parts(self, group: Group) -> list[Group]:
        """An integer argument of the same size may describe any of the axes, so all stay tied."""
        size = group[0].size(self._shapes)
        integers = [Axis(name, None) for name, x in self._example.integers.items() if x == size]
        for count in range(len(integers), 0, -1):
            for chosen in itertools.combinations(integers, count):
                if self._is_free(self._dimension(group + chosen)):
                    return [group + chosen]
        parts: list[Group] = []
        rest = group
        for part in itertools.islice(_subsets(group), _MOST_PARTS if self._trusted else 0):
            if set(part) < set(rest) and self._is_free(self._dimension(part), is_part=True):
                parts.append(part)
                rest = tuple(axis for axis in rest if axis not in part)
        return sorted([*parts, rest], key=lambda part: group.index(part[0]))

    def _ones(self, group: Group) -> list[Group]:
        """Broadcasting lets any axis of size 1 stay behind, so the largest part is wanted."""
        parts: list[Group] = []
        by_place = [tuple(x for x in group if x.number == each.number) for each in group]
        larger_first = list(itertools.islice(_subsets(group), _MOST_PARTS))[::-1]
        for part in dict.fromkeys(by_place + larger_first * self._trusted):
            is_new = not any(set(part) & set(other) for other in parts)
            if is_new and self._takes((Resize(self._dimension(part), 3),)):
                parts.append(part)
        return parts

    def _with_followers(self, group: Group, groups: Sequence[Group]) -> list[Dimension]:
        """A product of two sizes can change with either, so there may be several ways."""
        if self._is_free(alone := self._dimension(group)):
            return [alone]
        options = [ties for other in groups if (ties := self._following(alone, other, group))]
        options += [
            (Tie(Axis(name, None), alone.size // value),)
            for name, value in self._example.integers.items()
            if value > 1 and alone.size % value == 0
        ]
        for count in range(1, _MOST_FOLLOWERS + 1):
            tried = [sum(chosen, alone.ties) for chosen in itertools.combinations(options, count)]
            if found := list(
                filter(self._is_free, (Dimension(each, alone.size) for each in tried))
            ):
                return found
        follows = any(self._following(self._dimension(other), group, other) for other in groups)
        return [] if self._trusted or follows else [alone]

    def _following(self, leader: Dimension, other: Group, own: Group) -> tuple[Tie, ...]:
        size = other[0].size(self._shapes)
        if other != own and leader.size % size == 0:
            return tuple(Tie(axis, leader.size // size) for axis in other)
        return tuple(Tie(axis, 1, 1) for axis in other) if size == leader.size + 1 else ()

    def _step(self, dimension: Dimension) -> int:
        size = dimension.size
        if not self._trusted:
            return math.lcm(*(tie.divisor for tie in dimension.ties))
        steps = (step for step in range(1, size) if size % step == 0)
        return next((x for x in steps if self._takes((Resize(dimension, size + x),))), size)

    def _indices(self) -> Iterator[tuple[str, Indices]]:
        for name, fit in self._writer.fits.items():
            if isinstance(fit, Indices) and name not in self._writer.kept:
                yield name, fit

    def _bind_sequences(self) -> None:
        """Offsets end at an axis's size, and positions and permutations fill their own axis."""
        for name, fit in self._indices():
            last = Axis(name, len(self._shapes[name]) - 1)
            ends = [x for x in self._example.axes if x.size(self._shapes) == fit.high > 1]
            if fit.kind in ("offsets", "constant") and ends:
                self._writer.bounds[name] = ends[0]
            elif fit.kind not in ("any", "constant") and last.size(self._shapes) == fit.high + 1:
                self._writer.bounds[name] = last

    def _bind_indices(self, dimensions: Sequence[Dimension]) -> None:
        """An axis bounds some indices if the reference takes larger ones only when it grows."""
        for name, fit in self._indices():
            long_enough = [each for each in dimensions if each.size >= max(fit.high, 2)]
            for dimension in sorted(long_enough, key=lambda each: each.size):
                factor = dimension.size // (fit.high + 1) + 1
                larger = self._writer.with_larger_indices(name, factor)
                if name in self._writer.bounds or not self._trusted or self._takes((), larger):
                    break
                larger.bounds = {x: y for x, y in larger.bounds.items() if x != name}
                if self._takes((Resize(dimension, 2 * factor * dimension.size),), larger):
                    self._writer.bounds[name] = dimension.axis


def _subsets(group: Group) -> Iterator[Group]:
    """Yield the parts with at most one axis of each array, smaller ones first."""
    by_array = [tuple(axes) for _, axes in itertools.groupby(group, lambda axis: axis.name)]
    for count in range(1, len(by_array) + 1):
        for arrays in itertools.combinations(by_array, count):
            yield from itertools.product(*arrays)
