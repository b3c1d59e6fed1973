"""Where an output is wrong: each cell shows its worst element's error over the tolerance."""

import math
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_MAPS = 6


def pooled(errors: torch.Tensor, most_cells: int) -> torch.Tensor:
    """As a table whose columns are the last axis."""
    table = torch.atleast_2d(errors).flatten(0, -2).float()
    cell = [math.ceil(size / most_cells) for size in table.shape]
    return torch.nn.functional.max_pool2d(table[None], cell, ceil_mode=True)[0]


def draw_error_map(ax: "Axes", cells: torch.Tensor, shape: Sequence[int]) -> None:
    from matplotlib import colormaps
    from matplotlib.colors import LogNorm
    from matplotlib.ticker import MaxNLocator

    from workbench.charts import style

    wrong = cells[(cells > 1) & cells.isfinite()]
    top = max(10.0, float(wrong.quantile(0.99)) if len(wrong) else 0.0)
    rows, columns = math.prod(shape[:-1]), math.prod(shape[-1:])
    image = ax.imshow(
        cells.clamp(max=2 * top).masked_fill(cells <= 1, 0.5).numpy(),
        cmap=colormaps[style.SEQUENTIAL].with_extremes(under=style.GRID),
        norm=LogNorm(1, top),
        extent=(-0.5, columns - 0.5, rows - 0.5, -0.5),
        aspect="auto",
        interpolation="nearest",
    )
    ax.grid(False)
    ax.set(xlabel="column", ylabel="row" if len(shape) <= 2 else "row, batch by batch")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    bar = ax.figure.colorbar(image, ax=ax, extend="both", label="error / tolerance")
    bar.ax.tick_params(labelsize=style.FONT_POINTS)


def plot_error_maps(
    maps: Mapping[str, tuple[list[list[float]], list[int]]], ax: "Axes | None"
) -> "Axes | Figure":
    """Each is its cells and the output's shape, by its title."""
    from workbench.charts import style
    from workbench.charts.labels import panel_axes

    shown, advice = dict(islice(maps.items(), _MOST_MAPS)), "pick a row with where()"
    all_axes, drawn_on = panel_axes(len(shown), ax, (4.7, 3.6), across=2, choose=advice)
    for panel, (title, (cells, shape)) in zip(all_axes, shown.items(), strict=True):
        style.set_title(panel, title, f"shape {shape}; grey is within the tolerance")
        draw_error_map(panel, torch.tensor(cells, dtype=torch.float32), shape)
    return drawn_on
