"""What `wb.mx.check` returns."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from workbench.charts.pictured import Pictured

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAP_CELLS = 256


@dataclass(frozen=True, repr=False, eq=False)
class Report(Pictured):
    """The verdict on one GEMM output. It is true when `ok`, so `assert report, report` works."""

    ok: bool
    cause: str | None
    """None when ok; else the mistake that reproduces the output, or "unknown"."""
    message: str
    error: float
    """The worst error over its tolerance, so 1 is the limit."""
    bad_share: float
    worst: tuple[int, ...] | None
    """The index of the worst element, or None where all are the exact result, rounded."""
    errors: torch.Tensor
    """The error map: each element's error over its tolerance, on the CPU."""

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self.message

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """The error map, with batches one below another. A cell shows its worst element."""
        from matplotlib import colormaps
        from matplotlib.colors import LogNorm
        from matplotlib.ticker import MaxNLocator

        from workbench.charts import style

        alone = ax is None
        ax = style.axes(ax, (6.4, 5.2))
        ax.grid(False)
        verdict = "Passed" if self.ok else f"Failed: {self.cause}"
        share = f"{percent(self.bad_share)} out of tolerance; grey is within"
        style.set_title(ax, verdict, self.message.partition(": ")[2] if alone else share)
        ax.set(xlabel="column", ylabel="row" if self.errors.ndim == 2 else "row, batch by batch")
        if not self.errors.numel():
            return ax

        table = self.errors.flatten(0, -2)
        cell = [math.ceil(size / _MAP_CELLS) for size in table.shape]
        cells = torch.nn.functional.max_pool2d(table[None], cell, ceil_mode=True)[0]
        wrong = cells[(cells > 1) & cells.isfinite()]
        top = max(10.0, float(wrong.quantile(0.99)) if len(wrong) else 0.0)
        shown = cells.clamp(max=2 * top).masked_fill(cells <= 1, 0.5)
        image = ax.imshow(
            shown.numpy(),
            cmap=colormaps[style.SEQUENTIAL].with_extremes(under=style.GRID),
            norm=LogNorm(1, top),
            extent=(-0.5, table.shape[1] - 0.5, table.shape[0] - 0.5, -0.5),
            aspect="auto",
            interpolation="nearest",
        )
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_major_locator(MaxNLocator(5, integer=True))
        bar = ax.figure.colorbar(image, ax=ax, extend="both", label="error / tolerance")
        bar.ax.tick_params(labelsize=style.FONT_POINTS)
        return ax


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"
