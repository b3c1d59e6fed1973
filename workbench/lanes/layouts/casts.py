"""Can a `vector.shape_cast` be done lane by lane, and does MLIR find how?"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from workbench.charts.pictured import Pictured
from workbench.lanes.layouts.constructors import distribute, divides
from workbench.lanes.layouts.layout import Layout
from workbench.lanes.shapes import Shape, ShapeLike, as_shape, element_type, spell

if TYPE_CHECKING:
    from matplotlib.axes import Axes

RULES = {
    1: "equal ranks keep the shape",
    2: "a higher rank puts ones in front",
    3: "a source of rank 1 flattens",
    4: "leading ones are dropped",
    5: "no other rule fits",
}


class Witness(NamedTuple):
    """A lane that MLIR's shape serves wrongly. Elements are row-major indices, slot by slot."""

    lane: int
    needs: tuple[int, ...]
    gets: tuple[int, ...] | None
    """None where MLIR gives no shape, or one that does not distribute the source."""


@dataclass(frozen=True)
class ShapeCast(Pictured):
    source_shape: Shape
    result_shape: Shape
    per_lane: Shape
    mlir: Shape | None
    """The per-lane source shape that MLIR's rules give, right or not; None where they decline."""
    rule: int
    """Which of MLIR's five rules fired."""
    exact: Shape | None
    """The per-lane source shape that leaves every element in its slot, if there is one."""
    verdict: Literal["right", "wrong elements", "invalid shape", "declined"]
    witness: Witness | None
    """A lane that shows the difference, wherever `mlir` and `exact` differ."""
    result_layout: Layout = field(repr=False)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw both sides, and mark the elements that MLIR's shape puts in the wrong place."""
        from workbench.lanes.drawing.pictures import draw_sides

        valid = self.verdict in ("right", "wrong elements")
        shown = self.mlir if valid else self.exact
        result = (
            f"Result {spell(self.result_shape)}, {spell(self.per_lane)} a lane",
            self.result_layout,
        )
        if shown is None:
            needed = self.result_layout.reshape(self.source_shape)
            source = (f"Source {spell(self.source_shape)} as the result needs it", needed)
        else:
            whose = "MLIR's shape" if valid else "the exact shape"
            caption = f"Source {spell(self.source_shape)}, {spell(shown)} a lane ({whose})"
            source = (caption, distribute(self.source_shape, shown))
        return draw_sides(ax, source, result, self._heading(), " ".join(self._findings()))

    def __repr__(self) -> str:
        return "\n  ".join([f"{self._heading()}, {spell(self.per_lane)} a lane", *self._findings()])

    def _heading(self) -> str:
        return f"shape_cast {spell(self.source_shape)} → {spell(self.result_shape)}"

    def _findings(self) -> list[str]:
        answer = "declines" if self.mlir is None else f"gives {spell(self.mlir)}: {self.verdict}"
        findings = [
            f"MLIR {answer} (rule {self.rule}: {RULES[self.rule]}).",
            "No per-lane shape keeps the elements."
            if self.exact is None
            else f"The exact shape is {spell(self.exact)}.",
        ]
        if self.witness:
            lane, needs, gets = self.witness
            got = "" if gets is None else f" and gets {_runs(gets)}"
            findings.append(f"Lane {lane} needs {_runs(needs)}{got}.")
        return findings


def shape_cast(source_shape: ShapeLike, result_shape: ShapeLike, per_lane: ShapeLike) -> ShapeCast:
    """Find the per-lane shape of a cast's source from `per_lane`, that of its result.

    Shapes are tuples, or MLIR's spelling: `vector<32x4x32xf32>`.
    """
    spelled = (source_shape, result_shape, per_lane)
    if len(types := {name for name in map(element_type, spelled) if name}) > 1:
        raise ValueError(
            f"The shapes have element types {' and '.join(sorted(types))}; a shape_cast keeps one."
        )
    source, result, share = map(as_shape, ("source_shape", "result_shape", "per_lane"), spelled)
    if math.prod(source) != math.prod(result):
        raise ValueError(
            f"source_shape = {spell(source)} has {math.prod(source)} elements and result_shape = "
            f"{spell(result)} has {math.prod(result)}; a shape_cast must keep their number."
        )
    layout = distribute(result, share)
    rule, mlir = _mlir_rules(len(source), share)
    exact = _exact_shape(source, layout)

    verdict: Literal["right", "wrong elements", "invalid shape", "declined"]
    needs, lane, gets = layout.elements(), 0, None
    if mlir is None:
        verdict = "declined"
    elif mlir == exact:
        verdict = "right"
    elif not divides(mlir, source):
        verdict = "invalid shape"
    else:
        verdict = "wrong elements"
        given = distribute(source, mlir).elements()
        lane = int((given != needs).any(axis=1).argmax())
        gets = tuple(given[lane].tolist())
    witness = None if mlir == exact else Witness(lane, tuple(needs[lane].tolist()), gets)
    return ShapeCast(source, result, share, mlir, rule, exact, verdict, witness, layout)


def _mlir_rules(source_rank: int, per_lane: Shape) -> tuple[int, Shape | None]:
    extra = len(per_lane) - source_rank
    if extra == 0:
        return 1, per_lane
    if extra < 0:
        return 2, (1,) * -extra + per_lane
    if source_rank == 1:
        return 3, (math.prod(per_lane),)
    if set(per_lane[:extra]) == {1}:
        return 4, per_lane[extra:]
    return 5, None


def _exact_shape(source: Shape, result: Layout) -> Shape | None:
    """Lane 0's block starts at the origin, so its last element names the only candidate."""
    candidate = tuple(int(i) + 1 for i in np.unravel_index(result.elements()[0, -1], source))
    if not divides(candidate, source):
        return None
    same = np.array_equal(distribute(source, candidate).elements(), result.elements())
    return candidate if same else None


def _runs(elements: tuple[int, ...], most: int = 4) -> str:
    """`0–3, 8–11`."""
    runs = np.split(elements, np.flatnonzero(np.diff(elements) != 1)[:most] + 1)
    spelled = [f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:most]]
    return ", ".join(spelled + ["…"] * (len(runs) > most))
