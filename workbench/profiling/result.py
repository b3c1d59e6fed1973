"""What `wb.profile` returns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

import pandas as pd

from workbench.arguments import as_integer
from workbench.profiling.advice import Advice
from workbench.profiling.source_view import Listing, wrapped

if TYPE_CHECKING:
    from matplotlib.axes import Axes

LINE_COLUMNS = (
    *("kernel", "line", "source", "op", "executed", "vector_bits", "limited_by", "sectors"),
    *("ideal_sectors", "shared_bytes", "bank_conflicts", "masked_share", "flops"),
)
BOUND_COLUMNS = ("kernel", "least_us", "limited_by")
Rows = Sequence[Mapping[str, Any]]


class Profile:
    """What each line of a function's kernels costs, and what to change."""

    def __init__(
        self,
        target: str,
        lines: Rows,
        advice: Iterable[Advice],
        listings: Sequence[Listing],
        *,
        bounds: Rows = (),
        notes: Sequence[str] = (),
        plot_access: Callable[..., Axes] | None = None,
    ) -> None:
        self.target = target
        self.lines = _frame(lines, LINE_COLUMNS)
        """A row for each operation that costs."""
        self.advice = sorted(advice, key=lambda each: -each.cost)
        """What to change, the largest cost first."""
        self.bounds = _frame(bounds, BOUND_COLUMNS)
        """A row for each launch: the least time that each resource needs, and which is largest."""
        self.notes = tuple(notes)
        """What was scaled or assumed."""
        self._listings, self._plot_access = listings, plot_access

    def plot_access(
        self, line: int, *, kernel: str | None = None, op: str | None = None, ax: Axes | None = None
    ) -> Axes:
        """Draw which lane touches which bytes and sectors, at a line that loads or stores.

        Where several accesses have that line, it is the one with the most sectors, unless `kernel`
        or `op` chooses another.
        """
        if self._plot_access is None:
            raise ValueError(
                f"plot_access draws a GPU's warps, and target = {self.target!r} has none; "
                "profile a Triton kernel for a target such as 'sm_90'."
            )
        return self._plot_access(as_integer("line", line), kernel, op, ax)

    @property
    def _heading(self) -> str:
        count = len(self.advice)
        advice = f"{count} piece{'s' * (count > 1)} of advice" if count else "no advice"
        return f"Profile for {self.target}: {advice}."

    def __repr__(self) -> str:
        lines = [self._heading, *(wrapped(note, "") for note in self.notes)]
        lines += [wrapped(repr(x), f"{i}. ", "   ") for i, x in enumerate(self.advice, start=1)]
        return "\n\n".join(["\n".join(lines), *(listing.text() for listing in self._listings)])

    def _repr_html_(self) -> str:
        notes = "".join(f"<p style='margin:.2em 0'>{escape(note)}</p>" for note in self.notes)
        advice = "".join(
            f"<li style='margin:.3em 0'><b>{each.kind}</b> in {escape(each.kernel)}, "
            f"line {each.line}: {escape(each.message)}</li>"
            for each in self.advice
        )
        return (
            "<div class='tex2jax_ignore mathjax_ignore' "
            "style='width:100%;text-align:left;overflow-wrap:anywhere'>"
            f"<p style='margin:.2em 0'><b>{escape(self._heading)}</b></p>{notes}"
            + f"<ol style='margin:.2em 0;padding-left:1.8em'>{advice}</ol>" * bool(advice)
            + "".join(listing.html() for listing in self._listings)
            + "</div>"
        )


def _frame(rows: Rows, columns: Sequence[str]) -> pd.DataFrame:
    """It always has these columns. Any others that the rows have come after them."""
    more = (name for row in rows for name in row)
    return pd.DataFrame(list(rows), columns=list(dict.fromkeys((*columns, *more))))
