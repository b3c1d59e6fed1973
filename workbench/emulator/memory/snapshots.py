"""Copies of allocations, so that a launch can be undone and run again."""

import torch

from workbench.emulator.memory.unwritten import Marks, marks_of, set_marks


class Snapshot:
    def __init__(self) -> None:
        self._copies: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        self._marks: dict[torch.UntypedStorage, Marks | None] = {}

    def __contains__(self, storage: torch.UntypedStorage) -> bool:
        return storage in self._copies

    @property
    def storages(self) -> list[torch.UntypedStorage]:
        return list(self._copies)

    def keep(self, storage: torch.UntypedStorage) -> None:
        """Copy an allocation, unless it has been copied before."""
        if storage not in self._copies:
            self._copies[storage] = storage.clone()
            self._marks[storage] = (marks := marks_of(storage)) and marks.copy()

    def restore(self, only: set[torch.UntypedStorage] | None = None) -> None:
        for storage, copy in self._copies.items():
            if only is None or storage in only:
                storage.copy_(copy)
                set_marks(storage, (marks := self._marks[storage]) and marks.copy())

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor as it was."""
        copy = self._copies[tensor.untyped_storage()]
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(copy, *layout)
