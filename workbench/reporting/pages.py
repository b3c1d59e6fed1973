"""Lay out the report's pages: one for each notebook, and the front page."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import jinja2
from nbconvert.filters.highlight import Highlight2HTML

import workbench
from workbench.reporting.execution import Run
from workbench.reporting.folder import Files
from workbench.reporting.notebook import INJECTED_TAG, RESULTS_PARAMETER, has_tag
from workbench.reporting.outputs import Piece, markdown, outputs

HEADLINE_TAG = "headline"

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    trim_blocks=True,
    undefined=jinja2.StrictUndefined,
)
_TEMPLATES.globals["version"] = workbench.__version__


@dataclass(frozen=True)
class _Paper:
    """A run, taken apart for reading. `question` and the pieces are HTML; `title` is text."""

    run: Run
    title: str
    question: str
    body: list[Piece]
    headline: list[Piece]


def notebook_page(run: Run, files: Files) -> str:
    results = files.results.name if files.results.is_dir() else None
    return _TEMPLATES.get_template("notebook.html").render(paper=_paper(run), results=results)


def index_page(runs: Sequence[Run], earlier: Sequence[Path]) -> str:
    dated = [(page, datetime.fromtimestamp(page.stat().st_mtime).astimezone()) for page in earlier]
    papers = [_paper(run) for run in runs]
    return _TEMPLATES.get_template("index.html").render(papers=papers, earlier=dated)


def _paper(run: Run) -> _Paper:
    folder = run.notebook.path.parent
    highlight = Highlight2HTML(pygments_lexer="python")
    body: list[Piece] = []
    headline: list[Piece] = []
    for cell in run.document.cells:
        if cell.cell_type == "markdown":
            body.append(Piece("prose", markdown(cell.source, folder, cell.get("attachments"))))
        elif has_tag(cell, INJECTED_TAG):
            lines = [
                s for s in cell.source.split("\n") if not s.startswith(f"{RESULTS_PARAMETER} =")
            ]
            if lines:
                body.append(Piece("code", highlight("\n".join(["# Set for this run", *lines]))))
        elif cell.cell_type == "code" and cell.source:
            shown = outputs(cell, folder)
            body += [Piece("code", highlight(cell.source)), *shown]
            if has_tag(cell, HEADLINE_TAG):
                headline += [piece for piece in shown if piece.kind not in ("warnings", "error")]
    title, question = _take_opening(body)
    charts = [piece for piece in body if piece.kind == "chart"]
    return _Paper(run, title or run.notebook.name, question, body, headline or charts)


def _take_opening(body: list[Piece]) -> tuple[str, str]:
    """Cut the title and the paragraph under it out of the first prose, and return them."""
    for place, piece in enumerate(body):
        if piece.kind == "prose":
            opening = re.match(r"\s*<h1[^>]*>(.*?)</h1>\s*(?:<p>(.*?)</p>)?", piece.html, re.DOTALL)
            if opening:
                body[place] = Piece("prose", piece.html[opening.end() :])
                return jinja2.filters.do_striptags(opening[1]), opening[2] or ""
            break
    return "", ""
