"""The OpenMP runtime that torch is linked against."""

import ctypes
from functools import cache
from typing import Any

import torch


@cache
def openmp() -> Any:
    """None where torch has none."""
    try:
        library = ctypes.CDLL(torch._C.__file__)
        parallel, set_threads = library.GOMP_parallel, library.omp_set_num_threads
    except (AttributeError, OSError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = set_threads.restype = None
    return library
