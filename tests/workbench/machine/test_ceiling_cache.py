import pytest

import workbench as wb
from tests.experiments import doubling
from workbench.machine import ceiling_cache, load, measured_ceilings


@pytest.fixture
def probes(monkeypatch, tmp_path):
    made = []

    def probe(machine):
        made.append(machine.threads)
        return wb.Ceilings({"L2": 90, "DRAM": 30}, len(made), capacity_bytes={"L2": 1024})

    monkeypatch.setattr(ceiling_cache, "_probe", probe)
    monkeypatch.setattr(ceiling_cache, "_known", {})
    monkeypatch.setenv("WORKBENCH_CACHE_DIR", str(tmp_path))
    return made


def test_each_thread_count_is_probed_once_even_by_a_later_process(probes):
    first = measured_ceilings(threads=1)
    measured_ceilings(threads=2)
    ceiling_cache._known.clear()
    assert measured_ceilings(threads=1) == first
    assert probes == [1, 2]
    assert measured_ceilings(threads=1, refresh=True) != first


def test_a_damaged_cache_is_measured_again(probes, tmp_path):
    measured_ceilings(threads=1)
    next(tmp_path.iterdir()).write_text('{"gb_per_s": ')
    ceiling_cache._known.clear()
    assert measured_ceilings(threads=1).gflops == {"f32": 2}


def test_an_unwritable_folder_is_no_error(probes, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("WORKBENCH_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert measured_ceilings(threads=1) == measured_ceilings(threads=1)
    assert probes == [1]


def test_the_default_folder_is_the_users_cache(probes, monkeypatch, tmp_path):
    monkeypatch.delenv("WORKBENCH_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    measured_ceilings(threads=1)
    assert len(list(tmp_path.glob("kernel-workbench/*.json"))) == 1


def test_a_busy_machines_ceilings_are_flagged_and_serve_one_run(probes, monkeypatch, tmp_path):
    def probe(machine):
        probes.append(machine.threads)
        return wb.Ceilings(1000, 1000, busy=len(probes) == 1)

    monkeypatch.setattr(ceiling_cache, "_probe", probe)
    results = doubling(sizes=[8, 9]).run(rounds=3)
    assert results.frame.message.str.contains("measured on a busy machine").all()
    assert (len(probes), list(tmp_path.iterdir())) == (1, [])
    results.save(tmp_path / "run")
    assert wb.load(tmp_path / "run").ceilings.busy
    assert not doubling().run(rounds=3).ceilings.busy


@pytest.mark.parametrize(
    ("ours", "all_work", "busy"), [(2, 2.1, False), (1, 0, True), (1.9, 3.5, True)]
)
def test_a_machine_is_busy_if_our_threads_wait_or_others_run(monkeypatch, ours, all_work, busy):
    monkeypatch.setattr(load, "usable_cores", lambda: range(4))
    readings = iter([(0, 0, 0), (1, ours, all_work)])
    monkeypatch.setattr(load.LoadMeter, "_read", lambda _: next(readings))
    assert load.LoadMeter(threads=2).was_busy() == busy
