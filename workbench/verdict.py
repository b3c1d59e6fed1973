"""The one result of checking a kernel. It stays typed until someone reads it.

The gate and `wb.mx.check` make a `Verdict`. Rows, the tuner and the report decide by its `status`,
its `cause` and the kinds of its findings and flags, and never by the text of its message.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import TYPE_CHECKING, NamedTuple

from workbench.emulator.findings import Finding, Findings
from workbench.figures import clauses

if TYPE_CHECKING:
    import torch


class Status(StrEnum):
    """These values are stored, so they never change."""

    OK = "ok"
    WRONG = "wrong"
    ERROR = "error"
    CRASHED = "crashed"
    TIMEOUT = "timeout"
    SKIPPED = "skipped"
    UNTIMED = "untimed"

    @property
    def passed(self) -> bool:
        return self in (Status.OK, Status.UNTIMED)

    @property
    def failed(self) -> bool:
        return not self.passed and self is not Status.SKIPPED


class Cause(StrEnum):
    """What lies behind a status, where a program must act on it. These values are stored too."""

    SET_UP = "set_up"
    """The case's inputs or reference failed, so no variant is to blame."""
    CANNOT_LAUNCH = "cannot_launch"
    """The kernel needs more threads, registers or shared memory than its GPU has."""
    BAD_CALL = "bad_call"
    """The function does not accept the arguments that it was given."""
    EMULATED = "emulated"
    """The variant is untimed because it ran in the emulator."""


class FlagKind(StrEnum):
    """These values are stored, so they never change."""

    WEAK_GATE = "weak_gate"
    UNCHECKED = "unchecked"
    """A check that belongs to the verdict could not be made."""
    CHECK_REMARK = "check_remark"
    """A `check=` function passed the output, but has a doubt of its own."""
    OVERWRITES_INPUT = "overwrites_input"
    OTHER_DTYPE = "other_dtype"
    BROKEN_EXPECTATION = "broken_expectation"
    UNCHECKED_EXPECTATION = "unchecked_expectation"
    NOT_INSPECTED = "not_inspected"
    SAME_CODE = "same_code"
    OTHER_THREADS = "other_threads"
    BUSY_MACHINE = "busy_machine"
    LAUNCH_BOUND = "launch_bound"
    ABOVE_ROOF = "above_roof"
    NO_ROOF = "no_roof"
    FINDING = "finding"
    LEFT_A_THREAD = "left_a_thread"
    RAN_EAGERLY = "ran_eagerly"
    RECOMPILES = "recompiles"
    BUSY_CEILINGS = "busy_ceilings"
    OTHER = "other"


class Flag(NamedTuple):
    """A reason to doubt a result that passed."""

    kind: FlagKind
    text: str

    @property
    def casts_doubt_on_speed(self) -> bool:
        return self.kind not in (FlagKind.NOT_INSPECTED, FlagKind.NO_ROOF, FlagKind.BUSY_CEILINGS)


@dataclass(frozen=True)
class Verdict:
    """Whether a kernel is right, why not, and what remains in doubt."""

    status: Status = Status.OK
    reason: str = ""
    """Why the status is not `ok`. It is empty where the findings say it all."""
    cause: Cause | None = None
    error: float = math.nan
    """The worst error over its tolerance, so 1 is the limit."""
    abs_error: float = math.nan
    findings: tuple[Finding, ...] = ()
    """The emulator's errors and warnings."""
    flags: tuple[Flag, ...] = ()
    errors: torch.Tensor | None = field(default=None, compare=False, repr=False)
    """For a wrong output, each element's error over its tolerance."""

    @property
    def ok(self) -> bool:
        return self.status.passed

    @property
    def doubts(self) -> list[Flag]:
        """The flags, and one for each warning of the emulator's. The machine's come last."""
        warnings = Findings(self.findings).warnings
        doubts = [*self.flags, *(Flag(FlagKind.FINDING, repr(finding)) for finding in warnings)]
        of_the_machine = (FlagKind.BUSY_MACHINE, FlagKind.OTHER_THREADS)
        return sorted(doubts, key=lambda flag: flag.kind in of_the_machine)

    @property
    def explanation(self) -> str:
        """The reason in words, without the doubts."""
        return self.reason or "\n".join(map(repr, Findings(self.findings).errors))

    @property
    def message(self) -> str:
        return clauses((self.explanation, *(flag.text for flag in self.doubts)))

    def flagged(self, kind: FlagKind, text: str) -> Verdict:
        return replace(self, flags=tuple(dict.fromkeys((*self.flags, Flag(kind, text)))))

    def with_findings(self, findings: Iterable[Finding]) -> Verdict:
        """Add the findings that are new. An error among them makes the verdict `wrong`."""
        known = {finding.identity for finding in self.findings}
        new = Findings()
        for finding in findings:
            if finding.identity not in known:
                new.add(finding)
        verdict = replace(self, findings=(*self.findings, *new))
        if not new.errors:
            return verdict
        is_too_large = any(finding.kind == Cause.CANNOT_LAUNCH for finding in new)
        cause = Cause.CANNOT_LAUNCH if is_too_large else None
        return replace(verdict, status=Status.WRONG, reason="", cause=cause)

    def then(self, later: Verdict) -> Verdict:
        """Combine this verdict with a later one. A failure decides, and no doubt is dropped."""
        decisive = later if self.ok and not later.ok else self
        findings = {finding.identity: finding for finding in later.findings + self.findings}
        order = dict.fromkeys(finding.identity for finding in self.findings + later.findings)
        flags = tuple(dict.fromkeys(self.flags + later.flags))
        return replace(decisive, findings=tuple(findings[key] for key in order), flags=flags)


def wrong(reason: str) -> Verdict:
    """The verdict on a mistake that has no size, such as a wrong shape."""
    return Verdict(Status.WRONG, reason, error=math.inf, abs_error=math.inf)
