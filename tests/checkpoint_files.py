"""Small checkpoints, written without the workbench."""

import json

import gguf
from safetensors.torch import save_file


def write_gguf(path, tensors, **options):
    writer = gguf.GGUFWriter(path, "test", **options)
    writer.add_array("tokens", ["a", "bc", ""])
    writer.add_array("kinds", [1, 2, 3])
    writer.add_array("nested", [[1], [2, 3]])
    for name, (array, kind) in tensors.items():
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_model(folder, tensors, quantization=None, metadata=None):
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", metadata)
    if quantization is not None:
        (folder / "config.json").write_text(json.dumps({"quantization_config": quantization}))
    return folder
