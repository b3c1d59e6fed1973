"""The keys of the infs and NaNs that lie in memory.

A key counts only while its element is not finite, so writing a finite value need not clear it.
"""

import weakref
from collections.abc import Iterator, Mapping
from itertools import product

import numpy as np
import torch

from workbench.emulator.debugging.ledger import VALUES
from workbench.emulator.ir.values import Array
from workbench.emulator.memory.unwritten import lazy_zeros
from workbench.tensors import storage_of


class Shadows:
    def __init__(self, inputs: Mapping[str, torch.Tensor]) -> None:
        self._keys: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[torch.dtype, Array]]
        self._keys = weakref.WeakKeyDictionary()
        self._inputs = {storage_of(x): name for name, x in reversed(list(inputs.items()))}

    def of_storage(self, storage: torch.UntypedStorage, dtype: torch.dtype) -> Array:
        """A key for each element. Only the pages that are written take up memory."""
        known, size = self._keys.setdefault(storage, {}), storage.nbytes() // dtype.itemsize
        if dtype not in known or len(known[dtype]) != size:
            known[dtype] = lazy_zeros(8 * size).view(np.int64)
        return known[dtype]

    def of(self, tensor: torch.Tensor) -> Array:
        """A view of a tensor's keys."""
        keys = self.of_storage(tensor.untyped_storage(), tensor.dtype)[tensor.storage_offset() :]
        strides = [8 * stride for stride in tensor.stride()]
        return np.lib.stride_tricks.as_strided(keys, tensor.shape, strides)

    def tensors(self) -> Iterator[torch.Tensor]:
        """Each allocation that is still alive and may have keys, as a flat tensor."""
        for storage, known in list(self._keys.items()):
            for dtype in list(known):
                yield torch.empty(0, dtype=dtype, device="cpu").set_(storage)

    def outside(
        self, storage: torch.UntypedStorage | None, classes: Array, is_poison: Array
    ) -> Iterator[tuple[Array, float, tuple[str, str]]]:
        """Sort elements that have no key. Yield some, their value, and a kind with its clause."""
        source = "unknown", "which was there before the call, or was not made as a float tensor"
        if storage in self._inputs:
            source = "input", f"which came in with the input {self._inputs[storage]}"
        sources = (is_poison, ("unwritten", "which nothing has written")), (~is_poison, source)
        for (kind, value), (chosen, source) in product(VALUES.items(), sources):
            if (elements := (classes == kind) & chosen).any():
                yield elements, value, source
