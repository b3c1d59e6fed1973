"""What `wb.fuzz` returns, and how it is shown."""

from __future__ import annotations

import linecache
import textwrap
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from typing import TYPE_CHECKING

import pandas as pd

from workbench.emulator.findings import as_html
from workbench.experiment.operands import Arguments
from workbench.fuzzing.changes import Resize, describe
from workbench.fuzzing.trials import Trial
from workbench.notebook_host import Remark, tell_report

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from workbench.fuzzing.changes import Dimension

_STATUSES = ("ok", "wrong", "error", "refused")


@dataclass(frozen=True, repr=False)
class Failure:
    """One cause, with the smallest input that was found to show it."""

    status: str
    kind: str
    sentence: str
    """It says when the function fails, as far as the inputs that were tried can tell."""
    change: str
    reason: str
    """What was wrong with this input."""
    count: int
    """How many of the inputs have failed for this cause."""
    inputs: Arguments = field(compare=False)
    code: str

    @property
    def message(self) -> str:
        return f"{self.sentence}: {self.reason}"

    def __repr__(self) -> str:
        reason = self.reason.splitlines()[0].rstrip(".")
        return f"{self.sentence[0].upper()}{self.sentence[1:]}.\n    Where {self.change}: {reason}."


@dataclass(repr=False, eq=False)
class Fuzzing:
    name: str
    failures: list[Failure]
    """Wrong results come before errors, and shapes before layouts."""
    doubts: list[str]
    """What was left unchecked, and the emulator's warnings."""
    _example: Trial
    _rows: Sequence[Trial]
    _names: dict[Dimension, str]

    @property
    def ok(self) -> bool:
        """True if some input besides the example has passed, and none has failed."""
        return not self.failures and any(x.outcome.status == "ok" for x in self._rows)

    @property
    def frame(self) -> pd.DataFrame:
        """A row for each input that was tried. Of several changes, the last gives the `kind`."""
        rows = [
            (x.changes[-1].kind, describe(x.changes), x.outcome.status, x.outcome.message)
            for x in self._rows
        ]
        return pd.DataFrame(rows, columns=["kind", "change", "status", "message"])

    @property
    def coverage(self) -> pd.DataFrame:
        """A row for each line with a mask or a branch, and whether it was seen true and false."""
        seen: dict[tuple[str, str, int, str], set[bool]] = {}
        for trial in (self._example, *self._rows):
            for way in trial.outcome.ways:
                values = seen.setdefault((way.kernel, way.file, way.line, way.what), set())
                values |= {way.value} - {None}  # type: ignore[arg-type]
        rows = [
            (*place, linecache.getline(*place[1:3]).strip(), True in values, False in values)
            for place, values in sorted(seen.items())
            if place[3] != "access"
        ]
        columns = ["kernel", "file", "line", "what", "source", "seen_true", "seen_false"]
        return pd.DataFrame(rows, columns=columns)

    def assert_ok(self) -> None:
        """Raise an AssertionError unless `ok`. Each doubt is shown as a Python warning."""
        __tracebackhide__ = True
        if not self.ok:
            raise AssertionError(repr(self))
        for doubt in self.doubts:
            warnings.warn(doubt, stacklevel=2)

    def plot(self) -> Figure:
        """Draw where the function is right, wrong and refused, for one change at a time."""
        from workbench.charts.outcomes import plot_outcomes

        names = self._row_names()
        sizes = [(name, each.size, "example") for each, name in names.items()]
        edits = []
        for trial in self._rows:
            change, *others = sorted(trial.changes, key=lambda x: -getattr(x, "size", 0))
            if isinstance(change, Resize) and (not others or _lengthens(trial)):
                sizes.append((names[change.subject], change.size, trial.outcome.status))
            elif not (others or isinstance(change, Resize)):
                array = change.names[0] if len(change.names) == 1 else "all"
                words = "is NaN where it is ignored" if change.is_ignored else change.words
                edits.append(
                    (change.kind, words.replace(array + "[", "x["), array, trial.outcome.status)
                )
        if not (sizes or edits):
            raise ValueError("No input was tried, so there is nothing to draw; raise budget=.")
        return plot_outcomes(sizes, edits, f"Where {self.name} is right", self._heading())

    def _tell_report(self) -> None:
        failures = [failure.message for failure in self.failures]
        tell_report(
            "fuzz",
            checks=1 + sum(trial.outcome.status != "refused" for trial in self._rows),
            failures=[Remark(self.name, x) for x in failures or [self._heading()] * (not self.ok)],
            doubts=[Remark(self.name, text) for text in self.doubts],
        )

    def _row_names(self) -> dict[Dimension, str]:
        """Dimensions that share their first axis are told apart by the axes that follow it."""
        names = {}
        for dimension, name in self._names.items():
            others = ", ".join(str(tie.axis) for tie in dimension.ties[1:])
            ending = "\n" + textwrap.fill(f"with {others}" if others else "alone", 42)
            names[dimension] = name + ending * ([*self._names.values()].count(name) > 1)
        return names

    def _heading(self) -> str:
        counts = Counter(trial.outcome.status for trial in self._rows)
        told = ", ".join(f"{counts[x]:,} {x}" for x in _STATUSES if counts[x])  # type: ignore[index]
        inputs, causes = len(self._rows), len(self.failures)
        ending = f"{causes} cause{'s' * (causes > 1)} of failure" if causes else "No failure"
        if not (self.ok or causes):
            ending = "None has passed, so nothing is known"
        return f"Tried {inputs:,} input{'s' * (inputs != 1)}{': ' * bool(told)}{told}. {ending}."

    def _lines(self) -> list[str]:
        lines = [self._heading(), *(f"{i}. {x!r}" for i, x in enumerate(self.failures, 1))]
        coverage = self.coverage
        if len(coverage):
            lacking = coverage[~(coverage.seen_true & coverage.seen_false)]
            places = ", ".join(dict.fromkeys(map("{}:{}".format, lacking.kernel, lacking.line)))
            both = f"{len(coverage) - len(lacking)} of {len(coverage)}"
            lines.append(
                f"{both} masks and branches went both ways{'; not ' * bool(places)}{places}."
            )
        return [*lines, *self.doubts]

    def __repr__(self) -> str:
        test = (
            ["A test for the first (each has its own .code):", self.failures[0].code]
            if self.failures
            else []
        )
        return "\n".join([*self._lines(), *test]).rstrip()

    def _repr_html_(self) -> str:
        tests = "".join(
            f"<details><summary>A test for {i}</summary><pre>{escape(x.code)}</pre></details>"
            for i, x in enumerate(self.failures, 1)
        )
        return as_html(self._lines()) + tests


def _lengthens(trial: Trial) -> bool:
    """Whether one dimension has grown, and the others have only shrunk to pay for it."""
    grown = [x.size > x.subject.size for x in trial.changes if isinstance(x, Resize)]
    return len(grown) == len(trial.changes) and sum(grown) == 1 and trial.outcome.status == "ok"
