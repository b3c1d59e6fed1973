"""`Profile.plot_access`: the bytes and sectors that a warp touches at one line."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from workbench.arguments import require_choice
from workbench.emulator.ir.values import Array
from workbench.emulator.memory.traffic import INACTIVE
from workbench.lanes.shapes import PADDING, SECTOR_BYTES
from workbench.profiling.gpu.accesses import FEW_ELEMENTS, FULL, Access
from workbench.profiling.gpu.costs import Costs
from workbench.profiling.source_view import source_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_INSTRUCTIONS_DRAWN = 8
_BULK_SECTORS_DRAWN = 64
_SOURCE_COLUMNS = 60


class _Picture(NamedTuple):
    kernel: str
    op: str
    lines: tuple[int, ...]
    """Its own, and its callers'."""
    sectors: int
    first_bytes: Array
    lane_bytes: int
    labels: list[str]
    subtitle: str


class Pictures:
    """It keeps what is drawn, and none of the launches' tensors."""

    def __init__(self) -> None:
        self._all: list[_Picture] = []

    def add(self, costs: Costs) -> None:
        self._all += [_picture(costs.kernel.name, x) for x in costs.accesses if x.elements]

    def plot(self, line: int, kernel: str | None, op: str | None, ax: Axes | None) -> Axes:
        from workbench.lanes.drawing.pictures import draw_sectors

        found = self._all
        for name, wanted in (("kernel", kernel), ("op", op)):
            if wanted is not None:
                require_choice(name, wanted, dict.fromkeys(getattr(x, name) for x in found))
                found = [x for x in found if getattr(x, name) == wanted]
        if not (own := [x for x in found if line in x.lines]):
            lines = ", ".join(map(str, sorted({x.lines[0] for x in found})))
            raise ValueError(f"line = {line} has no {op or 'load or store'}; choose from {lines}.")
        shown = max(own, key=lambda x: (x.lines[0] == line, x.sectors))
        title = f"The {shown.op} at line {shown.lines[0]} of {shown.kernel}"
        return draw_sectors(
            ax, shown.first_bytes, shown.lane_bytes, shown.labels, title, shown.subtitle
        )


def width_limit(limited_by: str) -> str:
    """A clause that says why an access is no wider."""
    clauses = {FULL: "", FEW_ELEMENTS: ", since a thread holds no more elements"}
    return clauses.get(limited_by, f", limited by {limited_by}")


def _picture(kernel: str, access: Access) -> _Picture:
    pattern, placement = access.typical, access.placement
    if placement.is_bulk:
        starts = np.unique(pattern[pattern != INACTIVE] // SECTOR_BYTES) * SECTOR_BYTES
        firsts, lane_bytes, labels = starts[None, :_BULK_SECTORS_DRAWN], SECTOR_BYTES, ["TMA"]
        how = "moves its whole tile by TMA, of which these are the first sectors"
    else:
        firsts, lane_bytes = (
            pattern[placement.elements[..., 0]],
            access.site.width * placement.vector,
        )
        rows = np.flatnonzero((firsts != INACTIVE).any(1))[:_INSTRUCTIONS_DRAWN].tolist()
        places = (divmod(row, placement.per_warp) for row in rows)
        firsts, labels = firsts[rows], [f"warp {x}, {access.name} {i + 1}" for x, i in places]
        how = f"moves {access.bits} bits a lane"
        how += width_limit(access.limited_by)
    origin = firsts.min(initial=1 << 62, where=firsts != INACTIVE) // SECTOR_BYTES * SECTOR_BYTES
    source = textwrap.shorten(source_of(*access.op.location), _SOURCE_COLUMNS, placeholder=" …")
    subtitle = (
        f"“{source}” {how}. In the launch it touches "
        f"{access.sectors:,} sectors, and needs {access.ideal_sectors:,}."
    )
    lines = tuple(x.line for x in (access.op.location, *access.op.callers))
    first_bytes = np.where(firsts == INACTIVE, PADDING, firsts - origin)
    drawn = first_bytes, lane_bytes, labels, subtitle
    return _Picture(kernel, access.name, lines, access.sectors, *drawn)
