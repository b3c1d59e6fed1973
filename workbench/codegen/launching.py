"""Where a launch of our own Triton kernels goes: a GPU, the compiler alone, or the emulator."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from workbench.emulator import emulating_cpu_launches
from workbench.observation import gpu_target
from workbench.triton_support import require_triton
from workbench.triton_support.targets import TARGETS


class Gpu(NamedTuple):
    """What a kernel is about to be compiled for. Without a target there is no `arch`."""

    arch: int | str | None
    warp_size: int


@contextmanager
def launching(device: torch.device) -> Iterator[Gpu | None]:
    """Make Triton ready for tensors on `device`. Meta tensors need no launch, and get None."""
    require_triton()
    from workbench.triton_support.driver import current_architecture

    if (name := gpu_target.get()) is not None:
        yield Gpu(TARGETS[name].arch, TARGETS[name].warp_size)
    elif device.type == "cuda":
        with torch.cuda.device(device):
            yield Gpu(*current_architecture())
    elif device.type == "cpu":
        with emulating_cpu_launches():
            yield Gpu(None, 32)
    elif device.type == "meta":
        yield None
    else:
        raise ValueError(f"Triton cannot run on device {device}; move the tensors to cuda or cpu.")
