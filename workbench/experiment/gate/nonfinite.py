"""Name the line behind an inf or a NaN that the reference lacks, by running the variant again."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from workbench.experiment.gate.expected import widened
from workbench.experiment.gate.gate import Gate
from workbench.experiment.gate.outputs import Outcome, parts
from workbench.experiment.gate.variant_state import Attempt, VariantState
from workbench.experiment.operands import held
from workbench.verdict import Verdict

if TYPE_CHECKING:
    from workbench.emulator.debugging import Origin


def with_origin(verdict: Verdict, gate: Gate, state: VariantState, attempt: Attempt) -> Verdict:
    """A verdict without a reason has passed, or has findings, which name their own lines."""
    if verdict.ok or not verdict.reason or not attempt.observation.launches:
        return verdict
    with suppress(Exception):  # The variant may fail in another way now. The verdict stands.
        origin = _unexpected(gate, state, attempt) and _origin(gate, state.afresh())
        if origin and origin.file:
            return replace(verdict, reason=f"{verdict.reason}\n{origin!r}")
    return verdict


def _origin(gate: Gate, state: VariantState) -> Origin | None:
    from workbench.emulator.debugging import Tracer

    state.start(gate)
    given = state.inputs(gate) | held(state.arguments, "prepare()")
    tracer = Tracer({name: x for name, x in given.items() if isinstance(x, torch.Tensor)})
    with tracer.watching():
        attempt = state.call()
    return tracer.first_nonfinite(_unexpected(gate, state, attempt))


def _unexpected(
    gate: Gate, state: VariantState, attempt: Attempt
) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """Each part of the result that has such elements, with a mask of them."""
    written = {name: x for name, x in state.inputs(gate).items() if name in gate.expected.effects}
    wanted, masks = parts(gate.expected), {}
    for name, part in parts(replace(Outcome.of(attempt.output), effects=written)).items():
        if isinstance(part, torch.Tensor) and part.is_floating_point():
            found = widened(part)
            mask = ~found.isfinite()
            if isinstance(other := wanted.get(name), torch.Tensor) and other.shape == part.shape:
                mask &= (found != widened(other)) & ~(found.isnan() & widened(other).isnan())
            if mask.any():
                masks[name] = part, mask
    return masks
