"""Block formats in checkpoint files: `wb.mx.load`, `contents` and `save`."""

import difflib
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import safetensors.torch
import torch

from workbench.arguments import as_integer, require_choice
from workbench.formats.blocks import BlockFormat, checked_format
from workbench.machine.files import write_atomically
from workbench.mx.files import packing
from workbench.mx.files.containers import Container, as_path, open_container
from workbench.mx.files.declarations import Config, UnreadableError, own_metadata
from workbench.mx.files.layouts import (
    holds_real_numbers,
    is_companion,
    logical_name,
    looks_packed,
    stored_names,
)
from workbench.mx.files.recognition import Packed, recognize
from workbench.mx.operands import as_operand
from workbench.mx.parts import require_values
from workbench.mx.tensor import MXTensor
from workbench.tensors import as_tensor

if TYPE_CHECKING:
    import pandas as pd

LAYOUTS = ("gpt-oss", "compressed-tensors", "deepseek", "quark", "torch")
"""Those that `save` writes."""


def load(
    path: str | os.PathLike[str],
    name: str,
    *,
    expert: int | None = None,
    format: str | BlockFormat | None = None,
) -> MXTensor:
    """Read one tensor in a block format from a safetensors or GGUF file, or a sharded folder.

    `name` is the stored name, with or without a suffix such as `_blocks` or `.weight_packed`.
    `expert` picks one index of the first axis. Nothing else is read. `format` is needed only
    where the checkpoint fits several, and must not contradict it.
    """
    if not isinstance(name, str):
        raise TypeError(f"name = {name!r} is not text; wb.mx.contents(path) lists the names.")
    source, wanted = as_path(path), None if format is None else checked_format(format)
    container = open_container(source)
    try:
        packed = recognize(container, _config(source), _data_name(container, name), wanted)
        tensor = packing.read(container, packed, _checked_expert(expert, packed))
    except UnreadableError as error:
        raise ValueError(f"{path}: {error}") from None
    if tensor.scales is not None and (nans := _count_nans(tensor.scales, tensor.format)):
        warnings.warn(
            f"{path}: {nans:,} of the {tensor.scales.numel():,} scales of {name!r} are NaN, so "
            "their blocks are too.",
            stacklevel=2,
        )
    return tensor


def contents(path: str | os.PathLike[str]) -> "pd.DataFrame":
    """What a checkpoint holds, from its headers alone: name, dtype, shape, layout and note.

    A tensor in a block format is one row, with the format in capitals as its dtype, and the name
    and shape that `load` takes and gives. `note` says why a packed tensor cannot be loaded, or
    needs `format`. Of a partly downloaded folder it lists what is there, with a warning.
    """
    import pandas as pd

    unread: list[Exception] = []
    source, rows, companions = as_path(path), {}, set()
    container, config = open_container(source, unread), _config(source)
    if unread and not container:
        raise unread[0]
    if unread:
        count = f"{len(unread)} file{'s' * (len(unread) > 1)}"
        warnings.warn(f"The tensors of {count} are not listed. {unread[0]}", stacklevel=2)
    for name, stored in container.items():
        rows[name] = (name, stored.dtype, stored.shape, "", "")
        if looks_packed(container, name):
            try:
                packed = recognize(container, config, name)
            except UnreadableError as error:
                rows[name] = (*rows[name][:-1], str(error))
                continue
            shown = name if logical_name(name) in container else logical_name(name)
            dtype, shape = packed.reading.format.name.upper(), packed.reading.shape
            rows[name] = (shown, dtype, shape, packed.layout, "")
            companions |= {packed.scales, packed.tensor_scale}
    table = sorted(row for name, row in rows.items() if name not in companions)
    return pd.DataFrame(table, columns=["name", "dtype", "shape", "layout", "note"])


