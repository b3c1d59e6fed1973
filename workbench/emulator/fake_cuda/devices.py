"""Translate between the devices that code names and the sides that tensors are on.

torch's own code is told that a GPU tensor is on the CPU. But the device objects that are handed out
are told apart by identity, so `device=x.device` puts a tensor on the side of `x`, whoever asks.
"""

from typing import Any

import torch
from torch.utils import _device

from workbench.emulator.fake_cuda.context import FakeCuda, caller, torch_is_asking
from workbench.emulator.fake_cuda.sides import GPU, Side

_Tensor: Any = torch.Tensor
FACTORIES = _device._device_constructors()
"""torch lists them once. It must not do so later, while a test suite has patched `torch.empty`."""
_META, _META_GPU = torch.device("meta"), torch.device("cuda", 0)
_CPU_FOR: dict[Side, torch.device] = {
    side: torch.device("cpu") for side in ("device", "host", "unknown")
}
_SIDES: dict[int, Side] = {id(device): side for side, device in _CPU_FOR.items()}
_ON_THE_GPU: dict[object, object] = {
    _Tensor.device.__get__: GPU,
    _Tensor.is_cuda.__get__: True,
    _Tensor.is_cpu.__get__: False,
    _Tensor.get_device: 0,
    _Tensor.record_stream: None,
}
QUERIES = {*_ON_THE_GPU, _Tensor.is_pinned}


def answer(cuda: FakeCuda, query: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> object:
    """Answer one of the `QUERIES` about where a tensor is."""
    side = cuda.side_of(tensor)
    if query is _Tensor.is_pinned:
        return side == "pinned" if cuda.places_tensors else query(tensor, *args, **kwargs)
    if side != "device" or torch_is_asking():
        return _tagged(query(tensor, *args, **kwargs), side)
    if tensor.is_meta and _ON_THE_GPU[query] is GPU:
        cuda.is_meta |= cuda.adopts
        return _META_GPU
    return _ON_THE_GPU[query]


def parsed(cuda: FakeCuda, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call `torch.device`, or the parser of `Module.to`, without losing the side that is meant."""
    given = args[0] if args else kwargs.get("device", kwargs.get("tensor"))
    if type(given) is int and func is torch.device:
        return torch.device("cuda", given)
    if type(given) is int and args:
        args = (torch.device("cuda", given), *args[1:])
    result = func(*args, **kwargs)
    side = cuda.side_of(given) if isinstance(given, torch.Tensor) else _SIDES.get(id(given))
    if side is None:
        return result
    return (
        _tagged(result, side) if func is torch.device else (_tagged(result[0], side), *result[1:])
    )


def in_cpu_memory(
    cuda: FakeCuda,
    func: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    inputs: list[torch.Tensor],
) -> tuple[Any, tuple[Any, ...], Side | None]:
    """Rewrite a call, with `kwargs` in place, so that it names no GPU.

    Return the function and arguments to call, and the side that the call named, if it named one.
    """
    if func is _Tensor.pin_memory:
        return _Tensor.to, (args[0], "cpu"), "pinned"
    if func is _Tensor.cpu:
        return func, args, "host"
    if func is _Tensor.cuda:
        kwargs["device"] = _first(*args[1:2], kwargs.get("device"), "cuda")
        func, args = _Tensor.to, args[:1]
    elif func in FACTORIES and (default := _default_device()):
        kwargs["device"] = _first(kwargs.get("device"), default)

    side: Side | None = None
    if func in (_Tensor.to, _Tensor.type_as) and len(inputs) == 2:
        side = cuda.side_of(inputs[1])
        side = "host" if side == "pinned" else side
    elif func is _Tensor.type and len(args) > 1 and not isinstance(args[1], torch.dtype | None):
        kind = args[1] if isinstance(args[1], str) else f"{args[1].__module__}.{args[1].__name__}"
        side = "device" if ".cuda." in kind else "host"
        args = (args[0], kind.replace(".cuda.", "."), *args[2:])
    elif func is _Tensor.to and len(args) > 1 and not isinstance(args[1], torch.dtype | None):
        device, side = _memory_for(cuda, args[1], inputs)
        args = (args[0], device, *args[2:])
    elif kwargs.get("device") is not None:
        kwargs["device"], side = _memory_for(cuda, kwargs["device"], inputs)
    if kwargs.pop("pin_memory", False) and side != "device":
        side = "pinned"
    return func, args, side


def type_name(tensor: torch.Tensor, side: Side) -> str:
    """Return what `tensor.type()` gives on a card, such as "torch.cuda.FloatTensor"."""
    return tensor.type().replace("torch.", "torch.cuda." if side == "device" else "torch.")


def require_device_zero(index: int | None) -> None:
    if index:
        raise RuntimeError(f"There is no cuda:{index}: the emulator has one GPU, cuda:0.")


def _memory_for(cuda: FakeCuda, named: Any, inputs: list[torch.Tensor]) -> tuple[Any, Side]:
    """Return the true device for one that a call names, and the side that it stands for."""
    if side := _SIDES.get(id(named)):
        return named, side
    device = torch.device("cuda", named) if isinstance(named, int) else torch.device(named)
    if device.type == "cuda":
        require_device_zero(device.index)
        is_meta = named is _META_GPU or (cuda.is_meta and named is not GPU)
        return _META if is_meta or any(x.is_meta for x in inputs) else "cpu", "device"
    # torch may only be repeating that a GPU tensor is on the CPU, but a module obeys its user.
    is_meant = not torch_is_asking() or caller()[0].startswith("torch.nn.modules.")
    return device, "host" if device.type == "cpu" and is_meant else "unknown"


def _default_device() -> torch.device | None:
    """Return the device that a mode which runs after ours would give to a new tensor."""
    modes = reversed(torch.overrides._get_current_function_mode_stack())
    return next((x.device for x in modes if isinstance(x, _device.DeviceContext)), None)


def _tagged(value: Any, side: Side) -> Any:
    is_cpu = isinstance(value, torch.device) and value.type == "cpu"
    return _CPU_FOR.get(side, _CPU_FOR["host"]) if is_cpu else value


def _first(*devices: Any) -> Any:
    return next(device for device in devices if device is not None)
