"""What `wb.mx.check` and `wb.mx.check_quantizer` return."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ParamSpec, TypeVar

import torch

from workbench.charts.error_map import draw_error_map, pooled
from workbench.charts.pictured import Pictured
from workbench.notebook_host import Remark, one_check, tell_report
from workbench.verdict import Flag, Status, Verdict

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAP_CELLS = 256
_Arguments = ParamSpec("_Arguments")
_Report = TypeVar("_Report", bound="Report")


@dataclass(frozen=True, repr=False, eq=False)
class Report(Pictured):
    """The verdict on one GEMM output. It is true when `ok`, so `assert report, report` works."""

    ok: bool
    cause: str | None
    """The mistake that reproduces the output, "unknown" or "inconclusive". It is None when ok."""
    message: str
    error: float
    """The worst error over its tolerance, so 1 is the limit."""
    bad_share: float
    worst: tuple[int, ...] | None
    """The index of the worst element, or None where all are the exact result, rounded."""
    errors: torch.Tensor
    """The error map: each element's error over its tolerance, on the CPU."""
    doubts: tuple[Flag, ...] = ()
    """The reasons why a pass proves little. The message ends with them."""

    @property
    def verdict(self) -> Verdict:
        """An experiment reads this when the report comes from its `check=`."""
        if self.ok:
            return Verdict(error=self.error, flags=self.doubts)
        return Verdict(Status.WRONG, self.message, error=self.error, errors=self.errors)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self.message

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """The error map, with batches one below another. A cell shows its worst element."""
        from workbench.charts import style

        alone = ax is None
        ax = style.axes(ax, (6.4, 5.2))
        verdict = "Passed" if self.ok else f"Failed: {self.cause}"
        share = f"{percent(self.bad_share)} out of tolerance; grey is within"
        style.set_title(ax, verdict, self.message.partition(": ")[2] if alone else share)
        if self.errors.numel():
            draw_error_map(ax, pooled(self.errors, _MAP_CELLS), self.errors.shape)
        return ax


@dataclass(frozen=True, repr=False, eq=False)
class QuantizerReport(Report):
    """The verdict on one quantized tensor. In its error map, a right element has 0."""

    recipes: tuple[str, ...] = ()
    """Each `scale_rule` of `quantize` that gives its scales, the commonest first."""

    @property
    def recipe(self) -> str | None:
        return self.recipes[0] if self.recipes else None


def counted(judge: Callable[_Arguments, _Report]) -> Callable[_Arguments, _Report]:
    """Make each verdict of `judge` count in `workbench report`, under the name of its cause."""

    @functools.wraps(judge)
    def judge_and_tell(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Report:
        with one_check():
            report = judge(*args, **kwargs)
        cause = report.cause or ""
        failures = [Remark(cause, report.message.removeprefix(f"{cause}: "))] * (not report.ok)
        doubts = [Remark(cause, flag.text, flag.kind) for flag in report.doubts]
        tell_report(f"mx.{judge.__name__}", checks=1, failures=failures, doubts=doubts)
        return report

    return judge_and_tell


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"
