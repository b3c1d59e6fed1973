"""Follow the jumps of a CPU function: its loops, and what holds on every path to a line."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

Edge = tuple[int, int]
Registers = frozenset[str]


def jumps(code: list[str]) -> list[Edge]:
    """Where control can go from each line."""
    labels = {line[:-1]: index for index, line in enumerate(code) if line.endswith(":")}
    edges = []
    for index, line in enumerate(code):
        if (target := line.rpartition(" ")[2]) in labels:
            edges.append((index, labels[target]))
        elif re.match(r"jmpq? \*|br ", line):  # A jump table may lead to any label.
            edges += [(index, label) for label in labels.values()]
        if not re.match(r"(jmpq?|retq?|br?)( |$)", line):
            edges.append((index, index + 1))
    return edges


def find_loops(edges: list[Edge]) -> Iterator[set[int]]:
    """The lines of each loop. Cutting the ways into a loop's entries leaves those within it."""
    if not edges:
        return
    lines = max(map(max, edges)) + 1
    graph = coo_array(([1] * len(edges), tuple(zip(*edges, strict=True))), shape=(lines, lines))
    component = connected_components(graph, connection="strong")[1].tolist()
    for number, size in Counter(component).items():
        if size > 1:
            loop = {line for line in range(lines) if component[line] == number}
            entries = {to for start, to in edges if to in loop and start not in loop}
            inside = loop - (entries or {min(loop)})
            yield loop
            yield from find_loops(
                [(start, to) for start, to in edges if start in loop and to in inside]
            )


def on_every_path(code: list[str], step: Callable[[str, Registers], Registers]) -> list[Registers]:
    """For each line, the registers that have some property however the line is reached.

    `step` takes a line and the registers that have it before, and gives those that do after.
    """
    successors = defaultdict(list)
    for start, to in jumps(code):
        successors[start].append(to)
    known: dict[int, Registers] = {0: frozenset()}
    pending = [0]
    while pending:
        if (line := pending.pop()) < len(code):
            after = step(code[line], known[line])
            for to in successors[line]:
                if to not in known or not known[to] <= after:
                    known[to] = known.get(to, after) & after
                    pending.append(to)
    return [known.get(line, frozenset()) for line in range(len(code))]
