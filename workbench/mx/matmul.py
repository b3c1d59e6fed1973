"""`wb.mx.gemm`: check the operands, sum exactly, and finish."""

import math
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import torch

from workbench.arguments import require_choice
from workbench.formats.blocks import MAX_BLOCK
from workbench.formats.elements import E2M1
from workbench.formats.scales import SCALE_BIAS
from workbench.kernels.cpu import defaults
from workbench.kernels.cpu.gemm_mxfp4 import plan as fast
from workbench.kernels.cpu.gemm_mxfp4.layout import GROUP_BYTES
from workbench.kernels.cpu.runtime import fork_safe, thread_count
from workbench.mx.epilogue import Epilogue, Values, round_once
from workbench.mx.tensor import MXTensor
from workbench.reference import mx_gemm as slow
from workbench.tensors import empty, float_name
from workbench.tracing import untraceable

MAX_K = 1 << 24
_PART_ELEMENTS = 1 << 17  # of float64 sums at a time, so that the epilogue stays in cache
_DOUBLED_VALUES = tuple(int(2 * value) for value in E2M1.values)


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
    a: MXTensor, b: MXTensor, epilogue: Epilogue, out_dtype: torch.dtype, method: str
) -> torch.Tensor:
    float_name("out_dtype", out_dtype)
    require_choice("method", method, ("fast", "slow"))
    shape, device = output_shape(a, b), a.device
    if not a.data.is_cpu:
        a, b = a.to("cpu"), b.to("cpu")
    if epilogue.is_empty:
        return _sums(a, b, shape, out_dtype, method).to(device)

    out = empty(shape, out_dtype)
    a, b = (operand[(None,) * (len(shape) - len(operand.shape))] for operand in (a, b))
    for part in _parts(tuple(slice(0, size) for size in shape)):
        *batch, rows, cols = part
        sides = _part_of(a, batch, rows), _part_of(b, batch, cols)
        sums = _sums(*sides, out[part].shape, torch.float64, method)
        out[part] = round_once(epilogue.apply(sums, part), out_dtype)
    return out.to(device)


def _parts(whole: tuple[slice, ...]) -> Iterator[tuple[slice, ...]]:
    """Halve the batch axes, and then the longer side, until each part is small."""
    sizes = [each.stop - each.start for each in whole]
    if math.prod(sizes) <= _PART_ELEMENTS:
        yield whole
        return
    batch_axes = [axis for axis, size in enumerate(sizes[:-2]) if size > 1]
    axis = batch_axes[0] if batch_axes else sizes.index(max(sizes))
    start, stop = whole[axis].start, whole[axis].stop
    for half in (slice(start, (start + stop) // 2), slice((start + stop) // 2, stop)):
        yield from _parts((*whole[:axis], half, *whole[axis + 1 :]))


def _part_of(operand: MXTensor, batch: list[slice], rows: slice) -> MXTensor:
    pairs = zip(batch, operand.shape[:-2], strict=True)
    return operand[(*(slice(None) if size == 1 else each for each, size in pairs), rows)]


def _sums(
    a: MXTensor, b: MXTensor, shape: tuple[int, ...], dtype: torch.dtype, method: str
) -> torch.Tensor:
    out, k = empty(shape, dtype), a.shape[-1]
    if out.numel() == 0 or k == 0:
        return out.zero_()
    pairs, threads = _batch_pairs(a.shape[:-2], b.shape[:-2]), thread_count()
    operands = _contiguous(a), _contiguous(b)
    if method == "fast":
        left, right = (_in_whole_groups(each, k) for each in operands)
        fast.exact_gemm(left, right, pairs, out, _DOUBLED_VALUES, threads, defaults.GEMM_MXFP4)
        return out

    for matrix, pair in zip(out.view(-1, *shape[-2:]), pairs.tolist(), strict=True):
        first, second = map(_matrix_of, operands, pair)
        exact = slow.exact_gemm(first, second, k, to_odd=dtype != torch.float64, threads=threads)
        matrix.copy_(round_once(torch.from_numpy(exact), dtype))
    return out


@lru_cache(maxsize=16)
def _batch_pairs(a_batch: tuple[int, ...], b_batch: tuple[int, ...]) -> torch.Tensor:
    """For each matrix of the output, which of a's and which of b's make it."""
    numbers = (np.arange(math.prod(batch)).reshape(batch) for batch in (a_batch, b_batch))
    pairs = np.stack(np.broadcast_arrays(*numbers), axis=-1).reshape(-1, 2)
    with torch._C._DisableTorchDispatch():  # It is kept, so no mode may make it fake.
        return torch.from_numpy(np.ascontiguousarray(pairs, np.int64))


def _contiguous(operand: MXTensor) -> fast.Operand:
    """An unscaled row becomes one long block with a scale of 1."""
    data = operand.data.contiguous()
    if operand.scales is None:
        return fast.Operand(data, data.new_full((*data.shape[:-1], 1), SCALE_BIAS), MAX_BLOCK)
    return fast.Operand(data, operand.scales.contiguous(), operand.block)


def _matrix_of(operand: fast.Operand, index: int) -> slow.Operand:
    data, scales = (each.view(-1, *each.shape[-2:])[index].numpy() for each in operand[:2])
    return data, scales, operand.block


def _in_whole_groups(operand: fast.Operand, k: int) -> fast.Operand:
    if k % (2 * GROUP_BYTES) == 0:
        return operand
    *leading, row_bytes = operand.data.shape
    data = operand.data.new_zeros((*leading, row_bytes + -row_bytes % GROUP_BYTES))
    data[..., :row_bytes] = operand.data
    if k % 2:
        data[..., k // 2] &= 15
    return operand._replace(data=data)
