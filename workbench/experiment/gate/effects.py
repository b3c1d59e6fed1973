"""Judge what a call has done to its inputs, beside what it has returned."""

from typing import NamedTuple

import torch

from workbench.experiment.cases import parameter_names
from workbench.experiment.gate import buffers
from workbench.experiment.gate.gate import Gate
from workbench.experiment.gate.outputs import Outcome
from workbench.experiment.gate.variant_state import VariantState
from workbench.experiment.operands import Array, arrays, held, overlap
from workbench.verdict import FlagKind, Verdict, wrong


class Effects(NamedTuple):
    verdict: Verdict
    """This is wrong if a write is missing or not allowed. The values are judged elsewhere."""
    written: dict[str, Array]
    """The variant's copies of the inputs that the reference writes."""
    changed: list[str]
    """The names of all the inputs that the call has changed."""


def returned_inputs(gate: Gate, state: VariantState, output: object) -> list[str]:
    """Name the inputs that share memory with the output."""
    returned = arrays(Outcome.of(output).output)
    own = state.inputs(gate).items()
    return [name for name, copy in own if any(overlap(copy, array) for array in returned)]


def effects_of(gate: Gate, state: VariantState, output: object) -> Effects:
    own, verdict, written = state.inputs(gate), Verdict(), {}
    changed = [name for name, copy in own.items() if buffers.is_written(copy, gate.given[name])]
    now = gate.rules.named(state.copies)
    for name in gate.expected.effects:
        is_passed_on = state.variant.prepare is None or (
            name in now and any(overlap(now[name], x) for x in held(state.arguments).values())
        )
        is_written = name in changed or (name in now and name not in gate.given)
        if is_written and name not in state.changed_by_prepare:
            written[name] = now[name]
        elif name in state.changed_by_prepare or not is_passed_on:
            text = f"the write to {name} is not judged, since prepare= has replaced that input"
            verdict = verdict.flagged(FlagKind.UNCHECKED, text)
        else:
            reason = (
                f"the reference writes to {name}, and the variant leaves it as it was; if that "
                "write is no part of the task, let the reference work on a clone"
            )
            verdict = verdict.then(wrong(reason))

    changed = [name for name in changed if name not in state.changed_by_prepare]
    allowed = {
        *gate.expected.effects,
        *returned_inputs(gate, state, output),
        *_declared(gate, state),
    }
    for name in changed:
        copy = own[name]
        if name in allowed:
            continue
        if isinstance(copy, torch.Tensor) and copy.requires_grad:
            text = (
                f"overwrites {name}, which needs a gradient, so any other use of it sees the new "
                f"values; if that is meant, pass overwrites={name!r}"
            )
            verdict = verdict.flagged(FlagKind.OVERWRITES_INPUT, text)
        elif gate.rules.reference is not None and not gate.ignores(name):
            reason = (
                f"it changes {name}, which the reference reads and leaves alone; if the variant "
                f"may use that input up, pass overwrites={name!r}"
            )
            verdict = verdict.then(wrong(reason))
    return Effects(verdict, written, changed)


def _declared(gate: Gate, state: VariantState) -> list[str]:
    """Name the arrays that `overwrites=` covers, by their own names or by their parameters'."""
    declared = state.variant.overwrites
    if isinstance(declared, bool):
        return list(gate.given) if declared else []
    parameters = parameter_names(gate.rules.definition.reference, len(gate.inputs))
    covered = []
    for item in declared:  # type: ignore[union-attr]
        if item in gate.given:
            covered.append(str(item))
        elif item in parameters or item in range(len(parameters)):
            place = item if isinstance(item, int) else parameters.index(item)
            inside = held(gate.inputs[place]).values()
            covered += [name for name, x in gate.given.items() if any(x is y for y in inside)]
        else:
            raise ValueError(f"overwrites names {item!r}; choose from {parameters}, or a position.")
    return covered
