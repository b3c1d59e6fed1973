"""The default gate: hold each element of an output against the reference's."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from workbench.experiment.gate import diagnosis
from workbench.experiment.gate.expected import Expected, Precision, Stated, Tolerance, widened
from workbench.experiment.gate.outputs import WithGradients, aliases, parts
from workbench.experiment.gate.sensitivity import Noise, Probe
from workbench.experiment.operands import Arguments
from workbench.verdict import Status, Verdict, wrong

ByOutput = float | Mapping[str | int, float] | None

_PROBES = (1, 2, 4, 8)  # Outputs that are in doubt are judged again after each of these counts.
_HOPELESS = 100  # Times the tolerance of two probes. Six more do not widen it that much.


class ToleranceGate:
    """`probe` is called only for outputs that would fail without it.

    `scalar_dtype` is the precision behind a bare Python float.
    """

    def __init__(
        self,
        expected: object,
        rtol: ByOutput = None,
        atol: ByOutput = None,
        scalar_dtype: torch.dtype = torch.float64,
        probe: Probe | None = None,
        inputs: Arguments = (),
    ) -> None:
        self._scalar_dtype, self._probe, self.probes = scalar_dtype, probe, 0
        self._parts = parts(expected)
        rtols, atols = _by_part("rtol", rtol, expected), _by_part("atol", atol, expected)
        self._arrays = {
            name: Expected(part, Stated(rtols.get(name), atols.get(name)))
            for name, part in self._parts.items()
            if isinstance(part, torch.Tensor)
        }
        if not self._arrays:
            raise TypeError(
                f"reference returned {type(expected).__name__}, which holds no numbers; "
                "return arrays, or pass check=."
            )
        self._gradients = set(expected.gradients if isinstance(expected, WithGradients) else ())
        self._noise = Noise((inputs, expected))

    def judge(self, output: object, precision: Precision = None) -> Verdict:
        found = parts(output, self._scalar_dtype)
        if list(found) != list(self._parts):
            return wrong(f"returned {', '.join(found)}; the reference has {', '.join(self._parts)}")
        verdicts = {name: self._judge_part(name, x, precision) for name, x in found.items()}
        name = max(verdicts, key=lambda name: verdicts[name].error)
        worst = replace(verdicts[name], abs_error=max(x.abs_error for x in verdicts.values()))
        if worst.ok:
            return worst
        if not worst.reason:
            worst = self._explained(worst, name, found[name], precision)
        others = [other for other, each in verdicts.items() if other != name and not each.ok]
        also = f"; also wrong: {', '.join(others)}" if others else ""
        return replace(worst, reason=worst.reason + also)

    def passing_controls(self, output: object, precision: Precision = None) -> list[str]:
        """The plainly wrong outputs that would have passed in place of `output`, a right one."""
        controls = []
        for name, found in parts(output, self._scalar_dtype).items():
            expected = self._arrays.get(name)
            is_gradient = name in self._gradients  # That of a sum is constant, whatever the inputs.
            if expected is None or not len(expected.flat) or (is_gradient and expected.is_zero):
                continue
            can_shuffle = len(expected.flat) > 1 and not is_gradient
            tolerance = expected.tolerance(found.dtype, precision)
            for control, make in NEGATIVE_CONTROLS.items():
                fakes = ((make(expected.flat[part]), part) for part in expected.chunks())
                if (can_shuffle or control == "zeros") and all(
                    _errors(fake, expected, part, tolerance)[0].max() <= 1 for fake, part in fakes
                ):
                    controls.append(control if name == "output" else f"{control} in {name}")
        return controls

    def would_take(self, fake: torch.Tensor, output: object, precision: Precision) -> bool:
        """Whether `fake` would pass in place of each part of `output` that has its shape."""
        passes = [
            self._passes(name, fake, found.dtype, precision)
            for name, found in parts(output, self._scalar_dtype).items()
            if name in self._arrays and found.shape == fake.shape
        ]
        return bool(passes) and all(passes)

    def _passes(
        self, name: str, found: torch.Tensor, dtype: torch.dtype, precision: Precision
    ) -> bool:
        expected = self._arrays[name]
        scores = _scores(found, expected, expected.tolerance(dtype, precision))
        return all(errors.max() <= 1 for errors, _ in scores)

    def _judge_part(self, name: str, found: Any, precision: Precision) -> Verdict:
        wanted = self._parts[name]
        if not (isinstance(found, torch.Tensor) and isinstance(wanted, torch.Tensor)):
            if type(found) is type(wanted) and found == wanted:
                return Verdict(error=0.0, abs_error=0.0)
            return wrong(f"{name} is {found!r:.60}; the reference has {wanted!r:.60}")
        if found.shape != wanted.shape:
            shapes = tuple(found.shape), tuple(wanted.shape)
            return wrong(f"{name} has shape {shapes[0]}; the reference has {shapes[1]}")

        expected = self._arrays[name]
        while True:
            in_doubt = expected.is_sensitive_to_rounding(found.dtype) and self.probes < _PROBES[-1]
            worst = distance = 0.0
            for errors, far in _scores(found, expected, expected.tolerance(found.dtype, precision)):
                worst, distance = max(worst, float(errors.max())), max(distance, far)
                if worst > 1 and in_doubt and self.probes < 2:
                    break
            if worst <= 1 or not in_doubt or (worst > _HOPELESS and self.probes >= 2):
                status = Status.OK if worst <= 1 else Status.WRONG
                return Verdict(status, error=worst, abs_error=distance)
            self._probe_more()

    def _probe_more(self) -> None:
        goal = next(count for count in _PROBES if count > self.probes)
        try:
            while self._probe and self.probes < goal:
                moved = parts(self._probe(self._noise))
                self.probes += 1
                for name, expected in self._arrays.items():
                    if moved[name].shape == expected.shape:
                        expected.add_probe(moved[name], self._noise.amplitude)
        except Exception:  # Noise may take an input out of the reference's domain.
            self._probe = None
        self.probes = goal if self._probe else _PROBES[-1]
        for expected in self._arrays.values() if self.probes > 1 else ():
            expected.assume_sensitivity()

    def _explained(
        self, failure: Verdict, name: str, found: torch.Tensor, precision: Precision
    ) -> Verdict:
        expected, found = self._arrays[name], found.clone()  # A thread may still be writing it.
        scores = _scores(found, expected, expected.tolerance(found.dtype, precision))
        errors = torch.cat([each.float() for each, _ in scores]).reshape(found.shape).cpu()
        if not (errors > 1).any():
            return replace(failure, reason=f"{name} is just past its tolerance")
        at = int(errors.argmax())
        index = [int(i) for i in np.unravel_index(at, found.shape)]
        values = (_number(x.reshape(-1)[at].item()) for x in (found, expected.flat))
        message = (
            f"{int((errors > 1).sum()):,} of {found.numel():,} values of {name} are off: "
            f"at {index} it is {', not '.join(values)}"
        )

        def score(values: torch.Tensor, other: Precision) -> float:
            tolerance = expected.tolerance(found.dtype, other or precision)
            return max(float(each.max()) for each, _ in _scores(values, expected, tolerance))

        kind = diagnosis.kind_of_failure(found.to(expected.flat.device), expected, errors, score)
        return replace(failure, reason="; ".join(filter(None, (message, kind))), errors=errors)


def _shuffled(values: torch.Tensor) -> torch.Tensor:
    # A rotation moves every value, which a random order of a few values may not.
    return values.reshape(-1).roll(1).reshape(values.shape)


NEGATIVE_CONTROLS = {
    "zeros": lambda values: torch.zeros_like(values),
    "a shuffled reference": _shuffled,
}


def _number(value: complex) -> str:
    return str(value) if isinstance(value, int) else f"{value:.7g}"


def _by_part(argument: str, amount: ByOutput, expected: object) -> Mapping[str, float | None]:
    if not isinstance(amount, Mapping):
        return dict.fromkeys(parts(expected), amount)
    known = aliases(expected)
    if unknown := [key for key in amount if key not in known]:
        raise ValueError(
            f"{argument} names {unknown[0]!r}, which is no output; choose from {list(known)}."
        )
    broadest_first = sorted(amount, key=lambda key: key != "output")
    return {name: amount[key] for key in broadest_first for name in known[key]}


def _scores(
    found: torch.Tensor, expected: Expected, tolerance: Tolerance
) -> Iterator[tuple[torch.Tensor, float]]:
    flat = found.reshape(-1)
    return (_errors(flat[part], expected, part, tolerance) for part in expected.chunks())


def _errors(
    found: torch.Tensor, expected: Expected, part: slice, tolerance: Tolerance
) -> tuple[torch.Tensor, float]:
    """Each element's error over its tolerance, and the largest absolute error."""
    wanted = expected.flat[part]
    found = found.to(wanted.device)
    wide_found, wide_wanted = widened(found), widened(wanted)
    distance = (wide_found - wide_wanted).abs()
    if not any(x.is_floating_point() or x.is_complex() for x in (found, wanted)):
        # float64 cannot tell large integers apart.
        distance = distance.maximum((found.long() != wanted.long()).double())
    errors = distance / tolerance(part, wide_wanted.abs())
    if not errors.max().isfinite():
        agree = (distance == 0) | (wide_found.isinf() & (wide_found == wide_wanted))
        agree |= wide_found.isnan() & wide_wanted.isnan()
        if found.is_floating_point() and not wanted.is_complex():
            agree |= wide_found.isinf() & (wide_found == wanted.to(found.dtype).double())
        errors, distance = (
            x.nan_to_num_(math.inf, math.inf).masked_fill_(agree, 0.0) for x in (errors, distance)
        )
    return errors, float(distance.max())
