"""The arithmetic of timing, on a fake clock that only the variants advance."""

import itertools
import os
import platform
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch

import workbench as wb
from tests.experiments import by_variant, doubling, time_by
from workbench.experiment.analysis import verdicts
from workbench.experiment.definition import Options
from workbench.experiment.gate import variant_state
from workbench.experiment.measure import Measurer, Task
from workbench.experiment.timing import calibration_loop, pools, settling
from workbench.experiment.timing.calibration_loop import CalibrationLoop
from workbench.experiment.timing.rounds import HostTimer


class Clock:
    def __init__(self):
        self.now, self.calls = 0.0, []

    def variant(self, name, seconds):
        """`seconds` is a number, or a function of the calls made so far."""

        def call(x):
            self.now += seconds(self.calls) if callable(seconds) else seconds
            self.calls.append(name)
            return x + x

        return call

    def run(self, costs, **options):
        variants = {name: self.variant(name, seconds) for name, seconds in costs.items()}
        return doubling(variants, bytes=1e6, flops=2e6).run(
            **{"ceilings": False, "rounds": 30} | options
        )


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    time_by(clock, monkeypatch)
    monkeypatch.setattr(variant_state, "perf_counter", lambda: clock.now)
    return clock


def test_rates_and_speedups_follow_from_the_clock(clock):
    results = clock.run({"a": 2e-3, "b": 1e-3}, ceilings=wb.Ceilings(10, 1000))
    row = results.frame.iloc[1]
    assert list(row[["seconds", "gb_per_s", "gflops", "roof_fraction"]]) == pytest.approx(
        [1e-3, 1, 2, 0.1]
    )
    speedup = results.speedup("a").iloc[0]
    assert list(speedup[["speedup", "low", "high"]]) == pytest.approx([2, 2, 2])
    assert speedup["verdict"] == "faster"
    assert results.samples.groupby("variant").size().tolist() == [30, 30]


def test_compiling_and_warming_up_stay_out_of_the_samples(clock):
    results = clock.run({"a": lambda calls: [3.0, 8e-3, 4e-3, 2e-3, 1e-3][min(len(calls), 4)]})
    assert results.samples["seconds"].to_numpy() == pytest.approx(1e-3)
    assert results.frame["compile_seconds"][0] == pytest.approx(3 - 1e-3)


def test_prepare_is_untimed_and_runs_once_for_each_set_of_values(clock):
    variant = wb.Variant(clock.variant("call", 1e-3), prepare=clock.variant("prepare", 50.0))
    frame = doubling({"a": variant}, reference=lambda x: 4 * x).run(ceilings=False).frame
    assert frame["seconds"][0] == pytest.approx(1e-3)
    assert clock.calls.count("prepare") == 2


def test_short_calls_are_batched(clock):
    results = clock.run({"a": 3e-6}, rounds=3)
    assert results._rows[0].calls_per_sample == 334
    assert results.frame["seconds"][0] == pytest.approx(3e-6)


def test_the_order_is_shuffled_so_that_drift_cancels(clock):
    slowing = lambda calls: 1e-2 * (1 + len(calls) / 200)  # noqa: E731
    assert clock.run({"a": slowing, "b": slowing}).speedup("a")["verdict"][0] == "same"
    assert len({len(list(run)) for _, run in itertools.groupby(clock.calls[-100:])}) > 1


def test_a_variant_does_not_pay_for_what_its_rival_evicted(clock):
    fragile = lambda calls: 2e-3 if calls[-1:] == ["fragile"] else 9e-3  # noqa: E731
    results = clock.run({"fragile": fragile, "rival": 2e-3})
    assert results.samples["seconds"].to_numpy() == pytest.approx(2e-3)


def test_a_pool_that_slept_gets_time_to_wake(clock, monkeypatch):
    monkeypatch.setattr(pools, "running_threads", lambda: {"pool"} & set(clock.calls[-1:]))
    monkeypatch.setattr(pools, "_PATIENCE_SECONDS", 0.0)
    drowsy = lambda calls: 1e-3 if "rival" not in calls[-3:] else 2e-3  # noqa: E731
    samples = clock.run({"pool": drowsy, "rival": 1e-3}).samples
    assert samples["seconds"].to_numpy() == pytest.approx(1e-3)


