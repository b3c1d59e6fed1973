"""What the steps of one case have shown of each configuration."""

import math
import statistics
from dataclasses import replace

from workbench.experiment.analysis import verdicts
from workbench.experiment.records import Row
from workbench.tuning import racing
from workbench.tuning.space import Point
from workbench.verdict import FlagKind

PASSED = ("ok", "untimed")
_OUT_OF_REACH = 1.5  # Of a ratio that is linked through several steps, and has the noise of each.
_MOST_DRIFT = 2.0  # Beyond it the one that links two steps has stalled, and not the machine.
_SECOND_CHANCES = 2
_LUCK = 0.1  # By about this much the luckiest of a step's equals seems to lead.


class Standings:
    def __init__(self, margin: float) -> None:
        self._margin = margin
        self.rows: dict[Point, Row] = {}
        """From the latest step of each. One that has failed is in no later step."""
        self.costs: dict[Point, float] = {}
        """Seconds, at the speed that the machine had in the first step; infinite without a time."""
        self.finalists: list[Point] = []
        """The winner first. Empty until a final has been held in which none failed."""
        self.pacer: Point | None = None
        """The one that newcomers race against, which links their steps."""
        self.has_mixed_dtypes = False
        self._lost_to: dict[Point, list[Point]] = {}
        self._beaten_by: dict[Point, list[Point]] = {}
        """Those of them to which it lost by more than luck."""
        self._quickest: dict[Point, float] = {}
        self._lowest_median: dict[Point, float] = {}

    def record(self, rows: dict[Point, Row]) -> None:
        """Times of two steps are never compared. Those who were in both link their ratios."""
        timed = {point: row.samples for point, row in rows.items() if row.samples}
        seconds = {}
        if timed:
            by_name = {rows[point].variant: samples for point, samples in timed.items()}
            best = by_name[racing.leader(by_name)]
            seconds = {p: statistics.median(best) * _ratio(own, best) for p, own in timed.items()}
        drifts = [
            self.costs[p] / seconds[p] for p in timed if self.costs.get(p, math.inf) < math.inf
        ]
        drift = min(max(statistics.median(drifts or [1.0]), 1 / _MOST_DRIFT), _MOST_DRIFT)
        for point, row in rows.items():
            if point in self.rows:  # It was compiled in its first step.
                row = replace(row, compile_seconds=self.rows[point].compile_seconds)
            self.rows[point], self.costs[point] = row, drift * seconds.get(point, math.inf)
            self.has_mixed_dtypes |= any(flag.kind == FlagKind.OTHER_DTYPE for flag in row.flags)
        # Only the first was chosen before these samples. Among the rest, one is bound to be lucky.
        margins = {point: self._margin + _LUCK * bool(place) for place, point in enumerate(timed)}
        for point, own in timed.items():
            self._quickest[point] = min([self._quickest.get(point, math.inf), *own])
            median = statistics.median(own)
            self._lowest_median[point] = min(self._lowest_median.get(point, math.inf), median)
            lost_to = [x for x in timed if racing.is_slower(own, timed[x], self._margin)]
            beaten_by = [x for x in lost_to if racing.is_slower(own, timed[x], margins[x])]
            self._lost_to[point], self._beaten_by[point] = lost_to, beaten_by
        # A new pacer brings its luck into every later cost, so only a clear defeat changes it.
        if self.pacer not in timed or self._beaten_by[self.pacer]:
            self.pacer = next(iter(self.ranking()), None)

    def ranking(self) -> list[Point]:
        """Those that have a time, the fastest first."""
        timed = (point for point, cost in self.costs.items() if cost < math.inf)
        return sorted(timed, key=self.costs.__getitem__)

    def contenders(self, least: int, most: int, *, second_chances: bool = False) -> list[Point]:
        """The first few, and then those near them that have lost to none.

        Second chances go to those with the quickest single samples, which no stall can spoil.
        """
        ranked = self.ranking()
        quickest = sorted(ranked, key=self._quickest.__getitem__)[
            : _SECOND_CHANCES * second_chances
        ]
        near = (x for x in ranked[least:] if self.costs[x] < _OUT_OF_REACH * self.costs[ranked[0]])
        unbeaten = (point for point in near if not self._any_is_right(self._lost_to[point]))
        return list(dict.fromkeys([*ranked[:least], *quickest, *unbeaten]))[:most]

    def slowdown(self, point: Point) -> float:
        """Its time over the winner's."""
        if not (self.finalists and self.rows[point].samples):
            return math.nan
        winner = self.finalists[0]
        if point in self.finalists:
            return _ratio(self.rows[point].samples, self.rows[winner].samples)
        return self.costs[point] / self.costs[winner]

    def verdict(self, point: Point) -> str:
        """Against the winner: best, same, unresolved or slower. Empty where either has no time."""
        if math.isnan(slowdown := self.slowdown(point)):
            return ""
        if point == (winner := self.finalists[0]):
            return "best"
        if point not in self.finalists:
            least = 1 if self._any_is_right(self._beaten_by[point]) else racing.CLEARLY_SLOWER
            # Links add up their errors, so the bare times must agree.
            bare = self._quickest[point] / self._lowest_median[winner]
            return "slower" if slowdown > least + self._margin and bare > least else "unresolved"
        ratio = verdicts.speedup(self.rows[winner].samples, self.rows[point].samples, paired=True)
        verdict = verdicts.verdict(ratio, self._margin)
        return "unresolved" if verdict == "faster" else verdict

    def ties(self) -> list[Point]:
        """Those that cannot be told from the winner, the fastest first."""
        tied = (point for point in self.rows if self.verdict(point) in ("same", "unresolved"))
        return sorted(tied, key=self.slowdown)

    def _any_is_right(self, rivals: list[Point]) -> bool:
        """Losing to one that later proved wrong is no loss."""
        return any(self.rows[rival].status == "ok" for rival in rivals)


def _ratio(samples: list[float], rival: list[float]) -> float:
    return verdicts.speedup(samples, rival, paired=True).middle
