"""What `wb.trace` returns."""

from __future__ import annotations

import difflib
import math
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

from workbench.arguments import as_amount, as_integer
from workbench.debugging.differences import Difference, first_difference
from workbench.emulator.findings import Finding, Findings, as_html

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from workbench.emulator.debugging import Origin, Recorder, Value

_COLUMNS = (
    *("kernel", "launch", "program", "line", "name", "iteration", "shape", "dtype"),
    *("min", "max", "nonfinite", "function", "file"),
)
_SUMMARY = ("function", "line", "name", "values", "shape", "dtype", "min", "max", "nonfinite")
_MOST_ROWS, _MOST_LAUNCHES = 80, 8
Key = str | tuple[str, int]


class Trace:
    """`trace["acc"]` lists that variable's tensors, and `trace["acc", 42]` those of one line."""

    def __init__(
        self,
        target: str,
        recorder: Recorder,
        origin: Origin | None,
        findings: Findings,
        output: Any,
    ) -> None:
        self.target, self.findings = target, findings
        self.output = output
        """What the function returned."""
        self.first_nonfinite = origin
        """Where the first inf or NaN was made that reaches an output, or None."""
        self.visits = recorder.visits
        self._histories, self._notes = list(recorder.histories.values()), recorder.notes
        values = (value for history in self._histories for value in history.values)
        self._values = sorted(values, key=lambda value: value.time)

    @cached_property
    def frame(self) -> pd.DataFrame:
        """A row for each value, in the order computed. `min` and `max` are of finite elements."""
        return pd.DataFrame(map(_row, self._values), columns=_COLUMNS)

    @property
    def dropped(self) -> dict[str, int]:
        """How many values of each variable did not fit in `max_bytes`."""
        counts: Counter[str] = Counter()
        for history in self._histories:
            counts[history.values[0].assignment.name] += history.count - len(history.values)
        return dict(+counts)

    def __getitem__(self, key: Key) -> list[torch.Tensor]:
        return [value.tensor() for value in self._of(key)]

    def __iter__(self) -> Iterator[str]:
        """The names of the variables, in the order first computed."""
        return iter(dict.fromkeys(x.values[0].assignment.name for x in self._histories))

    def diff(self, other: Trace, *, rtol: float = 0.0, atol: float = 0.0) -> Difference | None:
        """The first variable of this trace that differs from its namesake in `other`, or None."""
        if not isinstance(other, Trace):
            raise TypeError(f"other is of type {type(other).__name__}; pass a result of wb.trace.")
        amounts = as_amount("rtol", rtol), as_amount("atol", atol)
        return first_difference(self._histories, other._histories, *amounts)

    def plot(self, name: Key, index: int | None = None, *, ax: Axes | None = None) -> Axes | Figure:
        """Draw the tile `trace[name][index]`, beside the range of all the variable's values.

        By default it is the first with a NaN, or else the first with an inf, or else the last.
        """
        from workbench.charts.variables import plot_variable

        values = self._of(name)
        frame = pd.DataFrame(map(_row, values), columns=_COLUMNS)
        if index is None:
            suspects = np.flatnonzero(frame["nonfinite"]).tolist()
            with_nan = (i for i in suspects if np.isnan(values[i].numbers()).any())
            index = next(with_nan, suspects[0] if suspects else -1)
        if not -len(values) <= (index := as_integer("index", index)) < len(values):
            raise ValueError(f"index = {index} is out of range; pass 0 to {len(values) - 1}.")
        return plot_variable(frame, index % len(values), values[index].numbers(), ax)

    def _of(self, key: Key) -> list[Value]:
        name, line = key if isinstance(key, tuple) and len(key) == 2 else (key, None)
        if not isinstance(name, str):
            raise TypeError(f"{key!r} is no variable; pass a name, or a name and a line.")
        if not (values := [x for x in self._values if x.assignment.name == name]):
            names = list(self)
            close = difflib.get_close_matches(name, names, 1)
            advice = f"Did you mean {close[0]!r}? " if close else ""
            raise UnknownVariableError(
                f"{name!r} was not assigned in the programs that were recorded. {advice}"
                f"Choose from {', '.join(names)}."
            )
        if not (chosen := [x for x in values if line in (None, x.assignment.line)]):
            lines = ", ".join(map(str, sorted({x.assignment.line for x in values})))
            raise UnknownVariableError(f"{name} was not assigned at line {line!r}, but at {lines}.")
        return chosen

    def _summary(self) -> pd.DataFrame:
        """A row for each line and variable. Its extremes are of the values that were kept."""
        rows = []
        for history in self._histories:
            place, first = history.values[0].assignment, history.values[0]
            lows, highs, counts = zip(*map(_statistics, history.values), strict=True)
            extremes = np.fmin.reduce(lows), np.fmax.reduce(highs)
            rows.append(
                (
                    *(place.function, place.line, place.name, history.count),
                    *(first.kind.shape, first.dtype),
                    *("" if math.isnan(x) else f"{x:.6g}" for x in extremes),
                    sum(counts),
                )
            )
        return pd.DataFrame(rows, columns=_SUMMARY)

    def _lines(self) -> list[str]:
        launches, recorded = len(self.visits), [x for x in self.visits if x.program]
        lines = [f"Traced {launches:,} launch{'es' * (launches != 1)} on {self.target}."]
        for visit in recorded[:_MOST_LAUNCHES]:
            config = f", with ({visit.config})" if visit.config else ""
            lines.append(
                f"Launch {visit.number}: program {visit.program} of {visit.kernel}, in a grid of "
                f"{visit.grid}{config}."
            )
        if (more := len(recorded) - _MOST_LAUNCHES) > 0:
            lines.append(f"{more:,} more were recorded.")
        origin = self.first_nonfinite
        lines += origin.lines() if origin else ["No inf or NaN reaches an output."]
        if dropped := self.dropped:
            counts = ", ".join(f"{count:,} of {name}" for name, count in dropped.items())
            lines.append(
                f"To stay within max_bytes, values between a line's first and last were dropped: "
                f"{counts}."
            )
        return [*lines, *dict.fromkeys(self._notes), *map(Finding.with_source, self.findings)]

    def __repr__(self) -> str:
        table = self._summary().to_string(index=False, max_rows=_MOST_ROWS)
        return "\n".join(self._lines() + ["", table] * bool(self._histories))

    def _repr_html_(self) -> str:
        table = self._summary().to_html(index=False, max_rows=_MOST_ROWS)
        return as_html(self._lines()) + table * bool(self._histories)


class UnknownVariableError(KeyError, ValueError):
    def __str__(self) -> str:
        return str(self.args[0])


def _statistics(value: Value) -> tuple[float, float, int]:
    """The least and the greatest finite element, and the count of the others."""
    numbers = value.numbers()
    finite = numbers[np.isfinite(numbers)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (math.nan, math.nan)
    return low, high, numbers.size - finite.size


def _row(value: Value) -> tuple[Any, ...]:
    visit, place = value.visit, value.assignment
    return (
        *(visit.kernel, visit.number, visit.program, place.line, place.name, value.iteration),
        *(value.kind.shape, value.dtype, *_statistics(value), place.function, place.file),
    )
