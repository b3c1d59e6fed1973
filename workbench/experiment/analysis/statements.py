"""State a speedup in words, with its verdict, its flags and any failed rows."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import Any

from workbench.experiment.analysis import frames
from workbench.experiment.analysis.tables import markdown_text
from workbench.experiment.records import Header, Row
from workbench.figures import times
from workbench.verdict import Flag

_VERBS = {"wrong": "is wrong", "error": "raises", "crashed": "crashes", "timeout": "times out"}


class Statement(str):
    """A notebook shows this text in bold if it is settled, and otherwise with a warning sign."""

    is_settled = False

    def _repr_markdown_(self) -> str:
        text = markdown_text(self)
        return f"**{text}**" if self.is_settled else f"⚠ {text}"


@dataclass
class Speedups:
    """The speedups of one variant over a baseline, or over the fastest of several baselines."""

    variant: str
    baseline: str
    cases: int = 0
    ratios: list[dict[str, Any]] = field(default_factory=list)
    failed: list[Row] = field(default_factory=list)
    untimed: list[Row] = field(default_factory=list)
    flags: list[list[Flag]] = field(default_factory=list)

    @classmethod
    def of(
        cls, header: Header, cases: Mapping[str, list[Row]], variant: str, baselines: Sequence[str]
    ) -> "Speedups":
        *others, last = map(_quoted, baselines)
        found = cls(variant, f"the faster of {', '.join(others)} and {last}" if others else last)
        for rows in cases.values():
            bases = [row for row in rows if row.variant in baselines]
            for own in (row for row in rows if row.variant == variant):
                found.cases += 1
                found.failed += [row for row in (own, *bases) if row.status.failed]
                pairs = [frames.speedup_record(header, base, own, header.margin) for base in bases]
                if timed := [pair for pair in pairs if "speedup" in pair]:
                    found.ratios.append(min(timed, key=lambda pair: pair["speedup"]))
                    found.flags.append(found.ratios[-1]["flags"])
                elif not any(row.status.failed for row in (own, *bases)):
                    found.untimed += [row for row in (own, *bases) if not row.samples][:1]
        return found

    @property
    def unresolved(self) -> int:
        return sum(ratio["verdict"] == "unresolved" for ratio in self.ratios)

    def statement(self, unfinished: int) -> Statement:
        sentences = self._failures()
        if self.ratios:
            mean, detail = self._figures()
            sentences.append(
                f"Variant {_quoted(self.variant)} runs at {mean} the speed of "
                f"{self.baseline} ({detail})"
            )
        elif not self.failed:
            sentences.append(
                f"Variant {_quoted(self.variant)} was not timed beside {self.baseline}"
            )
        if self.untimed:
            reason = _first_line(self.untimed[0].outcome)
            sentences.append(f"There is no time in {self._share(len(self.untimed))} ({reason})")
        sentences += [f"Flagged in {doubt}" for doubt in self._doubts()]
        if unfinished:
            sentences.append(f"The run left {unfinished:,} of its cases unfinished")
        statement = Statement(" ".join(f"{each.rstrip('.')}." for each in sentences))
        is_doubted = self.failed or self.unresolved or any(self.flags) or unfinished
        statement.is_settled = bool(self.ratios) and not is_doubted
        return statement

    def _figures(self) -> tuple[str, str]:
        speedups, first = [ratio["speedup"] for ratio in self.ratios], self.ratios[0]
        if len(speedups) == 1:
            has_interval = first["low"] <= first["high"]
            interval = f"95% interval {times(first['low'])} to {times(first['high'])}; "
            return times(speedups[0]), interval * has_interval + first["verdict"]
        verdicts = Counter(ratio["verdict"] for ratio in self.ratios).most_common()
        tally = ", ".join(f"{word} in {count:,}" for word, count in verdicts)
        span = f"from {times(min(speedups))} to {times(max(speedups))}"
        return times(geometric_mean(speedups)), f"{span}; {tally} of {self.cases:,} cases"

    def _failures(self) -> list[str]:
        groups: dict[tuple[str, str], list[Row]] = {}
        for row in self.failed:
            groups.setdefault((row.variant, row.status), []).append(row)
        return [
            f"Variant {_quoted(variant)} {_VERBS[status]} in {self._share(len(rows))}: "
            f"{_first_line(rows[0].message)}"
            for (variant, status), rows in groups.items()
        ]

    def _doubts(self) -> list[str]:
        # Of two flags of one kind, the variant's own comes first, and is the one quoted.
        by_case = [{flag.kind: flag.text for flag in reversed(flags)} for flags in self.flags]
        texts = {kind: text for flags in reversed(by_case) for kind, text in flags.items()}
        counts = Counter(kind for flags in by_case for kind in flags)
        return [
            f"{self._share(count)}: {_first_line(texts[kind])}" for kind, count in counts.items()
        ]

    def _share(self, count: int) -> str:
        return "its one case" if self.cases == 1 else f"{count:,} of {self.cases:,} cases"


def _quoted(name: str) -> str:
    """A name such as "512 bits" or "slow" would read as part of the sentence."""
    return f'"{name}"'


def _first_line(text: str) -> str:
    return text.partition("\n")[0]
