"""The operators, and the forms of operators, that torch implements only for CUDA."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from workbench.emulator.fake_cuda.context import required_cuda
from workbench.emulator.fake_cuda.widening import product

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SCALE_BLOCK = 128


def _on_cpu(name: str) -> Callable[..., torch.Tensor]:
    """Return an operator's CPU kernel, which autocast does not reach."""
    return partial(getattr(torch.ops.aten, name).default.redispatch, _CPU)


def _product_into(name: str, _usual: object, /, *args: Any, **scalars: Any) -> torch.Tensor:
    """A product with `out_dtype`."""
    *_, a, b, dtype = args
    if a.dtype != b.dtype:
        raise RuntimeError("input dtypes must be the same")
    if dtype != a.dtype and (dtype != torch.float32 or a.dtype not in (torch.half, torch.bfloat16)):
        raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    if dtype == torch.float64:
        return _on_cpu(name)(*args[:-1], **scalars)
    return product(_on_cpu(name), args[:-1], dtype, **scalars)


def _scaled_mm(
    _usual: object,
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    bias: torch.Tensor | None = None,
    _scale_result: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    _use_fast_accum: bool = False,
) -> Any:
    """An fp8 product with float32 scales: one for a tensor, for each row, or for each block."""
    if "fp8" not in required_cuda().target.tflops:
        raise RuntimeError(
            "torch._scaled_mm is only supported on CUDA devices with compute capability >= 9.0 or "
            "8.9, or ROCm MI300+"
        )
    if {scale_a.dtype, scale_b.dtype} != {torch.float32} or (a.ndim, b.ndim) != (2, 2):
        return NotImplemented
    if any(size % 16 for size in b.shape):
        raise RuntimeError(f"mat2 shape ({len(b)}x{b.shape[1]}) must be divisible by 16")
    if a.stride(1) != 1 or b.stride(0) != 1:
        raise RuntimeError(
            "Only multiplication of row-major and column-major matrices is supported by cuBLASLt"
        )
    result = _on_cpu("mm")(_scaled(a, scale_a), _scaled(b.T, scale_b.t()).T)
    return (result if bias is None else result + bias).to(out_dtype or a.dtype)


def _scaled(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """cuBLAS reads a table of scales in one order, so torch refuses any other strides."""
    if scale.numel() == 1:
        return x.float() * scale
    rows, depth = x.shape
    high, wide = -(-rows // _SCALE_BLOCK), -(-depth // _SCALE_BLOCK)
    for block, shape, strides in (
        ((1, depth), (rows, 1), (1, 1)),
        ((1, _SCALE_BLOCK), (rows, wide), (1, rows)),
        ((_SCALE_BLOCK, _SCALE_BLOCK), (high, wide), (wide + -wide % 4, 1)),
    ):
        found = zip(shape, scale.stride(), strides, strict=False)
        if scale.shape == shape and all(size == 1 or a == b for size, a, b in found):
            spread = scale.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
            return x.float() * spread[:rows, :depth]
    raise RuntimeError(
        f"Invalid scaling configuration. An operand with {rows} rows of {depth} takes one scale, "
        "one for each row, one for each 1x128 block with the rows contiguous, or one for each "
        "128x128 block with K contiguous and padded to a multiple of 4; not a table of shape "
        f"{tuple(scale.shape)} and strides {scale.stride()}."
    )


def _histc(usual: Callable[..., torch.Tensor], x: torch.Tensor, *args: Any) -> Any:
    return NotImplemented if x.is_floating_point() else usual(x.double(), *args).to(x.dtype)


def _lu_factor(
    _usual: object, x: torch.Tensor, *, pivot: bool = True, check_errors: bool = False
) -> Any:
    """Gaussian elimination without exchanges of rows."""
    if pivot or x.ndim < 2:
        return NotImplemented
    lu, steps = x.mT.clone(memory_format=torch.contiguous_format).mT, min(x.shape[-2:])
    info = x.new_zeros(x.shape[:-2], dtype=torch.int32)
    for k in range(steps):
        info.masked_fill_((info == 0) & (lu[..., k, k] == 0), k + 1)
        lu[..., k + 1 :, k] /= lu[..., k, k, None]
        lu[..., k + 1 :, k + 1 :] -= lu[..., k + 1 :, k, None] * lu[..., None, k, k + 1 :]
    if check_errors:
        torch._linalg_check_errors(info, "torch.linalg.lu_factor_ex", is_matrix=x.ndim == 2)
    pivots = torch.arange(1, steps + 1, dtype=torch.int32).repeat(*x.shape[:-2], 1)
    return lu, pivots, info


KERNELS: dict[str, Callable[..., Any]] = {
    **{f"{x}.dtype": partial(_product_into, x) for x in ("mm", "bmm", "addmm", "baddbmm")},
    "_scaled_mm": _scaled_mm,
    "histc": _histc,
    "linalg_lu_factor_ex": _lu_factor,
}
