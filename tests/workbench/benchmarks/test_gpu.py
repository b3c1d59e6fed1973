"""The whole flow of `bench gpu`, on the CPU at a tiny size, and the notebook that charts it."""

import dataclasses
import html
import os
import shutil

import matplotlib.pyplot as plt
import pandas as pd
import pytest
import torch

import workbench as wb
from workbench.benchmarks import gpu as command
from workbench.benchmarks.gpu import experiments as gpu
from workbench.cli.main import main
from workbench.experiment.storage import store
from workbench.machine import Machine
from workbench.studies import gpu_results
from workbench.verdict import FlagKind, Status, Verdict

pytest.importorskip("triton")

TINY = gpu.Plan(
    normal_shapes=((3, 40, "f16"),),
    special_widths=(24,),
    vector_shapes=((4, 64, "bf16"),),
    widths=(8, 16, 32, 64, 128),  # In two dtypes, more shapes than Dynamo compiles for a function.
    elements=256,
    few_rows=((1, 40, "f32"),),
    backward_widths=(64,),
    gemm_shapes=((3, 5, 64),),
    compiler="eager",  # Inductor would need a C++ compiler here, and half a minute.
    rounds=3,
    ceilings=wb.Ceilings(100, 1000),
)


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """The command, with its cases in this process. `packed_run` has the usual workers."""
    monkeypatch.setattr(gpu, "_TIMEOUT_SECONDS", None)
    return on_the_cpu(monkeypatch, tmp_path)


def on_the_cpu(monkeypatch, tmp_path):
    monkeypatch.setattr(command, "_find_gpu", lambda: "cpu")
    monkeypatch.setattr(gpu, "Plan", lambda: TINY)
    return lambda *flags: main(["bench", "gpu", "--out", str(tmp_path / "run"), *flags])


def test_without_a_gpu(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["bench", "gpu", "--out", str(tmp_path / "run")]) == 2
    assert "no GPU" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def packed_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    with pytest.MonkeyPatch.context() as patch:
        assert on_the_cpu(patch, folder)("--pack", str(folder / "run.zip")) == 0
    return folder / "run.zip"


def test_the_whole_flow(bench, packed_run, tmp_path, capsys):
    parts = gpu_results.load_parts(packed_run)
    assert tuple(parts) == gpu_results.PARTS
    frame = pd.concat([results.frame for results in parts.values()])
    triton_rows = frame["variant"].isin(["ours", "scalar", "vector"])
    assert set(frame.loc[triton_rows, "status"]) == {"untimed"}
    assert set(frame.loc[~triton_rows, "status"]) == {"ok"}
    assert parts["vectors"].frame["load_bits"].tolist() == [16, 128]

    shutil.unpack_archive(packed_run, tmp_path / "run")
    assert bench("--only", "widths") == 0
    assert "10 not measured" in capsys.readouterr().out
    assert wb.load(tmp_path / "run" / "widths").samples.equals(parts["widths"].samples)


def test_a_slightly_wrong_kernel_fails_it(bench, monkeypatch, tmp_path):
    monkeypatch.setattr(gpu, "softmax", lambda x, **_: x.softmax(-1) * 1.00003)
    assert bench("--only", "correctness") == 1
    assert [each.name for each in (tmp_path / "run").iterdir()] == ["correctness"]
    frame = wb.load(tmp_path / "run" / "correctness").frame
    assert set(frame.loc[frame["dtype"] == "f32", "status"]) == {"wrong"}


@pytest.mark.slowest
def test_a_crash_costs_one_row(monkeypatch, tmp_path):
    def crashing(x, vector_bits, **_):
        return os.abort() if vector_bits == 128 else wb.softmax(x, backend="triton", vector_bits=16)

    monkeypatch.setattr(gpu, "softmax", crashing)
    assert on_the_cpu(monkeypatch, tmp_path)("--only", "vectors") == 1
    assert wb.load(tmp_path / "run" / "vectors").frame.status.tolist() == ["untimed", "crashed"]


@pytest.mark.parametrize("name", ["mine.txt", "absent/run.zip", "."])
def test_a_bad_place_to_pack_is_refused_first(bench, tmp_path, name):
    (tmp_path / "mine.txt").write_text("mine")
    assert bench("--pack", str(tmp_path / name)) == 2
    assert [each.name for each in tmp_path.iterdir()] == ["mine.txt"]


