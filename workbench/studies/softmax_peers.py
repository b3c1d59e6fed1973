"""The softmaxes that ours is timed against. Each writes to an output allocated beforehand."""

from collections.abc import Callable
from typing import Any

import torch

from workbench.experiment import Variant
from workbench.ops.softmax import softmax
from workbench.studies.onnx_session import bound_session, run_session, without_onnx_runtime

Kernel = Callable[[torch.Tensor, int, torch.Tensor], torch.Tensor]


def preallocated(kernel: Kernel, **options: Any) -> Variant:
    return Variant(kernel, prepare=lambda x, dim: (x, dim, torch.empty_like(x)), **options)


def ours(x: torch.Tensor, dim: int, out: torch.Tensor) -> torch.Tensor:
    return softmax(x, dim, out=out)


def torch_softmax(x: torch.Tensor, dim: int, out: torch.Tensor) -> torch.Tensor:
    return torch.softmax(x, dim, out=out)


def unfused(x: torch.Tensor, dim: int, out: torch.Tensor) -> torch.Tensor:
    """Five kernels, which read the whole tensor five times and write it three times."""
    torch.sub(x, x.amax(dim, keepdim=True), out=out).exp_()
    return out.div_(out.sum(dim, keepdim=True))


def onnx_runtime() -> Variant:
    def skip(dtype: str) -> str | None:
        return without_onnx_runtime() or (None if dtype == "f32" else "compared in f32 only")

    def prepare(x: torch.Tensor, dim: int) -> tuple[Any, ...]:
        return bound_session("Softmax", x, torch.empty_like(x), {}, axis=dim)

    return Variant(run_session, prepare=prepare, skip=skip)
