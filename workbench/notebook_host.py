"""The notebook that this code runs in, if any: its progress bar, and the report that runs it."""

import ast
import itertools
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

LEDGER_VARIABLE = "WORKBENCH_REPORT_LEDGER"
"""It names the file to which a report's notebook adds a line for each check."""
NARROW_CHART = "application/vnd.kernel-workbench.narrow-png"
COLOUR_SCALE = "application/vnd.kernel-workbench.colour-scale"
"""A chart that has this shades by a scale of colours, which a dark page must not invert."""

_is_inside_a_check = ContextVar("is_inside_a_check", default=False)
_blocks: dict[int, tuple[object, Callable[[bool], bool]]] = {}


class Remark(NamedTuple):
    """A failure or a doubt. A cell's tag `planted:SUBJECT` says that it is meant."""

    subject: str
    text: str
    kind: str = ""


def shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def in_notebook() -> bool:
    return hasattr(shell(), "kernel")


def has_ledger() -> bool:
    """True in a report's notebook, and in any process that it starts, until the notebook ends."""
    return Path(os.environ.get(LEDGER_VARIABLE, "")).is_file()


def in_report() -> bool:
    return has_ledger() and in_notebook()


@contextmanager
def one_check() -> Iterator[None]:
    """Checks in this block are steps of a larger one, which alone speaks to the reader."""
    token = _is_inside_a_check.set(True)
    try:
        yield
    finally:
        _is_inside_a_check.reset(token)


def is_inside_a_check() -> bool:
    return _is_inside_a_check.get()


def tell_report(
    source: str, *, checks: int = 0, failures: Iterable[Remark] = (), doubts: Iterable[Remark] = ()
) -> None:
    """Write to the report's ledger, which neither `%%capture` nor a later crash can lose."""
    if has_ledger() and not is_inside_a_check():
        entry = {"source": source, "checks": checks, "failures": [*failures], "doubts": [*doubts]}
        with Path(os.environ[LEDGER_VARIABLE]).open("ab", buffering=0) as ledger:
            ledger.write(f"{json.dumps(entry)}\n".encode())


def show_after_cell(block: object, has_news: Callable[[bool], bool]) -> None:
    """Show what a `with` block made, once its cell has ended, if `has_news(ends_the_cell)`."""
    if not _blocks:
        shell().events.register("post_run_cell", _show_blocks)
    _blocks.pop(id(block), None)
    _blocks[id(block)] = block, has_news


def _show_blocks(result: Any) -> None:
    from IPython.display import display

    shell().events.unregister("post_run_cell", _show_blocks)
    blocks = list(_blocks.values())
    _blocks.clear()
    try:
        last = ast.parse(shell().transform_cell(result.info.raw_cell)).body[-1:]
    except SyntaxError:
        last = []
    ends_in_a_block = result.success and any(isinstance(each, ast.With) for each in last)
    for block, has_news in blocks:
        if has_news(ends_in_a_block and block is blocks[-1][0]):
            display(block)


def keep_in_notebook(name: str, value: object) -> str:
    """Give the notebook a new variable, and return its name: `name`, or that with a number."""
    names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    free = next(each for each in names if each not in shell().user_ns)
    shell().user_ns[free] = value
    return free


def name_of(function: object) -> str:
    """The name by which its author knows a function, or a `partial` of one."""
    name = str(getattr(getattr(function, "func", function), "__name__", ""))
    return name if name.isidentifier() else "the function"


def progress_bar(shown: bool | None, **options: Any) -> "tqdm[Any]":
    if not in_notebook():
        return tqdm(leave=False, disable=None if shown is None else not shown, **options)
    return _CellBar(
        leave=False, disable=shown is False, ncols=80, mininterval=0, miniters=1, **options
    )


class _CellBar(tqdm):  # type: ignore[type-arg]
    """Plain text that is updated in place. A closed widget shows as an error after a reload."""

    _handle: Any = None

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        from IPython.display import display

        data = {"text/plain": str(self) if msg is None else msg}
        if self._handle is None:
            self._handle = display(data, raw=True, display_id=True)
        else:
            self._handle.update(data, raw=True)
        return False  # Or tqdm would go on to write to stderr.

    def close(self) -> None:
        if not self.disable:
            self.display("")
            self.disable = True
            self._decr_instances(self)  # type: ignore[attr-defined]
