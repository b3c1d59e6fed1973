"""Let an object that can plot itself appear as that picture in a notebook."""

from __future__ import annotations

import io
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from workbench.notebook_host import in_report

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DOTS_PER_INCH = 100
_Bundle = tuple[dict[str, Any], dict[str, Any]]


class Pictured(ABC):
    @abstractmethod
    def plot(self, ax: Axes | None = None) -> Axes: ...

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        data, metadata = self._pictures(for_a_phone_too=False)
        return data["image/png"], metadata["image/png"]

    def _repr_mimebundle_(self, **_options: object) -> _Bundle | None:
        return self._pictures(for_a_phone_too=True) if in_report() else None

    def _pictures(self, *, for_a_phone_too: bool) -> _Bundle:
        """A picture at twice the size at which it is shown, to stay sharp on a dense screen."""
        import matplotlib.pyplot as plt

        from workbench.charts.narrow import report_bundle

        self.plot()
        figure = plt.gcf()
        picture = io.BytesIO()
        try:
            figure.savefig(picture, format="png", dpi=2 * _DOTS_PER_INCH)
            narrow = report_bundle(figure) if for_a_phone_too else {}
        finally:
            plt.close(figure)
        size = {"width": round(figure.get_figwidth() * _DOTS_PER_INCH)}
        return {"image/png": picture.getvalue(), **narrow}, {"image/png": size}