def save(
    path: str | os.PathLike[str],
    tensors: Mapping[str, MXTensor | torch.Tensor | np.ndarray],
    *,
    layout: str | None = None,
) -> None:
    """Write a safetensors file. If that fails, a file already at `path` stays as it was.

    `layout` is "gpt-oss", "compressed-tensors", "deepseek", "quark" or "torch". By default MXFP4
    is in gpt-oss's, float scales in DeepSeek's for tiles of 128 × 128 and else in
    compressed-tensors', and the rest in Quark's, which is ModelOpt's too. Plain tensors are stored
    as they are.
    """
    target = as_path(path)
    if target.suffix.lower() in (".gguf", ".json") or target.is_dir():
        raise ValueError(f"path = {str(path)!r} is no safetensors file; end it in .safetensors.")
    if layout is not None:
        require_choice("layout", layout, LAYOUTS)
    if not isinstance(tensors, Mapping) or not all(isinstance(name, str) for name in tensors):
        raise TypeError(f"tensors = {tensors!r:.60} is not a dict of names; pass {{'w': w}}.")
    stored: dict[str, torch.Tensor] = {}
    metadata, taken = {"format": "pt"}, {"__metadata__"}
    for name, value in tensors.items():
        label = f"tensors[{name!r}]"
        if hasattr(value, "__tensor_flatten__"):  # torchao's
            value = as_operand(label, value)
        if isinstance(value, MXTensor):
            chosen = layout or packing.default_layout(value)
            parts = packing.stored_parts(name, value, chosen)
            if chosen != "gpt-oss":  # which leaves nothing open
                metadata |= own_metadata(next(iter(parts)), value, chosen)
        else:
            parts = {name: as_tensor(label, value)}
        for key, part in parts.items():
            if key in taken:
                raise ValueError(f"the name {key!r}, which {name!r} needs, is taken; rename it.")
            taken.add(key)
            if part is not None:
                require_values(label, part)
                stored[key] = part.detach().cpu().contiguous()
    content = safetensors.torch.save(_unshared(stored), metadata=metadata)
    target.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(target, content)


def unknown_name(container: Container, name: str) -> str:
    known = {logical_name(each) for each in container if not is_companion(each)}
    # difflib is slow, so it ranks only the names that share most words with this one.
    words = set(name.split("."))
    likely = sorted(known, key=lambda each: (len(words ^ set(each.split("."))), each))[:500]
    near = difflib.get_close_matches(name, likely, n=3, cutoff=0.5)
    hint = f"; did you mean {' or '.join(map(repr, near))}?" if near else "."
    return f"no tensor is named {name!r}{hint} wb.mx.contents(path) lists them all."


def _count_nans(scales: torch.Tensor, format: BlockFormat) -> int:
    if format.has_float_scales:
        return int(scales.isnan().sum())
    nans = np.flatnonzero(np.isnan(format.scale.values))
    return sum(int(np.count_nonzero(scales.numpy() == byte)) for byte in nans.tolist())


def _config(source: Path) -> Config:
    return Config(source if source.is_dir() else source.parent)


def _unshared(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """safetensors refuses tensors that share memory."""
    owners = {tensor.untyped_storage().data_ptr(): name for name, tensor in tensors.items()}
    kept = set(owners.values())
    return {name: tensor if name in kept else tensor.clone() for name, tensor in tensors.items()}


def _data_name(container: Container, name: str) -> str:
    if name in container and looks_packed(container, name):
        return name
    present = [each for each in stored_names(name) if each in container]
    packed = [each for each in present if looks_packed(container, each)]
    if len(packed) > 1:
        raise UnreadableError(f"name = {name!r} fits {packed}; pass one of those.")
    if packed:
        return packed[0]
    if not present:
        raise UnreadableError(unknown_name(container, name))
    raise UnreadableError(
        f"{present[0]!r} is {container[present[0]].dtype}, not MXFP4 or another block format; "
        + (
            "to encode real numbers, read it with the file's own library and call wb.mx.quantize."
            if holds_real_numbers(container, present[0])
            else "decode it with the library that wrote it."
        )
    )


def _checked_expert(expert: int | None, packed: Packed) -> int | None:
    if expert is None:
        return None
    expert = as_integer("expert", expert, "pass an index such as 0")
    shape = packed.reading.shape
    if len(shape) < 3:
        raise ValueError(f"{packed.data!r} has shape {shape} and no experts; omit expert.")
    if not -shape[0] <= expert < shape[0]:
        raise ValueError(f"expert = {expert} is not among the {shape[0]} of {packed.data!r}.")
    return int(expert)
