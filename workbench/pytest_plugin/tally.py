"""What the emulator did during one phase of a test. It travels on that phase's report."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import pytest

from workbench.pytest_plugin.baseline import Entry

Standing = Literal["new", "in the baseline", "waived"]


@dataclass
class Tally:
    launches: int = 0
    sampled: int = 0
    """The launches of which only some programs ran."""
    configs_run: int = 0
    configs: int = 0
    findings: list[tuple[Entry, Standing, str]] = field(default_factory=list)

    def new(self, severity: str) -> list[str]:
        return [
            text
            for entry, standing, text in self.findings
            if standing == "new" and entry.severity == severity
        ]

    def plain(self) -> dict[str, Any]:
        """pytest-xdist sends only built-in types."""
        return asdict(self) | {"findings": [(list(x), *rest) for x, *rest in self.findings]}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Tally":
        tally = cls(**plain)
        tally.findings = [(Entry(*x), standing, text) for x, standing, text in tally.findings]
        return tally

    def attach(self, report: pytest.TestReport) -> None:
        vars(report)["emulated"] = self.plain()

    @classmethod
    def of(cls, report: pytest.TestReport) -> "Tally":
        return cls.from_plain(vars(report).get("emulated", {}))


def skip(report: pytest.TestReport, item: pytest.Item, flag: str, reason: str) -> None:
    line = (item.location[1] or 0) + 1
    report.outcome, report.longrepr = "skipped", (str(item.path), line, f"{flag}: {reason}")
    vars(report)["unchecked"] = flag


def skipped_for(report: pytest.TestReport) -> str | None:
    """The flag that had a test skipped."""
    return vars(report).get("unchecked") if report.skipped else None
