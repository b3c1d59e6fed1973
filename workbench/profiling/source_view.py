"""A kernel's source, with what each line costs beside it, as plain text and as HTML."""

import ast
import linecache
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from itertools import pairwise
from pathlib import PurePath
from typing import NamedTuple

_TEXT_COLUMNS = 100
_CONTEXT = 2
_LONGEST_GAP = 12  # More lines than this without a remark are folded.

# No colour is opaque, so that the page's own light or dark theme shows through.
_RULE = "1px solid rgba(128,128,128,.3)"
_SLOW = "background:rgba(213,94,0,.16);box-shadow:inset 3px 0 rgb(213,94,0)"
_CODE = "font-family:var(--jp-code-font-family,monospace);white-space:pre-wrap"


class Remark(NamedTuple):
    """What stands beside a line."""

    file: str
    line: int
    text: str
    is_slow: bool = False


class _Row(NamedTuple):
    line: int | None
    """It is None where lines are left out."""
    source: str
    remarks: Sequence[Remark] = ()

    @property
    def is_slow(self) -> bool:
        return any(remark.is_slow for remark in self.remarks)


class Listing:
    """One kernel: each function that has a remark, in the order of the remarks.

    The source is read at once, since a file or a notebook's cell may change.
    """

    def __init__(self, title: str, summary: Sequence[str], remarks: Iterable[Remark]) -> None:
        self.title, self.summary = title, tuple(summary)
        by_function: dict[tuple[str, str, range], list[Remark]] = defaultdict(list)
        spans: dict[str, list[tuple[str, range]]] = {}
        for remark in remarks:
            if remark.file not in spans:
                spans[remark.file] = _functions(remark.file)
            around = [span for span in spans[remark.file] if remark.line in span[1]]
            alone = "", range(remark.line, remark.line + 1)
            name, lines = min(around, key=lambda span: len(span[1]), default=alone)
            by_function[remark.file, name, lines].append(remark)
        self._parts = [
            (_heading(name, file), list(_rows(file, lines, own)))
            for (file, name, lines), own in by_function.items()
        ]

    def text(self) -> str:
        lines = [self.title, *(wrapped(sentence, "  ") for sentence in self.summary)]
        for heading, rows in self._parts:
            lines += ["", f"  {heading}"]
            for row in rows:
                lines.append(f"{' !'[row.is_slow]}{row.line or '':>5}  {row.source}".rstrip())
                margin = " " * (8 + len(row.source) - len(row.source.lstrip()))
                lines += [wrapped(x.text, f"{margin}^ ", f"{margin}  ") for x in row.remarks]
        return "\n".join(lines)

    def html(self) -> str:
        parts = [f"<p style='margin:1em 0 .2em'><b>{escape(self.title)}</b></p>"]
        parts += [f"<p style='margin:.2em 0'>{escape(sentence)}</p>" for sentence in self.summary]
        for heading, rows in self._parts:
            parts.append(
                f"<div style='margin-top:.6em;opacity:.75;border-bottom:{_RULE}'>"
                f"{escape(heading)}</div>"
            )
            parts += map(_html_row, rows)
        return "".join(parts)


def source_of(file: str, line: int) -> str:
    return linecache.getline(file, line).strip()


def wrapped(text: str, first: str, later: str | None = None) -> str:
    later = first if later is None else later
    return textwrap.fill(
        text,
        max(_TEXT_COLUMNS, len(later) + 50),
        initial_indent=first,
        subsequent_indent=later,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _heading(function: str, file: str) -> str:
    """A notebook gives each cell a file whose name is a hash, which tells a reader nothing."""
    path = PurePath(file)
    is_a_cell = path.stem.isdigit() or path.name.startswith("<")
    return function if is_a_cell else ", ".join(filter(None, (function, path.name)))


def _functions(file: str) -> list[tuple[str, range]]:
    """Each function's name and lines."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return []
    return [
        (node.name, range(node.lineno, node.end_lineno + 1))
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef) and node.end_lineno
    ]


def _rows(file: str, lines: range, remarks: Sequence[Remark]) -> Iterator[_Row]:
    texts = {line: linecache.getline(file, line).rstrip().expandtabs(4) for line in lines}
    indent = len(texts[lines[0]]) - len(texts[lines[0]].lstrip())
    marked = sorted({lines[0] - 1, lines[-1] + 1, *(remark.line for remark in remarks)})
    folded = {
        line
        for before, after in pairwise(marked)
        if after - before > _LONGEST_GAP + 1
        for line in range(before + 1 + _CONTEXT, after - _CONTEXT)
    }
    for line, text in texts.items():
        if line not in folded:
            own = [remark for remark in remarks if remark.line == line]
            yield _Row(line, text.removeprefix(" " * indent), own)
        elif line - 1 not in folded:
            yield _Row(None, "...")


def _html_row(row: _Row) -> str:
    """The remarks stand beside the source where there is room, and else under it."""
    remarks = "".join(f"<div>{escape(remark.text)}</div>" for remark in row.remarks)
    look = _SLOW if row.is_slow else "background:rgba(128,128,128,.09)" if remarks else ""
    indent = len(row.source) - len(row.source.lstrip())
    return (
        f"<div style='display:flex;flex-wrap:wrap;font-size:.92em;margin-top:1px;{look}'>"
        f"<div style='flex:3 1 30em;min-width:0;display:flex;{_CODE}'>"
        f"<span style='flex:0 0 5ch;text-align:right;opacity:.65'>{row.line or ''} </span>"
        f"<span style='min-width:0;padding-left:{indent + 3}ch;text-indent:-2ch'>"
        f"{escape(row.source.lstrip())}</span></div>"
        f"<div style='flex:2 1 20em;min-width:0;padding-left:2em'>{remarks}</div></div>"
    )
