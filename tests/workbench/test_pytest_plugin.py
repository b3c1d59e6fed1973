"""`pytest --emulate` as a required check. Each run is a new process, so each shows many things."""

import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from workbench.emulator import Finding
from workbench.pytest_plugin.baseline import Baseline

KERNELS = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(x_ptr, out_ptr, n, limit, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + index, tl.load(x_ptr + index, index < n, 0) * 2, index < limit)

tuned = triton.autotune([triton.Config({"BLOCK": b}) for b in (64, 128)], key=[])(kernel)

@triton.jit
def slow(out_ptr, n):
    tl.store(out_ptr + 1, 0.0)
    for i in range(n):
        tl.store(out_ptr, 1.0)

def double(n, overrun=0):
    x, out = torch.ones(n, device="cuda"), torch.empty(n, device="cuda")
    tuned[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, out, n, n + overrun)
    return out
"""

OVERRUNS = """
import os, random, subprocess, sys, time, warnings
import pytest, torch, triton
from doubling import double, kernel, slow

random.seed(1)
FIRST_RANDOM = random.Random(1).random()
torch.set_num_threads(2)
torch.ones(1 << 20).exp()  # A child of a process with an OpenMP team would hang in its own.
double(9), slow[(1,)](torch.zeros(2, device="cuda"), 16)  # They are compiled off the clock.

@pytest.fixture(scope="session")
def shared():
    with open("fixtures.log", "a") as log:
        print("up", file=log, flush=True)
        yield
        print("down", file=log)

def test_first(shared):
    assert random.random() == FIRST_RANDOM
    assert torch.ones(1 << 20).log().sum() == 0
    warnings.warn("heard", type("OwnWarning", (FutureWarning,), {}))

def test_same_worker(shared):
    assert double(9).sum() == 18

def test_multiplies():
    x = torch.ones(4096, 4096, device="cuda").double()
    torch.linalg.matrix_power(x, 2**62 - 1)

def test_holds_the_interpreter():
    sum(range(10**12))

def test_waits_for_a_child():
    subprocess.run([sys.executable, "-c", "import time; time.sleep(600)"])

def test_overruns_and_never_ends():
    slow[(1,)](torch.zeros(1, device="cuda"), 2**30)

def test_crashes():
    print("last words", flush=True)
    os.abort()

def test_fails():
    assert double(9).sum() == 0

def test_after_all_that(shared):
    assert double(9).sum() == 18
"""

HUNGRY = """
import time, torch

def test_fills_memory():
    kept = [bytearray(b"x") * 2**26 for _ in range(64)]
    time.sleep(1)

def test_asks_for_too_much():
    torch.zeros(2**50, device="cuda")

def test_modest():
    assert torch.cuda.is_available()
"""

FINDINGS = """
import pytest, torch
import workbench as wb
from doubling import double

def test_right():
    assert double(9).sum() == 18

def test_overrun():
    assert double(9, 1).sum() == 18

@pytest.mark.emulate_waive("out_of_bounds")
def test_waived():
    double(9, 1)

def test_values_of_many_programs():
    assert double(1000).sum() == 2000

def test_in_a_block_of_its_own():
    with wb.emulate("sm_90", configs="first") as gpu:
        double(9, 1)
    assert gpu.findings.errors

def test_no_kernel():
    assert torch.cuda.is_available()
"""

SWALLOWED = """
import unittest
import pytest, torch
import workbench as wb
from doubling import double

@pytest.fixture(scope="module")
def sampled():
    return double(1000)

@pytest.mark.xfail
def test_expected():
    assert double(9, 1).sum() == 0

def test_samples_by_itself():
    with wb.emulate("sm_90", programs=2) as gpu:
        double(1000, 1)
    gpu.assert_ok()

@pytest.mark.parametrize("turn", [0, 1])
def test_shares(sampled, turn):
    assert sampled.sum() == 2000

def test_wrong_beside_it():
    assert double(9).sum() == 0

class Tests(unittest.TestCase):
    def test_skips(self):
        double(9, 1)
        self.skipTest("too late")

    def test_values(self):
        self.assertEqual(double(1000).sum(), 2000)

    def test_hungry(self):
        torch.zeros(2**50, device="cuda")
