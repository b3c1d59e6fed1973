"""Find, copy and measure the arrays in whatever a kernel takes or returns."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import byte_bounds
from torch.utils import dlpack

Array = torch.Tensor | np.ndarray[Any, Any]
Arguments = tuple[Any, ...]
_ALIGNMENT = 64
_SAMPLE = 2**14
_OVERLAP_WORK = 10_000
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_DLPACK_GPUS = (2, 10, 13)  # CUDA, ROCm, and CUDA's managed memory.


def as_arguments(value: object) -> Arguments:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value inside tuples, lists, dicts and dataclasses, with its path."""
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


def held(value: object, path: str = "", _seen: set[int] | None = None) -> dict[str, Array]:
    """Return the arrays in `value` by path, with those in modules and in objects' attributes."""
    found: dict[str, Array] = {}
    seen = set() if _seen is None else _seen
    for place, leaf in leaves(value, path):
        if _is_plain_array(leaf):
            found[place] = leaf
        elif id(leaf) not in seen:
            seen.add(id(leaf))
            for name, member in _members(leaf).items():
                found |= held(member, f"{place}.{name}", seen)
    return found


def _members(value: object) -> Mapping[str, object]:
    if isinstance(value, torch.nn.Module):
        members = (*value.named_parameters(), *value.named_buffers())
        return {name: x for name, x in members if type(x) in (torch.Tensor, torch.nn.Parameter)}
    is_code = callable(value) or isinstance(value, ModuleType)
    return {} if is_code or isinstance(value, torch.Tensor) else getattr(value, "__dict__", {})


