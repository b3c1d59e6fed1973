"""What variants counted of themselves: a panel a count, a bar a variant."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from workbench.charts import style
from workbench.charts.labels import (
    Labels,
    add_legend,
    case_names,
    failure_entries,
    panel_axes,
    variant_entries,
)

_MOST_BARS = 48


def plot_counts(
    frame: pd.DataFrame, counts: Sequence[str], labels: Labels, ax: Axes | None
) -> Axes | Figure:
    """Bars for each case, or for the median over the cases where those are many."""
    frame = frame.dropna(subset=list(counts), how="all")
    cases, subtitle = case_names(frame, labels.keys), ""
    if cases.nunique() == 1:
        subtitle = cases.iloc[0]
    elif len(frame) > _MOST_BARS:
        cases, subtitle = case_names(frame, []), f"median of {cases.nunique():,} cases"
    table = frame[list(counts)].groupby([cases, frame["variant"]], sort=False).median()
    case_of, variant_of = (list(table.index.get_level_values(level)) for level in (0, 1))
    groups = list(dict.fromkeys(case_of))
    heights = [index + 0.7 * groups.index(case) for index, case in enumerate(case_of)]

    size = (7.0 if len(counts) == 1 else 3.1, max(2.4, 1.2 + 0.22 * (heights[-1] + 1)))
    all_axes, drawn_on = panel_axes(len(counts), ax, size, across=3, choose="name one count")
    looks = style.looks(labels.variants)
    for index, (panel, count) in enumerate(zip(all_axes, counts, strict=True)):
        bars = panel.barh(heights, table[count], color=[looks[name][0] for name in variant_of])
        texts = ["" if pd.isna(value) else f"{round(value, 3):,.12g}" for value in table[count]]
        panel.bar_label(bars, texts, padding=3, fontsize=8, color=style.MUTED)
        if len(groups) == 1:
            ticks = dict(zip(heights, variant_of, strict=True))
        else:
            middles = pd.Series(heights).groupby(pd.Series(case_of)).mean()
            ticks = {middles[group]: group for group in groups}
        panel.set_yticks(list(ticks), [style.literal(name, 36) for name in ticks.values()])
        panel.tick_params(labelleft=index % 3 == 0)
        panel.set(ylim=(heights[-1] + 0.7, -0.7), xlabel=style.literal(count, 40))
        panel.margins(x=0.06 + 0.035 * max(map(len, texts)))
        panel.xaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
        panel.set_xlim(min(0, table[count].min()), None if table[count].any() else 1)
        if table[count].max() >= 1000:
            panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        panel.grid(False, axis="y")
    if isinstance(drawn_on, Figure):
        title = style.literal(f"{labels.title} ({subtitle})" if subtitle else labels.title)
        drawn_on.suptitle(title, x=0.01, ha="left", color=style.INK, fontsize=12, weight="bold")
    else:
        style.set_title(drawn_on, labels.title, subtitle)
    entries = failure_entries(labels) | variant_entries(labels, variant_of * (len(groups) > 1))
    if entries:
        add_legend(all_axes[:3][-1], entries)
    return drawn_on
