"""The one pattern that marks memory which nothing has written.

It is the 16-bit word 0x7FF5, repeated. That is NaN in every float of 16 bits or more, and its
payload tells it from a NaN that arithmetic has made. As an integer it is large and unlikely.
"""

from typing import Any

import numpy as np
import torch

_PATTERN = np.full(4, 0x7FF5, np.int16)
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def word(itemsize: int) -> np.ndarray[Any, Any]:
    """The pattern as an array of one signed integer of this many bytes."""
    return _PATTERN.view(f"i{itemsize}")[:1]


def fill(array: torch.Tensor | np.ndarray[Any, Any]) -> None:
    """Poison each element in place. A float8 becomes NaN, and a bool a byte that is not 0 or 1."""
    if isinstance(array, np.ndarray):
        array = array.view(array.real.dtype) if array.dtype.kind == "c" else array
        bits = np.dtype(f"i{array.itemsize}").newbyteorder(array.dtype.byteorder)
        array.view(bits)[...] = word(array.itemsize)[0]
        return
    with torch.inference_mode():
        tensor = _real(array.detach())
        if tensor.is_floating_point() and tensor.itemsize == 1:
            tensor.view(torch.uint8).fill_(0x80 if "fnuz" in str(tensor.dtype) else 0x7F)
        else:
            tensor.view(_INTEGERS[tensor.itemsize]).fill_(int(word(tensor.itemsize)[0]))


def holds_poison(tensor: torch.Tensor) -> torch.Tensor:
    """Which elements hold the pattern. A narrow one may do so by chance."""
    bits = _real(tensor.detach())
    bits = bits.view(_INTEGERS[bits.itemsize])
    found = bits == int(word(bits.itemsize)[0])
    if bits.itemsize == 1:  # In a poisoned allocation, every other byte is the word's upper half.
        found |= bits == int(_PATTERN[0] >> 8)
    return found.all(-1) if tensor.is_complex() else found


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
