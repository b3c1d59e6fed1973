"""Fail the test in which the emulator found an error.

Verdicts are written into reports, since `unittest`, subtests and `xfail` swallow exceptions.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pytest

from workbench.emulator import Emulation, Finding
from workbench.emulator.findings import checked_kinds
from workbench.pytest_plugin.baseline import Baseline, Entry
from workbench.pytest_plugin.tally import Standing, Tally, skip

if TYPE_CHECKING:
    from workbench.emulator.counts.record import Coverage, Record

_ASSERTIONS = AssertionError, pytest.fail.Exception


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
        self._sampled_fixtures: set[str] = set()
        gpu.listen(self._note_launch, self._note_finding)

    def pytest_report_header(self) -> str:
        return f"emulating {self.gpu.target}: times are no measurements"

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self,
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        self._judge(report)
        self.collection.findings += self._tally.findings
        return report

    def pytest_collection_finish(self) -> None:
        self.collection = replace(self._tally, findings=self.collection.findings)
        self._tally = Tally()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        marks = item.iter_markers("emulate_waive")
        self._waived = checked_kinds(x for mark in marks for x in mark.args)
        self._is_whole = True
        yield
        self._is_whole &= self._sampled_fixtures.isdisjoint(getattr(item, "fixturenames", ()))

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, request: Any) -> Generator[None, object, object]:
        """Later tests may share its values."""
        __tracebackhide__ = True
        sampled, value = self._tally.sampled, (yield)
        if self._tally.sampled > sampled and not self.gpu.whole:
            self._sampled_fixtures.add(request.fixturename)
            request.addfinalizer(lambda: self._sampled_fixtures.discard(request.fixturename))
        return value

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        self._is_whole &= self.gpu.whole  # A test's own block answers for its own programs.
        is_asserted = call.excinfo and call.excinfo.errisinstance(_ASSERTIONS)
        if report.failed and is_asserted and not self._is_whole:
            why = "programs were left out, so its values are not whole"
            skip(report, item, "--emulate-programs", why)
        self._judge(report)
        tally, self._tally = self._tally, Tally()
        tally.attach(report)
        return report

    def _note_launch(self, record: Record) -> None:
        self._tally.launches += 1
        self._tally.sampled += not record.is_whole
        if record.coverage and record.coverage not in self._coverages:
            self._coverages.add(record.coverage)
            self._tally.configs_run += record.coverage.run
            self._tally.configs += record.coverage.total
        self.on_progress(self._tally)

    def _note_finding(self, finding: Finding) -> None:
        judged = self._judged(finding)
        if all(entry != judged[0] for entry, *_ in self._tally.findings):
            self._tally.findings.append(judged)
            self.on_progress(self._tally)

    def _judged(self, finding: Finding) -> tuple[Entry, Standing, str]:
        entry = self.baseline.entry(finding)
        standing: Standing = "in the baseline" if self.baseline.accepts(entry) else "new"
        return entry, "waived" if finding.kind in self._waived else standing, repr(finding)

    def _judge(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        self._tally.findings = list(map(self._judged, self.gpu.forget()))
        self._coverages.clear()
        errors = self._tally.new("error")
        for text in self._tally.new("warning"):
            try:
                warnings.warn(text, stacklevel=1)
            except UserWarning:  # The project has made its warnings errors.
                errors.append(text)
        if errors:  # They come first, since they may well be why the test has failed.
            report.longrepr = "\n".join(errors + [report.longreprtext] * report.failed)
            report.outcome = "failed"
            vars(report).pop("wasxfail", None)
