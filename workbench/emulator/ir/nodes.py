"""A parsed module of TTIR or TTGIR. Values are numbers that are unique in the module."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from workbench.emulator.findings import place_name
from workbench.emulator.ir.values import DTYPES


class Type(NamedTuple):
    """A scalar has the shape (). A pointer's element type is "ptr"."""

    shape: tuple[int, ...]
    element: str
    pointee: str | None = None
    layout: str | None = None
    """In TTGIR, the text of the tile's layout. layouts.py reads it."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * DTYPES.get(self.element, DTYPES["i64"]).itemsize


class Location(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return place_name(self.file, self.line)


@dataclass(eq=False)
class Operation:
    name: str
    operands: list[int]
    results: list[int]
    operand_types: list[Type]
    result_types: list[Type]
    location: Location
    """The innermost line of the user's code that it came from."""
    inlined_at: tuple[tuple[int, int], ...] = ()
    """Its own line and column, and then each caller's. Later stages of the compiler keep these."""
    attributes: dict[str, str] = field(default_factory=dict)
    regions: list[list["Block"]] = field(default_factory=list)
    successors: list[str] = field(default_factory=list)
    callers: tuple[Location, ...] = ()
    """The lines of the user's code through which `location` was called, the innermost first."""

    def integer(self, attribute: str) -> int:
        return int(self.attributes[attribute])

    def integers(self, attribute: str) -> list[int]:
        return list(map(int, re.findall(r"-?\d+", self.attributes[attribute])))

    def flag(self, attribute: str) -> bool:
        return self.attributes.get(attribute, "false") != "false"

    def walk(self) -> Iterator["Operation"]:
        """Yield this operation and all those inside it, in the order of the text."""
        yield self
        for region in self.regions:
            for block in region:
                for operation in block.operations:
                    yield from operation.walk()


@dataclass(eq=False)
class Block:
    label: str = ""
    parameters: list[int] = field(default_factory=list)
    types: list[Type] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)


@dataclass(eq=False)
class Module:
    functions: dict[str, Operation]

    @cached_property
    def entry(self) -> Operation:
        """The kernel itself. The other functions are those that were not inlined."""
        functions = self.functions.values()
        return next(f for f in functions if f.attributes.get("sym_visibility") != "private")

    @cached_property
    def operations(self) -> list[Operation]:
        return [op for function in self.functions.values() for op in function.walk()]

    def named(self, *names: str) -> list[Operation]:
        return [op for op in self.operations if op.name in names]
