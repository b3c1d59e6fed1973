"""Put each variant of a case through the gate, so that none can borrow another's answer or repeat
its own."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from workbench.experiment import operands
from workbench.experiment.definition import Definition, Variant
from workbench.experiment.gate import buffers, outputs
from workbench.experiment.gate.backward import Backward
from workbench.experiment.gate.gate import Gate, Rules
from workbench.experiment.gate.tolerance import ByOutput
from workbench.experiment.gate.variant_state import RECYCLED_BYTES, Attempt, VariantState
from workbench.experiment.operands import Arguments, Array, arrays, overlap
from workbench.verdict import Verdict, wrong

_LATE = (
    "its output changed after it had returned, so that work would go untimed; wait for the thread "
    "or the lazy tensor that writes it"
)
LEFT_A_THREAD = "each call leaves a thread running, whose work is not timed"
_STALE = (
    "stale: with new values in the same buffers, it repeats an earlier answer. Work that may be "
    "done once for its inputs belongs in prepare="
)
_ONLY_FIRST = (
    "only its first call is right. It may add into a workspace that it never clears, or keep work "
    "on earlier inputs, which belongs in prepare=. On a later call, "
)


class CaseChecker:
    """The inputs of one case, their gate, and what the variants have shown of them.

    `beat` is called before each call of the user's code, so that a timeout holds for one call.
    """

    def __init__(
        self,
        definition: Definition,
        inputs: Arguments,
        rtol: ByOutput,
        atol: ByOutput,
        beat: Callable[[], None],
    ) -> None:
        reference, self._backward = definition.reference, None
        if definition.backward and reference is not None:
            self._backward = Backward(reference, inputs, definition.backward)
            reference = self._backward.of_reference(reference)
        self._rules = Rules(definition, reference, rtol, atol, beat)
        self.gate = Gate(self._rules, inputs)
        self._outputs: list[Array] = []  # Held, or `torch.empty` would hand them to the next.
        self._write_only: dict[int, bool] = {}
        self._shared: dict[int, object] = {}
        self._fingerprint = outputs.fingerprint(inputs)
        self._second: Gate | None = None

    def enter(self, variant: Variant) -> VariantState:
        return VariantState(self._backward.of(variant) if self._backward else variant, self._rules)

    def first_call(self, state: VariantState) -> Attempt:
        state.start(self.gate.inputs, self.gate.expected)
        given = arrays(state.arguments)
        samples, fills = list(map(operands.sampled_bytes, given)), list(map(buffers.fill_of, given))
        attempt = state.call()
        written = [
            i for i, array in enumerate(given) if operands.sampled_bytes(array) != samples[i]
        ]
        is_untargeted = self._rules.definition.target is None
        state.is_emulated = bool(attempt.observation.launches) and is_untargeted
        if self._poison_borrowed_buffers(state, attempt) or state.is_emulated:
            state.start(self.gate.inputs, self.gate.expected)
            attempt = replace(state.call(), seconds=attempt.seconds)
        self._outputs += [x for x in arrays(attempt.output) if _may_be_recycled(x, state)]
        state.answer = outputs.fingerprint(attempt.output)
        state.workspaces = {
            place: fill
            for place in written
            if (fill := fills[place]) and self._is_scratch(state, place, given[place], fill)
        }
        state.written = [place for place in written if place not in state.workspaces]
        return attempt

    def overwritten(self, state: VariantState) -> list[str]:
        """What it reads and also changes. Ask after its output has been used."""
        given = arrays(self.gate.inputs)
        unread = {id(given[index]) for index, is_unread in self._write_only.items() if is_unread}
        names = [
            f"inputs[{place}]"
            for place, (own, original) in enumerate(self._pairs(state))
            if _has_changed(own, original) and not unread.intersection(map(id, arrays(original)))
        ]
        if state.variant.prepare is not None:  # That may have changed the inputs itself.
            reads = state.written and self._reads_what_it_writes(state)
            names = (names or ["inputs that prepare= has made"]) if reads else []
        state.overwrites = bool(names)
        return names

    def judge(self, state: VariantState, attempt: Attempt) -> Verdict:
        start = time.monotonic()
        if laziness := outputs.laziness(attempt.output):
            return wrong(laziness)
        verdict = self.gate.judge(attempt.output, state.variant.precision)
        verdict = verdict.with_findings(attempt.observation.findings)
        if attempt.findings.errors:
            return verdict
        if attempt.has_changed and self._rules.definition.check:  # That may have done it.
            attempt = state.call()
            time.sleep(2 * (time.monotonic() - start))
        return wrong(_LATE).then(verdict) if attempt.has_changed else verdict

    def share_inputs(self, state: VariantState) -> None:
        """Give it the case's one copy of each input that it has only read.

        That frees its own, and keeps the luck of their addresses out of the comparison.
        """
        if state.variant.prepare is None:
            state.copies = state.arguments = tuple(
                self._shared.setdefault(place, own) if _same_bits(own, given) else own
                for place, (own, given) in enumerate(self._pairs(state))
            )

    def release_outputs(self) -> None:
        self._outputs = []

    def judge_as_timed(self, state: VariantState) -> Verdict:
        """Where new values cannot go into its buffers, a later call on the old ones must do."""
        if not state.has_hidden_state or state.overwrites:
            return Verdict()
        verdict = self.judge(state, state.call())
        return verdict if verdict.ok else _prefixed(_ONLY_FIRST, verdict)

    @contextmanager
    def on_other_inputs(self, make: Callable[[], Arguments], rewind: bool) -> Iterator[None]:
        """Judge by the inputs that `make` gives. With `rewind` that ends with the block."""
        first = self.gate if rewind else None
        with suppress(Exception):  # `inputs` or the reference may be good only once.
            self.gate = self._second = self._second or self._gate_for(make())
        self._shared = {}
        try:
            yield
        finally:
            self.gate = first or self.gate

    def _gate_for(self, inputs: Arguments) -> Gate:
        old = self.gate.inputs
        is_like = buffers.can_hold(old, inputs) and outputs.fingerprint(inputs) == self._fingerprint
        is_same = is_like and _has_changed(old, inputs) is False
        return self.gate if is_same else Gate(self._rules, inputs)

    def recheck(self, state: VariantState) -> tuple[Attempt, Verdict]:
        """On the present inputs, in the buffers in which it has run."""
        attempt = state.call_on(self.gate.inputs)
        repeats = outputs.fingerprint(attempt.output) == state.answer
        verdict = self.judge(state, attempt)
        if verdict.ok:
            return attempt, wrong(_STALE) if repeats and self._is_stale(state) else verdict
        if attempt.has_changed or attempt.findings.errors:
            return attempt, verdict
        if repeats:
            return attempt, replace(verdict, reason=_STALE)
        opening = "on other inputs, " if self._fails_afresh(state) else _ONLY_FIRST
        return attempt, _prefixed(opening, verdict)

    def read_bytes(self) -> int:
        """Of the inputs, less those that have proved to be output buffers."""
        inputs = self.gate.inputs
        unread = [x for i, x in enumerate(arrays(inputs)) if self._write_only.get(i)]
        return operands.count_bytes(inputs) - operands.count_bytes(unread)

    def works_in_place(self, state: VariantState, attempt: Attempt) -> bool:
        return any(not self._write_only.get(i) for i in _returned_inputs(state, attempt))

    @cached_property
    def _made_up(self) -> Gate:
        copies = self._rules.copy(self.gate.inputs)
        buffers.shrink_floats(copies)
        return Gate(self._rules, copies)

    def _is_stale(self, state: VariantState) -> bool:
        """Where `inputs` gives the same values each time, we make up others. They may break what a
        variant relies on, so it is blamed only for an answer that has not moved, or that would be
        right in new buffers."""
        with suppress(Exception):
            gate, precision = self._made_up, state.variant.precision
            output, _held = state.call_on(gate.inputs).output, state.arguments
            if gate.judge(output, precision).ok:
                return False
            if outputs.fingerprint(output) == state.answer:
                return True
            state.start(gate.inputs, gate.expected)
            return gate.judge(state.call().output, precision).ok
        return False

    def _fails_afresh(self, state: VariantState) -> bool:
        """Whether the new values are to blame, and not the earlier calls."""
        with suppress(Exception):
            outcomes = []
            for _ in range(2):
                state.start(self.gate.inputs, self.gate.expected)
                output = state.call().output
                outcomes.append(outputs.fingerprint(output))
            precision = state.variant.precision
            return outcomes[0] == outcomes[1] and not self.gate.judge(output, precision).ok
        return False

    def _is_scratch(self, state: VariantState, place: int, array: Array, fill: bytes) -> bool:
        """Whether a cleared array that it writes is no state which the reference reads too."""
        given = list(enumerate(arrays(self.gate.inputs)))
        if state.variant.prepare is None:
            return place not in self._write_only and self.gate.ignores(place)
        twins = [i for i, x in given if x.shape == array.shape and buffers.fill_of(x) == fill]
        return all(self._write_only.get(index) or self.gate.ignores(index) for index in twins)

    def _reads_what_it_writes(self, state: VariantState) -> bool:
        """A buffer for its output may hold anything beforehand."""
        try:
            state.start(self.gate.inputs, self.gate.expected)
            for place in state.written:
                operands.wipe(arrays(state.arguments)[place])
            return not self.gate.judge(state.call().output, state.variant.precision).ok
        except Exception:
            return True
        finally:
            state.start(self.gate.inputs, self.gate.expected)

    def _pairs(self, state: VariantState) -> list[tuple[object, object]]:
        return list(zip(state.copies, self.gate.inputs, strict=True))

    def _poison_borrowed_buffers(self, state: VariantState, attempt: Attempt) -> bool:
        """Wipe any buffer that may have held the answer before the call. Was there one?"""
        borrowed = [
            output
            for output in arrays(attempt.output)
            if any(overlap(output, earlier) for earlier in self._outputs)
        ]
        given, has_reference = arrays(self.gate.inputs), self.gate.expected is not None
        for index in _returned_inputs(state, attempt):
            if index not in self._write_only:
                is_unread = len(given) > 1 and (not has_reference or self.gate.ignores(index))
                self._write_only[index] = is_unread
                if is_unread and has_reference:
                    borrowed.append(given[index])
        for buffer in borrowed:
            operands.poison(buffer)
        return bool(borrowed)


def _prefixed(opening: str, verdict: Verdict) -> Verdict:
    return replace(verdict, reason=opening + verdict.explanation)


def _returned_inputs(state: VariantState, attempt: Attempt) -> list[int]:
    returned = arrays(attempt.output)
    copies = enumerate(arrays(state.copies))
    return [index for index, copy in copies if any(overlap(copy, output) for output in returned)]


def _may_be_recycled(output: Array, state: VariantState) -> bool:
    on_cpu = operands.device_of(output) == "cpu"
    return state.variant.prepare is not None or not on_cpu or output.nbytes <= RECYCLED_BYTES


def _same_bits(own: object, given: object) -> bool:
    return isinstance(own, torch.Tensor | np.ndarray) and _has_changed(own, given) is False


def _has_changed(own: object, given: object) -> bool | None:
    """None where that cannot be told."""
    mine, theirs = arrays(own), arrays(given)
    try:
        pairs = zip(mine, theirs, strict=True)
        return not all(operands.same_bits(*pair) for pair in pairs) if mine else None
    except (TypeError, ValueError, RuntimeError):  # A dtype that torch cannot compare.
        return None
