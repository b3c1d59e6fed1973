"""Lay out the report's pages: one for each notebook, and the front page."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from html import escape
from pathlib import Path

import jinja2

import workbench
from workbench.reporting.execution import Run
from workbench.reporting.folder import Files
from workbench.reporting.notebook import INJECTED_TAG, RESULTS_PARAMETER, cell_numbers, has_tag
from workbench.reporting.outputs import Piece, listing, markdown, outputs
from workbench.reporting.summary import Tally
from workbench.reporting.tables import explained_columns

HEADLINE_TAG, ANSWER_TAG = "headline", "answer"
_FIGURE = re.compile(r"\d+(?:[.,]\d+)*")
_STORE_MANIFEST = "experiment.json"  # Importing its module would import torch.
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
    answer: list[Piece]
    body: list[Piece]
    headline: list[Piece]


def notebook_page(run: Run, files: Files) -> str:
    stored = sorted(path.parent for path in files.results.rglob(_STORE_MANIFEST))
    results = [path.relative_to(files.page.parent).as_posix() for path in stored]
    return _TEMPLATES.get_template("notebook.html").render(paper=_paper(run), results=results)


def index_page(runs: Sequence[Run], earlier: Mapping[Path, Tally | None]) -> str:
    dated = [
        (page, datetime.fromtimestamp(page.stat().st_mtime).astimezone(), tally)
        for page, tally in earlier.items()
    ]
    return _TEMPLATES.get_template("index.html").render(
        papers=[_paper(run) for run in runs],
        total=Tally.total(run.tally for run in runs),
        earlier=dated,
        earlier_wrong=sum(bool(x and x.is_wrong) for x in earlier.values()),
        earlier_doubtful=sum(x is None or bool(x.doubts) for x in earlier.values()),
    )


def _paper(run: Run) -> _Paper:
    folder, numbers = run.notebook.path.parent, cell_numbers(run.document)
    answer: list[Piece] = []
    body: list[Piece] = []
    headline: list[Piece] = []
    for index, cell in enumerate(run.document.cells):
        start, has_failed = len(body), run.failure and index == run.last_cell
        if has_failed:
            body.append(Piece("mark", f'<p id="stopped">Cell In[{numbers[index]}] failed</p>'))
        if cell.cell_type == "markdown":
            body.append(Piece("prose", markdown(cell.source, folder, cell.get("attachments"))))
        elif has_tag(cell, INJECTED_TAG):
            lines = [
                s for s in cell.source.split("\n") if not s.startswith(f"{RESULTS_PARAMETER} =")
            ]
            if lines:
                body.append(listing("\n".join(["# Set for this run", *lines]), numbers[index]))
        elif cell.cell_type == "code" and cell.source.strip():
            shown = outputs(cell, folder)
            body += [listing(cell.source, numbers.get(index)), *shown]
            results = [piece for piece in shown if piece.kind not in ("warnings", "error")]
            if has_tag(cell, ANSWER_TAG):
                answer += results
            elif has_tag(cell, HEADLINE_TAG):
                headline += results
        if has_failed:
            body.append(Piece("mark", "<p>Nothing below this line was run</p>"))
        elif run.failure and index > run.last_cell:
            body[start:] = [piece._replace(was_run=False) for piece in body[start:]]
    title, question = _take_opening(body)
    headline = [piece for piece in headline if not _repeats(piece, answer)]
    charts = [piece for piece in body if piece.kind == "chart" and piece not in answer]
    body = _with_columns_explained(body)
    return _Paper(run, title or run.notebook.name, question, answer, body, headline or charts)


def _repeats(piece: Piece, answer: list[Piece]) -> bool:
    """True for a sentence whose figures are all in the answer, which the index has just shown."""
    if piece.kind != "finding":
        return False
    own, *given = ({*_FIGURE.findall(_text(each.html))} for each in (piece, *answer))
    return bool(own) and own <= set().union(*given)


def _with_columns_explained(body: list[Piece]) -> list[Piece]:
    """Say what a column means under the first table that has it."""
    pieces: list[Piece] = []
    known: dict[str, str] = {}
    for piece in body:
        pieces.append(piece)
        if new := {x: text for x, text in explained_columns(piece.html).items() if x not in known}:
            lines = (f"<code>{escape(x)}</code> is {escape(text)}." for x, text in new.items())
            pieces.append(piece._replace(kind="note", html=" ".join(lines)))
            known |= new
    return pieces


def _text(html: str) -> str:
    return jinja2.filters.do_striptags(html)


def _take_opening(body: list[Piece]) -> tuple[str, str]:
    """Cut the first heading and the paragraph under it out of the prose, and return them."""
    for place, piece in enumerate(body):
        if piece.kind == "prose" and (opening := _OPENING.search(piece.html)):
            body[place] = piece._replace(html=_OPENING.sub("", piece.html, count=1))
            return _text(opening["title"]), opening["question"] or ""
    return "", ""
