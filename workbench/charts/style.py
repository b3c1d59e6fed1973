"""The one look of every chart. It is set on each Axes, never on matplotlib's global settings."""

import re
import textwrap
from collections.abc import Iterable

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's colour-blind-safe set, with Paul Tol's indigo and wine for its yellow and black.
PALETTE = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#332288", "#882255")
MARKERS = ("o", "s", "^", "D", "v", "P", "X")
INK, MUTED, GRID = "#222222", "#666666", "#E4E4E4"
ALERT = "#D55E00"
SEQUENTIAL = "viridis"
SIZE_INCHES = (8.0, 4.6)
FONT_POINTS = 9


def new_figure(size_inches: tuple[float, float] = SIZE_INCHES) -> Figure:
    return plt.figure(figsize=size_inches, layout="constrained", facecolor="white")


def axes(ax: Axes | None = None, size_inches: tuple[float, float] = SIZE_INCHES) -> Axes:
    """`ax`, or the Axes of a new figure, in the house style."""
    if ax is None:
        ax = new_figure(size_inches).add_subplot()
    elif not isinstance(ax, Axes):
        raise TypeError(f"ax = {ax!r} is not a matplotlib Axes; pass one, or leave it out.")
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color(MUTED)
    ax.tick_params(which="both", color=MUTED, labelcolor=INK, labelsize=FONT_POINTS)
    ax.grid(color=GRID, linewidth=0.6)
    ax.set_axisbelow(True)
    return ax


def literal(text: object, width: int = 80) -> str:
    """`text` as matplotlib must get it to draw it as typed: no mathematics, one bounded line."""
    line = re.sub(r"[\x00-\x1f]", " ", str(text))
    if len(line) > width:
        line = f"{line[: width // 2]}…{line[width // 2 + 1 - width :]}"
    return line.replace("$", r"\$")


def set_title(ax: Axes, title: str, subtitle: str = "") -> None:
    """A title on the left, with a quieter line (the machine, say) under it. Both stay text."""
    characters = max(30, int(ax.bbox.width / ax.figure.dpi * 16))
    lines = [literal(line, characters) for line in textwrap.wrap(subtitle, characters)]
    ax.set_title(
        literal(title), loc="left", color=INK, fontsize=12, weight="bold", pad=8 + 11 * len(lines)
    )
    if lines:
        ax.annotate(
            "\n".join(lines),
            (0, 1),
            xycoords="axes fraction",
            xytext=(0, 5),
            textcoords="offset points",
            va="bottom",
            color=MUTED,
            fontsize=FONT_POINTS,
        )


def looks(names: Iterable[str]) -> dict[str, tuple[str, str]]:
    """A colour and a marker for each name, by position. Pass all names, shown or not."""
    return {
        name: (PALETTE[index % len(PALETTE)], MARKERS[index % len(MARKERS)])
        for index, name in enumerate(dict.fromkeys(names))
    }
