"""Files from the writers' own libraries, held against those libraries' own decoding."""

from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoint_files import write_gguf, write_model
from workbench import mx

TORCHAO_ELEMENTS = {
    "mxfp4": torch.float4_e2m1fn_x2,
    "mxfp8_e4m3": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
    "mxfp6_e2m3": "fp6_e2m3",
    "mxfp6_e3m2": "fp6_e3m2",
}
NVFP4 = gguf.GGMLQuantizationType.NVFP4


def weights(*shape):
    """Each 16 elements have a size of their own, so that a misplaced scale shows."""
    random = torch.Generator().manual_seed(0)
    sizes = torch.randint(-4, 3, (*shape[:-1], shape[-1] // 16), generator=random).exp2()
    return torch.randn(shape, generator=random) * sizes.repeat_interleave(16, -1)


def assert_within_roundings(ours, theirs, count):
    """With a tensor scale, libraries multiply in their own order, in float32."""
    torch.testing.assert_close(ours.dequantize(), theirs, rtol=count * 2**-24, atol=0)


def torchao_tensor(x, format, is_swizzled=False, tensor_scale=None):
    pytest.importorskip("torchao", "0.18")
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    if format == "nvfp4":
        return NVFP4Tensor.to_nvfp4(x, 16, tensor_scale, is_swizzled_scales=is_swizzled)
    return MXTensor.to_mx(x, TORCHAO_ELEMENTS[format], 32, is_swizzled_scales=is_swizzled)


def torchao_file(tensor):
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

    return flatten_tensor_state_dict({"up.weight": tensor, "up.bias": torch.ones(3)})


# 32 rows are as many as a swizzled table has; 130 and 96 need padding; two experts of 100 rows
# share a tile, and those of 128 do not.
@pytest.mark.parametrize("shape", [(32, 128), (130, 96), (2, 100, 64), (2, 128, 64)])
@pytest.mark.parametrize("is_swizzled", [False, True])
@pytest.mark.parametrize("format", [*TORCHAO_ELEMENTS, "nvfp4"])
def test_torchao(tmp_path, format, is_swizzled, shape):
    x = weights(*shape)
    tensors, metadata = torchao_file(torchao_tensor(x, format, is_swizzled))
    write_model(tmp_path, tensors, metadata=metadata)
    expected = torchao_tensor(x.flatten(0, -2), format).dequantize(torch.float32).reshape(shape)
    listed = mx.contents(tmp_path).to_numpy().tolist()
    assert listed[1:] == [["up.weight", format.upper(), shape, "torchao", ""]]
    for name in ("up", "up.weight", "up._weight_qdata", "up._weight_scale"):
        assert torch.equal(mx.load(tmp_path, name).dequantize(), expected)
    if len(shape) == 3:
        assert torch.equal(mx.load(tmp_path, "up", expert=-1).dequantize(), expected[-1])


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8_e4m3", "mxfp6_e2m3", "nvfp4"])
def test_torchaos_swizzled_scales_without_its_metadata_are_refused(tmp_path, format):
    write_model(tmp_path, torchao_file(torchao_tensor(weights(32, 128), format, True))[0])
    with pytest.raises(ValueError, match="unswizzle_scales"):
        mx.load(tmp_path, "up", format=format)


@pytest.mark.parametrize("is_swizzled", [False, True])
@pytest.mark.parametrize("format", ["mxfp8_e4m3", "nvfp4"])
def test_torchaos_transposed_tensors_are_refused(tmp_path, format, is_swizzled):
    tensors, metadata = torchao_file(torchao_tensor(weights(256, 256), format, is_swizzled).t())
    with pytest.raises(ValueError, match="not a scale for each block"):
        mx.load(write_model(tmp_path, tensors, metadata=metadata), "up")


@pytest.mark.parametrize("experts", [(), (3,)])
def test_torchaos_tensor_scale(tmp_path, experts):
    x = weights(*experts, 8, 64)
    scale = x.abs().amax((-2, -1), keepdim=bool(experts)) / 2688
    theirs = torchao_tensor(x, "nvfp4", tensor_scale=scale)
    tensors, metadata = torchao_file(theirs)
    ours = mx.load(write_model(tmp_path, tensors, metadata=metadata), "up")
    assert torch.equal(ours.tensor_scale, scale)
    assert_within_roundings(ours, theirs.dequantize(torch.float32), 3)

    mx.save(tmp_path / "model.safetensors", {"up": theirs})
    assert torch.equal(mx.load(tmp_path, "up").dequantize(), ours.dequantize())
    del tensors["up._weight_per_tensor_scale"]
    with pytest.raises(ValueError, match=r"per_tensor_scale', is missing"):
        mx.load(write_model(tmp_path, tensors, metadata=metadata), "up")


@pytest.mark.parametrize("endianess", list(gguf.GGUFEndian))
@pytest.mark.parametrize("scale", [None, [0.3], [0.3, 5, 7]])
def test_gguf_nvfp4_with_every_scale_byte(tmp_path, scale, endianess):
    blocks = np.random.default_rng(0).integers(0, 256, (3, 11, 2, 36), np.uint8)
    blocks[..., :4] = (np.arange(264) % 255).reshape(3, 11, 2, 4)
    stored = blocks.reshape(3, 11, 72)
    tensors = {"ffn.weight": (stored, NVFP4)}
    expected = torch.from_numpy(gguf.dequantize(stored, NVFP4))
    if scale:
        tensors["ffn.scale"] = np.array(scale, np.float32), None
        expected *= torch.tensor(scale)[:, None, None]
    path = write_gguf(tmp_path / "m.gguf", tensors, endianess=endianess)
    listed = mx.contents(path).to_numpy().tolist()
    assert listed == [["ffn.weight", "NVFP4", (3, 11, 128), "gguf", ""]]
    assert torch.equal(mx.load(path, "ffn").dequantize(), expected)
    assert torch.equal(mx.load(path, "ffn.weight", expert=1).dequantize(), expected[1])


def test_what_gguf_holds_and_we_cannot(tmp_path):
    tensors = {
        "a.weight": (np.full((2, 36), 255, np.uint8), NVFP4),
        "b.weight": (np.zeros((2, 18), np.uint8), gguf.GGMLQuantizationType.Q4_0),
        "c": (np.zeros((2, 18), np.uint8), gguf.GGMLQuantizationType.Q4_0),
    }
    path = write_gguf(tmp_path / "m.gguf", tensors)
    for name, message in {"a": "0xFF", "b": "Q4_0", "c": "Q4_0"}.items():
        with pytest.raises(ValueError, match=message) as error:
            mx.load(path, name)
        assert "quantize" not in str(error.value)
    with pytest.raises(ValueError, match="is nvfp4; leave format out"):
        mx.load(path, "a", format="mxfp4")


@pytest.fixture
def mlx():
    return pytest.importorskip("mlx.core")


def write_mlx(mlx, folder, **parts):
    mlx.save_safetensors(str(folder / "model.safetensors"), {f"up.{k}": parts[k] for k in parts})
    return folder


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "mxfp8_e4m3"])
def test_mlx(mlx, tmp_path, format):
    data, scales = mlx.quantize(mlx.array(weights(3, 8, 64).numpy()), mode=format[:5])
    expected = torch.tensor(
        mlx.dequantize(data, scales, mode=format[:5], dtype=mlx.float32).tolist()
    )
    write_mlx(mlx, tmp_path, weight=data, scales=scales)
    listed = mx.contents(tmp_path).to_numpy().tolist()
    assert listed == [["up.weight", format.upper(), (3, 8, 64), "mlx", ""]]
    assert torch.equal(mx.load(tmp_path, "up").dequantize(), expected)
    assert torch.equal(mx.load(tmp_path, "up", expert=2).dequantize(), expected[2])


