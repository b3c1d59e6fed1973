"""What the CPU benchmarks share: their options, their tables and the list of targets."""

import argparse
import math
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from workbench.arguments import UsageError
from workbench.experiment import Experiment, Results
from workbench.experiment.analysis.tables import as_text, for_reading


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--quick", action="store_true", help="tiny shapes, to try the command")
    parser.add_argument("--out", type=Path, metavar="DIR", help="store the results in a new folder")
    parser.epilog = "Exit status 1 if a variant is wrong. A missed target is only reported."


class Targets:
    def __init__(self, quick: bool) -> None:
        self.quick = quick
        self._targets: list[dict[str, str]] = []

    def at_least(self, name: str, measured: float, target: float, unit: str = "×") -> None:
        self._add(name, measured, f"≥ {target:g}{unit}", measured >= target, unit)

    def at_most(self, name: str, measured: float, target: float, unit: str = "×") -> None:
        self._add(name, measured, f"≤ {target:g}{unit}", measured <= target, unit)

    def print_targets(self, machine: str) -> None:
        print(as_text(pd.DataFrame(self._targets), [machine], rows=None))

    def _add(self, name: str, measured: float, target: str, met: bool, unit: str) -> None:
        verdict = "not measured" if math.isnan(measured) else "met" if met else "MISSED"
        figure = "" if math.isnan(measured) else f"{measured:.2f}{unit}"
        verdict = "(quick run)" if self.quick else verdict
        self._targets.append({"figure": name, "measured": figure, "target": target, "": verdict})


class Scorecard(Targets):
    def __init__(self, arguments: argparse.Namespace) -> None:
        super().__init__(arguments.quick)
        self._out: Path | None = arguments.out
        self._all_right = True
        if self._out is not None:
            try:
                self._out.mkdir(parents=True, exist_ok=True)
                taken = any(self._out.iterdir())
            except OSError as error:
                raise UsageError(f"--out {self._out}: {error.strerror}.") from None
            if taken:
                raise UsageError(f"--out {self._out} is not empty; name a new folder.")

    def run(self, experiment: Experiment, ours: str, budget: float = 5.0) -> Results:
        """Measure, and print how many times faster `ours` is than each other variant."""
        results = experiment.run(rounds=3 if self.quick else 30, budget=budget, ceilings=False)
        self._all_right &= results.ok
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

    def finish(self, results: Results) -> int:
        machine = results.machines.iloc[0].drop("host")
        self.print_targets(", ".join(f"{name} {value}" for name, value in machine.items()))
        return int(not self._all_right)


def least(values: Iterable[float]) -> float:
    return min(values, default=math.nan)


def _interval(row: "pd.Series[float]") -> str:
    speedup, low, high = row["speedup"], row["low"], row["high"]
    if math.isnan(speedup):
        return ""
    return f"{speedup:.2f}×" + (f" [{low:.2f}, {high:.2f}]" if math.isfinite(high) else "")
