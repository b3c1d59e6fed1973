"""Compare two runs of one experiment. They were not paired, so the machine may have drifted."""

import math
import os
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from workbench.arguments import as_amount, require_choice
from workbench.experiment.analysis import frames, tables, verdicts
from workbench.experiment.analysis.regressions import REGRESSIONS, other_regressions, was_inspected
from workbench.experiment.analysis.results import Results, load
from workbench.experiment.analysis.verdicts import Interval
from workbench.experiment.records import FAILURES, Row
from workbench.experiment.storage.resuming import SCHEME
from workbench.experiment.storage.store import Folder
from workbench.notebook_host import Remark, one_check, tell_report

if TYPE_CHECKING:
    from matplotlib.axes import Axes

DRIFT = 0.08
"""Reruns on a shared host scatter by this much, beyond what the calibration loop explains."""
_ROWS_TO_MEASURE_DRIFT = 24
_MOST_MEASURED_DRIFT = 0.15
_COLUMNS = (
    *("variant", "old_status", "new_status", "old_seconds", "new_seconds"),
    *("speedup", "low", "high", "verdict", "note"),
)


def compare(
    old: Results | Folder,
    new: Results | Folder,
    *,
    drift: float = DRIFT,
    fail_on: str | Iterable[str] = (),
) -> "Comparison":
    """What got faster, slower or wrong between two results, or two folders of them.

    `drift` is the least standard deviation to assume of a row's speedup between two reruns.
    `fail_on` names what else counts as a regression: "codegen", "skipped" or "unfinished".
    """
    if not isinstance(fail_on, Iterable):
        raise TypeError(f"fail_on = {fail_on!r}; pass some of {list(REGRESSIONS)}.")
    kinds = [x.strip() for x in fail_on.split(",")] if isinstance(fail_on, str) else list(fail_on)
    for kind in kinds:
        require_choice("fail_on", kind, REGRESSIONS)
    with one_check():  # What failed in the old run alone has been fixed, and fails no report.
        before = _results("old", old)
    comparison = Comparison(before, _results("new", new), as_amount("drift", drift), kinds)
    failures = [] if comparison.ok else [Remark("", comparison._headline()[0])]
    tell_report("compare", checks=1, failures=failures)
    return comparison


def _results(argument: str, source: Results | Folder) -> Results:
    if not isinstance(source, Results | str | os.PathLike):
        raise TypeError(f"{argument} is of type {type(source).__name__}; pass results or a folder.")
    return source if isinstance(source, Results) else load(source)


