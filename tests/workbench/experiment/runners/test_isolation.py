"""Real worker processes. Each costs seconds, so every test covers several ways to die."""

import ctypes
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import pytest
import torch

import workbench as wb
from tests.experiments import QUICK, by_variant, doubling


def is_alive(pid):
    stat = Path(f"/proc/{pid}/stat")
    try:
        return stat.read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_each_death_costs_one_variant_of_one_case():
    def in_case(n, death):
        def variant(x):
            if len(x) == n:
                death()
            wb.count(pid=os.getpid(), grad=int(torch.is_grad_enabled()))
            return x + x

        return variant

    def last_words():
        print("out of bounds", file=sys.stderr, flush=True)
        os._exit(7)

    calls = []

    def killed_while_timed():
        calls.append(1)
        if len(calls) > 3:
            os.kill(os.getpid(), signal.SIGKILL)

    variants = {
        "first": in_case(0, None),
        "segfault": in_case(8, lambda: ctypes.string_at(0)),
        "exit": in_case(8, last_words),
        "killed": in_case(8, killed_while_timed),
        "last": lambda x: x * 2,
    }
    with torch.no_grad():
        results = doubling(variants, [8, 9]).run(isolate=True, **QUICK)
    assert results.frame["grad"].max() == 0
    assert list(results.frame["status"]) == ["ok", *["crashed"] * 3, *["ok"] * 6]
    messages = by_variant(results.where(n=8), "message")
    assert "SIGSEGV" in messages["segfault"]
    assert "string_at" in messages["segfault"]
    assert messages["exit"] == "the worker exited with status 7; its stderr ends:\nout of bounds"
    assert "SIGKILL" in messages["killed"]
    assert results.where(n=8, variant=["first", "last"]).speedup("first")["speedup"][0] > 0
    (pid,) = results.frame["pid"].dropna().unique()  # the survivor served both cases
    assert pid != os.getpid()
    assert not is_alive(int(pid))


@pytest.mark.slowest
def test_a_hang_times_out_and_a_crash_in_the_inputs_costs_one_case():
    def hangs(x):
        ctypes.PyDLL(None).sleep(600)  # holds the interpreter's lock

    def inputs(n):
        return (torch.randn(n),) if n == 8 else os.abort()

    experiment = doubling({"hangs": hangs, "add": lambda x: x + x}, [8, 9], inputs=inputs)
    frame = experiment.run(timeout=3, **QUICK).frame
    assert list(frame["status"]) == ["timeout", "ok", "crashed", "crashed"]
    assert frame["message"][0] == "no answer in 3 s"
    assert frame["message"][3].startswith(
        "in inputs or reference: the worker was killed by SIGABRT"
    )


def test_kernels_from_notebook_cells_reach_the_worker():
    pytest.importorskip("triton")
    cell = """
        import numba, torch, triton, triton.language as tl

        @numba.njit
        def twice(x):
            return x + x

        @triton.jit
        def kernel(x_ptr, y_ptr, N: tl.constexpr):
            tl.store(y_ptr + tl.arange(0, N), 2 * tl.load(x_ptr + tl.arange(0, N)))

        def launch(x):
            y = torch.empty_like(x)
            kernel[(1,)](x, y, len(x))
            return y
    """
    source, name, namespace = textwrap.dedent(cell), "<cell 1>", {"__name__": "__main__"}
    sys.modules["linecache"].cache[name] = (len(source), None, source.splitlines(True), name)
    exec(compile(source, name, "exec"), namespace)
    variants = {
        "numba": wb.Variant(namespace["twice"], prepare=lambda x: x.numpy()),
        "triton": namespace["launch"],
    }
    results = doubling(variants).run(isolate=True, **QUICK)
    assert by_variant(results) == {"numba": "ok", "triton": "untimed"}


def test_what_cannot_be_sent_is_named():
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"variant 'b' cannot be sent.*prepare="):
        doubling({"a": abs, "b": lambda x: lock}).run(isolate=True)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_kill_9_loses_nothing_and_leaves_no_worker(tmp_path):
    script = tmp_path / "sweep.py"
    script.write_text(
        textwrap.dedent("""
            import ctypes, os, pathlib, sys, torch, workbench as wb

            def variant(x):
                if len(x) == 10 and not os.path.exists("pid"):
                    pathlib.Path("pid").write_text(str(os.getpid()))
                    ctypes.PyDLL(None).sleep(600)
                return x + x

            wb.Experiment(
                "overnight",
                cases=wb.grid(n=[8, 9, 10, 11]),
                inputs=lambda n: (torch.randn(n),),
                variants={"a": variant},
                reference=lambda x: 2 * x,
            ).run(store="store", isolate=sys.argv[1] == "isolate", rounds=3, ceilings=False)
        """)
    )
    environment = os.environ | {"PYTHONPATH": str(Path(wb.__file__).parents[1])}
    place = {"cwd": tmp_path, "env": environment}
    with subprocess.Popen([sys.executable, script, "isolate"], **place) as parent:
        try:
            wait_for(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
        finally:
            parent.kill()
    wait_for(lambda: not is_alive((tmp_path / "pid").read_text()))
    partial = wb.load(tmp_path / "store")
    assert list(partial.frame["n"]) == [8, 9]

    subprocess.run([sys.executable, script, "here"], check=True, **place)
    whole = wb.load(tmp_path / "store")
    assert list(whole.frame["n"]) == [8, 9, 10, 11]
    assert whole.where(n=[8, 9]).samples.equals(partial.samples)


def test_a_leak_is_not_blamed_on_the_next_cases_reference():
    def leaks(x):
        os.environ["LEAKED"] = "1"
        return x + x

    def reference(x):
        if len(x) == 9 and "LEAKED" in os.environ:
            torch.empty(2**60, dtype=torch.uint8)
        return 2 * x

    doubling({"a": leaks}, [8, 9], reference=reference).run(isolate=True, **QUICK).assert_ok()
