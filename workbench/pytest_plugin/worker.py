"""A forked copy of pytest that runs tests, so that one which overruns can be killed.

No signal handler runs while Triton compiles or torch multiplies, and an exception in the middle of
an import or a launch would spoil the tests that follow. Killing a process has neither fault. One
worker runs test after test, with its fixtures and caches, and sends pytest what would be reported.
"""

import os
import random
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import psutil
import pytest
from numba.core import event

from workbench import patches
from workbench.kernels.cpu.runtime import fork_with_threads
from workbench.processes import die_with
from workbench.pytest_plugin.judging import Judge

Hook = Callable[[Callable[[], Any], Mapping[str, Any]], Any]
"""It stands in for all of a hook's implementations, and gets a call of them and the arguments."""


def divert(undo: ExitStack, config: pytest.Config, hooks: Mapping[str, Hook]) -> None:
    """A hook of our own could not keep other plugins' wrappers from running in both processes."""
    usual = config.pluginmanager._inner_hookexec

    def call(name: str, methods: Any, arguments: Mapping[str, Any], first: bool) -> Any:
        if name not in hooks:
            return usual(name, methods, arguments, first)
        return hooks[name](lambda: usual(name, methods, arguments, first), arguments)

    patches.replace(undo, config.pluginmanager, "_inner_hookexec", call)


class Worker:
    """pytest's end of it. It sends a test's place in the session, and the next test's."""

    def __init__(self, session: pytest.Session, judge: Judge, in_child: Callable[[], None]) -> None:
        self.connection, theirs = Pipe()
        seeded = random.getstate()  # Python seeds a child anew.
        sys.stdout.flush()
        sys.stderr.flush()
        parent = os.getpid()
        if (pid := fork_with_threads()) == 0:
            self.connection.close()
            random.setstate(seeded)
            in_child()
            _Child(session, judge, theirs).serve(parent)
        theirs.close()
        self.process = psutil.Process(pid)

    def family(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def kill(self) -> int:
        """Return its exit status, or minus the signal that ended it."""
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.connection.close()
        return os.waitstatus_to_exitcode(os.waitpid(self.process.pid, 0)[1])


class _Child(event.Listener):  # type: ignore[misc]
    def __init__(self, session: pytest.Session, judge: Judge, connection: Connection) -> None:
        self._session, self._config, self._connection = session, session.config, connection
        self._judge, self._pid, self._lock = judge, os.getpid(), threading.Lock()

    def serve(self, parent: int) -> NoReturn:
        try:
            die_with(parent)
            self._take_over()
            while places := self._connection.recv():
                item, following = (None if i is None else self._session.items[i] for i in places)
                self._config.hook.pytest_runtest_protocol(item=item, nextitem=following)
                self._done()
            self._session._setupstate.teardown_exact(None)
            self._done()
        except pytest.exit.Exception as stop:
            self._send("exit", stop.msg, stop.returncode)
        except KeyboardInterrupt:
            self._send("exit", "interrupted", None)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _take_over(self) -> None:
        self._judge.gpu.continue_after_fork()
        self._judge.on_progress = lambda tally: self._send("progress", tally)
        event.register("numba:compiler_lock", self)
        hooks: dict[str, Hook] = {
            "pytest_runtest_logstart": lambda *_: None,
            "pytest_runtest_logfinish": lambda *_: None,
            "pytest_runtest_makereport": self._make_report,
            "pytest_runtest_logreport": self._send_report,
            "pytest_warning_recorded": self._send_warning,
        }
        divert(ExitStack(), self._config, hooks)

    def _done(self) -> None:
        """This process may be killed during the next test, with whatever it has not written."""
        sys.stdout.flush()
        sys.stderr.flush()
        if (module := sys.modules.get("coverage")) and (coverage := module.Coverage.current()):
            with self._off_the_clock(), warnings.catch_warnings(action="ignore"):
                coverage.save()
        self._send("done", self._session.shouldfail, self._session.shouldstop)

    def _send(self, *message: object) -> None:
        if os.getpid() == self._pid:  # A test may fork too.
            with self._lock:
                self._connection.send(message)

    @contextmanager
    def _off_the_clock(self) -> Iterator[None]:
        self.on_start(None)
        try:
            yield
        finally:
            self.on_end(None)

    def on_start(self, _event: object) -> None:
        """Numba compiles the emulator's loops once on a machine, and no test should pay for it."""
        self._send("pauses", 1)

    def on_end(self, _event: object) -> None:
        self._send("pauses", -1)

    def _make_report(self, make: Callable[[], Any], _arguments: Mapping[str, Any]) -> Any:
        """A failure must not become a skip while its traceback is written."""
        with self._off_the_clock():
            return make()

    def _send_report(self, _log: object, arguments: Mapping[str, Any]) -> None:
        hook = self._config.hook
        self._send("report", hook.pytest_report_to_serializable(config=self._config, **arguments))

    def _send_warning(self, _log: object, arguments: Mapping[str, Any]) -> None:
        """pytest's process may not have the warning's class, so it gets a built-in base."""
        each = arguments["warning_message"]
        base = next(kind for kind in each.category.__mro__ if kind.__module__ == "builtins")
        name = "" if base is each.category else f"{each.category.__name__}: "
        self._send("warning", f"{name}{each.message}", base, each.filename, each.lineno)
