"""What it costs to load a layout from global memory, or to read it from shared memory."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from workbench.lanes.layouts.layout import (
    Layout,
    check_layout,
    without_repeated_slots,
)
from workbench.lanes.precision import parse_dtype
from workbench.lanes.shapes import PADDING, SECTOR_BYTES, Indices, as_count, counted

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BANKS, BANK_BYTES = 32, 4
VECTOR_BITS = (128, 64, 32, 16, 8)
_LOADS_DRAWN = 16


@dataclass(frozen=True)
class MemoryAccess:
    """The cost of bringing one tile into its registers, summed over its warps."""

    vector_bits: int
    loads: int
    """Load instructions, one for a whole warp."""
    sectors: int
    """32-byte sectors, counted once for each instruction that touches them."""
    efficiency: float
    """The share of those sectors' bytes that the instructions asked for."""
    bank_conflicts: int
    """Extra turns that the same loads would take from shared memory."""
    conflict_ways: int
    """The most turns that one bank imposes: 1 is free of conflicts."""
    _first_bytes: Indices = field(compare=False)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the first loads: a box for each sector, and in it each lane's bytes."""
        from workbench.lanes.drawing.pictures import draw_loads

        shown = self._first_bytes[:_LOADS_DRAWN]
        cropped = f" Only the first {len(shown)} loads are shown." * (len(shown) < self.loads)
        title = f"{self.vector_bits}-bit loads"
        return draw_loads(ax, shown, self.vector_bits // 8, title, f"{self}.{cropped}")

    def __repr__(self) -> str:
        conflicts = counted(self.bank_conflicts, "bank conflict")
        return (
            f"{counted(self.loads, 'load')} of {self.vector_bits} bits a lane, "
            f"{counted(self.sectors, 'sector')}, {self.efficiency:.0%} coalesced; "
            f"from shared memory, {conflicts}"
            + (f" (up to {self.conflict_ways}-way)" if self.bank_conflicts else "")
        )


def memory_access(
    layout: Layout, dtype: object, *, vector_bits: int | None = None, row_stride: int | None = None
) -> MemoryAccess:
    """Count loads, sectors and bank conflicts for a row-major tile at an aligned address.

    `vector_bits` is the width of one lane's load: by default the widest that the layout allows.
    `row_stride` is the distance between rows, in elements: by default the row's length.
    """
    check_layout("layout", layout)
    element_bits = parse_dtype(dtype)[1]
    offsets = _offsets(layout, row_stride)
    legal = [
        bits
        for bits in VECTOR_BITS
        if bits >= element_bits and _vectorizes(offsets, bits // element_bits)
    ]
    bits = legal[0] if vector_bits is None else as_count("vector_bits", vector_bits)
    if bits not in legal:
        raise ValueError(
            f"vector_bits = {bits} is no legal load of {dtype} for {layout!r}, since a lane's "
            f"elements must be adjacent and aligned; pass one of {legal}."
        )

    starts = offsets[:, :: bits // element_bits].reshape(layout.warps, layout.lanes, -1)
    instructions = starts.transpose(0, 2, 1).reshape(-1, layout.lanes)
    instructions = instructions[(instructions != PADDING).any(axis=1)]
    # An aligned vector never straddles a sector.
    sectors = count_sectors(instructions * element_bits // 8, instructions != PADDING)
    bytes_asked_for = int(_distinct(instructions)[1].sum()) * bits // 8
    first_bytes = np.where(instructions == PADDING, PADDING, instructions * element_bits // 8)
    turns = bank_turns(first_bytes, bits // 8)
    return MemoryAccess(
        vector_bits=bits,
        loads=len(instructions),
        sectors=sectors,
        efficiency=bytes_asked_for / (sectors * SECTOR_BYTES),
        bank_conflicts=int((turns - 1).sum()),
        conflict_ways=int(turns.max()),
        _first_bytes=first_bytes,
    )


def _offsets(layout: Layout, row_stride: int | None) -> Indices:
    """[threads, slots] offsets in elements, with the slots in the order of their addresses."""
    cols = layout.shape[-1] if layout.shape else 1
    stride = cols if row_stride is None else as_count("row_stride", row_stride, least=cols)
    elements = without_repeated_slots(layout.elements())
    # A compiler is free to name registers in any order that is the same for all lanes.
    first_held = np.where(elements == PADDING, layout.size, elements)[0]
    elements = elements[:, np.argsort(first_held, kind="stable")]
    return np.where(elements == PADDING, PADDING, elements // cols * stride + elements % cols)


def _vectorizes(offsets: Indices, width: int) -> bool:
    if offsets.shape[1] % width:
        return False
    vectors = offsets.reshape(-1, width)
    vectors = vectors[(vectors != PADDING).any(axis=1)]
    return bool((vectors == vectors[:, :1] // width * width + np.arange(width)).all())


def count_sectors(addresses: Indices, is_active: np.typing.NDArray[np.bool_]) -> int:
    """Count the sectors that each row of byte addresses touches. A row is a warp's instruction."""
    sectors = addresses // SECTOR_BYTES
    from_zero = sectors - sectors.min(initial=0, where=is_active)
    return int(_distinct(np.where(is_active, from_zero, PADDING))[1].sum())


def fewest_sectors(addresses: Indices, is_active: np.typing.NDArray[np.bool_], width: int) -> int:
    """The sectors that each row's distinct elements, of `width` bytes, would fill side by side."""
    from_zero = addresses - addresses.min(initial=0, where=is_active)
    elements = _distinct(np.where(is_active, from_zero, PADDING))[1].sum(axis=1)
    return int((-(-elements * width // SECTOR_BYTES)).sum())


def _distinct(rows: Indices) -> tuple[Indices, np.typing.NDArray[np.bool_]]:
    """Each row sorted, and where in it a value other than padding first appears."""
    ordered = np.sort(rows, axis=1)
    return ordered, np.diff(ordered, axis=1, prepend=PADDING) != 0


def bank_turns(first_bytes: Indices, lane_bytes: int, banks: int = BANKS) -> Indices:
    """The turns taken by each phase: the adjacent lanes whose accesses could fill the banks once.

    A row of `first_bytes` is a warp's instruction, with each lane's address or PADDING.
    """
    phase = banks // max(1, lane_bytes // BANK_BYTES)
    spare = -first_bytes.shape[1] % phase
    phases = np.pad(first_bytes, ((0, 0), (0, spare)), constant_values=PADDING).reshape(-1, phase)
    # Aligned vectors meet in all their banks or in none, so their first words tell.
    words = phases // BANK_BYTES
    words, first = _distinct(words[(words != PADDING).any(axis=1)])
    places = np.arange(len(words))[:, None] * banks + words % banks
    words_a_bank = np.bincount(places[first], minlength=len(words) * banks).reshape(-1, banks)
    return np.asarray(words_a_bank.max(axis=1))
