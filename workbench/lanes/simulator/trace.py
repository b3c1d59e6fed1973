"""The record of every way in which a value left a lane."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Operation = Literal[
    "shuffle_xor",
    "shuffle_down",
    "shuffle_index",
    "shared_store",
    "shared_load",
    "barrier",
    "load",
    "matmul",
]


class Step(NamedTuple):
    op: Operation
    instructions: int
    """One for each warp and register, over all blocks. A barrier or matmul counts once a block."""
    offset: int | None = None
    sectors: int = 0

    def __str__(self) -> str:
        return self.op if self.offset is None else f"{self.op} {self.offset}"


@dataclass
class Trace:
    """The steps in their order, and a sentence for each race on shared memory."""

    steps: list[Step] = field(default_factory=list)
    races: list[str] = field(default_factory=list)

    @property
    def counts(self) -> dict[str, int]:
        """Totals, ready for `wb.count(**trace.counts)`."""

        def total(prefix: str) -> int:
            return sum(step.instructions for step in self if step.op.startswith(prefix))

        return {
            "shuffles": total("shuffle"),
            "loads": total("load"),
            "sectors": sum(step.sectors for step in self),
            "shared_accesses": total("shared"),
            "barriers": total("barrier"),
        }

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: int) -> Step:
        return self.steps[index]

    def __repr__(self) -> str:
        totals: Counter[str] = Counter()
        for step in self:
            totals[str(step)] += step.instructions
        lines = [f"  {name:<16} {total:>9,}" for name, total in totals.items()]
        lines += [f"  RACE: {race}" for race in dict.fromkeys(self.races)]
        return "\n".join(["Instructions:", *lines]) if lines else "Nothing left any lane."
