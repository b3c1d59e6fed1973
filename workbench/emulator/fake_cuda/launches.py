"""Refuse the launches that Triton's launcher would refuse on the target."""

import torch

from workbench.emulator.fake_cuda.context import FakeCuda
from workbench.emulator.fake_cuda.libraries import warn_if_imported_for_another_gpu
from workbench.tensors import tensor_behind
from workbench.triton_support.launch import Launch


def admit(cuda: FakeCuda, launch: Launch) -> None:
    cuda.require_own_process()
    warn_if_imported_for_another_gpu(cuda, launch.kernel.module)
    given = launch.variables | launch.allocate_scratch()
    tensors = {name: tensor_behind(value) for name, value in given.items()}
    # An empty tensor and a meta tensor have a null pointer, which Triton lets through.
    with torch._C.DisableTorchFunction():
        sides = {
            key: cuda.side_of(x) for key, x in tensors.items() if x is not None and x.data_ptr()
        }
    if cuda.takes_cpu_launches and "device" not in sides.values():
        return
    for name in (name for name, side in sides.items() if side == "host"):
        at = f" (at {list(tensors).index(name)})" if cuda.target.backend == "hip" else ""
        error = ValueError(f"Pointer argument{at} cannot be accessed from Triton (cpu tensor?)")
        error.add_note(
            f"{name} of {launch.kernel.name} is a CPU tensor; make it with device='cuda', or move "
            "it with .cuda(), inside the block."
        )
        raise error
