"""Group failures by cause, and shrink the first of each."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from workbench.fuzzing.changes import Changes, Dimension, Edit, Resize, combined
from workbench.fuzzing.trials import Trial, Trials


@dataclass(eq=False)
class Cause:
    smallest: Trial
    trials: list[Trial] = field(default_factory=list)
    """Each has only changes that may be to blame. The smallest may have others."""
    is_shrunk: bool = False

    @property
    def subjects(self) -> set[object]:
        return {change.subject for trial in self.trials for change in trial.changes}

    def is_like(self, trial: Trial) -> bool:
        """A misread view or an empty array may show in any way, so there the status is enough."""
        ours, theirs = self.smallest.outcome, trial.outcome
        is_misread = (
            ours.status == "wrong" and _is_of_layouts(trial) and _is_of_layouts(self.smallest)
        )
        is_same = ours.symptom == theirs.symptom or (trial.is_empty and self.smallest.is_empty)
        return ours.status == theirs.status and (is_same or is_misread)

    def explains(self, trial: Trial) -> bool:
        if not self.is_like(trial):
            return False
        if trial.outcome.status == "error":
            return True
        subjects = {change.subject for change in trial.changes}
        return any(
            {change.subject for change in known.changes} <= subjects
            or (
                known.outcome.lines & trial.outcome.lines
                and not _is_of_layouts(known)
                and not _is_of_layouts(trial)
            )
            for known in self.trials
        )


def _is_of_layouts(trial: Trial) -> bool:
    return any(change.kind == "layout" for change in trial.changes)


def least_sizes(trials: Trials, dimensions: Iterable[Dimension]) -> list[Resize]:
    """For each dimension, the least size that is known to be right. The best saving is first."""
    passed = [x.changes[0] for x in trials.rows if len(x.changes) == 1 and x.outcome.status == "ok"]
    sizes = [x for x in passed if isinstance(x, Resize) and 0 < x.size < x.subject.size]
    found = (
        min((x for x in sizes if x.subject == each), key=_size, default=None) for each in dimensions
    )
    return sorted(filter(None, found), key=lambda change: change.size / change.subject.size)


def _size(change: Resize) -> int:
    return change.size


def overlaps(dimension: Dimension, changes: Changes) -> bool:
    axes = {tie.axis for x in changes if isinstance(x, Resize) for tie in x.subject.ties}
    return any(tie.axis in axes for tie in dimension.ties)


class Shrinker:
    """Each step is kept as it is made, since the budget may end at any."""

    def __init__(self, cause: Cause, trials: Trials, dimensions: Sequence[Dimension]) -> None:
        self._cause, self._trials, self._dimensions = cause, trials, dimensions

    def drop_changes(self) -> None:
        """Leave out the changes that are not to blame."""
        first = self._cause.smallest
        for change in first.changes if len(first.changes) > 1 else ():
            if rest := tuple(x for x in self._cause.smallest.changes if x != change):
                self._take(rest)
        self._cause.trials = [self._cause.smallest]

    def shrink(self) -> None:
        cause = self._cause
        cause.smallest, cause.is_shrunk = min(cause.trials, key=_bulk), True
        if cause.smallest.is_empty:
            return
        for change in cause.smallest.changes:
            if isinstance(change, Resize) and change.is_huge:
                self._halve(change)
            elif isinstance(change, Resize):
                self._find_multiple(change)
                self._find_least(change)
        for change in least_sizes(self._trials, self._dimensions):
            changes = cause.smallest.changes
            if not (cause.smallest.is_huge or overlaps(change.subject, changes)):
                self._take(combined(changes, change))

    def _take(self, changes: Changes) -> bool:
        trial = self._trials.of(changes)
        if fails := trial is not None and self._cause.is_like(trial):
            assert trial
            self._cause.smallest = trial
        return fails

    def _fails_at(self, change: Resize, size: int) -> bool:
        trial = self._trials.of(combined(self._cause.smallest.changes, replace(change, size=size)))
        if trial is None or not self._cause.is_like(trial):
            return False
        if trial not in self._cause.trials:
            self._cause.trials.append(trial)
        self._cause.smallest = min(self._cause.smallest, trial, key=_bulk)
        return True

    def _find_multiple(self, change: Resize) -> None:
        """Add ever smaller powers of two to the example's size, until the function fails."""
        size, step = change.subject.size, change.subject.step
        extra = size & -size
        while extra >= step and change.size % extra:
            if self._fails_at(change, size + extra):
                return
            extra //= 2

    def _find_least(self, change: Resize) -> None:
        """Try the sizes just past each power of two, and then halve the gap below the first."""
        dimension = change.subject
        good, bad = 0, dimension.axis.size(self._cause.smallest.shapes) // dimension.step
        for count in (1, *(2**i + 1 for i in range(bad.bit_length()))):
            if count >= bad or self._fails_at(change, count * dimension.step):
                bad = min(bad, count)
                break
            good = count
        middle = bad - 1
        while good < middle < bad:
            fails = self._fails_at(change, middle * dimension.step)
            good, bad = (good, middle) if fails else (middle, bad)
            middle = (good + bad) // 2

    def _halve(self, change: Resize) -> None:
        """A huge size starts at twice what an int32 holds, so the edge is just past a half."""
        size, step = change.size, change.subject.size
        while (half := size // (2 * step) * step) and self._fails_at(change, half):
            size = half
        self._fails_at(change, half + step)


def _bulk(trial: Trial) -> tuple[int, ...]:
    """An empty array shows less than a small one, and a milder edit comes earlier in its list."""
    elements = sum(map(math.prod, trial.shapes.values()))
    edits = [change for change in trial.changes if isinstance(change, Edit)]
    return trial.is_empty, len(edits), elements, sum(edit.rank for edit in edits)
