"""The gate for one set of inputs: the reference's result, and the judgement of outputs by it."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from workbench import poison
from workbench.experiment import operands, torch_settings
from workbench.experiment.definition import Definition
from workbench.experiment.gate import buffers
from workbench.experiment.gate.arithmetic import F32, Arithmetic
from workbench.experiment.gate.comparison import ByOutput, Comparison, Match
from workbench.experiment.gate.custom import NEGATIVE_CONTROLS, SHUFFLED, CustomGate
from workbench.experiment.gate.noise import Noise, ReferenceMode
from workbench.experiment.gate.outputs import Outcome, named_inputs, parts
from workbench.experiment.operands import Arguments, Array, arrays, as_tensor
from workbench.verdict import FlagKind, Verdict, wrong

_SHUFFLES = 2


@dataclass(frozen=True)
class Rules:
    """What is the same for any inputs of a case. `beat` comes before each call of users' code."""

    definition: Definition
    reference: Callable[..., Any] | None
    rtol: ByOutput
    atol: ByOutput
    beat: Callable[[], None]

    def copy(self, inputs: Arguments) -> Arguments:
        with self.definition.running():  # A copy of a fake GPU tensor must be one too.
            return operands.private_copy(inputs)

    def named(self, inputs: Arguments) -> dict[str, Array]:
        return named_inputs(self.definition.reference, inputs)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surround a call of the reference or of the check."""
        self.beat()
        with torch_settings.restored(), self.definition.running():
            yield

    def outcome(
        self,
        inputs: Arguments,
        written: Collection[str] | None = None,
        noise: Noise | None = None,
        mode: ReferenceMode | None = None,
    ) -> Outcome:
        """Run the reference on copies. Its effects are `written`, or all that it changes."""
        if self.reference is None:
            return Outcome(None)
        copies = self.copy(inputs)
        noisy = noise.on(copies) if noise else nullcontext()
        with self.running(), noisy, mode or nullcontext():
            result = self.reference(*copies)
        own = self.named(copies)
        if written is None:
            given = self.named(inputs)
            changed = {
                n: x for n, x in own.items() if n not in given or buffers.is_written(x, given[n])
            }
            written = _once_each(changed)
        return replace(Outcome.of(result), effects={name: own[name] for name in written})


class Gate:
    """A `check=` judges the output, and leaves gradients and effects to the default rule."""

    def __init__(self, rules: Rules, inputs: Arguments) -> None:
        self.rules, self.inputs, self.expected = rules, inputs, rules.outcome(inputs)
        self.given = _once_each(rules.named(inputs))
        """The arrays among the inputs, by the names that messages use."""
        check, expected = rules.definition.check, self.expected
        self._custom = None if check is None else CustomGate(check, inputs, expected.output)
        self._default = None
        self._ignored: dict[str, bool] = {}
        self._copied: dict[str, bool] = {}
        if check is None or expected.gradients or expected.effects:
            self._default = Comparison(
                _for_default(rules, expected),
                *(rules.rtol, rules.atol),
                rerun=partial(_rerun, rules, inputs, list(expected.effects)),
                inputs=inputs,
                before={n: as_tensor(x) for n, x in self.given.items() if n in expected.effects},
            )

    def judge(
        self,
        output: object,
        arithmetic: Arithmetic,
        effects: Mapping[str, Array] | None = None,
        *,
        controls: bool = False,
    ) -> Verdict:
        """Judge a call's output, and the inputs in `effects` as the call has left them.

        With `controls`, an output that passes is flagged if a plainly wrong one would pass too.
        """
        self.rules.beat()
        outcome = replace(Outcome.of(output), effects={**self.expected.effects, **(effects or {})})
        verdict, passing = Verdict(), []
        if self._custom:
            with self.rules.running():
                verdict = self._custom.judge(outcome.output)
                if controls and verdict.ok:
                    passing += self._custom.passing_controls(outcome.output)
        match = None
        if self._default and verdict.ok:
            if self.expected.output is None:  # The reference works in place, and returns nothing.
                outcome = replace(outcome, output=None)
            match = self._default.judge(_for_default(self.rules, outcome), arithmetic)
            verdict = (
                match.verdict.then(verdict) if not self._custom else verdict.then(match.verdict)
            )
            if verdict.ok and (narrowing := self._narrowing(match, arithmetic)):
                return wrong(narrowing)
            if controls and verdict.ok:
                passing += self._passing_controls(match)
        if controls and verdict.ok and not passing:
            passing += ["an input"] * self._an_input_would_pass(outcome.output, match)
        text = f"weak gate: {' and '.join(passing)} would pass too"
        return verdict.flagged(FlagKind.WEAK_GATE, text) if passing and verdict.ok else verdict

    def ignores(self, name: str) -> bool:
        """Return True if the reference gives the same result when this input is poisoned."""
        if name not in self._ignored:
            self._ignored[name] = False
            # A reference that raises has looked at it.
            with suppress(Exception), np.errstate(all="ignore"):
                copies = self.rules.copy(self.inputs)
                poison.fill(self.rules.named(copies)[name])
                again = self.rules.outcome(copies, self.expected.effects)
                self._ignored[name] = Comparison(self.expected).agrees_with(again)
        return self._ignored[name]

    def _narrowing(self, match: Match, arithmetic: Arithmetic) -> str | None:
        """The tolerance follows the output's dtype, so a variant must not choose a coarser one."""
        given = [as_tensor(x).dtype for x in self.given.values() if operands.is_numeric(x)]
        if arithmetic.precision or any(x in (torch.int8, torch.uint8) for x in given):
            return None
        for tolerance in match.tolerances.values():
            kinds = [x for x in (*given, tolerance.expected.tensor.dtype) if x.is_floating_point]
            eps, dtype = max(F32.eps, *(_eps(kind) for kind in kinds), 0.0), tolerance.dtype
            if tolerance.expected.stated.rtol is None and _eps(dtype) > eps:
                return (
                    f"it returns {dtype}, which is coarser than its inputs and the reference, and "
                    f"so has an easier gate; if that is meant, pass precision={dtype}"
                )
        return None

    def _passing_controls(self, match: Match) -> list[str]:
        passing = []
        for name, tolerance in match.tolerances.items():
            wanted, sensitivity = tolerance.expected.tensor, tolerance.sensitivity
            if name in self.expected.effects:
                before = self.given.get(name)
                if before is not None and before.shape == wanted.shape:
                    passing += [f"not writing {name}"] * tolerance.passes(as_tensor(before))
                continue
            is_gradient = name in self.expected.gradients  # A sum's gradient is always constant.
            is_zero = sensitivity.is_zero if sensitivity else is_gradient and not wanted.any()
            if not wanted.numel() or (is_gradient and is_zero):
                continue
            for control, make in NEGATIVE_CONTROLS.items():
                can_be_made = control != SHUFFLED or (wanted.numel() > 1 and not is_gradient)
                if can_be_made and tolerance.would_take(make):
                    passing.append(control if name == "output" else f"{control} in {name}")
        tolerances = match.tolerances
        if not passing and all(
            x.expected.tensor.numel() == 1 and x.rounding.is_narrow for x in tolerances.values()
        ):
            for name, found in self._with_an_input_shuffled:
                if all(tolerance.passes(found[part]) for part, tolerance in tolerances.items()):
                    return [f"the result for a shuffled {name}"]
        return passing

    @cached_property
    def _with_an_input_shuffled(self) -> list[tuple[str, dict[str, Any]]]:
        """A lone number cannot be shuffled, so its inputs are. Results that stay are left out."""
        assert self._default is not None
        results = []
        passed = set(map(id, arrays(self.inputs)))  # A module may have hundreds of its own.
        for name in (name for name, x in self.given.items() if id(x) in passed):
            for seed in range(_SHUFFLES):
                with suppress(Exception):  # The reference may refuse such an input.
                    copies = self.rules.copy(self.inputs)
                    buffers.shuffle(self.rules.named(copies)[name], seed)
                    result = _rerun(self.rules, copies, self.expected.effects, None, None)
                    if not self._default.agrees_with(result):
                        results.append((name, parts(result)))
        return results

    def _an_input_would_pass(self, output: object, match: Match | None) -> bool:
        """An input that would pass whatever it held is simply the right answer, as for a copy."""
        for name in self.given:
            if self._would_take(name, output, match):
                if name not in self._copied:
                    self._copied[name] = self._is_copied(name, output, match)
                if not self._copied[name]:
                    return True
        return False

    def _would_take(self, name: str, output: object, match: Match | None) -> bool:
        array = self.given[name]
        is_like = any(x.shape == array.shape and 0 not in x.shape for x in arrays(output))
        if not (is_like and operands.is_numeric(array)):
            return False
        if self._custom is not None:
            if type(output) is not type(array):
                return False
            with self.rules.running():
                return self._custom.would_take(operands.private_copy((array,))[0])
        assert match is not None
        alike = [match.tolerances.get(part) for part in parts(output)]
        alike = [x for x in alike if x and x.expected.tensor.shape == array.shape]
        return bool(alike) and all(x and x.passes(as_tensor(array)) for x in alike)

    def _is_copied(self, name: str, output: object, match: Match | None) -> bool:
        copies, generator = self.rules.copy(self.inputs), torch.Generator().manual_seed(0)

        def scattered(values: torch.Tensor) -> torch.Tensor:
            return 10 * torch.randn(values.shape, generator=generator, device="cpu")

        with suppress(Exception):
            operands.overwrite(self.rules.named(copies)[name], scattered)
            other = Gate(self.rules, copies)
            if match is not None and other._default is not None:
                moved = other._default.arrays
                tolerances = {
                    part: replace(x, expected=moved[part], sensitivity=None, ties=None)
                    for part, x in match.tolerances.items()
                }
                match = replace(match, tolerances=tolerances)
            return other._would_take(name, output, match)
        return False


def _once_each(named: Mapping[str, Array]) -> dict[str, Array]:
    """Keep the first name of an array that has several."""
    first = {id(array): name for name, array in reversed(list(named.items()))}
    return {name: array for name, array in named.items() if first[id(array)] == name}


def _rerun(
    rules: Rules,
    inputs: Arguments,
    written: Collection[str],
    noise: Noise | None,
    mode: ReferenceMode | None,
) -> Outcome:
    return _for_default(rules, rules.outcome(inputs, written, noise, mode))


def _for_default(rules: Rules, outcome: Outcome) -> Outcome:
    return outcome if rules.definition.check is None else replace(outcome, output=())


def _eps(dtype: torch.dtype) -> float:
    """Every float of one byte counts as the coarsest, since torch has no eps for packed ones."""
    if not dtype.is_floating_point:
        return 0.0
    return 1.0 if dtype.itemsize == 1 else torch.finfo(dtype).eps
