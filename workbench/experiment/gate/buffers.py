"""Make new values for the inputs, and put them into the buffers that a variant was called on."""

from collections.abc import Collection
from contextlib import suppress
from numbers import Number

import numpy as np
import torch

from workbench.experiment import operands
from workbench.experiment.gate.noise import is_whole
from workbench.experiment.operands import Arguments, Array, arrays, as_tensor, leaves

_PLAIN = (Number, str, bytes, list, type(None), torch.dtype, torch.device, np.dtype)


def differ(first: Array, second: Array) -> bool:
    """Return True if two arrays hold different bits. Any that torch cannot read are equal."""
    try:
        return not operands.same_bits(first, second)
    except (TypeError, ValueError, RuntimeError):
        return False


def is_written(now: Array, before: Array) -> bool:
    """Return True if an input has new values. A conversion, as by `module.double()`, gives none."""
    if operands.is_numeric(now) and operands.is_numeric(before) and now.shape == before.shape:
        one, other = as_tensor(now), as_tensor(before)
        if _layout(one) != _layout(other):
            return differ(one.reshape(-1).contiguous(), other.to(one).reshape(-1).contiguous())
    return differ(now, before)


def can_hold(old: object, new: object) -> bool:
    """Return True if `old` and `new` differ in nothing but the values in their arrays."""
    before, after = list(leaves(old)), list(leaves(new))
    if [path for path, _ in before] != [path for path, _ in after]:
        return False
    pairs = [(one, other) for (_, one), (_, other) in zip(before, after, strict=True)]
    return len(arrays(old)) == len(arrays(new)) and all(_is_like(*pair) for pair in pairs)


def are_equal(old: object, new: object) -> bool:
    """Return True if `old` and `new` are certain to hold the same values."""
    if old is new or not can_hold(old, new):
        return old is new
    pairs = zip(arrays(old), arrays(new), strict=True)
    return all(operands.is_numeric(one) and not differ(one, other) for one, other in pairs)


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


def refill(old: object, new: object, spared: Collection[int] = ()) -> None:
    """Copy the values of `new` into `old`, except into the arrays whose `id` is in `spared`."""
    for target, source in zip(arrays(old), arrays(new), strict=True):
        if id(target) not in spared and operands.span(target) != operands.span(source):
            operands.assign(target, source)


def shuffle(array: Array, seed: int) -> None:
    order = torch.from_numpy(
        np.random.default_rng(seed).permutation(np.prod(array.shape, dtype=int))
    )
    operands.overwrite(array, lambda x: x.reshape(-1)[order].reshape(x.shape))


def vary(inputs: Arguments, *, whole_numbers: bool) -> None:
    """Make new values of `inputs`, in ways that keep what a kernel most often relies on.

    Floats shrink by random factors, which keeps signs, zeros and ranges such as 0 to 1. Whole
    numbers may be masks or indices, so they change only if asked. Integers then have their rows
    drawn again, unless they are sorted, as a table of offsets is.
    """
    random = np.random.default_rng(0)

    def varied(values: torch.Tensor) -> torch.Tensor:
        if values.is_floating_point() or values.is_complex():
            wide = values.float() if values.itemsize == 1 else values
            if is_whole(wide) and not whole_numbers:
                return values
            factors = 0.5 + 0.4 * random.random(values.shape, np.float32)
            return wide * torch.as_tensor(factors).to(values.device)
        is_sorted = values.ndim == 1 and bool((values.long().diff() >= 0).all())
        if is_sorted or not (whole_numbers and values.ndim):
            return values
        # Arrays of one length draw the same rows, and so stay in step with each other.
        return values[
            torch.from_numpy(np.random.default_rng(0).integers(len(values), size=len(values)))
        ]

    for array in filter(operands.is_numeric, arrays(inputs)):
        with suppress(RuntimeError, NotImplementedError):  # torch cannot compute in some dtypes.
            if as_tensor(array).numel():
                operands.overwrite(array, varied)
