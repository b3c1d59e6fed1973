"""A kernel's variable: one of its tiles, and the range of all its values in the order computed."""

import math
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from workbench.charts import style
from workbench.charts.labels import panel_axes

_PANEL_INCHES = (5.2, 3.8)
_SPECIALS: dict[str, Any] = {"NaN": np.isnan, "inf": np.isposinf, "-inf": np.isneginf}
_SPECIAL_COLOURS = (style.ALERT, "#F4B6D9", "#BBBBBB")  # None of them is in the colour map.
_MOST_MARKERS, _MOST_LINES = 100, 6


def plot_variable(
    frame: pd.DataFrame, index: int, tile: np.ndarray[Any, Any], ax: Axes | None
) -> Axes | Figure:
    """`frame` has the trace's rows of the variable, and `tile` is the value at `index`.

    A scalar gets only the range. A variable with one value, or a given `ax`, gets only the tile.
    """
    has_tile, row = tile.ndim > 0, frame.iloc[index]
    has_range = not has_tile or (len(frame) > 1 and ax is None)
    panels, drawn_on = panel_axes(has_tile + has_range, ax, _PANEL_INCHES, across=2, choose="")
    where = f"{row['kernel']}, program {row['program']}"
    if has_tile:
        title = f"{row['name']}, line {row['line']}, iteration {row['iteration']}"
        shape = "×".join(map(str, tile.shape))
        style.set_title(panels[0], title, f"{where}; {shape} of {row['dtype']}")
        _draw_tile(panels[0], tile.astype(np.float64))
    if has_range:
        what = "its least and greatest finite elements" if has_tile else f"{where}; {row['dtype']}"
        style.set_title(panels[-1], f"Each value of {row['name']}", what)
        _draw_range(panels[-1], frame, index if has_tile else None)
    return drawn_on


def _draw_tile(ax: Axes, tile: np.ndarray[Any, Any]) -> None:
    table = tile.reshape(-1, tile.shape[-1])
    options: dict[str, Any] = {"aspect": "auto", "interpolation": "nearest"}
    if np.isfinite(table).any():
        image = ax.imshow(np.ma.masked_invalid(table), cmap=style.SEQUENTIAL, **options)
        bar = ax.figure.colorbar(image, ax=ax, format="{x:g}")
        bar.ax.tick_params(labelsize=style.FONT_POINTS)
    entries = []
    for (name, test), colour in zip(_SPECIALS.items(), _SPECIAL_COLOURS, strict=True):
        if (found := test(table)).any():
            ax.imshow(np.ma.masked_equal(found, False), cmap=ListedColormap([colour]), **options)
            entries.append(Patch(color=colour, label=f"{name} ({found.sum():,})"))
    ax.grid(False)
    ax.set(xlabel="element" if tile.ndim == 1 else "column")
    ax.set(ylabel={1: "", 2: "row"}.get(tile.ndim, "row, over the leading axes"))
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    ax.yaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    if tile.ndim == 1:
        ax.set_yticks([])
    _legend(ax, entries)


def _draw_range(ax: Axes, frame: pd.DataFrame, shown: int | None) -> None:
    entries: list[Any] = []
    lines = frame.groupby(["function", "line"], sort=False)
    colours = [colour for colour in style.PALETTE if colour != style.ALERT]
    for number, ((_, line), rows) in enumerate(lines):
        colour, marker = colours[number % len(colours)], "o" if len(rows) <= _MOST_MARKERS else ""
        look: dict[str, Any] = {"color": colour, "marker": marker, "markersize": 3, "linewidth": 1}
        ax.fill_between(rows.index, rows["min"], rows["max"], color=colour, alpha=0.15, linewidth=0)
        if marker:
            ax.vlines(rows.index, rows["min"], rows["max"], color=colour, linewidth=0.6)
        ax.plot(rows.index, rows["min"], **look)
        entries += ax.plot(rows.index, rows["max"], label=f"line {line}", **look)
    entries = entries if len(entries) <= _MOST_LINES else []
    if len(bad := frame.index[frame["nonfinite"] > 0]):
        entries += ax.plot(
            *(bad, np.full(len(bad), 0.97), "x"),
            color=style.ALERT,
            markersize=5,
            transform=ax.get_xaxis_transform(),
            label="has an inf or a NaN",
        )
    steps = frame.groupby(["launch", "function", "line"])["iteration"].diff()
    if len(gaps := frame.index[steps > 1]):
        look = {"color": style.MUTED, "linestyle": ":", "label": "values were dropped"}
        entries.append(ax.axvline(gaps[0] - 0.5, **look))
    if shown is not None:
        entries.append(ax.axvline(shown, color=style.INK, linewidth=0.8, label="the tile shown"))
    ax.margins(y=0.12)
    ax.yaxis.set_major_formatter("{x:g}")  # An offset above the axis would cover the subtitle.
    ax.set(xlabel="index, in the order computed", ylabel="value")
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    _legend(ax, entries)


def _legend(ax: Axes, entries: list[Any]) -> None:
    if entries:
        ax.legend(
            handles=entries,
            loc="upper center",
            bbox_to_anchor=(0.5, -0.17),
            ncols=math.ceil(len(entries) / math.ceil(len(entries) / 3)),
            frameon=False,
            fontsize=style.FONT_POINTS,
            labelcolor=style.INK,
        )
