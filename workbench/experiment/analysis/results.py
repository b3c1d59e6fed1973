"""Show the results of an experiment as tables and charts, and save them."""

import dataclasses
import functools
import math
import os
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from workbench.arguments import as_amount, require_bool
from workbench.experiment.analysis import frames, health, importing, tables
from workbench.experiment.analysis.bounds import bound_panels
from workbench.experiment.analysis.sections import Section, sections
from workbench.experiment.analysis.statements import Speedups
from workbench.experiment.cases import decode, describe, encode
from workbench.experiment.definition import MARGIN, PerCase
from workbench.experiment.emulated import BOUNDS
from workbench.experiment.records import Header, Row
from workbench.experiment.storage import store
from workbench.machine import Ceilings, Machine

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from workbench.charts.labels import Labels
    from workbench.charts.roofs import Panel


class Results:
    """What `Experiment.run`, `wb.load` and `Results.from_frame` return."""

    def __init__(self, header: Header, rows: Sequence[Row], planned: Sequence[str] = ()) -> None:
        rows = _on_whole_machines(rows, header.machines)
        used = {row.machine: header.machines[row.machine] for row in rows}
        self._header, self._planned = dataclasses.replace(header, machines=used), planned
        self._cases: dict[str, list[Row]] = {}
        for row in rows:
            self._cases.setdefault(row.case, []).append(row)
        self._rows = [row for rows in self._cases.values() for row in rows]

    @classmethod
    def from_frame(
        cls,
        frame: pd.DataFrame,
        *,
        ceilings: Ceilings | None = None,
        name: str = "timings",
        machine: str | None = None,
        flops: PerCase = None,
        bytes: PerCase = None,
        units: Mapping[str, str] | None = None,
        paired: bool = False,
    ) -> "Results":
        """Timings made elsewhere: columns `variant`, `seconds`, and the keys of the cases.

        Several rows of one case and variant are its samples; `paired` says that the n-th samples
        of a case were taken side by side. `flops` and `bytes` are columns, or arguments as in
        `Experiment`. `units` names a variant's arithmetic roof, where that is not "f32".
        """
        if not isinstance(ceilings, Ceilings | None):
            raise TypeError(f"ceilings = {ceilings!r}; pass wb.Ceilings(gb_per_s, gflops).")
        if not isinstance(name, str) or not isinstance(machine, str | None):
            raise TypeError(f"name = {name!r} and machine = {machine!r}; pass text for each.")
        model = machine or (ceilings.name if ceilings else "") or "measured elsewhere"
        origin = Machine(model, ceilings=ceilings)
        keys, rows = importing.read(frame, origin, {"flops": flops, "bytes": bytes}, units or {})
        variants = list(dict.fromkeys(row.variant for row in rows))
        header = Header(name, keys, variants, MARGIN, paired, machines={origin.id: origin})
        health.tell(header, rows, 0)
        return cls(header, rows)

    @property
    def name(self) -> str:
        return self._header.name

    @property
    def ok(self) -> bool:
        """Whether every case finished, and no variant was wrong, raised, crashed or hung."""
        failed = any(row.status.failed for row in self._rows)
        return not failed and not self._unfinished

    def assert_ok(self, *, allow_weak_gate: bool = False) -> None:
        """Raise an AssertionError unless these results show that every variant is right.

        Beyond `ok`, something must have run, each `expect=` must hold, and no gate may be weak.
        A check that could not be made, and a warning of the emulator's, become Python warnings.
        """
        __tracebackhide__ = True
        require_bool("allow_weak_gate", allow_weak_gate)
        run = self._header, self._rows, self._frame, self._unfinished
        if objections := health.objections(*run, allow_weak_gate):
            raise AssertionError(objections)
        for doubt in health.doubts_of_rightness(self._rows):
            warnings.warn(doubt, stacklevel=2)

    @property
    def _unfinished(self) -> int:
        return sum(case not in self._cases for case in self._planned)

    @property
    def frame(self) -> pd.DataFrame:
        """A row for each case and variant. Only `ok` rows carry a time."""
        return self._frame.copy()

    @functools.cached_property
    def _frame(self) -> pd.DataFrame:
        return frames.results_frame(self._header, self._rows)

    @property
    def samples(self) -> pd.DataFrame:
        """Every raw timing: the case's keys, `variant`, `timed_round` and `seconds` a call."""
        records = [
            {"case": row.case, "variant": row.variant, "timed_round": index, "seconds": seconds}
            for row in self._rows
            for index, seconds in enumerate(row.samples)
        ]
        cases = [str(record["case"]) for record in records]
        columns = ("variant", "timed_round", "seconds")
        return frames.keyed_frame(self._header.keys, cases, records, columns)

    @property
    def machines(self) -> pd.DataFrame:
        """The device, thread count and library versions behind each value of `frame.machine`."""
        machines = self._header.machines
        facts = [{"host": m.host, "device": m.device, **m.traits} for m in machines.values()]
        return pd.DataFrame(facts, index=pd.Index(list(machines), name="machine"))

    @property
    def ceilings(self) -> Ceilings | None:
        """The ceilings that the rows are held against, where all share one set."""
        found = [m.ceilings for m in self._header.machines.values() if m.ceilings is not None]
        if any(ceilings != found[0] for ceilings in found):
            raise ValueError("The rows are from several machines; pick one with where(machine=).")
        return found[0] if found else None

    def where(self, /, **wanted: Any) -> "Results":
        """The rows with these values of case keys, `variant` or `machine`. A list means any of."""
        rows = self._rows
        for key, value in wanted.items():
            if key not in (known := [*self._header.keys, "variant", "machine"]):
                raise ValueError(f"{key!r} is not a key of these results; choose from {known}.")
            options = decode(encode({key: value if isinstance(value, list) else [value]}))[key]
            rows = [r for r in rows if (vars(r) | decode(r.case)).get(key) in options]
            if not rows:
                raise ValueError(f"No row is left with {key} = {value!r}; see .frame for values.")
        return Results(self._header, rows)

    def speedup(self, baseline: str, *, margin: float | None = None) -> pd.DataFrame:
        """Each other variant against `baseline`, with a 95% interval, a verdict and a note.

        Where either has no time, the speedup is NaN and the note says why.
        """
        return self._speedup(baseline, margin)[0]

    def describe(self, variant: str, baseline: str | Sequence[str]) -> str:
        """The speedup as a sentence, with its verdicts, its flags and any failed rows.

        Several baselines mean the fastest of them in each case. A notebook shows the sentence in
        bold only if nothing casts doubt on it.
        """
        baselines: list[Any] = list(baseline) if isinstance(baseline, list | tuple) else []
        baselines = baselines or [baseline]
        self._require_variant("variant", variant)
        for name in baselines:
            self._require_variant("baseline", name)
        if variant in baselines:
            raise ValueError(f"variant = {variant!r} is the baseline too; name another.")
        found = Speedups.of(self._header, self._cases, variant, baselines)
        health.tell_unresolved(self._header, variant, found.baseline, found.unresolved, found.cases)
        return found.statement(self._unfinished)

    def _require_variant(self, argument: str, name: object) -> None:
        if name not in (variants := self._header.variants):
            raise ValueError(f"{argument} = {name!r} is not a variant; choose from {variants}.")
        if self._rows and all(row.variant != name for row in self._rows):
            raise ValueError(f"{argument} = {name!r} has no rows here; keep it in where().")

    def _speedup(self, baseline: str, margin: float | None) -> tuple[pd.DataFrame, pd.DataFrame]:
        self._require_variant("baseline", baseline)
        margin = self._header.margin if margin is None else as_amount("margin", margin)
        return frames.speedup_frame(self._header, self._cases, baseline, margin)

    def plot_speedup(self, baseline: str, *, ax: "Axes | None" = None) -> "Axes":
        """Speedups with their intervals; a summary by variant where there are too many to list."""
        from workbench.charts.speedup import plot_speedup

        title = f"{self.name}: speedup over {baseline}"
        frame, marks = self._speedup(baseline, None)
        is_open = frame["speedup"].notna() & (frame["verdict"] == "unresolved")
        for variant, rows in is_open.groupby(frame["variant"], sort=False):
            health.tell_unresolved(
                self._header, str(variant), f'"{baseline}"', int(rows.sum()), len(rows)
            )
        return plot_speedup(frame, self._labels(title), ax, marks=marks)

    def plot_roofline(self, *, ax: "Axes | None" = None) -> "Axes | Figure":
        """Arithmetic rate against intensity. Several kinds of machine give a Figure of panels.

        Emulated rows get a panel of their own, where they lie on their target's datasheet roof.
        With `ax`, that is drawn only if no row is timed.
        """
        from workbench.charts.roofs import plot_roofline

        bounds = bound_panels(self._frame, self._rows)
        timed = any(row.flops > 0 for row in self._rows if row.status == "ok")
        if not (timed or bounds):
            self._require_no_timed_rows("flops", "plot_bandwidth() needs none")
        panels = (self._panels() if timed or not bounds else {}) | ({} if timed and ax else bounds)
        return plot_roofline(panels, self._labels(f"{self.name}: roofline"), ax)

    def plot_bandwidth(self, *, ax: "Axes | None" = None) -> "Axes | Figure":
        """Bandwidth against the bytes moved, under the roof of each memory level."""
        from workbench.charts.roofs import plot_bandwidth

        if not any(row.bytes > 0 for row in self._rows if row.status == "ok"):
            self._require_no_timed_rows("bytes", "the inputs held no arrays to count")
        return plot_bandwidth(self._panels(), self._labels(f"{self.name}: bandwidth"), ax)

    def plot_counts(self, *names: str, ax: "Axes | None" = None) -> "Axes | Figure":
        """What `wb.count` or the emulator has counted. Several counts give a Figure of panels."""
        from workbench.charts.counts import plot_counts

        known = list(dict.fromkeys(name for row in self._rows for name in row.counts))
        if not known:
            raise ValueError("No variant reported a count; call wb.count(name=amount) in one.")
        if unknown := [name for name in names if name not in known]:
            raise ValueError(f"{unknown[0]!r} is not a count; choose from {known}.")
        labels = dataclasses.replace(self._labels(self.name), subtitle="")
        shown = list(names) or [name for name in known if name not in BOUNDS]
        return plot_counts(self._frame, shown, labels, ax)

    def plot_errors(self, *, ax: "Axes | None" = None) -> "Axes | Figure":
        """Where the wrong rows are wrong: a map of the worst output of each, for the first six."""
        from workbench.charts.error_map import plot_error_maps

        maps = {
            f"{row.variant}: {describe(decode(row.case))}": (row.error_map, row.error_shape)
            for row in self._rows
            if row.error_map and row.error_shape is not None
        }
        if not maps:
            raise ValueError("No row has wrong values to draw; see .frame for each one's message.")
        return plot_error_maps(maps, ax)

    def save(self, folder: store.Folder, *, overwrite: bool = False) -> None:
        """Write Parquet and JSON that `wb.load` opens, in this release and in later ones."""
        path = store.as_folder("folder", folder)
        require_bool("overwrite", overwrite)
        store.save(path, self._header, self._cases, self._planned, overwrite=overwrite)

    def to_csv(self, path: str | os.PathLike[str] | None = None) -> str:
        """`frame` as CSV, also written to `path` if there is one."""
        return tables.as_csv(self._frame, path)

    def to_markdown(self, baseline: str | None = None) -> str:
        """A table for a pull request: the results, or the speedups over `baseline`."""
        if baseline is None:
            return "\n".join(tables.as_markdown(x.table, x.lines) for x in self._sections())
        lines = [*self._headline(), f"Speedups are over {baseline}."]
        table = tables.for_reading(self.speedup(baseline), self._header.keys)
        return tables.as_markdown(table, lines)

    def __repr__(self) -> str:
        return "\n\n".join(tables.as_text(x.table, x.lines) for x in self._sections())

    def _repr_html_(self) -> str:
        return "".join(tables.as_html(x.table, x.lines, x.failed) for x in self._sections())

    def _tell_report(self) -> None:
        health.tell(self._header, self._rows, self._unfinished)

    def _sections(self) -> list[Section]:
        return sections(self._header, self._rows, self._frame, self._headline())

    def _headline(self) -> list[str]:
        statuses = Counter(row.status for row in self._rows)
        tally = ", ".join(f"{count:,} {status}" for status, count in statuses.items())
        done = len(self._cases)
        cases = f"{done:,} of {done + self._unfinished:,}" if self._unfinished else f"{done:,}"
        counted = f"{self.name}: {cases} case{'s' * (cases != '1')}{'; ' * bool(tally)}{tally}"
        return [line for line in (counted, self._conditions()) if line]

    def _conditions(self) -> str:
        machines = list(dict.fromkeys(m.label for m in self._header.machines.values()))
        if len(machines) > 3:
            machines = [f"{len(machines)} kinds of machine"]
        caches = " or ".join(sorted({row.cache for row in self._rows if row.samples} - {""}))
        return "; ".join([*machines, *([f"{caches} cache"] if caches else [])])

    def _require_no_timed_rows(self, argument: str, remark: str) -> None:
        if any(row.samples for row in self._rows):
            raise ValueError(f"This chart needs {argument}=, which was not given; {remark}.")

    def _labels(self, title: str) -> "Labels":
        from workbench.charts.labels import Labels

        keys, variants = self._header.keys, self._header.variants
        return Labels(title, self._conditions(), keys, variants, health.failures(self._rows))

    def _panels(self) -> "dict[str, Panel]":
        """The timed rows of each kind of machine, under the highest ceilings of that kind."""
        from workbench.charts.roofs import Panel

        panels: dict[str, Panel] = {}
        machines = self._header.machines
        kinds = self._frame["machine"].map({key: m.label for key, m in machines.items()})
        for kind, points in self._frame[self._frame["status"] == "ok"].groupby(kinds, sort=False):
            found = [m.ceilings for m in machines.values() if m.label == kind and m.ceilings]
            best = max(found, key=lambda c: c.gb_per_s[c.level(math.inf)], default=None)
            units = {self._rows[index].unit for index in points.index}
            panels[str(kind)] = Panel(
                points,
                best.gb_per_s if best else {},
                best.capacity_bytes if best else {},
                {u: rate for u, rate in best.gflops.items() if u in units} if best else {},
            )
        return panels


