"""`wb.assert_matches` is an experiment of one case with no timing, for a unit test."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from workbench.emulator.emulation import current_target, suspended
from workbench.experiment import operands, torch_settings
from workbench.experiment.definition import Definition, Function, Options, Variant, checked_backward
from workbench.experiment.harness import Candidate, Harness, SetUpError
from workbench.experiment.records import Row
from workbench.verdict import FlagKind, Verdict, wrong

_Amount = float | Mapping[Any, float] | None


def assert_matches(
    function: Function | Variant,
    reference: Function,
    *inputs: Any,
    target: str | None = None,
    rtol: _Amount = None,
    atol: _Amount = None,
    precision: str | torch.dtype | None = None,
    backward: bool | Sequence[str] = False,
    waive: str | Iterable[str] = (),
    allow_weak_gate: bool = False,
) -> None:
    """Raise an AssertionError unless `function(*inputs)` passes the gate, twice. Nothing is timed.

    With a `target`, both functions run as under `wb.emulate`, with the inputs on that GPU. The
    other keywords are those of `Experiment` and `Variant`. The inputs stay as they are.
    """
    __tracebackhide__ = True
    variant = function
    if not isinstance(variant, Variant):
        variant = Variant(variant, waive=waive, precision=precision)
    elif precision or waive:
        raise ValueError("function is a Variant; give it the precision= and waive= instead.")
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
        target=target or current_target(),
        backward=checked_backward(backward),
    )
    with suspended(), torch_settings.restored():
        with definition.running():
            copies = operands.private_copy(inputs)
        if target is not None:
            from workbench.emulator.fake_cuda.placement import mark

            for array in operands.arrays(copies):
                if isinstance(array, torch.Tensor):
                    mark(array, "device")
        verdict = _verdict(replace(definition, inputs=lambda: copies), variant)
    if not verdict.ok:
        raise AssertionError("\n".join([verdict.explanation, *(x.text for x in verdict.doubts)]))
    for flag in verdict.doubts:
        if flag.kind is FlagKind.WEAK_GATE and not allow_weak_gate:
            raise AssertionError(f"{flag.text}; choose other inputs, or pass allow_weak_gate=True.")
        if flag.kind is FlagKind.LEFT_A_THREAD:
            raise AssertionError(flag.text)


def _verdict(definition: Definition, variant: Variant) -> Verdict:
    """Run an experiment of one case, with no timing. The user's exceptions are let through."""
    try:
        harness = Harness(definition, {}, Options())
    except SetUpError as error:
        raise error.__cause__ or error from None
    candidate = Candidate(variant, Row("{}", "function"), raises=True)
    output = harness.judge(candidate).output
    if candidate.is_ok and not (variant.precision or definition.rtol is not None):
        given = _floats((harness._checker.gate.inputs, harness._checker.gate.expected))
        eps = max((torch.finfo(dtype).eps for dtype in given), default=0.0)
        for dtype in (x for x in _floats(output) if torch.finfo(x).eps > max(eps, 2**-23)):
            return wrong(
                f"it returns {dtype}, which is coarser than its inputs and the reference, and so "
                f"has an easier gate; if that is meant, pass precision={dtype}."
            )
    harness.recheck([candidate])
    return candidate.row.verdict


def _floats(value: object) -> list[torch.dtype]:
    tensors = map(operands.as_tensor, filter(operands.is_numeric, operands.arrays(value)))
    return [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
