"""The notebook that this code runs in, if any: its progress bar, and its report's front page."""

import os
import sys
from typing import Any

from tqdm import tqdm

REPORT_VARIABLE = "WORKBENCH_IN_REPORT"
RUN_SUMMARY = "application/vnd.kernel-workbench.news+json"
NARROW_CHART = "application/vnd.kernel-workbench.narrow-png"


def shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def in_notebook() -> bool:
    return hasattr(shell(), "kernel")


def in_report() -> bool:
    return bool(os.environ.get(REPORT_VARIABLE)) and in_notebook()


def tell_report(**news: object) -> None:
    """Leave it among the cell's outputs, unseen, for `workbench report` to sum up."""
    if in_report():
        shell().display_pub.publish({RUN_SUMMARY: news})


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