def test_the_budget_bounds_a_slow_variant_and_spares_a_quick_one(clock):
    results = clock.run({"quick": 1e-3, "slow": 0.2, "glacial": 10.0}, budget=5)
    rounds = results.samples.groupby("variant").size()
    assert (rounds["quick"], rounds["glacial"], clock.calls.count("glacial")) == (30, 3, 5)
    assert 3 < rounds["slow"] < 15
    assert list(results.speedup("quick")["verdict"]) == ["slower", "slower"]


def test_rounds_go_on_until_each_verdict_is_settled(clock):
    random = np.random.default_rng(0)

    def noisy(seconds):
        return lambda _: seconds * np.exp(random.normal(0, 0.05))

    costs = {"a": noisy(1e-3), "again": noisy(1e-3), "far": noisy(3e-3)}
    results = clock.run(costs, rounds=None)
    rounds = results.samples.groupby("variant").size()
    assert (rounds["far"], rounds["a"]) == (10, rounds["again"])
    assert 100 < rounds["a"] < 1000
    assert list(results.speedup("a").verdict) == ["same", "slower"]

    start = clock.now
    on_the_margin = clock.run({"a": noisy(1e-3), "b": noisy(1.02e-3)}, rounds=None)
    assert clock.now - start == pytest.approx(5, rel=0.05)
    assert on_the_margin.speedup("a").verdict[0] == "unresolved"
    assert len(clock.run({"alone": 1e-3}, rounds=None).samples) == 30


def test_looking_early_keeps_the_error_rate():
    """The worst case: the true difference lies just on the margin."""
    trials = np.exp(np.random.default_rng(0).normal(0, 0.05, (500, 2, 900)))
    false = 0
    for old, new in trials:
        looks = sorted(n for n in settling.LOOKS if n <= 900)
        stops = (n for n in looks if settling.is_settled(1.02 * old[:n], new[:n], 0.02))
        n = next(stops, 900)
        ratio = verdicts.speedup(list(1.02 * old[:n]), list(new[:n]), paired=True)
        false += verdicts.verdict(ratio, 0.02) == "faster"
    assert false / len(trials) < 0.04


def test_a_cold_call_follows_an_untimed_flush(clock, monkeypatch):
    flush = clock.variant("flush", 7.0)
    monkeypatch.setattr("workbench.experiment.harness.cache_flusher", lambda: lambda: flush(0))
    cost = lambda calls: 5e-5 if calls[-1:] == ["flush"] else 1e-5  # noqa: E731
    ceilings = wb.Ceilings({"L2": 900, "DRAM": 40}, 1e6, capacity_bytes={"L2": 1e9})
    results = clock.run({"a": cost}, cache="cold", ceilings=ceilings)
    assert results.samples["seconds"].to_numpy() == pytest.approx(5e-5)
    assert results.frame["roof"][0] == "DRAM"
    assert "cold cache" in repr(results)


def test_a_variant_that_raises_in_a_late_round_loses_its_time(clock):
    flaky = lambda calls: 1 / 0 if len(calls) > 40 else 2e-3  # noqa: E731
    results = clock.run({"flaky": flaky, "steady": 2e-3})
    assert by_variant(results) == {"flaky": "error", "steady": "ok"}
    assert results.samples["variant"].tolist() == ["steady"] * 30


def test_a_timeout_would_hold_for_one_call_at_a_time(clock):
    variant = wb.Variant(clock.variant("call", 0.3), prepare=clock.variant("prepare", 0.3))
    definition = doubling({"a": variant}, reference=lambda x: 4 * x)._definition
    beats = []
    measurer = Measurer(definition, Options(ceilings=False))
    measurer.measure(Task({"n": 8}, {"a": {}}), {}, lambda _: beats.append(clock.now))
    assert np.diff(beats).max() == pytest.approx(0.3)


def test_only_a_rivals_threads_are_waited_for(monkeypatch):
    spinning = iter([{"blas"}, {"blas"}, {"blas"}, {"blas"}, set(), {"unread"}])
    monkeypatch.setattr(pools, "running_threads", lambda: next(spinning))
    threads = pools.Pools()
    threads.learn("numpy")
    threads.settle("numpy")
    threads.settle("torch")
    assert list(spinning) == [{"unread"}]


