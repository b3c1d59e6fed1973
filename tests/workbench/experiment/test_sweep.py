import gc
import itertools
import random
import signal
import sys
import weakref
from contextlib import suppress
from functools import reduce

import numpy as np
import pytest
import torch

import workbench as wb
from tests.experiments import QUICK, by_variant, doubling
from workbench.experiment import measure
from workbench.observation import mark_untimed


def test_a_grid_varies_its_last_key_fastest():
    assert wb.grid(a=[1, 2], b=range(2)) == [{"a": a, "b": b} for a in (1, 2) for b in (0, 1)]


def test_each_failure_gets_its_status_and_the_others_go_on():
    def simulated(x):
        mark_untimed("simulated")
        return x + x

    variants = {
        "right": lambda x: x + x,
        "wrong": lambda x: x,
        "raises": lambda x: 1 / 0,
        "exits": lambda x: sys.exit(3),
        "returns nothing": lambda x: None,
        "bad set-up": wb.Variant(abs, prepare=lambda x: {}["key"]),
        "skips": wb.Variant(abs, skip=lambda n: f"n = {n} is too large"),
        "simulated": simulated,
    }
    results = doubling(variants).run(**QUICK)
    assert list(results.frame["status"]) == ["ok", "wrong", *["error"] * 4, "skipped", "untimed"]
    assert list(results.frame["seconds"].notna()) == [True] + [False] * 7
    messages = by_variant(results, "message")
    assert messages["raises"].startswith("ZeroDivisionError: division by zero (in <lambda>, line")
    assert (messages["skips"], messages["simulated"]) == ("n = 8 is too large", "simulated")
    assert results.speedup("right")["note"][0].startswith("wrong: ")
    assert results.speedup("wrong")["speedup"].isna().all()
    assert not results.ok


