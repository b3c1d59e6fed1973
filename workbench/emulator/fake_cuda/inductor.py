"""What `torch.compile` and the code that it writes see under the fake CUDA."""

import sys
from types import ModuleType
from typing import Any

import torch
import torch.utils._triton

from workbench.emulator.fake_cuda.context import FakeCuda, active_cuda, required_cuda
from workbench.emulator.fake_cuda.sides import GPU

_compile = torch.compile


def keep_eager(cuda: FakeCuda, *, if_imported: bool = False) -> None:
    """Make `torch.compile` run eagerly, or it would build CPU code for GPU tensors."""
    waits = if_imported and "torch._dynamo" not in sys.modules  # It takes seconds to import.
    if cuda.places_tensors and not (cuda.is_eager or waits):
        cuda.undo.enter_context(torch.compiler.set_stance("force_eager"))
        cuda.is_eager = True


def _compile_later(*args: Any, **kwargs: Any) -> Any:
    if cuda := active_cuda():
        keep_eager(cuda)
    return _compile(*args, **kwargs)


def _empty_strided(size: Any, stride: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device=GPU)


def _has_tma() -> bool:
    return required_cuda().target.backend == "cuda" and required_cuda().target.capability >= (9, 0)


ANSWERS: dict[ModuleType, dict[str, Any]] = {
    torch: {"compile": _compile_later},
    torch.utils._triton: {
        "has_triton": lambda: True,
        **dict.fromkeys(("has_triton_tma", "has_triton_tma_device"), _has_tma),
        "has_triton_stable_tma_api": _has_tma,
        "has_triton_tensor_descriptor_host_tma": _has_tma,
    },
    # The launchers that Inductor writes import these two.
    torch._C: {"_cuda_getCurrentRawStream": lambda _device: 0},
    torch._C._dynamo.guards: {"_empty_strided_cuda": _empty_strided},
}
