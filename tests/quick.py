"""This plugin makes a run quick: `python -m pytest -p tests.quick`, or `make quick`.

It runs the first case of every test, except for tests that are marked `slow` and tests that start
another Python. A run of the whole suite fails if it leaves a package without a test that passed.
"""

import multiprocessing.process
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def pytest_collection_modifyitems(items):
    firsts = {}
    for item in items:
        if not item.get_closest_marker("slow"):
            firsts.setdefault(item.nodeid.partition("[")[0], item)
    items[:] = firsts.values()


@pytest.fixture(autouse=True, scope="session")
def skip_what_starts_python():
    """Each new process takes seconds to import torch."""

    def guarded(start, is_python):
        def call(self, *args, **keywords):
            is_ours = threading.current_thread() is threading.main_thread()
            if is_ours and is_python(*args, **keywords):
                pytest.skip("it starts another Python")
            return start(self, *args, **keywords)

        return call

    def is_python(args, *_, **__):
        return isinstance(args, list | tuple) and str(args[0]) == sys.executable

    process, popen = multiprocessing.process.BaseProcess, subprocess.Popen
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(process, "start", guarded(process.start, lambda: True))
        patch.setattr(popen, "__init__", guarded(popen.__init__, is_python))
        yield


def untouched(test_files):
    """Name the packages that none of these files lies in the test folder of, or imports."""
    folders = [*ROOT.glob("workbench/*/__init__.py"), *ROOT.glob("workbench/kernels/*/__init__.py")]
    names = [".".join(file.parent.relative_to(ROOT).parts) for file in folders]
    mentions = " ".join(f"{file} {(ROOT / file).read_text()}" for file in test_files)
    return sorted(
        name for name in names if not re.search(rf"(tests/|from |import ){name}\b", mentions)
    )


def pytest_sessionfinish(session):
    config = session.config
    is_whole = config.args_source is config.ArgsSource.TESTPATHS and not config.option.keyword
    if is_whole and session.exitstatus == 0 and not hasattr(config, "workerinput"):
        reporter = config.pluginmanager.get_plugin("terminalreporter")
        if missing := untouched({report.fspath for report in reporter.stats.get("passed", ())}):
            reporter.write_line(f"\nNo quick test touches {', '.join(missing)}.", red=True)
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
