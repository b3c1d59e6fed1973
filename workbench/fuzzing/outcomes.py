"""What came of one input. It holds only plain values, since a worker sends it."""

import dis
import re
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Literal

from workbench.emulator import Finding, Findings
from workbench.verdict import Cause, Verdict

if TYPE_CHECKING:
    from workbench.emulator.counts.coverage import Way
    from workbench.emulator.counts.record import Record

Status = Literal["ok", "wrong", "error", "refused"]
_LIBRARIES = ("torch", "triton", "numpy", "numba")
_OURS = tuple(f"workbench.{x}" for x in ("emulator", "experiment", "fuzzing", "triton_support"))


@dataclass(frozen=True)
class Outcome:
    status: Status
    message: str = ""
    symptom: str = ""
    """Failures of one cause share it."""
    findings: tuple[Finding, ...] = ()
    ways: frozenset["Way"] = frozenset()
    integers: frozenset[tuple[str, int]] = frozenset()
    """The kernels' integer arguments, by name."""
    written: frozenset[str] = field(default=frozenset())
    """The inputs that the function has changed."""

    @property
    def failed(self) -> bool:
        return self.status in ("wrong", "error")

    @property
    def lines(self) -> set[tuple[str, int]]:
        return {(each.file, each.line) for each in Findings(self.findings).errors}

    def after(self, launches: Iterable["Record"]) -> "Outcome":
        records = list(launches)
        return replace(
            self,
            ways=frozenset(way for record in records for way in record.ways),
            integers=frozenset(pair for record in records for pair in record.integers.items()),
        )


def of_verdict(verdict: Verdict) -> Outcome:
    errors = Findings(verdict.findings).errors
    if verdict.ok:
        return Outcome("ok", findings=verdict.findings)
    if verdict.cause is Cause.CANNOT_LAUNCH:  # A card raises, so it is no silent failure.
        reason = next(x for x in errors if x.kind == Cause.CANNOT_LAUNCH)
        return Outcome("error", repr(reason), _without_numbers(reason.message), verdict.findings)
    overflows = any(each.kind == "int32_overflow" for each in errors)
    symptom = "overflow" if overflows else "finding" if errors else "values"
    return Outcome("wrong", verdict.explanation, symptom, verdict.findings)


def of_exception(error: BaseException) -> Outcome:
    root = error
    while root.__cause__ and type(root).__module__.startswith(("triton", "workbench")):
        root = root.__cause__  # Triton wraps an error in one for each call that led to it.
    text = str(getattr(root, "error_message", None) or root).strip()
    message = f"{type(root).__name__}: {text.splitlines()[0]}" if text else type(root).__name__
    frames = list(traceback.walk_tb(error.__traceback__))
    users = [(frame, line) for frame, line in frames if _is_users(frame)]
    if users:
        frame, line = users[-1]
        message += f" (in {frame.f_code.co_name}, line {line})"
    if type(root).__name__ == "CompileTimeAssertionFailure" or _says_no(error):
        return Outcome("refused", message)
    return Outcome("error", message, _without_numbers(message))


def _is_users(frame: FrameType) -> bool:
    if (name := frame.f_globals.get("__name__")) is None:  # Numba makes one up for a `raise`.
        return "numba" not in Path(frame.f_code.co_filename).parts
    return name.partition(".")[0] not in _LIBRARIES and not name.startswith(_OURS)


def _says_no(error: BaseException) -> bool:
    """Whether the user's `raise` or `assert` made it. NumPy's own errors are ValueErrors too."""
    step = error.__traceback__
    while step and step.tb_next and not _is_torch_check(step.tb_next.tb_frame):
        step = step.tb_next
    if step is None or not _is_users(step.tb_frame):
        return False
    if step.tb_next or not step.tb_frame.f_globals or isinstance(error, NotImplementedError):
        return True
    return dis.opname[step.tb_frame.f_code.co_code[step.tb_lasti]] == "RAISE_VARARGS"


def _is_torch_check(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "torch" and frame.f_code.co_name.startswith("_check")


def _without_numbers(text: str) -> str:
    return re.sub(r"-?\d[\d,]*", "", text)