@pytest.mark.parametrize(
    ("running", "count"), [([set()], 0), ([{"omp"}, {"omp"}], 3), ([{"blas"}, {"blas", "omp"}], 0)]
)
def test_the_pools_calibration_is_kept_for_variants_on_torchs_pool(monkeypatch, running, count):
    monkeypatch.setattr(pools, "running_threads", iter(running).__next__)
    calibration = CalibrationLoop()
    for _ in range(3):
        calibration.measure()
    assert (len(calibration.core), len(calibration.pool)) == (3, count)


def test_threads_that_wait_for_cores_are_flagged(clock, monkeypatch):
    monkeypatch.setattr(pools, "running_threads", lambda: {"a"} & set(clock.calls))
    monkeypatch.setattr("workbench.experiment.timing.calibration_loop._pool_seconds", lambda: 1.0)
    assert "busy machine" in clock.run({"a": 1e-3}).frame["message"][0]


@pytest.mark.parametrize(
    ("waits", "is_busy"), [([0.73] * 30, True), ([0.1] * 30, False), ([0] * 29 + [0.999], False)]
)
def test_one_thread_that_waits_for_its_core_is_flagged(clock, monkeypatch, waits, is_busy):
    """`waits` is the share of each sample that it spends waiting."""
    times, shares, sample = {"waited": 0.0, "now": 0.0}, iter(waits), HostTimer._sample

    def slowed(timer, settle):
        share = next(shares)
        times["waited"] += share / (1 - share)
        times["now"] += 1 / (1 - share)
        return sample(timer, settle)

    monkeypatch.setattr(HostTimer, "_sample", slowed)
    monkeypatch.setattr(calibration_loop, "_seconds_waited", lambda: times["waited"])
    monkeypatch.setattr(calibration_loop, "monotonic", lambda: times["now"])
    assert ("busy machine" in clock.run({"a": 1e-3}, threads=1).frame["message"][0]) == is_busy


def test_a_thread_that_never_rests_is_seen_and_flagged(monkeypatch):
    monkeypatch.setattr(pools, "_PATIENCE_SECONDS", 0.0)
    stop, values = threading.Event(), np.ones(2**22)

    def churn():
        while not stop.is_set():
            np.sin(values)

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        deadline = time.monotonic() + 30
        while str(thread.native_id) not in pools.running_threads():
            assert time.monotonic() < deadline
    finally:
        stop.set()
        thread.join()
    monkeypatch.setattr(pools, "running_threads", lambda: {"busy"})
    assert "kept running" in doubling().run(rounds=3, ceilings=False).frame["message"][0]


def test_every_variant_gets_the_same_threads_and_the_caller_gets_its_own_back():
    before, seen = torch.get_num_threads(), set()

    def meddler(x):
        torch.set_num_threads(3)
        return x + x

    def witness(x):
        seen.add(torch.get_num_threads())
        return x + x

    results = doubling({"a": meddler, "b": witness}).run(threads=1, rounds=3, ceilings=False)
    assert (seen, torch.get_num_threads()) == ({1}, before)
    assert results.machines["threads"].tolist() == [1]


def test_a_compiled_function_that_has_gone_eager_is_flagged():
    def double(x):
        return x + x

    variants = {"compiled": torch.compile(double, backend="eager", dynamic=False), "eager": double}
    frame = doubling(variants, range(2, 12)).run(rounds=1, budget=0, ceilings=False).frame
    flagged = frame[frame.message.str.contains("torch.compile ran double eagerly")]
    assert list(zip(flagged.n, flagged.variant, strict=True)) == [
        (10, "compiled"),
        (11, "compiled"),
    ]
    torch.compiler.reset()


FAULTS = """
import resource
from workbench.experiment.timing.allocator import keeping_freed_memory

def faults():
    for _ in range(3):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        bytearray(b"x") * 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

with keeping_freed_memory():
    inside = faults()
print(inside)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_dasks_trimming_is_undone():
    def faults(script):
        environment = os.environ | {"MALLOC_TRIM_THRESHOLD_": "65536"}
        return int(subprocess.check_output([sys.executable, "-c", script], env=environment))

    assert faults(FAULTS) < 10
    if faults(FAULTS.replace("with keeping_freed_memory()", "if True")) < 200:
        pytest.skip("this system does not count page faults")
