"""The choices that a codec plan is made from."""

from dataclasses import dataclass

from ..configs import check_config
from ..simd import InstructionSet


@dataclass(frozen=True, kw_only=True)
class CodecConfig:
    isa: InstructionSet
    elements_per_step: int
    """In one turn of the inner loop, unless a block is smaller."""
    elements_per_task: int

    def __post_init__(self) -> None:
        check_config(self)
        if self.elements_per_step < 8 or self.elements_per_step.bit_count() != 1:
            raise ValueError(
                f"elements_per_step = {self.elements_per_step} does not divide every block; "
                "use a power of two from 8."
            )