def test_mlxs_global_scale_is_the_largest_magnitude(mlx, tmp_path):
    x = mlx.array(weights(8, 64).numpy())
    options = {"mode": "nvfp4", "global_scale": mlx.abs(x).max()}
    data, scales = mlx.quantize(x, **options)
    expected = torch.tensor(mlx.dequantize(data, scales, dtype=mlx.float32, **options).tolist())
    write_mlx(mlx, tmp_path, weight=data, scales=scales, global_scale=options["global_scale"])
    assert_within_roundings(mx.load(tmp_path, "up"), expected, 6)


def test_mlxs_integers_are_refused(mlx, tmp_path):
    data, scales, biases = mlx.quantize(mlx.array(weights(8, 64).numpy()), 32, 4)
    with pytest.raises(ValueError, match="is in no block format"):
        mx.load(write_mlx(mlx, tmp_path, weight=data, scales=scales, biases=biases), "up")


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "mxfp8_e4m3", "mxfp6_e2m3"])
def test_compressed_tensors(tmp_path, format):
    pytest.importorskip("compressed_tensors", "0.21")
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = torch.nn.ModuleDict({"up": torch.nn.Linear(64, 8, bias=False)})
    x = model.up.weight.data = weights(8, 64)
    preset = "MXFP4" if format == "mxfp6_e2m3" else format[:5].upper()  # FP6 has no preset.
    arguments = quantization.preset_name_to_scheme(preset, []).weights.model_dump()
    arguments["num_bits"] = int(format[4])
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=arguments)
    config = quantization.QuantizationConfig(config_groups={"all": scheme})
    quantization.apply_quantization_config(model, config)
    scale = generate_gparam(x.min(), x.max()) if format == "nvfp4" else None
    ends = x.unflatten(1, (-1, scheme.weights.group_size)).aminmax(dim=-1)
    scales, zeros = calculate_qparams(*ends, scheme.weights, global_scale=scale)
    model.up.weight_scale.data = scales
    if scale is not None:
        model.up.weight_global_scale.data = scale
    expected = fake_quantize(x, scales, zeros, scheme.weights, global_scale=scale)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    write_model(tmp_path, model.state_dict(), {})
    compressor.update_config(str(tmp_path))

    listed = mx.contents(tmp_path).to_numpy().tolist()
    assert listed == [["up.weight", format.upper(), (8, 64), "compressed-tensors", ""]]
    ours = mx.load(tmp_path, "up")
    assert_within_roundings(ours, expected, 0 if scale is None else 4)
    if scale is None:
        mx.save(tmp_path / "ours.safetensors", {"up": ours}, layout="compressed-tensors")
        stored = load_file(tmp_path / "ours.safetensors")
        torch.testing.assert_close(stored, dict(model.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("preset", "format", "block"),
    [
        ("FP8_BLOCK", "fp8_e4m3", (128, 128)),
        ("FP8_DYNAMIC", "fp8_e4m3", (1, -1)),
        ("FP8", "fp8_e4m3", (-1, -1)),
        ("W8A8", "int8", (1, -1)),
    ],
)
def test_compressed_tensors_float_scales(tmp_path, preset, format, block, dtype):
    pytest.importorskip("compressed_tensors", "0.21")
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from compressed_tensors.quantization.utils import calculate_qparams

    model = torch.nn.ModuleDict({"up": torch.nn.Linear(320, 200, bias=False, dtype=dtype)})
    x = model.up.weight.data = weights(200, 320).to(dtype)
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    arguments = scheme.weights
    config = quantization.QuantizationConfig(config_groups={"all": scheme})
    quantization.apply_quantization_config(model, config)
    tile = [size if side == -1 else side for size, side in zip(x.shape, block, strict=True)]
    amax = torch.nn.functional.max_pool2d(x.abs()[None], tile, ceil_mode=True)[0]
    amax = amax.reshape(model.up.weight_scale.shape)
    model.up.weight_scale.data = calculate_qparams(-amax, amax, arguments)[0]
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    theirs = {name: part for name, part in model.state_dict().items() if "weight" in name}
    write_model(tmp_path, theirs, {})
    compressor.update_config(str(tmp_path))

    listed = mx.contents(tmp_path).to_numpy().tolist()
    assert listed == [["up.weight", format.upper(), (200, 320), "compressed-tensors", ""]]
    ours = mx.load(tmp_path, "up")
    assert ours.block == block
    expected = dequantize(theirs["up.weight"], theirs["up.weight_scale"].float(), args=arguments)
    assert torch.equal(ours.dequantize(), expected)
    if dtype == torch.float32:
        again = mx.quantize(x, block, "compressed-tensors", format=format)
        mx.save(tmp_path / "ours.safetensors", {"up": again}, layout="compressed-tensors")
        torch.testing.assert_close(load_file(tmp_path / "ours.safetensors"), theirs, rtol=0, atol=0)


@pytest.mark.parametrize("scale_format", ["float", "ue8m0"])
def test_deepseeks_layout_as_transformers_writes_it(tmp_path, scale_format):
    transformers = pytest.importorskip("transformers", "5.27")
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config, x = transformers.FineGrainedFP8Config(scale_fmt=scale_format), weights(2, 256, 384)
    theirs = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({"up.weight": x})
    ours = mx.load(write_model(tmp_path, theirs, config.to_dict()), "up")
    listed = mx.contents(tmp_path).to_numpy().tolist()
    assert listed == [["up.weight", "FP8_E4M3", (2, 256, 384), "deepseek", ""]]
    scales = torch.kron(theirs["up.weight_scale_inv"].float(), torch.ones(1, 128, 128))
    assert torch.equal(ours.dequantize(), theirs["up.weight"].float() * scales)
    torch.testing.assert_close(ours.dequantize(), x, rtol=2**-4, atol=2**-14)
