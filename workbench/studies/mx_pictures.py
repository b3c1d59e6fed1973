"""The MXFP4 format, and the error of an f32 reference, in pictures."""

from collections.abc import Mapping
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from workbench.charts import style
from workbench.formats.elements import E2M1
from workbench.formats.scales import SCALE_BIAS
from workbench.mx import quantize


def plot_codes(*, ax: Axes | None = None) -> Axes:
    """What `quantize` makes of each value, at a scale of 1."""
    ax = style.axes(ax, (8, 3.8))
    block = torch.zeros(1500, 32)
    block[:, 0], block[:, 1] = 4, torch.linspace(0, 7.5, len(block))
    ax.plot([0, 7.5], [0, 7.5], color=style.MUTED, linewidth=0.8, linestyle=":")
    ax.plot(block[:, 1], quantize(block).dequantize()[:, 1], color=style.PALETTE[0])
    sizes = E2M1.values[:8]
    ax.plot(sizes, sizes, "o", color=style.PALETTE[0])
    for code, size in enumerate(sizes):
        ax.annotate(f"{code:04b}", (size, size), (-2, 6), textcoords="offset points", ha="right")
    ax.set(xlabel="value / scale", ylabel="stored value / scale", yticks=sizes, ylim=(-0.3, 7))
    ax.set_xlim(-1, 7.6)
    style.set_title(ax, "E2M1 has eight magnitudes", "Each with its code; the top bit is the sign")
    return ax


def plot_block(values: torch.Tensor, *, ax: Axes | None = None) -> Axes:
    """One block, before and after, over the levels that its scale allows."""
    ax, packed = style.axes(ax, (8, 3.8)), quantize(values, len(values))
    assert packed.scales is not None
    byte, stored, at = int(packed.scales), packed.dequantize(), range(len(values))
    ax.grid(visible=False)
    for level in E2M1.values:
        ax.axhline(level * 2.0 ** (byte - SCALE_BIAS), color=style.GRID, linewidth=0.8, zorder=0)
    ax.vlines(at, values, stored, color=style.MUTED, linewidth=0.8)
    ax.plot(at, values, "o", color=style.PALETTE[1], markersize=5, label="original")
    ax.plot(at, stored, "_", color=style.PALETTE[0], markersize=10, mew=2, label="MXFP4")
    ax.set(xlabel="element of the block", ylabel="value")
    ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    subtitle = f"Scale byte {byte}, worth 2^{byte - SCALE_BIAS}; grey lines are the levels"
    style.set_title(ax, f"{len(values)} values in {packed.nbytes} bytes", subtitle)
    return ax


def plot_f32_errors(shares: Mapping[int, float], k: int, *, ax: Axes | None = None) -> Axes:
    ax = style.axes(ax, (8, 3.8))
    ax.plot(list(shares), list(shares.values()), "o-", color=style.ALERT)
    for spread, share in shares.items():
        if share:
            place: dict[str, Any] = {"textcoords": "offset points", "ha": "right", "fontsize": 8}
            ax.annotate(f"{share:.1%}", (spread, share), (0, 6), **place)
    ax.set(xlabel="spread of the scales in a row (powers of two)", ylabel="outputs that are wrong")
    ax.set(xticks=list(shares), ylim=(-0.03, 1.03))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    subtitle = f"Decode, then torch's f32 matmul, against the exact sum rounded once; K = {k}"
    style.set_title(ax, "Where an f32 reference goes wrong", subtitle)
    return ax
