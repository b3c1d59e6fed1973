"""Run one C function on several threads.

We borrow torch's OpenMP team. A pool of our own would spin against it for the same cores, and
Numba's resets torch's thread count, dies in a forked child, or aborts under two callers.
"""

import ctypes
import os
import threading
from functools import cache
from pathlib import Path
from typing import Any

import torch

_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


@cache
def _openmp_parallel() -> Any:
    """The GOMP_parallel that torch is linked against, if any."""
    try:
        parallel = ctypes.CDLL(str(Path(torch._C.__file__))).GOMP_parallel
    except (AttributeError, OSError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel


def run_on_threads(function: Any, argument: int, threads: int) -> None:
    """Call `function(argument)` on up to `threads` threads, without the GIL, and wait for all."""
    # A forked child has the OpenMP team's bookkeeping but not its threads, and would hang.
    if not _forked and (parallel := _openmp_parallel()):
        parallel(function, argument, threads, 0)
        return
    helpers = [threading.Thread(target=function, args=(argument,)) for _ in range(threads - 1)]
    try:
        for helper in helpers:
            helper.start()
        function(argument)
    finally:
        for helper in helpers:
            if helper.is_alive():
                helper.join()
