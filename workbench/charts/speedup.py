"""Speedups with their intervals: a line a case, or a line a variant where cases are many."""

import numpy as np
import pandas as pd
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

_MOST_CASES, _MOST_POINTS = 40, 130
_BAND = "#F5F5F5"


def plot_speedup(
    frame: pd.DataFrame,
    labels: Labels,
    ax: Axes | None,
    drift_margin: float = 0.0,
    flagged: "pd.Series[bool] | None" = None,
) -> Axes:
    """`frame` has the keys, and `variant`, `speedup`, `low`, `high` and `verdict`."""
    frame = frame.dropna(subset="speedup")
    flagged = pd.Series(False, frame.index) if flagged is None else flagged[frame.index]
    cases = case_names(frame, labels.keys)
    listed = cases.nunique() <= _MOST_CASES and len(frame) <= _MOST_POINTS
    variants = frame["variant"].nunique()
    inches = cases.nunique() * (0.16 + 0.1 * variants) if listed else 0.55 * variants
    ax = style.axes(ax, (style.SIZE_INCHES[0], max(2.6, 1.4 + min(inches, 16))))
    style.set_title(ax, labels.title, labels.subtitle)
    if frame.empty:
        say_nothing_to_draw(ax, "No two variants were timed side by side.")
        return ax

    ax.set_xscale("log")
    ax.axvline(1, color=style.INK, linewidth=1)
    names = (
        _list_cases(ax, frame, cases, labels, flagged)
        if listed
        else _summarize(ax, frame, labels, flagged)
    )
    ax.set_yticks(range(len(names)), names)
    ax.set_ylim(len(names) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)
    ax.grid(False, axis="y")
    for band in range(1, len(names), 2):
        ax.axhspan(band - 0.5, band + 0.5, color=_BAND, linewidth=0, zorder=0)
    # A wild interval runs off the edge rather than squeezing all the others.
    edge = 1 + max(0.1, drift_margin)
    low = min(
        1 / edge, max(frame["low"].fillna(frame["speedup"]).min(), frame["speedup"].min() / 2)
    )
    high = max(edge, min(frame["high"].fillna(frame["speedup"]).max(), frame["speedup"].max() * 2))
    room = (high / low) ** 0.04
    ax.set_xlim(low / room, high * room ** (4 if listed else 1))
    plain_log_ticks(ax.xaxis, "×")
    reading = "with 95% intervals" if listed else "a dot a case, with the median and quartiles"
    if drift_margin:
        ax.axvspan(1 / (1 + drift_margin), 1 + drift_margin, color=style.MUTED, alpha=0.15, lw=0)
        reading += "; shaded: within drift"
    ax.set_xlabel(f"speedup ({reading})")
    return ax


def _list_cases(
    ax: Axes,
    frame: pd.DataFrame,
    cases: "pd.Series[str]",
    labels: Labels,
    flagged: "pd.Series[bool]",
) -> list[str]:
    lines = {name: line for line, name in enumerate(cases.unique())}
    entries, looks = variant_entries(labels, frame["variant"]), style.looks(labels.variants)
    offsets = {name: 0.9 * ((i + 0.5) / len(entries) - 0.5) for i, name in enumerate(entries)}
    for case, doubted, row in zip(cases, flagged, frame.to_dict("records"), strict=True):
        (colour, marker), y = looks[row["variant"]], lines[case] + offsets[row["variant"]]
        face = "white" if row["verdict"] == "unresolved" else colour
        ax.plot([row["low"], row["high"]], [y, y], color=colour, linewidth=1.6)
        ax.plot(row["speedup"], y, marker, color=colour, markerfacecolor=face, markersize=5)
        ax.annotate(
            f"{row['speedup']:#.3g}".rstrip(".") + "×" + " ⚠" * doubted,
            (np.fmin(np.fmax(row["high"], row["speedup"]), 2 * frame["speedup"].max()), y),
            xytext=(6, 0),
            textcoords="offset points",
            va="center",
            fontsize=7.5,
            color=style.ALERT if doubted else style.MUTED,
            bbox={"facecolor": _BAND if lines[case] % 2 else "white", "linewidth": 0, "pad": 0.3},
        )
    if (frame["verdict"] == "unresolved").any():
        entries["hollow: unresolved"] = Line2D(
            [], [], color=style.MUTED, marker="o", mfc="w", ls=""
        )
    if flagged.any():
        entries["⚠ see the table's note"] = Line2D([], [], linestyle="")
    add_legend(ax, entries)
    return [style.literal(name, 48) for name in lines]


def _summarize(
    ax: Axes, frame: pd.DataFrame, labels: Labels, flagged: "pd.Series[bool]"
) -> list[str]:
    names, looks = [], style.looks(labels.variants)
    for line, (variant, rows) in enumerate(frame.groupby("variant", sort=False)):
        ratios = rows["speedup"].to_numpy()
        heights = line + np.linspace(-0.35, 0.35, len(ratios))
        ax.scatter(ratios, heights, 8, looks[str(variant)][0], alpha=0.4, linewidths=0)
        first, median, third = np.quantile(ratios, (0.25, 0.5, 0.75))
        ax.plot([first, third], [line, line], color=style.INK, linewidth=2)
        ax.plot(median, line, "|", color=style.INK, markersize=14, markeredgewidth=2)
        faster, slower = ((rows["verdict"] == verdict).sum() for verdict in ("faster", "slower"))
        tally = f"{faster:,} faster, {slower:,} slower of {len(rows):,}"
        flag = " ⚠" * bool(flagged[rows.index].any())
        names.append(f"{style.literal(variant, 32)}: {median:.2f}×{flag}\n{tally}")
    return names
