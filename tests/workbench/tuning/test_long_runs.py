"""Stores, Ctrl-C, isolation and clusters, which a tuning shares with an experiment."""

import ctypes
import functools
import os
import time

import pandas as pd
import pytest
import torch

import workbench as wb
from workbench.observation import InterruptedWarning

DOUBLING = {"inputs": lambda: torch.randn(8), "reference": lambda x: 2 * x.double()}
QUICK = {"rounds": 3, "ceilings": False}


def costly(x, a, b):
    """What it has seen and when it stops are in the environment, which a store does not read."""
    os.environ["SEEN"] = " ".join(seen := {*os.environ["SEEN"].split(), f"{a},{b}"})
    if len(seen) == int(os.environ["STOP_AT"]):
        raise KeyboardInterrupt
    return x + x


@pytest.mark.slow
def test_a_stopped_search_resumes_and_a_finished_one_is_played_back(tmp_path, monkeypatch, capsys):
    def run(stop_at=0, function=costly, trials=30):
        monkeypatch.setenv("SEEN", "")
        monkeypatch.setenv("STOP_AT", str(stop_at))
        space, options = {"a": range(9), "b": range(9)}, {"trials": trials, "progress": True}
        return wb.tune(function, space, store=tmp_path, **DOUBLING | QUICK | options)

    with pytest.warns(InterruptedWarning, match="after 16 of 30 configurations"):
        stopped = run(stop_at=17)
    assert len(stopped.frame) == 16
    assert not wb.load(tmp_path).ok
    with pytest.raises(ValueError, match="stopped before its final"):
        stopped.best()

    capsys.readouterr()
    whole = run()
    assert "16/30" in capsys.readouterr().err.split("\r")[1]
    stored = wb.load(tmp_path)
    assert (len(whole.frame), stored.ok) == (30, True)
    assert stored.frame.tuning_step[0].startswith("1 search")
    assert "final" in stored.frame.tuning_step.iloc[-1]
    assert len(stored.speedup(stored.frame.variant[0]))

    pd.testing.assert_frame_equal(run().frame, whole.frame)
    assert len(os.environ["SEEN"].split()) == (whole.frame.verdict != "").sum(), "the finalists"
    assert len(run(trials=40).frame) == 40
    with pytest.raises(ValueError, match="'function' has changed"):
        run(function=lambda x, a, b: x * 2)


def test_a_store_tells_values_apart_that_print_alike(tmp_path):
    def run(value):
        return wb.tune(lambda x, a: x * a, {"a": [value]}, store=tmp_path, **DOUBLING | QUICK)

    assert run(2).best() == {"a": 2}
    with pytest.raises(ValueError, match="No configuration is right"):
        run("2")


def test_a_crash_or_a_hang_costs_one_configuration():
    @functools.cache  # As a kernel factory is, in a place from which no worker can import it.
    def make(kind):
        faults = {"crash": lambda: ctypes.string_at(0), "hang": lambda: time.sleep(600)}
        return faults.get(kind, int)

    def function(x, kind):
        make(kind)()
        return x + x

    space = {"kind": ["crash", "hang", "fine"]}
    tuning = wb.tune(function, space, timeout=2, **DOUBLING | QUICK)
    assert list(tuning.frame.status) == ["crashed", "timeout", "ok"]
    assert tuning.best() == {"kind": "fine"}


@pytest.mark.slow
def test_all_the_steps_of_a_case_stay_on_one_worker(tmp_path):
    distributed = pytest.importorskip("distributed")

    def function(x, a):
        wb.count(pid=os.getpid())
        return x * (3 if a == 5 else 2)

    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with (
        distributed.LocalCluster(n_workers=2, local_directory=tmp_path, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        cases = wb.grid(n=range(3))
        tuning = wb.tune(
            function, {"a": range(12)}, cases=cases, cluster=client, **DOUBLING | QUICK
        )
    frame = tuning.frame
    assert list(frame.groupby("n").pid.nunique()) == [1, 1, 1]
    assert len(set(frame.pid) - {os.getpid()}) == 2
    assert list(frame.a[frame.status != "ok"]) == [5, 5, 5]
    assert all(tuning.best(n=n)["a"] != 5 for n in range(3))
