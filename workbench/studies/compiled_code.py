"""What the Triton softmax compiles to, by width of load and by width of row."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import pandas as pd
import torch
from matplotlib.axes import Axes

from workbench.arguments import require_choice
from workbench.charts import style
from workbench.codegen import inspect
from workbench.ops.softmax import softmax
from workbench.studies.answers import card
from workbench.studies.vectorization import rows_of

if TYPE_CHECKING:
    from pandas.io.formats.style import Styler


class Plan(NamedTuple):
    targets: tuple[str, ...]
    vector_bits: tuple[int, ...]
    row_widths: tuple[int, ...]


_FOUR_TARGETS = ("sm_90", "sm_100", "gfx942", "gfx950")
_PLANS = {
    "small": Plan(("sm_90", "gfx942"), (16, 128), (1024, 65536)),
    "default": Plan(
        _FOUR_TARGETS, (16, 32, 64, 128), (256, 1024, 4096, 16384, 32768, 65536, 131072)
    ),
    "full": Plan(_FOUR_TARGETS, (16, 32, 64, 128), tuple(2**power for power in range(6, 19))),
}


def plan(size: str) -> Plan:
    require_choice("size", size, _PLANS)
    return _PLANS[size]


def width_table(plan: Plan, cols: int = 2048) -> pd.DataFrame:
    """For each width asked of our softmax and each target, the loads that came out."""
    rows = []
    for bits in plan.vector_bits:
        for target in plan.targets:
            (code,) = inspect(softmax, rows_of(cols), vector_bits=bits, target=target)
            loads = code.lines("load")
            rows.append((bits, target, code.load_bits, len(loads), loads[0]))
    return pd.DataFrame(rows, columns=["vector_bits", "target", "load_bits", "loads", "first load"])


def show_lines(table: pd.DataFrame) -> "Styler":
    """The table with its lines of assembly whole."""
    code = {"font-family": "monospace", "text-align": "left"}
    shown = table.style.hide().format(escape="html")
    return shown.set_properties(subset=["first load"], **code)


def describe_widths(table: pd.DataFrame) -> str:
    matching = int((table["vector_bits"] == table["load_bits"]).sum())
    return (
        f"Our softmax was compiled with {table['vector_bits'].nunique()} widths of load for "
        f"{table['target'].nunique()} GPUs, and **{matching} of {len(table)}** kernels load just "
        "the width that was asked for."
    )


def register_table(
    kernels: Mapping[str, Callable[[torch.Tensor], object]], widths: Sequence[int], target: str
) -> pd.DataFrame:
    rows = []
    for variant, function in kernels.items():
        for cols in widths:
            (code,) = inspect(function, rows_of(cols), target=target)
            rows.append((variant, target, cols, code.name, code.registers, code.spill_bytes))
    columns = ["variant", "target", "cols", "kernel", "registers", "spill_bytes"]
    return pd.DataFrame(rows, columns=columns)


def describe_spills(table: pd.DataFrame) -> str:
    clauses = []
    for variant, rows in table.groupby("variant", sort=False):
        spilling = rows.loc[rows["spill_bytes"] > 0, "cols"]
        finding = (
            f"spills registers to memory from rows of **{_short(spilling.min())}** elements"
            if len(spilling)
            else f"spills nothing up to **{_short(rows['cols'].max())}**"
        )
        clauses.append(f"{variant} {finding}")
    return f"On an {card(table['target'].iloc[0])}, {', and '.join(clauses)}."


def plot_registers(table: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Registers against row width. Points that spill are ringed, and say how much."""
    ax = style.axes(ax)
    for variant, (colour, marker) in style.looks(table["variant"]).items():
        rows = table[table["variant"] == variant]
        ax.plot(rows["cols"], rows["registers"], color=colour, marker=marker, label=variant)
    spills = table[table["spill_bytes"] > 0]
    ax.scatter(spills["cols"], spills["registers"], 220, "none", edgecolors=style.ALERT)
    for cols, registers, spilled in spills[["cols", "registers", "spill_bytes"]].to_numpy():
        ax.annotate(
            f"spills\n{spilled:,} B",
            (cols, registers),
            xytext=(12, 0),
            textcoords="offset points",
            va="center",
            color=style.ALERT,
            fontsize=style.FONT_POINTS,
        )
    mark_row_widths(ax, table["cols"])
    ax.margins(0.12)
    ax.set(ylabel="registers of each thread", ylim=(0, None))
    ax.legend(frameon=False, loc="upper left", fontsize=style.FONT_POINTS)
    subtitle = f"bf16 softmax compiled for {table['target'].iloc[0]}; nothing was run"
    style.set_title(ax, "Registers and spills against row width", subtitle)
    return ax


def mark_row_widths(ax: Axes, widths: Iterable[int]) -> None:
    ticks = sorted(set(widths))
    ax.set_xscale("log", base=2)
    ax.set_xticks(ticks, map(_short, ticks))
    ax.set_xlabel("row width (elements)")


def _short(width: int) -> str:
    return f"{width // 1024}K" if width % 1024 == 0 else str(width)
