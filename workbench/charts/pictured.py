"""Let an object that can plot itself appear as that picture in a notebook."""

from __future__ import annotations

import io
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DOTS_PER_INCH = 100


class Pictured(ABC):
    @abstractmethod
    def plot(self, ax: Axes | None = None) -> Axes: ...

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        """A picture at twice the size at which it is shown, to stay sharp on a dense screen."""
        import matplotlib.pyplot as plt

        self.plot()
        figure = plt.gcf()
        picture = io.BytesIO()
        try:
            figure.savefig(picture, format="png", dpi=2 * _DOTS_PER_INCH)
        finally:
            plt.close(figure)
        return picture.getvalue(), {"width": round(figure.get_figwidth() * _DOTS_PER_INCH)}
