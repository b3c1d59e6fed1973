"""Spread cases over a Dask cluster: a case stays on one worker, and a device runs one at a time."""

import pickle
import threading
import time
import uuid
from collections import Counter, deque
from collections.abc import Generator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

from workbench.experiment import torch_settings
from workbench.experiment.cases import encode
from workbench.experiment.errors import DeviceLostError
from workbench.experiment.measure import Measurer, Task
from workbench.experiment.records import Finished
from workbench.experiment.runners.isolation import IsolatedRunner, Job, all_lost, pack_task
from workbench.machine import Machine, local_machines
from workbench.machine.fingerprint import usable_cores
from workbench.verdict import Status, Verdict

if TYPE_CHECKING:
    from distributed import Client

_ATTEMPTS = 3
_POLL_SECONDS = 0.5


class ClusterClosedError(RuntimeError):
    def __init__(self) -> None:
        super().__init__("The cluster has closed, or its scheduler cannot be reached.")


@dataclass
class _Worker:
    """Two workers that share a device would disturb each other, so they take turns."""

    machines: list[Machine]
    devices: frozenset[tuple[str, object]]
    last_used: float = 0.0
    case: str | None = None
    """The case of the worker's latest task."""


class ClusterRunner:
    def __init__(self, client: "Client", job: Job, isolate: bool, timeout: float | None) -> None:
        if not all(hasattr(client, method) for method in ("submit", "nthreads", "run")):
            raise TypeError(f"cluster = {client!r}; pass a dask.distributed.Client.")
        self._client: Any = client
        self._job, self._isolate, self._timeout = job, isolate, timeout
        self._token = uuid.uuid4().hex
        self._workers: dict[str, _Worker] = {}

    def machines(self) -> list[Machine]:
        while not self._refresh_workers():
            time.sleep(_POLL_SECONDS)
        return [machine for worker in self._workers.values() for machine in worker.machines]

    def run(self, queue: deque[Task]) -> Generator[Finished, None, None]:
        losses = Counter[str]()
        running: dict[str, tuple[Any, Task, _Worker]] = {}
        woken = threading.Event()
        try:
            while queue or running:
                woken.clear()
                self._refresh_workers()
                for address, (future, task, worker) in list(running.items()):
                    if not future.done() and address in self._workers:
                        continue
                    del running[address]
                    finished = self._outcome(future)
                    if finished is None:
                        losses[task.key] += 1
                        if losses[task.key] < _ATTEMPTS:
                            queue.appendleft(task)
                            continue
                        message = f"the case lost its worker {_ATTEMPTS} times"
                        finished = all_lost(
                            task, Verdict(Status.CRASHED, message), worker.machines[0]
                        )
                    yield finished
                for address, worker in sorted(self._workers.items(), key=lambda s: s[1].last_used):
                    taken = any(worker.devices & other.devices for _, _, other in running.values())
                    if not taken and (next_task := self._take(queue, worker)):
                        task, worker.last_used = next_task, time.monotonic()
                        future = self._submit(address, task, task.key in losses)
                        future.add_done_callback(lambda _: woken.set())
                        running[address] = (future, task, worker)
                if queue or running:
                    woken.wait(_POLL_SECONDS)
        except Exception as error:
            if self._is_open and not isinstance(error, OSError):
                raise
            raise ClusterClosedError from error
        finally:
            with suppress(Exception):  # The cluster may be what has gone.
                if self._is_open:
                    self._client.cancel([future for future, _, _ in running.values()])
                    self._client.run(_release, self._token, on_error="ignore")

    def _take(self, queue: deque[Task], worker: _Worker) -> Task | None:
        """Take the next task of this worker's case, or of a case that no other has begun.

        The tasks of cases that have begun are at the front.
        """
        begun = {other.case for other in self._workers.values() if other is not worker}
        cases = [encode(task.case) for task in islice(queue, len(self._workers) + 1)]
        if not (free := [case for case in cases if case not in begun]):
            return None
        worker.case = worker.case if worker.case in free else free[0]
        task = queue[place := cases.index(worker.case)]
        del queue[place]
        return task

    @property
    def _is_open(self) -> bool:
        return getattr(self._client, "status", "running") == "running"

    def _refresh_workers(self) -> bool:
        """Add new workers and forget lost ones. Return True if there is any."""
        if not self._is_open:
            raise ClusterClosedError
        present = self._client.nthreads()
        self._workers = {address: s for address, s in self._workers.items() if address in present}
        for address in present.keys() - self._workers.keys():
            with suppress(OSError):  # The worker has already left.
                answers = self._client.run(_register, self._token, self._job, workers=[address])
                self._workers |= answers
        return bool(self._workers)

    def _submit(self, address: str, task: Task, lost_before: bool) -> Any:
        # If it was a variant that killed the worker, isolation will tell which.
        isolate = self._isolate or lost_before
        arguments = (self._token, pack_task(task), isolate, self._timeout)
        return self._client.submit(_measure, *arguments, workers=[address], pure=False)

    def _outcome(self, future: Any) -> Finished | None:
        """Return the case's rows, or None if its worker was lost before they arrived."""
        from distributed import KilledWorker

        if future.done() and not future.cancelled():
            with suppress(KilledWorker, TimeoutError):
                finished: Finished | None = future.result(timeout=30)
                return finished
        future.cancel()
        return None


# What follows runs on the workers.

_jobs: dict[str, Job] = {}
_measurers: dict[str, tuple[Measurer, dict[str, Any]]] = {}
_runners: dict[str, IsolatedRunner] = {}


def _register(token: str, job: Job) -> _Worker:
    _jobs[token] = job
    machines = local_machines(job.threads)
    host, gpus = machines[0].host, machines[1:]
    devices = [gpus[0].serial] if gpus else usable_cores()
    return _Worker(machines, frozenset((host, device) for device in devices))


def _measure(token: str, packed_task: bytes, isolate: bool, timeout: float | None) -> Finished:
    task = pickle.loads(packed_task)
    if not isolate and token not in _runners:
        if token not in _measurers:
            _measurers[token] = pickle.loads(_jobs[token].payload)
        measurer, settings = _measurers[token]
        # With its GPU lost this process is of no more use, but its children are.
        with suppress(DeviceLostError), torch_settings.applied(settings):
            return measurer.measure(task, {}, lambda phase: None)
    _measurers.pop(token, None)
    return _runners.setdefault(token, IsolatedRunner(_jobs[token], timeout)).measure(task)


def _release(token: str) -> None:
    _jobs.pop(token, None)
    _measurers.pop(token, None)
    if (runner := _runners.pop(token, None)) is not None:
        runner.close()
