"""Measure cases in a worker process, so that a crash or a hang costs one variant of one case."""

import dataclasses
import importlib.machinery
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import Pipe
from types import ModuleType
from typing import Any

import cloudpickle
import torch

from workbench.codegen import pickle_with_kernels
from workbench.experiment import torch_settings
from workbench.experiment.measure import HARNESS, SET_UP, Measurer, Task
from workbench.experiment.records import Finished, Row
from workbench.experiment.runners.worker import Heartbeat
from workbench.experiment.storage.sources import is_users
from workbench.machine import Machine, local_machines, this_machine
from workbench.verdict import Cause, Status, Verdict

_POLL_SECONDS = 0.1
_STDERR_BYTES, _QUOTED_CHARACTERS = 2**16, 1500
_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from workbench.experiment.runners.worker import serve; serve(*map(int, sys.argv[2:]))"
)


@dataclasses.dataclass(frozen=True)
class Job:
    """A measurer and torch's settings, pickled for another process."""

    payload: bytes
    threads: int | None


def pack_job(measurer: Measurer, *, here: bool = False) -> Job:
    """Pickle a job. With `here`, the worker uses this process's thread count and not its own."""
    definition, options = measurer.definition, measurer.options
    if here:
        options = dataclasses.replace(options, threads=options.threads or torch.get_num_threads())
        measurer = dataclasses.replace(measurer, options=options)
    with _unimportable_modules_by_value():
        try:
            payload = pickle_with_kernels((measurer, torch_settings.current()))
        except Exception as error:
            parts = {f"variant {name!r}": part for name, part in definition.variants.items()}
            parts |= {name: part for name, part in vars(definition).items() if name != "variants"}
            culprit = next((n for n, part in parts.items() if not _pickles(part)), "the experiment")
            raise TypeError(
                f"{culprit} cannot be sent to a worker ({error}); "
                "make what it holds inside inputs= or a Variant's prepare=."
            ) from error
    return Job(payload, options.threads)


def pack_task(task: Task) -> bytes:
    values = [x for keys in (task.case, *task.variants.values()) for x in keys.values()]
    with _unimportable_modules_by_value(any(map(callable, values))):
        return pickle_with_kernels(task)


def _pickles(value: object) -> bool:
    try:
        pickle_with_kernels(value)
    except Exception:
        return False
    return True


@contextmanager
def _unimportable_modules_by_value(needed: bool = True) -> Iterator[None]:
    """A module that was loaded from a bare path cannot be imported by name in a worker."""
    with ExitStack() as undo:
        registered = cloudpickle.list_registry_pickle_by_value()
        for name, module in list(sys.modules.items()) if needed else ():
            if name != "__main__" and name not in registered and _is_stray(name, module):
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _is_stray(name: str, module: object) -> bool:
    if not isinstance(module, ModuleType) or not is_users(module) or module.__name__ != name:
        return False
    if not str(module.__file__).endswith(".py") or not os.path.isabs(str(module.__file__)):  # noqa: PTH117
        return False
    finders = [f for f in sys.meta_path if f is not importlib.machinery.FrozenImporter]
    return not any(finder.find_spec(name.partition(".")[0], None) for finder in finders)


def all_lost(task: Task, verdict: Verdict, machine: Machine) -> Finished:
    rows = [Row(task.key, name, verdict, machine.id) for name in task.variants]
    return Finished(rows, {machine.id: machine})


