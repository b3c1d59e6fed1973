"""One thing to change in a kernel."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal[
    "narrow_access",
    "uncoalesced",
    "layout_conversion",
    "bank_conflicts",
    "not_pipelined",
    "underfilled",
    "masked_work",
    "spills",
    "not_vectorized",
]


@dataclass(frozen=True, repr=False)
class Advice:
    kind: Kind
    kernel: str
    file: str
    line: int
    message: str
    """The cause and the change, and what came of trying it, in whole sentences."""
    cost: float = 0.0
    """It orders the advice of one profile, and predicts no saving."""

    def __repr__(self) -> str:
        return f"{self.kind} in {self.kernel}, line {self.line}: {self.message}"
