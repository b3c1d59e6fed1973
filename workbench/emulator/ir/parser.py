"""Parse TTIR or TTGIR in MLIR's generic form, in which every operation has one shape:

%results = "name"(%operands)[^successors] <{attributes}> ({regions}) : (types) -> types loc(...)
"""

import re
from collections import ChainMap
from collections.abc import Iterator
from itertools import count

from workbench.emulator.ir.nodes import Block, Location, Module, Operation, Type

_STRING = re.compile(r'"((?:[^"\\]|\\.)*)"')
_VALUE = re.compile(r"%[\w.$#-]+")
_HEAD = re.compile(r"(?:(?P<results>%.*?) = )?'(?P<name>\d+)'\((?P<operands>[^)]*)\)(?P<rest>.*)")
_ATTRIBUTE = re.compile(r"([\w.]+)(?: = (?:array<\w+:? ?([^>]*)>|dense<([^>]*)>|([^\s,}]+)))?")
_ARGUMENTS = re.compile(r"(arg_attrs) = \[(.*?)\]")
_TYPE = re.compile(r"(?:tensor<((?:\d+x)+))?((?:!tt\.ptr<)*)([a-zA-Z!][\w.]*)(?:, [\d']+>)?")
_LAYOUT = re.compile(r"tensor<[^#]*(#.*)>")
_LAYOUT_ALIAS = re.compile(r"#\w+\b(?!\.)")
_POSITION = re.compile(r"(#loc\d*)|'(\d+)':(\d+):(\d+)")

Position = tuple[str, int, int]


def parse(text: str, library: str, fallback: Location) -> Module:
    """An operation is located at its innermost line outside the folder `library`, if it has one."""
    (module,) = _Parser(text, library, fallback).region(ChainMap())[0].operations
    functions = [op for op in module.regions[0][0].operations if op.regions]
    return Module({each.attributes["sym_name"]: each for each in functions})


class _Parser:
    def __init__(self, text: str, library: str, fallback: Location) -> None:
        self._library, self._fallback, self._numbers = library, fallback, count()
        self._strings: list[str] = []
        # A string may hold anything, so each makes way for its number in single quotes.
        lines = [line.strip() for line in _STRING.sub(self._set_aside, text).splitlines()]
        self._aliases = dict(line.split(" = ", 1) for line in lines if line.startswith("#"))
        self._known_positions: dict[str, list[Position]] = {}
        self._known_types: dict[str, list[Type]] = {}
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
        positions = self._positions(location)
        users = (Location(*x[:2]) for x in positions if not x[0].startswith(self._library))
        return Operation(
            self._strings[int(head["name"])],
            [scope[name] for name in _VALUE.findall(head["operands"])],
            [scope[name] for name in _results(line)],
            self._types(operand_types),
            self._types(result_types[1:-1] if result_types[0] == "(" else result_types),
            next(users, self._fallback),
            tuple(position[1:] for position in positions),
            self._attributes(attributes),
            regions,
            re.findall(r"\^\w+", attributes),
            tuple(users),
        )

    def _attributes(self, text: str) -> dict[str, str]:
        found = {name: "".join(values) for name, *values in _ATTRIBUTE.findall(text)}
        found.update(_ARGUMENTS.findall(text))
        return {name: self._restored(value.lstrip("@")) for name, value in found.items()}

    def _types(self, text: str) -> list[Type]:
        if text not in self._known_types:
            self._known_types[text] = [self._type(each) for each in _split(text)]
        return self._known_types[text]

    def _type(self, text: str) -> Type:
        if (found := _TYPE.match(text)) is None:
            raise ValueError(f"Triton's IR has a type that cannot be read: {text!r}")
        shape, pointers, element = found.groups("")
        sizes = tuple(map(int, shape.split("x")[:-1]))
        layout = self._spelled_out(tile[1]) if (tile := _LAYOUT.fullmatch(text)) else None
        if not pointers:
            return Type(sizes, element, None, layout)
        return Type(sizes, "ptr", "ptr" if pointers.count("<") > 1 else element, layout)

    def _spelled_out(self, layout: str) -> str:
        return _LAYOUT_ALIAS.sub(lambda name: self._spelled_out(self._aliases[name[0]]), layout)

    def _positions(self, location: str) -> list[Position]:
        """The file, line and column of an operation, and then of each call that leads to it."""
        if location not in self._known_positions:
            positions: list[Position] = []
            for alias, file, line, column in _POSITION.findall(location):
                if alias:
                    positions += self._positions(self._aliases[alias])
                else:
                    positions.append((self._strings[int(file)], int(line), int(column)))
            self._known_positions[location] = positions
        return self._known_positions[location]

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


def _split(text: str) -> Iterator[str]:
    """Split at the commas that no angle brackets enclose."""
    depth = start = 0
    for mark in re.finditer(r"[<>,]", text):
        depth += (mark[0] == "<") - (mark[0] == ">")
        if mark[0] == "," and not depth:
            yield text[start : mark.start()].strip()
            start = mark.end()
    if text:
        yield text[start:].strip()
