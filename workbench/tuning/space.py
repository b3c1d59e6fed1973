"""A space holds the configurations to choose from. A large one is never listed."""

import itertools
import math
import random
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from workbench.experiment.cases import Case, describe, keys_taken, require_keys, signature_of

Config = dict[str, Any]
Point = tuple[int, ...]
"""A point stands for a configuration by the index of each value on its key's axis."""

MOST_VALUES = 100_000
"""A key has at most this many values, and a list at most this many configurations."""
_MOST_DRAWS = 300_000
_ABSENT = -1  # In a list, a configuration may lack a key that others have.
_EXAMPLE = "{'BLOCK': [64, 128]}"


class Space:
    """A space is every combination of its axes' values, or just those that are `listed`."""

    def __init__(self, axes: dict[str, list[Any]], listed: Iterable[Point] | None = None) -> None:
        self.axes = axes
        self._listed = None if listed is None else list(dict.fromkeys(listed))
        self._members = set(self._listed or ())
        self.size = len(self._members) or math.prod(map(len, axes.values()))

    @classmethod
    def of(cls, space: object) -> "Space":
        """Make a space from a dict of lists, or from a list of dicts."""
        if isinstance(space, str) or not isinstance(space, Iterable):
            raise TypeError(
                f"space = {reprlib.repr(space)} holds no configurations; pass a dict like "
                f"{_EXAMPLE}, a list of dicts, or a triton.autotune kernel."
            )
        if isinstance(space, Mapping):
            axes = {key: _axis(key, values) for key, values in space.items()}
            made = cls({key: list(axis.values()) for key, axis in axes.items()})
        else:
            made = cls._of_list(_bounded("space", space))
        if not made.axes:
            raise ValueError(
                f"space = {reprlib.repr(space)} is empty; give it a key and values, "
                f"as in {_EXAMPLE}."
            )
        return made

    @classmethod
    def _of_list(cls, configs: list[Any]) -> "Space":
        for config in configs:
            if not isinstance(config, Mapping):
                raise TypeError(
                    f"space holds {reprlib.repr(config)}; each configuration in a list is a dict "
                    "or a triton.Config."
                )
        keys = dict.fromkeys(key for config in configs for key in config)
        axes = {key: _axis(key, [x[key] for x in configs if key in x]) for key in keys}
        places = {text: i for axis in axes.values() for i, text in enumerate(axis)}
        points = [
            tuple(places[describe({key: x[key]})] if key in x else _ABSENT for key in keys)
            for x in configs
        ]
        return cls({key: list(axis.values()) for key, axis in axes.items()}, points)

    def config(self, point: Point) -> Config:
        pairs = zip(self.axes.items(), point, strict=True)
        return {key: axis[place] for (key, axis), place in pairs if place != _ABSENT}

    def name(self, point: Point) -> str:
        return name_of(self.config(point))

    def __contains__(self, point: Point) -> bool:
        return self._listed is None or point in self._members

    def shuffled(self, seed: int) -> Iterator[Point]:
        """Yield each point once, by a Fisher-Yates shuffle that stores only what it has moved."""
        chooser, moved = random.Random(seed), dict[int, int]()
        for left in range(self.size, 0, -1):
            pick = chooser.randrange(left)
            yield self._point(moved.get(pick, pick))
            moved[pick] = moved.get(left - 1, left - 1)

    def _point(self, number: int) -> Point:
        if self._listed is not None:
            return self._listed[number]
        places = []
        for axis in self.axes.values():
            number, place = divmod(number, len(axis))
            places.append(place)
        return tuple(places)


class Region:
    """A region is the part of a space that `where` allows in one case."""

    def __init__(
        self, space: Space, where: Callable[..., object] | None, case: Case, trials: int, seed: int
    ) -> None:
        """`case` has just the keys that `where` names."""
        self.space, self._where, self._case = space, where, case
        self._taken = list(keys_taken(where, space.axes)) if where else []
        most = _MOST_DRAWS + trials
        drawn = itertools.islice(space.shuffled(seed), most)
        self.sample = list(itertools.islice(filter(self.allows, drawn), trials + 1))
        """These are allowed points in a random order, as many as a search can need."""
        self.is_listed = len(self.sample) <= trials and space.size <= most
        """True if the sample holds every allowed point."""
        columns = zip(space.axes, zip(*self.sample, strict=True), strict=False)
        self.varied_keys = [key for key, places in columns if len(set(places)) > 1]
        if not self.sample:
            extent = "all" if self.is_listed else f"all {most:,} that were drawn from the"
            raise ValueError(
                f"where rules out {extent} {space.size:,} configurations"
                f"{f' for {describe(case)}' if case else ''}; loosen it, or change the space."
            )

    def allows(self, point: Point) -> bool:
        if point not in self.space or self._where is None:
            return point in self.space
        config = self.space.config(point)
        try:
            taken = {key: config[key] for key in self._taken if key in config}
            return bool(self._where(**taken, **self._case))
        except Exception as error:
            error.add_note(f"where= raised this for {name_of(config)}.")
            raise


def regions(
    space: Space, where: Callable[..., object] | None, cases: Iterable[Case], trials: int, seed: int
) -> list[Region]:
    """Return a region for each case. Cases that `where` cannot tell apart share one."""
    if not (where is None or callable(where)):
        raise TypeError(f"where = {where!r} is not a function; pass one of the space's keys.")
    signature = signature_of(where) if where else None
    known: dict[str, Region] = {}
    found = []
    for case in cases:
        named = {key: x for key, x in case.items() if signature and key in signature.parameters}
        if (text := describe(named)) not in known:
            if where is not None:
                require_keys("where", where, {**space.axes, **named}, whose="the")
            known[text] = Region(space, where, named, trials, seed)
        found.append(known[text])
    return found


def name_of(config: Mapping[str, Any]) -> str:
    return describe(config) if config else "the defaults"


def _axis(key: object, values: object) -> dict[str, Any]:
    """Check one key's values, and return each of them once, under its text."""
    if not isinstance(key, str):
        raise TypeError(f"space has the key {key!r}; name each key with text.")
    argument = f"space[{key!r}]"
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"{argument} = {values!r} is not a list of values; pass [{values!r}].")
    if not (listed := _bounded(argument, values)):
        raise ValueError(f"{argument} = {values!r} leaves the space empty; give it a value.")
    if isinstance(values, set | frozenset):  # Their order may differ in the process that resumes.
        is_numeric = all(isinstance(value, int | float) for value in listed)
        listed.sort(key=lambda value: value if is_numeric else describe({key: value}))
    axis: dict[str, Any] = {}
    for value in listed:
        first = axis.setdefault(text := describe({key: value}), value)
        if not _is_same(first, value):
            raise ValueError(
                f"{argument} has two values that both read as {text}; pass names, and look the "
                "values up in the function."
            )
    return axis


def _is_same(one: object, other: object) -> bool:
    with suppress(ValueError, RuntimeError):  # Arrays compare element by element.
        return one is other or bool(one == other)
    return False


def _bounded(argument: str, values: Iterable[Any]) -> list[Any]:
    if len(listed := list(itertools.islice(values, MOST_VALUES + 1))) > MOST_VALUES:
        raise ValueError(f"{argument} holds over {MOST_VALUES:,} values; pass fewer.")
    return listed
