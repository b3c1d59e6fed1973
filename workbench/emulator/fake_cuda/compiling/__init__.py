"""`torch.compile` under the fake CUDA: Dynamo and Inductor work as they would on the target.

A compiler needs no memory, only fake tensors, and those can be on "cuda" in any build of torch. So
a GPU tensor is traced as one that truly is there. The code that comes out then runs under the fake
CUDA like anyone's. Neither package is imported for this, since that takes seconds.
"""

from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import torch

from workbench.emulator.fake_cuda.compiling import caches, dynamo, helion, inductor, templates
from workbench.emulator.fake_cuda.compiling.caches import for_target, refresh
from workbench.emulator.fake_cuda.context import unsupported, unwrapped
from workbench.patches import Patch, when_imported
from workbench.triton_support import inductor as kernels

__all__ = ["for_target", "patch"]

_IN_EVERY_TORCH: dict[str, Patch] = {
    "torch._dynamo.device_interface": inductor.patch_interface,
    "torch._inductor.async_compile": inductor.patch_workers,
    "torch._inductor.compile_fx": inductor.patch_compiler,
    "torch._inductor.codegen.simd": templates.patch_code,
    "torch._inductor.select_algorithm": templates.patch_choice,
    "torch._inductor.runtime.triton_heuristics": kernels.patch,
    "torch._inductor.runtime.hints": lambda *_: refresh(),
    "torch._inductor.choices": lambda *_: refresh(),
}


def patch(undo: ExitStack) -> None:
    patches: dict[str, Patch] = {
        "torch._dynamo": _patch_dynamo,
        **_IN_EVERY_TORCH,
        "torch._inductor.heuristics.triton_codegen": caches.register_amd_heuristics,
        "helion.runtime.kernel": helion.patch_kernels,
        "helion._compiler.compile_environment": helion.patch_compiler,
    }
    when_imported(undo, patches, unwrapped)


def _patch_dynamo(undo: ExitStack, module: Any) -> None:
    for name in _IN_EVERY_TORCH:
        _require_module(name)
    dynamo.patch(undo, module)


@cache
def _require_module(name: str) -> None:
    """A module that has moved is never imported by its old name, so its patch would not apply.
    Its file is looked for, since torch may leave an alias in `sys.modules`."""
    path = Path(torch.__file__).parents[1].joinpath(*name.split("."))
    if not (path.with_suffix(".py").exists() or path.is_dir()):
        raise unsupported(f"{name} is gone")
