"""Files that the safetensors and gguf libraries wrote, whole and damaged."""

import json
import os
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoint_files import write_gguf
from workbench import mx
from workbench.mx.files.checkpoints import LAYOUTS

F4, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
MXFP4 = gguf.GGMLQuantizationType.MXFP4
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
DATA = torch.arange(3 * 4 * 32).mul(37).byte().reshape(3, 4, 32)
SCALES = torch.arange(115, 139, dtype=torch.uint8).reshape(3, 4, 2)
BLOCKS = DATA.reshape(3, 4, 2, 16)

FILES = {
    "gpt-oss": {"mlp.up_blocks": BLOCKS, "mlp.up_scales": SCALES},
    "gpt-oss, dotted": {"mlp.up.blocks": BLOCKS, "mlp.up.scales": SCALES},
    "compressed-tensors": {"mlp.up.weight_packed": DATA, "mlp.up.weight_scale": SCALES},
    "quark": {"mlp.up.weight": DATA, "mlp.up.weight_scale": SCALES},
    "torch": {"mlp.up": DATA.view(F4), "mlp.up_scale": SCALES.view(E8M0)},
    "torch, dotted": {"mlp.up.weight": DATA.view(F4), "mlp.up.scale": SCALES.view(E8M0)},
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def holds(tensor, data=DATA, scales=SCALES):
    return torch.equal(tensor.data, data) and torch.equal(tensor.scales, scales)


def write_shards(folder):
    shards = {"mlp.up_blocks": "a.safetensors", "mlp.up_scales": "b.safetensors"}
    for name, shard in shards.items():
        save_file({name: FILES["gpt-oss"][name]}, folder / shard)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    return index


@pytest.mark.parametrize("kind", FILES)
def test_each_layout_loads_under_each_of_its_names(path, kind):
    save_file({**FILES[kind], "norm": torch.ones(4).bfloat16()}, path)
    if kind == "quark":
        config = {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp4"}}}
        path.with_name("config.json").write_text(json.dumps({"quantization_config": config}))
    listed, norm = mx.contents(path).itertuples()
    assert (listed.dtype, listed.shape, listed.layout) == ("MXFP4", (3, 4, 64), kind.split(",")[0])
    assert (norm.name, norm.dtype, norm.shape) == ("norm", "BF16", (4,))
    for name in ("mlp.up", listed.name, *FILES[kind]):
        assert holds(mx.load(str(path), name))
    assert holds(mx.load(path.parent, "mlp.up", expert=2), DATA[2], SCALES[2])


@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="needs Linux")
@pytest.mark.parametrize("kind", ["torch", "gguf"])
def test_one_expert_is_read_without_the_rest(tmp_path, kind):
    def peak_kib():
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

    path = tmp_path / "experts"
    if kind == "gguf":
        write_gguf(path, {"w": (np.zeros((64, 1024, 17 * 64), np.uint8), MXFP4)})
    else:
        mx.save(
            path,
            {"w": mx.MXTensor(*(torch.zeros(64, 1024, n).byte() for n in (1024, 64)))},
            layout=kind,
        )
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's own peak
    before = peak_kib()
    assert mx.load(path, "w", expert=63).shape == (1024, 2048)
    assert peak_kib() - before < path.stat().st_size / 1024 / 2


def test_a_loaded_tensor_outlives_its_file(path):
    save_file(FILES["quark"], path)
    tensor = mx.load(path, "mlp.up", format="mxfp4")
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert holds(tensor)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_shards(tmp_path, encoding):
    index = write_shards(tmp_path)
    assert mx.contents(tmp_path).name.tolist() == ["mlp.up"]
    index.write_text(
        index.read_text().replace('"b.safetensors"', '"b.safetensors", "x": "c"'), encoding
    )
    assert holds(mx.load(tmp_path, "mlp.up")), "a shard that is not needed may be absent"
    assert holds(mx.load(index, "mlp.up_blocks"))
    with pytest.raises(FileNotFoundError, match="puts 'x' in 'c', which is missing"):
        mx.load(tmp_path, "x")
    with pytest.raises(ValueError, match=r"'mlp.up_scales', is missing.*pass the folder"):
        mx.load(tmp_path / "a.safetensors", "mlp.up")
    index.unlink()
    assert holds(mx.load(tmp_path, "mlp.up"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"weight_map": {"w": ', "not valid JSON"),
        ("[]", 'no "weight_map"'),
        ('{"weight_map": {"w": 1}}', 'no "weight_map"'),
        ('{"weight_map": {"w": "../a.safetensors"}}', "outside its folder"),
        ('{"weight_map": {"w": "a.safetensors"}}', "does not hold it"),
        (LFS_POINTER, "Git LFS pointer"),
    ],
)
def test_a_bad_index(tmp_path, text, message):
    write_shards(tmp_path).write_text(text)
    with pytest.raises(ValueError, match=message):
        mx.load(tmp_path, "w")


@pytest.mark.parametrize("endianess", list(gguf.GGUFEndian))
def test_gguf_equals_the_librarys_own_decoding(tmp_path, endianess):
    packed = gguf.quantize(torch.randn(3, 4, 64).numpy(), MXFP4)
    tensors = {"blk.0.ffn.weight": (packed, MXFP4), "norm": (np.ones(4, np.float32), None)}
    path = write_gguf(tmp_path / "model.gguf", tensors, endianess=endianess)
    expected = torch.from_numpy(gguf.dequantize(packed, MXFP4))
    assert torch.equal(mx.load(path, "blk.0.ffn.weight").dequantize(), expected)
    assert torch.equal(mx.load(tmp_path, "blk.0.ffn", expert=1).dequantize(), expected[1])
    assert mx.contents(path)[["dtype", "shape"]].to_numpy().tolist() == [
        ["MXFP4", (3, 4, 64)],
        ["F32", (4,)],
    ]
    with pytest.raises(ValueError, match="'norm' is F32, not MXFP4"):
        mx.load(path, "norm")


@pytest.mark.parametrize("offset", [1, 16, 64])
def test_a_gguf_offset_off_its_alignment_or_in_another_tensor_is_refused(tmp_path, offset):
    blocks = {name: (np.zeros((4, 34), np.uint8), MXFP4) for name in ("first", "second")}
    path = write_gguf(tmp_path / "model.gguf", blocks)
    entry = struct.pack("<QQI", 64, 4, MXFP4)
    path.write_bytes(path.read_bytes().replace(entry + bytes(8), entry + struct.pack("<Q", offset)))
    with pytest.raises(ValueError, match=r"damaged: '\w+' starts at byte \d+, which is off"):
        mx.load(path, "first")


@pytest.mark.parametrize(("format", "nans"), [("mxfp4", [255, 255]), ("nvfp4", [0x7F, 0xFF])])
def test_nan_scales_are_counted_in_a_warning(path, format, nans):
    tensor = mx.quantize(torch.randn(4, 64), format=format)
    tensor.scales[1, :2] = torch.tensor(nans)
    mx.save(path, {"w": tensor})
    with pytest.warns(UserWarning, match=f"2 of the {tensor.scales.numel()} scales of 'w' are NaN"):
        assert mx.load(path, "w").dequantize().isnan().sum() == 2 * tensor.block


def test_a_known_gguf_block_in_the_second_part_of_a_split_file(tmp_path):
    block = np.frombuffer(bytes.fromhex("7f71f20304" + "00" * 12), np.uint8)[None]
    write_gguf(
        tmp_path / "m.gguf", {"v": (block * 0, MXFP4), "w": (block, MXFP4)}, split_max_tensors=1
    )
    tensor = mx.load(tmp_path / "m-00001-of-00002.gguf", "w")
    assert tensor.data.numpy().tobytes().hex() == "2143" + "00" * 6 + "f7" + "00" * 7
    assert tensor.scales.tolist() == [[127]]


@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
def test_every_truncation_is_refused(tmp_path, kind):
    path = tmp_path / f"model.{kind}"
    if kind == "gguf":
        write_gguf(path, {"mlp.up": (np.zeros((32, 17), np.uint8), MXFP4)})
    else:
        save_file(FILES["quark"], path)
    whole = path.read_bytes()
    for size in (*range(4, len(whole), 7), len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="is truncated"):
            mx.load(path, "mlp.up")


def test_headers_that_claim_too_much(path, tmp_path):
    path.write_bytes(struct.pack("<Q", 1 << 60) + b"{}")
    with pytest.raises(ValueError, match=r"header claims 1,152,.* holds 10;"):
        mx.load(path, "w")
    header = json.dumps({"w": {"dtype": "U8", "shape": [1 << 40], "data_offsets": [0, 1 << 40]}})
    path.write_bytes(struct.pack("<Q", len(header)) + header.encode())
    with pytest.raises(ValueError, match="header does not describe"):
        mx.load(path, "w")

    path = write_gguf(tmp_path / "m.gguf", {"ffn": (np.zeros((1, 17), np.uint8), MXFP4)})
    whole = path.read_bytes()
    tensor, tokens, kinds = (
        whole.index(name) + len(name) for name in (b"ffn", b"tokens", b"kinds")
    )
    for count_at in (8, 16, 24, tokens + 8, tokens + 16, kinds + 8, tensor + 4, tensor + 24):
        for count in (1 << 40, (1 << 64) - 32):
            path.write_bytes(whole[:count_at] + struct.pack("<Q", count) + whole[count_at + 8 :])
            with pytest.raises(ValueError, match="truncated or damaged"):
                mx.load(path, "ffn")


@pytest.mark.parametrize(
    ("content", "message"),
    [(LFS_POINTER, "Git LFS pointer"), ("<!DOCTYPE html><html>", "GGUF"), ("", "again")],
)
@pytest.mark.parametrize("name", ["model.safetensors", "model.gguf"])
def test_what_is_no_checkpoint(tmp_path, name, content, message):
    with pytest.raises(FileNotFoundError):
        mx.load(tmp_path / name, "w")
    with pytest.raises(ValueError, match="holds no safetensors or GGUF"):
        mx.contents(tmp_path)
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=message):
        mx.load(tmp_path / name, "w")


def test_wrong_names_and_experts(path):
    tensor = mx.MXTensor(DATA, SCALES)
    mx.save(path, {"layers.0.gate": tensor, "layers.0.down": tensor[0]})
    with pytest.raises(ValueError, match=r"did you mean 'layers\.0\.gate'"):
        mx.load(path, "layer.0.gaet")
    with pytest.raises(ValueError, match="expert = 3 is not among the 3"):
        mx.load(path, "layers.0.gate", expert=3)
    with pytest.raises(ValueError, match="no experts"):
        mx.load(path, "layers.0.down", expert=0)


@pytest.mark.parametrize("layout", [each for each in LAYOUTS if each != "deepseek"])
def test_save_writes_what_the_library_reads(path, layout):
    strided = mx.MXTensor(DATA.mT.contiguous().mT, SCALES)
    mx.save(path, {"mlp.up": strided, "bias": np.arange(3.0)}, layout=layout)
    stored = load_file(path)
    assert stored.pop("bias").tolist() == [0, 1, 2]
    assert stored.keys() == FILES[layout].keys()
    for name, expected in FILES[layout].items():
        assert stored[name].dtype == expected.dtype
        assert torch.equal(stored[name].view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.parametrize("layout", ["gpt-oss", "torch"])
@pytest.mark.parametrize("block", [16, 64])
def test_other_blocks_and_shared_memory_come_back(path, layout, block):
    tensor = mx.MXTensor(DATA, torch.randint(256, (3, 4, 64 // block)).byte(), block)
    mx.save(path, {"w": tensor, "tied": tensor, "row": tensor[0, 0]}, layout=layout)
    assert mx.load(path, "tied").block == block
    assert holds(mx.load(path, "w"), DATA, tensor.scales)
    assert holds(mx.load(path, "row"), DATA[0, 0], tensor.scales[0, 0])


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    tensor = mx.MXTensor(DATA, SCALES)
    mx.save(path, {"w": tensor})
    with pytest.raises(ValueError, match=r"'w_scales', which .* is taken"):
        mx.save(path, {"w": tensor, "w_scales": SCALES})
    with pytest.raises(ValueError, match="has no scales"):
        mx.save(path, {"w": mx.MXTensor(DATA, None)})
    with pytest.raises(ValueError, match="holds only 32"):
        mx.save(path, {"w": mx.MXTensor(DATA, SCALES[..., :1], 64)}, layout="quark")
    with pytest.raises(TypeError, match="not a dict"):
        mx.save(path, tensor)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        mx.save(path, {"other": tensor})
    assert list(path.parent.iterdir()) == [path]
    assert holds(mx.load(path, "w"))


@pytest.mark.parametrize("layout", [each for each in LAYOUTS if each != "deepseek"])
def test_names_that_end_like_a_layouts_suffix_keep_their_own_scales(path, layout):
    names = ["w", "w_packed", "net.blocks"]
    tensors = {name: mx.MXTensor(DATA, SCALES + index) for index, name in enumerate(names)}
    mx.save(path, tensors, layout=layout)
    for name, tensor in tensors.items():
        assert holds(mx.load(path, name), scales=tensor.scales)