def test_each_case_is_packed_as_it_finishes(bench, monkeypatch, tmp_path):
    file, pack, cases = tmp_path / "run.zip", gpu_results.pack, []

    def counting(*arguments):
        pack(*arguments)
        cases.append(len(gpu_results.load_parts(file)["copy"].frame) // 2)

    monkeypatch.setattr(gpu_results, "pack", counting)
    assert bench("--only", "copy", "--pack", str(file)) == 0
    assert cases == [1, 2, 2]


def test_a_packed_run_goes_on_in_a_new_folder(bench, packed_run, tmp_path):
    file = shutil.copy(packed_run, tmp_path)
    assert bench("--only", "copy", "--pack", file) == 0
    before, after = gpu_results.load_parts(packed_run), gpu_results.load_parts(file)
    assert all(after[name].samples.equals(before[name].samples) for name in gpu_results.PARTS)


def test_packing_loses_no_other_run(bench, packed_run, tmp_path, capsys):
    file = shutil.copy(packed_run, tmp_path)
    assert bench("--only", "copy") == 0
    assert bench("--only", "copy", "--pack", file) == 2
    assert "holds cases of 'copy'" in capsys.readouterr().err
    assert (tmp_path / "run.zip").read_bytes() == packed_run.read_bytes()
    assert bench("--only", "copy", "--pack", file, "--overwrite") == 0
    assert tuple(gpu_results.load_parts(file)) == gpu_results.PARTS

    mine = shutil.make_archive(tmp_path / "mine", "zip", tmp_path, "run.zip")
    assert bench("--pack", mine) == 2
    assert "no part" in capsys.readouterr().err


def test_a_packed_file_that_was_cut_short(packed_run, tmp_path):
    (tmp_path / "cut.zip").write_bytes(packed_run.read_bytes()[:-100])
    with pytest.raises(ValueError, match="no whole file"):
        gpu_results.load_parts(tmp_path / "cut.zip")


def test_a_folder_in_use(bench, tmp_path, capsys):
    with store.locked(tmp_path / "run" / "correctness"):
        assert bench() == 2
    assert "Another run" in capsys.readouterr().err


def test_a_file_is_no_folder(bench, tmp_path):
    (tmp_path / "run").write_text("mine")
    assert bench() == 2
    assert (tmp_path / "run").read_text() == "mine"


@pytest.fixture
def invented_run(tmp_path):
    """Made-up timings of 1 GB, in seconds, with no correctness or GEMM part."""
    seconds = {  # ours, torch, torch.compile
        256: (2.0, 3.0, 3.0),
        1024: (1.2, 3.0, 3.0),
        4096: (1.05, 3.0, 1.0),
        32768: (1.05, 3.0, 1.05),
        50257: (1.2, 3.0, 3.0),
        65536: (1.2, 3.0, 3.0),
    }
    timings = {
        "copy": [("bf16", 1, "copy", 2.0), ("bf16", 1, "elementwise", 1.0)],
        "vectors": [("bf16", 8192, "scalar", 1.1), ("bf16", 8192, "vector", 1.0)],
        "widths": [
            ("bf16", cols, variant, time)
            for cols, times in seconds.items()
            for variant, time in zip(("ours", "torch", "torch.compile"), times, strict=True)
        ],
    }
    for name, rows in timings.items():
        frame = pd.DataFrame(rows * 20, columns=["dtype", "cols", "variant", "seconds"])
        options = {"bytes": 1e9, "flops": 1e9, "ceilings": wb.Ceilings(1.1, 50, name="Invented")}
        wb.Results.from_frame(frame, name=name, paired=True, **options).save(tmp_path / name)
    return tmp_path


def test_targets(invented_run):
    parts = gpu_results.load_parts(invented_run)
    table = gpu_results.targets(parts)
    assert table["target"].tolist() == ["met", "missed", "missed", "met", "missed", "met"]
    assert "Missed: bf16 at 1,024, bf16 at 4,096, bf16 at 50,257." in gpu_results.describe_targets(
        table
    )
    del parts["copy"]
    assert "met" not in set(gpu_results.targets(parts)["target"])


def test_the_notebook_charts_an_unfinished_run(invented_run):
    out = invented_run / "report"
    assert (
        main(["report", "gpu_results", "-p", "folder", str(invented_run), "--out", str(out)]) == 0
    )
    page = (out / "index.html").read_text()
    assert page.count("data:image/") >= 3
    assert "<strong>unfinished</strong>, and lacks <code>correctness</code>" in page


def test_the_answer_has_the_figures_of_its_charts(invented_run):
    parts = gpu_results.load_parts(invented_run)
    assert gpu_results.answer(parts) == (
        "On the Invented, **all 22 results pass their check**; the run is **unfinished**, and "
        "lacks `correctness`, `few_rows`, `backward`, `gemm`. The softmax with 128-bit loads runs "
        "at **1.10×** the speed of the one with scalar loads. On rows of 256 to 65,536 elements, "
        "our softmax reaches **50% to 95%** of a copy's bandwidth, and runs at **1.50× to 2.86×** "
        "the speed of `torch.softmax`."
    )
    labels = {text.get_text() for text in gpu_results.plot_widths(parts, "bf16").texts}
    plt.close("all")
    assert {"50%", "95%"} <= labels


def test_the_answer_claims_only_what_was_measured(invented_run):
    parts = gpu_results.load_parts(invented_run)
    header, rows = parts["widths"]._header, parts["widths"]._rows
    rows[0].verdict, rows[0].samples = Verdict(Status.WRONG), []
    parts["widths"] = wb.Results(header, rows, planned=["a case that never ran"])
    answer = gpu_results.answer(parts)
    assert '**1 of 22 results failed their check**: "ours" (widths: wrong in 1 of 6)' in answer
    assert "`widths` (1 of its cases)" in answer
    assert gpu_results.targets(parts)["target"][0] == "wrong"
    assert [len(each.frame) for each in gpu_results.failed_rows(parts)] == [1]
    assert "rows of 1,024 to 65,536 elements, our softmax reaches **83% to 95%**" in answer

    copies = parts["copy"].frame[["dtype", "variant", "seconds", "bytes"]]
    parts["copy"] = wb.Results.from_frame(copies, machine="Another card")
    assert "%" not in gpu_results.answer(parts)
    assert gpu_results.answer({"copy": parts["copy"]}).count("not timed") == 2


def test_an_empty_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match="bench gpu"):
        gpu_results.load_parts(tmp_path)


