"""The example kernels on emulated tensor cores, judged by `check`."""

import pytest
import torch

import workbench as wb
from workbench.studies import served_gemms as study

pytest.importorskip("triton")


@pytest.mark.parametrize("target", ["sm_90", "gfx950"])
def test_bf16_by_mxfp4_in_groups(target):
    a, b, ends = (
        torch.randn(45, 160).bfloat16(),
        wb.mx.quantize(torch.randn(3, 130, 160)),
        [0, 40, 45],
    )
    assert wb.mx.check(study.grouped(a, b, ends, target), a, b, offsets=ends)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8_e4m3"])
def test_block_scaled(format):
    a, b = (wb.mx.quantize(torch.randn(rows, 160) ** 3, format=format) for rows in (130, 40))
    assert wb.mx.check(study.block_scaled(a, b), a, b)


def test_fp8_by_tile_needs_its_cards_tolerance():
    x, b = (
        torch.randn(70, 320),
        wb.mx.quantize(torch.randn(130, 320), (128, 128), format="fp8_e4m3"),
    )
    a = study.quantized_rows(x)
    assert wb.mx.check_quantizer(a, x, scale_rule="vllm")
    output = study.tile_scaled(a, b)
    assert wb.mx.check(output, a, b, target="sm_90")
    assert 'target="sm_90"' in wb.mx.check(output, a, b).message


def test_a_quantizer_in_an_experiment_on_a_target():
    from workbench.kernels.gpu.served_gemm import launch_quantize_rows

    results = wb.Experiment(
        "quantizers",
        cases=[{"rows": 32, "k": 256, "format": "fp8_e4m3"}],
        inputs=wb.mx.revealing_values,
        variants={
            "right": launch_quantize_rows,
            "no floor": lambda x: launch_quantize_rows(x, 0.0),
        },
        check=wb.mx.check_quantizer,
        target="sm_90",
    ).run(rounds=3, ceilings=False, progress=False)
    assert results.frame.status.tolist() == ["untimed", "wrong"]
    assert "zero_block" in results.frame.message[1]


def test_each_planted_mistake_is_named():
    trials = study.trials(*study.shape_of("small"))
    assert [trial.report.cause for trial in trials] == [trial.mistake for trial in trials]
