"""Notice a torch that no longer goes through our patches of autograd.

A custom backward pass would see CPU tensors there. A library would then take its CPU branch, and
its kernels would go unchecked without a word.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from workbench.emulator.fake_cuda.context import FakeCuda, required_cuda, unsupported
from workbench.emulator.fake_cuda.placement import torch_modes
from workbench.triton_support.device import Device, current_device
from workbench.triton_support.targets import Target

_has_passed = False


class _Probe(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    @staticmethod
    def backward(_: Any, gradient: torch.Tensor) -> torch.Tensor:
        if required_cuda().side_of(gradient.clone()) != "device":  # Only our modes mark a clone.
            raise unsupported("a custom backward pass would see CPU tensors")
        return gradient


_probe: Any = _Probe.apply  # Libraries bind it before any block, too.


class _ProbingDevice(Device):
    """The backward pass that it runs is the check itself."""


def require_gradients_on_the_gpu(target: Target) -> None:
    """Try a tiny backward pass before the process's first real one.

    Any sooner, it could start autograd's threads in a process that means to fork. It runs in a new
    thread, which has none of the caller's modes, transforms or captures.
    """
    global _has_passed
    if not _has_passed and not isinstance(current_device.get(), _ProbingDevice):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(_run_probe, target).result()
        _has_passed = True


def _run_probe(target: Target) -> None:
    device = _ProbingDevice(target)
    device.cuda = FakeCuda(target)
    current_device.set(device)
    with torch_modes(device.cuda):
        x = torch.ones(0, device="cuda", requires_grad=True)  # It takes none of the GPU's memory.
        _probe(x).neg().cpu().sum().backward()
