"""Parse TTIR in MLIR's generic form, in which every operation has one shape:

    %results = "name"(%operands)[^successors] <{attributes}> ({regions}) : (types) -> types loc(...)

Values get numbers that are unique in the module.
"""

import math
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

_STRING = re.compile(r'"((?:[^"\\]|\\.)*)"')
_VALUE = re.compile(r"%[\w.$#-]+")
_HEAD = re.compile(r"(?:(?P<results>%.*?) = )?'(?P<name>\d+)'\((?P<operands>[^)]*)\)(?P<rest>.*)")
_ATTRIBUTE = re.compile(r"([\w.]+)(?: = (?:array<\w+:? ?([^>]*)>|dense<([^>]*)>|([^\s,}]+)))?")
_TYPE = re.compile(r"(?:tensor<((?:\d+x)+))?((?:!tt\.ptr<)*)([a-zA-Z!][\w.]*)(?:, [\d']+>)?")
_PLACE = re.compile(r"(#loc\d*)|'(\d+)':(\d+)")


class Type(NamedTuple):
    """A scalar has the shape (). A pointer's element is "ptr"."""

    shape: tuple[int, ...]
    element: str
    pointee: str | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass
class Operation:
    name: str
    operands: list[int]
    results: list[int]
    operand_types: list[Type]
    result_types: list[Type]
    place: Place
    attributes: dict[str, str] = field(default_factory=dict)
    regions: list[list["Block"]] = field(default_factory=list)
    successors: list[str] = field(default_factory=list)

    def integer(self, attribute: str) -> int:
        return int(self.attributes[attribute])

    def integers(self, attribute: str) -> list[int]:
        return [int(item) for item in self.attributes[attribute].split(",")]

    def flag(self, attribute: str) -> bool:
        return self.attributes.get(attribute, "false") != "false"

    def walk(self) -> Iterator["Operation"]:
        yield self
        for region in self.regions:
            for block in region:
                for operation in block.operations:
                    yield from operation.walk()


@dataclass
class Block:
    label: str = ""
    parameters: list[int] = field(default_factory=list)
    types: list[Type] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)


def parse(text: str, library: str, fallback: Place) -> dict[str, Operation]:
    """The module's functions by name.

    An operation's place is the innermost one outside the folder `library`, or else `fallback`.
    """
    (module,) = _Parser(text, library, fallback).region(ChainMap())[0].operations
    return {each.attributes["sym_name"]: each for each in module.regions[0][0].operations}


class _Parser:
    def __init__(self, text: str, library: str, fallback: Place) -> None:
        self._library, self._fallback, self._numbers = library, fallback, count()
        self._strings: list[str] = []
        # A string may hold anything, so each makes way for its number in single quotes.
        lines = [line.strip() for line in _STRING.sub(self._set_aside, text).splitlines()]
        self._aliases = dict(line.split(" = ", 1) for line in lines if line.startswith("#"))
        self._places: dict[str, Place | None] = {}
        self._lines = [line.partition("  //")[0] for line in lines if line and line[0] != "#"]
        self._lines.reverse()

    def region(self, outer: ChainMap[str, int]) -> list[Block]:
        scope, blocks = outer.new_child(self._definitions()), [Block()]
        while self._lines and not self._lines[-1].startswith("}"):
            line = self._lines.pop()
            if not line.startswith("^"):
                blocks[-1].operations.append(self._operation(line, scope))
                continue
            parameters = re.findall(r"(%[\w.$-]+): (.*?) loc\(", line)
            block = Block(
                re.split(r"[(:]", line)[0],
                [scope[name] for name, _ in parameters],
                [self._types(text)[0] for _, text in parameters],
            )
            blocks = [*blocks, block] if blocks[-1].operations else [block]
        return blocks

    def _definitions(self) -> dict[str, int]:
        """The values of the region ahead. A block may use what a later one defines."""
        names: list[str] = []
        depth = 0
        for line in reversed(self._lines):
            if line[0] == "}" and (depth := depth - 1) < 0:
                break
            if depth == 0 and line[0] in "%^":
                names += _VALUE.findall(line) if line[0] == "^" else _results(line)
            depth += line.endswith("{")
        return {name: next(self._numbers) for name in names}

    def _operation(self, line: str, scope: ChainMap[str, int]) -> Operation:
        if (head := _HEAD.fullmatch(line)) is None:
            raise ValueError(f"Triton's IR is not in the generic form: {line!r}")
        rest, regions = head["rest"], []
        while rest.endswith("{"):
            regions.append(self.region(scope))
            rest = f"{rest[:-1]} {self._lines.pop()}"
        attributes, _, signature = rest.rpartition(" : (")
        signature, _, location = signature.partition(" loc(")
        operand_types, _, result_types = signature.partition(") -> ")
        return Operation(
            self._strings[int(head["name"])],
            [scope[name] for name in _VALUE.findall(head["operands"])],
            [scope[name] for name in _results(line)],
            self._types(operand_types),
            self._types(result_types),
            self._place(location) or self._fallback,
            self._attributes(attributes),
            regions,
            re.findall(r"\^\w+", attributes),
        )

    def _attributes(self, text: str) -> dict[str, str]:
        found = {name: "".join(values) for name, *values in _ATTRIBUTE.findall(text)}
        return {name: self._restored(value.lstrip("@")) for name, value in found.items()}

    def _types(self, text: str) -> list[Type]:
        types = []
        for shape, pointers, element in _TYPE.findall(text):
            sizes = tuple(map(int, shape.split("x")[:-1]))
            pointee = "ptr" if pointers.count("<") > 1 else element
            types.append(Type(sizes, "ptr", pointee) if pointers else Type(sizes, element))
        return types

    def _place(self, location: str) -> Place | None:
        if location not in self._places:
            self._places[location] = next(filter(None, self._callers(location)), None)
        return self._places[location]

    def _callers(self, location: str) -> Iterator[Place | None]:
        for alias, string, line in _PLACE.findall(location):
            if alias:
                yield self._place(self._aliases[alias])
            elif not (file := self._strings[int(string)]).startswith(self._library):
                yield Place(file, int(line))

    def _set_aside(self, string: re.Match[str]) -> str:
        raw = re.sub(rb"\\([0-9A-F]{2}|.)", _unescaped, string[1].encode())
        self._strings.append(raw.decode(errors="replace"))
        return f"'{len(self._strings) - 1}'"

    def _restored(self, value: str) -> str:
        return self._strings[int(value[1:-1])] if re.fullmatch(r"'\d+'", value) else value


def _unescaped(escape: re.Match[bytes]) -> bytes:
    return bytes.fromhex(escape[1].decode()) if len(escape[1]) == 2 else escape[1]


def _results(line: str) -> list[str]:
    """`%a:2 = ...` defines `%a#0` and `%a#1`."""
    names = []
    for group in line.partition(" = ")[0].split(", ") if line[0] == "%" else ():
        name, _, several = group.partition(":")
        names += [f"{name}#{index}" for index in range(int(several))] if several else [name]
    return names


def entry(functions: Mapping[str, Operation]) -> Operation:
    return next(f for f in functions.values() if f.attributes.get("sym_visibility") != "private")
