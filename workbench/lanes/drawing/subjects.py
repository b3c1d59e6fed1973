"""What the pictures need to know. Layouts and tiles draw themselves, so they lie above this."""

from typing import NamedTuple, Protocol

from workbench.lanes.precision import Array
from workbench.lanes.shapes import Indices, Shape


class OwnerMap(Protocol):
    """A `Layout`, as far as it is drawn."""

    @property
    def name(self) -> str: ...

    @property
    def shape(self) -> Shape: ...

    @property
    def warps(self) -> int: ...

    @property
    def lanes(self) -> int: ...

    @property
    def slots(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def replication(self) -> int: ...

    def elements(self) -> Indices: ...


class Stage(NamedTuple):
    """Each thread's first partial after one step, and the thread that it read from, or -1."""

    label: str
    values: Array
    holds: Array
    sources: Indices
