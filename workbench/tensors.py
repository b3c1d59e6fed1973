"""Take users' arrays as torch tensors, and allocate results."""

import ctypes
import mmap
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cache

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

FLOAT_NAMES = {
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float32: "float32",
    torch.float64: "float64",
}
_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_IN_PLACE = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS)}
_LONGEST_SHAPE = 64
_SMALL_ELEMENTS = 1 << 19
_HUGE_PAGE_BYTES = 2 << 20


def as_tensor(name: str, value: object) -> torch.Tensor:
    """`value` as a plain tensor, sharing its memory if torch can describe it."""
    if isinstance(value, torch.Tensor):
        if value.layout is not torch.strided or value.is_nested:
            raise TypeError(f"{name} is sparse or nested ({value.layout}); pass a dense tensor.")
        # Dynamo cannot ask, and the operators that it calls resolve the sign themselves.
        return value.resolve_neg() if not is_dynamo_compiling() and value.is_neg() else value
    if isinstance(value, np.ndarray) and not isinstance(value, np.ma.MaskedArray):
        return _from_numpy(name, value)
    raise TypeError(
        f"{name} is a {type(value).__name__}; pass a torch tensor or a plain NumPy array."
    )


def tensor_behind(value: object) -> torch.Tensor | None:
    """A kernel argument's tensor, also inside a tensor descriptor or `triton.reinterpret`."""
    tensor = value if isinstance(value, torch.Tensor) else getattr(value, "base", None)
    return tensor if isinstance(tensor, torch.Tensor) else None


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    try:
        with torch._C.DisableTorchFunction():
            if tensor.layout is not torch.strided:
                tensor = tensor._values() if tensor.is_sparse else tensor.detach().values()
            return tensor.untyped_storage()
    except RuntimeError:  # Wrapped tensors have none.
        return None


def tensors_in(values: Iterable[object]) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, slice):
            found += tensors_in((value.start, value.stop, value.step))
        elif isinstance(value, tuple | list):
            is_data = len(value) > _LONGEST_SHAPE and isinstance(value[-1], int | float)
            found += [] if is_data else tensors_in(value)
    return found


def written_by(
    function: object, inputs: list[torch.Tensor], kwargs: Mapping[str, object]
) -> list[torch.Tensor]:
    """The tensors that a torch function changes, as far as its name and keywords tell."""
    name = getattr(function, "__name__", "").partition(".")[0]
    if name in _IN_PLACE or (name[-1:] == "_" and name[-2:] != "__") or kwargs.get("inplace"):
        return inputs if name.startswith(("_foreach", "_fused")) else inputs[:1]
    return tensors_in([kwargs.get("out")])


def float_name(name: str, dtype: torch.dtype) -> str:
    if not isinstance(dtype, torch.dtype) or dtype not in FLOAT_NAMES:
        raise TypeError(
            f"{name} is {dtype!r}; use torch.float16, torch.bfloat16, torch.float32 or "
            "torch.float64."
        )
    return FLOAT_NAMES[dtype]


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A new CPU tensor. A large one asks for huge pages: small ones take longer to fault in than
    our kernels take to fill them."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if tensor.nbytes >= 2 * _HUGE_PAGE_BYTES and sys.platform == "linux":
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        start, size = tensor.data_ptr() + skipped, tensor.nbytes - skipped
        _libc().madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return tensor


def new_like(x: torch.Tensor) -> torch.Tensor:
    if x.numel() >= _SMALL_ELEMENTS and x.is_cpu and x.is_contiguous():
        return empty(x.shape, x.dtype)
    return torch.empty_like(x)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _from_numpy(name: str, array: np.ndarray) -> torch.Tensor:
    if array.dtype.name == "bfloat16":  # from ml_dtypes
        return _from_numpy(name, array.view(np.int16)).view(torch.bfloat16)
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        raise TypeError(f"{name} has dtype {array.dtype}; convert it with .astype(np.float32).")
    if not array.dtype.isnative or any(
        stride < 0 or stride % array.itemsize for stride in array.strides
    ):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array if array.flags.writeable else np.asarray(_Unlocked(array)))


class _Unlocked:
    """A read-only array described as writable, since torch warns of one. We only read it."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.__array_interface__ = {**array.__array_interface__, "data": (array.ctypes.data, False)}
