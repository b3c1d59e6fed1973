"""Refuse the launches that Triton's launcher would refuse on the target."""

from workbench.emulator.fake_cuda.context import FakeCuda
from workbench.emulator.fake_cuda.libraries import warn_if_imported_for_another_gpu
from workbench.emulator.fake_cuda.placement import side_of
from workbench.tensors import tensor_behind
from workbench.triton_support.launch import Launch


def admit(cuda: FakeCuda, launch: Launch) -> None:
    warn_if_imported_for_another_gpu(cuda, launch.kernel.module)
    launch.require_allocator()
    tensors = {name: tensor_behind(value) for name, value in launch.variables.items()}
    sides = {side_of(x): name for name, x in tensors.items() if x is not None and x.numel()}
    # A launch on nothing but CPU tensors is taken as meant, as it is in an experiment.
    if "device" in sides and "host" in sides:
        raise ValueError(
            f"{sides['host']} of {launch.kernel.name} is a CPU tensor, which a GPU cannot reach, "
            f"and {sides['device']} is on the GPU; make it with device='cuda'."
        )
