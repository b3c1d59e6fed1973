"""Each writer's names and dtypes, and the tensors that only look like them."""

import json
import warnings

import pytest
import torch
from safetensors.torch import save_file

from tests.checkpoint_files import write_model
from workbench import mx

E8M0, E4M3, E5M2 = torch.float8_e8m0fnu, torch.float8_e4m3fn, torch.float8_e5m2
F4, I8 = torch.float4_e2m1fn_x2, torch.int8
BYTES = torch.arange(3 * 4 * 64).mul(37).remainder(251).byte().reshape(3, 4, 64)
FP4, FP6 = BYTES[..., :32].contiguous(), BYTES[..., :48].contiguous()
SIXTEENS = torch.arange(40, 88, dtype=torch.uint8).reshape(3, 4, 4)
SCALES = torch.arange(115, 139, dtype=torch.uint8).reshape(3, 4, 2)
GAINS = torch.tensor([0.5, 4, 32])
NVFP4 = {"weight": FP4, "weight_scale": SIXTEENS.view(E4M3)}
PARTS = {"mxfp4": (FP4, SCALES), "nvfp4": (FP4, SIXTEENS)}


def written(folder, parts, quantization=None, metadata=None):
    tensors = {f"mlp.up.{name}": tensor for name, tensor in parts.items()}
    return write_model(folder, tensors, quantization, metadata)


def quark_entry(dtype, scale="e8m0"):
    return {"weight": {"dtype": dtype, "group_size": 32, "scale_format": scale}}


def quark(dtype, scale="e8m0", **others):
    return {"quant_method": "quark", "global_quant_config": quark_entry(dtype, scale), **others}


def refusal(path, **options):
    """`load` and `contents` give the same reason, which never advises encoding packed bytes."""
    with pytest.raises(ValueError, match=r"mlp\.up|config\.json") as error:
        mx.load(path, "mlp.up", **options)
    message = str(error.value).removeprefix(f"{path}: ")
    assert options or message in mx.contents(path).note.tolist()
    assert "wb.mx.quantize" not in message
    return message


@pytest.mark.parametrize(
    ("layout", "format", "parts"),
    [
        ("deepseek", "mxfp4", {"weight": FP4.view(I8), "scale": SCALES.view(E8M0)}),
        ("deepseek", "mxfp4", {"weight": FP4.view(I8), "weight_scale_inv": SCALES}),
        ("deepseek", "mxfp4", {"weight": FP4.view(I8), "weight_scale_inv": SCALES.view(E8M0)}),
        ("deepseek", "mxfp8_e4m3", {"weight": BYTES.view(E4M3), "weight_scale_inv": SCALES}),
        ("mlx", "mxfp4", {"weight": FP4.view(torch.uint32), "scales": SCALES}),
        ("mlx", "nvfp4", {"weight": FP4.view(torch.uint32), "scales": SIXTEENS}),
        ("mlx", "mxfp8_e4m3", {"weight": BYTES.view(torch.uint32), "scales": SCALES}),
        ("torchao", "mxfp4", {"_weight_qdata": FP4, "_weight_scale": SCALES.view(E8M0)}),
        ("torchao", "nvfp4", {"_weight_qdata": FP4, "_weight_scale": SIXTEENS.view(E4M3)}),
        ("quark", "mxfp8_e4m3", {"weight": BYTES.view(E4M3), "weight_scale": SCALES}),
        ("quark", "mxfp8_e5m2", {"weight": BYTES.view(E5M2), "weight_scale": SCALES}),
    ],
)
def test_dtypes_and_shapes_tell(tmp_path, layout, format, parts):
    data, scales = PARTS.get(format, (BYTES, SCALES))
    listed = mx.contents(written(tmp_path, parts)).to_numpy().tolist()
    assert listed == [["mlp.up.weight", format.upper(), (3, 4, 64), layout, ""]]
    for name in ("mlp.up", "mlp.up.weight", *(f"mlp.up.{each}" for each in parts)):
        tensor = mx.load(tmp_path, name, expert=1)
        assert (tensor.format.name, tensor.tensor_scale) == (format, None)
        assert torch.equal(tensor.data, data[1])
        assert torch.equal(tensor.scales, scales[1])
    assert mx.load(tmp_path, "mlp.up", format=format).shape == (3, 4, 64)
    assert f"is {format}; leave format out" in refusal(tmp_path, format="mxfp6_e2m3")


