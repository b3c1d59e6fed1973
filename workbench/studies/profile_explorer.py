"""A softmax's source view and the picture of its load, with controls. It needs ipywidgets."""

import io
import math
from collections.abc import Callable
from html import escape
from typing import Any

import ipywidgets
import matplotlib.pyplot as plt
import torch
from matplotlib.figure import Figure

from workbench.charts.narrow import report_bundle
from workbench.profiling import profile
from workbench.profiling.gpu.picture import width_limit
from workbench.studies.vectorization import first_load, rows_of

_WIDTH_PIXELS = 800
_DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
# Each control's label, choices and first value. Triton needs no hint at a multiple of 16 columns.
_CONTROLS: dict[str, tuple[str, list[Any], Any]] = {
    "bits": ("vector bits", [16, 32, 64, 128], 128),
    "cols": ("row width", [248, 1000, 1001, 3000], 1000),
    "dtype": ("dtype", list(_DTYPES), "bf16"),
    "block": ("block", [256, 1024, 4096, 8192], 1024),
    "warps": ("warps", [1, 2, 4, 8, 16], 8),
}


class ProfileExplorer:
    """Shows as live controls where there is a kernel, and elsewhere as their current picture.

    `launcher` takes x, `block`, `warps` and `multiple`, a number that divides the row's width.
    """

    def __init__(self, launcher: Callable[..., object], target: str) -> None:
        self._launcher, self._target = launcher, target
        self.controls = {
            name: ipywidgets.Dropdown(
                options=options, value=value, description=label, layout={"width": "12em"}
            )
            for name, (label, options, value) in _CONTROLS.items()
        }
        # Both are widgets: a reloaded page forgets the ids of plain outputs.
        self.source_view = ipywidgets.HTML()
        self.picture = ipywidgets.Image(format="png", width=_WIDTH_PIXELS)
        row = ipywidgets.HBox(list(self.controls.values()), layout={"flex_flow": "row wrap"})
        self._box = ipywidgets.VBox([row, self.source_view, self.picture])
        self._caption = ""
        self._for_report: dict[str, str] = {}
        for control in self.controls.values():
            control.observe(lambda _: self._redraw(), "value")
        self._redraw()

    def _redraw(self) -> None:
        bits, cols, name, block, warps = (control.value for control in self.controls.values())
        x = rows_of(cols, _DTYPES[name])
        multiple = math.gcd(cols, max(bits // (8 * x.element_size()), 1))
        call = f"{cols:,} columns of {name}, block={block}, warps={warps}, multiple={multiple}"
        try:
            found = profile(
                self._launcher, x, block=block, warps=warps, multiple=multiple, target=self._target
            )
        except ValueError as refusal:  # A callback's exception would go only to the lab's log.
            self.source_view.value = f"<p>{escape(call)}: {escape(str(refusal))}</p>"
            self.picture.layout.display = "none"
            return
        figure = found.plot_access(first_load(found), op="load").figure
        assert isinstance(figure, Figure)
        png = io.BytesIO()
        figure.savefig(png, format="png", dpi=2 * _WIDTH_PIXELS / figure.get_figwidth())
        self._for_report = report_bundle(figure)
        plt.close(figure)
        self.picture.value, self.picture.layout.display = png.getvalue(), None
        view = f"<p>With {escape(call)}:</p>{found._repr_html_()}"
        self.source_view.value = f"<div style='line-height:1.4'>{view}</div>"
        load = found.lines[found.lines["op"] == "load"].iloc[0]
        why = width_limit(load["limited_by"])
        self._caption = f"With {call}, a lane loads **{load['vector_bits']:.0f} bits**{why}."

    def _repr_mimebundle_(self, **options: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        shown = self._box._repr_mimebundle_(**options)
        shown |= {"image/png": bytes(self.picture.value), "text/markdown": self._caption}
        shown |= self._for_report
        return shown | {"text/plain": repr(self)}, {"image/png": {"width": _WIDTH_PIXELS}}

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={each.value}" for name, each in self.controls.items())
        return f"<a softmax's profile: {settings}>"
