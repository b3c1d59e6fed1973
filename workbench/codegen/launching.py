"""Where a launch of our own Triton kernels goes: a GPU, the compiler alone, or the interpreter."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import NamedTuple

import torch

from workbench.kernels.gpu.targets import TARGETS
from workbench.observation import gpu_target


class Gpu(NamedTuple):
    """What a kernel is about to be compiled for. The interpreter has no `arch`."""

    arch: int | str | None
    warp_size: int


def require_triton() -> ModuleType:
    try:
        return importlib.import_module("triton")
    except ImportError as error:
        raise ImportError(
            "This needs Triton, which is not installed; on Linux, run `pip install triton`."
        ) from error


@contextmanager
def launching(device: torch.device) -> Iterator[Gpu | None]:
    """Make Triton ready for tensors on `device`. Meta tensors need no launch, and get None."""
    require_triton()
    from workbench.kernels.gpu import private_api

    if (name := gpu_target.get()) is not None:
        yield Gpu(TARGETS[name].arch, TARGETS[name].warp_size)
    elif device.type == "cuda":
        with torch.cuda.device(device):
            yield Gpu(*private_api.current_architecture())
    elif device.type == "cpu":
        with private_api.interpreting():
            yield Gpu(None, 32)
    elif device.type == "meta":
        yield None
    else:
        raise ValueError(f"Triton cannot run on device {device}; move the tensors to cuda or cpu.")
