"""Run the reference under noise, to see how far rounding can move each element of its result.

A probe scales every floating input, and the result of every torch operation, by 1 + a·r, where r is
random and of unit size. An element's sensitivity is its root mean square change divided by a. So a
sum that cancels has the size of its terms, and a masked score has nothing of its neighbour's -1e9.

Copies are exact, and so is a tensor of whole numbers, such as a mask or a quantizer's codes.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from workbench.experiment import operands
from workbench.experiment.gate.arithmetic import is_discrete
from workbench.experiment.operands import Arguments, arrays, as_tensor

_COPIES = {
    *("_to_copy", "clone", "_unsafe_view", "cat", "stack", "constant_pad_nd", "flip", "roll"),
    *("index", "index_select", "gather", "embedding", "where", "masked_fill", "abs", "neg"),
    *("amax", "amin", "max", "min", "maximum", "minimum", "clamp", "sort", "topk"),
}
_STEPS = {"round", "floor", "ceil", "trunc", "sign"}
_PRODUCTS = re.compile("mm$|mv$|dot|convolution|linear")
_NOISY = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_WIDE_PLACES = 8  # The noise must be fine-grained where it can: x - y would often not feel ±1.


@dataclass
class Traits:
    """What the probes have seen of the reference's operations. Outside torch they see nothing."""

    depth: int = 0
    """The longest axis that any operation may have summed over. It is 0 if none computes."""
    has_steps: bool = False
    """Whether the reference rounds, compares or picks, so that its result can jump."""
    has_products: bool = False
    """Whether it multiplies matrices, which a GPU may do on its tensor cores."""


class ReferenceMode(TorchDispatchMode):
    """A base for the modes that watch the torch operations of a reference."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first probe would import it.


class Noise(ReferenceMode):
    """One probe. Two with the same `seed` and opposite amplitudes move everything opposite ways."""

    def __init__(self, amplitude: float, seed: int, traits: Traits | None = None) -> None:
        super().__init__()
        self.amplitude, self._random = amplitude, np.random.default_rng(seed)
        self._traits = traits or Traits()

    @contextmanager
    def on(self, inputs: Arguments) -> Iterator[None]:
        """Move `inputs`, which must be copies, and whatever torch computes in the block."""
        for array in arrays(inputs):
            if self._reaches(_dtype(array)) and not is_whole(as_tensor(array)):
                operands.overwrite(array, self._moved)
        with self:
            yield

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        name, sources = func.overloadpacket.__name__, arrays(args)
        if func.is_view or not sources or name.endswith("_like") or name.startswith("new_"):
            return result
        dtypes = [_dtype(source) for source in sources]
        if any(dtype in _NOISY for dtype in dtypes):
            codes = (is_discrete(x.dtype) for x in arrays(result) if isinstance(x, torch.Tensor))
            self._traits.has_steps |= name.rstrip("_") in _STEPS or any(codes)
        if name in _COPIES and any(map(self._reaches, dtypes)):
            return result
        if name not in _COPIES:
            is_elementwise = torch.Tag.pointwise in func.tags or name == "copy_"
            lengths = () if is_elementwise else (_longest_sum(x, result) for x in sources)
            self._traits.depth = max(self._traits.depth, 1, *lengths)
            self._traits.has_products |= bool(_PRODUCTS.search(name))
        if any(each.alias_info for each in func._schema.returns):
            return result
        if isinstance(result, tuple | list):
            return type(result)(map(self._result, result))
        return self._result(result)

    def _result(self, value: object) -> object:
        is_plain = type(value) is torch.Tensor and arrays(value)
        if isinstance(value, torch.Tensor) and is_plain and self._reaches(value.dtype):
            return value if is_whole(value) else torch.empty_like(value).copy_(self._moved(value))
        return value

    def _reaches(self, dtype: torch.dtype | None) -> bool:
        if dtype is None or dtype.to_real() not in _NOISY:
            return False
        return torch.finfo(dtype).eps <= abs(self.amplitude)

    def _moved(self, values: torch.Tensor) -> torch.Tensor:
        draws = self._random.integers(-127, 128, values.shape, np.int8)
        wide = torch.promote_types(values.dtype.to_real(), torch.float32)
        factors = torch.as_tensor(draws).to(values.device, wide).mul_(self.amplitude / 73.6).add_(1)
        return values * factors


class ConstantsInF32(ReferenceMode):
    """Compute each constant such as 1 - beta as a kernel does, from beta in f32.

    That moves 1 - 0.999 by 108 eps, the same way in every element. Such a constant is known by its
    bits: a difference from 1 has none below those of 1.
    """

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        def in_f32(value: Any) -> Any:
            is_difference = type(value) is float and 0 < value < 0.5 and 1 - (1 - value) == value
            return 1 - float(np.float32(1 - value)) if is_difference else value

        return func(*map(in_f32, args), **{k: in_f32(x) for k, x in (kwargs or {}).items()})


def least_amplitude(values: object) -> float:
    """Return the finest noise that all the floats in `values` can show."""
    kinds = {_dtype(array) for array in arrays(values)}.intersection(_NOISY) or {torch.float32}
    infos = [torch.finfo(kind) for kind in kinds if kind]
    return max(x.eps * (_WIDE_PLACES if x.bits >= 32 else 1) for x in infos)


def is_whole(tensor: torch.Tensor) -> bool:
    """Return True if every finite value is a whole number."""
    if tensor.is_complex():
        return False
    # A sample settles it for most tensors, without a pass over all of them.
    return not any(x.frac().nan_to_num(0.0).any() for x in (operands.sampled(tensor), tensor))


def _longest_sum(source: operands.Array, result: object) -> int:
    outputs = max((np.prod(x.shape, dtype=int) for x in arrays(result)), default=1)
    return int(max(*source.shape, np.prod(source.shape, dtype=int) // max(outputs, 1), 1))


def _dtype(array: operands.Array) -> torch.dtype | None:
    if isinstance(array, torch.Tensor):
        return array.dtype
    dtype = getattr(torch, array.dtype.name, None)
    return dtype if isinstance(dtype, torch.dtype) else None