class IsolatedRunner:
    """This runner keeps one worker until it dies, and then starts another."""

    def __init__(self, job: Job, timeout: float | None) -> None:
        self._job, self._timeout = job, timeout
        self._worker: _Worker | None = None
        self._closed = False

    def machines(self) -> list[Machine]:
        return local_machines(self._job.threads)

    def run(self, queue: deque[Task]) -> Generator[Finished, None, None]:
        try:
            while queue:
                yield self.measure(queue.popleft())
        finally:
            self.close()

    def measure(self, task: Task) -> Finished:
        """Measure the task. If a variant takes the worker down, start again without it."""
        losses: dict[str, Verdict] = {}
        variants = list(task.variants)
        while not self._closed:
            used = self._worker is not None
            self._worker = self._worker or _Worker(self._job.payload)
            try:
                finished: Finished = self._worker.ask((pack_task(task), losses), self._timeout)
                if finished.ran_out_of_memory:  # A new worker frees what a variant has leaked.
                    self._stop_worker()
                if not (finished.ran_out_of_memory and used):
                    return finished
            except _WorkerLostError as loss:
                self._stop_worker()
                if used and loss.status is Status.CRASHED and (loss.phase < 0 or loss.was_killed):
                    continue  # An earlier case may be to blame.
                if loss.phase >= 0 and variants[loss.phase] not in losses:
                    losses[variants[loss.phase]] = Verdict(loss.status, loss.message)
                else:
                    cause = Cause.SET_UP if loss.phase == SET_UP else None
                    place = "in inputs or reference" if cause else "outside any variant"
                    verdict = Verdict(loss.status, f"{place}: {loss.message}", cause)
                    return all_lost(task, verdict, this_machine(threads=self._job.threads))
        raise RuntimeError("The run was called off.")

    def close(self) -> None:
        """Stop for good. On a cluster this comes from another thread, in the middle of a case."""
        self._closed = True
        self._stop_worker()

    def _stop_worker(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.stop()


@dataclasses.dataclass
class _WorkerLostError(Exception):
    status: Status
    message: str
    phase: int
    was_killed: bool = False


class _Worker:
    def __init__(self, payload: bytes) -> None:
        self._resources = ExitStack()
        self._stderr, heartbeat_file = (
            self._resources.enter_context(tempfile.TemporaryFile("a+b"))  # noqa: SIM115
            for _ in range(2)
        )
        self._heartbeat = Heartbeat(heartbeat_file.fileno(), create=True)
        self._connection, theirs = Pipe()
        self._resources.enter_context(self._connection)
        with theirs:
            handles = (theirs.fileno(), heartbeat_file.fileno())
            numbers = map(str, (*handles, os.getpid()))
            self._process = subprocess.Popen(
                [sys.executable, "-uc", _START, json.dumps(list(map(str, sys.path))), *numbers],
                stdin=subprocess.DEVNULL,
                stderr=self._stderr,
                pass_fds=handles,
                start_new_session=True,  # Ctrl-C is for the parent, which then stops the worker.
            )
        try:
            self.ask(payload, None)
        except BaseException as error:
            self.stop()
            if isinstance(error, _WorkerLostError):
                raise RuntimeError(f"The worker could not start: {error.message}") from None
            raise

    def ask(self, request: object, timeout: float | None) -> Any:
        self._stderr.truncate(0)
        try:
            self._connection.send(request)
            while not self._connection.poll(_POLL_SECONDS):
                phase, since = self._heartbeat.read()
                if self._process.poll() is not None:
                    raise EOFError  # A child of the worker may be holding the pipe open.
                if timeout is not None and phase != HARNESS and time.monotonic() - since > timeout:
                    message = f"no answer in {timeout:g} s"
                    raise _WorkerLostError(Status.TIMEOUT, self._with_stderr(message), phase)
            answer, cautions = pickle.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            message = self._with_stderr(self._cause_of_death())
            was_killed = self._process.returncode in (-signal.SIGKILL, -signal.SIGABRT)
            phase = self._heartbeat.read()[0]
            raise _WorkerLostError(Status.CRASHED, message, phase, was_killed) from None
        sys.stderr.write(self._stderr_tail())
        for caution in cautions:
            warnings.warn(caution, stacklevel=2)
        if isinstance(answer, KeyboardInterrupt):
            raise answer
        return answer

    def stop(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._resources.close()

    def _cause_of_death(self) -> str:
        try:
            status = self._process.wait(timeout=10)
        except subprocess.TimeoutExpired:
            return "the worker closed its pipe"
        if status >= 0:
            return f"the worker exited with status {status}"
        name = signal.Signals(-status).name if -status in set(signal.Signals) else "a signal"
        hint = ", as when memory runs out" if name == "SIGKILL" else ""
        return f"the worker was killed by {name} ({-status}){hint}"

    def _stderr_tail(self) -> str:
        start = max(0, os.fstat(self._stderr.fileno()).st_size - _STDERR_BYTES)
        return os.pread(self._stderr.fileno(), _STDERR_BYTES, start).decode(errors="replace")

    def _with_stderr(self, cause: str) -> str:
        said, fault, dump = self._stderr_tail().partition("Fatal Python error")
        # The first frames of faulthandler's dump are the user's, and the rest are our own.
        where = "\n".join(line for line in (fault + dump).splitlines()[:5] if line)
        text = f"{said[-_QUOTED_CHARACTERS:]}{where}".strip()
        return f"{cause}; its stderr ends:\n{text}" if text else cause
