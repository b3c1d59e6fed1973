"""The one look of every chart. It is set on each Axes, never on matplotlib's global settings."""

import re
import textwrap
import zlib
from collections import Counter
from collections.abc import Iterable

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

from workbench.charts.narrow import OURS, SUBTITLE, offer_to_report, spaced

# Okabe and Ito's colour-blind-safe set and two of Paul Tol's, then more for crowded charts.
PALETTE = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#AA3366", "#7755CC", "#56B4E9")
_MORE = (
    *("#999933", "#44AA99", "#8C564B", "#EE3377", "#117733", "#B22222"),
    *("#BB88EE", "#C2B800", "#4455DD", "#EE8866", "#77BB22", "#7F7F7F"),
)
_CLEAREST = 5  # The later ones are easily taken for one of these.
MARKERS = ("o", "s", "^", "D", "v", "P", "X")
ALERT = "#D55E00"
SEQUENTIAL = "viridis"
SIZE_INCHES = (8.0, 4.6)
FONT_POINTS = 9
_TITLE_CHARACTERS = 40  # On a line, however narrow the panel.

# Each in light and in dark. They are this module's attributes, and follow matplotlib's style.
_THEMED = {
    "PAPER": ("#FFFFFF", "#111111"),
    "INK": ("#222222", "#E8E8E8"),
    "MUTED": ("#666666", "#AAAAAA"),
    "GRID": ("#E4E4E4", "#3A3A3A"),
    "BAND": ("#F5F5F5", "#1E1E1E"),
}
_slots: dict[str, int] = {}


def __getattr__(name: str) -> str:
    if name not in _THEMED:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _themed(name)


def _themed(name: str) -> str:
    """Dark under a style with light text, such as `plt.style.use("dark_background")`."""
    return _THEMED[name][sum(to_rgb(plt.rcParams["text.color"])) > 1.5]


def new_figure(size_inches: tuple[float, float] = SIZE_INCHES) -> Figure:
    offer_to_report()
    figure = plt.figure(figsize=size_inches, layout=spaced(), facecolor=_themed("PAPER"))
    figure.set_gid(OURS)
    return figure


def axes(ax: Axes | None = None, size_inches: tuple[float, float] = SIZE_INCHES) -> Axes:
    """`ax`, or the Axes of a new figure, in the house style."""
    if ax is None:
        ax = new_figure(size_inches).add_subplot()
    elif not isinstance(ax, Axes):
        raise TypeError(f"ax = {ax!r} is not a matplotlib Axes; pass one, or leave it out.")
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color(_themed("MUTED"))
    ax.tick_params(
        which="both", color=_themed("MUTED"), labelcolor=_themed("INK"), labelsize=FONT_POINTS
    )
    ax.grid(color=_themed("GRID"), linewidth=0.6)
    ax.set_axisbelow(True)
    ax.set_facecolor(_themed("PAPER"))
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
        textwrap.fill(literal(title), max(_TITLE_CHARACTERS, characters * 5 // 8)),
        loc="left",
        color=_themed("INK"),
        fontsize=12,
        weight="bold",
        pad=8 + 11 * len(lines),
    )
    if lines:
        ax.annotate(
            "\n".join(lines),
            (0, 1),
            xycoords="axes fraction",
            xytext=(0, 5),
            textcoords="offset points",
            va="bottom",
            gid=SUBTITLE,
            color=_themed("MUTED"),
            fontsize=FONT_POINTS,
        )


def looks(names: Iterable[str]) -> dict[str, tuple[str, str]]:
    """A colour and a marker for each name. Pass all names, shown or not.

    A name keeps its look for as long as the process lives, and starts from the same one in any
    other. Up to 20 names of one chart share no colour.
    """
    colours = (*PALETTE, *_MORE)
    chosen: dict[str, int] = {}
    for name in sorted(set(names := list(names)), key=lambda name: (name not in _slots, name)):
        first = zlib.crc32(name.encode(errors="replace"))
        order = [(first + step) % _CLEAREST for step in range(_CLEAREST)]
        order += range(_CLEAREST, len(colours))
        used, known = Counter(chosen.values()), set(_slots.values())
        shapes = {slot % len(MARKERS) for slot in chosen.values()}
        chosen[name] = min(
            order,
            key=lambda x: (used[x], x != _slots.get(name), x % len(MARKERS) in shapes, x in known),
        )
        _slots.setdefault(name, chosen[name])
    return {name: (colours[chosen[name]], MARKERS[chosen[name] % len(MARKERS)]) for name in names}
