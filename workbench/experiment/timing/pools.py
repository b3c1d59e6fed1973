"""Give all thread pools the same size, and let one go quiet before another is timed.

OpenMP, OpenBLAS and ONNX Runtime spin for 5 to 100 ms after a call, on the cores that the next
variant needs.
"""

import functools
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch
from threadpoolctl import ThreadpoolController

_TASKS = Path("/proc/self/task")
_PATIENCE_SECONDS = 0.5
_SOME_THREAD = "unknown"


@contextmanager
def limited(threads: int) -> Iterator[None]:
    """Size torch's pool, every BLAS and Numba's pool, if it has started; then put them back."""
    with ExitStack() as undo:
        undo.callback(hold_torch_to, torch.get_num_threads())
        undo.enter_context(_controller(len(sys.modules)).limit(limits=threads, user_api="blas"))
        if (numba := sys.modules.get("numba")) is not None:
            with suppress(ValueError):
                numba.threading_layer()  # Raises before the pool's start, which must not be ours.
                undo.callback(numba.set_num_threads, numba.get_num_threads())
                numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        hold_torch_to(threads)
        yield


def hold_torch_to(threads: int) -> None:
    """Starting Numba's pool resets torch's thread count, and so may a variant."""
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)


@functools.lru_cache(maxsize=1)
def _controller(module_count: int) -> ThreadpoolController:
    """Finding the pools is slow, and only an import brings a new one."""
    return ThreadpoolController()


def running_threads() -> set[str]:
    """The other threads of this process that are on a core, or waiting for one."""
    if not _TASKS.exists():
        before = time.process_time()
        time.sleep(0.002)
        return {_SOME_THREAD} if time.process_time() - before > 0.001 else set()
    running = set()
    for thread in set(os.listdir(_TASKS)) - {str(threading.get_native_id())}:  # noqa: PTH208
        with suppress(OSError), open(f"{_TASKS}/{thread}/stat", "rb", 0) as stat:  # noqa: PTH123
            if stat.read(128).rpartition(b")")[2].startswith(b" R"):
                running.add(thread)
    return running


class Pools:
    """This learns which threads each variant leaves spinning, to wait only for the others'."""

    def __init__(self) -> None:
        self._own: dict[str, set[str]] = {}
        self.restless: set[str] = set()
        """Threads that never went quiet."""

    def learn(self, variant: str) -> None:
        """Call just after the variant has run, from a quiet start."""
        self._own[variant] = running_threads() - {_SOME_THREAD}

    def settle(self, variant: str) -> bool:
        """Wait for every other pool to go quiet. Return True if the variant's own is asleep."""
        own, deadline = self._own.get(variant, set()), time.monotonic() + _PATIENCE_SECONDS
        # Polling keeps this core awake, where sleeping would lower its clock before the timing.
        while rivals := (running := running_threads()) - own - self.restless:
            if time.monotonic() > deadline:
                self.restless |= rivals
        return bool(own) and not own & running
