"""Put the names of points where they hide nothing, whatever size the chart is drawn at."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.text import Annotation, Text
from matplotlib.transforms import Affine2D

_STEP_POINTS, _CLEARANCE_POINTS = 3, 4.5
_LINE_SAMPLES = 200
LABEL_GAP_POINTS = 6


class PointNames(Artist):
    """It is drawn first, and moves each name to the nearest place that is free."""

    def __init__(self, ax: Axes, points: Mapping[str, tuple[float, float]], colour: str) -> None:
        super().__init__()
        self._ax, self._fixed = ax, list(ax.texts)
        look: dict[str, Any] = {"fontsize": 8, "color": colour, "zorder": 2}
        look |= {"ha": "center", "va": "center", "textcoords": "axes fraction", "in_layout": False}
        leader = {"arrowstyle": "-", "color": colour, "lw": 0.5, "shrinkA": 0, "shrinkB": 4}
        self.names = [
            ax.annotate(name, place, (0.5, 0.5), arrowprops=leader, **look)
            for name, place in points.items()
        ]
        self.set(zorder=0, in_layout=False)
        ax.add_artist(self)

    def numbered(self, first: int) -> dict[str, Artist]:
        """Put numbers in place of the names, and return the legend's entries that explain them."""
        entries: dict[str, Artist] = {}
        for number, name in enumerate(self.names, first):
            words = name.get_text().replace("\n", "\n    ")
            entries[f"{number}: {words}"] = Line2D([], [], linestyle="")
            name.set_text(str(number))
        return entries

    def draw(self, renderer: Any) -> None:
        box, pixels = self._ax.bbox, renderer.points_to_pixels(1)
        step, clearance = _STEP_POINTS * pixels, _CLEARANCE_POINTS * pixels
        xs, ys = np.arange(box.x0, box.x1, step), np.arange(box.y0, box.y1, step)
        taken = self._taken(renderer)
        for name in self.names:
            size = np.array(Text.get_window_extent(name, renderer).size)
            x, y = self._ax.transData.transform(name.xy)
            across = abs(xs[:, None] - taken[:, 0]) < size[0] / 2 + clearance
            down = abs(ys[:, None] - taken[:, 1]) < size[1] / 2 + clearance
            hidden = across.astype(np.float32) @ down.T.astype(np.float32)
            hidden[(xs - size[0] / 2 < box.x0) | (xs + size[0] / 2 > box.x1), :] += len(taken)
            hidden[:, (ys - size[1] / 2 < box.y0) | (ys + size[1] / 2 > box.y1)] += len(taken)
            gap = np.hypot(np.maximum(abs(xs - x) - size[0] / 2, 0)[:, None], ys - y)
            column, row = np.unravel_index(np.argmin(hidden * box.width + gap), gap.shape)
            middle = np.array([xs[column], ys[row]])
            name.set_position(tuple(self._ax.transAxes.inverted().transform(middle)))
            taken = np.concatenate([taken, middle - size / 2 + _filled(size)])

    def _taken(self, renderer: Any) -> np.ndarray:
        """The pixels of the points, and some along each line and within each other text."""
        to_pixels = self._ax.transData.transform
        found, lines = [], [np.asarray(line.get_xydata()) for line in self._ax.lines]
        for each in self._ax.collections:
            if isinstance(each, LineCollection):
                lines += [segment for segment in each.get_segments() if len(segment)]
            else:
                found.append(to_pixels(np.asarray(each.get_offsets())))
        for start, end in (to_pixels(line[[0, -1]]) for line in lines):
            if np.isfinite(length := np.hypot(*(end - start))):
                found.append(np.linspace(start, end, min(2 + int(length) // 4, _LINE_SAMPLES)))
        for text in self._fixed:
            width, height, _ = renderer.get_text_width_height_descent(
                text.get_text(), text.get_fontproperties(), ismath=False
            )
            area = _filled(np.array([width, height]))
            area[:, 0] -= width * (text.get_horizontalalignment() == "right")
            turned = Affine2D().rotate_deg(text.get_rotation()).transform(area)
            found.append(turned + text.get_transform().transform(text.get_position()))
        taken = np.concatenate(found)
        return np.asarray(taken[np.isfinite(taken).all(axis=1)])


class ClearOfLine(Artist):
    """It moves a label that an upright line would cross to the left of its interval, if it fits."""

    def __init__(self, ax: Axes, x: float) -> None:
        super().__init__()
        self._ax, self._x = ax, x
        self._labels: list[tuple[Annotation, float, float]] = []
        self.set(zorder=0, in_layout=False)
        ax.add_artist(self)

    def add(self, label: Annotation, low: float) -> None:
        """`label` stands to the right of an interval that starts at `low`."""
        if label.xy[0] < self._x:
            self._labels.append((label, low, label.xy[0]))

    def draw(self, renderer: Any) -> None:
        gap = renderer.points_to_pixels(LABEL_GAP_POINTS)
        for label, low, high in self._labels:
            width = Text.get_window_extent(label, renderer).width + gap
            left, right, line = self._ax.transData.transform([(x, 0) for x in (low, high, self._x)])
            moves = right[0] + width > line[0] and left[0] - width > self._ax.bbox.x0
            label.xy = (low if moves else high, label.xy[1])
            label.set(ha="right" if moves else "left", x=LABEL_GAP_POINTS * (-1 if moves else 1))


def _filled(size: np.ndarray) -> np.ndarray:
    """A lattice over a box of this size."""
    return np.mgrid[0:1:30j, 0:1:9j].reshape(2, -1).T * size  # type: ignore[no-any-return]
