"""What a CUDA graph records: calls whose tensors are kept as addresses, and not kept alive."""

import copy
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from workbench.emulator.findings import EmulationError, place_name
from workbench.tensors import tensor_behind

_LIBRARIES = ("torch.", "triton.", "workbench.emulator.", "workbench.triton_support.")
IN_POOL = "_workbench_in_pool"
"""A storage has this attribute if a capture has allocated it."""


class _Address:
    def __init__(self, value: Any, tensor: torch.Tensor) -> None:
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise EmulationError("The emulator cannot capture a sparse or nested tensor.")
        storage = tensor.untyped_storage()
        self._storage, self._pointer = weakref.ref(storage), storage.data_ptr()
        self._layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        self._dtype, self._is_conj = tensor.dtype, tensor.is_conj()
        self._holder = None if value is tensor else copy.copy(value)
        """This is the tensor descriptor, or the `triton.reinterpret`, that the tensor was in."""
        if self._holder is not None:
            self._holder.base = None

    def __str__(self) -> str:
        return f"a {self._dtype} tensor of shape {list(self._layout[1])}"

    @property
    def is_freed(self) -> bool:
        """A tensor that grows moves, and leaves its old memory free unless that is in a pool."""
        if (storage := self._storage()) is None:
            return True
        return storage.data_ptr() != self._pointer and not hasattr(storage, IN_POOL)

    def value(self) -> Any:
        """Return a tensor over the memory as it is now. Autograd knows nothing of it."""
        tensor = torch.empty(0, dtype=self._dtype).set_(self._storage(), *self._layout)  # type: ignore[arg-type]
        tensor = tensor.conj() if self._is_conj else tensor
        if self._holder is None:
            return tensor
        holder = copy.copy(self._holder)
        holder.base = tensor
        return holder


class Node:
    """A replay calls `run(*arguments)`. So `run` itself must hold no GPU tensor."""

    def __init__(self, name: str, run: Callable[..., object], *arguments: Any) -> None:
        self._name, self._run = name, run
        with torch._C.DisableTorchFunction():
            self._arguments = tree_map(_as_address, arguments)
        frame = sys._getframe()
        while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_LIBRARIES):
            frame = frame.f_back
        self._location = place_name(frame.f_code.co_filename, frame.f_lineno)

    def require_memory(self) -> None:
        for each in tree_leaves(self._arguments):
            if isinstance(each, _Address) and each.is_freed:
                raise EmulationError(
                    f"{self._location}: the CUDA graph captured {self._name} on {each}, whose "
                    "memory has since been freed. A card would use whatever lies there now. Keep "
                    "the tensor alive, and give it new values with copy_."
                )

    def replay(self) -> None:
        with torch._C.DisableTorchFunction():
            arguments = tree_map(
                lambda x: x.value() if isinstance(x, _Address) else x, self._arguments
            )
        self._run(*arguments)


def _as_address(value: Any) -> Any:
    tensor = tensor_behind(value)
    return value if tensor is None else _Address(value, tensor)
