"""Put new values into the buffers that a variant has been called on."""

from collections.abc import Collection
from numbers import Number

import numpy as np
import torch

from workbench.experiment import operands
from workbench.experiment.operands import Arguments, Array, arrays, as_tensor, leaves

_PLAIN = (Number, str, bytes, list, type(None), torch.dtype, torch.device, np.dtype)
_LEAST_ADDRESS = 2**32


def can_hold(old: object, new: object) -> bool:
    """Whether `old` is `new` but for the values in its arrays."""
    before, after = list(leaves(old)), list(leaves(new))
    if [path for path, _ in before] != [path for path, _ in after]:
        return False
    pairs = [(one, other) for (_, one), (_, other) in zip(before, after, strict=True)]
    return len(arrays(old)) == len(arrays(new)) and all(_is_like(*pair) for pair in pairs)


def _is_like(old: object, new: object) -> bool:
    if type(old) is not type(new):
        return False
    if not isinstance(old, torch.Tensor | np.ndarray):
        return isinstance(old, _PLAIN) and bool(old == new)
    assert isinstance(new, torch.Tensor | np.ndarray)
    is_plain = type(old) in (torch.Tensor, torch.nn.Parameter, np.ndarray) and arrays(old)
    is_quantized = getattr(old, "is_quantized", False)
    return bool(is_plain) and not is_quantized and _layout(old) == _layout(new)


def _layout(array: Array) -> tuple[object, ...]:
    strides = array.strides if isinstance(array, np.ndarray) else array.stride()
    return tuple(array.shape), array.dtype, strides, operands.device_of(array)


def may_hold_addresses(array: Array) -> bool:
    """A table of pointers leads to the buffers that it was made with."""
    if not str(array.dtype).endswith("int64"):
        return False
    sample = operands.sampled(as_tensor(array).view(torch.int64))
    return bool(((sample >= _LEAST_ADDRESS) & (sample < 2**48)).any())


def refill(old: object, new: object, spared: Collection[int] = ()) -> None:
    """`spared` has the `id` of each old array that is to stay as it is."""
    for target, source in zip(arrays(old), arrays(new), strict=True):
        if id(target) not in spared and operands.span(target) != operands.span(source):
            operands.assign(target, source)


def fill_of(array: Array) -> bytes | None:
    """The one value that it holds throughout, as a cleared workspace does."""
    sample = operands.sampled_bytes(array)
    first = sample[: array.itemsize]
    if not (first and operands.is_numeric(array)) or sample != first * (len(sample) // len(first)):
        return None
    elements = as_tensor(array).contiguous().view(-1).view(torch.uint8).view(-1, array.itemsize)
    return first if torch.equal(elements[1:], elements[:-1]) else None


def shrink_floats(inputs: Arguments) -> None:
    """Make new values of them, by factors that keep signs, zeros and ranges such as 0 to 1."""
    generator = torch.Generator().manual_seed(0)

    def shrunk(values: torch.Tensor) -> torch.Tensor:
        factors = 0.5 + 0.4 * torch.rand(values.shape, generator=generator, device="cpu")
        return values * factors.to(values.device)

    for array in arrays(inputs):
        is_float = any(kind in str(array.dtype) for kind in ("float", "complex"))
        if is_float and array.itemsize > 1 and operands.is_numeric(array):
            operands.overwrite(array, shrunk)
