"""`wb.mx.check` judges a GEMM's output, and says why it is wrong."""

import math
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch

from workbench.kernels.cpu.runtime import fork_safe
from workbench.mx.checking.bound import Accumulator, Problem
from workbench.mx.checking.diagnosis import Diagnosis, Sample, diagnose, quantizer_hint
from workbench.mx.checking.report import Report, counted, percent
from workbench.mx.checking.short_sums import ShortSums
from workbench.mx.epilogue import Values
from workbench.mx.matmul import TermsFor, checked_product
from workbench.mx.operands import OperandLike, on_cpu
from workbench.mx.parts import require_values
from workbench.mx.shapes import Offsets
from workbench.tensors import as_tensor, float_name
from workbench.verdict import Flag, FlagKind

_UNKNOWN = Diagnosis("unknown", "none of the usual mistakes reproduces the output")
_WAY_OUT = "Test at a smaller K, or on wb.mx.revealing_operands for this accumulator."
_BLIND_SHARE_WORTH_A_DOUBT = 0.25
_HOPPER = Accumulator.of(torch.float32, "sm_90")
_USUAL_STRETCH = 128
_ROUNDING_MISTAKES = ("operands_rounded", "low_precision_accumulator")
"""No short adder imitates these. Its cuts can imitate others, such as a dropped tail of K."""


@counted
@fork_safe
def check(
    output: torch.Tensor | np.ndarray,
    a: OperandLike,
    b: OperandLike,
    *,
    offsets: Offsets | None = None,
    alpha: Values = 1,
    beta: float = 0,
    c: Values | None = None,
    bias: Values | None = None,
    row_scale: Values | None = None,
    col_scale: Values | None = None,
    activation: str | None = None,
    accumulator: torch.dtype | int = torch.float32,
    target: str | None = None,
    promote_every: int | None = None,
) -> Report:
    """Judge a kernel's `output` against the exact `gemm(a, b, ...)`, and say why it is wrong.

    Where the terms prove that the accumulator adds them exactly in any order, only the rounding
    to `output`'s dtype is allowed. Elsewhere the errors must be of the size that such an
    accumulator makes, no known mistake may explain them, and zeros must not pass. `accumulator`
    is a dtype that rounds to nearest, or the number of significant bits of one that truncates.

    `target`, such as "sm_90", allows what that card's tensor cores lose. A short fp8 sum is taken
    to be promoted to `accumulator` wherever a scale changes, and after `promote_every` elements.
    """
    found = as_tensor("output", output)
    require_values("output", found)
    found = found.detach().cpu()
    float_name("output's dtype", found.dtype)
    left, right, groups, terms_for = checked_product(
        a,
        b,
        offsets,
        alpha=alpha,
        beta=beta,
        c=c,
        bias=bias,
        row_scale=row_scale,
        col_scale=col_scale,
        activation=activation,
    )
    left, right = on_cpu("a", left), on_cpu("b", right)
    adder = Accumulator.of(accumulator, target, promote_every)
    problem = Problem(left, right, terms_for(groups), adder, groups)
    shape = problem.shape
    is_transposed = found.shape != shape
    if is_transposed and found.shape != (*shape[:-2], shape[-1], shape[-2]):
        raise ValueError(
            f"output has shape {tuple(found.shape)}, but a {tuple(left.shape)} and b "
            f"{tuple(right.shape)} give {shape}; cut off any padding, or reshape it."
        )
    # The context slows every torch call, so it is entered only where it changes something.
    with nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"):
        return _misshapen(problem, found) if is_transposed else _judged(problem, found, terms_for)


def _judged(problem: Problem, output: torch.Tensor, terms_for: TermsFor) -> Report:
    errors = problem.errors(output)
    if not errors.numel() or not (error := float(errors.max())):
        return _passed(problem, output, errors)
    if error > 1:
        diagnoses = diagnose(problem, output, errors, terms_for)
        if diagnoses or not _passes_on_a_sample(problem, output, errors, running_sums=True):
            return _failed(problem, output, errors, diagnoses)
        problem = problem.with_running_sums()
        if (errors := problem.errors(output)).max() > 1:
            return _failed(problem, output, errors, [])
    elif (report := _named_within_tolerance(problem, output, errors, terms_for)) is not None:
        return report

    shares = problem.blind_shares(output.dtype)
    if (blind_share := next(shares, 0.0)) == 1 and all(share == 1 for share in shares):
        message = (
            "inconclusive: this accumulator may lose so much of these sums that zeros would pass "
            f"too. {_WAY_OUT}"
        )
        return Report(
            False, "inconclusive", message, float(errors.max()), 0.0, _worst(errors), errors
        )
    return _passed(problem, output, errors, blind_share)


def _named_within_tolerance(
    problem: Problem, output: torch.Tensor, errors: torch.Tensor, terms_for: TermsFor
) -> Report | None:
    """At a large K the tolerance has room for a small mistake. One that can be named fails."""
    strict, has_long_sums = problem.stricter(), _long_sums(problem) is not None
    if has_long_sums:
        strict = _with_short_sums(strict, None)
    if errors.max() <= strict.accumulator.order_share:
        return None
    if _passes_on_a_sample(strict, output, errors):
        return None
    errors = strict.errors(output)
    diagnoses = diagnose(strict, output, errors, terms_for)
    diagnoses = [x for x in diagnoses if x.cause in _ROUNDING_MISTAKES or not has_long_sums]
    return _failed(strict, output, errors, diagnoses) if diagnoses else None


