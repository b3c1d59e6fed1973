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
_OPENING = re.compile(
    r"<h([1-6])[^>]*>(?P<title>.*?)</h\1>\s*(?:<p>(?P<question>.*?)</p>)?", re.DOTALL
)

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
    number = 0
    for cell in run.document.cells:
        number += not has_tag(cell, INJECTED_TAG)
        start, is_last = len(body), number == run.last_cell and not has_tag(cell, INJECTED_TAG)
        if run.failure and is_last:
            body.append(Piece("mark", f'<p id="stopped">Cell {number} failed</p>'))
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
        if run.failure and is_last:
            body.append(Piece("mark", "<p>Nothing below this line was run</p>"))
        elif run.failure and number > run.last_cell:
            body[start:] = [piece._replace(was_run=False) for piece in body[start:]]
    title, question = _take_opening(body)
    charts = [piece for piece in body if piece.kind == "chart"]
    return _Paper(run, title or run.notebook.name, question, body, headline or charts)


def _take_opening(body: list[Piece]) -> tuple[str, str]:
    """Cut the first heading and the paragraph under it out of the prose, and return them."""
    for place, piece in enumerate(body):
        if piece.kind == "prose" and (opening := _OPENING.search(piece.html)):
            body[place] = piece._replace(html=_OPENING.sub("", piece.html, count=1))
            return jinja2.filters.do_striptags(opening["title"]), opening["question"] or ""
    return "", ""
