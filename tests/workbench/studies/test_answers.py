"""The sentences that open a page follow from its results."""

import json

import matplotlib.pyplot as plt
import pytest

import workbench as wb
from tests.experiments import QUICK, doubling, made_up
from workbench.reporting import shipped
from workbench.studies import answers, mx_gemm


@pytest.mark.parametrize(("peak", "is_held_back"), [(1000, True), (300, False)])
def test_the_gemms_sentence_has_its_charts_baseline_and_doubts_a_slow_blas(
    monkeypatch, peak, is_held_back
):
    told = []
    monkeypatch.setattr(mx_gemm, "tell_report", lambda _, doubts: told.extend(doubts))
    seconds = {"fast": [1.0, 2.0], "torch f32": [8.0, 4.5], "NumPy f32": [4.0, 5.0]}
    results = made_up(seconds, noise=0, flops=1e12, ceilings=wb.Ceilings(50, peak))
    sentence = mx_gemm.blas_finding(results)
    assert "**2.50× to 4.00×** the speed of NumPy f32" in sentence
    labels = {text.get_text() for text in results.plot_speedup(mx_gemm.faster_blas(results)).texts}
    plt.close("all")
    assert {"2.50×", "4.00×"} <= {label.removesuffix(" ⚠") for label in labels}
    assert ("25% of the f32 ceiling" in sentence, bool(told)) == (is_held_back, is_held_back)


def test_an_answer_names_a_variant_that_has_failed():
    variants = dict.fromkeys(("torch", "plain", "fast"), lambda x: x + x) | {"triton": abs}
    results = doubling(variants).run(**QUICK)
    assert '"triton" (doubling: wrong in 1 of 1)' in answers.what_failed(results)

    cells = json.loads(shipped.notebooks()["own_kernel"].read_text("utf-8"))["cells"]
    (cell,) = [each for each in cells if "answer" in each["metadata"].get("tags", [])]
    shown = []
    results._frame[["rows", "cols"]] = 8
    exec("".join(cell["source"]), {"results": results, "display": shown.append, "Markdown": str})
    assert shown[0].startswith('Variant "triton" is wrong')
