"""Imitate CUDA's autocast with the CPU's."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from workbench.emulator.fake_cuda.context import active_cuda, wrap

_IN_F32 = frozenset(
    """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow __pow__
    __rpow__ __rdiv__ __rtruediv__ softplus softmin layer_norm group_norm norm normalize renorm dist
    pdist cdist cosine_similarity logsumexp prod softmax log_softmax cumprod cumsum sum vector_norm
    matrix_norm rms_norm interpolate""".split()  # noqa: SIM905
)
"""CUDA's autocast runs these in float32. The CPU's already does so for the losses."""

_is_enabled, _dtype_of = torch.is_autocast_enabled, torch.get_autocast_dtype


def patch(undo: ExitStack) -> None:
    wrap(undo, torch.autocast, "__init__", _autocast)
    wrap(undo, torch.autocast, "__enter__", _enter)
    wrap(undo, torch.autocast, "__exit__", _exit)
    wrap(undo, torch, "is_autocast_enabled", _is_autocast_enabled)
    wrap(undo, torch, "get_autocast_dtype", _autocast_dtype)
    wrap(undo, torch, "get_autocast_gpu_dtype", lambda _: torch.get_autocast_dtype("cuda"))


def widened(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    name = getattr(func, "__name__", "").removeprefix("linalg_")
    if name not in _IN_F32 or "out" in kwargs or not torch.is_autocast_enabled("cpu"):
        return args
    kwargs.update({key: _in_f32(value) for key, value in kwargs.items()})
    return tuple(map(_in_f32, args))


def _in_f32(value: Any) -> Any:
    is_half = isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if is_half else value


def _in_cpu_memory(device_type: str) -> bool:
    cuda = active_cuda()
    return device_type == "cuda" and cuda is not None and cuda.places_tensors


def _autocast(
    usual: Callable[..., None],
    region: Any,
    device_type: str,
    dtype: torch.dtype | None = None,
    enabled: bool = True,
    cache_enabled: bool | None = None,
) -> None:
    region.is_for_gpu = _in_cpu_memory(device_type)
    if region.is_for_gpu:
        device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        enabled = enabled and dtype != torch.float32
    usual(region, device_type, dtype, enabled, cache_enabled)


def _enter(usual: Callable[[Any], Any], region: Any) -> Any:
    """CUDA's own state is set too, since the fake tensors of `torch.compile` obey that."""
    if getattr(region, "is_for_gpu", False):
        region.gpu_before = _is_enabled("cuda"), _dtype_of("cuda")
        _set_for_gpu(region._enabled, region.fast_dtype)
    return usual(region)


def _exit(usual: Callable[..., Any], region: Any, *error: object) -> Any:
    if getattr(region, "is_for_gpu", False):
        _set_for_gpu(*region.gpu_before)
    return usual(region, *error)


def _set_for_gpu(is_enabled: bool, dtype: torch.dtype) -> None:
    torch.set_autocast_enabled("cuda", is_enabled)
    torch.set_autocast_dtype("cuda", dtype)


def _is_autocast_enabled(usual: Callable[[str], bool], device_type: str = "cuda") -> bool:
    return usual("cpu" if _in_cpu_memory(device_type) else device_type)


def _autocast_dtype(usual: Callable[[str], torch.dtype], device_type: str) -> torch.dtype:
    is_on = _in_cpu_memory(device_type) and torch.is_autocast_enabled("cpu")
    return usual("cpu" if is_on else device_type)
