"""Which side a tensor is said to be on: the GPU's or the host's. All of them lie in CPU memory.

The side is marked on the storage, so views agree with their base, and the mark outlives the block.
"""

from collections.abc import Iterable
from contextvars import ContextVar
from typing import Literal

import torch
from torch._C import _functorch

from workbench.emulator.fake_cuda import allocator
from workbench.tensors import storage_of

Side = Literal["device", "host", "pinned", "unknown"]
"""A tensor whose side is unknown reads as a CPU tensor, but nothing refuses it."""

ON_HOST = ("host", "pinned")
GPU = torch.device("cuda", 0)
_MARK = "_workbench_side"
_running: ContextVar[Side] = ContextVar("side", default="unknown")


def marked_side(tensor: torch.Tensor) -> Side | None:
    storage = memory_of(tensor)
    return "unknown" if storage is None else getattr(storage, _MARK, None)


def mark(tensor: torch.Tensor, side: Side) -> None:
    if (storage := memory_of(tensor)) is not None:
        mark_storage(storage, side)


def mark_storage(storage: torch.UntypedStorage, side: Side) -> None:
    setattr(storage, _MARK, side)
    allocator.count(storage, is_on_gpu=side == "device")


class running_on:
    """Surround a torch function whose result is on `side`."""

    def __init__(self, side: Side) -> None:
        self._side = side

    def __enter__(self) -> None:
        self._token = _running.set(self._side)

    def __exit__(self, *_error: object) -> None:
        _running.reset(self._token)


def running_side() -> Side:
    return _running.get()


def runs_on_gpu(operands: Iterable[torch.Tensor]) -> bool:
    """Return True if an ATen operator with these operands would run on the GPU.

    What torch has made on the way has no mark. The function that it is running then decides.
    """
    sides = [(marked_side(x), x) for x in operands]
    if any(side == "device" for side, _ in sides):
        return True
    return _running.get() == "device" and not any(side in ON_HOST and x.ndim for side, x in sides)


def moved(tensor: torch.Tensor, side: Side) -> torch.Tensor:
    """Put a tensor on `side`. It is copied if its memory already belongs to another side."""
    if marked_side(tensor) not in (None, side):
        with torch._C.DisableTorchFunction():
            tensor = tensor.clone()
    mark(tensor, side)
    return tensor


def side_of_result(operands: Iterable[Side]) -> Side:
    sides = set(operands)
    return "device" if "device" in sides else "unknown" if "unknown" in sides else "host"


def are_mixed(sides: Iterable[Side]) -> bool:
    """Return True if one side is certainly the GPU's, and another certainly the host's."""
    found = set(sides)
    return "device" in found and not found.isdisjoint(ON_HOST)


def device_name(side: Side) -> str:
    return str(GPU) if side == "device" else "cpu"


def memory_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """Return a tensor's storage, also through the wrappers of `torch.func`."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return storage_of(tensor)
