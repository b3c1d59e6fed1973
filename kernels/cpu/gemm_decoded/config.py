"""The choices that a plan is made from."""

from dataclasses import dataclass
from typing import Literal

from workbench.arguments import require_choice

from ..configs import check_config
from ..simd import InstructionSet

MAX_CHUNK_BYTES = 1 << 15


@dataclass(frozen=True, kw_only=True, eq=False)
class DecodedConfig:
    isa: InstructionSet
    narrowest_accumulator: Literal["int32", "float64", "wide"]
    """Sums that need more bits take a wider one. The results are the same."""
    tile_rows: int
    tile_columns: int
    """A tile has a register of sums for each of its outputs."""
    chunk_bytes: int
    """How much of a row is decoded at a time."""
    rows_per_task: int
    max_columns_per_task: int
    tasks_per_thread: int
    """A task takes fewer columns, to leave each thread this many."""
    products_per_thread: int
    """The least work for which one more thread is used."""

    def __post_init__(self) -> None:
        check_config(self)
        accumulators = "int32", "float64", "wide"
        require_choice("narrowest_accumulator", self.narrowest_accumulator, accumulators)
        if self.tile_rows * self.tile_columns % (lanes := self.isa.vector_bits // 64):
            raise ValueError(
                f"a tile of {self.tile_rows} × {self.tile_columns} does not fill whole registers; "
                f"give it a multiple of {lanes} outputs."
            )
        if self.chunk_bytes % 256 or self.chunk_bytes > MAX_CHUNK_BYTES:
            raise ValueError(
                f"chunk_bytes = {self.chunk_bytes} is no multiple of 256 up to {MAX_CHUNK_BYTES}."
            )
