"""Write a table as HTML, Markdown, CSV or plain text. Users' names stay text in each."""

import html
import math
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pandas as pd

_ROWS_SHOWN = 60


def duration(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size * 0.9995:
            return f"{_figures(seconds / size)} {unit}"
    return f"{_figures(seconds / 1e-9)} ns"


def _figures(value: float) -> str:
    return f"{value:,.0f}" if 99.95 <= abs(value) < 1e9 else f"{value:#.3g}"


def _count(value: float) -> str:
    return f"{value:,.0f}" if value.is_integer() and abs(value) < 1e15 else _figures(value)


_FORMATS: dict[str, Callable[[float], str]] = {
    **dict.fromkeys(("seconds", "old_seconds", "new_seconds", "host_seconds"), duration),
    **dict.fromkeys(("speedup", "low", "high"), lambda ratio: f"{_figures(ratio)}×"),
    "roof_fraction": lambda share: f"{share:.{int(share < 0.1)}%}",
    "error": "{:.2g}".format,
}


def for_reading(frame: pd.DataFrame, keys: Iterable[str]) -> pd.DataFrame:
    """Every cell as text, numbers rounded and with units, and empty columns left out."""

    def cell(column: str, value: Any) -> str:
        if column in keys:
            return str(value)
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return ""
        if isinstance(value, float):
            return _FORMATS.get(column, _count)(value)
        return str(value)

    texts = {name: [cell(str(name), value) for value in frame[name].tolist()] for name in frame}
    return pd.DataFrame({name: cells for name, cells in texts.items() if any(cells)}, dtype=object)


def as_text(table: pd.DataFrame, lines: Iterable[str], *, rows: int | None = _ROWS_SHOWN) -> str:
    shown = table if rows is None else table.head(rows)
    columns = []
    for name in shown:
        cells = [_one_line(cell) for cell in (str(name), *shown[name])]
        width = max(map(len, cells))
        numeric = all(cell[:1].isdigit() for cell in cells[1:] if cell) and width < 16
        columns.append([cell.rjust(width) if numeric else cell.ljust(width) for cell in cells])
    body = ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
    return "\n".join([*map(_one_line, lines), *body, *_remainder(table, shown)])


def _one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f]+", " ", text)


def as_html(table: pd.DataFrame, lines: Iterable[str]) -> str:
    shown = table.head(_ROWS_SHOWN)
    head = "".join(f'<th style="text-align:left">{html.escape(str(name))}</th>' for name in shown)
    style = "text-align:left;white-space:pre-wrap;max-width:40em"
    body = "".join(
        "<tr>" + "".join(f'<td style="{style}">{html.escape(cell)}</td>' for cell in row) + "</tr>"
        for row in shown.itertuples(index=False)
    )
    before, after = ("<br>".join(map(html.escape, x)) for x in (lines, _remainder(table, shown)))
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p>{before}</p><table class="dataframe">'
        f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table><p>{after}</p></div>"
    )


def _remainder(table: pd.DataFrame, shown: pd.DataFrame) -> list[str]:
    hidden = len(table) - len(shown)
    return [f"… and {hidden:,} more rows, in .frame"] if hidden else []


def as_markdown(table: pd.DataFrame, lines: Iterable[str]) -> str:
    rows = [map(_markdown_text, row) for row in (list(table.columns), *table.to_numpy().tolist())]
    head, *body = (f"| {' | '.join(row)} |" for row in rows)
    grid = [head, "|" + "---|" * len(table.columns), *body] if body else []
    return "\n\n".join([*map(_markdown_text, lines), "\n".join(grid)]) + "\n"


def _markdown_text(text: str) -> str:
    # An underscore inside a word is no emphasis, and reads better bare.
    marks = r"[\\`*\[\]|$~#@!]|(?<![^\W_])_|_(?![^\W_])|^[-+=](?=\s)"
    return html.escape(re.sub(marks, r"\\\g<0>", _one_line(text).strip()), quote=False)


def as_csv(frame: pd.DataFrame, path: str | os.PathLike[str] | None) -> str:
    """The table as CSV, also written to `path` if there is one."""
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
