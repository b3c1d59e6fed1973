"""The choices that a softmax plan is made from."""

from dataclasses import dataclass
from typing import Literal, get_args

from workbench.arguments import require_choice

from ..configs import check_config
from ..simd import InstructionSet

Algorithm = Literal["auto", "rows", "columns", "online"]


@dataclass(frozen=True, kw_only=True)
class SoftmaxConfig:
    isa: InstructionSet
    algorithm: Algorithm
    """The kernel to use; "auto" chooses by the shape and the strides."""
    vector_bits: int | None
    """The width of one load, or None for the instruction set's."""
    registers_per_step: int
    elements_per_thread: int
    """The least work for which one more thread is used."""
    tasks_per_thread: int
    short_row: int
    """Contiguous rows of up to so many elements are taken several at once."""
    max_lagging_row: int
    """A row of up to so many is over before the last one's sum is ready, so it is written later."""
    max_scratch_row: int
    """Rows of more elements go to the online kernel, which needs no scratch row."""
    panel_columns: int
    """About the most columns in one task of the columns kernel."""

    def __post_init__(self) -> None:
        check_config(self)
        require_choice("algorithm", self.algorithm, get_args(Algorithm))
        bits, widest = self.vector_bits, self.isa.vector_bits
        if bits is not None and (bits.bit_count() != 1 or bits > widest):
            raise ValueError(f"vector_bits = {bits} is no load; use a power of two to {widest}.")
