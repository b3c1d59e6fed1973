import itertools
import os
import signal
import time

import pytest
import torch

import workbench as wb
from tests.experiments import QUICK, doubling
from workbench.experiment import torch_settings

distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 2}
    folder = tmp_path_factory.mktemp("dask")
    with (
        distributed.LocalCluster(n_workers=2, local_directory=folder, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def reporting(x):
    wb.count(pid=os.getpid(), started=time.time())
    return x + x


def test_each_row_is_held_against_its_own_machine(client):
    def become(name, gb_per_s):
        import platform

        from workbench.experiment import measure

        platform.node = lambda: name
        measure.measured_ceilings = lambda device, threads: wb.Ceilings(gb_per_s, 1000)

    rates = {"near": 10, "far": 20}
    for address, machine in zip(client.nthreads(), rates.items(), strict=True):
        client.run(become, *machine, workers=[address])
    try:
        results = doubling(sizes=range(8, 12)).run(cluster=client, rounds=3)
    finally:
        client.run(become, os.uname().nodename, 10)
    frame = results.frame.join(results.machines["host"], on="machine")
    assert set(frame["host"]) == {"near", "far"}
    expected = frame["gb_per_s"] / frame["host"].map(rates)
    assert frame["roof_fraction"].tolist() == pytest.approx(expected.tolist())


def test_workers_on_one_device_take_turns_and_a_lost_case_runs_again(client, tmp_path):
    marker = tmp_path / "killed"

    def inputs(n):
        if n == 10 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.05)
        return (torch.randn(n),)

    experiment = doubling({"a": reporting, "b": reporting}, range(8, 13), inputs=inputs)
    options = {"cluster": client, "store": tmp_path / "store", "rounds": 3, "ceilings": False}
    results = experiment.run(**options)
    frame = results.frame
    assert marker.exists()
    assert results.ok
    assert (frame.groupby("n")["pid"].nunique() == 1).all()
    assert frame["pid"].nunique() > 1
    assert os.getpid() not in set(frame["pid"])
    assert (frame.groupby("n")["started"].min().diff().dropna() > 0.05).all()
    assert experiment.run(**options).frame.equals(frame)


def test_a_variant_that_always_kills_its_worker_is_singled_out(client):
    variants = {"add": lambda x: x + x, "exits": lambda x: os._exit(1)}
    results = doubling(variants).run(cluster=client, rounds=3, ceilings=False)
    assert list(results.frame["status"]) == ["ok", "crashed"]


def test_workers_take_over_torchs_settings_and_give_them_back(client):
    def reporting_settings(x):
        wb.count(bytes_each=x.itemsize, grad=int(torch.is_grad_enabled()))
        return x + x

    wanted = {"torch's default dtype": torch.float64, "torch's grad mode": False}
    with torch_settings.applied(wanted):
        results = doubling({"a": reporting_settings}).run(cluster=client, **QUICK)
    assert results.frame[["bytes_each", "grad"]].values.tolist() == [[8, 0]]
    assert set(client.run(lambda: str(torch.get_default_dtype())).values()) == {"torch.float32"}


def test_a_cluster_that_closes_leaves_the_finished_cases():
    options = {"n_workers": 1, "processes": False, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        submit, count = client.submit, itertools.count()

        def submit_and_close(*args, **kwargs):
            future = submit(*args, **kwargs)
            if next(count) == 1:
                client.close()
            return future

        client.submit = submit_and_close
        with pytest.warns(UserWarning, match="Stopped after 1 of 3 cases.*cluster has closed"):
            results = doubling(sizes=[8, 9, 10]).run(cluster=client, **QUICK)
    assert (set(results.frame["n"]), results.ok) == ({8}, False)
