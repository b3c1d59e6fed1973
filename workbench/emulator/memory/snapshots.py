"""Copies of what a launch overwrites, so that it can be undone and run again."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from workbench.emulator.ir.values import Array
from workbench.emulator.memory.unwritten import Marks, bytes_of, marks_of, set_marks

WHOLE_BYTES, CHUNK_BYTES = 1 << 26, 1 << 20
"""A larger allocation, such as a cache, is copied a chunk at a time, as each is first written."""
Span = tuple[int, int]


class _Part(NamedTuple):
    data: Array
    written: Array | None


class Pair(NamedTuple):
    """Some of a tensor, as it was and as it is."""

    then: torch.Tensor
    now: torch.Tensor
    start: int = 0
    """For a chunk, which is flat, the offset of its first element from the tensor's."""


class Snapshot:
    def __init__(self) -> None:
        self._parts: dict[torch.UntypedStorage, dict[Span, _Part]] = {}
        self._marks: dict[torch.UntypedStorage, Marks | None] = {}

    def __bool__(self) -> bool:
        return bool(self._parts)

    def keep(self, storage: torch.UntypedStorage, spans: Iterable[Span]) -> None:
        """Copy these bytes of an allocation, unless they have been copied before."""
        marks = self._marks.setdefault(storage, (now := marks_of(storage)) and replace(now))
        parts, written = self._parts.setdefault(storage, {}), marks.written if marks else None
        for span in set(spans) - parts.keys():
            chunk = slice(*span)
            data = bytes_of(storage)[chunk].copy()
            parts[span] = _Part(data, None if written is None else written[chunk].copy())

    def renewed(self) -> "Snapshot":
        """A snapshot of the same bytes as they are now."""
        other = Snapshot()
        for storage, parts in self._parts.items():
            other.keep(storage, parts)
        return other

    def restore(self, only: set[torch.UntypedStorage] | None = None) -> None:
        for storage in self._parts.keys() if only is None else only & self._parts.keys():
            set_marks(storage, (marks := self._marks[storage]) and replace(marks))
            for span, part in self._parts[storage].items():
                bytes_of(storage)[slice(*span)] = part.data
                if marks and marks.written is not None:
                    marks.written[slice(*span)] = part.written

    def pairs(self, tensor: torch.Tensor) -> Iterator[Pair]:
        storage, offset = tensor.untyped_storage(), int(tensor.storage_offset())
        for (start, end), part in sorted(self._parts.get(storage, {}).items()):
            usable = len(part.data) - len(part.data) % tensor.itemsize
            then = torch.from_numpy(part.data[:usable]).view(tensor.dtype)
            if end - start == storage.nbytes():
                yield Pair(then.as_strided(tensor.shape, tensor.stride(), offset), tensor.detach())
            else:
                now = torch.from_numpy(bytes_of(storage)[start : start + usable]).view(tensor.dtype)
                yield Pair(then, now, start // tensor.itemsize - offset)
