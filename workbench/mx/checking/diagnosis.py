"""Name the mistake that reproduces a wrong output: try each on a sample, then on the whole."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch

from workbench.mx.checking import misquantized, misreadings
from workbench.mx.checking.bound import Problem
from workbench.mx.checking.least_bits import unscaled_values
from workbench.mx.checking.misreadings import Misreading
from workbench.mx.matmul import TermsFor
from workbench.mx.operands import Operand
from workbench.mx.tensor import MXTensor

_SAMPLE_SIDE, _SCREEN_SIDE = 32, 16
_DECODED_ELEMENTS = 1 << 22  # of one operand of a sample
_FITTED_OUTPUTS = 16
_EVIDENCE_BITS = 24  # a few thousand candidates are tried, so chance stays out of reach
_NEAR, _FEWEST_NEAR_OUTPUTS = 0.5, 64  # an unrelated suspect is that near at a sixth of them
_MAX_REPLAY_STEPS = 1 << 13
_REPLAYED_ADDITIONS = 1 << 27
_STEP_SUMS = 1 << 19
_TIPPED_SHARE = 0.02  # a float32 rounding inside a step can tip a narrower one now and then
_ROUNDINGS = [
    (total, step) for total in (torch.float16, torch.bfloat16) for step in (torch.float32, total)
]
"""The accumulator's dtype, and that of a step's own sum."""


class Diagnosis(NamedTuple):
    cause: str
    detail: str


@dataclass(frozen=True)
class Sample:
    """Some rows and columns of one output matrix, or of one group: the worst ones, and others
    evenly spread."""

    batch: tuple[int, ...]
    rows: torch.Tensor
    cols: torch.Tensor

    @classmethod
    def of(cls, problem: Problem, errors: torch.Tensor, side: int = _SAMPLE_SIDE) -> "Sample":
        k, groups = problem.a.shape[-1], problem.groups
        *batch, row, col = (int(i) for i in np.unravel_index(int(errors.argmax()), errors.shape))
        matrix, side = errors[tuple(batch)], max(1, min(side, _DECODED_ELEMENTS // max(1, k)))

        def chosen(worst: int, scores: torch.Tensor) -> torch.Tensor:
            if len(scores) <= side:
                return torch.arange(len(scores))
            spread = torch.linspace(0, len(scores) - 1, side // 2, dtype=torch.float64).long()
            return torch.tensor(
                sorted({worst, *scores.topk(side // 2)[1].tolist(), *spread.tolist()})
            )

        first = 0
        if groups is not None:
            members = (groups == groups[row]).nonzero()
            first, matrix = int(members[0]), matrix[int(members[0]) : int(members[-1]) + 1]
        rows = first + chosen(row - first, matrix.amax(1))
        return cls(tuple(batch), rows, chosen(col, matrix.amax(0)))

    def of_output(self, output: torch.Tensor) -> torch.Tensor:
        return output[self.batch][self.rows[:, None], self.cols]

    def of_problem(self, problem: Problem) -> Problem:
        a, terms = self._of_operand(problem.a, self.rows), problem.terms.mapped(self.of_output)
        groups = None if problem.groups is None else problem.groups[self.rows]
        if groups is None:
            b = self._of_operand(problem.b, self.cols)
        elif (groups == groups[0]).all():
            b, groups = problem.b[int(groups[0]), self.cols], None
        else:
            b = problem.b[:, self.cols]
        return Problem(a, b, terms, problem.accumulator, groups)

    def _of_operand(self, side: Operand, rows: torch.Tensor) -> Operand:
        sizes = side.shape[:-2]
        own = zip(self.batch[len(self.batch) - len(sizes) :], sizes, strict=True)
        index: Any = (*(min(index, size - 1) for index, size in own), rows)
        return side[index]


@dataclass(frozen=True)
class _Replayed(Problem):
    """The problem `right`, with its sums taken as given."""

    right: Problem
    given: torch.Tensor

    @property
    def _row_least_bits(self) -> tuple[torch.Tensor, ...]:
        return self.right._row_least_bits

    @property
    def sums(self) -> torch.Tensor:
        return self.given

    @property
    def _magnitudes(self) -> torch.Tensor:
        return self.given.abs()


def diagnose(
    problem: Problem, output: torch.Tensor, errors: torch.Tensor, terms_for: TermsFor
) -> list[Diagnosis]:
    """Return each cause that reproduces `output`. Plain operands may fit several."""
    if problem.a.shape[-1] == 0 or not output.nan_to_num(0, 0, 0).any():
        return []  # Nothing but zeros, infs and NaNs could come from anywhere.
    sample = Sample.of(problem, errors)
    small, found = sample.of_problem(problem), sample.of_output(output)
    telling = (sample.of_output(errors) > 1) & found.isfinite()

    diagnoses: dict[str, str] = {}
    fitted = _fitted_misreadings(problem, small, found, telling)
    regrouped = _fitted_groups(problem, output, errors, sample.cols, terms_for)
    for cause, detail, suspect in (*misreadings.fixed_misreadings(problem), *fitted, *regrouped):
        if (
            cause not in diagnoses
            and _passes(part := sample.of_problem(suspect), found)
            and _evidence(small, part, found, telling) >= _EVIDENCE_BITS
            and _passes(suspect, output)
        ):
            diagnoses[cause] = detail
    if _is_transposed(problem, output):
        diagnoses["output_transposed"] = "the output is stored transposed"
    is_wide = problem.accumulator.dtype.itemsize > 2  # A stated 16-bit one is no mistake.
    if not diagnoses and is_wide and (rounding := _narrow_accumulator(problem, output, errors)):
        diagnoses["low_precision_accumulator"] = rounding
    if not diagnoses and (nearest := _misquantized(problem, output, errors, sample)):
        return [nearest]
    return [Diagnosis(*each) for each in diagnoses.items()]


def quantizer_hint(problem: Problem, output: torch.Tensor, errors: torch.Tensor) -> str:
    """A sentence, if an output that no cause reproduces may come from other quantized operands."""
    sides = [side for side in (problem.a, problem.b) if isinstance(side, MXTensor)]
    if not sides or not problem.a.shape[-1]:
        return ""
    advice = "Pass the kernel's own operands, and try them with wb.mx.check_quantizer."
    if not output.any() and any(side.tensor_scale is not None for side in sides):
        return f" A quantizer that is given its tensor scale's reciprocal can give zeros. {advice}"
    sample = Sample.of(problem, torch.zeros_like(errors))
    exact = sample.of_problem(problem).exact()
    share = (sample.of_output(output) - exact).abs().median() / exact.abs().median()
    noise = max(2.0**-side.format.element.mantissa_bits for side in sides) / 4
    if noise / 4 < share < min(4 * noise, 0.4):
        return f" Errors of this size come from quantizing anew, as along another axis. {advice}"
    return ""


def _misquantized(
    problem: Problem, output: torch.Tensor, errors: torch.Tensor, sample: Sample
) -> Diagnosis | None:
    """The quantizer saw the original values, which are not at hand, so a near match counts too."""
    small, found = sample.of_problem(problem), sample.of_output(output)
    telling = (sample.of_output(errors) > 1) & found.isfinite()
    near = []
    for cause, detail, suspect in misquantized.suspects(problem):
        part = sample.of_problem(suspect)
        is_likely = (
            _passes(part, found) and _evidence(small, part, found, telling) >= _EVIDENCE_BITS
        )
        if is_likely and _passes(suspect, output):
            return Diagnosis(cause, detail)
        if cause == "operand_transposed":  # With other roundings, that is `wrong_axis`.
            continue
        if (misfit := _misfit(small, part, found)) < _NEAR and _misfit(
            problem, suspect, output
        ) < _NEAR:
            near.append((misfit, Diagnosis(cause, f"up to the noise of quantizing, {detail}")))
    return min(near)[1] if near else None


def _misfit(right: Problem, suspect: Problem, found: torch.Tensor) -> float:
    """The median distance from the suspect, as a share of that from the right result or from 0."""
    blank = right.epilogue.apply(torch.zeros(found.shape, dtype=torch.float64))
    plain = torch.minimum((found - right.exact()).abs(), (found - blank).abs())
    shares = ((found - suspect.exact()).abs() / plain).nan_to_num(math.inf)[found != blank]
    return float(shares.median()) if len(shares) >= _FEWEST_NEAR_OUTPUTS else math.inf


def _passes(problem: Problem, output: torch.Tensor) -> bool:
    return bool(problem.errors(output).max() <= 1)


def _evidence(
    right: Problem, suspect: Problem, found: torch.Tensor, telling: torch.Tensor
) -> float:
    """In bits, how rarely chance would put errors at just these places, and with these values."""
    tolerance = suspect.tolerance(found.dtype)
    misses = (found - right.exact()).abs() / tolerance
    odds = misses * (telling.numel() / max(1, int(telling.sum())))
    bits = odds.log2().nan_to_num(0).clamp(0, _EVIDENCE_BITS / 2)  # one output proves nothing
    return float(bits[telling & (found.abs() > tolerance)].sum())  # Else any small value fits.


def _is_transposed(problem: Problem, output: torch.Tensor) -> bool:
    *batch, m, n = problem.shape
    undone = [output.reshape(*batch, n, m).mT]
    if m != n:
        undone.append(output.mT.reshape(problem.shape))
    return any(_passes(problem, each) for each in undone)


def _fitted_misreadings(
    problem: Problem, small: Problem, found: torch.Tensor, telling: torch.Tensor
) -> Iterator[Misreading]:
    """The power of two, and the length of K, that best fit a few wrong outputs."""
    spots = (telling & small.sums.isfinite()).nonzero()
    if not len(spots):
        return
    rows, cols = spots[:: math.ceil(len(spots) / _FITTED_OUTPUTS)].T
    values = found[rows, cols].double()
    sizes = (values - small.exact((rows, cols))).abs()

    def best(candidates: torch.Tensor) -> list[int]:
        results = small.epilogue.apply(candidates, (rows, cols))
        misfits = ((results - values).abs() / sizes).nan_to_num(math.inf).sum(1)
        return (misfits == misfits.min()).nonzero().flatten().tolist()

    if any(getattr(side, "scales", None) is not None for side in (problem.a, problem.b)):
        exponents = torch.arange(-256, 257, dtype=torch.float64)
        fit = best(exponents.exp2()[:, None] * small.sums[rows, cols])[0]
        yield misreadings.with_scale_bias(problem, int(exponents[fit]))
    terms = unscaled_values(small.a[rows]) * unscaled_values(small.b[cols])
    lengths = [index + 1 for index in best(terms.cumsum(1).T)]
    roundest = max(lengths, key=lambda length: length & -length)
    yield misreadings.with_k_tail_dropped(problem, roundest)


def _fitted_groups(
    problem: Problem,
    output: torch.Tensor,
    errors: torch.Tensor,
    cols: torch.Tensor,
    terms_for: TermsFor,
) -> Iterator[Misreading]:
    """The group whose weights best fit each wrong row, with that group's bias or the row's own."""
    if (groups := problem.groups) is None:
        return
    rows = (errors.amax(1) > 1).nonzero().flatten()
    a, part = problem.a[rows], (rows[:, None], cols)
    for terms_of in (terms_for, lambda _: problem.terms)[: 1 if problem.terms.is_empty else 2]:
        misfits = []
        for group in range(len(problem.b)):
            terms = terms_of(torch.full_like(groups, group)).part(part)
            result = Problem(a, problem.b[group, cols], terms, problem.accumulator, None).exact()
            misfits.append((result - output[part]).abs().nan_to_num(math.inf).sum(1))
        taken = groups.index_put((rows,), torch.stack(misfits).argmin(0))
        if (taken[rows] != groups[rows]).all():
            first = int(rows[0])
            detail = (
                f"row {first}, of group {int(groups[first])}, is multiplied by the weights of "
                f"group {int(taken[first])}, and {len(rows):,} of {len(groups):,} rows have "
                "another group's; offsets[g] is where group g stops"
            )
            yield Misreading(
                "wrong_group", detail, replace(problem, terms=terms_of(taken), groups=taken)
            )


def _narrow_accumulator(problem: Problem, output: torch.Tensor, errors: torch.Tensor) -> str | None:
    """Replay the sum in 16 bits, for each usual count of elements between roundings."""
    k = problem.a.shape[-1]
    steps = {1 << power for power in range(k.bit_length())}
    steps |= {math.ceil(k / splits) for splits in range(1, 9)}
    screen = _Replay(Sample.of(problem, errors, _SCREEN_SIDE), problem, output, errors)
    for step in sorted((step for step in steps if k <= step * _MAX_REPLAY_STEPS), reverse=True):
        for (dtype, step_dtype), gain in product(_ROUNDINGS, screen.gains):
            if screen.explained(step, dtype, step_dtype, gain) is None:
                continue
            side = math.isqrt(_REPLAYED_ADDITIONS // math.ceil(k / step))
            wide = _Replay(Sample.of(problem, errors, side), problem, output, errors)
            if (wide.explained(step, dtype, step_dtype, gain) or 0) >= _EVIDENCE_BITS:
                when = f"after every {step} of K = {k} elements"
                if step == k:
                    when = "at its end; if the kernel wrote that dtype, pass its output unconverted"
                return f"the sum is rounded to {str(dtype).removeprefix('torch.')} {when}"
    return None


class _Replay:
    def __init__(
        self, sample: Sample, problem: Problem, output: torch.Tensor, errors: torch.Tensor
    ) -> None:
        self._right, self._found = sample.of_problem(problem), sample.of_output(output)
        self._wrong = sample.of_output(errors) > 1
        self._decoded = [unscaled_values(side).T for side in (self._right.a, self._right.b)]
        # A kernel may apply the tensor scales after the sum, or before it.
        self.gains = dict.fromkeys((1.0, float(self._right.tensor_scales[0, 0])))

    def explained(
        self, step: int, dtype: torch.dtype, step_dtype: torch.dtype, gain: float
    ) -> float | None:
        """The bits of evidence for this accumulator, or None if it gives another output."""
        right, found = self._right, self._found
        total = torch.zeros(found.shape, dtype=dtype)
        for sums in self._step_sums(step):
            for addend in sums.mul_(gain).to(step_dtype):
                total += addend
        given = total.double() / gain
        suspect = _Replayed(right.a, right.b, right.terms, right.accumulator, None, right, given)
        missed, result = suspect.errors(found) > 1, suspect.exact()
        tipped = 4 * torch.finfo(dtype).eps * result.nan_to_num(0, 0, 0).abs().max()
        is_near = ((found - result).abs() <= tipped)[missed].all()
        if not is_near or missed.sum() > _TIPPED_SHARE * self._wrong.sum():
            return None
        return _evidence(right, suspect, found, self._wrong & ~missed & found.isfinite())

    def _step_sums(self, step: int) -> Iterator[torch.Tensor]:
        """[steps, rows, columns], some steps at a time."""
        length = step * max(1, _STEP_SUMS // self._found.numel())
        for a, b in zip(*(side.split(length) for side in self._decoded), strict=True):
            whole = len(a) - len(a) % step
            yield a[:whole].unflatten(0, (-1, step)).mT @ b[:whole].unflatten(0, (-1, step))
            if whole < len(a):
                yield (a[whole:].T @ b[whole:])[None]
