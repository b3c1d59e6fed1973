"""Turn prose and cell outputs into HTML that needs no script and no network."""

import base64
import io
import re
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any, Literal, NamedTuple

from matplotlib.font_manager import FontProperties
from matplotlib.mathtext import math_to_image
from nbconvert.filters.ansi import strip_ansi
from nbconvert.filters.markdown_mistune import InvalidNotebook, IPythonRenderer, MarkdownWithMath
from nbformat import NotebookNode
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from workbench.notebook_host import COLOUR_SCALE, NARROW_CHART
from workbench.reporting.tables import fitted

_WIDGET = "application/vnd.jupyter.widget-view+json"
_PROGRESS_BAR = re.compile(r"\r.*\[\d+(:\d\d)+(<[\d:?]+)?, +\S+(/s|s/\w+)")
_DEEPEST_INDENT = 16
_PLOT_REPR = re.compile(r"(array)?[(\[]*<(Axes|Figure|matplotlib\.)")


class Piece(NamedTuple):
    kind: Literal[
        "prose", "code", "chart", "finding", "table", "note", "text", "warnings", "error", "mark"
    ]
    html: str
    was_run: bool = True


class _Renderer(IPythonRenderer):
    """Draws formulas with matplotlib, since MathJax would have to be fetched."""

    def inline_math(self, body: str) -> str:
        drawing = io.BytesIO()
        formula = " ".join(body.split())
        try:
            depth = math_to_image(f"${formula}$", drawing, FontProperties(size=12), format="svg")
        except ValueError:
            return escape(f"${body}$")
        return (
            f'<img class="math" alt="{escape(formula)}" style="vertical-align:{-depth:.1f}pt" '
            f'src="{_svg_address(drawing.getvalue())}">'
        )

    def block_math(self, body: str) -> str:
        return f'<span class="formula">{self.inline_math(body)}</span>'


def markdown(source: str, folder: Path, attachments: dict[str, Any] | None = None) -> str:
    renderer = _Renderer(
        escape=False,
        embed_images=True,
        exclude_anchor_links=True,
        path=str(folder),
        attachments=attachments,
    )
    try:
        return fitted(MarkdownWithMath(renderer).render(source))
    except InvalidNotebook:  # It shows an attachment that the cell no longer has.
        return _preformatted(source)


def listing(source: str, number: int | None) -> Piece:
    """A cell's code, under its `In[...]` and with its lines numbered, as findings cite them."""
    html = highlight(source.lstrip("\n"), PythonLexer(), HtmlFormatter(nowrap=True))
    lines = "".join(map(_code_line, html.splitlines()))
    label = f'<span class="cell" id="cell-{number}">In[{number}]</span>' if number else ""
    return Piece("code", f'{label}<pre class="highlight">{lines}</pre>')


def _code_line(html: str) -> str:
    """If it wraps, its later parts hang below its indent, and do not look like an outer block."""
    code = html.lstrip(" ")
    spaces = len(html) - len(code)
    indent = f'<span class="indent">{" " * spaces}</span>' * bool(spaces)
    hang = min(spaces, _DEEPEST_INDENT) + 2
    return f'<span class="line" style="--hang:{hang}ch">{indent}{code}\n</span>'


def outputs(cell: NotebookNode, folder: Path) -> list[Piece]:
    """Return what a code cell showed, without progress bars, widgets and the reprs of plots."""
    pieces: list[Piece] = []
    for output in _joined_streams(cell.outputs):
        if output.output_type == "error":
            piece: Piece | None = Piece("error", _preformatted("\n".join(output.traceback)))
        elif output.output_type == "stream":
            piece = _stream(output.name, output.text)
        else:
            piece = _display(output.data, output.metadata, folder)
        # A figure that a cell both draws and returns arrives twice.
        if piece and not (piece.kind == "chart" and piece in pieces):
            pieces.append(piece)
        if (
            piece and piece.kind == "chart" and _WIDGET in output.data
        ):  # A widget may also carry a caption.
            caption = {kind: x for kind, x in output.data.items() if kind == "text/markdown"}
            pieces += filter(None, [_display(caption, {}, folder)])
    return pieces


def _joined_streams(cell_outputs: list[NotebookNode]) -> Iterator[NotebookNode]:
    """The kernel cuts text wherever it happens to flush; put the parts together again."""
    streams: dict[str, NotebookNode] = {}
    for output in cell_outputs:
        if output.output_type != "stream":
            yield from streams.values()
            streams = {}
            yield output
        elif output.name in streams:
            streams[output.name].text += output.text
        else:
            streams[output.name] = NotebookNode(output)
    yield from streams.values()


def _stream(name: str, text: str) -> Piece | None:
    # A carriage return overwrites the line so far.
    lines = [line.rstrip("\r") for line in text.split("\n")]
    kept = "\n".join(line.rpartition("\r")[2] for line in lines if not _PROGRESS_BAR.search(line))
    if not strip_ansi(kept).strip():
        return None
    return Piece("warnings" if name == "stderr" else "text", _preformatted(kept))


def _display(data: dict[str, Any], metadata: dict[str, Any], folder: Path) -> Piece | None:
    if "text/html" in data and "<script" not in data["text/html"].lower():
        return Piece("table", fitted(data["text/html"]))
    if "image/svg+xml" in data:
        address = _svg_address(data["image/svg+xml"].encode())
        return Piece("chart", f'<img alt="Chart" src="{address}">')
    for kind in ("image/png", "image/jpeg"):
        if kind in data:
            width = metadata.get(kind, {}).get("width")
            size = f' width="{width}" style="--width:{width}px"' if type(width) is int else ""
            address = f"data:{kind};base64,{''.join(data[kind].split())}"
            look = ' class="colour-scale"' * (COLOUR_SCALE in data)
            image = f'<img alt="Chart"{look}{size} src="{address}">'
            if NARROW_CHART in data:
                narrow = f"data:image/png;base64,{escape(data[NARROW_CHART])}"
                source = f'<source media="(max-width: 640px)" srcset="{narrow} 2x">'
                image = f"<picture>{source}{image}</picture>"
            return Piece("chart", image)
    for kind in ("text/markdown", "text/latex"):
        if kind in data:
            return Piece("finding", markdown(data[kind], folder))
    text = data.get("text/plain", "")
    if _WIDGET in data or not text or _PLOT_REPR.match(text):
        return None
    return Piece("text", _preformatted(text))


def _preformatted(text: str) -> str:
    kept = strip_ansi(text).strip("\n")
    return f"<pre>{escape(kept)}</pre>"


def _svg_address(drawing: bytes) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(drawing).decode()}"
