"""The instructions of a listing that matter, whatever its instruction set."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

Role = Literal["load", "store", "bulk copy", "cross-lane", "matrix", "fma", "arithmetic", "spill"]


class Instruction(NamedTuple):
    """One line of assembly. `bits` is what one lane of a GPU, or one core of a CPU, handles."""

    role: Role
    text: str
    bits: int = 0
    kind: str = ""
    source: tuple[tuple[int, int], ...] = ()
    """On a GPU, the line and the column that it came from, and then those of each caller."""


def by_width(instructions: Iterable[Instruction], *roles: Role) -> dict[int, int]:
    widths = Counter(each.bits for each in instructions if each.role in roles)
    return dict(sorted(widths.items(), reverse=True))


def by_kind(instructions: Iterable[Instruction], role: Role) -> dict[str, int]:
    return dict(Counter(each.kind for each in instructions if each.role == role).most_common())


def main_width(counts: Mapping[int, int]) -> int | None:
    """The width that carries the most bytes; of two that tie, the wider."""
    return max(counts, key=lambda bits: (bits * counts[bits], bits), default=None)
