"""`wb.assert_matches` is an experiment of one case with no timing, for a unit test."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from workbench.emulator.emulation import suspended
from workbench.experiment import operands, torch_settings
from workbench.experiment.definition import Definition, Function, Options, Variant, checked_backward
from workbench.experiment.errors import explain
from workbench.experiment.harness import Candidate, Harness, SetUpError
from workbench.experiment.records import Row
from workbench.notebook_host import Remark, name_of, one_check, tell_report
from workbench.verdict import Flag, FlagKind, Verdict

_Amount = float | Mapping[Any, float] | None


def assert_matches(
    function: Function | Variant,
    reference: Function,
    *inputs: Any,
    target: str | None = None,
    configs: str | None = None,
    rtol: _Amount = None,
    atol: _Amount = None,
    precision: str | torch.dtype | None = None,
    backward: bool | Sequence[str] = False,
    waive: str | Iterable[str] = (),
    overwrites: bool | str | int | Iterable[str | int] = False,
    allow_weak_gate: bool = False,
) -> None:
    """Raise an AssertionError unless `function(*inputs)` passes the gate, twice. Nothing is timed.

    With a `target`, both functions run as under `wb.emulate`, with the inputs on that GPU. The
    other keywords are those of `Experiment` and `Variant`. The inputs stay as they are. Each flag,
    and each warning of the emulator's, is shown as a Python warning.
    """
    __tracebackhide__ = True
    definition, variant = defined(
        function,
        reference,
        target=target,
        configs=configs,
        rtol=rtol,
        atol=atol,
        precision=precision,
        backward=backward,
        waive=waive,
        overwrites=overwrites,
    )
    name = name_of(variant.function)
    try:
        with one_check(), suspended(), torch_settings.restored():
            verdict, launches, _ = judged(definition, variant, inputs)
        doubts = require_pass(verdict, allow_weak_gate)
        if target and not launches:
            doubts.append(Flag(FlagKind.UNCHECKED, f"it launched no Triton kernel on {target}"))
    except Exception as error:  # It counts in a report even if the caller catches it.
        reason = str(error) if isinstance(error, AssertionError) else explain(error)
        tell_report("assert_matches", checks=1, failures=[Remark(name, reason)])
        raise
    tell_report("assert_matches", checks=1, doubts=[Remark(name, x.text, x.kind) for x in doubts])
    for flag in doubts:
        warnings.warn(flag.text, stacklevel=2)


def defined(
    function: Function | Variant,
    reference: Function,
    *,
    target: str | None = None,
    configs: str | None = None,
    rtol: _Amount = None,
    atol: _Amount = None,
    precision: str | torch.dtype | None = None,
    backward: bool | Sequence[str] = False,
    waive: str | Iterable[str] = (),
    overwrites: bool | str | int | Iterable[str | int] = False,
) -> tuple[Definition, Variant]:
    """Check the arguments of `assert_matches`."""
    variant = function
    if not isinstance(variant, Variant):
        variant = Variant(variant, waive=waive, precision=precision, overwrites=overwrites)
    elif precision or waive or overwrites is not False:
        raise ValueError("function is a Variant; give it precision=, waive= and overwrites=.")
    if variant.expect or variant.skip:
        raise ValueError("function has expect= or skip=, which only a wb.Experiment looks at.")
    if callable(rtol) or callable(atol):
        raise TypeError("There is no case for rtol or atol to depend on; pass numbers.")
    if not callable(reference):
        raise TypeError(f"reference is of type {type(reference).__name__}; pass a function.")
    definition = Definition(
        tuple,
        {},
        reference,
        rtol=rtol,
        atol=atol,
        target=target,
        configs=configs,
        backward=checked_backward(backward),
    ).inheriting()
    return definition, variant


class Judged(NamedTuple):
    verdict: Verdict
    launches: list[Any]
    """The emulator's records of the first call."""
    written: list[str]
    """The inputs that it has changed, if it is right."""


def judged(
    definition: Definition, variant: Variant, inputs: operands.Arguments, *, recheck: bool = True
) -> Judged:
    """Run an experiment of one case, with no timing. The user's exceptions are let through."""
    with definition.running():
        copies = operands.private_copy(inputs)
    try:
        harness = Harness(replace(definition, inputs=lambda: copies), {}, Options())
    except SetUpError as error:
        raise error.__cause__ or error from None
    candidate = Candidate(variant, Row("{}", "function"), raises=True)
    launches = harness.judge(candidate).observation.launches
    written = candidate.state.changed if candidate.state else []
    harness.recheck([candidate] * recheck)
    return Judged(candidate.row.verdict, launches, written)


def require_pass(verdict: Verdict, allow_weak_gate: bool) -> list[Flag]:
    """Raise an AssertionError unless the verdict is a pass, and return its doubts."""
    __tracebackhide__ = True
    if not verdict.ok:
        raise AssertionError("\n".join([verdict.explanation, *(x.text for x in verdict.doubts)]))
    doubts = [x for x in verdict.doubts if not (allow_weak_gate and x.kind is FlagKind.WEAK_GATE)]
    for flag in doubts:
        if flag.kind is FlagKind.WEAK_GATE:
            raise AssertionError(f"{flag.text}; choose other inputs, or pass allow_weak_gate=True.")
        if flag.kind is FlagKind.LEFT_A_THREAD:
            raise AssertionError(flag.text)
    return doubts