@pytest.mark.parametrize("shape", [(3,), (3, 1), (3, 1, 1)])
@pytest.mark.parametrize(
    ("parts", "name", "stored"),
    [
        (NVFP4, "weight_scale_2", GAINS),
        (NVFP4, "weight_scale_2", GAINS.bfloat16()),
        (
            {"weight_packed": FP4, "weight_scale": NVFP4["weight_scale"]},
            "weight_global_scale",
            1 / GAINS,
        ),
        ({"weight": FP4.view(torch.uint32), "scales": SIXTEENS}, "global_scale", 2688 * GAINS),
    ],
)
def test_every_tensor_scale_comes_to_multiply(tmp_path, parts, name, stored, shape):
    written(tmp_path, {**parts, name: stored.reshape(shape), "input_scale": torch.tensor(9.0)})
    assert mx.contents(tmp_path).dtype.tolist() == ["F32", "NVFP4"]
    assert torch.equal(mx.load(tmp_path, f"mlp.up.{name}").tensor_scale.flatten(), GAINS)
    assert mx.load(tmp_path, "mlp.up", expert=-1).tensor_scale.tolist() == 32
    written(tmp_path, {**parts, name: stored[1:2]})
    assert mx.load(tmp_path, "mlp.up", expert=2).tensor_scale.tolist() == 4


def test_blocks_under_another_name_for_their_scales(tmp_path):
    path = written(tmp_path, {"w_blocks": FP4.view(3, 4, 2, 16), "w_blocks_scale": SCALES})
    tensor = mx.load(path, "mlp.up.w")
    assert torch.equal(tensor.dequantize(), mx.MXTensor(FP4, SCALES).dequantize())


@pytest.mark.filterwarnings("ignore:.*are NaN")
def test_modelopts_transposed_experts_and_its_blocks_of_32(tmp_path):
    parts = {"up": FP4.mT, "up_weight_scale": SIXTEENS.view(E4M3).mT, "up_weight_scale_2": GAINS}
    expected = mx.MXTensor(FP4, SIXTEENS, format="nvfp4", tensor_scale=GAINS).dequantize()
    assert torch.equal(mx.load(write_model(tmp_path, parts), "up").dequantize(), expected)
    assert torch.equal(mx.load(tmp_path, "up", expert=1).dequantize(), expected[1])
    written(tmp_path, {"weight": FP4, "weight_scale": SCALES.view(E4M3), "weight_scale_2": GAINS})
    tensor = mx.load(tmp_path, "mlp.up")
    assert (tensor.format.name, tensor.block, tensor.shape) == ("nvfp4", 32, (3, 4, 64))


def test_modelopts_mx_experts_are_not_transposed(tmp_path):
    write_model(tmp_path, {"up": FP4, "up_weight_scale": SCALES})
    assert torch.equal(mx.load(tmp_path, "up", expert=1).data, FP4[1])


