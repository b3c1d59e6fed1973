"""`wb.mx.gemm`: check the operands, sum exactly, and finish."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from workbench.arguments import require_choice
from workbench.formats.blocks import MAX_BLOCK
from workbench.formats.elements import E2M1
from workbench.formats.scales import SCALE_BIAS
from workbench.kernels.cpu import defaults
from workbench.kernels.cpu.gemm_mxfp4 import plan as fast
from workbench.kernels.cpu.gemm_mxfp4.config import GemmConfig
from workbench.kernels.cpu.gemm_mxfp4.layout import GROUP, GROUP_BYTES
from workbench.kernels.cpu.runtime import fork_safe, thread_count
from workbench.mx.epilogue import Epilogue, Values, round_once
from workbench.mx.tensor import MXTensor
from workbench.reference import mx_gemm as slow
from workbench.tensors import empty, float_name
from workbench.tracing import untraceable

MAX_K = 1 << 24
_DOUBLED_VALUES = tuple(int(2 * value) for value in E2M1.values)
_MOST_REMEMBERED = 64
_remembered: dict[tuple[Any, ...], tuple[fast.Gemm, tuple[int, ...]]] = {}
"""Plain products that have been checked and planned, since a small one is mostly call."""


class _Operand(NamedTuple):
    """Contiguous, and with scales."""

    data: torch.Tensor
    scales: torch.Tensor
    block: int


@untraceable
@fork_safe
def gemm(
    a: MXTensor,
    b: MXTensor,
    *,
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

    `a` is [..., M, K] and `b` [..., N, K]; leading axes broadcast. Without an epilogue the sum
    is rounded once, to `out_dtype`. With one it is rounded to float64, in which the epilogue
    runs. `alpha`, `c` and `bias` broadcast against [..., M, N]. `method` is "fast" or "slow";
    both give the same bits.
    """
    has_no_terms = c is None and bias is None and row_scale is None and col_scale is None
    is_plain = has_no_terms and activation is None and method == "fast"
    if is_plain and type(alpha) is type(beta) is int and (alpha, beta) == (1, 0):
        return _plain_gemm(a, b, out_dtype)
    epilogue = Epilogue.of(
        output_shape(a, b),
        alpha=alpha,
        beta=beta,
        c=c,
        bias=bias,
        row_scale=row_scale,
        col_scale=col_scale,
        activation=activation,
    )
    return gemm_with(a, b, epilogue, out_dtype, method)


def _plain_gemm(a: MXTensor, b: MXTensor, dtype: torch.dtype) -> torch.Tensor:
    key = (
        _form(a),
        _form(b),
        type(dtype) is torch.dtype and dtype,
        thread_count(),
        defaults.GEMM_MXFP4,
    )
    if known := _remembered.get(key):
        run, shape = known
        out = empty(shape, dtype)
        run(a.data, a.scales, b.data, b.scales, out, 0)  # type: ignore[arg-type]
        return out
    out = gemm_with(a, b, Epilogue(), dtype, "fast")
    if key[0] and key[1] and out.numel() and a.shape[-1] and a.shape[-1] % GROUP == 0:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        run = _plan(_contiguous(a), _contiguous(b), dtype, defaults.GEMM_MXFP4)
        _remembered[key] = run, tuple(out.shape)
    return out


def _form(operand: MXTensor) -> tuple[torch.Size, torch.Size] | None:
    """All that a plan depends on, for an operand that the kernels can read as it lies."""
    if type(operand) is not MXTensor or (scales := operand.scales) is None:
        return None
    data = operand.data
    is_ready = data.is_cpu and data.is_contiguous() and scales.is_contiguous()
    return (data.shape, scales.shape) if is_ready else None


