"""Sum up the checks that a notebook has made, from the ledger that they write to."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from nbformat import NotebookNode

from workbench.notebook_host import Remark
from workbench.reporting.notebook import has_tag
from workbench.verdict import FlagKind

CONSTANT_TAG = "constant-output"
PLANTED_TAG = "planted"
_OF_THE_MACHINE = (FlagKind.BUSY_MACHINE, FlagKind.BUSY_CEILINGS, FlagKind.OTHER_THREADS)


class Line(NamedTuple):
    cell: int
    """The number in the cell's `In[...]`."""
    text: str


@dataclass
class RunSummary:
    checks: int = 0
    failures: list[Line] = field(default_factory=list)
    doubts: list[Line] = field(default_factory=list)
    planted: list[Line] = field(default_factory=list)
    """The faults that are there on purpose, as their cells' tags say."""


class Tally(NamedTuple):
    """What is kept of a notebook's run, for the index of a later report to show."""

    stopped: int = 0
    checks: int = 0
    failures: int = 0
    doubts: int = 0
    planted: int = 0

    @classmethod
    def total(cls, tallies: Iterable["Tally"]) -> "Tally":
        return cls(*map(sum, zip(*tallies, strict=True)))

    @property
    def is_wrong(self) -> bool:
        return bool(self.stopped or self.failures)


class Ledger:
    """Whatever has been written since the last cell ended belongs to the one that ends now."""

    def __init__(self, path: Path) -> None:
        path.touch()
        self._path, self._read_bytes = path, 0
        self.summary = RunSummary()

    def close_cell(self, cell: NotebookNode, number: int, *, has_finished: bool) -> None:
        tags = cell.metadata.get("tags", [])
        unfound = dict.fromkeys(tag for tag in tags if tag.partition(":")[0] == PLANTED_TAG)
        for entry in self._new_entries():
            self.summary.checks += entry["checks"]
            planted: dict[str, list[str]] = {}
            for key in ("failures", "doubts"):
                kept = []
                for remark in (Remark(*each) for each in entry[key]):
                    if remark.kind in _OF_THE_MACHINE:
                        self._add("doubts", [Line(number, remark.text)])
                    elif meant := {PLANTED_TAG, f"{PLANTED_TAG}:{remark.subject}"} & {*tags}:
                        planted.setdefault(remark.subject, []).append(remark.text)
                        unfound = dict.fromkeys(tag for tag in unfound if tag not in meant)
                    elif not (remark.kind == FlagKind.WEAK_GATE and has_tag(cell, CONSTANT_TAG)):
                        kept.append(remark)
                self._add(key, _lines(number, entry["source"], kept))
            for subject, texts in planted.items():
                fault = Remark(subject, " · ".join(texts))
                self.summary.planted += _lines(number, entry["source"], [fault])
        if has_finished:
            texts = [f"the cell is tagged {tag}, but no check found that fault" for tag in unfound]
            errors = (output for output in cell.outputs if output.output_type == "error")
            texts += [f"the cell ran to its end, but shows a {error.ename}" for error in errors]
            self.summary.doubts += [Line(number, text) for text in texts]

    def _add(self, key: str, new: list[Line]) -> None:
        """A failure is listed at each cell that has it, and a doubt only at the first."""
        lines: list[Line] = getattr(self.summary, key)
        for line in new:
            if line not in lines and (key == "failures" or all(x.text != line.text for x in lines)):
                lines.append(line)

    def _new_entries(self) -> list[dict[str, Any]]:
        with self._path.open("rb") as file:
            file.seek(self._read_bytes)
            lines = [line for line in file if line.endswith(b"\n")]
        self._read_bytes += sum(map(len, lines))
        return [json.loads(line) for line in lines]


def _lines(cell: int, source: str, remarks: list[Remark]) -> list[Line]:
    """Subjects of which the same is said share a line."""
    subjects: dict[str, list[str]] = {}
    for remark in remarks:
        subjects.setdefault(remark.text, []).append(remark.subject)
    return [
        Line(cell, ": ".join(filter(None, (source, ", ".join(names), text))))
        for text, names in subjects.items()
    ]
