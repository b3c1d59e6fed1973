"""A case is tuned in three stages: the search, a runoff among the best, and a final.

Each step follows from the rows of those before it, so a store resumes by playing its rows back.
"""

import hashlib
from collections.abc import Generator, Mapping

from workbench.experiment.cases import Case, decode, encode
from workbench.experiment.definition import Options
from workbench.experiment.measure import Task
from workbench.experiment.records import Row
from workbench.tuning.ranking import Ranking
from workbench.tuning.search import batches
from workbench.tuning.space import Point, Region
from workbench.tuning.steps import Step
from workbench.verdict import Cause, Status

STEP_KEY = "tuning_step"
_SEARCH_ROUNDS, _RUNOFF_ROUNDS = 6, 16
_MOST_FINALISTS, _MOST_IN_RUNOFF = 5, 12

_Steps = Generator[Step, list[Row], None]


class _StopError(Exception):
    """The case is skipped or cannot be set up, so no other configuration would fare better."""


class CaseSearch:
    """Decides the steps of one case, and keeps their ranking."""

    def __init__(
        self,
        case: Case,
        region: Region,
        trials: int,
        options: Options,
        kernel: str,
        unread: list[str],
    ) -> None:
        """`kernel` names the autotuned kernel that is held to each configuration, if any, and
        `unread` has the keys of the space that the function never reads."""
        self.case, self.region, self._kernel = case, region, kernel
        self.ranking = Ranking(options.margin)
        self.trials = min(trials, len(region.sample)) if region.is_listed else trials
        self.is_over = False
        self.unread = [key for key in region.varied_keys if key in unread]
        """The keys that take several values here, but that the function never reads."""
        self.stop_reason: str | None = None
        """Says why the case ended early, if it did."""
        self._seed, self._count = int(options.seed), 0
        self._steps = self._all_steps()

    @property
    def ignores_configuration(self) -> bool:
        """True if every configuration runs the same code, so that none of them can win."""
        return bool(self.unread) and self.unread == self.region.varied_keys

    def next_step(self, rows: list[Row] | None) -> Step | None:
        """Return the step that follows from the last one's `rows`, or None at the end."""
        try:
            return next(self._steps) if rows is None else self._steps.send(rows)
        except _StopError as error:
            self.stop_reason = str(error)
        except StopIteration:
            pass
        self.is_over = True
        return None

    def _all_steps(self) -> _Steps:
        ranking = self.ranking
        for batch in batches(self.region, ranking.costs, self.trials, self._seed):
            points = batch if ranking.incumbent is None else [ranking.incumbent, *batch]
            yield from self._step("search", points, _SEARCH_ROUNDS)
        if self.ignores_configuration:
            return
        points = ranking.contenders(_MOST_IN_RUNOFF)
        if len(points) > _MOST_FINALISTS:
            yield from self._step("runoff", points, _RUNOFF_ROUNDS)
            points = ranking.contenders(_MOST_FINALISTS)
        while points:
            yield from self._step("final", points, None)
            if all(ranking.rows[point].status is Status.OK for point in points):
                ranking.finalists = sorted(points, key=ranking.costs.__getitem__)
                return
            points = ranking.contenders(_MOST_FINALISTS)

    def _step(self, stage: str, points: list[Point], race_rounds: int | None) -> _Steps:
        space, self._count = self.region.space, self._count + 1
        names = {space.name(point): point for point in points}
        configs = {name: space.config(point) for name, point in names.items()}
        # A stored step serves only where the same configurations of the same kernel meet again.
        identity = [self._kernel, *map(encode, configs.values())]
        mark = hashlib.sha256(repr(identity).encode()).hexdigest()[:8]
        label = {STEP_KEY: f"{self._count} {stage} {mark}"}
        rows = yield Step(self.case, configs, label, race_rounds)
        self.ranking.record({names[row.variant]: row for row in rows})
        if all(row.status is Status.SKIPPED or row.verdict.cause is Cause.SET_UP for row in rows):
            raise _StopError(rows[0].outcome)


class TuningTasks:
    """The task source of a tuning. Its progress is counted in configurations."""

    unit = "config"

    def __init__(self, name: str, searches: list[CaseSearch]) -> None:
        self.name, self._searches = name, {encode(each.case): each for each in searches}
        self.keys = [*dict.fromkeys(key for each in searches for key in each.case), STEP_KEY]
        axes = searches[0].region.space.axes
        self.values = [each.case for each in searches]
        self.values += [{key: value} for key, axis in axes.items() for value in axis]
        self.planned: list[str] = []
        self.resumed: list[Task] = []
        self.total = sum(each.trials for each in searches)
        self.done = self.failures = 0
        self._stored: Mapping[str, list[Row]] = {}

    def begin(self, stored: Mapping[str, list[Row]]) -> list[Task]:
        self._stored = stored
        return [task for each in self._searches.values() for task in self._advance(each, None)]

    def take(self, rows: list[Row]) -> list[Task]:
        case = {key: value for key, value in decode(rows[0].case).items() if key != STEP_KEY}
        return self._advance(self._searches[encode(case)], rows)

    def _advance(self, search: CaseSearch, rows: list[Row] | None) -> list[Task]:
        tried, failed = _tally(search)
        while (step := search.next_step(rows)) and step.key in self._stored:
            rows = self._stored[step.key]
            self.resumed.append(step)
        self.done += _tally(search)[0] - tried
        self.failures += _tally(search)[1] - failed
        return [step] if step else []


def _tally(search: CaseSearch) -> tuple[int, int]:
    rows = search.ranking.rows.values()
    return len(rows), sum(row.status.failed for row in rows)
