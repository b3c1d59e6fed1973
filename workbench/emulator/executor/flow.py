"""A function as basic blocks of ready steps: the form that the scheduler runs."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

from workbench.emulator.ir import Location, Operation


@dataclass(slots=True)
class Step:
    """One operation. A step with `effect` gets the running batch before its operands."""

    function: Callable[..., Any]
    operands: list[int]
    results: list[int]
    effect: bool = False
    op: Operation | None = None
    last_uses: list[int] = field(default_factory=list)
    passes_taint: Callable[..., Any] | None = None
    """It takes the batch, the operands and their taints, and returns the result's taint."""
    makes_taint: Callable[..., Any] | None = None
    """It takes the batch and the operands, and returns a new taint or None."""
    takes_separable: bool = False
    """If not, its function and `makes_taint` get each operand as a whole array."""


class Watch(NamedTuple):
    """What decides whether a `while` loop goes on. If none of it changes, the loop is waiting."""

    values: list[int]
    polls: bool
    """Whether it reads by atomics or volatile loads, and so expects another program to write."""
    location: Location


class Edge(NamedTuple):
    target: "BasicBlock"
    arguments: list[int]
    watch: Watch | None = None
    """Only an edge back to the top of a `while` loop has one."""


@dataclass(eq=False, slots=True)
class BasicBlock:
    """It ends in two edges and a condition, in one edge, or in none, which returns."""

    parameters: list[int]
    steps: list[Step] = field(default_factory=list)
    condition: int | None = None
    edges: list[Edge] = field(default_factory=list)
    follows_loops: bool = False
    """Whether a `while` loop ends here that lies in no other."""
    location: Location | None = None
    """Where its branch is in the source."""
    order: int = 0
    live: list[int] = field(default_factory=list)
    """The values that it or a later block needs on entry, besides its parameters."""


@dataclass
class Function:
    """Its blocks are in program order; the last one's parameters are what it returns."""

    blocks: list[BasicBlock]

    def __post_init__(self) -> None:
        for order, block in enumerate(self.blocks):
            block.order = order
        changed = True
        while changed:
            changed = any([_update_liveness(block) for block in reversed(self.blocks[:-1])])  # noqa: C419

    @cached_property
    def is_plain(self) -> bool:
        """Without branches or effects, it can be applied to arrays of any shape."""
        return len(self.blocks) == 2 and not any(step.effect for step in self.blocks[0].steps)

    @cached_property
    def polls(self) -> bool:
        return any(edge.watch and edge.watch.polls for block in self.blocks for edge in block.edges)

    @property
    def captured(self) -> list[int]:
        """The values that it takes from the function around it."""
        return self.blocks[0].live

    def rewritten(
        self,
        steps: Callable[[Step], Iterable[Step]],
        beside: Mapping[int, int] = MappingProxyType({}),
        first: Iterable[Step] = (),
    ) -> "Function":
        """A copy with `steps` in place of each step, which starts with the steps `first`.

        Each value in `beside` has another that goes with it from block to block.
        """
        copies = {block: replace(block, steps=[], live=[]) for block in self.blocks}
        copies[self.blocks[0]].steps += first
        for block, copy in copies.items():
            copy.steps += (new for step in block.steps for new in steps(replace(step)))
            if block is not self.blocks[0]:
                copy.parameters = block.parameters + [
                    beside[x] for x in block.parameters if x in beside
                ]
            copy.edges = []
            for target, arguments, watch in block.edges:
                pairs = zip(target.parameters, arguments, strict=True)
                more = [beside[argument] for parameter, argument in pairs if parameter in beside]
                copy.edges.append(Edge(copies[target], arguments + more, watch))
        return Function(list(copies.values()))


def _update_liveness(block: BasicBlock) -> bool:
    live = set() if block.condition is None else {block.condition}
    for edge in block.edges:
        live.update(edge.arguments, edge.target.live)
        if edge.watch:
            live.update(edge.watch.values)
    for step in reversed(block.steps):
        step.last_uses = list({*step.operands, *step.results} - live)
        live = live.difference(step.results).union(step.operands)
    before, block.live = len(block.live), list(live.difference(block.parameters))
    return len(block.live) != before
