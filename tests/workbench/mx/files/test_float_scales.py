"""Checkpoints of fp8 and int8 under float scales. test_writers.py has the libraries' own."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.block_oracle import FLOAT_SCALED, any_finite, values_of
from tests.checkpoint_files import write_model
from workbench import mx

E4M3 = torch.float8_e4m3fn
DEEPSEEK = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
WEIGHT = torch.randn(200, 300).to(E4M3)


def assert_same(loaded, saved):
    assert (loaded.format, loaded.block) == (saved.format, saved.block)
    assert torch.equal(loaded.data, saved.data)
    assert torch.equal(loaded.scales, saved.scales)


@pytest.mark.parametrize("layout", [None, "deepseek", "compressed-tensors", "quark", "torch"])
@pytest.mark.parametrize("format", FLOAT_SCALED)
def test_any_block_comes_back_bit_for_bit(tmp_path, format, layout):
    blocks = [(128, 128), (1, 128), (1, -1), (-1, -1), (-1, 1), (3, 7)]
    experts = {f"e{at}": any_finite(format, (2, 10, 150), 8, x) for at, x in enumerate(blocks)}
    tensors = experts | {f"{name}.weight1": each[1] for name, each in experts.items()}
    tensors |= {"row": experts["e1"][0, 0], "none": experts["e0"][0, :0]}
    mx.save(tmp_path / "model.safetensors", tensors, layout=layout)
    assert mx.contents(tmp_path).dtype.tolist() == [format.upper()] * len(tensors)
    for name, tensor in tensors.items():
        assert_same(mx.load(tmp_path, name), tensor)
    for name, tensor in experts.items():
        assert_same(mx.load(tmp_path, name, expert=1), tensor[1])


def test_the_default_layouts_are_the_common_ones(tmp_path):
    blocks = {"tile": (128, 128), "row": (1, -1), "whole": (-1, -1)}
    tensors = {name: any_finite("fp8_e4m3", (200, 300), 8, x) for name, x in blocks.items()}
    mx.save(tmp_path / "m.safetensors", tensors)
    stored = load_file(tmp_path / "m.safetensors")
    assert {name: x.shape for name, x in stored.items() if x.dtype != E4M3} == {
        "tile.weight_scale_inv": (2, 3),
        "row.weight_scale": (200, 1),
        "whole.weight_scale": (1,),
    }


@pytest.mark.parametrize("config", [None, DEEPSEEK])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("weight_scale_inv", torch.float32),
        ("weight_scale_inv", torch.bfloat16),
        ("scale", torch.float32),
        ("scale", torch.float8_e8m0fnu),
    ],
)
def test_deepseeks_scales_multiply_partial_tiles_too(tmp_path, name, dtype, config):
    scales = torch.arange(-3.0, 3).exp2().reshape(2, 3)
    write_model(tmp_path, {"up.weight": WEIGHT, f"up.{name}": scales.to(dtype)}, config)
    listed = mx.contents(tmp_path).to_numpy().tolist()
    assert listed == [["up.weight", "FP8_E4M3", (200, 300), "deepseek", ""]]
    loaded = mx.load(tmp_path, "up")
    assert loaded.block == (128, 128)
    expected = WEIGHT.double() * torch.kron(scales, torch.ones(128, 128))[:200, :300]
    assert torch.equal(values_of(loaded), expected)


@pytest.mark.parametrize(
    ("shape", "block"),
    [((), (-1, -1)), ((1,), (-1, -1)), ((200,), (1, -1)), ((200, 3), (1, 128)), ((4, 5), (64, 64))],
)
def test_the_shape_tells_a_usual_block(tmp_path, shape, block):
    write_model(tmp_path, {"up.weight": WEIGHT, "up.weight_scale": torch.rand(shape)})
    assert mx.load(tmp_path, "up").block == block


def test_the_config_tells_any_other(tmp_path):
    tensors = {"up.weight": WEIGHT, "up.weight_scale_inv": torch.rand(2, 3)}
    write_model(tmp_path, tensors, DEEPSEEK | {"weight_block_size": [100, 100]})
    assert mx.load(tmp_path, "up").block == (100, 100)


@pytest.mark.parametrize("config", [None, DEEPSEEK])
@pytest.mark.parametrize("shape", [(3, 2), (1, 2), (2, 4), (3,), (1, 200), (2, 3, 1)])
def test_a_table_that_fits_no_block_is_refused_with_both_shapes(tmp_path, shape, config):
    write_model(tmp_path, {"up.weight": WEIGHT, "up.weight_scale_inv": torch.rand(shape)}, config)
    with pytest.raises(ValueError, match="fits no block") as error:
        mx.load(tmp_path, "up")
    assert "(200, 300)" in str(error.value)
    assert str(shape) in str(error.value)
    assert "fits no block" in mx.contents(tmp_path).note[0]


def test_a_table_must_fit_the_block_of_the_config(tmp_path):
    write_model(tmp_path, {"up.weight": WEIGHT, "up.weight_scale_inv": torch.rand(4, 5)}, DEEPSEEK)
    with pytest.raises(ValueError, match=r"\(128, 128\) needs \(2, 3\)"):
        mx.load(tmp_path, "up")


def test_bytes_that_may_be_packed_int4_need_a_word(tmp_path):
    tensors = {"up.weight": WEIGHT.view(torch.int8), "up.weight_scale_inv": torch.rand(200, 3)}
    write_model(tmp_path, tensors, {"quant_method": "w4afp8", "weight_block_size": [128, 128]})
    with pytest.raises(ValueError, match='format="int8"'):
        mx.load(tmp_path, "up")
    assert mx.load(tmp_path, "up", format="int8").block == (1, 128)
    with pytest.raises(ValueError, match="is int8; leave format out"):
        mx.load(tmp_path, "up", format="mxfp4")


def test_zero_points_and_nan_scales(tmp_path):
    tensors = {"up.weight": WEIGHT, "up.weight_scale": torch.full((1,), torch.nan)}
    with pytest.warns(UserWarning, match="1 of the 1 scales"):
        mx.load(write_model(tmp_path, tensors), "up")
    with pytest.raises(ValueError, match="is shifted"):
        mx.load(write_model(tmp_path, tensors | {"up.weight_zero_point": torch.ones(1)}), "up")


@pytest.mark.parametrize(
    ("other", "message"), [("weight_scale_inv", "has both"), ("weight_offset", "is shifted by")]
)
def test_a_companion_that_changes_the_values_is_refused(tmp_path, other, message):
    tensors = {"l.weight_scale": torch.ones(1), f"l.{other}": torch.ones(1)}
    tensors["l.weight"] = WEIGHT.view(torch.int8)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        mx.load(tmp_path, "l.weight", format="int8")