def _on_whole_machines(rows: Sequence[Row], machines: Mapping[str, Machine]) -> list[Row]:
    """A case that timed nothing measured no ceilings, which does not make it another machine's."""
    timed = {row.machine for row in rows if row.samples}
    twins = {
        key: other
        for key in machines.keys() - timed
        for other in sorted(timed)
        if dataclasses.replace(machines[other], ceilings=None) == machines[key]
    }
    return [
        dataclasses.replace(row, machine=twins[row.machine]) if row.machine in twins else row
        for row in rows
    ]


def load(folder: store.Folder) -> Results:
    """The results in a folder that `save` or `run(store=)` wrote, finished or not."""
    path = store.as_folder("folder", folder)
    if not path.exists():
        raise FileNotFoundError(f"folder = '{folder}' does not exist; name a folder of results.")
    contents = store.read(path)
    if (header := contents.header) is None:
        # A report keeps them three levels down.
        manifests = (m for depth in (1, 2, 3) for m in path.glob("*/" * depth + store.MANIFEST))
        inside = next((manifest.parent for manifest in manifests), None)
        advice = f"try '{inside}'" if inside else "name one that save() or run(store=) wrote"
        raise ValueError(f"folder = '{folder}' holds no readable results; {advice}.")
    rows = [row for rows in contents.cases.values() for row in rows]
    if not (named := dict.fromkeys(row.variant for row in rows)).keys() <= {*header.variants}:
        header.variants = list(named)  # A tuning's header has the function, and no configuration.
    results = Results(header, rows, planned=contents.order)
    results._tell_report()
    return results
