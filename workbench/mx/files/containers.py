"""The raw tensors of a safetensors file, a sharded folder or a GGUF file, each read on demand."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

_LFS_POINTER = b"version https://git-lfs"
_MAX_JSON_BYTES = 256 << 20
_GGUF_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.IGNORECASE)


@dataclass(frozen=True)
class Stored:
    dtype: str
    """As the file names it: U8, F4, BF16, MXFP4."""
    shape: tuple[int, ...]
    """As the file states it, outermost axis first."""
    read: Callable[[int | None], torch.Tensor]
    """A copy of the whole, or of one index of the first axis. FP4 and E8M0 are uint8."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    """Of the safetensors file that holds it."""


Container = Mapping[str, Stored]


def as_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path = {path!r:.60} is not a path; pass a str or a pathlib.Path.")
    return Path(path).expanduser()


def open_container(path: Path, unread: list[Exception] | None = None) -> Container:
    """With `unread`, a file of several that is missing or cut short is left out, and its error
    is put there."""
    if path.is_dir():
        return _open_folder(path, unread)
    if _head(path).startswith(b"GGUF"):
        return _merged(_open_gguf, _gguf_parts(path), unread)
    if path.suffix.lower() == ".gguf":
        raise ValueError(f"{path} does not begin as a GGUF file does; download it again.")
    if path.suffix.lower() != ".json":
        return _open_safetensors(path)
    return _Shards(path) if unread is None else _Shards(path).present(unread)


def read_json(path: Path) -> Any:
    _head(path)
    if path.stat().st_size > _MAX_JSON_BYTES:
        raise ValueError(f"{path} is past the limit of 256 MiB for JSON; download it again.")
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}); download it again.") from None


def _head(path: Path) -> bytes:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file; pass a checkpoint or its folder.")
    with path.open("rb") as file:
        head = file.read(len(_LFS_POINTER))
    if head == _LFS_POINTER:
        raise ValueError(f"{path} is a Git LFS pointer, not the file itself; run: git lfs pull")
    return head


def _open_folder(folder: Path, unread: list[Exception] | None) -> Container:
    def files(ending: str) -> list[Path]:
        return sorted(path for path in folder.glob("[!.]*") if path.name.lower().endswith(ending))

    indexes = files(".safetensors.index.json")
    if not indexes and (shards := files(".safetensors")):
        return _merged(_open_safetensors, shards, unread)
    found = indexes or [*{_gguf_parts(path)[0]: path for path in files(".gguf")}.values()]
    if not found:
        raise ValueError(f"{folder} holds no safetensors or GGUF file; pass the model's folder.")
    if len(found) > 1:
        names = ", ".join(path.name for path in found)
        raise ValueError(f"{folder} holds several checkpoints ({names}); pass one of them.")
    return open_container(found[0], unread)


def _merged(
    open_one: Callable[[Path], Container], paths: list[Path], unread: list[Exception] | None
) -> Container:
    merged: dict[str, Stored] = {}
    for path in paths:
        try:
            tensors = open_one(path)
        except (FileNotFoundError, ValueError) as error:
            if unread is None:
                raise
            unread.append(error)
            continue
        if repeated := merged.keys() & tensors.keys():
            raise ValueError(
                f"{min(repeated)!r} is in {path} and in a file beside it; pass one of the files."
            )
        merged.update(tensors)
    return merged


def _open_safetensors(path: Path) -> Container:
    head, size = _head(path), path.stat().st_size
    try:
        file = safe_open(path, "pt")
    except SafetensorError as error:
        claimed = 8 + int.from_bytes(head[:8], "little")
        if size > 8 and head[8:9] != b"{":
            problem = "is neither a safetensors nor a GGUF file; convert it to one"
        elif claimed > size:
            problem = (
                f"is truncated or damaged: its header claims {claimed:,} bytes, and the file "
                f"holds {size:,}; download it again"
            )
        else:
            problem = (
                f"is truncated or damaged: its header does not describe the {size:,} bytes that "
                f"it holds ({error}); download it again"
            )
        raise ValueError(f"{path} {problem}.") from None

    def read(name: str, index: int | None) -> torch.Tensor:
        tensor: torch.Tensor = file.get_tensor(name)  # mapped: only what is copied is read
        if tensor.dtype in (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu):
            tensor = tensor.view(torch.uint8)
        return (tensor if index is None else tensor[index]).clone()

    slices = {name: file.get_slice(name) for name in file.offset_keys()}
    metadata = file.metadata() or {}
    return {
        name: Stored(each.get_dtype(), tuple(each.get_shape()), partial(read, name), metadata)
        for name, each in slices.items()
    }


def _gguf_parts(path: Path) -> list[Path]:
    if not (match := _GGUF_PART.fullmatch(path.name)):
        return [path]
    stem, count = match.groups()
    numbers = range(1, int(count) + 1)
    return [path.with_stem(f"{stem}-{number:05}-of-{count}") for number in numbers] or [path]


def _open_gguf(path: Path) -> Container:
    _head(path)
    try:
        from workbench.mx.files.gguf_reader import read_tensors
    except ModuleNotFoundError as error:
        if error.name != "gguf":
            raise
        raise ModuleNotFoundError(f"reading {path} needs gguf; run: pip install gguf") from None
    return {name: Stored(dtype, shape, read) for name, dtype, shape, read in read_tensors(path)}


class _Shards(Container):
    """A shard is opened when a tensor of it is wanted, so the others need not be there."""

    def __init__(self, index: Path) -> None:
        self._index, self._shards = index, _weight_map(index)
        self._open = cache(_open_safetensors)

    def __getitem__(self, name: str) -> Stored:
        shard = self._index.parent / self._shards[name]
        claim = f"{self._index} puts {name!r} in {self._shards[name]!r}"
        if not shard.is_file():
            raise FileNotFoundError(f"{claim}, which is missing; download that shard.")
        if name not in self._open(shard):
            raise ValueError(f"{claim}, which does not hold it; download both again.")
        return self._open(shard)[name]

    def present(self, unread: list[Exception]) -> Container:
        found, bad = {}, set()
        for name, shard in self._shards.items():
            try:
                if shard not in bad:
                    found[name] = self[name]
            except (FileNotFoundError, ValueError) as error:
                bad.add(shard)
                unread.append(error)
        return found

    def __contains__(self, name: object) -> bool:
        return name in self._shards

    def __iter__(self) -> Iterator[str]:
        return iter(self._shards)

    def __len__(self) -> int:
        return len(self._shards)


def _weight_map(index: Path) -> dict[str, str]:
    content = read_json(index)
    shards = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(shards, dict) or not all(isinstance(each, str) for each in shards.values()):
        raise ValueError(
            f"{index} has no \"weight_map\" from tensors' names to files' names; pass "
            "model.safetensors.index.json, or its folder."
        )
    for shard in set(shards.values()):
        place = PureWindowsPath(shard)  # which splits at both kinds of slash
        if place.anchor or ".." in place.parts:
            raise ValueError(f"{index} names {shard!r}, outside its folder; put shards beside it.")
    return shards