def _is_plain_array(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.layout == torch.strided and not (value.is_meta or value.is_nested)
    return isinstance(value, np.ndarray) and not value.dtype.hasobject


def is_numeric(array: Array) -> bool:
    """Return True if the array's memory holds plain numbers of a type that torch has."""
    if isinstance(array, torch.Tensor):
        return not array.is_quantized
    return isinstance(getattr(torch, array.dtype.name, None), torch.dtype)


def private_copy(arguments: Arguments) -> Arguments:
    """Make a deep copy with the same strides and offsets. `deepcopy` loses those of NumPy's."""
    memo: dict[int, Any] = {}
    detached = []  # The memo knows them by id, so they must outlive it.
    for array in arrays(held(arguments)):
        if type(array) is np.ndarray and array.size:
            memo[id(array)] = _copy_strided(array)
        elif isinstance(array, torch.Tensor) and not array.is_leaf:
            detached.append(array.detach().requires_grad_())
            memo[id(array)] = copy.deepcopy(detached[-1], memo)
        elif type(array) is torch.Tensor and torch.cuda.is_initialized() and array.is_pinned():
            memo[id(array)] = copy.deepcopy(array).pin_memory()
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
        with torch._C.DisableTorchFunctionSubclass():  # A subclass shows what it really holds.
            return value.detach() if value.layout == torch.strided else value.detach().to_dense()
    if is_foreign_gpu_array(value):
        has_dlpack = hasattr(value, "__dlpack__")
        return dlpack.from_dlpack(value) if has_dlpack else torch.as_tensor(value, device="cuda")
    array = np.asarray(value)
    array = np.require(array, array.dtype.newbyteorder("="), ["C", "W", "A"])
    if min(array.strides, default=0) < 0:
        array = array.copy()
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def same_bits(first: Array, second: Array) -> bool:
    if not (is_numeric(first) and is_numeric(second)):
        raise TypeError(f"{first.dtype} cannot be compared.")
    one, other = as_tensor(first), as_tensor(second)
    if (one.shape, one.dtype, one.stride()) != (other.shape, other.dtype, other.stride()):
        return False
    one, other = (x.resolve_conj().resolve_neg() for x in (one, other))
    word = _WORDS.get(one.element_size())
    return torch.equal(one.view(word), other.view(word)) if word else torch.equal(one, other)


def sampled(tensor: torch.Tensor) -> torch.Tensor:
    """Return some thousands of elements, from the same places in any tensor of this size."""
    if tensor.numel() <= _SAMPLE:
        return tensor.reshape(-1)
    places = _sample_places(tensor.numel())
    if tensor.is_contiguous():
        return tensor.view(-1)[torch.from_numpy(places)]
    return tensor[tuple(map(torch.from_numpy, np.unravel_index(places, tensor.shape)))]


@functools.lru_cache(maxsize=16)
def _sample_places(size: int) -> np.ndarray[Any, Any]:
    return np.sort(np.random.default_rng(0).integers(size, size=_SAMPLE))


def sampled_bytes(array: Array) -> bytes:
    if isinstance(array, np.ndarray):
        chosen = _sample_places(array.size) if array.size > _SAMPLE else slice(None)
        return np.asarray(array).flat[chosen].tobytes()
    tensor = as_tensor(array)
    if type(tensor) is not torch.Tensor or tensor.is_quantized:
        return b""
    tensor = tensor.resolve_conj().resolve_neg()
    words = tensor.view(_WORDS[tensor.itemsize]) if tensor.itemsize in _WORDS else tensor
    return sampled(words).cpu().numpy().tobytes()


def assign(target: Array, source: Array) -> None:
    """Copy values in as a kernel would: even through expanded axes, and unseen by autograd."""
    strides = target.strides if isinstance(target, np.ndarray) else target.stride()
    once = (*(slice(None if stride else 1) for stride in strides), ...)
    if isinstance(target, np.ndarray):
        twin = np.asarray(_Writable(target))
        twin.view(target.dtype)[once] = source[once]
        return
    with torch.inference_mode():
        target.data[once].copy_(as_tensor(source)[once])


class _Writable:
    """A copy of ours stays read-only where the input was, and we must still fill it."""

    def __init__(self, array: np.ndarray[Any, Any]) -> None:
        self.__array_interface__ = {**array.__array_interface__, "data": (array.ctypes.data, False)}


def overwrite(array: Array, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
    tensor = as_tensor(array)
    new = change(tensor).to(tensor.dtype)
    if isinstance(array, np.ndarray):
        native = array.dtype.newbyteorder("=")
        assign(array, (new.view(torch.int16) if new.itemsize == 2 else new).numpy().view(native))
    else:
        assign(array, new)


def wipe(array: Array) -> None:
    """Erase an array's values. Integers become 0, since they may be read as indices."""
    overwrite(array, lambda x: torch.full_like(x, math.nan if x.is_floating_point() else 0))


def overlap(first: Array, second: Array) -> bool:
    """Return True if they share an element. Interleaved views, such as q and k of qkv, do not."""
    (start, stop), (other_start, other_stop) = span(first), span(second)
    if max(start, other_start) >= min(stop, other_stop):
        return False
    try:
        # NumPy's stubs leave out the limits that its manual allows.
        return np.shares_memory(_addresses(first), _addresses(second), max_work=_OVERLAP_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _addresses(array: Array) -> np.ndarray[Any, Any]:
    """Describe a tensor's place to NumPy. The result must not be read, as it may lie on a GPU."""
    if isinstance(array, np.ndarray):
        return array
    strides = tuple(stride * array.itemsize for stride in array.stride())
    layout = {"shape": tuple(array.shape), "strides": strides, "typestr": f"|V{array.itemsize}"}
    interface = layout | {"data": (array.data_ptr(), True), "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def span(array: Array) -> tuple[int, int]:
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
    """Return the accelerator that any part of `value` is on, or else "cpu"."""
    for _, leaf in leaves(value):
        device = getattr(leaf, "device", None)
        if isinstance(device, torch.device) and device.type not in ("cpu", "meta"):
            return str(device)
        if is_foreign_gpu_array(leaf):
            return str(as_tensor(leaf).device)
    return "cpu"


def is_foreign_gpu_array(value: Any) -> bool:
    """Return True for a GPU array of another library, such as CuPy, JAX or Numba."""
    if isinstance(value, torch.Tensor | np.ndarray | type):
        return False
    if hasattr(type(value), "__dlpack_device__"):
        return value.__dlpack_device__()[0] in _DLPACK_GPUS
    return hasattr(type(value), "__cuda_array_interface__")
