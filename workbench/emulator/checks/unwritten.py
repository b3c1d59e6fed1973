"""Poison new tensors, follow the poison through torch, and report where torch uses it."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from workbench import poison
from workbench.emulator.findings import Finding
from workbench.emulator.ir.values import as_unsigned
from workbench.emulator.memory import unwritten
from workbench.emulator.memory.unwritten import Marks, marks_of, unwritten_elements, written_view
from workbench.tensors import storage_of, tensors_in, written_by

_ALLOCATORS = (
    *("empty", "empty_like", "empty_strided", "empty_permuted"),
    *("new_empty", "new_empty_strided"),
)
# These use every element. A copy or a `where` may well carry unwritten ones that are never used.
_USE_ALL = (
    *("sum", "mean", "prod", "max", "min", "amax", "amin", "argmax", "argmin", "all", "any"),
    *("norm", "std", "var", "equal", "allclose", "isclose", "matmul", "mm"),
    *("item", "__bool__", "__int__", "__float__", "__index__"),
)
_COPIES = (
    *("clone", "contiguous", "cpu", "to", "_to_copy", "type", "type_as"),
    *("double", "float", "half", "bfloat16", "long", "int"),
)


class Poisoning(TorchFunctionMode):
    """`report` is told when torch reads what a kernel has left unwritten.

    Clearing a large tensor's poison would touch all of it. A sample of a launch needs that, so
    then large tensors get none.
    """

    def __init__(
        self, report: Callable[[Finding], None], is_on: Callable[[], bool], is_sample: bool
    ) -> None:
        super().__init__()
        self._report, self._is_on = report, is_on
        self._most_bytes = unwritten.LARGE_BYTES if is_sample else sys.maxsize

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}
        if name in ("__get__", "data_ptr") or not self._is_on():
            return func(*args, **kwargs)
        held = _bytes_held(args[0]) if name in ("resize_", "resize_as_") else 0
        result = func(*args, **kwargs)
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            if name in _ALLOCATORS or name.startswith("resize_") or _is_new(name, args):
                if type(result) is torch.Tensor and held < _bytes_held(result) <= self._most_bytes:
                    unwritten.fill(result, held)
                return result
            operands = tensors_in([*args, *kwargs.values()])
            if poisoned := [x for x in operands if marks_of(storage_of(x))]:
                is_elementwise = name in ("max", "min") and len(tensors_in(args)) == 2
                for tensor in poisoned if name in _USE_ALL and not is_elementwise else ():
                    if tensor is not kwargs.get("out"):
                        self._check(name, tensor)
                _follow(func, name, args, kwargs, result, poisoned)
        return result

    def _check(self, name: str, tensor: torch.Tensor) -> None:
        marks = marks_of(storage_of(tensor))
        if marks and marks.writer and (found := unwritten_elements(tensor)) is not None:
            frame = sys._getframe(1)
            while frame.f_back and str(frame.f_globals.get("__name__")).startswith(
                ("torch.", "workbench.emulator")
            ):
                frame = frame.f_back
            (kernel, argument), index = marks.writer, found.nonzero()[0].tolist()
            message = f"{name} reads {argument}{index}, which the kernel has left unwritten"
            location = frame.f_code.co_filename, frame.f_lineno
            count = int(found.sum())
            self._report(Finding("uninitialized", kernel, *location, argument, message, count))


def _is_new(name: str, args: Sequence[Any]) -> bool:
    """`x.new` makes an empty tensor when it is given sizes, and otherwise copies its argument."""
    return name == "new" and all(isinstance(size, int | torch.Size) for size in args[1:])


def _bytes_held(tensor: torch.Tensor) -> int:
    storage = storage_of(tensor)
    return storage.nbytes() if storage is not None and storage.device.type == "cpu" else 0


def _follow(
    func: Any,
    name: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    result: Any,
    poisoned: list[torch.Tensor],
) -> None:
    """Bring the marks of what a torch function has written or made up to date."""
    operands = tensors_in([*args, *kwargs.values()])
    targets = written_by(func, operands, kwargs)
    old = {storage_of(tensor) for tensor in operands}
    made = [x for x in tensors_in([result]) if storage_of(x) not in old]
    sources = operands[:1] if name in _COPIES else operands[1:2] if name == "copy_" else []
    is_whole = name in ("copy_", "fill_", "zero_") or "out" in kwargs
    if name == "__setitem__" and not tensors_in(args[1:2]):
        part = args[0].detach()[args[1]]
        if storage_of(part) is storage_of(args[0]):
            targets, sources, is_whole = [part], operands[1:], True
    for tensor in (*targets, *made):
        if not _bytes_held(tensor) or tensor.layout is not torch.strided or tensor.is_complex():
            continue
        is_made = not any(tensor is x for x in targets)
        if not (
            is_made or marks_of(storage_of(tensor)) or any(marks_of(storage_of(x)) for x in sources)
        ):
            continue
        marks = _inherited(tensor, poisoned)
        if sources and sources[0].shape == tensor.shape and type(tensor) is torch.Tensor:
            _copy_marks(sources[0], tensor, marks)
        elif unwritten.is_ambiguous(tensor.dtype) and (
            (is_whole and not sources) or _may_hold_pattern(tensor, (*args, *kwargs.values()))
        ):
            _set_written(tensor, marks, True)


def _inherited(tensor: torch.Tensor, sources: list[torch.Tensor]) -> Marks:
    """It may hold a copy of the poison of one of them."""
    marks = marks_of(storage := tensor.untyped_storage()) or Marks()
    theirs = (marks_of(storage_of(source)) for source in sources)
    marks.writer = marks.writer or next((x.writer for x in theirs if x and x.writer), None)
    unwritten.set_marks(storage, marks)
    return marks


def _copy_marks(source: torch.Tensor, copy: torch.Tensor, marks: Marks) -> None:
    is_ambiguous = unwritten.is_ambiguous(copy.dtype)
    if source.dtype == copy.dtype and not is_ambiguous:
        return  # The values carry it.
    found = unwritten_elements(source) if _bytes_held(source) else None
    if found is not None:  # A cast changes the pattern, so write it again.
        words = unwritten.pattern(copy.itemsize)
        cells = unwritten.bytes_of(copy.untyped_storage()).view(words.dtype)
        layout = copy.shape, copy.stride(), copy.storage_offset()
        index = torch.arange(len(cells), device="cpu").as_strided(*layout)[found].numpy()
        cells[index] = words[index % len(words)]
    if is_ambiguous:
        _set_written(copy, marks, True if found is None else ~found[..., None])


def _may_hold_pattern(tensor: torch.Tensor, operands: Sequence[Any]) -> bool:
    """Whether torch may have put the pattern into a tensor as a true value."""
    words = unwritten.pattern(tensor.itemsize)
    numbers = {*words.tolist(), *as_unsigned(words).tolist()}
    others = [x for x in tensors_in(operands) if x.dtype == tensor.dtype and _bytes_held(x)]
    return any(type(x) is int and x in numbers for x in operands) or any(
        poison.holds_poison(x).any() and unwritten_elements(x) is None
        for x in others
        if storage_of(x) is not storage_of(tensor) and x.layout is torch.strided
    )


def _set_written(tensor: torch.Tensor, marks: Marks, is_written: torch.Tensor | bool) -> None:
    if marks.written is None:
        marks.written = np.zeros(tensor.untyped_storage().nbytes(), bool)
    view = written_view(tensor, marks.written)
    np.copyto(view.numpy(), np.asarray(is_written))
