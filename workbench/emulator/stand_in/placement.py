"""Tensors that are said to be on the GPU, and lie in CPU memory.

Where a tensor is said to be is marked on its storage, so its views agree, and the mark outlives
the block. What a torch function makes of a GPU tensor is on the GPU too.
"""

from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from workbench.emulator.stand_in import cuda_only
from workbench.emulator.stand_in.context import StandIn, active, torch_is_asking

Side = Literal["device", "host"] | None
"""None for a tensor whose making was not seen. It reads as a CPU tensor."""

GPU = torch.device("cuda", 0)
_MARK = "_workbench_side"
_Tensor: Any = torch.Tensor
_ON_THE_GPU: dict[object, object] = {
    _Tensor.device.__get__: GPU,
    _Tensor.is_cuda.__get__: True,
    _Tensor.is_cpu.__get__: False,
    _Tensor.get_device: 0,
    _Tensor.record_stream: None,
}
_METADATA = {
    *(getattr(_Tensor, name).__get__ for name in ("shape", "dtype", "ndim", "requires_grad")),
    *(_Tensor.size, _Tensor.stride, _Tensor.numel, _Tensor.dim, _Tensor.data_ptr, _Tensor.__len__),
    *(_Tensor.is_contiguous, _Tensor.element_size, _Tensor.untyped_storage, _Tensor.__hash__),
}
_MOVES = (_Tensor.to, _Tensor.type_as, torch.as_tensor, torch.asarray)


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    try:
        with torch._C.DisableTorchFunction():
            return tensor.untyped_storage()
    except RuntimeError:  # Sparse and wrapped tensors have none.
        return None


def side_of(tensor: torch.Tensor) -> Side:
    return getattr(storage_of(tensor), _MARK, None)


def mark(tensor: torch.Tensor, side: Side) -> None:
    if (storage := storage_of(tensor)) is not None:
        setattr(storage, _MARK, side)


def tensors_in(values: Iterable[object]) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, tuple | list) and value and not isinstance(value[-1], int | float):
            found += tensors_in(value)
        elif isinstance(value, tuple):
            found += [item for item in value if isinstance(item, torch.Tensor)]
    return found


class Placement(TorchFunctionMode):
    def __init__(self, stand_in: StandIn) -> None:
        super().__init__()
        self._stand_in = stand_in

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        stand_in, kwargs = self._stand_in, kwargs or {}
        if func in _METADATA or active.get() is not stand_in:
            return func(*args, **kwargs)
        if func in _ON_THE_GPU:
            if not self.is_on_gpu(args[0]) or torch_is_asking(1):
                return func(*args, **kwargs)
            if args[0].is_meta:
                stand_in.backing = "meta"  # What is made beside it must be meta too.
            return _ON_THE_GPU[func]

        inputs = tensors_in((*args, *kwargs.values()))
        if stand_in.watcher:
            stand_in.watcher.before(func, inputs, kwargs)
        if stand_in.places_tensors:
            result, side = self._place(func, args, dict(kwargs), inputs)
        else:
            result, side = func(*args, **kwargs), None
        if outputs := tensors_in([result]):
            old = [storage_of(tensor) for tensor in inputs]
            new = [x for x in outputs if not any(storage_of(x) is storage for storage in old)]
            for tensor in new:
                mark(tensor, side)
            if stand_in.watcher:
                stand_in.watcher.after(inputs, new)
        return result

    def is_on_gpu(self, tensor: torch.Tensor) -> bool:
        side, stand_in = side_of(tensor), self._stand_in
        return stand_in.places_tensors and (side == "device" or (stand_in.adopts and side is None))

    def _place(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: list[torch.Tensor]
    ) -> tuple[Any, Side]:
        """Call `func` in CPU memory. Returns its result, and where that is said to be."""
        if func is torch.device and args and type(args[0]) is int:
            return torch.device("cuda", args[0]), None
        if func is _Tensor.pin_memory:  # A kernel can read it, so it is not marked as the host's.
            return args[0].clone(), None
        if func is _Tensor.cuda:
            func, args, kwargs = (
                _Tensor.to,
                args[:1],
                {**kwargs, "device": _first(*args[1:2], kwargs.get("device"), GPU)},
            )
        elif func is _Tensor.cpu:
            func, kwargs["device"] = _Tensor.to, "cpu"
        elif _device.CURRENT_DEVICE and func in _device._device_constructors():
            # The mode that applies the default device runs after this one.
            kwargs["device"] = _first(kwargs.get("device"), _device.CURRENT_DEVICE)
        pinned = kwargs.pop("pin_memory", False)

        side: Side = None
        if func in (_Tensor.to, _Tensor.type_as) and len(inputs) == 2:
            side = "device" if self.is_on_gpu(inputs[1]) else "host"
        elif func is _Tensor.to and len(args) > 1 and not isinstance(args[1], torch.dtype | None):
            device, side = self._memory_for(args[1], inputs)
            args = (args[0], device, *args[2:])
        elif kwargs.get("device") is not None and func is not torch._C._nn._parse_to:
            kwargs["device"], side = self._memory_for(kwargs["device"], inputs)

        if side is None and any(map(self.is_on_gpu, inputs)):
            return cuda_only.call(func, self, args, kwargs), "device"
        result = func(*args, **kwargs)
        if side is not None and func in _MOVES:
            source = inputs[0] if inputs else None
            was_on_gpu = source is not None and self.is_on_gpu(source)
            shares = source is None or storage_of(result) is storage_of(source)
            if shares and was_on_gpu != (side == "device"):
                result = result.clone()
        if side != "device":  # Only what the user plainly keeps on the host counts as the host's.
            plainly = side == "host" or all(side_of(tensor) == "host" for tensor in inputs)
            side = "host" if plainly and not pinned and not torch_is_asking(2) else None
        return result, side

    def _memory_for(self, device: Any, inputs: list[torch.Tensor]) -> tuple[Any, Side]:
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type != "cuda":
            # torch's own code has been told that a GPU tensor is on the CPU, and only repeats it.
            meant = device.type == "cpu" and not torch_is_asking(3)
            return device, "host" if meant else None
        require_device_zero(device.index)
        is_meta = any(tensor.is_meta for tensor in inputs)
        return "meta" if is_meta else self._stand_in.backing, "device"


def _first(*devices: Any) -> Any:
    return next(device for device in devices if device is not None)


def require_device_zero(index: int | None) -> None:
    if index:
        raise RuntimeError(f"There is no cuda:{index}: the emulator has one GPU, cuda:0.")
