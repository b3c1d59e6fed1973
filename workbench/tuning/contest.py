"""The steps that tune a case: the search, a runoff among the best, and a final.

Each step follows from the rows of those before it. So a store resumes by playing its rows back.
"""

import hashlib
from collections.abc import Generator, Mapping

from workbench.experiment.cases import Case, decode, encode
from workbench.experiment.definition import Options
from workbench.experiment.measure import Task
from workbench.experiment.records import Row
from workbench.tuning.search import search
from workbench.tuning.space import Point, Region
from workbench.tuning.standings import Standings
from workbench.tuning.steps import Step
from workbench.verdict import Cause

STEP_KEY = "tuning_step"
_SEARCH_ROUNDS, _RUNOFF_ROUNDS = 6, 16
_LEAST_FINALISTS, _MOST_FINALISTS, _MOST_IN_RUNOFF = 3, 5, 12

_Steps = Generator[Step, list[Row], None]


class _HaltedError(Exception):
    """The case is skipped or cannot be set up, so no other configuration would fare better."""


class Contest:
    """The tuning of one case."""

    def __init__(
        self, case: Case, region: Region, trials: int, options: Options, kernel: str
    ) -> None:
        """`kernel` names the autotuned kernel that is held to each configuration, if any."""
        self.case, self.region, self._kernel = case, region, kernel
        self.standings = Standings(options.margin)
        self.trials = min(trials, len(region.sample)) if region.is_listed else trials
        self.is_over = False
        self.halt: str | None = None
        """Why it ended early."""
        self._seed, self._count = int(options.seed), 0
        self._steps = self._all_steps()

    def next_step(self, rows: list[Row] | None) -> Step | None:
        """`rows` are those of the step before."""
        try:
            return next(self._steps) if rows is None else self._steps.send(rows)
        except _HaltedError as error:
            self.halt = str(error)
        except StopIteration:
            pass
        self.is_over = True
        return None

    def _all_steps(self) -> _Steps:
        standings = self.standings
        for batch in search(self.region, standings.costs, self.trials, self._seed):
            field = batch if standings.pacer is None else [standings.pacer, *batch]
            yield from self._step("search", field, _SEARCH_ROUNDS)
        field = standings.contenders(_LEAST_FINALISTS, _MOST_IN_RUNOFF, second_chances=True)
        if len(field) > _MOST_FINALISTS:
            yield from self._step("runoff", field, _RUNOFF_ROUNDS)
            field = standings.contenders(_LEAST_FINALISTS, _MOST_FINALISTS)
        while field:
            yield from self._step("final", field, None)
            if all(standings.rows[point].status == "ok" for point in field):
                standings.finalists = sorted(field, key=standings.costs.__getitem__)
                return
            field = standings.contenders(_LEAST_FINALISTS, _MOST_FINALISTS)

    def _step(self, stage: str, points: list[Point], race_rounds: int | None) -> _Steps:
        space, self._count = self.region.space, self._count + 1
        names = {space.name(point): point for point in points}
        configs = {name: space.config(point) for name, point in names.items()}
        # A stored step serves only where the same configurations of the same kernel meet again.
        field = [self._kernel, *map(encode, configs.values())]
        mark = hashlib.sha256(repr(field).encode()).hexdigest()[:8]
        label = {STEP_KEY: f"{self._count} {stage} {mark}"}
        rows = yield Step(self.case, configs, label, race_rounds)
        self.standings.record({names[row.variant]: row for row in rows})
        if all(row.status == "skipped" or row.verdict.cause is Cause.SET_UP for row in rows):
            raise _HaltedError(rows[0].outcome)


class Contests:
    """A tuning's agenda. The progress bar counts configurations."""

    unit = "config"

    def __init__(self, name: str, contests: list[Contest]) -> None:
        self.name, self._contests = name, {encode(each.case): each for each in contests}
        self.keys = [*dict.fromkeys(key for each in contests for key in each.case), STEP_KEY]
        axes = contests[0].region.space.axes
        self.values = [each.case for each in contests]
        self.values += [{key: value} for key, axis in axes.items() for value in axis]
        self.planned: list[str] = []
        self.total = sum(each.trials for each in contests)
        self.done = self.failures = 0
        self._stored: Mapping[str, list[Row]] = {}

    def begin(self, stored: Mapping[str, list[Row]]) -> list[Task]:
        self._stored = stored
        return [task for each in self._contests.values() for task in self._advance(each, None)]

    def take(self, rows: list[Row]) -> list[Task]:
        case = {key: value for key, value in decode(rows[0].case).items() if key != STEP_KEY}
        return self._advance(self._contests[encode(case)], rows)

    def _advance(self, contest: Contest, rows: list[Row] | None) -> list[Task]:
        tried, failed = _tally(contest)
        while (step := contest.next_step(rows)) and step.key in self._stored:
            rows = self._stored[step.key]
        self.done += _tally(contest)[0] - tried
        self.failures += _tally(contest)[1] - failed
        return [step] if step else []


def _tally(contest: Contest) -> tuple[int, int]:
    rows = contest.standings.rows.values()
    return len(rows), sum(row.status.failed for row in rows)
