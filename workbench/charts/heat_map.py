"""A space of configurations over one or two of its keys."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize, to_rgb
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Polygon
from matplotlib.transforms import ScaledTranslation

from workbench.charts import style
from workbench.charts.labels import panel_axes, plain_log_ticks
from workbench.figures import times

_MOST_VALUES, _MOST_TICKS = 40, 16
_MOST_LABELLED = (12, 14)  # Columns and rows.
_HATCH = "////"
_WHOLE = np.array([(-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)])
_STRIP = np.array([(-0.5, -0.5), (0.5, -0.5), (0.5, -0.3), (-0.5, -0.3)])
_MARKS = {  # By verdict.
    "best": ("winner", "*", 15),
    "same": ("tied with it", "o", 6),
    "unresolved": ("unresolved", "D", 5),
}


class Panel(NamedTuple):
    title: str
    subtitle: str
    points: pd.DataFrame
    """A row a configuration: `cell` (its text on each axis), `value`, `failed` and `verdict`."""
    is_timed: bool
    """Whether `value` is a slowdown, or else an occupancy."""


def plot_heat_maps(
    panels: Sequence[Panel],
    axes: Mapping[str, Sequence[str]],
    others: Sequence[str],
    ax: Axes | None,
) -> Axes | Figure:
    """`axes` has the values of one or two keys, in order. A cell is the best over the `others`."""
    size = (6.4 if len(panels) == 1 else 4.8, 4.8 if len(axes) == 2 else 2.8)
    all_axes, drawn_on = panel_axes(len(panels), ax, size, across=2, choose="name one case")
    for panel_ax, panel in zip(all_axes, panels, strict=True):
        image = _draw_cells(panel_ax, panel, axes)
        style.set_title(panel_ax, panel.title, panel.subtitle)
        if panel.points["value"].notna().any():
            _add_colour_bar(panel_ax, image, panel.is_timed, others)
    return drawn_on


def _draw_cells(ax: Axes, panel: Panel, axes: Mapping[str, Sequence[str]]) -> AxesImage:
    points = panel.points
    ticks = [_ticks(x, [cell[i] for cell in points["cell"]]) for i, x in enumerate(axes.values())]
    columns, rows = (*ticks, [""])[:2]
    values = points["value"].dropna()
    norm = LogNorm(1, max([1.5, *values])) if panel.is_timed else Normalize(0, 1)
    colours = colormaps[style.SEQUENTIAL + "_r" * panel.is_timed]
    is_roomy = len(columns) <= _MOST_LABELLED[0] and len(rows) <= _MOST_LABELLED[1]

    grid, legend = np.full((len(rows), len(columns)), math.nan), dict[str, Artist]()
    # A cell's number and its mark are those of one row: the winner's, or else its best.
    ranked = points.assign(loses=points["verdict"] != "best")
    ranked = ranked.sort_values(["loses", "value"], ascending=[True, panel.is_timed], kind="stable")
    marked = ranked.drop_duplicates("cell")["verdict"]
    for cell, group in ranked.groupby("cell", sort=False):
        texts = (*cell, "")  # type: ignore[misc]
        column, row = columns.index(texts[0]), rows.index(texts[1])
        grid[row, column] = value = group["value"].iloc[0]
        ink = style.INK
        if not math.isnan(value):
            ink = "black" if sum(to_rgb(colours(norm(value)))) > 1.3 else "white"
        label = times(value) if panel.is_timed else f"{value:.0%}"
        if math.isnan(value):
            label = "" if group["failed"].all() else "right"
        if is_roomy:
            ax.text(column, row - 0.04, label, ha="center", va="center", color=ink, fontsize=8)
        if group["failed"].any():
            outline = _WHOLE if group["failed"].all() else _STRIP
            look: dict[str, Any] = {
                "facecolor": style.PAPER,
                "edgecolor": style.ALERT,
                "hatch": _HATCH,
            }
            ax.add_patch(Polygon(outline + np.array([column, row]), linewidth=0, **look))
            legend["failed" if outline is _WHOLE else "a strip: some failed"] = Patch(
                linewidth=0, **look
            )
        if (verdict := group["verdict"].iloc[0]) in _MARKS:
            mark, marker, size = _MARKS[verdict]
            shown, total = ((x == verdict).sum() for x in (marked, points["verdict"]))
            mark += f" ({shown} of {total} shown)" * bool(shown < total)
            dot: dict[str, Any] = {
                "marker": marker,
                "markersize": size,
                "color": "white",
                "mec": "black",
                "ls": "",
            }
            shift = (0.3, 0.26) if is_roomy else (0, 0)
            ax.add_line(Line2D([column + shift[0]], [row + shift[1]], **dot))
            legend[mark] = Line2D([], [], **dot)
    if points["cell"].nunique() < grid.size:
        legend["not tried"] = Patch(facecolor=style.PAPER, edgecolor=style.MUTED, linewidth=0.6)

    image = ax.imshow(grid, cmap=colours, norm=norm, origin="lower", aspect="auto")
    _label_axes(ax, list(axes), columns, rows)
    _add_legend(ax, legend)
    return image


def _add_colour_bar(ax: Axes, image: AxesImage, is_timed: bool, others: Sequence[str]) -> None:
    bar = ax.figure.colorbar(image, ax=ax)
    lines = ["time over the winner's" if is_timed else "occupancy, which is not speed"]
    lines += [style.literal(f"at the best {', '.join(others)}", 40)] * bool(others)
    bar.set_label("\n".join(lines), color=style.INK, fontsize=style.FONT_POINTS)
    bar.ax.tick_params(labelsize=style.FONT_POINTS, labelcolor=style.INK)
    if is_timed:
        plain_log_ticks(bar.ax.yaxis, "×")
    else:
        bar.ax.yaxis.set_major_formatter("{x:.0%}")


def _add_legend(ax: Axes, entries: dict[str, Artist]) -> None:
    """Below the ticks and the label, since the colour bar is at the side."""
    if names := sorted(
        entries, key=lambda name: (name != "winner", isinstance(entries[name], Patch), name)
    ):
        ax.legend(
            [entries[name] for name in names],
            names,
            loc="upper left",
            bbox_to_anchor=(0, 0),
            bbox_transform=ax.transAxes + ScaledTranslation(0, -0.6, ax.figure.dpi_scale_trans),
            borderaxespad=0,
            borderpad=0,
            ncols=2,
            frameon=False,
            fontsize=style.FONT_POINTS,
            labelcolor=style.INK,
        )


def _ticks(values: Sequence[str], tried: Sequence[str]) -> list[str]:
    """A long axis keeps only the values that were tried."""
    seen = set(tried)
    kept = [value for value in values if len(values) <= _MOST_VALUES or value in seen]
    return list(dict.fromkeys([*kept, *tried])) or list(values[:1])


def _label_axes(ax: Axes, keys: list[str], columns: list[str], rows: list[str]) -> None:
    ax.grid(False)
    for axis, key, texts in zip((ax.xaxis, ax.yaxis), [*keys, ""], (columns, rows), strict=False):
        places = range(0, len(texts) if key else 0, math.ceil(len(texts) / _MOST_TICKS))
        width = max(6, 60 // len(places)) if axis is ax.xaxis else 24
        axis.set_ticks(places, [style.literal(texts[place], width) for place in places])
        axis.set_label_text(style.literal(key), color=style.INK)
