"""`torch.compile` under the fake CUDA: Dynamo and Inductor work as they would on the target.

A compiler needs no memory, only fake tensors, and those can be on "cuda" in any build of torch. So
a GPU tensor is traced as one that truly is there. The code that comes out then runs under the fake
CUDA like anyone's. Neither package is imported for this, since that takes seconds.
"""

from contextlib import ExitStack

from workbench.emulator.fake_cuda.compiling import dynamo, helion, inductor, templates
from workbench.emulator.fake_cuda.compiling.caches import for_target, refresh
from workbench.emulator.fake_cuda.context import unwrapped
from workbench.patches import Patch, when_imported
from workbench.triton_support import inductor as kernels

__all__ = ["for_target", "patch"]


def patch(undo: ExitStack) -> None:
    patches: dict[str, Patch] = {
        "torch._dynamo": dynamo.patch,
        "torch._dynamo.device_interface": inductor.patch_interface,
        "torch._inductor.async_compile": inductor.patch_workers,
        "torch._inductor.compile_fx": inductor.patch_compiler,
        "torch._inductor.codegen.simd": templates.patch_code,
        "torch._inductor.select_algorithm": templates.patch_choice,
        "torch._inductor.runtime.triton_heuristics": kernels.patch,
        "torch._inductor.runtime.hints": lambda *_: refresh(),
        "torch._inductor.template_heuristics.triton": lambda *_: refresh(),
        "helion.runtime.kernel": helion.patch_kernels,
        "helion._compiler.compile_environment": helion.patch_compiler,
    }
    when_imported(undo, patches, unwrapped)
