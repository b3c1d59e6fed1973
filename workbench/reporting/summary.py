"""Collect what a notebook's experiments found wrong or doubtful, for the top of the index."""

from dataclasses import dataclass, field

from nbformat import NotebookNode

from workbench.notebook_host import RUN_SUMMARY
from workbench.reporting.notebook import has_tag
from workbench.verdict import FlagKind

CONSTANT_TAG = "constant-output"
PLANTED_TAG = "planted:"


@dataclass
class RunSummary:
    rows: int = 0
    failures: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    planted: int = 0
    """The number of variants that are wrong or flagged on purpose, as their cell's tags say."""


def take_summary(document: NotebookNode) -> RunSummary:
    """Read the hidden outputs that experiments have left in the cells, and remove them."""
    summary = RunSummary()
    for cell in (cell for cell in document.cells if cell.cell_type == "code"):
        told = [
            output.data[RUN_SUMMARY]
            for output in cell.outputs
            if RUN_SUMMARY in output.get("data", ())
        ]
        cell.outputs = [
            output for output in cell.outputs if RUN_SUMMARY not in output.get("data", ())
        ]
        for item in told:
            summary.rows += item.get("rows", 0)
            entries = [*item.get("failures", ()), *item.get("doubts", ())]
            names = {entry["variant"] for entry in entries}
            planted = {name for name in names if has_tag(cell, PLANTED_TAG + name)}
            summary.planted += len(planted)
            for key, lines in (("failures", summary.failures), ("doubts", summary.doubts)):
                variants_by_text: dict[str, list[str]] = {}
                for entry in item.get(key, ()):
                    is_weak = entry.get("kind") == FlagKind.WEAK_GATE
                    if not (
                        entry["variant"] in planted or (is_weak and has_tag(cell, CONSTANT_TAG))
                    ):
                        variants_by_text.setdefault(entry["text"], []).append(entry["variant"])
                for text, variants in variants_by_text.items():
                    line = f"{item['experiment']}: {', '.join(variants)}: {text}"
                    lines.extend([line] * (line not in lines))
    return summary
