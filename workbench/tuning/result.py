"""`wb.tune` returns a `Tuning`."""

import dataclasses
import functools
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import pandas as pd

from workbench.experiment.analysis import tables
from workbench.experiment.analysis.results import Results
from workbench.experiment.analysis.sections import without_shared_message
from workbench.experiment.cases import decode, describe, encode
from workbench.experiment.records import Header, Row
from workbench.figures import clauses
from workbench.triton_support import require_triton
from workbench.tuning import summary
from workbench.tuning.bounds import bound_by, in_order, untimed
from workbench.tuning.space import Config, Point
from workbench.tuning.stages import STEP_KEY, CaseSearch
from workbench.verdict import Cause

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_TIMED = ("slowdown", "verdict", "seconds", "gb_per_s", "gflops", "roof_fraction", "roof")
_EMULATED = ("least_us", "bound_by", "occupancy", "limited_by", "registers", "spill_bytes")
_CASES_SHOWN, _FASTEST_SHOWN, _UNTIMED_SHOWN, _FAILURES_SHOWN = 10, 5, 30, 2
_MOST_PANELS = 6


class Tuning:
    """The configurations that were tried in each case, and which of them won."""

    def __init__(
        self, header: Header, searches: list[CaseSearch], triton_configs: Mapping[str, Any]
    ) -> None:
        self._header = dataclasses.replace(header, keys=[x for x in header.keys if x != STEP_KEY])
        self._searches, self._triton_configs = searches, triton_configs
        self._space = searches[0].region.space
        self._tried = [(each, point) for each in searches for point in in_order(each)]

    @property
    def frame(self) -> pd.DataFrame:
        """A row for each case and configuration that was tried. Only `ok` rows carry a time."""
        return self._frame.copy()

    @functools.cached_property
    def _frame(self) -> pd.DataFrame:
        keys = [*self._header.keys, *self._space.axes]
        frame = self._all._frame.drop(columns="variant")
        frame["status"] = [summary.status(each.ranking.rows[x]) for each, x in self._tried]
        slowdowns = [each.ranking.slowdown(point) for each, point in self._tried]
        verdicts = [each.ranking.verdict(point) for each, point in self._tried]
        frame.insert(len(keys) + 1, "slowdown", pd.Series(slowdowns, dtype=float))
        frame.insert(len(keys) + 2, "verdict", pd.Series(verdicts, dtype=str))
        if any(resources := [bound_by(each.ranking.rows[x]) for each, x in self._tried]):
            frame["bound_by"] = pd.Series(resources, dtype=str)
        return frame

    @functools.cached_property
    def _all(self) -> Results:
        keys, rows = [*self._header.keys, *self._space.axes], []
        for search, point in self._tried:
            row, case = search.ranking.rows[point], {**search.case, **self._space.config(point)}
            counts = {x: n for x, n in row.counts.items() if x not in (*keys, "slowdown")}
            rows.append(dataclasses.replace(row, case=encode(case), counts=counts))
        return Results(dataclasses.replace(self._header, keys=keys), rows)

    @property
    def results(self) -> Results:
        """The finals as an experiment's results. A case with no final gives its untimed rows."""
        return self._results((each, x) for each in self._searches for x in _front_runners(each))

    def best(self, /, **case: Any) -> Config:
        """Return the winner, as keywords for the function. Give enough keys to name one case."""
        search = self._decided(case)
        for doubt in summary.doubts(search):
            warnings.warn(f"The winner is in doubt: {doubt}.", stacklevel=2)
        return self._space.config(search.ranking.finalists[0])

    def ties(self, /, **case: Any) -> list[Config]:
        """Return the finalists that cannot be told from the winner, the fastest first."""
        return [self._space.config(point) for point in self._decided(case).ranking.ties()]

    def triton_configs(self, /, **case: Any) -> list[Any]:
        """Return each winner and its ties for `triton.autotune`, or all that pass if none is timed.

        Those come in the order of their bounds, the least first.
        One that failed in any of the cases is left out, since an autotuner might pick it there.
        """
        require_triton()
        from workbench.triton_support.autotune import as_config

        searches = [each for each in self._matching(case) if not summary.is_skipped(each)]
        for each in searches:
            if not each.is_over or each.stop_reason or each.ignores_configuration:
                raise ValueError(summary.why_no_winner(each))
        points = _survivors(searches)
        if not points:
            raise ValueError(
                "No configuration is right and allowed in all of these cases; name one, as in "
                f"triton_configs({describe(self._searches[0].case)}), or see .frame for why."
            )
        if unseen := [x for x in points if any(x not in each.ranking.rows for each in searches)]:
            warnings.warn(
                f"{len(unseen)} of these {len(points)} configurations were not tried in every "
                "case. To check them there, tune again with this list as the space=.",
                stacklevel=2,
            )
        if all(map(summary.ran_alike, searches)):
            warnings.warn(
                "Every configuration gave the same launches, registers and traffic. If the "
                "function ignores its keywords, none has been checked: pass its autotuned kernel "
                "as the space=.",
                stacklevel=2,
            )
        if unread := next((each.unread for each in searches if each.unread), None):
            warnings.warn(
                f"The function never reads {unread[0]!r}, so its values were not checked.",
                stacklevel=2,
            )
        for doubt in summary.doubts_of_rightness(searches, points):
            warnings.warn(f"These configurations are in doubt: {doubt}", stacklevel=2)
        known, space = self._triton_configs, self._space
        return [known.get(space.name(x)) or as_config(space.config(x)) for x in points]

    def plot(
        self, x: str, y: str | None = None, /, *, ax: "Axes | None" = None, **case: Any
    ) -> "Axes | Figure":
        """Draw a heat map over two keys, with the winner marked and failures hatched.

        A cell shows its best configuration over the other keys: by slowdown, or by occupancy if
        nothing was timed. Several cases give a Figure of panels.
        """
        from workbench.charts.heat_map import Panel, plot_heat_maps

        keys = [x] if y is None else [x, y]
        for key in keys:
            if not isinstance(key, str) or key not in self._space.axes:
                raise ValueError(f"{key!r} is not a key; choose from {list(self._space.axes)}.")
        if x == y:
            raise ValueError(f"Both axes are {x!r}; name two keys, or just one.")
        if len(searches := self._matching(case)) > _MOST_PANELS:
            raise ValueError(
                f"{len(searches):,} cases are too many to draw; name some, as in "
                f"plot({x!r}, {y!r}, {describe(searches[0].case)})."
            )
        axes = {key: [_text(value) for value in self._space.axes[key]] for key in keys}
        others = [key for key, axis in self._space.axes.items() if key not in keys and axis[1:]]
        panels = []
        for search in searches:
            places = [i for i, (each, _) in enumerate(self._tried) if each is search]
            configs = [self._space.config(self._tried[i][1]) for i in places]
            rows = self._frame.iloc[places]
            is_timed = bool(search.ranking.timed())
            points = pd.DataFrame(
                {
                    "cell": [tuple(_text(config.get(key)) for key in keys) for config in configs],
                    "failed": [row.status.failed for row in self._rows(places)],
                    "verdict": rows["verdict"],
                    "value": rows.get("slowdown" if is_timed else "occupancy", float("nan")),
                }
            )
            title = ": ".join([self._header.name, *[describe(search.case)] * bool(search.case)])
            panels.append(Panel(title, self._conditions(), points, is_timed))
        return plot_heat_maps(panels, axes, others, ax)

    def plot_roofline(self, *, ax: "Axes | None" = None) -> "Axes | Figure":
        """Draw each case's winner on the roofline, or untimed rows at their datasheet's bound."""
        won = [(each, point) for each in self._searches for point in each.ranking.finalists[:1]]
        if won and not any(each.ranking.rows[point].flops > 0 for each, point in won):
            raise ValueError("The roofline needs flops=, which wb.tune was not given.")
        return (self._results(won) if won else self.results).plot_roofline(ax=ax)

    def __repr__(self) -> str:
        table, _, lines = self._shown()
        return tables.as_text(table, lines, rows=None, total=len(self._tried))

    def _repr_html_(self) -> str:
        table, failed, lines = self._shown()
        return tables.as_html(table, lines, failed, total=len(self._tried))

    def _rows(self, places: Iterable[int]) -> list[Row]:
        return [self._tried[i][0].ranking.rows[self._tried[i][1]] for i in places]

    def _results(self, chosen: Iterable[tuple[CaseSearch, Point]]) -> Results:
        rows = [
            dataclasses.replace(search.ranking.rows[point], case=encode(search.case))
            for search, point in chosen
        ]
        variants = list(dict.fromkeys(row.variant for row in rows))
        return Results(dataclasses.replace(self._header, variants=variants), rows)

    def _matching(self, case: Mapping[str, Any]) -> list[CaseSearch]:
        for key in case:
            if key not in (keys := self._header.keys):
                raise ValueError(f"{key!r} is not a key of the cases; choose from {keys}.")
        wanted = decode(encode(case)).items()
        found = [each for each in self._searches if wanted <= decode(encode(each.case)).items()]
        if not found:
            raise ValueError(
                f"No case has {describe(case)}; name one that was tuned, such as "
                f"{describe(self._searches[0].case)}."
            )
        return found

    def _decided(self, case: Mapping[str, Any]) -> CaseSearch:
        found = self._matching(case)
        found = [each for each in found if len(each.case) == len(case)] or found
        if len(found) > 1 and any(each.ranking.finalists for each in found):
            raise ValueError(
                f"Each of {len(found):,} cases has a winner of its own; name one, as in "
                f"best({describe(found[0].case)})."
            )
        if not found[0].ranking.finalists:
            raise ValueError(summary.why_no_winner(found[0]))
        return found[0]

    def _conditions(self) -> str:
        rows = [search.ranking.rows[point] for search, point in self._tried]
        if not any(row.samples for row in rows) and (targets := {x.target for x in rows} - {None}):
            return f"emulated {', '.join(sorted(map(str, targets)))}"
        return self._all._conditions()

    def _shown(self) -> tuple[pd.DataFrame, list[bool], list[str]]:
        """Return the best few rows and some failures, which of them failed, and the headings."""
        searches, space = self._searches[:_CASES_SHOWN], self._space
        places = {(id(search), point): i for i, (search, point) in enumerate(self._tried)}
        shown = [places[id(each), point] for each in searches for point in _worth_showing(each)]
        keys, frame = [*self._header.keys, *space.axes], self._frame.iloc[shown]
        columns = dict.fromkeys([*keys, "status", *_TIMED, *_EMULATED, "message"])
        frame = frame[[name for name in columns if name in frame]]
        rows = self._rows(shown)
        frame = frame.assign(message=list(map(_message, rows, frame["message"])))
        frame, shared = without_shared_message(frame)
        failed = [row.status.failed for row in rows]

        cases = f" in {len(self._searches):,} cases" if len(self._searches) > 1 else ""
        is_whole = all(each.region.is_listed and each.is_over for each in self._searches)
        extent = "all that are allowed" if is_whole else f"from a space of {space.size:,}"
        tally = summary.tally(search.ranking.rows[point] for search, point in self._tried)
        counted = f"{self._header.name}: {len(self._tried):,} tried{cases}, {extent}"
        lines = ["; ".join(filter(None, (counted, tally))), self._conditions()]
        lines += [*map(summary.outcome, searches), *shared]
        return tables.for_reading(frame, keys), failed, list(filter(None, lines))


