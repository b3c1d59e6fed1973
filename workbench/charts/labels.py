"""The words and numbers around a chart of results."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from workbench.charts import style

_LEGEND_ENTRIES = 24
_ROOMY_ENTRIES = 16


@dataclass(frozen=True)
class Labels:
    title: str
    subtitle: str
    keys: Sequence[str]
    """The columns that name a case."""
    variants: Sequence[str]
    """All of them, shown or not, so that each keeps its colour from chart to chart."""
    failures: Mapping[str, str] = field(default_factory=dict)
    """In a few words, by variant. A chart says so, where it would otherwise just lack a point."""


def case_names(frame: pd.DataFrame, keys: Sequence[str]) -> "pd.Series[str]":
    """A short name for each row's case: the keys that vary, or all where none does."""
    texts = {key: frame[key].map(str) for key in keys}
    varying = [key for key in keys if texts[key].nunique() > 1] or keys
    names = [
        ", ".join(_key_text(key, texts[key][index]) for key in varying) for index in frame.index
    ]
    return pd.Series(names, index=frame.index, dtype=str)


def _key_text(key: str, text: str) -> str:
    speaks_for_itself = text[:1].isalpha() and text not in ("True", "False", "None", "nan")
    return text.removeprefix("torch.") if speaks_for_itself else f"{key}={text}"


def variant_entries(labels: Labels, shown: Iterable[str]) -> dict[str, Artist]:
    """In the order of `shown`."""
    looks = style.looks(labels.variants)
    return {
        name: Line2D([], [], color=looks[name][0], marker=looks[name][1], linestyle="")
        for name in shown
    }


def failure_entries(labels: Labels) -> dict[str, Artist]:
    cross = Line2D([], [], color=style.ALERT, marker="x", markeredgewidth=2, linestyle="")
    return {f"{name}: {words}": cross for name, words in labels.failures.items()}


def add_legend(ax: Axes, entries: dict[str, Artist]) -> None:
    """Beside the plot, where it hides nothing."""
    names = list(entries)[:_LEGEND_ENTRIES]
    legend = ax.legend(
        [entries[name] for name in names],
        ["-"] * len(names),
        title=f"first {len(names)} of {len(entries)}" if len(entries) > len(names) else None,
        loc="upper left",
        bbox_to_anchor=(1.01, 1),
        frameon=False,
        fontsize=style.FONT_POINTS,
        labelspacing=0.5 if len(names) <= _ROOMY_ENTRIES else 0.1,
        labelcolor=style.INK,
    )
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(style.literal(name, 56))  # Afterwards: `legend` drops names like "_this".


def plain_log_ticks(axis: Axis, suffix: str = "") -> None:
    """Ordinary numbers on a logarithmic axis, as many as its range has room for."""
    low, high = sorted(axis.get_view_interval())
    if high / low < 2.5:
        steps = [tenths / 10 for tenths in (*range(10, 20, 1), *range(20, 100, 5))]
        steps = [step for step in steps if step < 5 or step.is_integer()]
    else:
        steps = [1, 1.5, 2, 3, 5, 7] if high / low < 12 else [1, 2, 5] if high / low < 500 else [1]
    axis.set_major_locator(LogLocator(subs=steps, numticks=12))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}{suffix}"))
    axis.set_minor_formatter(NullFormatter())


def say_nothing_to_draw(ax: Axes, reason: str, labels: Labels) -> None:
    ax.text(0.5, 0.5, reason, transform=ax.transAxes, ha="center", color=style.MUTED)
    if labels.failures:
        add_legend(ax, failure_entries(labels))
    ax.set(xticks=[], yticks=[])


def panel_axes(
    count: int, ax: Axes | None, size_inches: tuple[float, float], *, across: int, choose: str
) -> tuple[list[Axes], Axes | Figure]:
    """Axes for `count` panels of the given size, and what the chart returns."""
    if count <= 1:
        ax = style.axes(ax, size_inches)
        return [ax], ax
    if ax is not None:
        raise ValueError(f"ax has room for one panel, and this chart has {count}; {choose}.")
    across = min(across, count)
    down = -(-count // across)
    figure = style.new_figure((size_inches[0] * across, size_inches[1] * down))
    return [style.axes(figure.add_subplot(down, across, i + 1)) for i in range(count)], figure
