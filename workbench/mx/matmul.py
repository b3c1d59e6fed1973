"""`wb.mx.gemm`: check the operands, sum exactly, and finish."""

import math
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import torch

from workbench.arguments import require_choice
from workbench.formats.blocks import MXFP4
from workbench.kernels.cpu import defaults
from workbench.kernels.cpu.gemm_mxfp4.config import GemmConfig
from workbench.kernels.cpu.gemm_mxfp4.layout import GROUP
from workbench.kernels.cpu.gemm_mxfp4.plan import Gemm
from workbench.kernels.cpu.runtime import fork_safe, thread_count
from workbench.mx.epilogue import Epilogue, Values, by_group, round_once
from workbench.mx.operands import Operand, OperandLike, as_operand, on_cpu, tensor_scale_of
from workbench.mx.shapes import Offsets, group_of_each_row, output_shape
from workbench.mx.summing import Stored, plan_mxfp4, sum_fast, sum_slow
from workbench.mx.tensor import MXTensor
from workbench.tensors import empty, float_name
from workbench.tracing import untraceable

TermsFor = Callable[[torch.Tensor | None], Epilogue]
"""Gives the epilogue for rows that lie in these groups."""

_MOST_REMEMBERED = 64
_remembered: dict[tuple[Any, ...], tuple[Gemm, tuple[int, ...]]] = {}
"""Plain MXFP4 products that have been checked and planned, since a small one is mostly call."""


@untraceable
@fork_safe
def gemm(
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
    out_dtype: torch.dtype = torch.float32,
    method: str = "fast",
) -> torch.Tensor:
    """`activation(alpha · row_scale · col_scale · (a @ bᵀ) + beta · c + bias)`, summed exactly.

    `a` is [..., M, K] and `b` [..., N, K]; leading axes broadcast. Each is in a block format, or a
    plain bf16, f16 or fp8 tensor. With `offsets`, `a` is [M, K] and `b` [G, N, K], and group g's
    rows stop at `offsets[g]`.

    Without an epilogue or a tensor scale the sum is rounded once, to `out_dtype`. With one it is
    rounded to float64, in which the rest runs. `alpha`, `c` and `bias` broadcast against
    [..., M, N], or have a row for each group, [G, 1, N]. `method` is "fast" or "slow"; both give
    the same bits.
    """
    has_no_terms = c is None and bias is None and row_scale is None and col_scale is None
    is_plain = has_no_terms and activation is None and method == "fast" and offsets is None
    is_plain = is_plain and type(alpha) is type(beta) is int and (alpha, beta) == (1, 0)
    if is_plain and (a_form := _form(a)) and (b_form := _form(b)):
        return _plain_gemm(a, b, (a_form, b_form), out_dtype)  # type: ignore[arg-type]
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
    epilogue = with_tensor_scales(terms_for(groups), left, right, groups)
    return gemm_with(left, right, epilogue, out_dtype, method, groups=groups)


def checked_product(
    a: OperandLike, b: OperandLike, offsets: Offsets | None, **terms: Any
) -> tuple[Operand, Operand, torch.Tensor | None, TermsFor]:
    """The operands, the group of each row if there are groups, and the epilogue's maker."""
    left, right = as_operand("a", a), as_operand("b", b)
    shape = output_shape(left, right, is_grouped=offsets is not None)

    def terms_for(groups: torch.Tensor | None) -> Epilogue:
        if groups is None:
            return Epilogue.of(shape, **terms)
        names = "alpha", "c", "bias"
        by_row: Any = {name: by_group(name, terms[name], groups, len(right)) for name in names}
        return Epilogue.of(shape, **terms | by_row)

    groups = None if offsets is None else group_of_each_row(offsets, shape[0], len(right))
    return left, right, groups, terms_for


def with_tensor_scales(
    epilogue: Epilogue, a: Operand, b: Operand, groups: torch.Tensor | None
) -> Epilogue:
    """Their product, which float64 holds exactly, becomes the last factor."""
    scales = [x.cpu().double() for x in map(tensor_scale_of, (a, b)) if x is not None]
    if not scales:
        return epilogue
    product = scales[0] * scales[1] if len(scales) == 2 else scales[0]
    if groups is not None and product.ndim:
        product = product[groups, 0]
    return epilogue.times(product.expand(output_shape(a, b, is_grouped=groups is not None)))


def _plain_gemm(
    a: MXTensor, b: MXTensor, forms: tuple[Any, Any], dtype: torch.dtype
) -> torch.Tensor:
    key = (forms, type(dtype) is torch.dtype and dtype, thread_count(), defaults.GEMM_MXFP4)
    if known := _remembered.get(key):
        run, shape = known
        out = empty(shape, dtype)
        run(a.data, a.scales, b.data, b.scales, out, 0)  # type: ignore[arg-type]
        return out
    out = gemm_with(a, b, Epilogue(), dtype, "fast")
    if out.numel() and a.shape[-1] and a.shape[-1] % GROUP == 0:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        run = plan_mxfp4(Stored.of(a), Stored.of(b), dtype, defaults.GEMM_MXFP4)
        _remembered[key] = run, tuple(out.shape)
    return out


def _form(operand: object) -> tuple[torch.Size, torch.Size] | None:
    """All that a plan depends on, for MXFP4 that the kernels can read as it lies."""
    if type(operand) is not MXTensor or operand.format is not MXFP4:
        return None
    data, scales = operand.data, operand.scales
    if scales is not None and data.is_cpu and data.is_contiguous() and scales.is_contiguous():
        return data.shape, scales.shape
    return None


@fork_safe
def gemm_with(
    a: Operand,
    b: Operand,
    epilogue: Epilogue,
    out_dtype: torch.dtype,
    method: str,
    config: GemmConfig | None = None,
    groups: torch.Tensor | None = None,
) -> torch.Tensor:
    """Tensor scales count only as far as `epilogue` has them. `groups` names each row's matrix of
    `b`; each run of equal ones is a product of its own."""
    float_name("out_dtype", out_dtype)
    require_choice("method", method, ("fast", "slow"))
    shape, device, k = output_shape(a, b, is_grouped=groups is not None), a.device, a.shape[-1]
    if device.type != "cpu":
        a, b = on_cpu("a", a), on_cpu("b", b)
    if not math.prod(shape) * k:
        sums = torch.zeros(shape, dtype=torch.float64, device="cpu")
        return round_once(epilogue.apply(sums), out_dtype).to(device)

    out = empty(shape, out_dtype)
    if groups is None and method == "slow":
        sum_slow(a, b, epilogue, out)
    elif groups is None:
        sum_fast(Stored.of(a), Stored.of(b), k, epilogue, out, config)
    elif method == "slow":
        for rows, group in _runs(groups):
            sum_slow(a[rows], b[group], epilogue.part(rows), out[rows])
    else:
        sum_fast(Stored.of(a), Stored.of(b), k, epilogue, out, config, _runs(groups))
    return out.to(device)


def _runs(groups: torch.Tensor) -> list[tuple[slice, int]]:
    names, counts = (each.tolist() for each in groups.unique_consecutive(return_counts=True))
    rows = (slice(*ends) for ends in pairwise(accumulate(counts, initial=0)))
    return list(zip(rows, names, strict=True))
