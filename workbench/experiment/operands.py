"""Find, copy and measure the arrays in whatever a kernel takes or returns."""

import copy
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import byte_bounds

Array = torch.Tensor | np.ndarray[Any, Any]
Arguments = tuple[Any, ...]
_ALIGNMENT = 64


def as_arguments(value: object) -> Arguments:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """What lies inside tuples, lists, dicts and dataclasses, each with the way to it."""
    if isinstance(value, Mapping):
        for key in sorted(value, key=repr):
            yield from leaves(value[key], f"{path}[{key!r}]")
    elif isinstance(value, list) and value and all(isinstance(x, int | float) for x in value):
        yield path, value
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from leaves(item, f"{path}[{index}]")
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from leaves(getattr(value, field.name), f"{path}.{field.name}")
    else:
        yield path, value


def arrays(value: object) -> list[Array]:
    """The arrays in `value`, each once. Sparse and meta tensors have no plain memory to count."""
    found = {id(leaf): leaf for _, leaf in leaves(value) if _is_plain_array(leaf)}
    return list(found.values())


def _is_plain_array(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.layout == torch.strided and not value.is_meta
    return isinstance(value, np.ndarray) and not value.dtype.hasobject


def private_copy(arguments: Arguments) -> Arguments:
    """A deep copy with the same strides and offsets, which `deepcopy` keeps for torch alone."""
    memo: dict[int, Any] = {}
    detached = []  # The memo knows them by id, so they must outlive it.
    for array in arrays(arguments):
        if type(array) is np.ndarray and array.size:
            memo[id(array)] = _copy_strided(array)
        elif isinstance(array, torch.Tensor) and not array.is_leaf:
            detached.append(array.detach().requires_grad_())
            memo[id(array)] = copy.deepcopy(detached[-1], memo)
    return copy.deepcopy(arguments, memo)


def _copy_strided(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    start, stop = byte_bounds(array)
    memory = np.zeros(stop - start + _ALIGNMENT, np.uint8)
    offset = (start - memory.ctypes.data) % _ALIGNMENT + array.ctypes.data - start
    twin = np.ndarray(array.shape, array.dtype, memory, offset, array.strides)
    twin[...] = array
    twin.flags.writeable = array.flags.writeable
    return twin


def as_tensor(value: Any) -> torch.Tensor:
    """An array or a number as a tensor, without a copy where torch can view it."""
    if isinstance(value, torch.Tensor):
        return value.detach() if value.layout == torch.strided else value.detach().to_dense()
    array = np.asarray(value)
    array = np.require(array, array.dtype.newbyteorder("="), ["C", "W", "A"])
    if min(array.strides, default=0) < 0:
        array = array.copy()
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def same_bits(first: Array, second: Array) -> bool:
    one, other = as_tensor(first), as_tensor(second)
    if (one.shape, one.dtype, one.stride()) != (other.shape, other.dtype, other.stride()):
        return False
    word = {2: torch.int16, 4: torch.int32, 8: torch.int64}.get(one.element_size())
    return torch.equal(one.view(word), other.view(word)) if word else torch.equal(one, other)


def poison(array: Array) -> None:
    """Fill an array with what no kernel would leave in it."""
    if isinstance(array, torch.Tensor):
        array.detach().fill_(math.nan if array.is_floating_point() else 85)
    else:
        array[...] = 85 if array.dtype.kind in "biu" else math.nan


def overlap(first: Array, second: Array) -> bool:
    (start, stop), (other_start, other_stop) = _span(first), _span(second)
    return max(start, other_start) < min(stop, other_stop)


def _span(array: Array) -> tuple[int, int]:
    if isinstance(array, np.ndarray):
        return byte_bounds(array) if array.size else (0, 0)
    last = sum(
        (size - 1) * stride for size, stride in zip(array.shape, array.stride(), strict=True)
    )
    start = array.data_ptr()
    return (start, start + (last + 1) * array.element_size()) if array.numel() else (0, 0)


def count_bytes(value: object) -> int:
    """The bytes that reading all of `value` moves. A broadcast element counts once."""
    total = 0
    for array in arrays(value):
        strides = array.strides if isinstance(array, np.ndarray) else array.stride()
        sizes = [n if stride else min(n, 1) for n, stride in zip(array.shape, strides, strict=True)]
        total += math.prod(sizes) * array.itemsize
    others = [leaf for _, leaf in leaves(value) if not isinstance(leaf, torch.Tensor | np.ndarray)]
    return total + sum(getattr(leaf, "nbytes", 0) for leaf in others)


def device_of(value: object) -> str:
    """The accelerator that any part of `value` is on, else "cpu"."""
    for _, leaf in leaves(value):
        device = getattr(leaf, "device", None)
        if isinstance(device, torch.device) and device.type not in ("cpu", "meta"):
            return str(device)
    return "cpu"
