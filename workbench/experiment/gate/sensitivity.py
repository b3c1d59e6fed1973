"""How far rounding moves each element of the reference, found by running it under noise.

A probe scales every floating input, and the result of every torch operation, by 1 + a·r, with r
random and of unit size. An element's sensitivity is its root mean square change over a. So a sum
that cancels has the size of its terms, and a masked score has nothing of its neighbour's -1e9.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from workbench.experiment import operands
from workbench.experiment.operands import Arguments, arrays, as_tensor

_COPIES = ("_to_copy", "clone", "_unsafe_view", "cat", "stack", "index", "constant_pad_nd")
_NOISY = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_WIDE_PLACES = 8  # The noise must be fine-grained where it can: x - y would often not feel ±1.


class Noise(TorchDispatchMode):
    def __init__(self, values: object) -> None:
        """As fine as the floats in `values` can show."""
        super().__init__()  # type: ignore[no-untyped-call]
        kinds = {_dtype(array) for array in arrays(values)}.intersection(_NOISY) or {torch.float32}
        infos = [torch.finfo(kind) for kind in kinds if kind]
        self.amplitude = max(x.eps * (_WIDE_PLACES if x.bits >= 32 else 1) for x in infos)
        self._random = np.random.default_rng(0)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Else the first probe would import it.

    @contextmanager
    def on(self, inputs: Arguments) -> Iterator[None]:
        """Move `inputs`, which must be copies, and whatever torch computes in the block."""
        for array in arrays(inputs):
            if self._reaches(_dtype(array)) and not _is_mask(array):
                operands.overwrite(array, self._moved)
        with self:
            yield

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        name, sources = func.overloadpacket.__name__, arrays(args)
        is_exact = not sources or name.endswith("_like") or name.startswith("new_")
        is_copy = name in _COPIES and any(self._reaches(_dtype(source)) for source in sources)
        if is_exact or is_copy or any(each.alias_info for each in func._schema.returns):
            return result
        if isinstance(result, tuple | list):
            return type(result)(map(self._result, result))
        return self._result(result)

    def _result(self, value: object) -> object:
        if type(value) is torch.Tensor and arrays(value) and self._reaches(value.dtype):
            return torch.empty_like(value).copy_(self._moved(value))
        return value

    def _reaches(self, dtype: torch.dtype | None) -> bool:
        if dtype is None or dtype.to_real() not in _NOISY:
            return False
        return torch.finfo(dtype).eps <= self.amplitude

    def _moved(self, values: torch.Tensor) -> torch.Tensor:
        draws = self._random.integers(-127, 128, values.shape, np.int8)
        wide = torch.promote_types(values.dtype.to_real(), torch.float32)
        factors = torch.as_tensor(draws).to(values.device, wide).mul_(self.amplitude / 73.6).add_(1)
        return values * factors


Probe = Callable[[Noise], object]
"""Runs the reference on copies of the inputs, under `Noise.on`."""


def _dtype(array: operands.Array) -> torch.dtype | None:
    if isinstance(array, torch.Tensor):
        return array.dtype
    dtype = getattr(torch, array.dtype.name, None)
    return dtype if isinstance(dtype, torch.dtype) else None


def _is_mask(array: operands.Array) -> bool:
    """A reference may well test it for 1."""
    sample = operands.sampled(as_tensor(array))
    return bool(((sample == 0) | (sample == 1)).all() and (sample == 0).any())
