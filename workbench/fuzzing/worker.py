"""Judge inputs in a forked process, so that a crash or a hang costs one input."""

import faulthandler
import os
import resource
import signal
import sys
import warnings
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import psutil
import torch

from workbench.experiment.errors import explain
from workbench.kernels.cpu.runtime import fork_with_threads

_BY_SIGNAL = 128  # As in a shell, an exit status over this tells of a signal.


class CrashError(Exception):
    """The worker's process has ended."""


class Worker:
    """It calls the methods of its own copy of `served`. A real GPU does not survive a fork, so
    beside one it calls them here."""

    def __init__(self, served: object) -> None:
        self._served = served
        self._running: tuple[int, Connection] | None = None
        self.is_apart = sys.platform == "linux" and not torch.cuda.is_initialized()

    def call(self, seconds: float, method: str, *arguments: object) -> Any:
        """Raise TimeoutError if it takes longer than `seconds`."""
        if not self.is_apart:
            with warnings.catch_warnings(action="ignore"):
                return getattr(self._served, method)(*arguments)
        _, connection = self._running = self._running or self._start()
        try:
            connection.send((seconds, method, arguments))
            result, error = connection.recv()
        except (EOFError, ConnectionError):
            number = self.close(is_ending=True) - _BY_SIGNAL
            if number == signal.SIGALRM:
                raise TimeoutError from None
            ending = signal.strsignal(number) if number > 0 else "it exited"
            raise CrashError(f"the process crashed: {ending}") from None
        if error:
            raise RuntimeError(error)
        return result

    def close(self, is_ending: bool = False) -> int:
        if self._running is None:
            return 0
        (pid, connection), self._running = self._running, None
        connection.close()
        if not is_ending:
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def _start(self) -> tuple[int, Connection]:
        ours, theirs = Pipe()
        if pid := fork_with_threads():
            with suppress(OSError):
                os.setpgid(pid, pid)
            theirs.close()
            return pid, ours
        status = 1
        try:
            ours.close()
            os.setpgid(0, 0)
            # Numba ends the child of a process that has run a parallel loop, but no grandchild.
            if (pid := fork_with_threads()) == 0:
                self._serve(theirs)
            theirs.close()
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        finally:
            os._exit(_BY_SIGNAL - status if status < 0 else min(status, 1))

    def _serve(self, connection: Connection) -> NoReturn:
        _isolate()
        while True:
            seconds, method, arguments = connection.recv()
            signal.setitimer(signal.ITIMER_REAL, min(max(seconds, 1e-3), 1e8))
            answer: tuple[object, str | None]
            try:
                answer = getattr(self._served, method)(*arguments), None
            except Exception as error:
                answer = None, explain(error)
            signal.setitimer(signal.ITIMER_REAL, 0)
            connection.send(answer)


def _isolate() -> None:
    """Silence the process, let an alarm end it, and keep it from taking the machine's memory."""
    faulthandler.disable()
    warnings.simplefilter("ignore")
    sys.stdout = sys.stderr = silence = open(os.devnull, "w")  # noqa: PTH123, SIM115
    for descriptor in (1, 2):
        os.dup2(silence.fileno(), descriptor)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    room = psutil.Process().memory_info().data + psutil.virtual_memory().available // 2
    with suppress(ValueError):  # The limit may be lower already.
        resource.setrlimit(resource.RLIMIT_DATA, (room, room))
