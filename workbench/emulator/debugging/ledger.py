"""Give each inf and NaN a key that says where it was made, and pass keys on through operations.

An *event* is one execution of an operation that made some. A key is an int64 that holds the event's
number and the element's index in it. A finite element has the key 0. Where keys meet, the largest
goes on, so they count down with time: the earliest wins, and a fault wins over an inf that is
*meant*, such as a mask's.

An element that a `tl.where`, a mask or exp(-inf) throws away takes its key with it. So the keys
that are left in the outputs are of just the events that matter.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import count
from typing import NamedTuple

import numpy as np

from workbench.emulator.debugging.origins import Origin
from workbench.emulator.ir.values import Array

CONSTANT = 1
"""The key of a constant. The compiler moves those, so each takes the line that first uses it."""
_MEANT, _FAULT, _INDEX_BITS = 1 << 61, 1 << 62, 32
_LINE_BYTES = 16 << 20  # Of one operation's events. Past that they keep the program alone.
_EVENT_BYTES = 2048

INF, MINUS_INF, NAN = 1, 2, 3
VALUES = {NAN: math.nan, INF: math.inf, MINUS_INF: -math.inf}

Rule = Callable[[list[Array | None]], Array | None]
"""It takes keys for each operand, and gives each element of the result the largest that it uses."""


class Keyed(NamedTuple):
    """An operand that is not all finite."""

    classes: Array | None
    """Each element's INF, MINUS_INF or NAN, and 0 where it is finite. Integers have none."""
    keys: Array

    def of(self, wanted: Sequence[int]) -> Array:
        return self.keys if self.classes is None else self.keys * np.isin(self.classes, wanted)


class Fresh(NamedTuple):
    """Elements of a result that have no key to inherit, all of one class."""

    elements: Array
    value: float
    is_constant: bool
    parents: Array | None
    """For a NaN, the key of the inf that it was made of."""


@dataclass
class Event:
    describe: Callable[[int], Origin]
    parents: Array | None = None
    """By the element's index."""
    account: Hashable = None
    size: int = 0


def classes_of(values: Array) -> Array:
    classes: Array = np.isnan(values) * np.int8(NAN)
    return classes + np.isinf(values) * (np.int8(INF) + (values < 0))


@cache
def clean(axes: int) -> Array:
    """The keys of a value that is all finite."""
    return np.zeros((1,) * axes, np.int64)


def is_meant(keys: Array) -> Array:
    return (keys > 0) & (keys < _MEANT)


def is_fault(keys: Array) -> Array:
    return keys > _MEANT


def passed_on(
    classes: Array,
    operands: Sequence[Keyed | None],
    rule: Rule,
    make: Callable[[Fresh], Array],
    alike: Rule | None = None,
) -> Array:
    """Return a result's keys. `make` gives those of the elements that are first made here.

    An element inherits from an operand of its own class, by the rule `alike` if there is one. An
    inf also inherits from one of the other sign, but a NaN that is made of an inf is new.
    """

    def used(by: Rule, *wanted: int) -> Array:
        keys = [x and x.of(wanted) for x in operands]
        found = by(keys) if any(x is not None and x.any() for x in keys) else None
        return clean(classes.ndim) if found is None else found

    infinite, result = used(rule, INF, MINUS_INF), np.zeros(classes.shape, np.int64)
    for kind, value in VALUES.items():
        if not (here := classes == kind).any():
            continue
        keys = used(alike or rule, kind)
        keys = keys if kind == NAN else np.where(keys > 0, keys, infinite)
        for key in (0, CONSTANT):
            if (new := here & (keys == key)).any():
                parents = infinite if kind == NAN and not key else None
                keys = np.where(new, make(Fresh(new, value, bool(key), parents)), keys)
        result = np.where(here, keys, result)
    return result


class Ledger:
    def __init__(self) -> None:
        self._events: dict[int, Event] = {}
        self._numbers = count()
        self._shared: dict[Hashable, int] = {}
        self._spent: Counter[Hashable] = Counter()
        self._unstored: set[int] = set()

    def has_room(self, account: Hashable) -> bool:
        return self._spent[account] < _LINE_BYTES

    def add(self, event: Event, indices: Array) -> Array:
        """Keep a fault with all its details, and return the keys of these elements."""
        self._events[number := next(self._numbers)] = event
        event.size += _EVENT_BYTES
        self._spent[event.account] += event.size
        self._unstored.add(number)
        return _keys(_FAULT, number, indices)

    def shared(
        self,
        identity: Hashable,
        describe: Callable[[int], Origin],
        indices: Array,
        *,
        meant: bool = False,
    ) -> Array:
        """The keys of an event that stands for all with this identity, and holds no arrays."""
        if identity not in self._shared:
            self._shared[identity] = next(self._numbers)
            self._events[self._shared[identity]] = Event(describe)
        return _keys(_MEANT if meant else _FAULT, self._shared[identity], indices)

    def note_stored(self, keys: Array) -> None:
        """These keys have reached memory, so their events outlive the launch."""
        for number in self._unstored.intersection(_events_of(keys)) if self._unstored else ():
            self._unstored.discard(number)
            if (parents := self._events[number].parents) is not None:
                self.note_stored(parents)

    def end_launch(self) -> None:
        for number in self._unstored:
            event = self._events.pop(number)
            self._spent[event.account] -= event.size
        self._unstored.clear()

    def first(self, keys: Array) -> tuple[int, bool, int]:
        """Of these keys the one with the earliest cause, after its rank. A NaN tells more."""
        ordered = np.unique(keys)[::-1]
        firsts = ordered[np.unique(ordered >> _INDEX_BITS, return_index=True)[1]].tolist()
        return max((max(cause := self._parent(key), key), cause > key, key) for key in firsts)

    def origin(self, key: int) -> Origin:
        number, index = _parts(key)
        made = self._events[number].describe(index)
        if (parent := self._parent(key)) <= CONSTANT:
            return made
        earlier = self.origin(parent)
        return replace(earlier, then=made) if parent > _MEANT else replace(made, meant=earlier)

    def _parent(self, key: int) -> int:
        number, index = _parts(key)
        parents = self._events[number].parents
        return 0 if parents is None else int(parents.flat[index])


def _keys(top: int, number: int, indices: Array) -> Array:
    return top - 1 - (number << _INDEX_BITS) - indices.astype(np.int64)


def _parts(key: int) -> tuple[int, int]:
    return divmod((_FAULT if key > _MEANT else _MEANT) - 1 - key, 1 << _INDEX_BITS)


def _events_of(keys: Array) -> Iterable[int]:
    return np.unique((_FAULT - 1 - keys[is_fault(keys)]) >> _INDEX_BITS).tolist()  # type: ignore[no-any-return]
