"""`wb.mx.check`."""

import math
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch

from workbench.kernels.cpu.runtime import fork_safe
from workbench.mx.checking.bound import Accumulator, Problem
from workbench.mx.checking.diagnosis import Finding, Sample, diagnose
from workbench.mx.checking.report import Report, percent
from workbench.mx.epilogue import Values
from workbench.mx.matmul import TermsFor, checked_product
from workbench.mx.operands import OperandLike, on_cpu
from workbench.mx.parts import require_values
from workbench.mx.shapes import Offsets
from workbench.tensors import as_tensor, float_name

_UNKNOWN = Finding("unknown", "none of the usual mistakes reproduces the output")
_BLIND_SHARE_WORTH_A_WARNING = 0.25
_SHORT_FP8_BITS = 14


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
) -> Report:
    """Judge a kernel's `output` against the exact `gemm(a, b, ...)`, and say why it is wrong.

    Where the terms prove that the accumulator adds them exactly in any order, only the rounding
    to `output`'s dtype is allowed; elsewhere, the worst case of any order. `accumulator` is a
    dtype that rounds to nearest, or the number of significant bits of one that truncates.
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
    problem = Problem(left, right, terms_for(groups), Accumulator.of(accumulator), groups)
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
    count = errors.numel()
    error = float(errors.max()) if count else 0.0
    if error <= 1 and (overflows := problem.overflows(output)):
        message = (
            f"Passed: but {overflows:,} of {count:,} elements are inf or NaN where the exact "
            "result is finite. This proves little: a sum in that accumulator can overflow here. "
            "Test with smaller values."
        )
        return Report(True, None, message, error, 0.0, _worst(errors) if error else None, errors)
    if error == 0:
        message = f"Passed: all {count:,} elements are the exact result, rounded."
        return Report(True, None, message, 0.0, 0.0, None, errors)

    worst = _worst(errors)
    spot = tuple(slice(index, index + 1) for index in worst)
    example = (
        f"The worst, at {list(worst)}, is {float(output[spot]):.9g} for an exact "
        f"{float(problem.exact(spot)):.9g}"
    )
    if math.isfinite(error):
        example += f", {error:.3g} times its tolerance"
    if error <= 1:
        message = f"Passed: all {count:,} elements are within tolerance. {example}."
        if (blind := problem.blind_share(output.dtype)) >= _BLIND_SHARE_WORTH_A_WARNING:
            message += (
                f" This proves little: the worst case is so wide here that 0 would pass for about "
                f"{blind:.0%} of the elements. Test at a smaller K, or on "
                "wb.mx.revealing_operands for this accumulator."
            )
        message += _doubt(problem, output, errors, terms_for)
        return Report(True, None, message, error, 0.0, worst, errors)

    bad = int((errors > 1).sum())
    first, *others = diagnose(problem, output, errors, terms_for) or [_UNKNOWN]
    message = (
        f"{first.cause}: {first.detail}. {bad:,} of {count:,} elements ({percent(bad / count)}) "
        f"are wrong. {example}."
    )
    if others:
        message += (
            f" On these operands {' and '.join(other.cause for other in others)} would give the "
            "same output; wb.mx.revealing_operands tells them apart."
        )
    if first is _UNKNOWN and _fits_short_fp8_sums(problem, output, errors):
        message += (
            f" The fp8 tensor cores of sm_89 and sm_90 can lose this much. If it ran there, pass "
            f"accumulator={_SHORT_FP8_BITS}, here and to wb.mx.revealing_operands."
        )
    return Report(False, first.cause, message, error, bad / count, worst, errors)


def _worst(errors: torch.Tensor) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(errors.numpy().argmax(), errors.shape))


def _worst_would_pass(other: Problem, output: torch.Tensor, errors: torch.Tensor) -> bool:
    sample = Sample.of(other, errors)
    return bool(sample.of_problem(other).errors(sample.of_output(output)).max() <= 1)


def _fits_short_fp8_sums(problem: Problem, output: torch.Tensor, errors: torch.Tensor) -> bool:
    sides = problem.a, problem.b
    if not all(isinstance(side, torch.Tensor) and side.itemsize == 1 for side in sides):
        return False
    short = replace(problem, accumulator=Accumulator.of(_SHORT_FP8_BITS))
    return _worst_would_pass(short.with_random_roundings(), output, errors)


def _doubt(
    problem: Problem, output: torch.Tensor, errors: torch.Tensor, terms_for: TermsFor
) -> str:
    """At a large K the worst case has room for small mistakes, which rounding seldom needs."""
    likely = problem.with_random_roundings()
    if errors.max() <= likely.accumulator.roundoff / problem.accumulator.roundoff:
        return ""
    if _worst_would_pass(likely, output, errors):
        return ""
    findings = diagnose(likely, output, likely.errors(output), terms_for)
    fit = f", and {findings[0].cause} reproduces them: {findings[0].detail}" if findings else ""
    return (
        f" Be wary: the errors are larger than roundings of random sign give{fit}. Confirm on "
        "wb.mx.revealing_operands, or at a smaller K."
    )


def _misshapen(problem: Problem, output: torch.Tensor) -> Report:
    is_right = bool((problem.errors(output.mT) <= 1).all())
    cause = "output_transposed" if is_right else _UNKNOWN.cause
    message = (
        f"{cause}: the output has shape {tuple(output.shape)}, not {problem.shape}, and its "
        f"transpose is {'right' if is_right else 'wrong too'}."
    )
    errors = torch.full(output.shape, math.inf, dtype=torch.float32)
    return Report(False, cause, message, math.inf, 1.0, (0,) * output.ndim, errors)
