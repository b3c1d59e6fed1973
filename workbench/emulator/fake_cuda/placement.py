"""Tensors that are said to be on the GPU, and lie in CPU memory.

Where a tensor is said to be is marked on its storage, so its views agree, and the mark outlives
the block. What a torch function makes of a GPU tensor is on the GPU too.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from workbench.emulator.fake_cuda import autocast, cuda_only
from workbench.emulator.fake_cuda.context import FakeCuda, active_cuda, caller, torch_is_asking
from workbench.tensors import storage_of, tensors_in

Side = Literal["device", "host"] | None
"""None for a tensor whose making was not seen. It reads as a CPU tensor."""

# Devices are told apart by identity too, so `device=x.device` puts a tensor where x really is.
GPU, _META_GPU = torch.device("cuda", 0), torch.device("cuda", 0)
_UNSEEN, _META = torch.device("cpu"), torch.device("meta")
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


def side_of(tensor: torch.Tensor) -> Side:
    return getattr(storage_of(tensor), _MARK, None)


def mark(tensor: torch.Tensor, side: Side) -> None:
    if (storage := storage_of(tensor)) is not None:
        setattr(storage, _MARK, side)


class Placement(TorchFunctionMode):
    def __init__(self, cuda: FakeCuda) -> None:
        super().__init__()
        self._cuda = cuda

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        cuda, kwargs = self._cuda, kwargs or {}
        if func in _METADATA or active_cuda() is not cuda:
            return func(*args, **kwargs)
        if func in _ON_THE_GPU:
            return func(*args, **kwargs) if torch_is_asking(1) else self._answer(func, *args)

        inputs = tensors_in((*args, *kwargs.values()))
        if cuda.watcher:
            cuda.watcher.before(func, inputs, kwargs)
        if cuda.places_tensors:
            result, side = self._place(func, args, dict(kwargs), inputs)
        else:
            result, side = func(*args, **kwargs), None
        if outputs := tensors_in([result]):
            old = [storage_of(tensor) for tensor in inputs]
            new = [x for x in outputs if not any(storage_of(x) is storage for storage in old)]
            for tensor in new:
                mark(tensor, side)
            if cuda.adopts:
                cuda.made.update(x for x in map(storage_of, new) if x is not None)
            if cuda.watcher:
                cuda.watcher.after(inputs, new)
        return result

    def is_on_gpu(self, tensor: torch.Tensor) -> bool:
        side, cuda = side_of(tensor), self._cuda
        if cuda.adopts and (side is None or storage_of(tensor) not in cuda.made):
            return cuda.places_tensors and (tensor.is_meta or not cuda.is_meta)
        return cuda.places_tensors and side == "device"

    def _answer(self, query: Any, tensor: torch.Tensor, *rest: Any) -> object:
        if not self.is_on_gpu(tensor):
            truth = query(tensor, *rest)
            return _UNSEEN if truth == _UNSEEN and side_of(tensor) is None else truth
        if tensor.is_meta and _ON_THE_GPU[query] is GPU:
            self._cuda.is_meta |= self._cuda.adopts
            return _META_GPU
        return _ON_THE_GPU[query]

    def _place(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: list[torch.Tensor]
    ) -> tuple[Any, Side]:
        """Call `func` in CPU memory. Returns its result, and where that is said to be."""
        if func is torch.device and args and type(args[0]) is int:
            return torch.device("cuda", args[0]), None
        if func is _Tensor.pin_memory:  # A kernel can read it, so it is not marked as the host's.
            return args[0].clone(), None
        if func is _Tensor.register_hook and self.is_on_gpu(args[0]):
            return func(args[0], lambda gradient: args[1](on_gpu(gradient))), None
        if func is _Tensor.cuda:
            func, args, kwargs = (
                _Tensor.to,
                args[:1],
                {**kwargs, "device": _first(*args[1:2], kwargs.get("device"), "cuda")},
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

        if side is None and kwargs.get("device") != _META and any(map(self.is_on_gpu, inputs)):
            args = autocast.widened(func, args, kwargs)
            return cuda_only.call(func, self, args, kwargs), "device"
        result = func(*args, **kwargs)
        if side is not None and func in _MOVES:
            source = inputs[0] if inputs else None
            was_on_gpu = source is not None and self.is_on_gpu(source)
            shares = source is None or storage_of(result) is storage_of(source)
            if shares and was_on_gpu != (side == "device"):
                result = result.clone()
        if side != "device":  # Only what the user plainly keeps on the host counts as the host's.
            follows = all(side_of(x) == "host" for x in inputs) and kwargs.get("device") is None
            plainly = side == "host" or (follows and _is_users_choice(2))
            side = "host" if plainly and not pinned else None
        return result, side

    def _memory_for(self, device: Any, inputs: list[torch.Tensor]) -> tuple[Any, Side]:
        if device is GPU or device is _META_GPU or device is _UNSEEN:
            is_meta = device is _META_GPU or any(tensor.is_meta for tensor in inputs)
            return _META if is_meta else "cpu", None if device is _UNSEEN else "device"
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type != "cuda":
            return device, "host" if device.type == "cpu" and _is_users_choice(3) else None
        require_device_zero(device.index)
        is_meta = self._cuda.is_meta or any(tensor.is_meta for tensor in inputs)
        return _META if is_meta else "cpu", "device"


@contextmanager
def torch_modes(cuda: FakeCuda) -> Iterator[None]:
    with ExitStack() as modes:
        if cuda.poisoning:
            modes.enter_context(cuda.poisoning)
        modes.enter_context(Placement(cuda))
        yield


def on_gpu(tensor: torch.Tensor) -> torch.Tensor:
    """Mark a tensor that autograd has made in C++, where no mode sees it."""
    tensor = tensor.clone() if side_of(tensor) == "host" else tensor
    mark(tensor, "device")
    return tensor


def _is_users_choice(depth: int) -> bool:
    """torch's own code only repeats that a GPU tensor is on the CPU, unless it builds a module."""
    module, function = caller(depth + 1)
    builds = function == "__init__" or module == "torch.nn.modules.module"
    return (builds and module.startswith("torch.nn.")) or not torch_is_asking(depth + 1)


def _first(*devices: Any) -> Any:
    return next(device for device in devices if device is not None)


def require_device_zero(index: int | None) -> None:
    if index:
        raise RuntimeError(f"There is no cuda:{index}: the emulator has one GPU, cuda:0.")
