"""`wb.assert_matches`: the gate alone, for a unit test."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from workbench.emulator.emulation import current_target, suspended
from workbench.experiment import operands, torch_settings
from workbench.experiment.definition import Definition, Function, Variant, checked_backward
from workbench.experiment.gate.admission import LEFT_A_THREAD, Admission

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
            from workbench.emulator.stand_in.placement import mark

            for array in operands.arrays(copies):
                if isinstance(array, torch.Tensor):
                    mark(array, "device")
        failure = _failure(
            Admission(definition, copies, rtol, atol, _idle), variant, allow_weak_gate
        )
    if failure:
        raise AssertionError(failure)


def _failure(admission: Admission, variant: Variant, allow_weak_gate: bool) -> str | None:
    entrant = admission.enter(variant)
    attempt = admission.first_call(entrant)
    if not (judgement := admission.judge(entrant, attempt)).ok:
        return "\n".join([judgement.message, *map(repr, attempt.findings.warnings)])
    spots = [] if allow_weak_gate else admission.gate.blind_spots(attempt.output, variant.precision)
    if spots:
        return (
            f"weak gate: {' and '.join(spots)} would pass too; choose other inputs, or pass "
            "allow_weak_gate=True."
        )
    if not (variant.precision or admission.gate.rules.rtol is not None):
        given = _floats((admission.gate.inputs, admission.gate.expected))
        eps = max((torch.finfo(dtype).eps for dtype in given), default=0.0)
        for dtype in (x for x in _floats(attempt.output) if torch.finfo(x).eps > max(eps, 2**-23)):
            return (
                f"it returns {dtype}, which is coarser than its inputs and the reference, and so "
                f"has an easier gate; if that is meant, pass precision={dtype}."
            )
    admission.overwritten(entrant)
    if (judgement := admission.judge_as_timed(entrant)).ok:
        attempt, judgement = admission.judge_again(entrant)
    return judgement.message or (LEFT_A_THREAD if attempt.left_a_thread else None)


def _floats(value: object) -> list[torch.dtype]:
    tensors = map(operands.as_tensor, filter(operands.is_numeric, operands.arrays(value)))
    return [tensor.dtype for tensor in tensors if tensor.is_floating_point()]


def _idle() -> None:
    """No timeout is watching."""
