"""Whether an output tensor can be written without spoiling the input or itself."""

from typing import Any

import numpy as np
import torch

_MAX_WORK: Any = 100_000  # deciding overlap is NP-hard in general, so a hard case is refused
_PARTLY = "out partly overlaps x; pass out=x to work in place, or separate memory."


def check_no_overlap(x: torch.Tensor, out: torch.Tensor) -> None:
    """Allow `out` to be `x` itself or apart from it. Both have one shape and dtype."""
    if x.is_contiguous() and out.is_contiguous():
        clash = 0 < abs(x.data_ptr() - out.data_ptr()) < x.nbytes
    else:
        if _overlaps_itself(out):
            raise ValueError(
                f"out has strides {out.stride()} for shape {tuple(out.shape)}, so its elements "
                "may share memory; pass a tensor from torch.empty."
            )
        same = x.data_ptr() == out.data_ptr() and _axes(x) == _axes(out)
        clash = not same and _share_memory(_Extent(x), _Extent(out))
    if clash:
        raise ValueError(_PARTLY)


def check_arrays_apart(x: np.ndarray, out: np.ndarray) -> None:
    same = x.ctypes.data == out.ctypes.data and x.strides == out.strides
    if not same and _share_memory(x, out):
        raise ValueError(_PARTLY)


def _axes(tensor: torch.Tensor) -> list[tuple[int, int]]:
    pairs = zip(tensor.stride(), tensor.shape, strict=True)
    return [(stride, size) for stride, size in pairs if size > 1]


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    reach = 0
    for stride, size in sorted(_axes(tensor)):
        if stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def _share_memory(first: Any, second: Any) -> bool:
    try:
        return bool(np.shares_memory(first, second, max_work=_MAX_WORK))
    except np.exceptions.TooHardError:
        return True


class _Extent:
    """A tensor's addresses, on any device, for NumPy to reason about and never to read."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), True),
            "typestr": f"|V{tensor.itemsize}",
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
        }
