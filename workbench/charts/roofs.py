"""Charts that hold timings against a machine's ceilings: the roofline, and bandwidth by size."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from workbench.charts import style
from workbench.charts.labels import (
    Labels,
    add_legend,
    case_names,
    failure_entries,
    panel_axes,
    plain_log_ticks,
    say_nothing_to_draw,
    variant_entries,
)
from workbench.charts.placing import PointNames

_CROWD = 150
_NAMED_CASES = 12
_TOUCHING = 0.012  # Of the axes' width or height.
_DASHES = ("-", "--", ":", "-.")


@dataclass(frozen=True)
class Panel:
    """The timed rows of one kind of machine, and its ceilings, smallest memory level first."""

    points: pd.DataFrame
    gb_per_s: Mapping[str, float]
    capacity_bytes: Mapping[str, float]
    gflops: Mapping[str, float]
    is_bound: bool = False
    """Whether the points are the most that a datasheet allows, and not timings."""


def plot_roofline(panels: Mapping[str, Panel], labels: Labels, ax: Axes | None) -> Axes | Figure:
    return _plot_panels(_draw_roofline, panels, labels, ax)


def plot_bandwidth(panels: Mapping[str, Panel], labels: Labels, ax: Axes | None) -> Axes | Figure:
    return _plot_panels(_draw_bandwidth, panels, labels, ax)


def _plot_panels(
    draw: Callable[[Axes, Panel, Labels], None],
    panels: Mapping[str, Panel],
    labels: Labels,
    ax: Axes | None,
) -> Axes | Figure:
    advice = "pick a machine with where(machine=)"
    all_axes, drawn_on = panel_axes(len(panels), ax, style.SIZE_INCHES, across=1, choose=advice)
    for panel_ax, (machine, panel) in zip(all_axes, panels.items(), strict=False):
        subtitle = labels.subtitle if len(panels) == 1 and not panel.is_bound else machine
        style.set_title(panel_ax, labels.title, subtitle)
        panel_ax.set(xscale="log", yscale="log")
        draw(panel_ax, panel, labels)
    if not panels:
        style.set_title(all_axes[0], labels.title, labels.subtitle)
        say_nothing_to_draw(all_axes[0], "No variant was timed.", labels)
    return drawn_on


def _draw_roofline(ax: Axes, panel: Panel, labels: Labels) -> None:
    points = panel.points[(panel.points["flops"] > 0) & (panel.points["bytes"] > 0)]
    if points.empty:
        say_nothing_to_draw(ax, "No timed row has both flops and bytes.", labels)
        return
    intensity = points["flops"] / points["bytes"]
    rates, peak = panel.gb_per_s.values(), max(panel.gflops.values(), default=math.inf)
    ridges = [peak / rate for rate in rates if panel.gflops]
    right = max([intensity.max() * 8, *(ridge * 5 for ridge in ridges)])
    room = max(5, (right / min(ridges, default=right)) ** 0.4)  # For the labels on the slopes.
    left = min([intensity.min() / (12 if panel.is_bound else 8), *(x / room for x in ridges)])
    bottom = min([points["gflops"].min(), *(rate * left for rate in rates)]) / 1.5
    top = max([points["gflops"].max(), *panel.gflops.values()])
    ax.set(xlim=(left, right), ylim=(bottom, top * max(2, (top / bottom) ** 0.15)))

    for rate in rates:
        end = min(right, peak / rate)
        ax.plot([left, end], [rate * left, rate * end], color=style.MUTED, linewidth=1)
    for rate in panel.gflops.values():
        ax.plot([rate / max(rates), right], [rate, rate], color=style.INK, linewidth=1)
    start, line_height = left * (right / left) ** 0.035, (ax.get_ylim()[1] / bottom) ** 0.05
    for rate, names in _shared_labels(panel.gb_per_s, line_height**1.5).items():
        _label_roof(ax, f"{names} GB/s", start, rate * start, slope=rate)
    for rate, names in _shared_labels(panel.gflops, line_height).items():
        _label_roof(ax, f"{names} GFLOP/s", right, rate, align="right")

    entries = _ranked_entries(points, "gflops", labels)
    _draw_points(ax, points, intensity, points["gflops"], labels, hollow=panel.is_bound)
    _label_cases(ax, points, intensity, labels)
    ax.set(xlabel="arithmetic intensity (FLOP/byte)", ylabel="GFLOP/s")
    if panel.is_bound:
        ax.set_ylabel("GFLOP/s, at most")
        entries["hollow: a bound"] = Line2D(
            [], [], color=style.MUTED, marker="o", mfc="none", ls=""
        )
    plain_log_ticks(ax.xaxis)
    plain_log_ticks(ax.yaxis)
    add_legend(ax, entries)


def _ranked_entries(points: pd.DataFrame, rate: str, labels: Labels) -> dict[str, Artist]:
    """The fastest first, as they lie on the chart."""
    ranked = points.groupby("variant")[rate].median().sort_values(ascending=False).index
    return failure_entries(labels) | variant_entries(labels, ranked)


def _label_cases(ax: Axes, points: pd.DataFrame, x: "pd.Series[float]", labels: Labels) -> None:
    """Name each case at its fastest point. Cases on one spot share a label, a line each."""
    cases = case_names(points, labels.keys)
    if 1 < cases.nunique() <= _NAMED_CASES:
        to_axes = (ax.transData + ax.transAxes.inverted()).transform
        spots: dict[tuple[float, float], list[str]] = {}
        for name, index in points["gflops"].groupby(cases, sort=False).idxmax().items():
            own = x[index], points["gflops"][index]
            near = (spot for spot in spots if abs(to_axes(spot) - to_axes(own)).max() < _TOUCHING)
            spots.setdefault(next(near, own), []).append(style.literal(name, 32))
        PointNames(ax, {"\n".join(names): spot for spot, names in spots.items()}, style.MUTED)


def _draw_bandwidth(ax: Axes, panel: Panel, labels: Labels) -> None:
    points = panel.points[panel.points["bytes"] > 0]
    if points.empty:
        say_nothing_to_draw(ax, "No timed row has bytes.", labels)
        return
    left, right = points["bytes"].min() / 2, points["bytes"].max() * 2
    start, highest = left, points["gb_per_s"].max()
    lowest = points["gb_per_s"].min()
    for level, rate in panel.gb_per_s.items():
        # A cache's roof holds up to twice its size: dotted over the part that does not fit.
        size = panel.capacity_bytes.get(level, math.inf)
        if (end := min(right, 2 * size)) <= start:
            continue
        edge = min(max(size, start), end)
        ax.plot([start, edge], [rate, rate], color=style.INK, linewidth=1)
        ax.plot([edge, end], [rate, rate], color=style.INK, linewidth=1, linestyle=":")
        last = end == right and start > left
        text = f"{level} {rate:,.0f} GB/s"
        _label_roof(
            ax, text, end if last else start * 1.05, rate, align="right" if last else "left"
        )
        start, highest, lowest = end, max(highest, rate), min(lowest, rate)
    ax.set(xlim=(left, right), ylim=(lowest / 1.4, highest * 1.5))

    entries = _ranked_entries(points, "gb_per_s", labels) | _join_sizes(ax, points, labels)
    _draw_points(ax, points, points["bytes"], points["gb_per_s"], labels)
    ax.set(xlabel="bytes read and written", ylabel="GB/s")
    plain_log_ticks(ax.xaxis)
    plain_log_ticks(ax.yaxis)
    ax.xaxis.set_major_formatter(EngFormatter("B"))
    add_legend(ax, entries)


def _join_sizes(ax: Axes, points: pd.DataFrame, labels: Labels) -> dict[str, Artist]:
    """A line through the medians of each variant, dashed by dtype or whatever else is a word."""
    words = [key for key in labels.keys if all(isinstance(value, str) for value in points[key])]
    kinds = case_names(points, words)
    if kinds.nunique() > len(_DASHES):
        kinds = case_names(points, [])
    dashes, looks = dict(zip(kinds.unique(), _DASHES, strict=False)), style.looks(labels.variants)
    sizes = np.log2(points["bytes"]).round() if len(points) > _CROWD else points["bytes"]
    for (variant, kind), rows in points.groupby([points["variant"], kinds]):
        line = rows[["bytes", "gb_per_s"]].groupby(sizes.rename("size")).median()
        colour, dash = looks[str(variant)][0], dashes[kind]
        ax.plot(line["bytes"], line["gb_per_s"], dash, color=colour, linewidth=1.2)
    entries = {kind: Line2D([], [], color=style.MUTED, ls=dash) for kind, dash in dashes.items()}
    return dict(entries) if len(entries) > 1 else {}


def _draw_points(
    ax: Axes,
    points: pd.DataFrame,
    x: "pd.Series[float]",
    y: "pd.Series[float]",
    labels: Labels,
    hollow: bool = False,
) -> None:
    crowded = len(points) > _CROWD
    growth = np.ones(len(points)) if crowded else _growth(ax, points, x, y, labels)
    for variant, (colour, marker) in style.looks(labels.variants).items():
        if not (own := points["variant"] == variant).any():
            continue
        if hollow:
            ax.scatter(
                x[own],
                y[own],
                40 * growth[own],
                style.PAPER,
                marker=marker,
                lw=1.5,
                ec=colour,
                zorder=3,
            )
            continue
        size, alpha, edge = (9, 0.4, 0.0) if crowded else (46, 1.0, 0.5)
        ax.scatter(
            x[own],
            y[own],
            size * growth[own],
            colour,
            marker=marker,
            alpha=alpha,
            lw=edge,
            ec=style.PAPER,
            zorder=3,
        )
        if not crowded:
            work = (y * points["seconds"])[own]
            low, high = work / points["seconds_high"][own], work / points["seconds_low"][own]
            ax.vlines(x[own], low, high, color=colour, linewidth=1, zorder=2)


def _growth(
    ax: Axes, points: pd.DataFrame, x: "pd.Series[float]", y: "pd.Series[float]", labels: Labels
) -> np.ndarray:
    """A point that other variants' would cover is made larger, so that it shows around them."""
    places = (ax.transData + ax.transAxes.inverted()).transform(np.column_stack([x, y]))
    order = points["variant"].map(list(labels.variants).index).to_numpy()
    covers = (abs(places[:, None] - places).max(axis=2) < _TOUCHING) & (order[:, None] < order)
    return np.array([1 + 2.5 * min(len(set(order[row])), 3) for row in covers])


def _shared_labels(rates: Mapping[str, float], line_height: float) -> dict[float, str]:
    """Roofs too close for a label each share one, on the highest of them."""
    groups: dict[float, list[str]] = {}
    highest = previous = math.inf
    for name, rate in sorted(rates.items(), key=lambda item: -item[1]):
        if rate * line_height < previous:
            highest = rate
        groups.setdefault(highest, []).append(f"{name} {rate:,.0f}")
        previous = rate
    return {rate: ", ".join(names) for rate, names in groups.items()}


def _label_roof(
    ax: Axes, text: str, x: float, y: float, *, align: str = "left", slope: float = 0.0
) -> None:
    ax.text(
        x,
        y * 1.03,
        style.literal(text, 60),
        ha=align,
        va="bottom",
        fontsize=8,
        color=style.INK,
        rotation=math.degrees(math.atan(slope)),
        rotation_mode="anchor",
        transform_rotates_text=True,
    )
