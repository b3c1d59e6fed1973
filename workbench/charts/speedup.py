"""Speedups with their intervals: a line a case, a line a point, or a line a variant."""

import math
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from workbench.charts import style
from workbench.charts.labels import (
    Labels,
    add_legend,
    case_names,
    plain_log_ticks,
    say_nothing_to_draw,
    variant_entries,
)
from workbench.charts.placing import LABEL_GAP_POINTS, ClearOfLine
from workbench.figures import times

_MOST_CASES, _MOST_POINTS = 40, 80
_TOLD_BY_COLOUR = 5  # More variants than this are each named on their own line.
_LINE_INCHES = 0.19
_LABEL_POINTS = 8


def plot_speedup(
    frame: pd.DataFrame,
    labels: Labels,
    ax: Axes | None,
    drift_margin: float = 0.0,
    marks: pd.DataFrame | None = None,
) -> Axes:
    """`frame` has the keys, and `variant`, `speedup`, `low`, `high` and `verdict`.

    `marks` has `flagged` and `failure` for each of its rows.
    """
    points = frame[["variant", "speedup", "low", "high", "verdict"]].assign(
        case=case_names(frame, labels.keys),
        flagged=False if marks is None else marks["flagged"],
        failure="" if marks is None else marks["failure"],
    )
    points = points[points["speedup"].notna() | (points["failure"] != "")]
    cases, variants = points["case"].nunique(), points["variant"].nunique()
    is_named = variants > _TOLD_BY_COLOUR
    lines = len(points) + cases if is_named else cases * (variants * 0.8 + 0.6)
    listed = cases <= _MOST_CASES and lines <= _MOST_POINTS + _MOST_CASES * (not is_named)
    inches = _LINE_INCHES * lines if listed else 0.42 * variants
    ax = style.axes(ax, (style.SIZE_INCHES[0], max(2.6, 1.4 + inches)))
    style.set_title(ax, labels.title, labels.subtitle)
    if points["speedup"].isna().all():
        say_nothing_to_draw(ax, "No two variants were timed side by side.", labels)
        return ax

    ax.set_xscale("log")
    ax.axvline(1, color=style.INK, linewidth=1)
    ClearOfLine(ax, 1)
    ax.tick_params(axis="y", length=0)
    ax.grid(False, axis="y")
    draw = _summarize if not listed else _list_points if is_named else _list_cases
    entries = draw(ax, points, labels)
    if listed and (points["verdict"][points["failure"] == ""] == "unresolved").any():
        hollow = Line2D([], [], color=style.MUTED, marker="o", mfc="none", ls="")
        entries["hollow: unresolved"] = hollow
    if points["flagged"].any():
        entries["⚠ flagged"] = Line2D([], [], linestyle="")
    if entries:
        add_legend(ax, entries)

    # A wild interval runs off the edge rather than squeezing all the others.
    edge, ratios = 1 + max(0.1, drift_margin), points["speedup"]
    low = min(1 / edge, max(points["low"].fillna(ratios).min(), ratios.min() / 2))
    high = max(edge, min(points["high"].fillna(ratios).max(), ratios.max() * 2))
    room = (high / low) ** 0.04
    ax.set_xlim(low / room, high * room ** (4 if listed else 1))
    plain_log_ticks(ax.xaxis, "×")
    reading = "with 95% intervals" if listed else "a dot a case, with the median and quartiles"
    if listed and not (points["low"] <= points["high"]).any():
        reading = "too few timings for intervals"
    if drift_margin:
        ax.axvspan(1 / (1 + drift_margin), 1 + drift_margin, color=style.MUTED, alpha=0.15, lw=0)
        reading += "; shaded: within drift"
    ax.set_xlabel(f"speedup ({reading})")
    return ax


def _ranked(points: pd.DataFrame) -> list[str]:
    """The variants, fastest first."""
    medians = points.groupby("variant", sort=False)["speedup"].median()
    return list(medians.sort_values(ascending=False, kind="stable").index)


def _name_lines(ax: Axes, names: list[str], bands: list[tuple[int, int]]) -> None:
    ax.set_yticks(range(len(names)), names)
    ax.set_ylim(len(names) - 0.5, -0.5)
    for first, last in bands[1::2]:
        ax.axhspan(first - 0.5, last + 0.5, color=style.BAND, linewidth=0, zorder=0)