"""

RERUN = """
import pytest

@pytest.hookimpl(tryfirst=True)
def pytest_runtest_logreport(report):
    if report.failed:
        report.outcome = "rerun"

def pytest_unconfigure(config):
    print("exit status", int(config.pluginmanager.get_plugin("session").exitstatus))
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "doubling.py").write_text(KERNELS)

    def run(tests, *words):
        (tmp_path / "test_it.py").write_text(tests)
        command = [sys.executable, "-m", "pytest", "-q", "--junitxml=out.xml", *words]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
        outcomes = {}
        if done.returncode in (0, 1):
            for case in ElementTree.parse(tmp_path / "out.xml").iter("testcase"):
                told = [f"{part.tag}: {part.get('message')}" for part in case]
                outcomes[case.get("name").removeprefix("test_")] = " ".join(told) or "passed"
        return outcomes, done.stdout + done.stderr

    return run


def test_a_budget_holds_whatever_the_test_does(run, tmp_path):
    outcomes, printed = run(OVERRUNS, "--emulate", "sm_90", "--emulate-budget", "2")
    late = "skipped: --emulate-budget: it needs more than 2 s"
    assert "out_of_bounds in slow" in outcomes.pop("overruns_and_never_ends")
    assert outcomes.pop("fails").startswith("failure: assert tensor(18.) == 0")
    assert outcomes == {
        **dict.fromkeys(("first", "same_worker", "after_all_that"), "passed"),
        **dict.fromkeys(("multiplies", "holds_the_interpreter", "waits_for_a_child"), late),
        "crashes": "failure: The test's process was ended by a signal: Aborted.",
    }
    assert "last words" in printed
    assert "FutureWarning: OwnWarning: heard" in printed
    assert "3 tests skipped for --emulate-budget." in printed
    assert (tmp_path / "fixtures.log").read_text().split() == ["up", "up", "down"]


@pytest.mark.slowest
def test_a_baseline_is_written_under_xdist_and_outlives_an_edit(run, tmp_path):
    flags = "--emulate", "sm_90", "--emulate-baseline", "known.json"
    parallel = "-n", "2", "--emulate-budget", "60", "--emulate-programs", "4"
    outcomes, printed = run(FINDINGS, *flags, *parallel, "--emulate-update-baseline")
    assert outcomes.pop("values_of_many_programs").startswith("skipped: --emulate-programs")
    assert set(outcomes.values()) == {"passed"}
    summary = printed.partition(" emulated sm_90 ")[2].splitlines()[1:9]
    assert summary == [
        "5 launches in 5 tests.",
        "1 test passed without a launch.",
        "In the baseline: 1 out_of_bounds.",
        "Waived: 1 out_of_bounds.",
        "9 of 10 autotuned configurations ran.",
        "Only a sample of the programs ran in 1 launch.",
        "1 test skipped for --emulate-programs.",
        f"Wrote 1 finding to {tmp_path / 'known.json'}.",
    ]

    # The known line moves down and in, and a copy of it makes the same mistake.
    store = KERNELS.splitlines()[6].strip()
    edited = KERNELS.replace(store, f"if n:\n        {store}\n    if n == 10:\n        {store}")
    (tmp_path / "doubling.py").write_text(f"# A new header.\n{edited}")
    outcomes, printed = run(f"{FINDINGS}\ndef test_new():\n    double(10, 1)", *flags)
    assert "doubling.py:11: out_of_bounds" in outcomes.pop("new")
    assert set(outcomes.values()) == {"passed"}
    assert "Errors: 1 out_of_bounds." in printed


def test_a_verdict_holds_where_exceptions_are_swallowed(run):
    flags = "--emulate-programs", "4", "--emulate-budget", "500"
    outcomes, _ = run(SWALLOWED, "--emulate", "sm_90", *flags)
    for name in ("expected", "samples_by_itself", "skips"):
        assert re.match("failure: .*out_of_bounds", outcomes.pop(name))
    assert outcomes.pop("wrong_beside_it").startswith("failure: assert tensor(18.) == 0")
    assert outcomes.pop("hungry").startswith("skipped: --emulate-budget")
    why = "skipped: --emulate-programs: programs were left out, so its values are not whole"
    assert outcomes == dict.fromkeys(("shares[0]", "shares[1]", "values"), why)


