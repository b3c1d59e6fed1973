"""A fake `torch.cuda`: code that was written for a GPU sees the target, and runs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from workbench.emulator.fake_cuda import (
    autocast,
    autograd,
    compiling,
    cuda_api,
    generators,
    libraries,
    operators,
    refusals,
    sources,
)
from workbench.emulator.fake_cuda.context import FakeCuda
from workbench.emulator.fake_cuda.graphs import captures
from workbench.emulator.fake_cuda.launches import admit
from workbench.emulator.fake_cuda.libraries import note_query
from workbench.emulator.fake_cuda.placement import torch_modes
from workbench.emulator.fake_cuda.streams import current_capture
from workbench.patches import SharedPatches

__all__ = ["FakeCuda", "admit", "captures", "current_capture", "faking", "note_query"]


def _patch(undo: ExitStack) -> None:
    cuda_api.patch(undo)
    autocast.patch(undo)
    autograd.patch(undo)
    generators.patch(undo)
    operators.patch(undo)
    refusals.patch(undo)
    sources.patch(undo)
    compiling.patch(undo)


_patches = SharedPatches(_patch)


@contextmanager
def faking(cuda: FakeCuda) -> Iterator[None]:
    """Patch torch for a block. The patches act only while `cuda` belongs to the current device."""
    with cuda.undo as undo:
        undo.enter_context(_patches.applied())
        undo.enter_context(libraries.noting_imports(cuda.target))
        undo.callback(_restore_default_device, _default_device())
        undo.enter_context(torch_modes(cuda))
        undo.enter_context(compiling.for_target(cuda.target))
        yield


def _default_device() -> torch.device | None:
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return None if context is None else context.device


def _restore_default_device(device: torch.device | None) -> None:
    """Undo a default of "cuda", which would break every allocation after the block."""
    if (now := _default_device()) is not None and now.type == "cuda" and now != device:
        torch.set_default_device(device)
