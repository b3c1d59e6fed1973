"""Where a function is right, wrong and refused: a mark for each input that was tried."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from workbench.charts import style

_LOOKS = {  # They are drawn in this order, so that a failure is never hidden.
    "ok": ("#0072B2", "o", 16),
    "refused": ("#999999", "s", 22),
    "error": ("#E69F00", "^", 44),
    "wrong": (style.ALERT, "X", 54),
}
_ROW_INCHES = 0.21
_LONGEST = 2**17  # Larger sizes are drawn at the right edge.

Mark = tuple[float, float, str]


def plot_outcomes(
    sizes: Sequence[tuple[str, int, str]],
    edits: Sequence[tuple[str, str, str, str]],
    title: str,
    subtitle: str,
) -> Figure:
    """Each of `sizes` is (dimension, size, status); of `edits`, (kind, words, array, status)."""
    dimensions = list(dict.fromkeys(name for name, *_ in sizes))
    rows = list(dict.fromkeys((kind, words) for kind, words, *_ in edits))
    rows.sort(key=lambda row: ("layout", "values", "dtype").index(row[0]))
    heights = [x for x in (2 * len(dimensions), len(rows)) if x]
    figure = style.new_figure((8.0, 0.7 * len(heights) + 1.1 + _ROW_INCHES * sum(heights)))
    panels = [
        style.axes(x)
        for x in figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    ]
    if dimensions:
        _draw_sizes(panels[0], dimensions, sizes)
    if rows:
        arrays = sorted(dict.fromkeys(x[2] for x in edits), key=lambda name: name == "all")
        marks = [
            (arrays.index(array), rows.index((kind, words)), status)
            for kind, words, array, status in edits
        ]
        _draw(panels[-1], marks, [words for _, words in rows])
        panels[-1].set_xticks(range(len(arrays)), [style.literal(x, 22) for x in arrays])
        panels[-1].set_xlim(-0.5, len(arrays) - 0.5)
        panels[-1].set_xlabel("the input that was changed", color=style.INK, size=style.FONT_POINTS)
    style.set_title(panels[0], title, subtitle)
    handles = [
        Line2D([], [], color=colour, marker=marker, linestyle="", label=status)
        for status, (colour, marker, _) in _LOOKS.items()
        if any(status == mark[-1] for mark in (*sizes, *edits))
    ]
    ring = Line2D(
        [], [], color=style.INK, marker="o", fillstyle="none", linestyle="", label="the example"
    )
    figure.legend(
        handles=[*handles, ring],
        loc="outside lower center",
        ncols=5,
        frameon=False,
        fontsize=style.FONT_POINTS,
        labelcolor=style.INK,
    )
    return figure


def _draw_sizes(ax: Axes, dimensions: list[str], sizes: Sequence[tuple[str, int, str]]) -> None:
    """Failures lie above their line and passes below it, since 128 and 129 share a place."""
    lift = {"wrong": -0.22, "error": -0.22, "refused": 0.0, "ok": 0.22, "example": 0.22}
    marks = [
        (min(size, 4 * _LONGEST), dimensions.index(name) + lift[status], status)
        for name, size, status in sizes
    ]
    _draw(ax, marks, dimensions)
    x, y = zip(*((x, y) for x, y, status in marks if status == "example"), strict=True)
    ax.scatter(x, y, s=70, facecolors="none", edgecolors=style.INK, zorder=4)
    ax.set_xscale("symlog", base=2, linthresh=1, linscale=0.5)
    largest = max(x for x, *_ in marks)
    ticks = {size: f"{size:,}" for size in (0, *(4**i for i in range(9))) if size <= 2 * largest}
    ticks |= {4 * _LONGEST: "huge"} if largest > _LONGEST else {}
    ax.set_xticks(list(ticks), list(ticks.values()))
    ax.set_xlim(-0.4, 1.6 * largest)
    ax.set_xlabel("size (elements)", color=style.INK, size=style.FONT_POINTS)


def _draw(ax: Axes, marks: Sequence[Mark], rows: Sequence[str]) -> None:
    for status, (colour, marker, area) in _LOOKS.items():
        if chosen := [(x, y) for x, y, each in marks if each == status]:
            x, y = zip(*chosen, strict=True)
            ax.scatter(x, y, s=area, color=colour, marker=marker, linewidths=0, zorder=3)
    names = ["\n".join(style.literal(line, 44) for line in row.split("\n")) for row in rows]
    ax.set_yticks(range(len(rows)), names)
    ax.set_ylim(len(rows) - 0.4, -0.6)
