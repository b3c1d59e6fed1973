"""Undo what Dask does to its workers' allocator.

It has glibc give freed memory straight back, so that every call would fault its output in anew.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_FIRST_MMAP_BYTES = 128 << 10
_LAST_MMAP_BYTES = 32 << 20  # Left alone, glibc raises its thresholds to this and to twice this.


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    trim = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    if not trim.isdigit() or platform.libc_ver()[0] != "glibc":
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_MMAP_THRESHOLD, _LAST_MMAP_BYTES)
    mallopt(_TRIM_THRESHOLD, 2 * _LAST_MMAP_BYTES)
    try:
        yield
    finally:
        mallopt(_MMAP_THRESHOLD, _FIRST_MMAP_BYTES)
        mallopt(_TRIM_THRESHOLD, min(int(trim), 2**31 - 1))