class Comparison:
    """Two runs, row by row.

    frame: the case's keys, `variant`, each run's status and seconds, the new run's `speedup` with
        its 95% interval, a `verdict` and a `note`.
    margin: the relative change that drift could explain in any of so many rows.
    differences: what differs between the machines, the libraries and the settings.
    regressions: the rows of `frame` that are slower, that fail and did not before, or that have
        another regression which `fail_on` names.
    """

    def __init__(
        self, old: Results, new: Results, drift: float, fail_on: Collection[str] = ()
    ) -> None:
        before, after = ({(r.case, r.variant): r for r in run._rows} for run in (old, new))
        if not before.keys() & after.keys() and not (new._unfinished and fail_on):
            raise ValueError(
                f"old ({old.name!r}) and new ({new.name!r}) share no case and variant; "
                "compare two runs of one experiment."
            )
        if "codegen" in fail_on and not any(map(was_inspected, before.values())):
            raise ValueError(
                "fail_on has 'codegen', and the old run holds no load widths; run both experiments "
                "with inspect=True."
            )
        pairs = {key: (before.get(key), after.get(key)) for key in after | before}
        changes = {
            key: _change(a, b, _model(old, a) == _model(new, b))
            for key, (a, b) in pairs.items()
            if a and b and a.samples and b.samples
        }
        self._name, self._conditions = new.name, new._conditions()
        self._keys = list(dict.fromkeys([*new._header.keys, *old._header.keys]))
        self._variants = list(dict.fromkeys([*new._header.variants, *old._header.variants]))
        self.margin = drift_margin([change.unexplained for change in changes.values()], drift)
        self.differences = _differences(old, new)
        records = [
            {"variant": key[1], **_record(*pair, changes.get(key), self.margin, drift)}
            for key, pair in pairs.items()
        ]
        self.frame = frames.keyed_frame(self._keys, [case for case, _ in pairs], records, _COLUMNS)
        self._other_regressions = [other_regressions(*pair).keys() for pair in pairs.values()]
        broke = [
            _newly_fails(*pair) or not kinds.isdisjoint(fail_on)
            for pair, kinds in zip(pairs.values(), self._other_regressions, strict=True)
        ]
        self.regressions = self.frame[(self.frame["verdict"] == "slower") | np.array(broke)]
        self._unfinished, self._must_finish = new._unfinished, "unfinished" in fail_on

    @property
    def ok(self) -> bool:
        return self.regressions.empty and not (self._must_finish and self._unfinished)

    def plot(self, *, ax: "Axes | None" = None) -> "Axes":
        """The new run's speedups, over the band that drift could explain."""
        from workbench.charts.labels import Labels
        from workbench.charts.speedup import plot_speedup

        title = f"{self._name}: new against old"
        labels = Labels(title, self._conditions, self._keys, self._variants)
        status = self.frame["new_status"]
        marks = pd.DataFrame({"flagged": False, "failure": status.where(status.isin(FAILURES), "")})
        return plot_speedup(self.frame, labels, ax, self.margin, marks)

    def to_csv(self, path: str | os.PathLike[str] | None = None) -> str:
        return tables.as_csv(self.frame, path)

    def to_markdown(self) -> str:
        return tables.as_markdown(self._table(), self._headline())

    def __repr__(self) -> str:
        return tables.as_text(self._table(), self._headline())

    def __str__(self) -> str:
        return tables.as_text(self._table(), self._headline(), rows=None)

    def _repr_html_(self) -> str:
        table = self._table()
        return tables.as_html(table, self._headline(), table.index < len(self.regressions))

    def _table(self) -> pd.DataFrame:
        """Put the regressions first, since a long table is cut short."""
        places = self.frame.index
        order = sorted(
            places, key=lambda i: (i not in self.regressions.index, not self._other_regressions[i])
        )
        rows = self.frame.loc[order]
        return tables.for_reading(rows.drop(columns=["old_status", "new_status"]), self._keys)

    def _headline(self) -> list[str]:
        tally = ", ".join(f"{n:,} {word}" for word, n in Counter(self.frame["verdict"]).items())
        count = len(self.regressions)
        kinds = Counter(kind for kinds in self._other_regressions for kind in kinds)
        found = [f"{count} regression{'s' * (count != 1)}"] if count else []
        found += [f"{n:,} row{'s' * (n != 1)} {REGRESSIONS[kind]}" for kind, n in kinds.items()]
        if n := self._unfinished:
            found.append(f"{n:,} case{'s' * (n != 1)} {REGRESSIONS['unfinished']}")
        drift = f"Drift between two runs could explain a change of {self.margin:.0%}."
        return [
            f"{self._name}: {'; '.join(found) or 'no regressions'} ({tally})",
            *([drift] if self.frame["speedup"].notna().any() else []),
            *(f"Differs: {difference}" for difference in self.differences),
        ]


def _model(results: Results, row: Row) -> str:
    return results._header.machines[row.machine].model


class _Change(NamedTuple):
    speedup: Interval
    """The interval also covers what the speedup would be if the CPU had kept one speed."""
    unexplained: float
    """The part of the speedup that a change in the CPU's own speed does not explain."""


def _change(old: Row, new: Row, same_model: bool) -> _Change:
    readings = [verdicts.speedup(old.samples, new.samples, paired=False)]
    for before, after in (
        (old.calibration, new.calibration),
        (old.pool_calibration, new.pool_calibration),
    ):
        if same_model and before and after:
            steadied = (
                np.divide(old.samples, before).tolist(),
                np.divide(new.samples, after).tolist(),
            )
            readings.append(verdicts.speedup(*steadied, paired=False))
    middles, lows, highs = zip(*readings, strict=True)
    unexplained = min(middles, key=lambda ratio: abs(math.log(ratio)))
    return _Change(Interval(middles[0], min(lows), max(highs)), unexplained)


