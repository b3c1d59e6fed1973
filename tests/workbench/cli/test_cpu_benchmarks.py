"""The CPU benchmarks' whole flow, at a tiny size. No time is asserted."""

import argparse
import math

import pytest
import torch

import workbench as wb
from workbench.cli.bench import ceilings, softmax
from workbench.cli.bench.scorecard import Scorecard
from workbench.cli.main import main


def test_softmax(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(softmax, "first_softmax_seconds", lambda repeats: (2.0, 1.0))
    assert main(["bench", "softmax", "--quick", "--out", str(tmp_path)]) == 0
    assert "over torch: geometric mean" in capsys.readouterr().out
    assert set(wb.load(tmp_path / "grid").frame.variant) == {"torch", "ours", "onnx"}
    assert main(["bench", "softmax", "--quick", "--out", str(tmp_path)]) == 2
    assert "not empty" in capsys.readouterr().err


def test_gemm(capsys):
    assert main(["bench", "gemm", "--quick"]) == 0
    assert "over the faster BLAS" in capsys.readouterr().out


@pytest.mark.parametrize(("rate", "status"), [(1e9, 0), (1e-9, 1)])
def test_ceilings_fails_when_a_library_beats_one(rate, status, monkeypatch):
    stated = wb.Ceilings(rate, dict.fromkeys(["f32", "f64", "int8"], rate))
    monkeypatch.setattr(ceilings, "measured_ceilings", lambda refresh: stated)
    monkeypatch.setattr("workbench.studies.ceilings.probe_working_sets", lambda _: {"DRAM": 4096})
    assert main(["bench", "ceilings", "--quick"]) == status


def test_a_wrong_variant_fails_and_a_missed_target_is_named(capsys):
    card = Scorecard(argparse.Namespace(quick=False, out=None))
    variants = {"ours": torch.zeros_like}
    experiment = wb.Experiment(
        "x", cases=[{}], inputs=lambda: (torch.randn(9),), variants=variants, reference=torch.exp
    )
    results = card.run(experiment, "ours")
    card.at_least("high", 1, 2)
    card.at_most("low", 1, 2)
    card.at_most("absent", math.nan, 2)
    assert card.finish(results) == 1
    verdicts = [line.split("×")[-1].strip() for line in capsys.readouterr().out.splitlines()[-3:]]
    assert verdicts == ["MISSED", "met", "not measured"]
