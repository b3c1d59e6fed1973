"""Rank one case's configurations roughly, and give verdicts to the finalists alone."""

import math
import statistics
from dataclasses import replace

from workbench.experiment.analysis import verdicts
from workbench.experiment.records import Row
from workbench.tuning import racing
from workbench.tuning.space import Point
from workbench.verdict import FlagKind

_LEAST_CONTENDERS = 3
_MOST_DRIFT = 2.0  # A larger change between two steps is a stall, and not the machine's speed.


class Ranking:
    def __init__(self, margin: float) -> None:
        self._margin = margin
        self.rows: dict[Point, Row] = {}
        """Each configuration's row from its latest step. One that failed is in no later step."""
        self.costs: dict[Point, float] = {}
        """Rough seconds at the machine's speed in the first step, or infinity without a time."""
        self.finalists: list[Point] = []
        """The winner comes first. This is empty until a final has been held with no failure."""
        self.incumbent: Point | None = None
        """The best so far. Each step of the search times it again, beside the new ones."""
        self.has_mixed_dtypes = False
        self._shortest_sample: dict[Point, float] = {}

    def record(self, rows: dict[Point, Row]) -> None:
        """Take in the rows of one step.

        The machine's speed drifts, so the step's times are scaled until those of the
        configurations that were also in an earlier step agree with their earlier costs.
        """
        timed = {point: row.samples for point, row in rows.items() if row.samples}
        best = timed[racing.leader(timed)] if timed else []
        seconds = {p: statistics.median(best) * _ratio(own, best) for p, own in timed.items()}
        drifts = [self.costs[point] / seconds[point] for point in timed if point in self.costs]
        drift = min(max(statistics.median(drifts or [1.0]), 1 / _MOST_DRIFT), _MOST_DRIFT)
        for point, row in rows.items():
            if point in self.rows:  # It was compiled in its first step.
                row = replace(row, compile_seconds=self.rows[point].compile_seconds)
            self.rows[point], self.costs[point] = row, drift * seconds.get(point, math.inf)
            self.has_mixed_dtypes |= any(flag.kind == FlagKind.OTHER_DTYPE for flag in row.flags)
        for point, own in timed.items():
            self._shortest_sample[point] = min(self._shortest_sample.get(point, math.inf), *own)
        # A new incumbent brings its luck into every later cost, so only a defeat changes it.
        if self.incumbent not in timed or racing.is_slower(
            timed[self.incumbent], best, self._margin
        ):
            self.incumbent = next(iter(self.timed()), None)

    def timed(self) -> list[Point]:
        """Return the configurations that have a time, the fastest first."""
        timed = (point for point, cost in self.costs.items() if cost < math.inf)
        return sorted(timed, key=self.costs.__getitem__)

    def contenders(self, most: int) -> list[Point]:
        """Return the first few by cost, and then those that are not clearly slower.

        A stall can spoil a cost, so the one with the shortest single sample is always among them.
        """
        if not (ranked := self.timed()):
            return []
        shortest = min(ranked, key=self._shortest_sample.__getitem__)
        limit = (racing.CLEARLY_SLOWER + self._margin) * self.costs[ranked[0]]
        near = [point for point in ranked if self.costs[point] < limit]
        return list(dict.fromkeys([*ranked[:_LEAST_CONTENDERS], shortest, *near]))[:most]

    def slowdown(self, point: Point) -> float:
        """Return its time over the winner's, which is only rough outside the final."""
        if not (self.finalists and self.rows[point].samples):
            return math.nan
        winner = self.finalists[0]
        if point in self.finalists:
            return _ratio(self.rows[point].samples, self.rows[winner].samples)
        return self.costs[point] / self.costs[winner]

    def verdict(self, point: Point) -> str:
        """Compare a finalist with the winner: best, same, unresolved or slower. Others get ""."""
        if point not in self.finalists:
            return ""
        if point == (winner := self.finalists[0]):
            return "best"
        ratio = verdicts.speedup(self.rows[winner].samples, self.rows[point].samples, paired=True)
        verdict = verdicts.verdict(ratio, self._margin)
        return "unresolved" if verdict == "faster" else verdict

    def ties(self) -> list[Point]:
        """Return the finalists that cannot be told from the winner, the fastest first."""
        return [point for point in self.finalists[1:] if self.verdict(point) != "slower"]


def _ratio(samples: list[float], rival: list[float]) -> float:
    return verdicts.speedup(samples, rival, paired=True).middle
