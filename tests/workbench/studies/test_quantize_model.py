import sys
from types import SimpleNamespace

import gguf
import pytest
import torch

import workbench as wb
from workbench.cli.main import main
from workbench.studies import quantize_model as study


@pytest.fixture
def model(tmp_path):
    tensors = {
        "big.weight": torch.randn(96, 80).bfloat16(),
        study.LAYER: torch.randn(32, 64),
        "experts": wb.mx.quantize(torch.randn(2, 8, 64)),
        "norm": torch.ones(9000),
        "blank": torch.zeros(2, 2),
    }
    wb.mx.save(tmp_path / "model.safetensors", tensors)
    return str(tmp_path / "model.safetensors"), tensors


@pytest.mark.slowest
def test_the_notebook_runs_on_a_users_file(model, tmp_path):
    out = tmp_path / "report"
    flags = ["-p", "size", "small", "-p", "path", model[0], "--out", str(out)]
    assert main(["report", "quantize_model", *flags]) == 0
    page = (out / "quantize_model.html").read_text()
    assert "BF16, N = 96, K = 80" in page
    assert "loses least" in page
    assert wb.load(out / "results" / "quantize_model" / "speed").ok


def test_the_default_layer_is_downloaded_and_turned(model, monkeypatch):
    files = {(study.MODEL, "model.safetensors"): model[0]}
    hub = SimpleNamespace(hf_hub_download=lambda *wanted: files[wanted])
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    assert torch.equal(study.read_weights()[1], model[1][study.LAYER].T)


def test_weights_that_are_mxfp4_survive_requantizing(model):
    weights = study.read_weights(model[0], "experts")[1]
    assert torch.equal(weights, model[1]["experts"][0].dequantize())
    frame = study.losses(weights, "small").query("block == 32")
    assert frame[frame.relative_error > 0].rule.tolist() == ["ceil"], "which rescales a 6"


def test_bfloat16_weights_in_gguf(tmp_path):
    weights, writer = torch.randn(4, 32).bfloat16(), gguf.GGUFWriter(tmp_path / "m.gguf", "test")
    kind = gguf.GGMLQuantizationType.BF16
    writer.add_tensor("w", weights.view(torch.uint8).numpy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert torch.equal(study.read_weights(str(tmp_path))[1], weights.float())


def test_each_mantissa_bit_about_halves_the_error():
    frame = study.format_losses(torch.randn(64, 200)).groupby("format")[["bits", "relative_error"]]
    bits, errors = frame.min().bits, frame.min().relative_error
    assert bits[["mxfp4", "nvfp4", "mxfp6_e2m3", "mxfp8_e5m2"]].tolist() == [4.25, 4.5, 6.25, 8.25]
    assert errors["mxfp8_e5m2"] / errors["mxfp8_e4m3"] == pytest.approx(2, abs=0.1)
    assert errors["nvfp4"] < errors["mxfp4"]


def test_losses_of_a_known_row():
    frame = study.losses(torch.tensor([[6.5, 0.5]]), "small").query("block == 32")
    assert frame.clipped_share.tolist() == [0.5, 0.5, 0, 0]
    errors = [0.5, 0.5, 0.5**0.5, 0.5**0.5]
    assert frame.relative_error.tolist() == pytest.approx([each / 42.5**0.5 for each in errors])


@pytest.mark.parametrize(
    ("name", "message"),
    [("big.wieght", "did you mean 'big.weight'"), ("norm", "name a matrix"), ("blank", "zeros")],
)
def test_refusals(model, name, message):
    with pytest.raises(ValueError, match=message):
        study.read_weights(model[0], name)


def test_the_real_download(real_weights):
    description, weights = real_weights
    assert description.endswith("F32, N = 3072, K = 768")
    assert 0.1 < study.losses(weights, "small").relative_error.min() < 0.13
