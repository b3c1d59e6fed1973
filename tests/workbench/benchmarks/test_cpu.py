"""The CPU benchmarks' whole flow, at a tiny size. No time is asserted."""

import sys
from types import SimpleNamespace

import pytest

import workbench as wb
from workbench.benchmarks import ceilings, softmax
from workbench.benchmarks.gemm import checking
from workbench.benchmarks.gemm.formats import working_bytes
from workbench.benchmarks.softmax import experiments, inputs
from workbench.cli.main import main
from workbench.studies.mx_check import PLANTED


def test_softmax(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(softmax, "first_softmax_seconds", lambda repeats: (2.0, 1.0))
    assert main(["bench", "softmax", "--quick", "--out", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert "over torch: geometric mean" in printed
    assert "GPT-2's logits were NOT MEASURED" in printed
    assert set(wb.load(tmp_path / "grid").frame.variant) > {"torch", "ours", "onnx", "copy"}
    assert main(["bench", "softmax", "--quick", "--out", str(tmp_path)]) == 2
    assert "not empty" in capsys.readouterr().err


@pytest.mark.slowest
def test_gemm(capsys):
    assert main(["bench", "gemm", "--quick"]) == 0
    assert "over the faster BLAS" in capsys.readouterr().out


@pytest.mark.parametrize(("rate", "status"), [(1e9, 0), (1e-9, 1)])
def test_ceilings_fails_when_a_library_beats_one(rate, status, monkeypatch):
    stated = wb.Ceilings(rate, dict.fromkeys(["f32", "f64", "int8"], rate))
    monkeypatch.setattr(ceilings, "measured_ceilings", lambda refresh: stated)
    monkeypatch.setattr(ceilings, "probe_working_sets", lambda _: {"DRAM": 4096})
    assert main(["bench", "ceilings", "--quick"]) == status


def test_check_cost_times_both_on_exact_and_on_rounded_sums():
    frame = checking.check_cost(256).run(ceilings=False, rounds=3).frame
    assert frame.status.tolist() == ["ok"] * 4
    errors = frame[frame.variant == "check"].set_index("data").error
    assert errors["normal"] == 0 < errors["spread"]


def test_diagnosis_seconds_finds_each_cause():
    frame = checking.diagnosis_seconds(128)
    assert frame.cause.tolist() == frame.planted.tolist() == list(PLANTED)


@pytest.mark.skipif(sys.platform != "linux", reason="The peak is read from /proc.")
def test_a_mixed_product_needs_scratch_but_no_decoded_copy():
    """A copy in float64 would be 8 bytes an element. 0 would mean that the rise is hidden."""
    assert 0.02 < working_bytes([("bfloat16", "mxfp4")], [(1024, 1024, 2048)]) < 4


def test_no_copy_is_taken_for_a_softmax(monkeypatch):
    def statuses():
        cases = softmax.study.cases([(16, 200)], ["f32"])
        forward = experiments.forward("grid", cases, with_copies=True)
        frames = (each.run(rounds=3, ceilings=False).frame for each in (forward, backward(cases)))
        return [frame[frame.status == "wrong"].variant.tolist() for frame in frames]

    backward = experiments.with_backward
    assert statuses() == [[], []]
    monkeypatch.setattr(experiments.peers, "ours", lambda x, dim, out: out.copy_(x))
    monkeypatch.setattr(experiments, "softmax", lambda x: x.clone())
    assert statuses() == [["ours"], ["ours"]]


def test_a_hub_that_cannot_be_reached_is_named(monkeypatch):
    def refuse(name):
        raise OSError("no route")

    loader = SimpleNamespace(from_pretrained=refuse)
    library = SimpleNamespace(AutoTokenizer=loader, AutoModelForCausalLM=loader)
    monkeypatch.setitem(sys.modules, "transformers", library)
    assert "could not be reached (no route)" in inputs.without_logits()
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install transformers" in inputs.without_logits()
