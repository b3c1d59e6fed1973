"""Keep track of GPU tensors that torch makes past our modes, above all in backward passes."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from workbench.emulator.fake_cuda.context import FakeCuda, active_cuda, wrap
from workbench.emulator.fake_cuda.placement import Placement, mark, on_gpu, torch_modes
from workbench.tensors import tensors_in

_ON_HOST = "_workbench_on_host"


def patch(undo: ExitStack) -> None:
    wrap(undo, torch.autograd, "_engine_run_backward", _run_backward)
    wrap(undo, torch.autograd.Function, "apply", _custom_forward)
    wrap(undo, BackwardCFunction, "apply", _custom_backward)
    wrap(undo, torch.Tensor, "_make_wrapper_subclass", _make_wrapper)
    wrap(undo, torch, "from_numpy", _from_numpy)
    wrap(undo, torch, "load", _load)


def _cuda() -> FakeCuda:
    cuda = active_cuda()
    assert cuda is not None
    return cuda


def _run_backward(usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`backward` is called from the mode's own handler, where the mode is off."""
    if watcher := _cuda().watcher:
        watcher.flush()
    with torch_modes(_cuda()):
        return usual(*args, **kwargs)


def _custom_forward(usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = usual(*args, **kwargs)
    outputs = tensors_in([result])
    with torch._C.DisableTorchFunction():
        if not any(map(Placement(_cuda()).is_on_gpu, outputs)):
            for node in (x.grad_fn for x in outputs if isinstance(x.grad_fn, BackwardCFunction)):
                setattr(node, _ON_HOST, True)
    return result


def _custom_backward(usual: Callable[..., Any], context: Any, *gradients: Any) -> Any:
    if _cuda().places_tensors and not hasattr(context, _ON_HOST):
        gradients = tuple(on_gpu(x) if isinstance(x, torch.Tensor) else x for x in gradients)
    results = usual(context, *gradients)
    if watcher := _cuda().watcher:
        watcher.flush()
    return results


def _means_gpu(device: Any) -> bool:
    is_named = isinstance(device, str | torch.device)
    return is_named and _cuda().places_tensors and torch.device(device).type == "cuda"


def _make_wrapper(usual: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    if _means_gpu(kwargs.get("device")):
        return on_gpu(usual(*args, **kwargs | {"device": "cpu"}))
    return usual(*args, **kwargs)


def _from_numpy(usual: Callable[..., torch.Tensor], array: Any) -> torch.Tensor:
    mark(tensor := usual(array), "host")
    return tensor


def _load(
    usual: Callable[..., Any], f: Any, map_location: Any = None, *args: Any, **kwargs: Any
) -> Any:
    def to_gpu(storage: torch.UntypedStorage, _location: str) -> torch.UntypedStorage:
        mark(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage), "device")
        return storage

    return usual(f, to_gpu if _means_gpu(map_location) else map_location, *args, **kwargs)
