"""Find MXFP4 tensors among a checkpoint's raw ones: `wb.mx.load`, `contents` and `save`."""

import difflib
import os
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import safetensors.torch
import torch

from workbench.arguments import as_integer, require_choice
from workbench.machine.files import write_atomically
from workbench.mx.files.containers import Container, as_path, open_container
from workbench.mx.tensor import MXTensor, pack_nibbles, require_values
from workbench.tensors import as_tensor

if TYPE_CHECKING:
    import pandas as pd

LAYOUTS = ("gpt-oss", "compressed-tensors", "quark", "torch")
_BLOCK = 32
_GGUF_TYPES = ("MXFP4", "NVFP4")
_DATA_SUFFIXES = ("_blocks", ".blocks", "_packed")
_SCALE_SUFFIXES = ("_scale", "_scales", ".scale", ".scales")
_NVFP4_SUFFIXES = ("_global_scale", "_scale_2")


class Packed(NamedTuple):
    """An MXFP4 tensor of a file: the stored names of its parts, and its logical shape."""

    data: str
    scales: str | None
    layout: str
    shape: tuple[int, ...]
    block: int


class _NotMXFP4Error(ValueError):
    pass


def load(path: str | os.PathLike[str], name: str, *, expert: int | None = None) -> MXTensor:
    """Read one MXFP4 tensor from a safetensors or GGUF file, or from a sharded folder.

    `name` is the stored name, with or without a suffix such as `_blocks` or `.weight_packed`.
    `expert` picks one index of the first axis. Nothing else is read.
    """
    if not isinstance(name, str):
        raise TypeError(f"name = {name!r} is not text; wb.mx.contents(path) lists the names.")
    container = open_container(as_path(path))
    try:
        packed = _described(container, _data_name(container, name))
    except _NotMXFP4Error as error:
        raise ValueError(f"{path}: {error}") from None
    index = _checked_expert(expert, packed)
    data = container[packed.data].read(index)
    if packed.scales is None:
        blocks = data.unflatten(-1, (packed.shape[-1] // _BLOCK, 1 + _BLOCK // 2))
        codes = torch.cat((blocks[..., 1:] & 15, blocks[..., 1:] >> 4), dim=-1)
        return MXTensor(pack_nibbles(codes.flatten(-2)), blocks[..., 0].contiguous())
    data = data.flatten(-2) if packed.layout == "gpt-oss" else data
    return MXTensor(data, container[packed.scales].read(index), packed.block)


def contents(path: str | os.PathLike[str]) -> "pd.DataFrame":
    """What a checkpoint holds, from its headers alone: name, dtype, shape, layout and note.

    An MXFP4 tensor is one row, with dtype "MXFP4" and the name and shape that `load` takes and
    gives. `note` says why a tensor that looks like one cannot be loaded. Of a partly
    downloaded folder it lists what is there, with a warning.
    """
    import pandas as pd

    unread: list[Exception] = []
    container, rows, scales = open_container(as_path(path), unread), {}, set()
    if unread and not container:
        raise unread[0]
    if unread:
        count = f"{len(unread)} file{'s' * (len(unread) > 1)}"
        warnings.warn(f"The tensors of {count} are not listed. {unread[0]}", stacklevel=2)
    for name, stored in container.items():
        rows[name] = (name, stored.dtype, stored.shape, "", "")
        if _looks_packed(container, name):
            try:
                packed = _described(container, name)
            except _NotMXFP4Error as error:
                rows[name] = (*rows[name][:-1], str(error))
                continue
            shown = name if _stem(name) in container else _stem(name)
            rows[name] = (shown, "MXFP4", packed.shape, packed.layout, "")
            scales.add(packed.scales)
    table = sorted(row for name, row in rows.items() if name not in scales)
    return pd.DataFrame(table, columns=["name", "dtype", "shape", "layout", "note"])


def save(
    path: str | os.PathLike[str],
    tensors: Mapping[str, MXTensor | torch.Tensor | np.ndarray],
    *,
    layout: str = "gpt-oss",
) -> None:
    """Write a safetensors file. If that fails, a file already at `path` stays as it was.

    `layout` is "gpt-oss", "compressed-tensors", "quark" or "torch". Plain tensors are stored as
    they are.
    """
    target = as_path(path)
    if target.suffix.lower() in (".gguf", ".json") or target.is_dir():
        raise ValueError(f"path = {str(path)!r} is no safetensors file; end it in .safetensors.")
    require_choice("layout", layout, LAYOUTS)
    if not isinstance(tensors, Mapping) or not all(isinstance(name, str) for name in tensors):
        raise TypeError(f"tensors = {tensors!r:.60} is not a dict of names; pass {{'w': w}}.")
    stored: dict[str, torch.Tensor] = {}
    for name, value in tensors.items():
        if isinstance(value, MXTensor):
            parts = _parts(name, value, layout)
        else:
            parts = {name: as_tensor(f"tensors[{name!r}]", value)}
        for key, part in parts.items():
            if key in stored or key == "__metadata__":
                raise ValueError(f"the name {key!r}, which {name!r} needs, is taken; rename it.")
            require_values(f"tensors[{name!r}]", part)
            stored[key] = part.detach().cpu().contiguous()
    content = safetensors.torch.save(_unshared(stored), metadata={"format": "pt"})
    target.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(target, content)


def _unshared(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """safetensors refuses tensors that share memory."""
    owners = {tensor.untyped_storage().data_ptr(): name for name, tensor in tensors.items()}
    kept = set(owners.values())
    return {name: tensor if name in kept else tensor.clone() for name, tensor in tensors.items()}


def _parts(name: str, tensor: MXTensor, layout: str) -> dict[str, torch.Tensor]:
    data, scales = tensor.data, tensor.scales
    if scales is None:
        raise ValueError(f"{name!r} has no scales, which files need; give it bytes of 127.")
    if layout == "gpt-oss":
        blocks = data.reshape(*scales.shape, tensor.block // 2)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}
    if layout == "torch":
        return {
            name: data.contiguous().view(torch.float4_e2m1fn_x2),
            f"{name}_scale": scales.contiguous().view(torch.float8_e8m0fnu),
        }
    if tensor.block != _BLOCK:
        raise ValueError(
            f"{name!r} has block = {tensor.block}, and the {layout} layout holds only {_BLOCK}; "
            "use gpt-oss or torch."
        )
    weight = name if _is_weight(name) else f"{name}.weight"
    return {weight if layout == "quark" else f"{weight}_packed": data, f"{weight}_scale": scales}


def _is_weight(name: str) -> bool:
    return name.rpartition(".")[2] == "weight"


def _stem(name: str, suffixes: tuple[str, ...] = _DATA_SUFFIXES) -> str:
    return next((name.removesuffix(end) for end in suffixes if name.endswith(end)), name)


def _scale_names(data: str) -> list[str]:
    """Where the scales of a stored tensor may be, the likeliest place first."""
    if data.endswith(("_blocks", ".blocks")):
        return [data.removesuffix("blocks") + "scales"]
    stems = dict.fromkeys(
        (_stem(data), data.removesuffix(".weight"), _stem(data, ("_data", ".data")))
    )
    return [stem + suffix for stem in stems for suffix in _SCALE_SUFFIXES]


def _looks_packed(container: Container, name: str) -> bool:
    if container[name].dtype != "U8":
        return container[name].dtype in ("F4", *_GGUF_TYPES)
    has_scales = any(each in container for each in _scale_names(name))
    return has_scales or _is_weight(name) or name.endswith(_DATA_SUFFIXES)


def _data_name(container: Container, name: str) -> str:
    if name in container and _looks_packed(container, name):
        return name
    stems = dict.fromkeys((name, _stem(name, _SCALE_SUFFIXES)))
    suffixes = ("", *_DATA_SUFFIXES, ".weight", ".weight_packed", "_data", ".data")
    present = [stem + end for stem in stems for end in suffixes if stem + end in container]
    packed = [each for each in present if _looks_packed(container, each)]
    if len(packed) > 1:
        raise _NotMXFP4Error(f"name = {name!r} fits {packed}; pass one of those.")
    if packed:
        return packed[0]
    if present:
        raise _NotMXFP4Error(
            f"{present[0]!r} is {container[present[0]].dtype}, not MXFP4; to encode real numbers, "
            "read it with the file's own library and call wb.mx.quantize."
        )
    raise _NotMXFP4Error(unknown_name(container, name))


def unknown_name(container: Container, name: str) -> str:
    known = {_stem(each) for each in container if not each.endswith(_SCALE_SUFFIXES)}
    # difflib is slow, so it ranks only the names that share most words with this one.
    words = set(name.split("."))
    likely = sorted(known, key=lambda each: (len(words ^ set(each.split("."))), each))[:500]
    near = difflib.get_close_matches(name, likely, n=3, cutoff=0.5)
    hint = f"; did you mean {' or '.join(map(repr, near))}?" if near else "."
    return f"no tensor is named {name!r}{hint} wb.mx.contents(path) lists them all."


def _described(container: Container, name: str) -> Packed:
    data = container[name]
    if data.dtype == "MXFP4":
        return Packed(name, None, "gguf", data.shape, _BLOCK)
    nvfp4 = _NotMXFP4Error(
        f"{name!r} is NVFP4 (E4M3 scales for blocks of 16), not MXFP4; use an MXFP4 checkpoint."
    )
    if data.dtype == "NVFP4" or any(_stem(name) + end in container for end in _NVFP4_SUFFIXES):
        raise nvfp4
    # A scale named after the whole name is this tensor's, whatever suffix the name ends in.
    places = (f"{name}_scale", *_scale_names(name))
    scales_name = next((each for each in places if each in container), None)
    if scales_name is None:
        raise _NotMXFP4Error(
            f"the scale tensor of {name!r}, {_scale_names(name)[0]!r}, is missing; if it is in "
            "another shard, pass the folder."
        )
    scales = container[scales_name]
    if scales.dtype == "F8_E4M3":
        raise nvfp4
    if scales.dtype not in ("U8", "F8_E8M0"):
        raise _NotMXFP4Error(f"{scales_name!r} is {scales.dtype}, so {name!r} is not MXFP4.")

    layout = "torch" if data.dtype == "F4" else "quark"
    layout = "compressed-tensors" if name.endswith("_packed") else layout
    *leading, last = data.shape or (0,)
    k = last if data.dtype == "F4" else 2 * last
    if name.endswith("blocks") and len(data.shape) == len(scales.shape) + 1 and leading:
        layout, block, k = "gpt-oss", k, k * leading.pop()
    else:
        block = k // scales.shape[-1] if scales.shape and scales.shape[-1] else _BLOCK
        if block == 16 and scales.dtype == "U8":
            raise nvfp4
        block = block if data.dtype == "F4" else _BLOCK  # Plain bytes might be FP6 or FP8.
    if block < 2 or block & (block - 1) or k % block or scales.shape != (*leading, k // block):
        raise _NotMXFP4Error(
            f"{name!r} has shape {data.shape} and {scales_name!r} {scales.shape}, which is not a "
            "scale for each block of FP4; for scales in a device's order, use "
            "wb.mx.unswizzle_scales and wb.mx.MXTensor."
        )
    return Packed(name, scales_name, layout, (*leading, k), block)


def _checked_expert(expert: int | None, packed: Packed) -> int | None:
    if expert is None:
        return None
    expert = as_integer("expert", expert, "pass an index such as 0")
    if len(packed.shape) < 3:
        raise ValueError(f"{packed.data!r} has shape {packed.shape} and no experts; omit expert.")
    if not -packed.shape[0] <= expert < packed.shape[0]:
        raise ValueError(
            f"expert = {expert} is not among the {packed.shape[0]} of {packed.data!r}."
        )
    return int(expert)
