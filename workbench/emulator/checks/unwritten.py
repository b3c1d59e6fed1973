"""Fill new tensors with a pattern, so that reading what nothing has written shows on every run."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from workbench.emulator.findings import Finding
from workbench.emulator.memory import unwritten as marks
from workbench.emulator.memory.unwritten import bytes_of, is_poisoned, last_writer, word
from workbench.tensors import storage_of, tensors_in

_MOST_BYTES = 1 << 30  # Larger tensors are often touched only here and there.
_ALLOCATORS = (
    torch.empty,
    torch.empty_like,
    torch.empty_strided,
    torch.Tensor.new_empty,
    torch.Tensor.new_empty_strided,
)
# These use every element. A copy or a `where` may well carry unwritten ones that are never used.
_USE_ALL = (
    *("sum", "mean", "prod", "max", "min", "amax", "amin", "argmax", "argmin", "all", "any"),
    *("norm", "std", "var", "equal", "allclose", "isclose", "matmul", "mm"),
    *("item", "__bool__", "__int__", "__float__", "__index__"),
)
_CASTS = ("to", "type", "type_as", "double", "float", "half", "bfloat16", "long", "int")


class Poisoning(TorchFunctionMode):
    """`report` is told when torch reads what a kernel has left unwritten."""

    def __init__(self, report: Callable[[Finding], None], is_on: Callable[[], bool]) -> None:
        super().__init__()
        self._report, self._is_on = report, is_on

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        result = func(*args, **kwargs or {})
        if name == "__get__" or not self._is_on():
            return result
        with torch._C.DisableTorchFunction():
            if func in _ALLOCATORS:
                _fill(result)
                return result
            operands = tensors_in(
                [*args, *(x for key, x in (kwargs or {}).items() if key != "out")]
            )
            if poisoned := [x for x in operands if is_poisoned(storage_of(x))]:
                for tensor in poisoned if name in _USE_ALL else ():
                    self._check(name, tensor)
                if name in _CASTS and poisoned[0] is operands[0]:
                    _recast(operands[0], result)
                for tensor in tensors_in([args[0] if name == "__setitem__" else result]):
                    _inherit(tensor, poisoned)
        return result

    def _check(self, name: str, tensor: torch.Tensor) -> None:
        writer = last_writer(storage_of(tensor))
        if writer is not None and (unwritten := _unwritten(tensor)) is not None:
            frame = sys._getframe(1)
            while frame.f_back and str(frame.f_globals.get("__name__")).startswith(
                ("torch.", "workbench.emulator")
            ):
                frame = frame.f_back
            kernel, argument = writer
            index = unwritten.nonzero()[0].tolist()
            message = f"{name} reads {argument}{index}, which the kernel has left unwritten"
            self._report(
                Finding(
                    "uninitialized",
                    kernel,
                    frame.f_code.co_filename,
                    frame.f_lineno,
                    argument,
                    message,
                    int(unwritten.sum()),
                )
            )


def _unwritten(tensor: torch.Tensor) -> torch.Tensor | None:
    """Its elements that hold poison, if there are any."""
    if tensor.layout is not torch.strided or tensor.is_complex() or not tensor.numel():
        return None
    pattern = word(tensor.itemsize, tensor.is_floating_point())
    data = bytes_of(tensor.untyped_storage())
    each = pattern.itemsize // tensor.itemsize
    words = torch.from_numpy(data[: len(data) - len(data) % pattern.itemsize].view(pattern.dtype))
    layout = tensor.shape, tensor.stride(), tensor.storage_offset()
    if each == 1:
        found = words.as_strided(*layout) == int(pattern[0])
    else:
        elements = np.zeros(len(data) // tensor.itemsize, bool)
        elements[: each * len(words)] = (words.numpy() == pattern).repeat(each)
        found = torch.from_numpy(elements).as_strided(*layout)
    return found if found.any() else None


def _recast(source: torch.Tensor, result: object) -> None:
    """A cast changes the pattern, so write it again."""
    if type(result) is not torch.Tensor or result.dtype == source.dtype:
        return
    if not result.is_cpu or result.is_complex():
        return
    pattern = torch.from_numpy(word(result.itemsize, result.is_floating_point()))
    if pattern.itemsize == result.itemsize and (unwritten := _unwritten(source)) is not None:
        result.data.view(pattern.dtype).masked_fill_(unwritten, pattern[0])


def _inherit(tensor: torch.Tensor, sources: list[torch.Tensor]) -> None:
    """It may be a copy of one of them."""
    if (storage := storage_of(tensor)) is not None and storage.device.type == "cpu":
        writers = (last_writer(storage_of(each)) for each in (tensor, *sources))
        marks.mark(storage, next(filter(None, writers), None))


def _fill(tensor: torch.Tensor) -> None:
    storage = storage_of(tensor) if type(tensor) is torch.Tensor and tensor.is_cpu else None
    if storage is not None and 0 < storage.nbytes() <= _MOST_BYTES:
        marks.fill(storage)
