"""Run one C function on several threads.

We borrow torch's OpenMP team. A pool of our own would spin against it for the same cores, and
Numba's resets torch's thread count, dies in a forked child, or aborts under two callers.
"""

import threading
from typing import Any

import torch

from .fork import is_forked
from .openmp import openmp


def run_on_threads(function: Any, argument: int, threads: int) -> None:
    """Call `function(argument)` on `threads` threads or more, without the GIL, and wait for all."""
    if not is_forked() and (library := openmp()):
        # A team smaller than torch's makes libgomp end the other threads, and start them again.
        library.GOMP_parallel(function, argument, max(threads, torch.get_num_threads()), 0)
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
