"""Pictures of layouts, casts, reductions and loads, coloured by lane."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import Normalize
from matplotlib.ticker import MaxNLocator, MultipleLocator

from workbench.charts import style
from workbench.lanes.drawing.cells import COLUMNS, Cells, first_places, fit
from workbench.lanes.drawing.subjects import OwnerMap, Stage
from workbench.lanes.shapes import PADDING, SECTOR_BYTES, Indices, counted, spell

_CELL_INCHES = 0.2
_POINTS = 7.5
_MARGIN_CELLS = 2


def draw_layout(ax: Axes | None, layout: OwnerMap, summary: str) -> Axes:
    threads = first_places(layout) // layout.slots
    cells = fit(layout.shape, threads, most_rows=32)
    ax = _canvas(ax, len(cells.elements) + 1, cells.elements.shape[1], subtitle_lines=2)
    _draw_cells(ax, 1, cells, layout, threads)
    key = "warp:lane" if layout.warps > 1 else "lane"
    holder = "first holds" if layout.replication > 1 else "holds"
    subtitle = f"{summary}. A cell names the {key} that {holder} it. {cells.note}"
    style.set_title(ax, f"{layout.name}, {spell(layout.shape)}", subtitle)
    return ax


def draw_sides(
    ax: Axes | None,
    source: tuple[str, OwnerMap],
    result: tuple[str, OwnerMap],
    title: str,
    story: str,
) -> Axes:
    """Two captioned layouts of the same elements; those whose place differs are marked."""
    misplaced = first_places(source[1]) != first_places(result[1])
    sides = []
    for caption, layout in (source, result):
        threads = first_places(layout) // layout.slots
        sides.append((caption, layout, threads, fit(layout.shape, 2 * threads + misplaced, 16)))
    height = sum(len(cells.elements) + 3 for *_, cells in sides)
    ax = _canvas(ax, height, max(cells.elements.shape[1] for *_, cells in sides), subtitle_lines=2)
    top = 3
    for caption, layout, threads, cells in sides:
        ax.text(0, top - 1.2, f"{caption}. {cells.note}", fontsize=8, in_layout=False)
        _draw_cells(ax, top, cells, layout, threads)
        row, column = np.nonzero(misplaced[cells.elements] & (cells.elements != PADDING))
        corner = np.array([(0.65, 0), (1, 0), (1, 0.55)])
        marks = np.stack([column, row + top], axis=1)[:, None] + corner
        ax.add_collection(PolyCollection(list(marks), color=style.ALERT, linewidth=0, zorder=2.5))
        top += len(cells.elements) + 3
    if misplaced.any():
        story += f" A red corner marks each of the {misplaced.sum():,} misplaced elements."
    style.set_title(ax, title, story)
    return ax


def draw_reduction(ax: Axes | None, stages: Sequence[Stage], layout: OwnerMap, title: str) -> Axes:
    """A line of lanes for each stage, joined to the lanes that they read from."""
    threads = layout.warps * layout.lanes
    shown, pitch = min(threads, COLUMNS), 3
    ax = _canvas(ax, pitch * len(stages) - 1, shown, subtitle_lines=2, label_cells=4)
    for thread in range(shown):
        _label(ax, thread + 0.5, 0.6, _thread_name(thread, layout), color=style.MUTED)
    for number, stage in enumerate(stages):
        top = 1 + pitch * number
        holders = np.flatnonzero(stage.holds[:shown])
        _fill(ax, holders, np.full_like(holders, top), holders % layout.lanes, layout.lanes)
        _label(ax, 0, top + 0.5, f"{stage.label}  ", ha="right", fontsize=8)
        links = []
        for thread in holders.tolist():
            _label(ax, thread + 0.5, top + 0.5, _brief(float(stage.values[thread])))
            if 0 <= (source := stage.sources[thread]) < shown:
                links.append([(source + 0.5, top - pitch + 1), (thread + 0.5, top)])
        ax.add_collection(LineCollection(links, color=style.MUTED, linewidth=0.6))
    cropped = f" Only the first {shown} of {counted(threads, 'lane')} are shown." * (
        shown < threads
    )
    subtitle = f"{layout.name}, {spell(layout.shape)}: what each lane has after each step."
    style.set_title(ax, title, subtitle + cropped)
    return ax


def draw_loads(
    ax: Axes | None, first_bytes: Indices, lane_bytes: int, title: str, subtitle: str
) -> Axes:
    """A line for each [instruction, lane] row: the sectors that it moves, and the bytes used."""
    ax = style.axes(ax, (style.SIZE_INCHES[0] + 1, 1.3 + _CELL_INCHES * len(first_bytes)))
    for number, starts in enumerate(first_bytes, start=1):
        lane = np.flatnonzero(starts != PADDING)
        sectors = np.unique(starts[lane] // SECTOR_BYTES) * SECTOR_BYTES
        band = (number - 0.42, 0.84)
        moved = [(start, SECTOR_BYTES) for start in sectors]
        ax.broken_barh(moved, band, facecolor=style.GRID, linewidth=0)
        colours = _colours(lane, len(starts), strength=0.8)
        ax.broken_barh([(start, lane_bytes) for start in starts[lane]], band, facecolors=colours)
        ax.broken_barh(moved, band, facecolor="none", edgecolor=style.INK, linewidth=0.6)
    ax.grid(False)
    ax.margins(x=0.002)
    ax.set_ylim(len(first_bytes) + 0.6, 0.4)
    ax.set_yticks(range(1, len(first_bytes) + 1))
    ax.xaxis.set_major_locator(MultipleLocator(2 ** (int(ax.get_xlim()[1]).bit_length() - 4)))
    ax.set_xlabel("address (bytes)", fontsize=style.FONT_POINTS)
    ax.set_ylabel("load", fontsize=style.FONT_POINTS)
    style.set_title(ax, title, subtitle)
    return ax


def draw_sectors(
    ax: Axes | None,
    first_bytes: Indices,
    lane_bytes: int,
    labels: list[str],
    title: str,
    subtitle: str,
) -> Axes:
    """A line for each [instruction, lane] row, with the sectors that it touches side by side.

    Real addresses may lie megabytes apart, so what an instruction skips is only marked.
    """
    ax = style.axes(ax, (style.SIZE_INCHES[0], 1.9 + 1.6 * _CELL_INCHES * len(first_bytes)))
    lanes = first_bytes.shape[1]
    for number, starts in enumerate(first_bytes, start=1):
        lane = np.flatnonzero(starts != PADDING)
        sectors, places = np.unique(starts[lane] // SECTOR_BYTES, return_inverse=True)
        box, band = 1 - min(len(sectors) / 100, 0.2), (number - 0.3, 0.72)
        lefts = places + box * (starts[lane] % SECTOR_BYTES) / SECTOR_BYTES
        used = [(left, box * lane_bytes / SECTOR_BYTES) for left in lefts]
        ax.broken_barh([(x, box) for x in range(len(sectors))], band, color=style.GRID, linewidth=0)
        ax.broken_barh(used, band, color=_colours(lane, lanes, strength=1), linewidth=0.8)
        gaps = np.flatnonzero(np.diff(sectors) > 1) + 1
        ax.plot(
            gaps - (1 - box) / 2, [number - 0.42] * len(gaps), "v", color=style.ALERT, markersize=3
        )
    ax.grid(False)
    ax.margins(x=0.002)
    ax.set_ylim(len(first_bytes) + 0.6, 0.3)
    ax.set_yticks(range(1, len(first_bytes) + 1), labels)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 4, 8]))
    key = f"{SECTOR_BYTES}-byte sectors touched. Grey bytes are not used, and ▼ marks a jump."
    ax.set_xlabel(key, fontsize=style.FONT_POINTS)
    style.set_title(ax, title, subtitle)  # Before the colour bar narrows the room for its lines.
    if lanes > 1:
        scale = ScalarMappable(Normalize(0, lanes - 1), colormaps[style.SEQUENTIAL])
        bar = ax.figure.colorbar(scale, ax=ax, ticks=[0, lanes - 1], pad=0.015)
        bar.set_label("lane", fontsize=style.FONT_POINTS, labelpad=-8)
        bar.ax.tick_params(labelsize=style.FONT_POINTS)
    return ax


def _canvas(
    ax: Axes | None, rows: int, columns: int, subtitle_lines: int, label_cells: int = _MARGIN_CELLS
) -> Axes:
    """Axes in which a cell is one unit, with row 0 on top and room for labels on the left."""
    height = rows * _CELL_INCHES + 0.5 + 0.16 * subtitle_lines
    ax = style.axes(ax, (style.SIZE_INCHES[0] + 1, height))
    ax.set_axis_off()
    room = max(columns, 8)
    ax.set_xlim(-label_cells * room / COLUMNS, room + 0.1)
    ax.set_ylim(rows + 0.1, 0)
    return ax


def _draw_cells(ax: Axes, top: int, cells: Cells, layout: OwnerMap, threads: Indices) -> None:
    owners = np.where(cells.elements == PADDING, PADDING, threads[cells.elements])
    row, column = np.nonzero(owners != PADDING)
    _fill(ax, column, row + top, owners[row, column] % layout.lanes, layout.lanes)
    for y, x in zip(row.tolist(), column.tolist(), strict=True):
        _label(ax, x + 0.5, top + y + 0.5, _thread_name(owners[y, x], layout))
    _outline(ax, top, owners, color="white", linewidth=1.8)
    if layout.warps > 1:
        _outline(ax, top, owners // layout.lanes, color=style.INK, linewidth=1.1)
    for y, text in enumerate(cells.row_labels):
        _label(ax, 0, top + y + 0.5, f"{text} ", ha="right", color=style.MUTED, fontsize=6.5)
    every = 1 if len(cells.column_labels[-1]) <= 4 else 4
    for x in range(0, len(cells.column_labels), every):
        _label(ax, x + 0.5, top - 0.45, cells.column_labels[x], color=style.MUTED)


def _fill(ax: Axes, columns: Indices, rows: Indices, lane: Indices, lanes: int) -> None:
    colours = _colours(lane, lanes, strength=0.5)  # Pale, so that dark text stays legible.
    squares = np.stack([columns, rows], axis=1)[:, None] + [(0, 0), (1, 0), (1, 1), (0, 1)]
    ax.add_collection(
        PolyCollection(list(squares), facecolors=colours, edgecolors="white", linewidth=0.25)
    )


def _colours(lane: Indices, lanes: int, strength: float) -> Any:
    cycle = min(lanes, 64)
    full = colormaps[style.SEQUENTIAL](lane % cycle / max(cycle - 1, 1))
    return 1 - strength * (1 - full)


def _outline(ax: Axes, top: int, groups: Indices, **look: Any) -> None:
    """Draw the edges between cells of different groups."""
    across = zip(*np.nonzero(groups[1:] != groups[:-1]), strict=True)
    down = zip(*np.nonzero(groups[:, 1:] != groups[:, :-1]), strict=True)
    edges = [[(x, top + y + 1), (x + 1, top + y + 1)] for y, x in across]
    edges += [[(x + 1, top + y), (x + 1, top + y + 1)] for y, x in down]
    ax.add_collection(LineCollection(edges, **look))


def _label(ax: Axes, x: float, y: float, text: str, **look: Any) -> None:
    """Text that shrinks to fit a cell, however small the Axes are."""
    left, right = ax.get_xlim()
    cell_points = ax.bbox.width / ax.figure.dpi * 72 / (right - left)
    points = min(_POINTS, cell_points / (0.55 * max(len(text), 2)))
    look = {"ha": "center", "fontsize": points, "color": "#222222", **look}
    ax.text(x, y, text, va="center_baseline", in_layout=False, **look)


def _thread_name(thread: int, layout: OwnerMap) -> str:
    warp, lane = divmod(int(thread), layout.lanes)
    return f"{warp}:{lane}" if layout.warps > 1 else str(lane)


def _brief(value: float) -> str:
    """About four characters, which is what a cell has room for."""
    if value.is_integer() and abs(value) < 1e4:
        return f"{value:.0f}"
    text = f"{value:.3g}" if 1 <= abs(value) < 1e3 else f"{value:.2g}"
    return text.replace("e+0", "e").replace("e-0", "e-")
