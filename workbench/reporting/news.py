"""What a notebook's experiments found wrong or doubtful, for the top of the index."""

from dataclasses import dataclass, field

from nbformat import NotebookNode

from workbench.experiment.records import FlagKind
from workbench.notebook_host import NEWS
from workbench.reporting.notebook import has_tag

CONSTANT_TAG = "constant-output"
PLANTED_TAG = "planted:"


@dataclass
class News:
    rows: int = 0
    failures: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    planted: int = 0
    """Variants that are wrong or flagged, as their cell says that they are meant to be."""


def take_news(document: NotebookNode) -> News:
    """It leaves the outputs as a user would have seen them."""
    news = News()
    for cell in (cell for cell in document.cells if cell.cell_type == "code"):
        told = [output.data[NEWS] for output in cell.outputs if NEWS in output.get("data", ())]
        cell.outputs = [output for output in cell.outputs if NEWS not in output.get("data", ())]
        for item in told:
            news.rows += item.get("rows", 0)
            entries = [*item.get("failures", ()), *item.get("doubts", ())]
            planted = {name for name, _, _ in entries if has_tag(cell, PLANTED_TAG + name)}
            news.planted += len(planted)
            groups: dict[tuple[str, str], list[str]] = {}
            for name, kind, text in entries:
                is_meant = kind == FlagKind.WEAK_GATE and has_tag(cell, CONSTANT_TAG)
                if not (is_meant or name in planted):
                    groups.setdefault((kind, text), []).append(name)
            for (kind, text), names in groups.items():
                lines = news.failures if kind == "failed" else news.doubts
                line = f"{item['experiment']}: {', '.join(names)}: {text}"
                lines += [line] * (line not in lines)
    return news
