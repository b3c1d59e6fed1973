"""Know which elements of an allocation nothing has written.

A new allocation is filled with poison. In a float of 16 bits or more that is a NaN which no kernel
makes, so the value alone tells. An integer or a byte may hold the pattern by chance, so such an
allocation also has a map of the bytes that were seen to be written.

Code that we cannot see may write too, as NumPy does. Then some byte that the map calls unwritten no
longer holds poison, and from there on only a whole word of four bytes counts as unwritten.
"""

import ctypes
import mmap
import os
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from workbench import poison
from workbench.emulator.ir.values import Array
from workbench.tensors import storage_of

LARGE_BYTES = 1 << 30
"""A larger tensor is often touched only here and there, so it is poisoned without being touched."""
SAFE_BYTES = 4
"""So many bytes do not hold the pattern by chance."""
LAZY_BYTES = 1 << 26
"""From this size on, a shadow is mapped so that the system sets no memory aside for it."""
_ATTRIBUTE = "_workbench_unwritten"
_FILE_BYTES = 1 << 25
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000


@dataclass
class Marks:
    """An allocation has these if it may hold poison."""

    written: Array | None = None
    """True for each byte that is known to be written."""
    writer: tuple[str, str | None] | None = None
    """The kernel that last wrote to it, and the name of that argument."""


def marks_of(storage: torch.UntypedStorage | None) -> Marks | None:
    return getattr(storage, _ATTRIBUTE, None)


def set_marks(storage: torch.UntypedStorage, marks: Marks | None) -> None:
    setattr(storage, _ATTRIBUTE, marks)


def is_ambiguous(dtype: torch.dtype) -> bool:
    """Whether the pattern is an ordinary value of this type."""
    return dtype.itemsize == 1 or not (dtype.is_floating_point or dtype.is_complex)


def lazy_zeros(size: int) -> Array:
    """Only the pages that are written take up memory."""
    if size < LAZY_BYTES:
        return np.zeros(size, np.uint8)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    return np.frombuffer(mmap.mmap(-1, size, flags), np.uint8)


def fill(tensor: torch.Tensor, start: int = 0) -> None:
    """Poison a new tensor's allocation from byte `start` on."""
    storage = tensor.untyped_storage()
    if storage.nbytes() > LARGE_BYTES and not start:
        storage = _mapped_poison(storage.nbytes())
        tensor.data = tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())
    else:
        data = bytes_of(storage)
        data[start + start % 2 : len(data) // 2 * 2].view(np.int16)[:] = poison.word(2)
        for index in (start, len(data) - 1):
            data[index] = pattern(1)[index % 2].view(np.uint8)
    set_marks(storage, marks := Marks())
    if is_ambiguous(tensor.dtype):
        marks.written = lazy_zeros(storage.nbytes()).view(bool)
        marks.written[:start] = True


def _mapped_poison(size: int) -> torch.UntypedStorage:
    """Map one small file of poison again and again. A page is copied when it is first written."""
    memory, mapper = lazy_zeros(size + -size % _FILE_BYTES), ctypes.CDLL(None, use_errno=True).mmap
    mapper.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
    mapper.restype = ctypes.c_void_p
    how = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE
    with os.fdopen(os.memfd_create("poison"), "wb") as file:
        file.write(poison.word(2).tobytes() * (_FILE_BYTES // 2))
        file.flush()
        for address in range(memory.ctypes.data, memory.ctypes.data + size, _FILE_BYTES):
            if mapper(address, _FILE_BYTES, *how, file.fileno(), 0) != address:
                raise MemoryError(os.strerror(ctypes.get_errno()))
    # `torch.from_numpy` would mark it as the host's.
    return from_dlpack(memory[:size]).untyped_storage()


def unpoison(storage: torch.UntypedStorage) -> None:
    """Clear what a sample of a launch has left unwritten, since no kernel is to blame for it."""
    words = bytes_of(storage)[: storage.nbytes() // 2 * 2].view(np.int16)
    words[words == poison.word(2)] = 0
    set_marks(storage, None)


def pattern(width: int) -> Array:
    """The poison of consecutive elements of this width, which repeats."""
    return poison.word(max(width, 2)).view(f"i{width}")


def has_exact_map(storage: torch.UntypedStorage) -> bool:
    """Whether every write to the allocation was seen, as far as its bytes show."""
    if (marks := marks_of(storage)) is None or marks.written is None:
        return False
    data, expected = bytes_of(storage).view(np.int8), pattern(1)
    return all(((data[i::2] == expected[i]) | marks.written[i::2]).all() for i in range(2))


def unwritten_elements(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return a mask of a tensor's unwritten elements, or None if it has none."""
    marks, storage = marks_of(storage_of(tensor)), tensor.untyped_storage()
    if marks is None or tensor.layout is not torch.strided or tensor.is_complex():
        return None
    found = poison.holds_poison(tensor)
    if marks.written is not None:
        found &= ~written_view(tensor, marks.written).any(-1)
    if not found.any():
        return None
    if is_ambiguous(tensor.dtype) and tensor.itemsize < SAFE_BYTES and not has_exact_map(storage):
        data, in_word = bytes_of(storage), np.zeros(storage.nbytes(), bool)
        whole = len(data) - len(data) % SAFE_BYTES
        in_word[:whole] = (data[:whole].view(np.int32) == poison.word(4)).repeat(SAFE_BYTES)
        found &= written_view(tensor, in_word).all(-1)
    return found if found.any() else None


def written_view(tensor: torch.Tensor, by_byte: Array) -> torch.Tensor:
    """The part of a map of bytes that a tensor covers, with a last axis over an element's bytes."""
    width = tensor.itemsize
    strides = (*(width * stride for stride in tensor.stride()), 1)
    layout = (*tensor.shape, width), strides, width * int(tensor.storage_offset())
    return torch.from_numpy(by_byte).as_strided(*layout)


def bytes_of(storage: torch.UntypedStorage) -> Array:
    """Unlike `Tensor.numpy`, this leaves the storage resizable."""
    memory = (ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr())
    return np.frombuffer(memoryview(memory), np.uint8)
