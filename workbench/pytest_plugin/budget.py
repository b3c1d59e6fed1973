"""Hold each test to a time and an amount of memory. A test that needs more is skipped."""

import functools
import time
from collections.abc import Generator, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import psutil
import pytest
import torch

from workbench.emulator import emulate
from workbench.ops.softmax import softmax
from workbench.pytest_plugin.judging import Judge
from workbench.pytest_plugin.relay import BUDGET_FLAG, Relay
from workbench.pytest_plugin.tally import skip
from workbench.pytest_plugin.worker import Worker, divert

_TICK_SECONDS = 0.1
_SHARE_OF_MEMORY = 0.75


class Meter:
    """What a worker and its children use. Time in which they waited for a core does not count."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._read_at = worker, time.monotonic()
        self._cpu = sum(worker.process.cpu_times()[:4])
        self._elapsed = self._computed = self._slept = 0.0
        self.pauses = self.bytes = 0

    @property
    def seconds(self) -> float:
        return min(self._elapsed, self._computed + self._slept)

    def read(self) -> None:
        if (elapsed := time.monotonic() - self._read_at) < _TICK_SECONDS:
            return
        cpu, is_running, sizes = 0.0, False, [0]
        is_busy = self._worker.process.status() == psutil.STATUS_RUNNING
        for process in [self._worker.process] if is_busy else self._worker.family():
            with suppress(psutil.NoSuchProcess), process.oneshot():
                cpu += sum(process.cpu_times()[:4])
                is_running |= process.status() == psutil.STATUS_RUNNING
                sizes.append(process.memory_info().rss)
        cpu = max(cpu, self._cpu)  # Looking for children is slow, so some are seen only later.
        if not self.pauses:
            self._elapsed += elapsed
            self._computed += cpu - self._cpu
            self._slept += 0 if is_running else elapsed
        # Forked processes share their pages, so a sum would count those again and again.
        self._read_at, self._cpu, self.bytes = self._read_at + elapsed, cpu, max(sizes)


class Budget:
    def __init__(self, judge: Judge, seconds: float, gib: float | None) -> None:
        self._judge, self._seconds, self._gib = judge, seconds, gib or 0.0
        self._worker: Worker | None = None
        self._places: dict[pytest.Item, int] = {}
        self._diversion = ExitStack()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        config = session.config
        if config.getoption("usepdb", False) or config.getoption("trace", False):
            return (yield)  # The debugger needs the test in this process, and has no deadline.
        workers = getattr(config, "workerinput", {}).get("workercount", 1)
        self._gib = self._gib or _SHARE_OF_MEMORY * psutil.virtual_memory().total / workers / 2**30
        self._places = {item: place for place, item in enumerate(session.items)}
        with self._diversion as undo:
            divert(undo, config, {"pytest_runtest_protocol": self._run})
            try:
                return (yield)
            finally:
                self._dismiss(session)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """A request that the system refuses never shows as memory in use."""
        report = yield
        error = call.excinfo.value if call.excinfo and report.failed else None
        is_torchs = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
        if is_torchs or isinstance(error, MemoryError):
            skip(report, item, BUDGET_FLAG, f"it needs more than {self._gib:.3g} GiB")
        return report

    def _run(self, _usual: object, arguments: Mapping[str, Any]) -> bool:
        item = arguments["item"]
        if self._worker is None:
            _warm_up(self._judge.gpu.target)
            if factory := getattr(item.config, "_tmp_path_factory", None):
                factory.getbasetemp()  # The workers share it, and pytest clears it up.
            self._worker = Worker(item.session, self._judge, self._diversion.close)
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        test = Relay(item)
        places = self._places[item], self._places.get(arguments["nextitem"])
        if (ending := self._follow(test, places)) is not None:
            test.cut_short(ending)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def _follow(self, test: Relay, order: object) -> str | int | None:
        """Give the worker an order. If it fails to finish, return its status or its overrun."""
        worker, self._worker = self._worker, None
        assert worker
        meter, overrun = Meter(worker), None
        try:
            worker.connection.send(order)
            while True:
                if worker.connection.poll(_TICK_SECONDS):
                    kind, *content = worker.connection.recv()
                    meter.read()
                    if kind == "pauses":
                        meter.pauses += content[0]
                    elif test.hear(kind, *content):
                        self._worker = worker
                        return None
                else:
                    meter.read()
                    if (
                        worker.process.status() == psutil.STATUS_ZOMBIE
                        and not worker.connection.poll()
                    ):
                        break  # A child of its own holds the pipe open.
                if meter.seconds > self._seconds and not meter.pauses:
                    overrun = f"it needs more than {self._seconds:g} s"
                elif meter.bytes > self._gib * 2**30:
                    overrun = f"it needs more than {self._gib:.3g} GiB"
                if overrun and not worker.connection.poll():
                    break
        except (EOFError, ConnectionError):
            pass
        finally:
            status = None if self._worker else worker.kill()
        return overrun or status

    def _dismiss(self, session: pytest.Session) -> None:
        """A run that has stopped early still has fixtures to tear down."""
        if self._worker:
            self._follow(Relay(session.items[-1]), None)
        if self._worker:
            self._worker.kill()


@functools.cache
def _warm_up(target: str) -> None:
    """Each worker would otherwise load the compiler and the emulator at its first test's cost."""
    with emulate(target) as gpu:
        gpu.listen(lambda record: None, lambda finding: None)
        softmax(torch.zeros(1, 16, device="cuda", dtype=torch.float32), backend="triton")
