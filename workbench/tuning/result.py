"""What `wb.tune` returns."""

import dataclasses
import functools
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import pandas as pd

from workbench.emulator.emulation import UNTIMED
from workbench.experiment.analysis import tables
from workbench.experiment.analysis.results import Results
from workbench.experiment.cases import decode, describe, encode
from workbench.experiment.records import Header, Row
from workbench.triton_support import require_triton
from workbench.tuning import summary
from workbench.tuning.contest import STEP_KEY, Contest
from workbench.tuning.space import Config, Point
from workbench.tuning.standings import PASSED

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_TIMED = ("slowdown", "verdict", "seconds", "gb_per_s", "gflops", "roof_fraction", "roof")
_EMULATED = ("occupancy", "limited_by", "registers", "spill_bytes", "bytes_read", "bytes_written")
_CASES_SHOWN, _FASTEST_SHOWN, _UNTIMED_SHOWN, _FAILURES_SHOWN = 10, 5, 30, 2
_MOST_PANELS = 6
_UNTIMED_NOTE = f"^{UNTIMED}(?:; )?"


class Tuning:
    """The configurations that were tried in each case, and which of them won."""

    def __init__(
        self, header: Header, contests: list[Contest], triton_configs: Mapping[str, Any]
    ) -> None:
        self._header = dataclasses.replace(header, keys=[x for x in header.keys if x != STEP_KEY])
        self._contests, self._triton_configs = contests, triton_configs
        self._space = contests[0].region.space
        self._tried = [(each, point) for each in contests for point in sorted(each.standings.rows)]

    @property
    def frame(self) -> pd.DataFrame:
        """A row for each case and configuration that was tried. Only `ok` rows carry a time."""
        return self._frame.copy()

    @functools.cached_property
    def _frame(self) -> pd.DataFrame:
        keys = [*self._header.keys, *self._space.axes]
        frame = self._all._frame.drop(columns="variant")
        frame["status"] = [summary.status(each.standings.rows[x]) for each, x in self._tried]
        slowdowns = [each.standings.slowdown(point) for each, point in self._tried]
        verdicts = [each.standings.verdict(point) for each, point in self._tried]
        frame.insert(len(keys) + 1, "slowdown", pd.Series(slowdowns, dtype=float))
        frame.insert(len(keys) + 2, "verdict", pd.Series(verdicts, dtype=str))
        return frame

    @functools.cached_property
    def _all(self) -> Results:
        keys, rows = [*self._header.keys, *self._space.axes], []
        for contest, point in self._tried:
            row, case = contest.standings.rows[point], {**contest.case, **self._space.config(point)}
            counts = {x: n for x, n in row.counts.items() if x not in (*keys, "slowdown")}
            rows.append(dataclasses.replace(row, case=encode(case), counts=counts))
        return Results(dataclasses.replace(self._header, keys=keys), rows)

    @property
    def results(self) -> Results:
        """Each case's final as an experiment's results; without one, the right, untimed rows."""
        return self._results((each, x) for each in self._contests for x in _front_runners(each))

    def best(self, /, **case: Any) -> Config:
        """The winner, as keywords for the function. Give enough keys to name one case."""
        contest = self._decided(case)
        for doubt in summary.doubts(contest):
            warnings.warn(f"The winner is in doubt: {doubt}.", stacklevel=2)
        return self._space.config(contest.standings.finalists[0])

    def ties(self, /, **case: Any) -> list[Config]:
        """The configurations that cannot be told from the winner, the fastest first."""
        return [self._space.config(point) for point in self._decided(case).standings.ties()]

    def triton_configs(self, /, **case: Any) -> list[Any]:
        """For `triton.autotune`: each winner and its ties, or where none is timed, all that pass.

        One that failed in any of the cases is left out, since an autotuner might pick it there.
        """
        require_triton()
        from workbench.triton_support.autotune import as_config

        contests = [each for each in self._matching(case) if not summary.is_skipped(each)]
        if unfinished := [each for each in contests if not each.is_over or each.halt]:
            raise ValueError(summary.why_no_winner(unfinished[0]))
        points = _survivors(contests)
        if not points:
            raise ValueError(
                "No configuration is right and allowed in all of these cases; name one, as in "
                f"triton_configs({describe(self._contests[0].case)}), or see .frame for why."
            )
        if unseen := [x for x in points if any(x not in each.standings.rows for each in contests)]:
            warnings.warn(
                f"{len(unseen)} of these {len(points)} configurations were not tried in every "
                "case. To check them there, tune again with this list as the space=.",
                stacklevel=2,
            )
        if all(map(summary.ran_alike, contests)):
            warnings.warn(
                "Every configuration gave the same launches, registers and traffic. If the "
                "function ignores its keywords, none has been checked: pass its autotuned kernel "
                "as the space=.",
                stacklevel=2,
            )
        known, space = self._triton_configs, self._space
        return [known.get(space.name(x)) or as_config(space.config(x)) for x in points]

    def plot(
        self, x: str, y: str | None = None, /, *, ax: "Axes | None" = None, **case: Any
    ) -> "Axes | Figure":
        """A heat map over two keys, with the winner marked and failures hatched.

        A cell shows its best configuration over the other keys: by slowdown, or untimed, by
        occupancy. Several cases give a Figure of panels.
        """
        from workbench.charts.heat_map import Panel, plot_heat_maps

        keys = [x] if y is None else [x, y]
        for key in keys:
            if not isinstance(key, str) or key not in self._space.axes:
                raise ValueError(f"{key!r} is not a key; choose from {list(self._space.axes)}.")
        if x == y:
            raise ValueError(f"Both axes are {x!r}; name two keys, or just one.")
        if len(contests := self._matching(case)) > _MOST_PANELS:
            raise ValueError(
                f"{len(contests):,} cases are too many to draw; name some, as in "
                f"plot({x!r}, {y!r}, {describe(contests[0].case)})."
            )
        axes = {key: [_text(value) for value in self._space.axes[key]] for key in keys}
        others = [key for key, axis in self._space.axes.items() if key not in keys and axis[1:]]
        panels = []
        for contest in contests:
            places = [i for i, (each, _) in enumerate(self._tried) if each is contest]
            configs = [self._space.config(self._tried[i][1]) for i in places]
            rows = self._frame.iloc[places]
            is_timed = bool(contest.standings.ranking())
            points = pd.DataFrame(
                {
                    "cell": [tuple(_text(config.get(key)) for key in keys) for config in configs],
                    "failed": ~rows["status"].isin([*PASSED, "skipped"]),
                    "verdict": rows["verdict"],
                    "value": rows.get("slowdown" if is_timed else "occupancy", float("nan")),
                }
            )
            title = ": ".join([self._header.name, *[describe(contest.case)] * bool(contest.case)])
            panels.append(Panel(title, self._conditions(), points, is_timed))
        return plot_heat_maps(panels, axes, others, ax)

    def plot_roofline(self, *, ax: "Axes | None" = None) -> "Axes | Figure":
        """Each case's winner on the roofline. Untimed, the survivors at their datasheet's bound."""
        won = [(each, point) for each in self._contests for point in each.standings.finalists[:1]]
        if won and not any(each.standings.rows[point].flops > 0 for each, point in won):
            raise ValueError("The roofline needs flops=, which wb.tune was not given.")
        return (self._results(won) if won else self.results).plot_roofline(ax=ax)

    def __repr__(self) -> str:
        table, _, lines = self._shown()
        return tables.as_text(table, lines, rows=None, total=len(self._tried))

    def _repr_html_(self) -> str:
        table, failed, lines = self._shown()
        return tables.as_html(table, lines, failed, total=len(self._tried))

    def _results(self, chosen: Iterable[tuple[Contest, Point]]) -> Results:
        rows = [
            dataclasses.replace(contest.standings.rows[point], case=encode(contest.case))
            for contest, point in chosen
        ]
        variants = list(dict.fromkeys(row.variant for row in rows))
        return Results(dataclasses.replace(self._header, variants=variants), rows)

    def _matching(self, case: Mapping[str, Any]) -> list[Contest]:
        for key in case:
            if key not in (keys := self._header.keys):
                raise ValueError(f"{key!r} is not a key of the cases; choose from {keys}.")
        wanted = decode(encode(case)).items()
        found = [each for each in self._contests if wanted <= decode(encode(each.case)).items()]
        if not found:
            raise ValueError(
                f"No case has {describe(case)}; name one that was tuned, such as "
                f"{describe(self._contests[0].case)}."
            )
        return found

    def _decided(self, case: Mapping[str, Any]) -> Contest:
        found = self._matching(case)
        found = [each for each in found if len(each.case) == len(case)] or found
        if len(found) > 1 and any(each.standings.finalists for each in found):
            raise ValueError(
                f"Each of {len(found):,} cases has a winner of its own; name one, as in "
                f"best({describe(found[0].case)})."
            )
        if not found[0].standings.finalists:
            raise ValueError(summary.why_no_winner(found[0]))
        return found[0]

    def _conditions(self) -> str:
        rows = [contest.standings.rows[point] for contest, point in self._tried]
        if not any(row.samples for row in rows) and (targets := {x.target for x in rows} - {None}):
            return f"emulated {', '.join(sorted(map(str, targets)))}"
        return self._all._conditions()

    def _shown(self) -> tuple[pd.DataFrame, list[bool], list[str]]:
        """The best few rows of each case and some of each kind of failure, under the verdicts."""
        contests, space = self._contests[:_CASES_SHOWN], self._space
        places = {(id(contest), point): i for i, (contest, point) in enumerate(self._tried)}
        shown = [places[id(each), point] for each in contests for point in _worth_showing(each)]
        keys, frame = [*self._header.keys, *space.axes], self._frame.iloc[shown]
        columns = dict.fromkeys([*keys, "status", *_TIMED, *_EMULATED, "message"])
        frame = frame[[name for name in columns if name in frame]]
        # That the emulator ran it goes without saying here.
        frame = frame.assign(message=frame["message"].str.replace(_UNTIMED_NOTE, "", regex=True))

        cases = f" in {len(self._contests):,} cases" if len(self._contests) > 1 else ""
        is_whole = all(each.region.is_listed and each.is_over for each in self._contests)
        extent = "all that are allowed" if is_whole else f"from a space of {space.size:,}"
        tally = summary.tally(contest.standings.rows[point] for contest, point in self._tried)
        counted = f"{self._header.name}: {len(self._tried):,} tried{cases}, {extent}"
        lines = ["; ".join(filter(None, (counted, tally))), self._conditions()]
        lines += map(summary.outcome, contests)
        failed = ~frame["status"].isin([*PASSED, "skipped"])
        return tables.for_reading(frame, keys), failed.tolist(), list(filter(None, lines))


