import dataclasses
import errno
import json
import os
import shutil
import signal
from pathlib import Path

import pandas as pd
import pytest
import torch

import workbench as wb
from tests.experiments import QUICK, doubling, made_up
from workbench.experiment.runners import driver
from workbench.experiment.storage import store

VERSION_1 = Path(__file__).parent / "store_v1"


@pytest.fixture
def ran():
    return []


@pytest.fixture
def logged(ran):
    def inputs(n):
        if torch.initial_seed() == 0:  # Not the recheck's.
            ran.append(n)
        return (torch.randn(n),)

    return lambda *sizes, **changes: doubling(sizes=sizes, **{"inputs": inputs} | changes)


class Tuning:
    def __init__(self, block):
        self.block = block


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.*") if path.is_file()}


def test_everything_survives_saving(tmp_path):
    def counting(x):
        wb.count(loads=3)
        return x + x

    cases = [{"n": 8, "dtype": torch.float16, "shape": (1, 2)}, {"n": 9, "scale": float("nan")}]
    experiment = doubling({"a": counting, "b": lambda x: x * 2, "c": abs}, cases=cases, flops=8)
    results = experiment.run(rounds=3, ceilings=wb.Ceilings(30, 100))
    results.save(tmp_path)
    loaded = wb.load(tmp_path)
    for table in ("frame", "samples", "machines"):
        pd.testing.assert_frame_equal(getattr(loaded, table), getattr(results, table))
    pd.testing.assert_frame_equal(loaded.speedup("a"), results.speedup("a"))
    assert (loaded.name, loaded.ceilings) == ("doubling", results.ceilings)
    assert loaded.machines["torch"].iloc[0].startswith(torch.__version__.partition("+")[0])
    assert len(pd.read_parquet(tmp_path / "cases")) == 6


def test_version_1_opens():
    """Never regenerate this store: it stands for what users have on their disks."""
    results = wb.load(VERSION_1)
    frame = results.frame
    assert list(frame["status"]) == ["ok", "ok", "wrong", "ok", "skipped", "wrong"]
    assert frame.loc[0, ["rows", "shape", "dtype", "loads"]].tolist() == [2, (2, 4), "f32", 8]
    assert frame.loc[0, ["seconds", "gb_per_s", "roof_fraction"]].tolist() == pytest.approx(
        [2e-6, 0.032, 0.02 / 150]
    )
    assert results.speedup("baseline").loc[0, ["speedup", "verdict"]].tolist() == [
        pytest.approx(2),
        "faster",
    ]
    assert results.machines["threads"].tolist() == [2]


def test_old_results_are_replaced_only_when_asked(tmp_path):
    made_up({"a": [1.0, 2.0]}).save(tmp_path)
    (tmp_path / "cases" / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="overwrite=True"):
        made_up({"b": [1.0]}).save(tmp_path)
    with pytest.raises(ValueError, match="made elsewhere"):
        doubling().run(store=tmp_path, **QUICK)
    made_up({"b": [1.0]}).save(tmp_path, overwrite=True)
    assert list(wb.load(tmp_path).frame["variant"]) == ["b"]
    doubling().run(store=tmp_path, overwrite=True, **QUICK)
    assert list(wb.load(tmp_path).frame["variant"]) == ["add", "mul"]
    assert (tmp_path / "cases" / "notes.txt").read_text() == "mine"


def test_only_added_cases_run_and_dropped_ones_stay_stored(tmp_path, logged, ran):
    first = logged(8, 10).run(store=tmp_path, **QUICK)
    second = logged(9, 10).run(store=tmp_path, **QUICK)
    assert ran == [8, 10, 10, 9], "one stored case is checked again"
    assert list(second.frame["n"]) == [9, 9, 10, 10]
    assert second.where(n=10).samples.equals(first.where(n=10).samples)
    assert list(wb.load(tmp_path).frame["n"].unique()) == [9, 10, 8]


@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        ({"variants": {"add": lambda x: x + x, "mul": lambda x: 2 * x}}, {}, "'mul' has changed"),
        ({"variants": {"add": lambda x: x + x}}, {}, "'mul' is gone"),
        ({"inputs": lambda n: (torch.rand(n),)}, {}, "the inputs function has changed"),
        ({"atol": 1}, {}, "atol has changed"),
        ({}, {"cache": "cold"}, "cache has changed"),
        ({}, {"threads": 97}, r"machine has changed \(threads \d+ is now 97\)"),
    ],
)
def test_a_change_is_refused_and_the_store_untouched(tmp_path, change, options, words):
    doubling().run(store=tmp_path, **QUICK)
    before = snapshot(tmp_path)
    with pytest.raises(ValueError, match=words):
        doubling(sizes=[8, 9], **change).run(store=tmp_path, **QUICK, **options)
    assert snapshot(tmp_path) == before


