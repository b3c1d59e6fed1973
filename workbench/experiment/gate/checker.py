"""Put each variant of a case through the gate, so that none can borrow an answer or repeat one."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch

from workbench import poison
from workbench.emulator import Findings, count_configs
from workbench.emulator.findings import OverrunError
from workbench.experiment import operands
from workbench.experiment.definition import Definition, Variant
from workbench.experiment.errors import explain, require_device
from workbench.experiment.gate import buffers, outputs
from workbench.experiment.gate.backward import Backward
from workbench.experiment.gate.comparison import ByOutput
from workbench.experiment.gate.effects import Effects, effects_of, returned_inputs
from workbench.experiment.gate.gate import Gate, Rules
from workbench.experiment.gate.nonfinite import with_origin
from workbench.experiment.gate.overruns import bounds_checked
from workbench.experiment.gate.variant_state import RECYCLED_BYTES, Attempt, Sample, VariantState
from workbench.experiment.operands import Arguments, Array, arrays, leaves, overlap
from workbench.verdict import FlagKind, Verdict, wrong

_LATE = (
    "its output changed after it had returned, so that work would go untimed; wait for the thread "
    "or the lazy tensor that writes it"
)
_LEFT_A_THREAD = "each call leaves a thread running, whose work is not timed"
_STALE = (
    "stale: with new values in the same buffers, it repeats an earlier answer. Work that may be "
    "done once for its inputs belongs in prepare="
)
_ONLY_FIRST = (
    "only its first call is right. It may add into a workspace that it never clears, or keep work "
    "on earlier inputs, which belongs in prepare=. On a later call, "
)
_NOT_RECHECKED = "not rechecked on new values, so a cached answer would pass: "


class CaseChecker:
    """This holds the inputs of one case, their gate, and what the variants have shown of them.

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
        self._first_inputs = outputs.fingerprint(inputs)
        for name, array in self.gate.given.items():
            # What an output buffer happens to hold, such as zeros, must not help a variant.
            if name in self.gate.expected.effects and self.gate.ignores(name):
                poison.fill(array)
        self._outputs: list[Array] = []  # They are held, or `torch.empty` would hand them on.
        self._is_output_buffer: dict[str, bool] = {}
        self._shared: dict[int, object] = {}
        self._second: Gate | None = None
        self._is_made_up = False
        self._why_no_second: str | None = None

    def first_call(self, variant: Variant) -> tuple[VariantState, Attempt, Verdict]:
        gate = self.gate
        state = VariantState(self._backward.of(variant) if self._backward else variant, self._rules)
        try:
            attempt = self._call_afresh(state)
        except OverrunError as error:
            return state, Attempt.cut_short(), Verdict().with_findings([error.finding])
        verdict, effects = self._judge(gate, state, attempt, controls=True)
        state.answer = outputs.fingerprint((attempt.output, effects.written))
        state.changed = effects.changed
        kept = {*gate.expected.effects, *returned_inputs(gate, state, attempt.output)}
        if verdict.ok and self._rules.reference is not None:
            state.workspaces = [x for x in state.changed if x not in kept and gate.ignores(x)]
        if verdict.ok:
            return state, attempt, verdict.then(self._alternatives(state, attempt))
        return state, attempt, with_origin(verdict, gate, state, attempt)

    def _alternatives(self, first: VariantState, attempt: Attempt) -> Verdict:
        """Judge an emulated variant in its other configurations, and in another order."""
        verdict, number, launches = Verdict(), 1, list(attempt.observation.launches)
        run, total = count_configs(launches)
        if self._rules.definition.configs == "first" and run < total:
            text = (
                f"only {run:,} of {total:,} autotuned configurations ran, as configs='first' asks"
            )
            verdict = verdict.flagged(FlagKind.UNCHECKED, text)
        while verdict.ok and any(number < launch.alternatives for launch in launches):
            state = VariantState(first.variant, self._rules, number)
            state.is_emulated = first.is_emulated
            attempt = self._call_afresh(state)
            ways = dict.fromkeys(x.variation for x in attempt.observation.launches if x.variation)
            later = with_origin(
                self._judge(self.gate, state, attempt)[0], self.gate, state, attempt
            )
            verdict = verdict.then(_prefixed(f"{', '.join(ways)}: ", later))
            launches += attempt.observation.launches
            number += 1
        return verdict

    def _call_afresh(self, state: VariantState) -> Attempt:
        """Call it in new buffers, and again if something has to be poisoned first."""
        with bounds_checked(state.variant) as replaced:
            attempt, was_emulated = self._watched_call(state), state.is_emulated
        if replaced:  # What is judged must come from the code that is timed.
            attempt = self._watched_call(state)
        if self._rules.definition.target is None:
            state.is_emulated = bool(attempt.observation.launches)
        if self._poison_borrowed_buffers(state, attempt) or state.is_emulated > was_emulated:
            attempt = replace(self._watched_call(state), seconds=attempt.seconds)
        self._outputs += [x for x in arrays(attempt.output) if _may_be_recycled(x, state)]
        return attempt

    def _watched_call(self, state: VariantState) -> Attempt:
        """Call it in new buffers, and note which of the arrays that `prepare` made it writes."""
        state.start(self.gate)
        copies, given = arrays(state.copies), arrays(state.arguments)
        samples = {
            place: Sample.of(array)
            for place, array in enumerate(given)
            if operands.is_numeric(array) and not any(overlap(array, copy) for copy in copies)
        }
        attempt = state.call()
        state.prepared_and_written = {
            place: x for place, x in samples.items() if not x.is_of(given[place])
        }
        return attempt

    def _poison_borrowed_buffers(self, state: VariantState, attempt: Attempt) -> bool:
        """Poison each buffer that may have held the answer before the call. Return True if any."""
        gate, has_reference = self.gate, self._rules.reference is not None
        borrowed = [
            output
            for output in arrays(attempt.output)
            if any(overlap(output, earlier) for earlier in self._outputs)
        ]
        for name in returned_inputs(gate, state, attempt.output):
            if name not in self._is_output_buffer:
                is_unread = len(gate.given) > 1 and (not has_reference or gate.ignores(name))
                self._is_output_buffer[name] = is_unread
                if is_unread and has_reference:
                    borrowed.append(gate.given[name])
        for buffer in borrowed:
            poison.fill(buffer)
        return bool(borrowed)

    def _judge(
        self, gate: Gate, state: VariantState, attempt: Attempt, controls: bool = False
    ) -> tuple[Verdict, Effects]:
        output, expected = attempt.output, gate.expected
        if output is None and not (expected.output is None and expected.effects):
            raise TypeError("the variant returned None; return its result, or the buffer it wrote.")
        if laziness := outputs.laziness(output):
            return wrong(laziness), Effects(Verdict(), {}, [])
        effects = effects_of(gate, state, output)
        verdict = gate.judge(output, attempt.arithmetic, effects.written, controls=controls)
        verdict = wrong(_LATE) if attempt.has_changed else verdict.then(effects.verdict)
        return verdict.with_findings(attempt.observation.findings), effects

    def overwritten(self, state: VariantState) -> list[str]:
        """Name what a variant both reads and changes. Ask only after its output has been used."""
        unread = [*state.workspaces, *filter(self._is_output_buffer.get, state.changed)]
        names = [name for name in state.changed if name not in unread]
        if not names and self._reads_what_it_writes(state):
            names = ["inputs that prepare= has made"]
        state.uses_up_inputs = bool(names)
        return names

    def _reads_what_it_writes(self, state: VariantState) -> bool:
        """Return True if it needs what the prepared arrays that it writes held beforehand."""
        places = [
            place
            for place, sample in state.prepared_and_written.items()
            if sample.has_variety or sample.is_of_an_input(self.gate)
        ]
        if not places:
            return False
        try:
            state.start(self.gate)
            for place in places:
                operands.wipe(arrays(state.arguments)[place])
            return not self._judge(self.gate, state, state.call())[0].ok
        except Exception:
            return True
        finally:
            state.start(self.gate)

    def share_inputs(self, state: VariantState) -> None:
        """Give a variant the case's one copy of each input that it has only read.

        That frees its own, and keeps the luck of their addresses out of the comparison.
        """
        if state.variant.prepare is None:
            own = state.inputs(self.gate)
            changed = [x for name, x in own.items() if name in state.changed]
            state.copies = state.arguments = tuple(
                self._shared.setdefault(place, copy) if _can_be_shared(copy, changed) else copy
                for place, copy in enumerate(state.copies)
            )

    def release_outputs(self) -> None:
        self._outputs = []

    def read_bytes(self) -> int:
        """Count the bytes of the inputs, without those that have proved to be output buffers."""
        unread = [x for name, x in self.gate.given.items() if self._is_output_buffer.get(name)]
        return operands.count_bytes(self.gate.inputs) - operands.count_bytes(unread)

    def works_in_place(self, state: VariantState, attempt: Attempt) -> bool:
        returned = returned_inputs(self.gate, state, attempt.output)
        return not all(map(self._is_output_buffer.get, returned))

    def choose_new_values(self, make_inputs: Callable[[], Arguments]) -> None:
        """Find inputs for the recheck that have another answer, or note why there are none."""
        self._shared = {}
        if self._second is not None or self._why_no_second is not None:
            return
        first = self.gate
        has_values = any(
            0 not in getattr(x, "shape", ()) and not _is_constant(x)
            for _, x in leaves(first.inputs)
        )
        self._why_no_second = "no other inputs could be made that change the result" * has_values
        for make, is_made_up in self._sources_of_inputs(make_inputs):
            try:
                inputs = make()
                is_same = outputs.fingerprint(inputs) == self._first_inputs or is_made_up
                if is_same and buffers.are_equal(first.inputs, inputs):
                    continue
                gate = Gate(self._rules, inputs)
            except Exception as error:
                require_device(error)
                self._why_no_second = f"inputs or the reference raised {explain(error)}"
                continue
            if self._rules.reference is None or not buffers.are_equal(
                first.expected, gate.expected
            ):
                self._second, self._is_made_up = gate, is_made_up
                return

    def _sources_of_inputs(
        self, make_inputs: Callable[[], Arguments]
    ) -> Iterator[tuple[Callable[[], Arguments], bool]]:
        def varied(whole_numbers: bool) -> Arguments:
            copies = self._rules.copy(self.gate.inputs)
            buffers.vary(copies, whole_numbers=whole_numbers)
            return copies

        yield make_inputs, False
        yield lambda: varied(False), True
        yield lambda: varied(True), True

    def call_again(self, state: VariantState) -> Verdict:
        """Judge a later call on the old values, if new ones cannot go into its buffers."""
        if not state.has_hidden_state or state.uses_up_inputs:
            return Verdict()
        return _prefixed(_ONLY_FIRST, self._judge(self.gate, state, state.call())[0])

    def recheck(self, state: VariantState) -> Verdict:
        """Judge one more call, on new values in the buffers in which the variant has run."""
        if self._second is None:
            return self._on_the_first_values(state, self._why_no_second)
        try:
            attempt = state.call_on(self._second)
            verdict, effects = self._judge(self._second, state, attempt)
        except Exception as error:
            require_device(error)
            if not self._is_made_up:
                raise
            state.start(self.gate)
            return self._on_the_first_values(state, f"on made-up values it raised {explain(error)}")
        if verdict.ok:
            return _with_threads(verdict, attempt)
        if attempt.has_changed or (Findings(verdict.findings).errors and not self._is_made_up):
            return verdict
        if outputs.fingerprint((attempt.output, effects.written)) == state.answer:
            return replace(verdict, reason=_STALE)

        # The earlier calls are to blame if new buffers help, or if the first values now fail too.
        _held = state.arguments  # New buffers must have new addresses.
        state.start(self._second)
        if self._judge(self._second, state, state.call())[0].ok:
            return _prefixed(_ONLY_FIRST, verdict)
        if not (again := self._on_the_first_values(state, None)).ok:
            return again
        if not self._is_made_up:
            return _prefixed(
                "on other inputs, ", with_origin(verdict, self._second, state, attempt)
            )
        text = (
            "it is wrong on values that were made up for the recheck. That is no fault if it "
            "relies on a property of the given ones, and otherwise a bug or a cache: "
            f"{verdict.explanation}"
        )
        return again.flagged(FlagKind.UNCHECKED, text)

    def _on_the_first_values(self, state: VariantState, why: str | None) -> Verdict:
        attempt = state.call_on(self.gate)
        verdict = _prefixed(_ONLY_FIRST, self._judge(self.gate, state, attempt)[0])
        verdict = _with_threads(verdict, attempt)
        return (
            verdict.flagged(FlagKind.UNCHECKED, _NOT_RECHECKED + why)
            if why and verdict.ok
            else verdict
        )


def _with_threads(verdict: Verdict, attempt: Attempt) -> Verdict:
    """A first call may start a pool, so only a thread that a later call leaves counts."""
    is_flagged = verdict.ok and attempt.left_a_thread
    return verdict.flagged(FlagKind.LEFT_A_THREAD, _LEFT_A_THREAD) if is_flagged else verdict


def _prefixed(opening: str, verdict: Verdict) -> Verdict:
    return verdict if verdict.ok else replace(verdict, reason=opening + verdict.explanation)


def _is_constant(value: object) -> bool:
    return value is None or isinstance(value, int | float | str | torch.dtype | torch.device)


def _may_be_recycled(output: Array, state: VariantState) -> bool:
    on_cpu = operands.device_of(output) == "cpu"
    return state.variant.prepare is not None or not on_cpu or output.nbytes <= RECYCLED_BYTES


def _can_be_shared(copy: object, changed: list[Array]) -> bool:
    if not (isinstance(copy, torch.Tensor | np.ndarray) and arrays(copy)):
        return False
    return operands.is_numeric(copy) and not any(overlap(copy, array) for array in changed)
