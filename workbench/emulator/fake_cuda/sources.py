"""Mark the tensors that come from calls which torch does not show to our modes."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from workbench.emulator.fake_cuda.context import required_cuda, wrap
from workbench.emulator.fake_cuda.placement import Placement
from workbench.emulator.fake_cuda.sides import GPU, Side, mark, mark_storage, moved


def patch(undo: ExitStack) -> None:
    wrap(undo, torch.Tensor, "_make_wrapper_subclass", _make_wrapper)
    wrap(undo, torch, "from_numpy", _marking("host"))
    wrap(undo, torch._C, "_from_dlpack", _marking("unknown"))
    wrap(undo, torch, "load", _load)
    if hasattr(guards := torch._C._dynamo.guards, "copy_if_misaligned"):  # From torch 2.13.
        wrap(undo, guards, "copy_if_misaligned", _copy_on_its_side, while_compiling=True)
    wrap(undo, torch.optim.Optimizer, "_group_tensors_by_device_and_dtype", _group)
    for script in (torch._C.ScriptFunction, torch._C.ScriptMethod):
        wrap(undo, script, "__call__", _call_script)


def _means_gpu(device: Any) -> bool:
    is_named = isinstance(device, str | torch.device)
    return is_named and required_cuda().places_tensors and torch.device(device).type == "cuda"


def _make_wrapper(usual: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    if _means_gpu(kwargs.get("device")):
        return moved(usual(*args, **kwargs | {"device": "cpu"}), "device")
    return usual(*args, **kwargs)


def _marking(side: Side) -> Callable[..., torch.Tensor]:
    def call(usual: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        mark(tensor := usual(*args, **kwargs), side)
        return tensor

    return call


def _copy_on_its_side(usual: Callable[..., torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    """The code that Inductor writes aligns its inputs in C++."""
    side = required_cuda().side_of(tensor)
    return tensor if (copy := usual(tensor)) is tensor else moved(copy, side)


def _load(
    usual: Callable[..., Any], f: Any, map_location: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """An emulated GPU tensor is saved as a CPU one, so "cpu" in a file leaves the side unknown."""

    def restore(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage | None:
        is_on_gpu = _means_gpu(map_location or location)
        mark_storage(storage, "device" if is_on_gpu else "unknown")
        return storage if is_on_gpu else None

    is_ours = map_location is None or _means_gpu(map_location)
    return usual(f, restore if is_ours else map_location, *args, **kwargs)


def _group(usual: Callable[..., Any], lists: Any, with_indices: bool = False) -> Any:
    """An optimizer groups its tensors by device in C++, where all of them are on the CPU."""
    cuda, groups = required_cuda(), {}
    if not cuda.places_tensors or torch.compiler.is_compiling():
        return usual(lists, with_indices)
    for is_on_gpu in (False, True):
        chosen = [i for i, x in enumerate(lists[0]) if (cuda.side_of(x) == "device") == is_on_gpu]
        part = [[each[i] for i in chosen] if each else [] for each in lists]
        for (device, dtype), (group, at) in usual(part, with_indices).items() if chosen else ():
            groups[GPU if is_on_gpu else device, dtype] = group, [chosen[i] for i in at]
    return groups


def _call_script(usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Treat a TorchScript function as one torch function."""
    with torch._C.DisableTorchFunction():
        return Placement(required_cuda()).__torch_function__(partial(usual), (), args, kwargs)