def test_a_tensor_scale_in_another_shard_is_not_dropped(tmp_path):
    written(tmp_path, NVFP4)
    save_file({"mlp.up.weight_scale_2": GAINS}, tmp_path / "other.safetensors")
    assert "pass the folder" in refusal(tmp_path / "model.safetensors", format="nvfp4")
    assert torch.equal(mx.load(tmp_path, "mlp.up").tensor_scale.flatten(), GAINS)

    written(tmp_path, {"weight": FP4.view(torch.uint32), "scales": SIXTEENS})
    config = {"quantization": {"mode": "nvfp4", "mlp.up": {"global_scale": True}}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "'mlp.up.global_scale', is missing" in refusal(tmp_path / "model.safetensors")


def test_quarks_nvfp4_of_one_stage_has_no_tensor_scale(tmp_path):
    assert mx.load(written(tmp_path, NVFP4, quark("fp4", "e4m3")), "mlp.up").tensor_scale is None
    assert "is missing" in refusal(written(tmp_path, NVFP4, quark("fp4")))


@pytest.mark.parametrize(
    ("config", "format"),
    [
        (quark("fp6_e2m3"), "mxfp6_e2m3"),
        (quark("fp6_e3m2"), "mxfp6_e3m2"),
        (quark("fp6_e2m3", layer_quant_config={"*.up": quark_entry("fp6_e3m2")}), "mxfp6_e3m2"),
        (quark("fp6_e2m3", layer_quant_config={"*down": quark_entry("fp6_e3m2")}), "mxfp6_e2m3"),
        (
            quark(
                "fp4",
                layer_quant_config={
                    "*": quark_entry("fp6_e2m3"),
                    "mlp.up": quark_entry("fp6_e3m2"),
                },
            ),
            "mxfp6_e3m2",
        ),
        (
            quark("fp8_e4m3", layer_type_quant_config={"Linear": quark_entry("fp6_e3m2")}),
            "mxfp6_e3m2",
        ),
        ({"quant_method": "compressed-tensors", "format": "mxfp6-pack-quantized"}, "mxfp6_e2m3"),
    ],
)
def test_the_config_tells_the_kind_of_fp6(tmp_path, config, format):
    written(tmp_path, {"weight": FP6, "weight_scale": SCALES}, config)
    tensor = mx.load(tmp_path / "model.safetensors", "mlp.up")
    assert (tensor.format.name, mx.contents(tmp_path).dtype[0]) == (format, format.upper())
    row = int.from_bytes(bytes(FP6[2, 1].tolist()), "little")
    assert tensor.data[2, 1].tolist() == [row >> 6 * at & 63 for at in range(64)]
    other = "mxfp6_e2m3" if format == "mxfp6_e3m2" else "mxfp6_e3m2"
    assert f"is {format}" in refusal(tmp_path, format=other)


@pytest.mark.parametrize(
    ("parts", "config", "format"),
    [
        ({"weight": FP6, "weight_scale": SCALES}, None, "mxfp6_e3m2"),
        ({"weight_packed": FP6, "weight_scale": SCALES}, None, "mxfp6_e2m3"),
        ({"_weight_qdata": BYTES & 63, "_weight_scale": SCALES.view(E8M0)}, None, "mxfp6_e3m2"),
        ({"weight": BYTES, "weight_scale": SCALES}, {}, "mxfp8_e5m2"),
        ({"weight": FP4, "weight_scale": SIXTEENS, "weight_scale_2": GAINS}, None, "nvfp4"),
        ({"weight": FP4.view(F4), "weight_scale": SIXTEENS}, None, "mxfp4"),
        (
            {"weight": FP6, "weight_scale": SCALES},
            quark("fp6_e2m3", layer_type_quant_config={"Embedding": quark_entry("fp6_e3m2")}),
            "mxfp6_e2m3",
        ),
    ],
)
def test_two_readings_ask_for_the_format(tmp_path, parts, config, format):
    assert f'format="{format}"' in refusal(written(tmp_path, parts, config))
    tensor = mx.load(tmp_path, "mlp.up", format=format)
    assert (tensor.format.name, tensor.shape) == (format, (3, 4, 64))


TWO_STAGES = [
    {"dtype": "fp4", "scale_format": "float32"},
    {"dtype": "fp8_e5m3", "is_scale_quant": True},
]


@pytest.mark.parametrize(
    "config",
    [
        quark("fp4", "e5m3"),
        quark("fp4", layer_quant_config={"mlp.*": quark_entry("fp4", "e5m3")}),
        {"global_quant_config": {"weight": TWO_STAGES}},
    ],
)
@pytest.mark.parametrize(("scales", "format"), [(SCALES, "mxfp4"), (SIXTEENS, "nvfp4")])
def test_e5m3_scales_are_refused_whatever_the_caller_says(tmp_path, config, scales, format):
    written(tmp_path, {"weight": FP4, "weight_scale": scales}, config)
    assert "fp4 with E5M3 scales" in refusal(tmp_path)
    assert "fp4 with E5M3 scales" in refusal(tmp_path / "model.safetensors", format=format)


def test_without_a_config_e5m3_scales_cannot_be_ruled_out(tmp_path):
    parts = {"weight": FP4, "weight_scale": SCALES}
    for config in (None, {}, {"quant_method": "quark", "global_quant_config": {"weight": None}}):
        assert "amdfp4_g32" in refusal(written(tmp_path, parts, config))
    with warnings.catch_warnings(action="error"):
        tensor = mx.load(tmp_path, "mlp.up", format="mxfp4")
        assert torch.equal(tensor.scales, SCALES)
        mx.save(tmp_path / "model.safetensors", {"mlp.up": tensor}, layout="quark")
        mx.load(tmp_path, "mlp.up")
        mx.load(written(tmp_path, {"weight_packed": FP4, "weight_scale": SCALES}), "mlp.up")
        for config in (quark("fp4"), {"quant_method": "modelopt"}, {"quant_method": "mxfp4"}):
            mx.load(written(tmp_path, parts, config), "mlp.up")


@pytest.mark.parametrize("is_mixed", [False, True])
def test_an_unknown_format_of_compressed_tensors_is_refused(tmp_path, is_mixed):
    def folder(name):
        config = {"quant_method": "compressed-tensors", "format": name}
        if is_mixed:
            config |= {"format": "mixed-precision", "config_groups": {"g": {"format": name}}}
        return written(tmp_path, {"weight_packed": FP4, "weight_scale": SCALES}, config)

    assert torch.equal(mx.load(folder("mxfp4-pack-quantized"), "mlp.up").data, FP4)
    assert "'mxfp4-shuffled', which is none that we know" in refusal(folder("mxfp4-shuffled"))
    assert torch.equal(mx.load(tmp_path, "mlp.up", format="mxfp4").data, FP4)


@pytest.mark.parametrize("block", [16, 64])
def test_quarks_other_blocks_are_named_as_the_cause(tmp_path, block):
    config = quark("fp4")
    config["global_quant_config"]["weight"]["group_size"] = block
    written(tmp_path, {"weight": FP4, "weight_scale": SIXTEENS[..., : 64 // block]}, config)
    assert f"is fp4 in blocks of {block}" in refusal(tmp_path)


def test_e5m3_scales_for_a_type_of_layer_or_in_a_text_config(tmp_path):
    by_type = quark("fp4", layer_type_quant_config={"Linear": quark_entry("fp4", "e5m3")})
    written(tmp_path, {"weight": FP4, "weight_scale": SCALES}, by_type)
    assert "by the type of its layer" in refusal(tmp_path)
    assert mx.load(tmp_path, "mlp.up", format="mxfp4").shape == (3, 4, 64)
    nested = {"text_config": {"quantization_config": quark("fp4", "e5m3")}}
    (tmp_path / "config.json").write_text(json.dumps(nested))
    assert "E5M3" in refusal(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(tmp_path, encoding):
    written(tmp_path, {"weight": FP6, "weight_scale": SCALES})
    text = json.dumps({"quantization_config": quark("fp6_e3m2")}, indent=1)
    (tmp_path / "config.json").write_text(text, encoding, newline="\r\n")
    assert mx.load(tmp_path, "mlp.up").format.name == "mxfp6_e3m2"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"quantization_config": ', "not valid JSON"),
        ("version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("[]", "not as its writer leaves it"),
        ('{"quantization_config": {"global_quant_config": 4}}', "not as its writer leaves it"),
        ('{"quantization_config": {"quant_method": "quark"}}', "not as its writer leaves it"),
        (json.dumps({"quantization_config": quark("fp6_e2m3")}), "its shapes do not fit"),
    ],
)
def test_a_bad_config_stops_only_the_tensors_that_need_it(tmp_path, text, message):
    tensors = {"mlp.up.weight": FP4, "mlp.up.weight_scale": SCALES}
    tensors |= {"a.weight_packed": FP4, "a.weight_scale": SCALES}
    tensors |= {"b.weight": BYTES.view(E4M3), "b.weight_scale": SCALES}
    (write_model(tmp_path, tensors) / "config.json").write_text(text)
    assert message in refusal(tmp_path)
    assert mx.contents(tmp_path).dtype.tolist()[:2] == ["MXFP4", "MXFP8_E4M3"]
    if "shapes" not in message:
        assert torch.equal(mx.load(tmp_path, "mlp.up", format="mxfp4").scales, SCALES)


TILED = torch.zeros(256, 384).to(E4M3)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"weight": FP4}, "'mlp.up.weight_scale', is missing"),
        ({"weight_packed": FP4}, "'mlp.up.weight_scale', is missing"),
        ({"_weight_qdata": FP4}, "'mlp.up._weight_scale', is missing"),
        ({"weight": FP4.view(torch.uint32)}, "'mlp.up.scales', is missing"),
        ({"weight": TILED}, "is missing"),
        ({"weight": FP4, "weight_scale": SCALES.float()}, "is F32, so"),
        ({"weight": TILED, "weight_scale_inv": torch.ones(2, 3).double()}, "is F64, so"),
        ({"weight": TILED, "scale": torch.ones(3, 2).to(E8M0)}, "not a scale for each block"),
        ({"weight": BYTES.view(I8), "scale": SCALES}, "not a scale for each block"),
        ({"_weight_qdata": FP6, "_weight_scale": SCALES}, "not a scale for each block"),
        ({"weight": FP4, "weight_scale": SCALES.flatten()}, "unswizzle_scales"),
        ({"weight": FP4, "weight_scale": torch.tensor(1).byte()}, "not a scale for each block"),
        ({"weight": FP4, "weight_scale": SIXTEENS.view(E8M0)}, "not a scale for each block"),
        ({"weight_packed": FP4.view(torch.int32), "weight_scale": SCALES}, "packed as I32"),
        ({"weight": BYTES.view(torch.float8_e4m3fnuz), "weight_scale": SCALES}, "E4M3FNUZ"),
        ({"weight": FP4, "weight_scale": SCALES, "weight_scale_2": GAINS}, "yet a tensor scale"),
        ({"weight_packed": FP4, "weight_scale": SCALES, "weight_g_idx": BYTES}, "weight_g_idx"),
        (NVFP4, "'mlp.up.weight_scale_2' or 'mlp.up.weight_global_scale', is missing"),
        ({**NVFP4, "weight_scale_2": GAINS, "weight_global_scale": GAINS}, "two tensor scales"),
        ({**NVFP4, "weight_scale_2": torch.ones(3, 2)}, "nor one for each matrix"),
        ({**NVFP4, "weight_scale_2": GAINS.byte()}, "U8 and no float"),
    ],
)
def test_what_the_headers_rule_out(tmp_path, parts, message):
    assert message in refusal(written(tmp_path, parts))


