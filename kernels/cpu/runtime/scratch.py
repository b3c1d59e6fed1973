"""Working memory: a piece for each thread, and a workspace that a plan's kernels share.

Either is declared once, as the bytes of its named parts. Its size and its offsets both follow.
"""

import threading
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from ..simd import CACHE_LINE_BYTES, Pointer, inline

_KEPT_BYTES = 4 << 20
_KEPT_WORKSPACE_BYTES = 64 << 10
_kept = threading.local()


@inline
def partition(scratch: Pointer, sizes: Any) -> Any:
    """`sizes`, a named tuple of bytes, with a pointer to each part in place of its size.

    Have one `@inline` function make `sizes`: the plan calls it too, and binds their sum.
    """
    return type(sizes)(*accumulate(sizes[:-1], initial=scratch))


def allocate(nbytes: int) -> tuple[np.ndarray, int]:
    """Aligned memory and its address."""
    owner = np.empty(nbytes + CACHE_LINE_BYTES, np.uint8)  # torch's may be a mode's fake
    return owner, owner.ctypes.data + -owner.ctypes.data % CACHE_LINE_BYTES


def borrow(nbytes: int) -> tuple[np.ndarray, int]:
    """As `allocate`, but a small piece is kept: allocating takes a microsecond."""
    size, owner, address = getattr(_kept, "scratch", (-1, None, 0))
    if owner is None or size < nbytes:
        owner, address = allocate(nbytes)
        if nbytes <= _KEPT_BYTES:
            _kept.scratch = nbytes, owner, address
    return owner, address


class Part(NamedTuple):
    """Bound to a pointer, it means this many bytes into the launch's `workspace`."""

    offset: int


class Workspace:
    def __init__(self, **sizes: int) -> None:
        *offsets, self.nbytes = accumulate(sizes.values(), initial=0)
        self._offsets = dict(zip(sizes, offsets, strict=True))
        self._kept: list[torch.Tensor] = []

    def __getitem__(self, name: str) -> Part:
        return Part(self._offsets[name])

    def allocate(self) -> torch.Tensor:
        try:
            return self._kept.pop()
        except IndexError:
            return torch.empty(self.nbytes, dtype=torch.uint8, device="cpu")

    def give_back(self, memory: torch.Tensor) -> None:
        """A small one is kept for the next call."""
        if self.nbytes <= _KEPT_WORKSPACE_BYTES:
            self._kept.append(memory)
