"""A parsed piece of assembly: a list of instructions, each with the function that it computes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from workbench.emulator.ir.values import Array

Function = Callable[..., Any]


class AssemblyError(Exception):
    """The assembly holds something that the interpreter lacks. The text names it."""


@dataclass(frozen=True)
class Jump:
    to: int


@dataclass(frozen=True)
class Access:
    """Its instruction computes an address, and then `count` elements for each of its values."""

    action: str
    """It is "load", "store", "cas", or an atomic's operation such as "add" or "umax"."""
    element: str
    """The type of an element, by its name in Triton's IR."""
    count: int = 1
    order: str = "weak"
    """It is "weak", "volatile", "relaxed", "acquire", "release" or "acq_rel"."""
    is_for_one_program: bool = False
    space: str = "global"


@dataclass(frozen=True)
class Fence:
    order: str


@dataclass(frozen=True)
class Special:
    """A read of what the hardware knows, such as "tid.x" or "time"."""

    name: str


@dataclass(frozen=True)
class Barrier:
    threads: int | None = None


@dataclass(frozen=True)
class Trap:
    pass


Effect = Access | Fence | Special | Barrier | Trap
"""What the machine cannot do by itself. Whoever runs it does that."""


class Source(NamedTuple):
    value: str | Array
    """A register's name, or a constant."""
    dtype: np.dtype[Any]


class Guard(NamedTuple):
    register: str
    wanted: bool


@dataclass
class Instruction:
    sources: Sequence[Source] = ()
    targets: Sequence[str | None] = ()
    compute: Function = lambda *values: values
    """It gives an array or several, for the targets or else for the effect."""
    effect: Effect | Jump | None = None
    complete: Function = lambda *values: values
    """It turns what the effect gives into the targets' values."""
    guard: Guard | None = None
    merges: bool = False
    """Whether it writes only part of its target, which is then its last source too."""
    flops: Mapping[str, int] = field(default_factory=dict)
    text: str = ""

    @property
    def reads(self) -> list[str]:
        sources = self.sources[:-1] if self.merges else self.sources
        names = [source.value for source in sources if isinstance(source.value, str)]
        return [*names, self.guard.register] if self.guard else names

    @property
    def writes(self) -> list[str]:
        return [name for name in self.targets if name]


Program = Sequence[Instruction]


def maybe_unset(program: Program, inputs: Iterable[str], outputs: Iterable[str]) -> set[str]:
    """The registers that some way through the program reads, or gives out, before it sets them."""
    found: set[str] = set()
    known, guarded = set(inputs), set[tuple[str, Guard]]()
    arriving: dict[int, list[set[str]]] = defaultdict(list)
    falls_through = True
    for index, each in enumerate([*program, Instruction()]):
        if ways := arriving[index]:
            known, guarded = set.intersection(*ways, *[known] * falls_through), set()
        found.update(x for x in each.reads if x not in known and (x, each.guard) not in guarded)
        for name in each.writes:
            if (
                not each.guard
                or (name, each.guard._replace(wanted=not each.guard.wanted)) in guarded
            ):
                known.add(name)
            else:
                guarded.add((name, each.guard))
            guarded = {pair for pair in guarded if pair[1].register != name}
        if isinstance(each.effect, Jump):
            arriving[each.effect.to].append(set(known))
        falls_through = not isinstance(each.effect, Jump) or each.guard is not None
    return found | set(outputs) - known


def origins(program: Program, register: str) -> set[str]:
    """The registers whose 64-bit values may flow into `register`. Memory is named ""."""
    found, pending = set(), [register]
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            for each in (each for each in program if name in each.writes):
                wide = [
                    x for x, dtype in each.sources if isinstance(x, str) and dtype.itemsize == 8
                ]
                pending += [""] if each.effect else wide
    return found
