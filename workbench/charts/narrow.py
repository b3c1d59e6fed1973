"""What the report needs of a chart: a layout for a phone, and whether a dark page may invert it."""

import base64
import copy
import io
import textwrap
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from workbench.charts.placing import PointNames
from workbench.notebook_host import COLOUR_SCALE, NARROW_CHART, in_report, shell

OURS, SUBTITLE = "ours", "subtitle"
"""The `gid` of a figure that we have made, and that of the line under a title."""
_INCHES, _DOTS_PER_INCH = 3.7, 200
_CHARACTERS, _LINE_INCHES = 50, 0.155


def offer_to_report() -> None:
    if in_report():
        shell().display_formatter.mimebundle_formatter.for_type(Figure, report_bundle)


def spaced() -> ConstrainedLayoutEngine:
    """It keeps one panel's title clear of the labels of the one before."""
    return ConstrainedLayoutEngine(hspace=0.05, wspace=0.04)


def report_bundle(figure: Figure) -> dict[str, str]:
    """What travels beside the figure's picture, in a report's notebook only."""
    if not in_report():
        return {}
    return _narrow_picture(figure) | ({COLOUR_SCALE: "yes"} if has_colour_scale(figure) else {})


def has_colour_scale(figure: Figure) -> bool:
    """True if it has an image, or a set of shapes that are told apart by their shades."""
    shapes = (each for ax in figure.axes for each in ax.collections)
    return any(ax.images for ax in figure.axes) or any(
        each.get_array() is not None or len(np.unique(each.get_facecolor(), axis=0)) > 1
        for each in shapes
    )


def _narrow_picture(figure: Figure) -> dict[str, str]:
    """A picture without axes, such as a tile of lanes, has its words in cells of a fixed size."""
    if figure.get_gid() != OURS or not all(ax.axison for ax in figure.axes) or not _panels(figure):
        return {}
    picture = io.BytesIO()
    narrowed(figure).savefig(
        picture, format="png", dpi=_DOTS_PER_INCH, bbox_inches="tight", pad_inches=0.03
    )
    return {NARROW_CHART: base64.b64encode(picture.getvalue()).decode()}


def narrowed(original: Figure) -> Figure:
    """A copy, with its panels one below another, its words wrapped and its legend at the foot."""
    figure = copy.deepcopy(original)
    plt.close(figure)  # Or the notebook would show it too.
    panels = _panels(figure)
    heights = [_narrow_panel(ax) for ax in panels]
    grid = figure.add_gridspec(len(panels), 1, height_ratios=heights)
    for row, ax in enumerate(panels):
        ax.set_subplotspec(grid[row])
    lines = sum(map(_lift_title, panels)) + _gather_legends(figure)
    if title := textwrap.wrap(figure.get_suptitle(), _CHARACTERS - 10):
        figure.suptitle("\n".join(title), x=0.01, ha="left", fontsize=10, weight="bold")
    figure.set_size_inches(
        _INCHES, sum(heights) + 0.8 * len(panels) + _LINE_INCHES * (lines + len(title))
    )
    spaced().execute(figure)
    figure.set_layout_engine("none")
    for text in (text for ax in panels for text in ax.texts):
        text.set_in_layout(True)  # Now it can only widen the picture, which must not cut it.
    return figure


def _panels(figure: Figure) -> list[Axes]:
    """A colour bar has no place in the grid, and follows its panel."""
    return [ax for ax in figure.axes if ax.get_subplotspec()]


def _narrow_panel(ax: Axes) -> float:
    """Wrap the words along its axes, and return the inches of height that it needs."""
    inches = min(ax.get_position().height * ax.figure.bbox_inches.height, 3.2)  # type: ignore[union-attr]
    ax.set_xlabel(textwrap.fill(ax.get_xlabel(), 28), fontsize=9)
    ax.yaxis.label.set_fontsize(9)
    ax.tick_params(labelleft=True, labelsize=8)
    for text in ax.texts:
        if text.get_transform_rotates_text():  # It lies along a line that is now shorter.
            text.set_fontsize(7)
    if not ax.get_ylabel():  # Its ticks are names.
        before = ax.get_position().height * ax.figure.bbox_inches.height  # type: ignore[union-attr]
        names = [_wrapped(label.get_text()) for label in ax.get_yticklabels()]
        ax.set_yticks(ax.get_yticks(), names)
        tallest = max([name.count("\n") + 1 for name in names] or [1])
        inches = max(before, 0.14 * len(names) * tallest)
    low, high = sorted(ax.get_xlim())
    ticks = [x.get_text() for x in ax.get_xticklabels() if low <= x.get_position()[0] <= high]
    if len(ticks) * (max(map(len, ticks), default=0) + 1) > (32 if ax.get_ylabel() else 20):
        ax.tick_params(axis="x", labelrotation=45)
    return float(inches)


def _lift_title(ax: Axes) -> int:
    """Start the title at the figure's edge, not at the axes'. Return the number of its lines."""
    title = textwrap.wrap(ax.get_title("left"), _CHARACTERS - 10)
    lines = []
    for subtitle in [text for text in ax.texts if text.get_gid() == SUBTITLE]:
        lines += textwrap.wrap(subtitle.get_text(), _CHARACTERS + 6)
        subtitle.set_visible(False)
    colour = ax.yaxis.label.get_color()
    count = len(title) + len(lines)
    ax.set_title("\n".join("|" * count), loc="left", pad=6, fontsize=9.5, alpha=0)  # It holds room.
    for words, above, look in (
        (lines, 5, {"fontsize": 8}),
        (title, 6 + 10 * len(lines), {"fontsize": 10, "weight": "bold"}),
    ):
        place: dict[str, Any] = {"xytext": (0, above), "textcoords": "offset points", **look}
        text = ax.annotate(
            "\n".join(words), (0.01, 1), xycoords=("figure fraction", "axes fraction"), **place
        )
        text.set(va="bottom", color=colour, in_layout=False)
    return count


def _gather_legends(figure: Figure) -> int:
    """Replace all legends with one at the foot, and return the number of its lines."""
    entries: dict[str, Any] = {}
    for names in figure.findobj(PointNames):
        entries |= names.numbered(len(entries) + 1)
    for legend in filter(None, [*figure.legends, *(ax.get_legend() for ax in figure.axes)]):
        texts = [textwrap.fill(text.get_text(), _CHARACTERS - 6) for text in legend.get_texts()]
        entries |= dict(zip(texts, legend.legend_handles, strict=True))
        legend.set_visible(False)
    figure.legends.clear()
    if not entries:
        return 0
    columns = 2 if max(map(len, entries)) < 22 else 1
    below = figure.legend(
        list(entries.values()),
        ["-"] * len(entries),
        loc="outside lower left",
        ncols=columns,
        frameon=False,
        fontsize=9,
    )
    for text, name in zip(below.get_texts(), entries, strict=True):
        text.set_text(name)
    return round(1.3 * -(-sum(name.count("\n") + 1 for name in entries) // columns))


def _wrapped(name: str) -> str:
    return "\n".join(textwrap.fill(line, 22) for line in name.split("\n"))