def test_an_error_fails_the_run_though_a_plugin_excuses_its_test(run, tmp_path):
    (tmp_path / "conftest.py").write_text(RERUN)
    _, printed = run(FINDINGS, "--emulate", "sm_90", "-k", "test_overrun")
    assert re.search("The run fails for test_it.py::test_overrun: .*out_of_bounds", printed)
    assert "exit status 1" in printed


def test_a_budget_bounds_memory_and_a_run_without_a_launch_says_so(run):
    flags = "--emulate-budget", "500", "--emulate-memory", "1.5"
    outcomes, printed = run(HUNGRY, "--emulate", "sm_90", *flags)
    large = "skipped: --emulate-budget: it needs more than 1.5 GiB"
    assert outcomes == {"fills_memory": large, "asks_for_too_much": large, "modest": "passed"}
    assert "Nothing was launched, so no kernel was checked." in printed


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--emulate-budget 5", "--emulate-budget needs --emulate."),
        ("--emulate sm_90 --emulate-update-baseline", "needs --emulate-baseline."),
        ("--emulate sm_90 --emulate-budget 0", "--emulate-budget 0 is no limit"),
        ("--emulate sm_90 --emulate-programs 1", "programs = 1"),
        ("--emulate sm_90 --emulate-baseline absent.json", "--emulate-update-baseline writes it"),
    ],
)
def test_wrong_flags(configure, words, said):
    with pytest.raises(pytest.UsageError, match=said):
        configure(words.split())


@pytest.fixture
def configure(tmp_path, monkeypatch):
    from _pytest.config import _prepareconfig

    monkeypatch.chdir(tmp_path)
    return _prepareconfig


@pytest.fixture
def two_entries(tmp_path):
    (tmp_path / "k.py").write_text(KERNELS)
    baseline = Baseline(tmp_path / "known.json", tmp_path, True)
    found = [Finding("race", "k", str(tmp_path / "k.py"), line, "x", "") for line in (7, 13)]
    one, two = map(baseline.entry, found)
    baseline.update({one: "test_one", two: "test_two"}, ())
    return one, two


def test_an_update_drops_only_what_its_run_could_have_seen(tmp_path, two_entries):
    Baseline(tmp_path / "known.json", tmp_path, True).update({}, {"test_one"})
    baseline = Baseline(tmp_path / "known.json", tmp_path, False)
    assert list(map(baseline.accepts, two_entries)) == [False, True]
    (entry,) = json.loads((tmp_path / "known.json").read_text())["findings"]
    assert (entry["file"], entry["function"]) == ("k.py", "slow")


def test_an_entry_is_the_same_in_a_checkout_and_once_installed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "venv/site-packages")
    baseline, entries = Baseline(None, tmp_path, False), set()
    for folder in ("src", "venv/site-packages"):
        (file := tmp_path / folder / "library/ops/k.py").parent.mkdir(parents=True)
        (file.parents[1] / "__init__.py").touch()
        file.write_text(KERNELS)
        entries.add(baseline.entry(Finding("race", "k", str(file), 7, "x", "")))
    assert [entry.file for entry in entries] == ["library/ops/k.py"]


def test_an_entry_does_not_name_a_file_of_inductors(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    finding = Finding("race", "k", str(tmp_path / "cache/ab/cabd.py"), 7, "x", "")
    assert Baseline(None, tmp_path, False).entry(finding).file == ""


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_baseline_that_an_editor_saved(tmp_path, two_entries, encoding):
    path = tmp_path / "known.json"
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert all(map(Baseline(path, tmp_path, False).accepts, two_entries))


@pytest.mark.parametrize("text", ["<<<<<<< HEAD", "[]", "{}", '{"version": 2}', ""])
def test_another_file_is_neither_read_nor_overwritten(tmp_path, text):
    (tmp_path / "known.json").write_text(text)
    with pytest.raises(ValueError, match="is no baseline"):
        Baseline(tmp_path / "known.json", tmp_path, True)
