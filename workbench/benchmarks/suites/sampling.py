"""A pytest plugin that runs tests in a seeded order until enough have counted, and logs each."""

import json
import random
import re
from collections.abc import Generator
from pathlib import Path

import pytest

_LONGEST_CAUSE = 110


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--sample-size", type=int)
    parser.addoption("--sample-seed", type=int)
    parser.addoption("--sample-log", type=Path)


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, int, int]:
    """With several processes, the sample would depend on their speeds."""
    config.option.numprocesses = 0
    return (yield)


def pytest_sessionstart(session: pytest.Session) -> None:
    session.config.pluginmanager.register(_Sample(session))


class _Sample:
    def __init__(self, session: pytest.Session) -> None:
        self._session, self._options = session, session.config.option
        self._reports: list[pytest.TestReport] = []
        self._counted = 0

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items.sort(key=lambda item: item.nodeid)
        random.Random(self._options.sample_seed).shuffle(items)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._log(report.nodeid, "not collected", _cause(report), 0, report.longreprtext)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        reports, self._reports = self._reports, []
        worst = max(reports, key=lambda report: (report.failed, report.skipped))
        tallies = [vars(report).get("emulated", {}) for report in reports]
        outcome, cause = str(worst.outcome), _cause(worst)
        if worst.skipped and hasattr(worst, "unchecked"):
            outcome, cause = "over budget", cause.partition(": ")[2]
        elif worst.passed and not any(tally.get("launches") for tally in tallies):
            cause = "it launches no kernel"
        seconds = sum(report.duration for report in reports)
        self._log(nodeid, outcome, cause, seconds, worst.longreprtext)
        self._counted += outcome != "skipped"
        if self._counted == self._options.sample_size:
            self._session.shouldfail = "The sample is whole."

    def _log(self, test: str, outcome: str, cause: str, seconds: float, text: str) -> None:
        row = {"test": test, "outcome": outcome, "cause": cause, "seconds": seconds, "text": text}
        with self._options.sample_log.open("a", encoding="utf-8") as log:
            log.write(f"{json.dumps(row)}\n")


def _cause(report: pytest.TestReport | pytest.CollectReport) -> str:
    """Return a finding's kind and line, or else an error's first line without its numbers."""
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    for entry, standing, text in vars(report).get("emulated", {}).get("findings", ()):
        if standing == "new" and "error" in entry:
            where, what, _ = text.split(": ", 2)
            return f"{what}, {Path(where).name}"
    crash = getattr(report.longrepr, "reprcrash", None)
    raised = re.findall(r"^E +(\w.*)", report.longreprtext, re.MULTILINE)
    message = crash.message if crash else raised[-1] if raised else report.longreprtext
    first = next(filter(None, message.splitlines()), "")
    return re.sub(r"\b\d[\w.]*", "N", first)[:_LONGEST_CAUSE]
