"""Add and divide by a Python number or a CPU scalar as CUDA does.

These functions are too common to be given a kernel in the dispatcher, so we replace them above it.
"""

from functools import partial
from typing import Any

import numpy as np
import torch

from workbench.emulator.fake_cuda.sides import ON_HOST, marked_side


def _functions(names: str) -> set[Any]:
    owners = torch, torch.Tensor
    return {getattr(x, name) for x in owners for name in names.split() if hasattr(x, name)}


_SUMS = _functions("add sub rsub __rsub__ add_ sub_")
_DIVISIONS = _functions("div divide true_divide div_ divide_ true_divide_")


def for_gpu(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return what to call for a torch function on GPU tensors."""
    if len(args) != 2 or not isinstance(args[0], torch.Tensor):
        return func
    x, other = args
    if func in _DIVISIONS and not kwargs.get("rounding_mode") and _is_host_number(other):
        return partial(_times_reciprocal, func.__name__.endswith("_"))
    if func in _SUMS and x.dtype in (torch.float16, torch.bfloat16) and "out" not in kwargs:
        is_scaled = "alpha" in kwargs and getattr(other, "dtype", None) == x.dtype
        if is_scaled or isinstance(other, int | float):
            return partial(_sum_in_f32, func)
    return func


def _is_host_number(value: object) -> bool:
    if type(value) is not torch.Tensor:
        return isinstance(value, int | float)
    is_constant = not (value.ndim or value.requires_grad or value.is_complex() or value.is_meta)
    return is_constant and marked_side(value) in ON_HOST


def _sum_in_f32(func: Any, x: torch.Tensor, other: Any, **options: Any) -> Any:
    """The CPU would round the number to 16 bits first."""
    result = func(x.float(), other, **options)
    return x.copy_(result) if func.__name__ in ("add_", "sub_") else result.to(x.dtype)


def _times_reciprocal(
    in_place: bool, x: torch.Tensor, divisor: Any, *, rounding_mode: None = None, **out: Any
) -> Any:
    """CUDA multiplies by the rounded reciprocal, so 169 / 13 is not quite 13."""
    dtype = torch.result_type(x, divisor)
    is_float = dtype.is_floating_point or dtype.is_complex
    dtype = dtype if is_float else torch.get_default_dtype()
    kind = np.float64 if dtype in (torch.float64, torch.complex128) else np.float32
    with np.errstate(all="ignore"):
        reciprocal = float(kind(1) / kind(float(divisor)))
    return x.mul_(reciprocal) if in_place else torch.mul(x.to(dtype), reciprocal, **out)