@pytest.mark.parametrize("part", ["inputs", "reference", "flops"])
def test_a_case_that_cannot_be_set_up_does_not_stop_the_next(part):
    parts = {
        "inputs": lambda n: (torch.randn(n) * (n // n),),
        "reference": lambda x: 2 * x * (len(x) // len(x)),
        "flops": lambda n: n // n,
    }
    frame = doubling(sizes=[0, 8], **{part: parts[part]}).run(**QUICK).frame
    assert list(frame["status"]) == ["error", "error", "ok", "ok"]
    assert part in frame["message"][0]


def test_a_variant_that_works_in_place_spoils_no_other():
    seen = []

    def reader(x):
        seen.append(x[0].item())
        return x + x

    results = doubling({"in place": lambda x: x.mul_(2), "reader": reader}).run(**QUICK)
    assert results.ok
    assert len(set(seen[:-1])) == 1  # The last call is on new values.


def test_inputs_are_seeded_and_the_callers_streams_are_left_alone():
    drawn = []

    def inputs(n):
        drawn.append((torch.rand(1).item(), np.random.rand(), random.random()))
        return (torch.randn(n),)

    before = torch.get_rng_state(), np.random.get_state()[1], random.getstate()
    doubling(sizes=[8, 9], inputs=inputs).run(**QUICK)
    doubling(inputs=inputs).run(seed=7, **QUICK)
    assert drawn[:2] == drawn[2:4]
    assert len(set(drawn)) == 4
    assert torch.equal(before[0], torch.get_rng_state())
    assert np.array_equal(before[1], np.random.get_state()[1])
    assert before[2] == random.getstate()


def test_operands_are_freed_after_each_case_without_the_collector():
    alive, counts = [], []

    def inputs(n):
        counts.append(sum(reference() is not None for reference in alive))
        alive.append(weakref.ref(x := torch.randn(n)))
        return (x,)

    def raises(x):
        alive.append(weakref.ref(x))
        raise ValueError

    gc.disable()
    try:
        doubling({"a": lambda x: x + x, "b": raises}, [8, 9, 10], inputs=inputs).run(**QUICK)
    finally:
        gc.enable()
    assert counts[::2] == [0, 0, 0]


def test_counts_become_columns():
    def counting(x):
        wb.count(loads=len(x))
        wb.count(loads=1, samples=2)
        return x + x

    def clashing(x):
        wb.count(seconds=1)
        return x + x

    results = doubling({"a": counting, "b": lambda x: x + x, "c": clashing}).run(**QUICK)
    assert results.frame["loads"].fillna(-1).tolist() == [9, -1, -1]
    assert results.frame["samples"].count() == 1
    assert "'seconds' is already a column" in results.frame["message"][2]


def test_ctrl_c_keeps_the_finished_cases():
    def interrupts(x):
        if len(x) == 10:
            raise KeyboardInterrupt
        return x + x

    with pytest.warns(UserWarning, match="Interrupted after 2 of 4 cases"):
        results = doubling({"a": interrupts}, [8, 9, 10, 11]).run(**QUICK)
    assert list(results.frame["n"]) == [8, 9]
    assert "2 of 4 cases" in repr(results)
    assert not results.ok


@pytest.mark.parametrize("error", [None, RuntimeError])
def test_ctrl_c_ends_the_run_though_a_compiler_swallows_it(error):
    def compiles(x):
        if len(x) == 9:
            with suppress(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
            if error:
                raise error
        return x + x

    with pytest.warns(UserWarning, match="Interrupted after 1 of 3 cases"):
        assert list(doubling({"a": compiles}, [8, 9, 10]).run(**QUICK).frame["n"]) == [8]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_poisoned_gpu_stops_the_run_and_blames_no_bystander(monkeypatch):
    def synchronize():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    variants = {"a": lambda x: x + x if len(x) == 8 else synchronize()}
    with pytest.warns(UserWarning, match="illegal memory access.*isolate=True"):
        assert list(doubling(variants, [8, 9, 10]).run(**QUICK).frame["n"]) == [8]


def test_ceilings_are_measured_for_the_threads_in_use_and_kept(monkeypatch):
    monkeypatch.setattr(measure, "measured_ceilings", lambda _, threads: wb.Ceilings(threads, 9))
    results = doubling().run(rounds=3, threads=1)
    assert results.ceilings == wb.Ceilings(1, 9)
    assert results.frame["roof_fraction"].tolist() == pytest.approx(results.frame["gb_per_s"])


def test_a_case_that_timed_nothing_is_not_another_machine(monkeypatch):
    monkeypatch.setattr(measure, "measured_ceilings", lambda _, threads: wb.Ceilings(9, 9))
    results = doubling(sizes=[-1, 8]).run(rounds=3)
    assert list(results.frame["status"]) == ["error", "error", "ok", "ok"]
    assert len(results.machines) == results.frame["machine"].nunique() == 1


def test_a_progress_bar_counts_cases(capsys):
    doubling(sizes=[8, 9]).run(progress=True, **QUICK)
    assert "0/2" in capsys.readouterr().err
    doubling().run(**QUICK)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: wb.grid(), "empty"),
        (lambda: wb.grid(n=[]), "n = .* empty"),
        (lambda: wb.grid(dtype="f32"), r"pass \['f32'\]"),
        (lambda: wb.grid(a=range(10**4), b=range(10**12)), "over 1,000,000"),
        (lambda: wb.grid(**{f"a{i}": range(10**6) for i in range(200)}), "over 1,000,000"),
        (lambda: doubling(cases=itertools.repeat({"n": 1})), "over 1,000,000"),
        (lambda: doubling().run(threads=100_000), "pass 1 to 1,024"),
        *(
            (lambda wrap=wrap: doubling(cases=[{"n": reduce(wrap, range(5000))}]), "nested over 32")
            for wrap in (lambda x, _: [x], lambda x, _: {0: x})
        ),
        (lambda: doubling(cases=[]), "cases is empty"),
        (lambda: doubling(cases={"n": [1]}), "list of dicts"),
        (lambda: doubling(cases=[{"n": 1}, {"n": 1}]), "n=1 twice"),
        (lambda: doubling(cases=[{"n": 1, "status": 2}]), "'status' is a column"),
        (lambda: doubling(cases=[{"n": 1, "low": 2}]), "'low' is a column"),
        (lambda: doubling(cases=[{"size": 1}]), "inputs cannot be called"),
        (lambda: doubling(flops=lambda m: m), "flops cannot be called"),
        (lambda: doubling(flops=-1), "flops = -1"),
        (lambda: doubling({"a": 3}), r"variants\['a'\]"),
        (lambda: doubling([abs]), "not a dict"),
        (lambda: wb.Experiment("", cases=[{}], inputs=tuple, variants={}), "variants is empty"),
        (lambda: doubling(reference=None), "reference= or check="),
        (lambda: doubling(check=bool, rtol=1), "replaces the gate"),
        (lambda: doubling(inspect="sm_1"), "inspect = 'sm_1'"),
        (lambda: wb.Variant(abs, expect={"lod_bits": 1}), "'lod_bits'"),
        (lambda: wb.Variant(abs, precision="half"), "precision = 'half'"),
        (lambda: doubling(backward=1), "backward = 1"),
        (lambda: doubling(backward=True, reference=None, check=bool), "pass reference="),
        (lambda: doubling(rtol={0: -1}), r"rtol\[0\] = -1"),
        (lambda: doubling().run(recheck="no"), "recheck = 'no'"),
        (lambda: doubling().run(rounds=0), "rounds = 0"),
        (lambda: doubling().run(cache="hot"), "cache = 'hot'"),
        (lambda: doubling().run(timeout=-1), "timeout = -1"),
        (lambda: doubling().run(cluster="somewhere"), "dask.distributed.Client"),
        (lambda: doubling().run(overwrite="no"), "overwrite = 'no'"),
        (lambda: doubling(reference=None, check=lambda y, expected: True), "pass reference="),
        (lambda: doubling().run(store=3), "store = 3"),
        (lambda: doubling().run(**QUICK).speedup("sub"), r"choose from \['add', 'mul'\]"),
    ],
)
def test_mistakes_are_named(mistake, words):
    with pytest.raises((TypeError, ValueError), match=words):
        mistake()
