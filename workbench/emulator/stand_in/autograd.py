"""Keep the stand-in through backward passes and autocast regions."""

from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from workbench.emulator.stand_in.context import active
from workbench.emulator.stand_in.placement import Placement, mark, side_of, tensors_in
from workbench.patches import replace

_from_the_gpu: ContextVar[bool] = ContextVar("from_the_gpu", default=False)


def patch(undo: ExitStack) -> None:
    def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        usual = getattr(owner, name)

        def patched(*args: Any, **kwargs: Any) -> Any:
            if active.get() is None:
                return usual(*args, **kwargs)
            return wrapper(usual, *args, **kwargs)

        replace(undo, owner, name, patched)

    wrap(torch.autograd, "_engine_run_backward", _run_backward)
    wrap(BackwardCFunction, "apply", _custom_backward)
    wrap(torch.autocast, "__init__", _autocast)
    wrap(torch, "is_autocast_enabled", _is_autocast_enabled)
    wrap(torch, "get_autocast_dtype", _autocast_dtype)


def _run_backward(usual: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
    """`backward` is called from the mode's own handler, where the mode is off."""
    stand_in = active.get()
    assert stand_in is not None
    mode = Placement(stand_in)
    if stand_in.watcher:
        stand_in.watcher.catch_up()
    token = _from_the_gpu.set(any(map(mode.is_on_gpu, tensors_in(outputs))))
    try:
        with mode:
            return usual(outputs, *args, **kwargs)
    finally:
        _from_the_gpu.reset(token)


def _custom_backward(usual: Callable[..., Any], context: Any, *gradients: Any) -> Any:
    """Autograd makes gradients in C++, unseen."""
    if _from_the_gpu.get():
        for gradient in tensors_in(gradients):
            if side_of(gradient) is None:
                mark(gradient, "device")
    results = usual(context, *gradients)
    if (stand_in := active.get()) and stand_in.watcher:
        stand_in.watcher.catch_up()
    return results


def _in_cpu_memory(device_type: str) -> bool:
    stand_in = active.get()
    return device_type == "cuda" and stand_in is not None and stand_in.places_tensors


def _autocast(
    usual: Callable[..., None],
    region: Any,
    device_type: str,
    dtype: torch.dtype | None = None,
    enabled: bool = True,
    cache_enabled: bool | None = None,
) -> None:
    if _in_cpu_memory(device_type):
        device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        enabled = enabled and dtype != torch.float32
    usual(region, device_type, dtype, enabled, cache_enabled)


def _is_autocast_enabled(usual: Callable[[str], bool], device_type: str = "cuda") -> bool:
    return usual("cpu" if _in_cpu_memory(device_type) else device_type)


def _autocast_dtype(usual: Callable[[str], torch.dtype], device_type: str) -> torch.dtype:
    is_on = _in_cpu_memory(device_type) and torch.is_autocast_enabled("cpu")
    return usual("cpu" if is_on else device_type)
