"""A forked child has the OpenMP team's bookkeeping but not its threads: using the team hangs."""

import functools
import os
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, TypeVar

import torch

from .openmp import openmp

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_PF_FORKNOEXEC = 0x40
_OMP_PAUSE_HARD = 2


def _forked_before_import() -> bool:
    """Linux keeps a flag for it in the ninth field of `stat`; the second may hold anything."""
    try:
        from_the_third = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        return bool(int(from_the_third[6]) & _PF_FORKNOEXEC)
    except (OSError, IndexError, ValueError):
        return False


class _Thread(threading.local):
    held_count = 0
    """torch's thread count, while `fork_safe` holds it at one."""


_forked = _forked_before_import()
_thread = _Thread()


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def is_forked() -> bool:
    return _forked


def fork_with_threads() -> int:
    """`os.fork`, after ending the team, so that each process starts a new one when it needs it."""
    global _forked
    was_forked = _forked
    if (library := openmp()) and not was_forked:
        library.omp_pause_resource_all(_OMP_PAUSE_HARD)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        pid = os.fork()
    _forked = was_forked
    return pid


def thread_count() -> int:
    """`torch.get_num_threads()` as the user set it, also within `fork_safe`."""
    return _thread.held_count or torch.get_num_threads()


def fork_safe(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """In a forked child, the torch operations in `function` run on the calling thread alone."""

    @functools.wraps(function)
    def guarded(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if not _forked or _thread.held_count or not (library := openmp()):
            return function(*args, **kwargs)
        # Unlike torch.set_num_threads, OpenMP's own setting leaves other Python threads alone.
        _thread.held_count = torch.get_num_threads()
        # MKL keeps a count of its own. Its setter returns the old one.
        set_mkl_threads = getattr(library, "MKL_Set_Num_Threads_Local", lambda _count: 0)
        mkl_count = set_mkl_threads(1)
        try:
            library.omp_set_num_threads(1)
            return function(*args, **kwargs)
        finally:
            set_mkl_threads(mkl_count)
            library.omp_set_num_threads(_thread.held_count)
            _thread.held_count = 0

    return guarded
