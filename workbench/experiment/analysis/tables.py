"""Write a table as HTML, Markdown, CSV or plain text. Users' names stay text in each."""

import html
import math
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.figures import clauses, figure, times

_ROWS_SHOWN = 60
_REMARKS = ("message", "note")
_MEANINGS = {
    "error": "the worst error over its tolerance, so 1 is the limit",
    "roof_fraction": "the share of the machine's limit that was reached; roof names that limit",
    "least_us": "the least time in µs that the GPU's datasheet allows, and no measurement",
    "bound_by": "what sets that time; waves means the busiest multiprocessor",
    "slowdown": "a configuration's time over the winner's",
}
# Inline, and with no colour of text, so that a light and a dark theme both take them.
_FAILED = "background:rgba(213,94,0,0.18)"
_REMARK = "position:sticky;left:0.5em;max-width:calc(100cqw - 1.5em);white-space:pre-wrap"


def duration(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size * 0.9995:
            return f"{figure(seconds / size)} {unit}"
    return f"{figure(seconds / 1e-9)} ns"


def _count(value: float) -> str:
    return f"{value:,.0f}" if value.is_integer() and abs(value) < 1e15 else figure(value)


_FORMATS: dict[str, Callable[[float], str]] = {
    **dict.fromkeys(("seconds", "old_seconds", "new_seconds", "host_seconds"), duration),
    **dict.fromkeys(("speedup", "low", "high", "slowdown"), times),
    "roof_fraction": lambda share: f"{share:.{int(share < 0.1)}%}",
    "occupancy": lambda share: f"{share:.0%}",
    "error": lambda error: figure(error, 2) if error else "0",
}


def for_reading(frame: pd.DataFrame, keys: Iterable[str]) -> pd.DataFrame:
    """Turn every cell into text, round the numbers, add units, and drop empty columns."""

    def cell(column: str, value: Any) -> str:
        if column in keys:
            return str(value)
        if value is None or value is pd.NA or (isinstance(value, float) and math.isnan(value)):
            return ""
        if isinstance(value, float):
            return _FORMATS.get(column, _count)(value)
        return str(value)

    texts = {name: [cell(str(name), value) for value in frame[name].tolist()] for name in frame}
    return pd.DataFrame({name: cells for name, cells in texts.items() if any(cells)}, dtype=object)


def as_text(
    table: pd.DataFrame, lines: Iterable[str], *, rows: int | None = _ROWS_SHOWN, total: int = 0
) -> str:
    """If `table` holds only some rows of a frame, `total` is the number of all of them."""
    shown = table if rows is None else table.head(rows)
    columns = []
    for name in shown:
        cells = [_one_line(cell) for cell in (str(name), *shown[name])]
        width = max(map(len, cells))
        numeric = all(cell[:1].isdigit() for cell in cells[1:] if cell) and width < 16
        columns.append([cell.rjust(width) if numeric else cell.ljust(width) for cell in cells])
    body = ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
    return "\n".join([*map(_one_line, lines), *body, *_remainder(total or len(table), shown)])


def _one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f]+", " ", text)


def as_html(
    table: pd.DataFrame, lines: Iterable[str], failed: Iterable[bool], total: int = 0
) -> str:
    """A row's remark gets a line of its own, which stays in view while the columns scroll."""
    marks = dict(zip(table.index, failed, strict=True))
    shown = table.loc[sorted(sorted(table.index, key=lambda i: not marks[i])[:_ROWS_SHOWN])]
    columns = [name for name in shown.columns if name not in _REMARKS]
    head = "".join(_heading(str(name)) for name in columns)
    rows = []
    for label, row in shown.iterrows():
        remark = clauses(row.get(name, "") for name in _REMARKS)
        start = f'<tr style="{_FAILED if marks[label] else "background:none"}">'
        look = "text-align:left;white-space:nowrap" + ";border-bottom:0" * bool(remark)
        look += ";font-weight:600" * bool(marks[label])
        cells = "".join(f'<td style="{look}">{html.escape(row[name])}</td>' for name in columns)
        rows.append(f"{start}{cells}</tr>")
        if remark:
            rows.append(
                f'{start}<td colspan="{len(columns)}" style="text-align:left;padding-top:0;'
                f'max-width:none"><div class="remark" style="{_REMARK};overflow-wrap:anywhere">'
                f"{html.escape(remark)}</div></td></tr>"
            )
    before, after = (
        "<br>".join(map(html.escape, x)) for x in (lines, _remainder(total or len(table), shown))
    )
    return (
        '<div class="tex2jax_ignore mathjax_ignore" style="container-type:inline-size">'
        f'<p>{before}</p><div style="overflow-x:auto"><table class="dataframe" '
        f'style="table-layout:auto;margin-left:0"><thead><tr>{head}</tr></thead>'
        f"<tbody>{''.join(rows)}</tbody></table></div><p>{after}</p></div>"
    )


def _heading(name: str) -> str:
    title = f' title="{html.escape(_MEANINGS[name])}"' if name in _MEANINGS else ""
    return f'<th{title} style="text-align:left">{html.escape(name)}</th>'


def _remainder(total: int, shown: pd.DataFrame) -> list[str]:
    hidden = total - len(shown)
    return [f"… and {hidden:,} more rows, in .frame"] if hidden else []


def as_markdown(table: pd.DataFrame, lines: Iterable[str]) -> str:
    rows = [map(markdown_text, row) for row in (list(table.columns), *table.to_numpy().tolist())]
    head, *body = (f"| {' | '.join(row)} |" for row in rows)
    grid = [head, "|" + "---|" * len(table.columns), *body] if body else []
    return "\n\n".join([*map(markdown_text, lines), "\n".join(grid)]) + "\n"


def markdown_text(text: str) -> str:
    # An underscore inside a word is no emphasis, and reads better bare.
    marks = r"[\\`*\[\]|$~#@!]|(?<![^\W_])_|_(?![^\W_])|^[-+=](?=\s)"
    return html.escape(re.sub(marks, r"\\\g<0>", _one_line(text).strip()), quote=False)


def as_csv(frame: pd.DataFrame, path: str | os.PathLike[str] | None) -> str:
    """Return the table as CSV, and write it to `path` if there is one."""
    safe = frame.rename(columns=_spreadsheet_text)
    for name in safe.select_dtypes(exclude=["number", "bool"]):
        safe[name] = safe[name].map(_spreadsheet_text)
    text = safe.to_csv(index=False, lineterminator="\r\n")
    if path is not None:
        file = Path(path).expanduser()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(text.encode())
    return text


def _spreadsheet_text(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe leads."""
    risky = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value)
    return f"'{value}" if risky else value