def _text(value: object) -> str:
    return str(decode(encode({"": value}))[""])


def _untimed(contest: Contest) -> list[Point]:
    rows = contest.standings.rows
    return [point for point in sorted(rows) if rows[point].status == "untimed"]


def _front_runners(contest: Contest) -> list[Point]:
    return contest.standings.finalists or _untimed(contest)


def _worth_showing(contest: Contest) -> list[Point]:
    standings, seen = contest.standings, Counter[str]()
    points = list(dict.fromkeys([*standings.finalists, *standings.ranking()]))[:_FASTEST_SHOWN]
    points[1:] = sorted(points[1:], key=standings.slowdown)
    points += _untimed(contest)[:_UNTIMED_SHOWN]
    for point, row in sorted(standings.rows.items()):
        seen[status := summary.status(row)] += 1
        if status not in PASSED and seen[status] <= _FAILURES_SHOWN:
            points.append(point)
    return points


def _survivors(contests: list[Contest]) -> list[Point]:
    """Where all of a case's best fail in another, its next best that does not stands in."""

    def is_safe(point: Point) -> bool:
        rows: list[Row | None] = [contest.standings.rows.get(point) for contest in contests]
        is_allowed = all(contest.region.allows(point) for contest in contests)
        return is_allowed and all(row is None or row.status in PASSED for row in rows)

    found = []
    for standings, untimed in ((each.standings, _untimed(each)) for each in contests):
        best = list(filter(is_safe, [*standings.finalists[:1], *standings.ties(), *untimed]))
        found += best or list(filter(is_safe, standings.ranking()))[:1]
    return list(dict.fromkeys(found))
