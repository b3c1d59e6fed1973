"""A stand-in for `torch.cuda`: code that was written for a GPU sees the target, and runs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from workbench.emulator.stand_in import autocast, cuda_api, libraries, unseen
from workbench.emulator.stand_in.context import StandIn, active
from workbench.emulator.stand_in.placement import torch_modes
from workbench.patches import SharedPatches
from workbench.triton_support.driver import stand_in_driver

__all__ = ["StandIn", "active", "standing_in"]


def _patch(undo: ExitStack) -> None:
    cuda_api.patch(undo)
    autocast.patch(undo)
    unseen.patch(undo)


_patches = SharedPatches(_patch)


@contextmanager
def standing_in(stand_in: StandIn) -> Iterator[None]:
    """Until the block ends, and for this thread."""
    with stand_in.undo as undo:
        undo.enter_context(_patches.applied())
        undo.enter_context(libraries.noting_imports(stand_in.target))
        undo.enter_context(stand_in_driver(stand_in.target, libraries.note_query))
        undo.callback(active.reset, active.set(stand_in))
        undo.callback(_restore_default_device, _default_device())
        undo.enter_context(torch_modes(stand_in))
        cuda_api.keep_eager(stand_in, if_imported=True)
        yield


def _default_device() -> torch.device | None:
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return None if context is None else context.device


def _restore_default_device(device: torch.device | None) -> None:
    """A default of "cuda" would break every allocation after the block."""
    if (now := _default_device()) is not None and now.type == "cuda" and now != device:
        torch.set_default_device(device)
