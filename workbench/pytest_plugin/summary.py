"""Say what the emulator has checked, and what it has not. Add up pytest-xdist's workers."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import pytest

from workbench.pytest_plugin.baseline import Entry
from workbench.pytest_plugin.judging import Judge
from workbench.pytest_plugin.tally import Standing, Tally, skipped_for


class Summary:
    def __init__(self, judge: Judge) -> None:
        self._judge, self._baseline = judge, judge.baseline
        self._counts: Counter[str] = Counter()
        self._skipped: Counter[str] = Counter()
        self._findings: set[tuple[Entry, Standing]] = set()
        self._witnesses: dict[Entry, str] = {}
        self._passed: set[str] = set()
        self._launching: set[str] = set()
        self._excused: list[str] = []
        """The errors of reports that another plugin has kept from failing, as for a rerun."""

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        tally, test = Tally.of(report), f"{self._judge.gpu.target} {report.nodeid}"
        self._add(tally, test)
        if flag := skipped_for(report):
            self._skipped[flag] += 1
        if not report.failed:
            self._excused += (f"{report.nodeid}: {text}" for text in tally.new("error"))
        if tally.launches:
            self._launching.add(test)
        if not report.passed:
            self._passed.discard(test)
        elif report.when == "call":
            self._passed.add(test)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._add_collection(
            Tally.from_plain(getattr(node, "workeroutput", {}).get("emulated", {}))
        )

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if (output := getattr(session.config, "workeroutput", None)) is not None:
            output["emulated"] = self._judge.collection.plain()
            return
        self._add_collection(self._judge.collection)
        if self._excused:
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
        if self._baseline.is_updated:
            self._baseline.update(self._witnesses, self._passed)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        terminalreporter.section(f"emulated {self._judge.gpu.target}")
        for line, is_gap in self._lines():
            terminalreporter.line(line, yellow=is_gap)
        for error in dict.fromkeys(self._excused):
            terminalreporter.line(f"The run fails for {error}", red=True)

    def _add_collection(self, tally: Tally) -> None:
        self._add(tally, f"{self._judge.gpu.target} collection")

    def _add(self, tally: Tally, test: str) -> None:
        self._counts.update(
            launches=tally.launches,
            sampled=tally.sampled,
            configs_run=tally.configs_run,
            configs=tally.configs,
        )
        for entry, standing, _ in tally.findings:
            self._findings.add((entry, standing))
            if standing != "waived":
                self._witnesses[entry] = min(test, self._witnesses.get(entry, test))

    def _lines(self) -> Iterator[tuple[str, bool]]:
        """Yield each line, and whether it tells of something that was left unchecked."""
        counts = self._counts
        if not counts["launches"]:
            yield "Nothing was launched, so no kernel was checked.", True
        else:
            launches, tests = _so_many(counts["launches"], "launch"), len(self._launching)
            yield f"{launches} in {_so_many(tests, 'test')}.", False
            if idle := len(self._passed - self._launching):
                yield f"{_so_many(idle, 'test')} passed without a launch.", False
        if counts["launches"] or self._findings:
            yield from ((line, False) for line in self._finding_lines())
        if counts["configs"]:
            ran = f"{counts['configs_run']:,} of {counts['configs']:,}"
            yield f"{ran} autotuned configurations ran.", False
        if counts["sampled"]:
            yield (
                f"Only a sample of the programs ran in {_so_many(counts['sampled'], 'launch')}.",
                True,
            )
        for flag, tests in sorted(self._skipped.items()):
            yield f"{_so_many(tests, 'test')} skipped for {flag}.", True
        if self._baseline.is_updated:
            listed = _so_many(len(self._baseline.witnesses), "finding")
            yield f"Wrote {listed} to {self._baseline.path}.", False
        elif unseen := self._baseline.witnesses.keys() - self._witnesses.keys():
            yield (
                f"This run did not meet {_so_many(len(unseen), 'finding')} of the baseline.",
                False,
            )

    def _finding_lines(self) -> Iterator[str]:
        groups = {x: Counter[str]() for x in ("errors", "warnings", "in the baseline", "waived")}
        for entry, standing in self._findings:
            groups[f"{entry.severity}s" if standing == "new" else standing][entry.kind] += 1
        for heading, kinds in groups.items():
            if counted := ", ".join(f"{count:,} {kind}" for kind, count in sorted(kinds.items())):
                yield f"{heading.capitalize()}: {counted}."
        if not self._findings:
            yield "No findings."


def _so_many(count: int, noun: str) -> str:
    ending = "" if count == 1 else "es" if noun.endswith("ch") else "s"
    return f"{count:,} {noun}{ending}"
