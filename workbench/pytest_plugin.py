"""`pytest --emulate TARGET`. pytest loads this in every run, so it imports nothing until then."""

from __future__ import annotations

import warnings
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from workbench.emulator import Emulation


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("workbench")
    group.addoption(
        "--emulate",
        metavar="TARGET",
        help="run under wb.emulate(TARGET), such as sm_90; an error finding fails its test",
    )
    group.addoption(
        "--emulate-configs",
        choices=("cover", "first", "all"),
        default="cover",
        help="which of an autotuned kernel's configurations --emulate runs",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "emulate_waive(*kinds): findings that --emulate leaves out")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """This early, since a conftest may ask whether there is a GPU."""
    if (target := early_config.known_args_namespace.emulate) is None:
        return
    from workbench.emulator import emulate

    stack = ExitStack()
    early_config.add_cleanup(stack.close)
    try:
        gpu = stack.enter_context(
            emulate(target, configs=early_config.known_args_namespace.emulate_configs)
        )
    except (ImportError, RuntimeError, ValueError) as error:
        raise pytest.UsageError(f"--emulate: {error}") from None
    early_config.pluginmanager.register(_Emulating(gpu), "workbench-emulating")


class _Emulating:
    def __init__(self, gpu: Emulation) -> None:
        self._gpu = gpu

    def pytest_report_header(self) -> str:
        return f"emulating {self._gpu.target}: times are no measurements"

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if (configs := self._gpu.configs_run)[1]:
            terminalreporter.write_line("autotuned configurations run: {} of {}".format(*configs))

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self,
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if (errors := self._take_errors()) and report.passed:
            report.outcome, report.longrepr = "failed", errors
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        try:
            yield
        finally:
            waived = [kind for mark in item.iter_markers("emulate_waive") for kind in mark.args]
            if errors := self._take_errors(waived):  # They may well be why the test has failed.
                pytest.fail(errors, pytrace=False)

    pytest_runtest_setup = pytest_runtest_teardown = pytest_runtest_call

    def _take_errors(self, waive: Sequence[str] = ()) -> str:
        from workbench.emulator.findings import Findings, checked_kinds

        found = Findings(x for x in self._gpu.forget() if x.kind not in checked_kinds(waive))
        for finding in found.warnings:
            warnings.warn(repr(finding), stacklevel=1)
        return repr(found.errors) if found.errors else ""
