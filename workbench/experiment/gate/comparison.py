"""Compare a result with the reference's, part by part, and probe the reference where in doubt.

Every output goes through the same stages: no probes, then 2, then 8, and last of all the allowances
for constants and for ties. It passes at the first stage that explains its errors. The probes are
seeded and each stage is kept, so an output's `error` does not depend on what was judged before it.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch

from workbench.experiment.gate import diagnosis
from workbench.experiment.gate.arithmetic import Arithmetic
from workbench.experiment.gate.expected import Changes, Expected, Sensitivity, Stated, widened
from workbench.experiment.gate.noise import (
    ConstantsInF32,
    Noise,
    ReferenceMode,
    Traits,
    least_amplitude,
)
from workbench.experiment.gate.outputs import Outcome, aliases, parts
from workbench.experiment.gate.selections import Choices, Selection, Selections
from workbench.experiment.gate.tolerance import Score, Ties, Tolerance
from workbench.experiment.operands import Arguments, arrays
from workbench.verdict import Status, Verdict, wrong

ByOutput = float | Mapping[str | int, float] | None
Rerun = Callable[[Noise | None, ReferenceMode | None], object]
"""This runs the reference again, on copies of the inputs and under the given modes."""

_STAGES = (2, 8)
_HOPELESS = 100  # Six more probes do not widen the tolerance of two this many times.
_TIE_PAIRS = 4  # Twice as many are made for 16 bits, where the noise is nearer the errors' size.
_RANDOM = (
    "the reference is random: two of its calls on the same inputs differ. Make the random values "
    "in inputs and pass them to both sides, or judge the output with check="
)


@dataclass
class Match:
    """A verdict, with the tolerance that each array of the output was held to."""

    verdict: Verdict
    tolerances: dict[str, Tolerance] = field(default_factory=dict)


class Comparison:
    """The reference's result for one set of inputs.

    rerun: is called only for outputs that would fail without it.
    before: has the earlier value of each part that is an input which the reference has written.
    """

    def __init__(
        self,
        result: object,
        rtol: ByOutput = None,
        atol: ByOutput = None,
        rerun: Rerun | None = None,
        inputs: Arguments = (),
        before: Mapping[str, torch.Tensor] | None = None,
        choices: Choices | None = None,
    ) -> None:
        self._rerun, self._inputs, self._choices = rerun, inputs, choices or {}
        self._alike = partial(
            Comparison, rtol=rtol, atol=atol, rerun=rerun, inputs=inputs, before=before
        )
        self._parts = parts(result)
        rtols, atols = _by_part("rtol", rtol, result), _by_part("atol", atol, result)
        self.arrays = {
            name: Expected(part, Stated(rtols.get(name), atols.get(name)), (before or {}).get(name))
            for name, part in self._parts.items()
            if isinstance(part, torch.Tensor)
        }
        if not self.arrays:
            raise TypeError(
                f"reference returned {type(Outcome.of(result).output).__name__}, which holds no "
                "numbers; return arrays, write to an input, or pass check=."
            )
        self._amplitude = least_amplitude((inputs, result))
        self._traits = Traits()
        self._changes: dict[str, Changes] = {}
        self._stages: dict[int, dict[str, Sensitivity]] = {}
        self._ties: dict[float, dict[str, Ties]] = {}

    def judge(self, output: object, arithmetic: Arithmetic | None = None) -> Match:
        arithmetic, found = arithmetic or Arithmetic(), self.parts_of(output)
        if mismatch := self._mismatch(found):
            return Match(wrong(mismatch))
        found = {name: found[name] for name in self.arrays}
        if steered := self._with_ties_broken_as(found, arithmetic):
            return steered.judge(output, arithmetic)
        judged = {name: self._staged(name, x, arithmetic) for name, x in found.items()}
        failing = [name for name, (_, score) in judged.items() if score.error > 1]
        is_random = bool(failing) and self._is_random
        for name in () if is_random else failing:
            for tolerance in self._last_resorts(name, *judged[name]):
                if (score := tolerance.score(found[name])).error <= 1 or tolerance.ties:
                    judged[name] = tolerance, score
                    break

        name = max(judged, key=lambda name: judged[name][1].error)
        tolerance, score = judged[name]
        verdict = Verdict(error=score.error, abs_error=max(x.abs_error for _, x in judged.values()))
        if score.error > 1:
            reason, errors = diagnosis.explain(name, found[name], tolerance, score)
            others = [other for other, (_, x) in judged.items() if other != name and x.error > 1]
            reason += f"; also wrong: {', '.join(others)}" if others else ""
            reason = _RANDOM if is_random else reason
            verdict = replace(verdict, status=Status.WRONG, reason=reason, errors=errors)
        return Match(verdict, {name: tolerance for name, (tolerance, _) in judged.items()})

    def agrees_with(self, result: object) -> bool:
        """Return True if another result of the reference is this one, to within rounding."""
        found = parts(result)
        return not self._mismatch(found) and all(
            Tolerance(Expected(x.tensor, Stated()), found[name].dtype, Arithmetic()).passes(
                found[name]
            )
            for name, x in self.arrays.items()
        )

    def parts_of(self, output: object) -> dict[str, Any]:
        """A Python float that is made from f32 or narrower inputs was most likely summed in f32."""
        is_narrow = any("float" in str(x.dtype) and x.itemsize < 8 for x in arrays(self._inputs))
        return parts(output, torch.float32 if is_narrow else torch.float64)

    def _mismatch(self, found: Mapping[str, Any]) -> str | None:
        """Describe a difference in structure, in shape, or in a part that is no array."""
        if list(found) != list(self._parts):
            return f"returned {', '.join(found)}; the reference has {', '.join(self._parts)}"
        for name, wanted in self._parts.items():
            part = found[name]
            if not (isinstance(part, torch.Tensor) and isinstance(wanted, torch.Tensor)):
                if type(part) is not type(wanted) or part != wanted:
                    return f"{name} is {part!r:.60}; the reference has {wanted!r:.60}"
            elif part.shape != wanted.shape:
                shapes = tuple(part.shape), tuple(wanted.shape)
                return f"{name} has shape {shapes[0]}; the reference has {shapes[1]}"
        return None

    def _staged(
        self, name: str, found: torch.Tensor, arithmetic: Arithmetic
    ) -> tuple[Tolerance, Score]:
        tolerance = Tolerance(self.arrays[name], found.dtype, arithmetic)
        if tolerance.codes or not tolerance.is_default:
            return tolerance, tolerance.score(found)
        score = tolerance.score(found, stop_at=1)
        for probes in _STAGES:
            if score.error <= 1 or (tolerance.sensitivity and score.error > _HOPELESS):
                break
            tolerance = replace(tolerance, sensitivity=self._sensitivities(probes)[name])
            score = tolerance.score(found)
        return tolerance, score

    def _sensitivities(self, probes: int) -> dict[str, Sensitivity]:
        if probes not in self._stages:
            for seed in range(max(self._stages, default=0), probes):
                self._add_probe(Noise(self._amplitude, seed, self._traits))
            # A reference outside torch may sum along any axis of its inputs.
            lengths = [size for x in arrays(self._inputs) for size in x.shape]
            depth = self._traits.depth or max(lengths, default=1)
            self._stages[probes] = {
                name: expected.sensitivity(self._changes.get(name), depth, self._traits)
                for name, expected in self.arrays.items()
                if expected.blocks
            }
        return self._stages[probes]

    def _add_probe(self, noise: Noise) -> None:
        for name, values in self._probed(noise).items():
            earlier = self._changes.get(name)
            self._changes[name] = self.arrays[name].moved(earlier, values, noise.amplitude)

    def _probed(self, noise: Noise) -> dict[str, torch.Tensor]:
        """Return the arrays of one probe's result, or none if the reference refuses the noise."""
        try:
            selections = Selections(self._choices) if self._choices else None
            moved = parts(self._rerun(noise, selections)) if self._rerun else {}
        except Exception:
            return {}
        shapes = {name: getattr(part, "shape", None) for name, part in moved.items()}
        wanted = self.arrays.items()
        return {n: moved[n] for n, x in wanted if x.blocks and shapes.get(n) == x.tensor.shape}

    def _last_resorts(self, name: str, tolerance: Tolerance, score: Score) -> Iterator[Tolerance]:
        is_wide = not (tolerance.codes or tolerance.rounding.is_narrow)
        if is_wide and tolerance.is_default and score.worst <= _HOPELESS and self._in_f32:
            yield replace(tolerance, expected=self._in_f32.arrays[name])
        if ties := self._ties_of(name, tolerance):
            yield replace(tolerance, ties=ties)

    @cached_property
    def _in_f32(self) -> "Comparison | None":
        """The reference's result with its constants computed in f32."""
        with suppress(Exception):
            if self._rerun and not self._choices:
                other = self._alike(self._rerun(None, ConstantsInF32()))
                return None if self._mismatch(other._parts) else other
        return None

    def _ties_of(self, name: str, tolerance: Tolerance) -> Ties | None:
        """Probe in opposite pairs, with noise of the size of the error that rounding may make."""
        expected = self.arrays[name].tensor
        is_exact = self._selection_behind(name) is not None or expected.is_complex()
        if is_exact or not (tolerance.is_default and (tolerance.codes or self._traits.has_steps)):
            return None
        rounding = tolerance.arithmetic.rounding(torch.float32)
        amplitude = rounding.eps * (rounding.room if rounding.is_narrow else rounding.element)
        if amplitude not in self._ties:
            ranges = {n: (widened(x.tensor).real,) * 2 for n, x in self.arrays.items()}
            for seed in range(_TIE_PAIRS * (1 + rounding.is_narrow)):
                for sign in (1, -1):
                    for other, moved in self._probed(Noise(sign * amplitude, seed)).items():
                        (low, high), values = ranges[other], widened(moved).real
                        ranges[other] = low.fmin(values), high.fmax(values)
            self._ties[amplitude] = {n: (low, high) for n, (low, high) in ranges.items()}
        return self._ties[amplitude][name]

    @cached_property
    def _second_run(self) -> tuple[object, list[Selection]]:
        """The reference's result once more, without noise, and the selections that it made."""
        selections = Selections(self._choices)
        try:
            return self._rerun(None, selections) if self._rerun else None, selections.made
        except Exception:
            return None, []

    @cached_property
    def _is_random(self) -> bool:
        """Atomics on a GPU change a result's last bits from run to run, which does not count."""
        again = parts(self._second_run[0])
        return not self._mismatch(again) and any(
            self._staged(name, again[name], Arithmetic())[1].error > 1 for name in self.arrays
        )

    def _selection_behind(self, name: str) -> int | None:
        """Return the number of the reference's selection whose indices are this output."""
        wanted = self.arrays[name].tensor
        if wanted.is_floating_point() or wanted.is_complex() or wanted.dtype is torch.bool:
            return None
        made = enumerate(self._second_run[1])
        return next((number for number, selection in made if selection.gave(wanted)), None)

    def _with_ties_broken_as(
        self, found: Mapping[str, torch.Tensor], arithmetic: Arithmetic
    ) -> "Comparison | None":
        for name, part in found.items():
            tolerance = Tolerance(self.arrays[name], part.dtype, arithmetic)
            if part.is_floating_point() or not tolerance.codes or tolerance.passes(part):
                continue
            number = self._selection_behind(name)
            if number is None or number in self._choices or self._rerun is None:
                continue
            rtol = tolerance.rounding.element * tolerance.rounding.eps
            if (choice := self._second_run[1][number].tied_choice(part, rtol)) is not None:
                choices = {**self._choices, number: choice}
                return self._alike(self._rerun(None, Selections(choices)), choices=choices)
        return None


def _by_part(argument: str, amount: ByOutput, result: object) -> Mapping[str, float | None]:
    if not isinstance(amount, Mapping):
        return dict.fromkeys(parts(result), amount)
    known = aliases(result)
    if unknown := [key for key in amount if key not in known]:
        raise ValueError(
            f"{argument} names {unknown[0]!r}, which is no output; choose from {list(known)}."
        )
    broadest_first = sorted(amount, key=lambda key: key != "output")
    return {name: amount[key] for key in broadest_first for name in known[key]}
