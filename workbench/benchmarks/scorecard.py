"""The table of targets that ends every benchmark, and the one rule for its exit status."""

import argparse
import math
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean

import pandas as pd

from workbench.arguments import UsageError
from workbench.experiment import Experiment, Results
from workbench.experiment.analysis.tables import as_text, for_reading
from workbench.machine import this_machine

_EXIT_STATUS = (
    "Exit status 1 if the workbench gave a wrong answer, or missed a required target. "
    "A missed target of speed or memory is only reported."
)


def add_options(parser: argparse.ArgumentParser, quick: bool = False, out: bool = False) -> None:
    if quick:
        parser.add_argument("--quick", action="store_true", help="a tiny run, to try the command")
    if out:
        parser.add_argument(
            "--out", type=Path, metavar="DIR", help="store the results in a new folder"
        )
    parser.epilog = _EXIT_STATUS


class Scorecard:
    """Collects measured figures beside their targets. A figure that is NaN was not measured.

    A `required` target limits how wrong the workbench's answers may be, so missing it fails the
    run. The others are about speed or memory, depend on the machine, and mean nothing in a quick
    run.
    """

    def __init__(self, quick: bool = False, out: Path | None = None) -> None:
        self.quick = quick
        self._out = out
        self._targets: list[dict[str, str]] = []
        self._failures: list[str] = []
        if out is not None:
            try:
                out.mkdir(parents=True, exist_ok=True)
                taken = any(out.iterdir())
            except OSError as error:
                raise UsageError(f"--out {out}: {error.strerror}.") from None
            if taken:
                raise UsageError(f"--out {out} is not empty; name a new folder.")

    def at_least(
        self, name: str, measured: float, target: float, unit: str = "×", *, required: bool = False
    ) -> None:
        self._add(name, measured, f"≥ {target:g}{unit}", measured >= target, unit, required)

    def at_most(
        self, name: str, measured: float, target: float, unit: str = "×", *, required: bool = False
    ) -> None:
        self._add(name, measured, f"≤ {target:g}{unit}", measured <= target, unit, required)

    def rate(
        self, event: str, count: int, trials: int, *, at_least: float = 0, at_most: float = 100
    ) -> None:
        """Require that `event` happened in at least, or at most, that percentage of the trials."""
        add, target = (self.at_least, at_least) if at_least else (self.at_most, at_most)
        add(f"{event}: {count} of {trials}", 100 * count / trials, target, "%", required=True)

    def check(self, name: str, is_right: bool) -> None:
        """Fail the run if the answer called `name` was wrong."""
        if not is_right:
            self._failures.append(name)

    def run(self, experiment: Experiment, ours: str, budget: float = 5.0) -> Results:
        """Measure, and print how many times faster `ours` is than each other variant."""
        results = experiment.run(rounds=3 if self.quick else 30, budget=budget, ceilings=False)
        self.check(experiment.name, results.ok)
        if self._out is not None:
            results.save(self._out / experiment.name.replace(" ", "_"))

        frame = results.frame
        keys = list(frame.columns[: list(frame.columns).index("variant")])
        table = for_reading(frame[frame.variant == ours][[*keys, "seconds", "gb_per_s"]], keys)
        for other in frame.variant.unique():
            ratios = results.speedup(other).query("variant == @ours")
            if other != ours and ratios.speedup.notna().any():
                table[f"over {other}"] = [_interval(row) for _, row in ratios.iterrows()]
        print(as_text(table, [f"{experiment.name}: {ours}"], rows=None))
        for _, row in (
            frame[frame.status != "ok"].drop_duplicates(["variant", "message"]).iterrows()
        ):
            print(f"  {row.variant} {row.status}: {row.message}")
        print(flush=True)
        return results

    def finish(self, heading: str | None = None) -> int:
        """Print the targets under `heading`, by default the machine, and return the exit status."""
        if self._targets:
            headings = [heading or this_machine().label]
            print(as_text(pd.DataFrame(self._targets), headings, rows=None))
        for name in self._failures:
            print(f"FAILED: {name}")
        return int(bool(self._failures))

    def _add(
        self, name: str, measured: float, target: str, met: bool, unit: str, required: bool
    ) -> None:
        verdict = "not measured" if math.isnan(measured) else "met" if met else "MISSED"
        if required:
            self.check(name, met)
        elif self.quick:
            verdict = "(quick run)"
        figure = "" if math.isnan(measured) else f"{measured:.2f}{unit}"
        self._targets.append({"figure": name, "measured": figure, "target": target, "": verdict})


def fingerprint(results: Results) -> str:
    """Describe the machine and the versions of the libraries that gave `results`."""
    machine = results.machines.iloc[0].drop("host")
    return ", ".join(f"{name} {value}" for name, value in machine.items())


def speedups(results: Results, variant: str, baseline: str) -> "pd.Series[float]":
    """Return the speedup of `variant` over `baseline` in each case where both have a time."""
    table = results.speedup(baseline)
    return table.speedup[table.variant == variant].dropna()


def mean_speedup(results: Results, variant: str, baseline: str) -> float:
    ratios = speedups(results, variant, baseline)
    return geometric_mean(ratios) if len(ratios) else math.nan


def least(values: Iterable[float]) -> float:
    return min(values, default=math.nan)


def _interval(row: "pd.Series[float]") -> str:
    speedup, low, high = row["speedup"], row["low"], row["high"]
    if math.isnan(speedup):
        return ""
    return f"{speedup:.2f}×" + (f" [{low:.2f}, {high:.2f}]" if math.isfinite(high) else "")