def output_shape(a: MXTensor, b: MXTensor) -> tuple[int, ...]:
    """[..., M, N], or an error that says why the two cannot be multiplied."""
    for name, operand in (("a", a), ("b", b)):
        if not isinstance(operand, MXTensor):
            raise TypeError(
                f"{name} is a {type(operand).__name__}, and FP4 does not mix with other types; "
                f"pass wb.mx.quantize({name})."
            )
        if len(operand.shape) < 2:
            raise ValueError(
                f"{name} has shape {tuple(operand.shape)}; pass a matrix, {name}[None]."
            )
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(
            f"a has K = {a.shape[-1]} and b has K = {b.shape[-1]}; pass [M, K] and [N, K]."
        )
    if a.shape[-1] > MAX_K:
        raise ValueError(f"K = {a.shape[-1]} is past the limit of 2^24; split the sum.")
    if (a.scales is None) != (b.scales is None):
        raise ValueError(
            f"only {'b' if a.scales is None else 'a'} has scales; give both sides scales "
            "(byte 127 is 1), or neither."
        )
    if a.device != b.device:
        raise ValueError(f"a is on {a.device} and b on {b.device}; move one with .to(device).")
    try:
        first, second = a.shape[:-2], b.shape[:-2]
        batch = first if first == second else np.broadcast_shapes(first, second)
        return (*batch, a.shape[-2], b.shape[-2])
    except ValueError:
        raise ValueError(
            f"the batch axes of a, {tuple(a.shape[:-2])}, and of b, {tuple(b.shape[:-2])}, do not "
            "broadcast; make each pair equal, or one of them 1."
        ) from None


@fork_safe
def gemm_with(
    a: MXTensor,
    b: MXTensor,
    epilogue: Epilogue,
    out_dtype: torch.dtype,
    method: str,
    config: GemmConfig | None = None,
) -> torch.Tensor:
    float_name("out_dtype", out_dtype)
    require_choice("method", method, ("fast", "slow"))
    shape, device, k = output_shape(a, b), a.device, a.shape[-1]
    if not a.data.is_cpu:
        a, b = a.to("cpu"), b.to("cpu")
    if not math.prod(shape) * k:
        sums = torch.zeros(shape, dtype=torch.float64, device="cpu")
        return round_once(epilogue.apply(sums), out_dtype).to(device)

    out, left, right = empty(shape, out_dtype), _contiguous(a), _contiguous(b)
    if method == "slow":
        _slow_gemm(left, right, k, epilogue, out)
        return out.to(device)
    left, right = _in_whole_groups(left, k), _in_whole_groups(right, k)
    terms = epilogue.terms()  # It owns the memory that the table points at.
    table = None if epilogue.is_empty else terms.table()
    run = _plan(left, right, out_dtype, config or defaults.GEMM_MXFP4)
    run(*left[:2], *right[:2], out, 0 if table is None else table.ctypes.data)
    return out.to(device)


def _plan(a: _Operand, b: _Operand, dtype: torch.dtype, config: GemmConfig) -> fast.Gemm:
    k = 2 * a.data.shape[-1]
    return fast.plan(_side(a), _side(b), k, dtype, _DOUBLED_VALUES, thread_count(), config)


def _side(operand: _Operand) -> fast.Side:
    *batch, rows, blocks = operand.scales.shape
    return fast.Side(tuple(batch), rows, blocks, operand.block)


def _slow_gemm(a: _Operand, b: _Operand, k: int, epilogue: Epilogue, out: torch.Tensor) -> None:
    to_odd = out.dtype != torch.float64 and epilogue.is_empty
    pairs = fast.batch_pairs(a.data.shape[:-2], b.data.shape[:-2]).tolist()
    for index, pair in zip(np.ndindex(*out.shape[:-2]), pairs, strict=True):
        first, second = map(_matrix_of, (a, b), pair)
        sums = slow.exact_gemm(first, second, k, to_odd=to_odd, threads=thread_count())
        out[index] = round_once(epilogue.apply(torch.from_numpy(sums), index), out.dtype)


def _contiguous(operand: MXTensor) -> _Operand:
    """An unscaled row becomes one long block with a scale of 1."""
    data = operand.data.contiguous()
    if operand.scales is None:
        return _Operand(data, data.new_full((*data.shape[:-1], 1), SCALE_BIAS), MAX_BLOCK)
    return _Operand(data, operand.scales.contiguous(), operand.block)


def _matrix_of(operand: _Operand, index: int) -> slow.Operand:
    data, scales = (each.view(-1, *each.shape[-2:])[index].numpy() for each in operand[:2])
    return data, scales, operand.block


def _in_whole_groups(operand: _Operand, k: int) -> _Operand:
    if k % (2 * GROUP_BYTES) == 0:
        return operand
    *leading, row_bytes = operand.data.shape
    data = operand.data.new_zeros((*leading, row_bytes + -row_bytes % GROUP_BYTES))
    data[..., :row_bytes] = operand.data
    if k % 2:
        data[..., k // 2] &= 15
    return operand._replace(data=data)
