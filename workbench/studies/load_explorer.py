"""The picture of a warp's loads, with controls. This module needs ipywidgets."""

import io
import re
from typing import Any

import ipywidgets
import matplotlib.pyplot as plt
from IPython.display import display

from workbench.charts.narrow import report_bundle
from workbench.studies.lanes import loads_finding, plot_ways_to_load

_WIDTH_PIXELS = 900


class LoadExplorer:
    """Shows as live controls where there is a kernel, and elsewhere as their current picture."""

    def __init__(self) -> None:
        self.controls = {
            "vector_bits": ipywidgets.Dropdown(options=[128, 64, 32], description="vector bits"),
            "dtype": ipywidgets.Dropdown(options=["f32", "f16", "bf16"], description="dtype"),
            "lane_count": ipywidgets.Dropdown(options=[32, 64], description="lanes"),
        }
        self.picture = ipywidgets.Image(format="png", width=_WIDTH_PIXELS)
        # A widget, as the picture is: a reloaded page forgets the ids of plain outputs.
        self.sentence = ipywidgets.HTML()
        row = ipywidgets.HBox(list(self.controls.values()), layout={"flex_flow": "row wrap"})
        self._box = ipywidgets.VBox([row, self.picture, self.sentence])
        for control in self.controls.values():
            control.observe(lambda _: self._redraw(), "value")
        self._redraw()

    def show(self) -> None:
        display(self)

    def _settings(self) -> dict[str, Any]:
        return {name: control.value for name, control in self.controls.items()}

    def _redraw(self) -> None:
        figure = plot_ways_to_load(**self._settings())
        png = io.BytesIO()
        figure.savefig(png, format="png", dpi=2 * _WIDTH_PIXELS / figure.get_figwidth())
        self._for_report = report_bundle(figure)
        plt.close(figure)
        self.picture.value = png.getvalue()
        self.sentence.value = re.sub(r"\*\*(.*?)\*\*", r"<b>\1</b>", self._finding())

    def _finding(self) -> str:
        return loads_finding(**self._settings())

    def _repr_mimebundle_(self, **options: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        shown = self._box._repr_mimebundle_(**options)
        shown |= {"image/png": bytes(self.picture.value), "text/plain": repr(self)}
        shown["text/markdown"] = self._finding()
        return shown | self._for_report, {"image/png": {"width": _WIDTH_PIXELS}}

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value}" for name, value in self._settings().items())
        return f"<a warp's loads: {settings}>"
