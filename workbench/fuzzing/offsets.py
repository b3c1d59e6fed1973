"""Judge an input that is too large to make, by the offsets that its kernels would compute."""

from typing import Any

import torch
from torch.utils import _pytree as pytree

from workbench.experiment.definition import Definition, Function, Variant
from workbench.experiment.gate.backward import Backward
from workbench.experiment.operands import Arguments
from workbench.fuzzing.outcomes import Outcome, of_verdict
from workbench.verdict import Verdict


def judge_offsets(definition: Definition, variant: Variant, inputs: Arguments) -> Outcome | None:
    """Only an overflow or a grid that is too large counts. A launcher may well need values."""
    from workbench.emulator.overflow import known_integers, overflows
    from workbench.emulator.tracing import trace_launches
    from workbench.triton_support.targets import DEFAULT_TARGET, find_target

    name, function = definition.target, variant.function
    if definition.backward:
        Backward(definition.reference or function, inputs, definition.backward).tracked(inputs)
        function = _with_backward(function)
    try:
        prepared = variant.prepare(*inputs) if variant.prepare else inputs
        target = find_target(name) if name else DEFAULT_TARGET
        launches = trace_launches(lambda: function(*prepared), inputs, target)
    except Exception:
        return None
    known, waived = (
        known_integers(launches, inputs),
        (*variant.waive, *definition.waive),
    )
    found = [finding for launch in launches for finding in overflows(launch, known)]
    outcome = of_verdict(Verdict().with_findings(x for x in found if x.kind not in waived))
    for launch in launches if "cannot_launch" not in waived else ():
        if not outcome.failed and (reasons := launch.obstacles()):
            message = f"{launch.kernel.name} cannot launch: {reasons[0]}"
            return Outcome("error", message, f"{launch.kernel.name} cannot launch")
    return outcome


def _with_backward(function: Function) -> Function:
    def call(*inputs: Any) -> None:
        outputs = [y for y in pytree.tree_leaves(function(*inputs)) if getattr(y, "grad_fn", None)]
        torch.autograd.backward(outputs, [torch.empty_like(y) for y in outputs])

    return call