def _long_sums(problem: Problem) -> ShortSums | None:
    """The fp8 adder, if it may go for longer than usual without promotion."""
    short = problem.accumulator.short_sums
    return short if short and short.length(problem.a, problem.b) > _USUAL_STRETCH else None


def _with_short_sums(problem: Problem, short: ShortSums | None) -> Problem:
    return replace(problem, accumulator=replace(problem.accumulator, short_sums=short))


def _promotion_doubts(problem: Problem, output: torch.Tensor, errors: torch.Tensor) -> list[Flag]:
    """One, if the pass rests on the guess that the kernel does not promote."""
    short = _long_sums(problem)
    if short is None or short.promote_every:
        return []
    promoting = _with_short_sums(problem, replace(short, promote_every=_USUAL_STRETCH))
    if _passes_on_a_sample(promoting, output, errors):
        return []
    small, length = (
        Sample.of(problem, errors).of_problem(problem),
        short.length(problem.a, problem.b),
    )
    share = float((small.tolerance(output.dtype) / small.exact().abs()).nanmedian())
    text = (
        f"It passes only if the kernel adds up to {length:,} fp8 products without promotion, which "
        f"leaves room for a mistake of {percent(share)} of a typical output. State promote_every, "
        "and test on wb.mx.revealing_operands for this target too."
    )
    return [Flag(FlagKind.CHECK_REMARK, text)]


def _passed(
    problem: Problem, output: torch.Tensor, errors: torch.Tensor, blind_share: float = 0.0
) -> Report:
    count, doubts = errors.numel(), []
    error = float(errors.max()) if count else 0.0
    if overflows := problem.overflows(output):
        text = (
            f"{overflows:,} of {count:,} elements are inf or NaN where the exact result is finite, "
            "since a sum in that accumulator can overflow here. Test with smaller values."
        )
        doubts.append(Flag(FlagKind.WEAK_GATE, f"This proves little: {text}"))
    if blind_share >= _BLIND_SHARE_WORTH_A_DOUBT:
        text = f"0 would pass for about {blind_share:.0%} of the elements. {_WAY_OUT}"
        doubts.append(Flag(FlagKind.CHECK_REMARK, f"This proves little: {text}"))
    if worst := _worst(errors) if error else None:
        doubts += _promotion_doubts(problem, output, errors)
        outcome = f"within tolerance. {_example(problem, output, errors, worst)}"
    else:
        outcome = "within tolerance" if overflows else "the exact result, rounded"
    message = " ".join(
        [f"Passed: all {count:,} elements are {outcome}.", *(x.text for x in doubts)]
    )
    return Report(True, None, message, error, 0.0, worst, errors, tuple(doubts))


def _failed(
    problem: Problem, output: torch.Tensor, errors: torch.Tensor, diagnoses: list[Diagnosis]
) -> Report:
    bad, count, worst = int((errors > 1).sum()), errors.numel(), _worst(errors)
    first, *others = diagnoses or [_UNKNOWN]
    message = (
        f"{first.cause}: {first.detail}. {bad:,} of {count:,} elements ({percent(bad / count)}) "
        f"are wrong. {_example(problem, output, errors, worst)}."
    )
    if others:
        message += (
            f" On these operands {' and '.join(other.cause for other in others)} would give the "
            "same output; wb.mx.revealing_operands tells them apart."
        )
    if not diagnoses and _fits_short_fp8_sums(problem, output, errors):
        message += (
            " The fp8 tensor cores of sm_89 and sm_90 can lose this much. If it ran there, pass "
            'target="sm_90" (or the looser accumulator=14), here and to wb.mx.revealing_operands.'
        )
    elif not diagnoses:
        message += quantizer_hint(problem, output, errors)
    error = float(errors.max())
    return Report(False, first.cause, message, error, bad / count, worst, errors)


def _example(
    problem: Problem, output: torch.Tensor, errors: torch.Tensor, worst: tuple[int, ...]
) -> str:
    spot, error = tuple(slice(index, index + 1) for index in worst), float(errors[worst])
    size = f", {error:.3g} times its tolerance" if math.isfinite(error) else ""
    return (
        f"The worst, at {list(worst)}, is {float(output[spot]):.9g} for an exact "
        f"{float(problem.exact(spot)):.9g}{size}"
    )


def _worst(errors: torch.Tensor) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(errors.numpy().argmax(), errors.shape))


def _passes_on_a_sample(
    problem: Problem, output: torch.Tensor, errors: torch.Tensor, running_sums: bool = False
) -> bool:
    """The sample holds the elements that are worst by `errors`."""
    sample = Sample.of(problem, errors)
    small = sample.of_problem(problem)
    small = small.with_running_sums() if running_sums else small
    return bool(small.errors(sample.of_output(output)).max() <= 1)


def _fits_short_fp8_sums(problem: Problem, output: torch.Tensor, errors: torch.Tensor) -> bool:
    assert _HOPPER.short_sums is not None
    if problem.accumulator.short_sums or not _HOPPER.short_sums.length(problem.a, problem.b):
        return False
    return _passes_on_a_sample(replace(problem, accumulator=_HOPPER), output, errors)


def _misshapen(problem: Problem, output: torch.Tensor) -> Report:
    is_right = bool((problem.errors(output.mT) <= 1).all())
    cause = "output_transposed" if is_right else _UNKNOWN.cause
    message = (
        f"{cause}: the output has shape {tuple(output.shape)}, not {problem.shape}, and its "
        f"transpose is {'right' if is_right else 'wrong too'}."
    )
    errors = torch.full(output.shape, math.inf, dtype=torch.float32)
    return Report(False, cause, message, math.inf, 1.0, (0,) * output.ndim, errors)