def _message(row: Row, shown: str) -> str:
    """The heading already says that the rows were emulated, so those show only their doubts."""
    is_emulated = row.verdict.cause is Cause.EMULATED
    return clauses(flag.text for flag in row.flags) if is_emulated else shown


def _text(value: object) -> str:
    return str(decode(encode({"": value}))[""])


def _front_runners(search: CaseSearch) -> list[Point]:
    return search.ranking.finalists or untimed(search)


def _worth_showing(search: CaseSearch) -> list[Point]:
    ranking, seen = search.ranking, Counter[str]()
    points = list(dict.fromkeys([*ranking.finalists, *ranking.timed()]))
    points = list(dict.fromkeys([*points[:_FASTEST_SHOWN], *ranking.ties()]))
    points[1:] = sorted(points[1:], key=ranking.slowdown)
    points += untimed(search)[:_UNTIMED_SHOWN]
    for point, row in sorted(ranking.rows.items()):
        seen[status := summary.status(row)] += 1
        if not row.status.passed and seen[status] <= _FAILURES_SHOWN:
            points.append(point)
    return points


def _survivors(searches: list[CaseSearch]) -> list[Point]:
    """Return each case's best that fail in no other case, or else its fastest that does not."""

    def is_safe(point: Point) -> bool:
        rows: list[Row | None] = [search.ranking.rows.get(point) for search in searches]
        is_allowed = all(search.region.allows(point) for search in searches)
        return is_allowed and all(row is None or row.status.passed for row in rows)

    found = []
    for ranking, others in ((each.ranking, untimed(each)) for each in searches):
        best = list(filter(is_safe, [*ranking.finalists[:1], *ranking.ties(), *others]))
        found += best or list(filter(is_safe, ranking.timed()))[:1]
    return list(dict.fromkeys(found))
