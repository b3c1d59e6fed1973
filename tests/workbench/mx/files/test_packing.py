"""What `save` writes of each format, and that it comes back."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from workbench import mx
from workbench.formats.blocks import FORMATS, MICROSCALED


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def drawn(name, rows=(3, 4), k=64, block=None, gains=True):
    """Any bytes at all, NaN's too."""
    format, random = FORMATS[name], torch.Generator().manual_seed(0)
    element, block = format.element, block or format.block
    size = (*rows, k // element.per_byte)
    data = torch.randint(1 << element.bits * element.per_byte, size, generator=random).byte()
    scales = torch.randint(256, (*rows, k // block), generator=random).byte()
    gain = torch.rand(rows[:-1], generator=random) if gains and format.has_tensor_scale else None
    return mx.MXTensor(data, scales, block, format=format, tensor_scale=gain)


def assert_same(loaded, saved):
    assert (loaded.format, loaded.block, loaded.shape) == (saved.format, saved.block, saved.shape)
    for part in ("data", "scales", "tensor_scale"):
        torch.testing.assert_close(getattr(loaded, part), getattr(saved, part), rtol=0, atol=0)


@pytest.mark.parametrize("layout", [None, "quark", "torch"])
@pytest.mark.parametrize("format", MICROSCALED)
@pytest.mark.filterwarnings("ignore:.*are NaN")
def test_every_format_comes_back_bit_for_bit(path, format, layout):
    experts = drawn(format)
    tensors = {"experts": experts, "strided": experts[:, ::2], "row": experts[1, 2]}
    tensors |= {"a.weight": drawn(format, (5,)), "bare": drawn(format, gains=False)}
    tensors |= {"no_rows": drawn(format, (0,)), "no_k": drawn(format, k=0)}
    if layout != "quark":
        tensors |= {f"block{block}": drawn(format, block=block) for block in (2, 16, 64)}
    mx.save(path, tensors, layout=layout)
    assert mx.contents(path).dtype.tolist() == [format.upper()] * len(tensors)
    for name, tensor in tensors.items():
        assert_same(mx.load(path, name), tensor)
    assert_same(mx.load(path, "experts", expert=1), experts[1])


def test_the_default_layouts_are_the_common_ones(path):
    mx.save(path, {name: drawn(name) for name in ("mxfp4", "nvfp4", "mxfp8_e4m3", "mxfp6_e3m2")})
    assert {name: (each.dtype, each.shape) for name, each in load_file(path).items()} == {
        "mxfp4_blocks": (torch.uint8, (3, 4, 2, 16)),
        "mxfp4_scales": (torch.uint8, (3, 4, 2)),
        "nvfp4.weight": (torch.uint8, (3, 4, 32)),
        "nvfp4.weight_scale": (torch.float8_e4m3fn, (3, 4, 4)),
        "nvfp4.weight_scale_2": (torch.float32, (3,)),
        "mxfp8_e4m3.weight": (torch.float8_e4m3fn, (3, 4, 64)),
        "mxfp8_e4m3.weight_scale": (torch.uint8, (3, 4, 2)),
        "mxfp6_e3m2.weight": (torch.uint8, (3, 4, 48)),
        "mxfp6_e3m2.weight_scale": (torch.uint8, (3, 4, 2)),
    }


@pytest.mark.parametrize("layout", ["quark", "torch"])
def test_the_spare_bits_of_fp6_reach_no_neighbour(path, layout):
    clean = drawn("mxfp6_e2m3")
    dirty = mx.MXTensor(clean.data | 0xC0, clean.scales, format=clean.format)
    mx.save(path, {"w": dirty}, layout=layout)
    assert_same(mx.load(path, "w"), clean)


def test_a_file_of_ours_ignores_the_config_of_the_model_beside_it(path):
    config = {"global_quant_config": {"weight": {"dtype": "fp6_e2m3", "scale_format": "e8m0"}}}
    path.with_name("config.json").write_text(json.dumps({"quantization_config": config}))
    tensors = {name: drawn(name) for name in ("mxfp4", "mxfp6_e3m2")}
    mx.save(path, tensors, layout="quark")
    for name, tensor in tensors.items():
        assert_same(mx.load(path, name), tensor)


@pytest.mark.parametrize(
    ("tensor", "layout", "message"),
    [
        (drawn("nvfp4"), "gpt-oss", "holds only mxfp4"),
        (drawn("nvfp4"), "compressed-tensors", "bit for bit"),
        (drawn("mxfp6_e3m2"), "compressed-tensors", "does not have"),
        (drawn("nvfp4", block=32), "quark", "holds only 16; use torch"),
        (drawn("nvfp4"), "onnx", "is unknown"),
    ],
)
def test_a_layout_that_cannot_hold_a_tensor(path, tensor, layout, message):
    with pytest.raises(ValueError, match=message):
        mx.save(path, {"w": tensor}, layout=layout)
    assert not path.exists()


def test_what_would_come_back_as_something_else(path):
    bare = drawn("nvfp4", gains=False)
    own = mx.MXTensor(bare.data, bare.scales, format=replace(bare.format, name="mine"))
    with pytest.raises(ValueError, match="format of your own"):
        mx.save(path, {"w": own})
    for name in ("w.weight_scale_2", "w.weight_global_scale"):
        with pytest.raises(ValueError, match="is taken"):
            mx.save(path, {"w": bare, name: torch.ones(1)})
