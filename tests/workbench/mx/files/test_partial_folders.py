import json

import gguf
import numpy as np
import pytest
import torch

import workbench as wb


@pytest.mark.parametrize(("has_index", "rest"), [(True, None), (True, 20), (False, 20)])
def test_a_partly_downloaded_folder_lists_what_is_there(tmp_path, has_index, rest):
    for name in "ab":
        wb.mx.save(tmp_path / f"{name}.safetensors", {name: torch.ones(64)})
    if has_index:
        index = {"weight_map": {name: f"{name}.safetensors" for name in "ab"}}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    shard = tmp_path / "a.safetensors"
    shard.write_bytes(shard.read_bytes()[:rest]) if rest else shard.unlink()
    with pytest.warns(UserWarning, match=r"1 file are not listed.*a\.safetensors"):
        assert list(wb.mx.contents(tmp_path).name) == ["b"]


@pytest.mark.filterwarnings("ignore:The tensors of")
@pytest.mark.parametrize("name", ["M.GGUF", "M-00002-of-00003.GGUF"])
def test_a_gguf_file_in_capitals(tmp_path, name):
    writer = gguf.GGUFWriter(tmp_path / name, "test")
    writer.add_tensor("w", np.ones((2, 32), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert list(wb.mx.contents(tmp_path).name) == ["w"]