@pytest.mark.parametrize(
    ("parts", "format", "message"),
    [
        ({"weight": BYTES, "weight_scale": SCALES}, "mxfp6_e2m3", "bytes above 63"),
        ({**NVFP4, "weight_global_scale": torch.zeros(1)}, "nvfp4", "holds 0 or NaN"),
        ({"weight": FP4, "weight_scale": SCALES, "weight_zero_point": SCALES}, "mxfp4", "shifted"),
    ],
)
def test_what_the_values_rule_out(tmp_path, parts, format, message):
    assert message in refusal(written(tmp_path, parts), format=format)


@pytest.mark.parametrize(
    "metadata",
    [{"_quantization_metadata": "{}"}, {"quantization_config": '{"quant_method": "modelopt"}'}],
)
def test_scales_that_may_be_swizzled_in_place_are_refused(tmp_path, metadata):
    written(tmp_path, {**NVFP4, "weight_scale_2": GAINS}, metadata=metadata)
    assert mx.load(tmp_path, "mlp.up").shape == (3, 4, 64), "swizzling would have padded these"
    whole_tile = {name: part[0].repeat(32, 1) for name, part in NVFP4.items()}
    written(tmp_path, {**whole_tile, "weight_scale_2": GAINS[0]}, metadata=metadata)
    assert "whether its scales are in NVIDIA's order" in refusal(tmp_path)


