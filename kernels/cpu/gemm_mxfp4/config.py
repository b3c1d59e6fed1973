"""The choices that a GEMM plan is made from. `layout` defines the terms."""

from dataclasses import dataclass
from typing import Literal

from workbench.arguments import require_choice

from ..configs import check_config
from ..simd import InstructionSet

_MAX_SUBGROUPS_PER_GROUP = 16  # with blocks of two elements


@dataclass(frozen=True, kw_only=True, eq=False)  # Hashing its fields would show in a small call.
class GemmConfig:
    isa: InstructionSet
    narrowest_accumulator: Literal["folded", "int32", "float64", "wide"]
    """A tile whose sums need more bits takes a wider one. The results are the same."""
    tile_rows: int
    tile_registers: int
    """Vectors of int32 in one row of a tile."""
    shifted_rows: int
    """Rows of a tile that are multiplied at once where nothing is folded: each needs two sums."""
    chunk_subgroups: int
    """How much of a panel of B is packed at a time."""
    min_tiles_per_task: int
    max_tiles_per_task: int
    """B is packed once for so many, so strips are as tall as leaves each thread its tasks."""
    max_panels_per_task: int
    tasks_per_thread: int
    """A task takes several panels only if each thread is left this many tasks."""
    packing_elements_per_task: int
    """In the pass before the product."""
    products_per_thread: int
    """The least work for which one more thread is used."""
    min_rows_to_pack: int
    """With fewer rows of A, B is multiplied as it lies."""

    def __post_init__(self) -> None:
        check_config(self)
        accumulators = "folded", "int32", "float64", "wide"
        require_choice("narrowest_accumulator", self.narrowest_accumulator, accumulators)
        if self.tile_rows % self.shifted_rows:
            raise ValueError(
                f"shifted_rows = {self.shifted_rows} does not divide tile_rows = {self.tile_rows}."
            )
        if self.chunk_subgroups % _MAX_SUBGROUPS_PER_GROUP:
            raise ValueError(
                f"chunk_subgroups = {self.chunk_subgroups} would split a group; "
                f"use a multiple of {_MAX_SUBGROUPS_PER_GROUP}."
            )