@pytest.mark.slowest
def test_the_notebook_on_rows_as_a_gpu_leaves_them(packed_run, tmp_path):
    """A whole run of the command, with a GPU's machine, timer and flags put on its rows."""
    ceilings = wb.Ceilings(
        {"L2": 5000, "DRAM": 3000}, {"f32": 6e4, "bf16": 8e5}, capacity_bytes={"L2": 5e7}
    )
    card = Machine("Invented GPU", device="cuda:0", serial="0", ceilings=ceilings)
    for name, results in gpu_results.load_parts(packed_run).items():
        for place, row in enumerate(results._rows):
            row.machine, row.cache = card.id, "cold"
            row.samples, row.timer, row.host_seconds = [(2 + place % 3) * 1e-6] * 10, "graph", 2e-5
            row.target, row.counts = None, {}
            row.verdict = Verdict(error=row.verdict.error)
            row.flag(FlagKind.LAUNCH_BOUND, "launch-bound: the host needs as long as the device")
        if name == "gemm":
            results._rows[0].verdict, results._rows[0].samples = Verdict(Status.WRONG), []
        header = dataclasses.replace(results._header, machines={card.id: card})
        wb.Results(header, results._rows).save(tmp_path / "gpu" / name)
    gpu_results.pack(tmp_path / "gpu", tmp_path / "gpu.zip")
    out, folder = tmp_path / "report", str(tmp_path / "gpu.zip")
    assert main(["report", "gpu_results", "-p", "folder", folder, "--out", str(out)]) == 1
    page = html.unescape((out / "gpu_results.html").read_text())
    for words in (
        "On the Invented GPU, <strong>1 of ",
        "(the timing is in doubt)",
        ">graph<",
        "Flagged in its one case: launch-bound",
        'Variant "ours" is wrong',
    ):
        assert words in page