def drift_margin(ratios: Sequence[float], drift: float) -> float:
    """Return the change that drift alone exceeds, in some row, in 5% of comparisons."""
    if len(ratios) >= _ROWS_TO_MEASURE_DRIFT:
        # Rousseeuw and Croux's Qn, a spread that holds when up to half of the rows really changed.
        logs = np.log(ratios[:: math.ceil(len(ratios) / 500)])
        gaps = np.abs(logs[:, None] - logs)[np.triu_indices(len(logs), 1)]
        drift = max(drift, min(2.22 * float(np.quantile(gaps, 0.25)), _MOST_MEASURED_DRIFT))
    return math.expm1(drift * special.ndtri(1 - verdicts.TAIL / max(len(ratios), 1)))


def _newly_fails(old: Row | None, new: Row | None) -> bool:
    if new is None or not new.status.failed:
        return False
    return old is None or not old.status.failed or new.status == "wrong" != old.status


def _record(
    old: Row | None, new: Row | None, change: _Change | None, margin: float, drift: float
) -> dict[str, Any]:
    record: dict[str, Any] = dict.fromkeys(("speedup", "low", "high"), math.nan)
    for run, row in (("old", old), ("new", new)):
        record[f"{run}_status"] = row.status.value if row else ""
        record[f"{run}_seconds"] = verdicts.median_interval(row.samples if row else ()).middle
    notes, verdict = _remarks(old, new), "unresolved"
    if change is not None:
        ratio = change.speedup
        if abs(math.log(pace := ratio.middle / change.unexplained)) > math.log1p(margin):
            notes.append(f"the CPU itself ran at {pace:.2g}× its old speed")
        record |= {"speedup": ratio.middle, "low": ratio.low, "high": ratio.high}
        if math.isnan(ratio.low):
            ratio = Interval(ratio.middle, ratio.middle, ratio.middle)
            notes.append("from a single timing")
        verdict = verdicts.verdict(ratio, margin)
        if verdict == "same" and verdicts.verdict(ratio, drift_margin([], drift)) != "same":
            verdict = "unresolved"  # Unusual for one row, though not for one among so many.
        if verdict == "unresolved":
            notes.append("timing both as variants of one experiment would settle it")
    return record | {"verdict": verdict, "note": "; ".join(notes)}


def _remarks(old: Row | None, new: Row | None) -> list[str]:
    if new is None:
        return ["only in the old run"]
    notes = ["only in the new run"] if old is None else []
    if _newly_fails(old, new):
        notes.append(f"newly {new.outcome}")
    elif old is not None and (old.status, new.status) != ("ok", "ok"):
        same = old.status == new.status
        notes.append(f"still {new.status}" if same else f"was {old.status}, now {new.status}")
    if worse := other_regressions(old, new).get("codegen"):
        notes.append(worse)
    elif old is not None and old.load_bits and new.load_bits and old.load_bits != new.load_bits:
        notes.append(f"loads went from {old.load_bits} to {new.load_bits} bits")
    elif old is not None and old.code_hash and new.code_hash and old.code_hash != new.code_hash:
        notes.append("its compiled code has changed")
    return notes


def _differences(old: Results, new: Results) -> list[str]:
    before, after = _circumstances(old), _circumstances(new)
    lines = [
        f"{key} was {before.get(key) or 'absent'}, and is {after.get(key) or 'absent'}"
        for key in before | after
        if before.get(key, "") != after.get(key, "")
    ]
    marks, new_marks = old._header.digests, new._header.digests
    marks = marks if marks.get(SCHEME) == new_marks.get(SCHEME) else {}
    lines += [
        f"the {age} run left {run._unfinished:,} of its cases unfinished"
        for age, run in (("old", old), ("new", new))
        if run._unfinished
    ]
    return lines + [
        f"{p} has changed" for p, mark in marks.items() if new_marks.get(p, mark) != mark
    ]


def _circumstances(results: Results) -> dict[str, str]:
    machines = results._header.machines.values()
    facts = [{"host": m.host, "system": m.system, **m.traits} for m in machines]
    facts += [{"the cache": cache} for cache in {row.cache for row in results._rows}]
    keys = dict.fromkeys(key for fact in facts for key in fact)
    return {k: " or ".join(sorted({str(f[k]) for f in facts if f.get(k)})) for k in keys}
