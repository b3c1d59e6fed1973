"""Where a launch of our own Triton kernels goes: a GPU, the compiler alone, or the emulator."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from workbench.emulator import emulating_cpu_launches
from workbench.triton_support import require_triton
from workbench.triton_support.device import current_device
from workbench.triton_support.targets import Target


class Gpu(NamedTuple):
    """What a kernel is about to be compiled for."""

    arch: int | str
    warp_size: int

    @classmethod
    def of(cls, target: Target) -> "Gpu":
        return cls(target.arch, target.warp_size)


@contextmanager
def launching(device: torch.device) -> Iterator[Gpu | None]:
    """Make Triton ready for tensors on `device`. Meta tensors need no launch, and get None."""
    require_triton()
    from workbench.triton_support.driver import current_architecture

    if (gpu := current_device.get()) and gpu.traces:
        yield Gpu.of(gpu.target)
    elif device.type == "cuda":
        with torch.cuda.device(device):
            yield Gpu(*current_architecture())
    elif device.type == "cpu":
        with emulating_cpu_launches():
            gpu = current_device.get()
            assert gpu is not None
            yield Gpu.of(gpu.target)
    elif device.type == "meta":
        yield None
    else:
        raise ValueError(f"Triton cannot run on device {device}; move the tensors to cuda or cpu.")
