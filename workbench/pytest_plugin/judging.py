"""Fail the test in which the emulator found an error."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Generator, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

import pytest

from workbench.emulator import Emulation, Finding
from workbench.emulator.findings import checked_kinds
from workbench.pytest_plugin.baseline import Baseline, Entry
from workbench.pytest_plugin.tally import Standing, Tally

if TYPE_CHECKING:
    from workbench.emulator.counts.record import Coverage, Record


class Judge:
    def __init__(self, gpu: Emulation, baseline: Baseline) -> None:
        self.gpu, self.baseline = gpu, baseline
        self.collection = Tally()
        """What ran while conftests and test files were imported."""
        self.on_progress: Callable[[Tally], None] = lambda tally: None
        """Is told of each launch and finding at once, since the phase may never end."""
        self._tally = Tally()
        self._coverages: set[Coverage] = set()
        self._waived: tuple[str, ...] = ()
        self._is_whole = True
        gpu.listen(self._note_launch, self._note_finding)

    def pytest_report_header(self) -> str:
        return f"emulating {self.gpu.target}: times are no measurements"

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self,
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if errors := self._take_errors():
            report.outcome, report.longrepr = "failed", f"{errors}\n{report.longreprtext}".strip()
        self.collection.findings += self._tally.findings
        return report

    def pytest_collection_finish(self) -> None:
        self.collection = replace(self._tally, findings=self.collection.findings)
        self._tally = Tally()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        marks = item.iter_markers("emulate_waive")
        self._waived, self._is_whole = checked_kinds(x for mark in marks for x in mark.args), True
        yield from self.pytest_runtest_call()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        __tracebackhide__ = True
        try:
            yield
        except (AssertionError, pytest.fail.Exception):
            if self._is_whole:
                raise
            self.skip("--emulate-programs", "programs were left out, so its values are not whole")
        finally:
            if errors := self._take_errors():  # They may well be why the test has failed.
                pytest.fail(errors, pytrace=False)

    pytest_runtest_teardown = pytest_runtest_call

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        tally, self._tally = self._tally, Tally()
        tally.attach(report)
        return report

    def skip(self, flag: str, reason: str) -> None:
        __tracebackhide__ = True
        self._tally.unchecked = flag
        pytest.skip(f"{flag}: {reason}")

    def _note_launch(self, record: Record) -> None:
        self._tally.launches += 1
        self._tally.sampled += not record.is_whole
        self._is_whole &= record.is_whole
        if record.coverage and record.coverage not in self._coverages:
            self._coverages.add(record.coverage)
            self._tally.configs_run += record.coverage.run
            self._tally.configs += record.coverage.total
        self.on_progress(self._tally)

    def _note_finding(self, finding: Finding) -> None:
        (judged,) = self._judged([finding])
        if all(entry != judged[0] for entry, *_ in self._tally.findings):
            self._tally.findings.append(judged)
            self.on_progress(self._tally)

    def _judged(self, findings: Iterable[Finding]) -> list[tuple[Entry, Standing, str]]:
        judged: list[tuple[Entry, Standing, str]] = []
        for finding in findings:
            entry = self.baseline.entry(finding)
            standing: Standing = "in the baseline" if self.baseline.accepts(entry) else "new"
            standing = "waived" if finding.kind in self._waived else standing
            judged.append((entry, standing, repr(finding)))
        return judged

    def _take_errors(self) -> str:
        self._tally.findings = self._judged(self.gpu.forget())
        self._coverages.clear()
        for text in self._tally.new("warning"):
            warnings.warn(text, stacklevel=1)
        return "\n".join(self._tally.new("error"))