def test_another_library_is_a_change_and_another_host_is_not(tmp_path, monkeypatch):
    doubling().run(store=tmp_path, **QUICK)
    machines = driver.local_machines()
    moved = [dataclasses.replace(machine, host="node2") for machine in machines]
    monkeypatch.setattr(driver, "local_machines", lambda threads: moved)
    assert doubling().run(store=tmp_path, **QUICK).ok
    moved[0].libraries["torch"] = "99"
    with pytest.raises(ValueError, match=r"torch .* is now 99"):
        doubling().run(store=tmp_path, **QUICK)


def test_a_version_stands_for_the_code(tmp_path):
    def run(function, version):
        return doubling({"a": wb.Variant(function, version=version)}).run(store=tmp_path, **QUICK)

    first = run(lambda x: x + x, 1)
    with pytest.raises(ValueError, match="version of variant 'a'"):
        run(lambda x: x + x, 2)
    with pytest.warns(UserWarning, match="its version has not"):
        assert run(lambda x: x * 2, 1).frame.equals(first.frame)


@pytest.mark.parametrize("room", range(1, 7))
def test_a_full_disk_at_any_write_loses_no_finished_case(tmp_path, monkeypatch, logged, ran, room):
    monkeypatch.setattr(store, "CASES_A_PACK", 2)
    writes = iter(range(room))

    def fsync(descriptor):
        if next(writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full:
        full.setattr(os, "fsync", fsync)
        with pytest.raises(OSError, match="No space"):
            logged(8, 9, 10, 11).run(store=tmp_path, **QUICK)
    kept = set(wb.load(tmp_path).frame["n"])
    assert kept >= set(ran[:-1])
    ran.clear()
    assert len(logged(8, 9, 10, 11).run(store=tmp_path, **QUICK).frame) == 8
    assert set(ran) == {8, 9, 10, 11} - kept | set(sorted(kept)[-1:])


def test_a_full_disk_while_overwriting_keeps_the_old_results(tmp_path, monkeypatch):
    made_up({"old": [1.0]}).save(tmp_path)

    def fsync(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        made_up({"new": [1.0]}).save(tmp_path, overwrite=True)
    assert list(wb.load(tmp_path).frame["variant"]) == ["old"]


@pytest.mark.slow
def test_a_kill_at_any_step_of_a_save_leaves_the_old_results_or_the_new(tmp_path):
    old, new = made_up({"old": [1.0] * 3}, rounds=1), made_up({"new": [1.0] * 2}, rounds=1)
    seen = []

    def save_and_die(steps):
        def counted(function):
            def step(*args, **kwargs):
                if next(steps, None) is None:
                    os.kill(os.getpid(), signal.SIGKILL)
                return function(*args, **kwargs)

            return step

        for name in ("replace", "unlink", "rmdir", "mkdir", "fsync"):
            setattr(os, name, counted(getattr(os, name)))
        new.save(tmp_path, overwrite=True)

    for steps in range(1000):
        old.save(tmp_path, overwrite=True)
        if not (child := os.fork()):
            try:
                save_and_die(iter(range(steps)))
            finally:
                os._exit(0)
        status = os.waitpid(child, 0)[1]
        seen.append(list(wb.load(tmp_path).frame["variant"]))
        if status == 0:
            break
    olds = seen.count(["old"] * 3)
    assert seen[olds:] == [["new"] * 2] * (len(seen) - olds)
    assert 5 < olds < len(seen) - 5


def test_a_store_of_an_earlier_release_says_that_it_cannot_be_resumed(tmp_path):
    shutil.copytree(VERSION_1, tmp_path / "old")
    with pytest.raises(ValueError, match=r"from an earlier release.*wb\.load still opens"):
        doubling().run(store=tmp_path / "old", **QUICK)
    assert wb.load(tmp_path / "old").frame.equals(wb.load(VERSION_1).frame)


def test_a_tensor_as_a_cases_value_is_known_by_its_contents(tmp_path):
    def run(size):
        return doubling(cases=[{"n": 8, "w": torch.ones(size)}]).run(store=tmp_path, **QUICK)

    assert run(2000).ok == run(2000).ok
    with pytest.raises(ValueError, match=r"w=tensor.* has changed"):
        run(2_000_000)


def test_a_header_with_a_null_is_named(tmp_path):
    doubling().run(store=tmp_path, **QUICK)
    manifest = tmp_path / "experiment.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"keys": None}))
    with pytest.warns(UserWarning, match=r"damaged \(its 'keys' is None\)"):
        assert wb.load(tmp_path).ok


def test_a_crash_in_the_middle_of_merging_repeats_no_row(tmp_path, monkeypatch, logged):
    monkeypatch.setattr(store, "CASES_A_PACK", 3)
    logged(8, 9).run(store=tmp_path / "a", **QUICK)
    shutil.copytree(tmp_path / "a" / "cases", tmp_path / "singles")
    results = logged(8, 9, 10).run(store=tmp_path / "a", **QUICK)
    assert len(list((tmp_path / "a" / "cases").iterdir())) == 1
    shutil.copytree(tmp_path / "singles", tmp_path / "a" / "cases", dirs_exist_ok=True)
    assert wb.load(tmp_path / "a").frame.equals(results.frame)


@pytest.mark.parametrize(
    "damage", [lambda b: b[:100], lambda b: b"", lambda b: b[:90] + b"?" + b[91:]]
)
def test_a_damaged_case_is_named_and_run_again(tmp_path, logged, ran, damage):
    logged(8, 9, 10).run(store=tmp_path, **QUICK)
    victim = next(tmp_path.glob("cases/*.parquet"))
    victim.write_bytes(damage(victim.read_bytes()))
    with pytest.warns(UserWarning, match=victim.name):
        assert len(wb.load(tmp_path).frame) == 4
    with pytest.warns(UserWarning, match=victim.name):
        logged(8, 9, 10).run(store=tmp_path, **QUICK)
    assert len(ran) == 3 + 2, "the damaged case runs, and another is checked"
    assert wb.load(tmp_path).ok


@pytest.mark.parametrize("text", ["", "{", "[]", '{"format_version": 1}'])
def test_the_cases_outlive_their_manifest(tmp_path, text):
    doubling(sizes=[8, 9]).run(store=tmp_path, **QUICK)
    (tmp_path / "experiment.json").write_text(text)
    with pytest.warns(UserWarning, match="experiment.json"):
        assert sorted(wb.load(tmp_path).speedup("add")["n"]) == [8, 9]


def test_a_newer_format_is_refused(tmp_path):
    doubling().run(store=tmp_path, **QUICK)
    manifest = tmp_path / "experiment.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 2}))
    for use in (wb.load, lambda folder: doubling().run(store=folder)):
        with pytest.raises(ValueError, match=r"format version 2.*upgrade"):
            use(tmp_path)


def test_a_second_writer_is_refused_while_readers_may_look(tmp_path):
    with store.locked(tmp_path), pytest.raises(RuntimeError, match="Another run"):
        doubling().run(store=tmp_path, **QUICK)
    doubling().run(store=tmp_path, **QUICK)
    with store.locked(tmp_path):
        assert wb.load(tmp_path).ok


def test_a_wrong_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        wb.load(tmp_path / "nowhere")
    made_up({"a": [1.0]}).save(tmp_path / "results" / "notebook" / "inner")
    with pytest.raises(ValueError, match=r"try .*inner"):
        wb.load(tmp_path)


@pytest.mark.slow
def test_ten_thousand_rows_take_few_files(tmp_path):
    made_up({"a": [1.0] * 5000, "b": [2.0] * 5000}, rounds=1).save(tmp_path)
    assert len(list(tmp_path.glob("cases/*"))) == 157
    assert list(wb.load(tmp_path).frame["n"][::2]) == list(range(1, 5001))


def test_an_interrupted_run_stays_unfinished_when_saved_or_compared(tmp_path):
    def inputs(n):
        if n == 9:
            raise KeyboardInterrupt
        return (torch.randn(n),)

    with pytest.warns(UserWarning, match="Interrupted"):
        doubling(sizes=[8, 9], inputs=inputs).run(**QUICK).save(tmp_path)
    assert not wb.load(tmp_path).ok
    assert "1 of 2 cases" in repr(wb.load(tmp_path))
    comparison = wb.compare(doubling(sizes=[8, 9]).run(**QUICK), tmp_path)
    assert "the new run left 1 of its cases unfinished" in comparison.differences


def test_asking_for_more_rounds_says_that_stored_cases_keep_theirs(tmp_path):
    first = doubling().run(store=tmp_path, **QUICK)
    with pytest.warns(UserWarning, match="another rounds=, and are kept"):
        assert doubling().run(store=tmp_path, **QUICK | {"rounds": 60}).frame.equals(first.frame)


def test_a_change_inside_a_case_value_or_to_torch_is_refused(tmp_path):
    def run(block):
        return doubling(cases=[{"n": 8, "tuning": Tuning(block)}]).run(store=tmp_path, **QUICK)

    run(64)
    assert run(64).ok
    with pytest.raises(ValueError, match=r"tuning=.* has changed"):
        run(128)
    with torch.no_grad(), pytest.raises(ValueError, match="grad mode has changed"):
        run(64)


def test_fields_from_a_later_release_are_ignored(tmp_path):
    made_up({"a": [1.0]}, ceilings=wb.Ceilings(30, 100)).save(tmp_path)
    manifest = json.loads((tmp_path / "experiment.json").read_text())
    (machine,) = manifest["machines"].values()
    for part in (manifest, machine, machine["ceilings"]):
        part["watts"] = 300
    (tmp_path / "experiment.json").write_text(json.dumps(manifest))
    assert not store.read(tmp_path).damaged


def test_only_our_own_leftovers_are_cleared(tmp_path):
    ours, theirs = tmp_path / f".{'a' * 32}.partial", tmp_path / ".download.partial"
    ours.touch()
    theirs.touch()
    made_up({"a": [1.0]}).save(tmp_path)
    assert (ours.exists(), theirs.exists()) == (False, True)