@pytest.mark.parametrize("rows", [16, 128])
def test_comfyuis_high_nibble_comes_first_so_unswizzling_is_not_advised(tmp_path, rows):
    parts = {"weight": FP4[0].repeat(rows // 4, 1), "weight_scale_2": GAINS[0]}
    parts |= {"weight_scale": torch.ones(128, 4).to(E4M3), "comfy_quant": SCALES.flatten()}
    message = refusal(written(tmp_path, parts))
    assert ("which nibble" in message, "unswizzle" in message) == (True, False)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ('{"_type": "Float8Tensor", "_data": {}}', "torchao's Float8Tensor"),
        ("{", "JSONDecodeError"),
    ],
)
def test_torchaos_other_tensors_and_damaged_metadata(tmp_path, entry, message):
    parts = {"_weight_qdata": BYTES.view(E4M3), "_weight_scale": SCALES}
    assert message in refusal(written(tmp_path, parts, metadata={"mlp.up.weight": entry}))


def test_only_real_numbers_are_sent_to_be_encoded(tmp_path):
    tensors = {"a.weight": GAINS, "b.qweight": FP4.int(), "b.scales": GAINS}
    tensors |= {"c.weight": FP4.view(torch.bfloat16), "c.weight.absmax": GAINS}
    write_model(tmp_path, tensors | {"d.weight": FP4.half(), "d.weight_scale": SCALES})
    for name, advice in {
        "a": "quantize",
        "b.qweight": "decode it",
        "b.scales": "decode it",
        "c": "decode it",
        "d": "decode it",
    }.items():
        with pytest.raises(ValueError, match=advice):
            mx.load(tmp_path, name)
    with pytest.raises(ValueError, match="format = 'fp4' is unknown"):
        mx.load(tmp_path, "a", format="fp4")
