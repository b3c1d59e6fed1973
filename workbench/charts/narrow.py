"""Lay a chart out again for a phone, where the report would have to shrink its text."""

import base64
import copy
import io
import textwrap

import matplotlib.pyplot as plt
from matplotlib.figure import Figure
from matplotlib.text import Text

from workbench.notebook_host import NARROW_CHART, in_report, shell

HEADING = "heading"
"""The `gid` of a subtitle, and of a figure that has our kind of title."""
_INCHES, _DOTS_PER_INCH = 3.7, 200
_CHARACTERS = 48


def offer_to_report() -> None:
    if in_report():
        shell().display_formatter.mimebundle_formatter.for_type(Figure, _bundle)


def _bundle(figure: Figure) -> dict[str, str]:
    """Pictures of lanes and rows of panels need their width, and scroll instead."""
    if len(figure.axes) != 1 or not figure.axes[0].get_xlabel() or figure.get_gid() != HEADING:
        return {}
    picture = io.BytesIO()
    narrowed(figure).savefig(picture, format="png", dpi=_DOTS_PER_INCH, bbox_inches="tight")
    return {NARROW_CHART: base64.b64encode(picture.getvalue()).decode()}


def narrowed(original: Figure) -> Figure:
    """A copy, with its words wrapped, its title across the top and its legend below."""
    figure = copy.deepcopy(original)
    plt.close(figure)  # Or the notebook would show it too.
    (ax,) = figure.axes
    height = 0.9 * figure.get_figheight()
    title = textwrap.wrap(ax.get_title("left"), _CHARACTERS - 6)
    ax.set_title("", loc="left", pad=0)
    for subtitle in [text for text in ax.texts if text.get_gid() == HEADING]:
        title += textwrap.wrap(subtitle.get_text(), _CHARACTERS)
        subtitle.set_visible(False)
    figure.suptitle("\n".join(title), x=0.01, ha="left", fontsize=9.5)
    ax.set_xlabel(textwrap.fill(ax.get_xlabel(), 30), fontsize=9)
    if not ax.get_ylabel():  # Its ticks are names.
        names = [_wrapped(label) for label in ax.get_yticklabels()]
        ax.set_yticks(ax.get_yticks(), names, fontsize=8)
        height = max(
            height, 1.6 + 0.15 * len(names) * max([x.count("\n") + 1 for x in names] or [1])
        )
    if legend := ax.get_legend():
        names = [text.get_text() for text in legend.get_texts()]
        columns = 2 if max(map(len, names)) < 22 else 1
        below = figure.legend(  # type: ignore[call-overload]
            legend.legend_handles,
            ["-"] * len(names),
            loc="outside lower left",
            ncols=columns,
            frameon=False,
            fontsize=9,
        )
        for text, name in zip(below.get_texts(), names, strict=True):
            text.set_text(name)
        legend.set_visible(False)
        height += 0.2 * -(-len(names) // columns)
    figure.set_size_inches(_INCHES, height + 0.15 * len(title))
    ax.tick_params(axis="x", labelrotation=45, labelsize=8)
    return figure


def _wrapped(label: Text) -> str:
    return "\n".join(textwrap.fill(line, 22) for line in label.get_text().split("\n"))
