"""Remember which allocations were poisoned, and so may hold elements that nothing has written."""

import numpy as np
import torch

from workbench import poison
from workbench.emulator.ir.values import Array

_MARK = "_workbench_poisoned"
_WRITER = "_workbench_writer"


def is_poisoned(storage: torch.UntypedStorage | None) -> bool:
    return getattr(storage, _MARK, False)


def last_writer(storage: torch.UntypedStorage | None) -> tuple[str, str | None] | None:
    """The kernel that last wrote to it, and the name of that argument."""
    return getattr(storage, _WRITER, None)


def mark(storage: torch.UntypedStorage, writer: tuple[str, str | None] | None) -> None:
    setattr(storage, _MARK, True)
    setattr(storage, _WRITER, writer)


def fill(storage: torch.UntypedStorage) -> None:
    _words(storage)[:] = poison.word(2)
    mark(storage, None)


def unpoison(storage: torch.UntypedStorage) -> None:
    """Clear what a sample of a launch has left unwritten, since no kernel is to blame for it."""
    words = _words(storage)
    words[words == poison.word(2)] = 0
    setattr(storage, _MARK, False)


def word(width: int, is_float: bool) -> Array:
    """The poison that an element is held against. A narrow integer could match it by chance."""
    return poison.word(width if is_float and width > 1 else max(width, 4))


def bytes_of(storage: torch.UntypedStorage) -> Array:
    with torch._C.DisableTorchFunction():
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()


def _words(storage: torch.UntypedStorage) -> Array:
    return bytes_of(storage)[: storage.nbytes() // 2 * 2].view(np.int16)