def _list_cases(ax: Axes, points: pd.DataFrame, labels: Labels) -> dict[str, Artist]:
    lines = {name: line for line, name in enumerate(points["case"].unique())}
    entries, looks = variant_entries(labels, _ranked(points)), style.looks(labels.variants)
    offsets = {name: 0.9 * ((i + 0.5) / len(entries) - 0.5) for i, name in enumerate(entries)}
    for point in points.to_dict("records"):
        line, variant = lines[point["case"]], point["variant"]
        point["failure"] = point["failure"] and f"{style.literal(variant, 24)}: {point['failure']}"
        _draw(ax, point, line + offsets[variant], looks[variant], line % 2, points["speedup"].max())
    _name_lines(ax, [style.literal(name, 48) for name in lines], [(i, i) for i in lines.values()])
    return entries


def _list_points(ax: Axes, points: pd.DataFrame, labels: Labels) -> dict[str, Artist]:
    names: list[str] = []
    bands: list[tuple[int, int]] = []
    looks, fastest = style.looks(labels.variants), points["speedup"].max()
    for case, rows in points.groupby("case", sort=False):
        first = len(names)
        names.append(style.literal(case, 48))
        for point in rows.sort_values("speedup", ascending=False).to_dict("records"):
            _draw(ax, point, len(names), looks[point["variant"]], len(bands) % 2, fastest)
            names.append(style.literal(point["variant"], 36))
        bands.append((first, len(names) - 1))
    _name_lines(ax, names, bands)
    for first, _ in bands:
        ax.get_yticklabels()[first].set_fontweight("bold")
    return {}


def _draw(
    ax: Axes, point: dict[Any, Any], y: float, look: tuple[str, str], band: int, fastest: float
) -> None:
    text: dict[str, Any] = {"xytext": (LABEL_GAP_POINTS, 0), "textcoords": "offset points"}
    text["va"] = "center"
    text["bbox"] = {"facecolor": style.BAND if band else style.PAPER, "linewidth": 0, "pad": 0.3}
    if point["failure"]:
        place = {"xy": (0, y), "xycoords": ("axes fraction", "data"), "weight": "bold", **text}
        ax.annotate(f"✗ {point['failure']}", fontsize=_LABEL_POINTS, color=style.ALERT, **place)
        return
    (colour, marker), ratio = look, point["speedup"]
    face = style.PAPER if point["verdict"] == "unresolved" else colour
    ax.plot([point["low"], point["high"]], [y, y], color=colour, linewidth=1.6)
    ax.plot(ratio, y, marker, color=colour, markerfacecolor=face, markersize=5)
    label = ax.annotate(
        times(ratio) + " ⚠" * point["flagged"],
        (np.fmin(np.fmax(point["high"], ratio), 2 * fastest), y),
        fontsize=_LABEL_POINTS,
        color=style.ALERT if point["flagged"] else style.MUTED,
        **text,
    )
    *_, placer = (each for each in ax.artists if isinstance(each, ClearOfLine))
    placer.add(label, np.fmin(point["low"], ratio))


def _summarize(ax: Axes, points: pd.DataFrame, labels: Labels) -> dict[str, Artist]:
    names, looks, ranked = [], style.looks(labels.variants), _ranked(points)
    for line, variant in enumerate(ranked):
        rows, median = points[points["variant"] == variant], math.nan
        if len(ratios := rows["speedup"].dropna().to_numpy()):
            heights = line + np.linspace(-0.35, 0.35, len(ratios))
            ax.scatter(ratios, heights, 8, looks[variant][0], alpha=0.4, linewidths=0)
            first, median, third = np.quantile(ratios, (0.25, 0.5, 0.75))
            ax.plot([first, third], [line, line], color=style.INK, linewidth=2)
            ax.plot(median, line, "|", color=style.INK, markersize=14, markeredgewidth=2)
        counts = {word: (rows["verdict"] == word).sum() for word in ("faster", "slower")}
        failures = rows["failure"][rows["failure"] != ""].value_counts()
        tally = [f"{count:,} {word}" for word, count in counts.items()]
        tally += [f"✗ {count:,} {word}" for word, count in failures.items()]
        figure = f": {times(median)}" * bool(len(ratios)) + " ⚠" * bool(rows["flagged"].any())
        names.append(f"{style.literal(variant, 32)}{figure}\n{', '.join(tally)} of {len(rows):,}")
    _name_lines(ax, names, [(line, line) for line in range(len(names))])
    for label in ax.get_yticklabels():
        label.set_color(style.ALERT if "✗" in label.get_text() else style.INK)
    return {}
