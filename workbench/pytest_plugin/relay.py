"""Tell pytest what a worker says of one test, and report its end if the worker cannot."""

import signal
import time
import warnings
from typing import Any, Literal

import pytest

from workbench.pytest_plugin.tally import Tally, skip

BUDGET_FLAG = "--emulate-budget"


class Relay:
    def __init__(self, item: pytest.Item) -> None:
        self._item, self._config = item, item.config
        self._phase: Literal["setup", "call", "teardown"] = "setup"
        self._tally, self._started = Tally(), time.time()

    def hear(self, kind: str, *content: Any) -> bool:
        """Return True when the test is over."""
        session, hook = self._item.session, self._item.ihook
        if kind == "progress":
            (self._tally,) = content
        elif kind == "report":
            report = hook.pytest_report_from_serializable(config=self._config, data=content[0])
            if type(report) is pytest.TestReport:  # A subtest's does not end the phase.
                self._phase = "call" if report.when == "setup" and report.passed else "teardown"
                self._tally, self._started = Tally(), time.time()
            hook.pytest_runtest_logreport(report=report)
        elif kind == "warning":
            self._warn(*content)
        elif kind == "exit":
            pytest.exit(*content)
        elif kind == "done":
            session.shouldfail = session.shouldfail or content[0]
            session.shouldstop = session.shouldstop or content[1]
        return kind == "done"

    def cut_short(self, ending: str | int) -> None:
        """`ending` is the limit that the test overran, or the status with which its process ended.

        An error that was found before then still fails it.
        """
        reasons = self._tally.new("error") + ([] if isinstance(ending, str) else [_crash(ending)])
        for text in self._tally.new("warning"):
            self._warn(text, UserWarning, __file__, 1)
        report = self._report("failed", "\n".join(reasons))
        if not reasons:
            skip(report, self._item, BUDGET_FLAG, str(ending))
        self._item.ihook.pytest_runtest_logreport(report=report)
        if self._phase != "teardown":
            self._phase, self._tally, self._started = "teardown", Tally(), time.time()
            self._item.ihook.pytest_runtest_logreport(report=self._report("passed", None))

    def _report(self, outcome: Literal["passed", "failed"], why: str | None) -> pytest.TestReport:
        item, now, sections = self._item, time.time(), []
        capture = self._config.pluginmanager.get_plugin("capturemanager")
        if capture and capture.is_globally_capturing():  # The worker wrote to the same files.
            streams = zip(("stdout", "stderr"), capture.read_global_capture(), strict=True)
            sections = [(f"Captured {name} {self._phase}", text) for name, text in streams if text]
        report = pytest.TestReport(
            nodeid=item.nodeid,
            location=item.location,
            keywords=dict.fromkeys(item.keywords, 1),
            outcome=outcome,
            longrepr=why,
            when=self._phase,
            sections=sections,
            duration=now - self._started,
            start=self._started,
            stop=now,
        )
        self._tally.attach(report)
        return report

    def _warn(self, text: str, category: type[Warning], file: str, line: int) -> None:
        message = warnings.WarningMessage(text, category, file, line)
        where = {"when": "runtest", "nodeid": self._item.nodeid, "location": None}
        self._item.ihook.pytest_warning_recorded.call_historic(
            kwargs={"warning_message": message, **where}
        )


def _crash(status: int) -> str:
    if status >= 0:
        return f"The test ended its process, with exit status {status}."
    hint = " If memory ran out, lower --emulate-memory." if -status == signal.SIGKILL else ""
    return f"The test's process was ended by a signal: {signal.strsignal(-status)}.{hint}"
