"""Compute 16-bit operators in float32 and round once, as CUDA does.

Most of the CPU's elementwise operators and reductions do so already. The ones here round on the
way, or are many times slower than in float32.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from workbench.tensors import tensors_in

_HALVES = dict.fromkeys((torch.float16, torch.bfloat16), torch.float32)
_LONG_SUMS = _HALVES | {torch.float32: torch.float64}
"""The CPU adds these one by one, so even in float32 it is further off than CUDA's trees are."""
_MOST_ELEMENTS = 1 << 24
"""A product with a larger operand or result is computed in parts, to keep the copies small."""
_MOST_ROW_ELEMENTS = 1 << 20
_NO_REDUCTION, _MEAN = 0, 1


def _widened(
    usual: Callable[..., Any],
    /,
    *args: Any,
    wider: dict[torch.dtype, torch.dtype] = _HALVES,
    statistics: tuple[int, ...] = (),
    makes_statistics: bool = False,
    **kwargs: Any,
) -> Any:
    """A forward operator's later results may be statistics, which stay in float32 on CUDA too.

    `statistics` are the positions at which its backward operator takes them.
    """
    operands = tensors_in(
        [*(x for i, x in enumerate(args) if i not in statistics), *kwargs.values()]
    )
    narrow, *others = {x.dtype for x in operands if x.is_floating_point()} or [None]
    if others or narrow not in wider or kwargs.get("dtype") not in (None, narrow):
        return NotImplemented

    def widen(x: Any) -> Any:
        if isinstance(x, torch.Tensor) and x.is_floating_point():
            return x.to(wider[narrow])
        return wider[narrow] if x is narrow else x

    result = usual(*map(widen, args), **{name: widen(x) for name, x in kwargs.items()})
    if isinstance(result, torch.Tensor):
        return result.to(narrow)
    return tuple(
        x if x is None or (index and makes_statistics) else x.to(narrow)
        for index, x in enumerate(result)
    )


def _softmax(usual: Callable[..., Any], x: torch.Tensor, dim: int, half_to_float: bool) -> Any:
    if x.dtype not in _HALVES:
        return NotImplemented
    dtype = torch.float32 if half_to_float else x.dtype
    return _by_rows(lambda rows: usual(rows, dim, False), dim, dtype, x)


def _softmax_backward(usual: Callable[..., Any], *args: Any) -> Any:
    *tensors, dim, dtype = args
    if dtype not in _HALVES:
        return NotImplemented
    return _by_rows(lambda *rows: usual(*rows, dim, torch.float32), dim, dtype, *tensors)


def _by_rows(
    function: Callable[..., torch.Tensor], dim: int, dtype: torch.dtype, *tensors: torch.Tensor
) -> torch.Tensor:
    """Apply a function that works along `dim` in float32, to a few rows at a time."""
    x = tensors[0]
    axes = [axis for axis in range(x.ndim) if axis != dim % x.ndim]
    if not axes or x.numel() <= _MOST_ROW_ELEMENTS:
        return function(*(each.float() for each in tensors)).to(dtype)
    out, count = x.new_empty(x.shape, dtype=dtype), -(-x.numel() // _MOST_ROW_ELEMENTS)
    axis = max(axes, key=x.size)
    for part, *rows in zip(*(each.chunk(count, axis) for each in (out, *tensors)), strict=True):
        part.copy_(function(*(each.float() for each in rows)))
    return out


def _nll_loss(usual: Callable[..., Any], *args: Any) -> Any:
    """Only its sum needs float32, so the log-probabilities are not copied."""
    x, target, weight, reduction, ignore_index = args
    if x.dtype not in _HALVES or reduction == _NO_REDUCTION:
        return NotImplemented
    loss = usual(x, target, weight, _NO_REDUCTION, ignore_index)[0].float().sum()
    classes = target[target != ignore_index].long()
    total = torch.tensor(len(classes)) if weight is None else weight[classes].float().sum()
    return (loss / total if reduction == _MEAN else loss).to(x.dtype), total.to(x.dtype)


def _half_product(usual: Callable[..., Any], /, *operands: torch.Tensor, **scalars: Any) -> Any:
    dtype, *others = {x.dtype for x in operands}
    if others or dtype not in _HALVES:
        return NotImplemented
    return product(usual, operands, dtype, **scalars)


def product(
    usual: Callable[..., Any],
    operands: tuple[torch.Tensor, ...],
    dtype: torch.dtype,
    **scalars: Any,
) -> torch.Tensor:
    """Run `mm`, `bmm`, `addmm` or `baddbmm` in float32, and round its result to `dtype`."""
    *addend, a, b = operands
    fit = a.ndim == b.ndim >= 2 and a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2]
    shape = torch.Size((*a.shape[:-1], *b.shape[-1:]))
    is_small = max(a.numel(), b.numel(), shape.numel()) <= _MOST_ELEMENTS
    if not fit or is_small or shape.numel() <= 1:
        result: torch.Tensor = usual(*(x.float() for x in operands), **scalars)
        return result.to(dtype)

    def fill(out: torch.Tensor, *parts: torch.Tensor) -> None:
        *_, a, b = parts
        if max(a.numel(), b.numel(), out.numel()) <= _MOST_ELEMENTS or out.numel() <= 1:
            out.copy_(usual(*(x.float() for x in parts), **scalars))
            return
        rows, columns = out.shape[-2:]
        axis = -3 if out.ndim == 3 and len(out) > 1 else -2 if rows > columns else -1
        whole = {-2: len(parts), -1: len(parts) - 1}.get(axis)  # This operand lacks the axis.
        halves = [(x, x) if i == whole else x.chunk(2, axis) for i, x in enumerate((out, *parts))]
        for half in zip(*halves, strict=True):
            fill(*half)

    fill(out := a.new_empty(shape, dtype=dtype), *(x.expand(shape) for x in addend), a, b)
    return out


_FLASH = "_scaled_dot_product_flash_attention_for_cpu"
KERNELS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("mm", "bmm", "addmm", "baddbmm"), _half_product),
    **dict.fromkeys(("_softmax", "_log_softmax"), _softmax),
    **dict.fromkeys(("_softmax_backward_data", "_log_softmax_backward_data"), _softmax_backward),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), _nll_loss),
    **dict.fromkeys(
        (
            *("addmv", "addbmm", "dot", "convolution", "convolution_backward"),
            *("embedding_dense_backward", "prod", "prod.dim_int"),
        ),
        _widened,
    ),
    **dict.fromkeys(
        ("native_layer_norm", "native_group_norm", _FLASH), partial(_widened, makes_statistics=True)
    ),
    "native_layer_norm_backward": partial(_widened, wider=_LONG_SUMS, statistics=(3, 4)),
    "native_group_norm_backward": partial(_widened, wider=_LONG_SUMS, statistics=(2, 3)),
    f"{_FLASH}_backward": partial(_widened, statistics=(5,)),
}
