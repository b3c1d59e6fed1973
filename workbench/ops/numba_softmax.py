"""The Numba path of `softmax`. Plans are remembered, since a small softmax is mostly call."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from workbench.tensors import FLOAT_NAMES

Launch = Callable[..., None]
_Problem = tuple[str, torch.Size, tuple[int, ...], tuple[int, ...], int, bool]


def numba_softmax(
    x: torch.Tensor,
    out: torch.Tensor,
    dim: int,
    vector_bits: int | None,
    zero_masked: bool,
    algorithm: str = "auto",
) -> None:
    """Launch on checked arguments. `algorithm` forces one kernel, for the study of them."""
    problem = FLOAT_NAMES[x.dtype], x.shape, x.stride(), out.stride(), dim, zero_masked
    _plan(problem, torch.get_num_threads(), vector_bits, algorithm)(x.data_ptr(), out.data_ptr())


def numba_backward(y: torch.Tensor, g: torch.Tensor, out: torch.Tensor) -> None:
    """Along the last axis of three contiguous tensors of one shape and dtype."""
    width = y.shape[-1]
    launch = _backward_plan(y.dtype, y.numel() // width, width, torch.get_num_threads())
    launch(y=y, g=g, out=out)


@lru_cache(maxsize=1024)
def contiguous_plan(dtype: torch.dtype, shape: torch.Size, dim: int, threads: int) -> Launch | None:
    """For contiguous tensors and the default options; None where there is nothing to launch."""
    if dtype not in FLOAT_NAMES or not shape.numel() or not -len(shape) <= dim < len(shape):
        return None
    strides = tuple(shape[axis + 1 :].numel() for axis in range(len(shape)))
    problem = FLOAT_NAMES[dtype], shape, strides, strides, dim % len(shape), False
    return _plan(problem, threads, None, "auto")


def widest_cpu_vector_bits() -> int:
    from workbench.kernels.cpu.defaults import SOFTMAX

    return SOFTMAX.isa.vector_bits


def forget_plans() -> None:
    """They are kept without their config, whose hashing would show in a small call."""
    for cached in (contiguous_plan, _plan, _backward_plan):
        cached.cache_clear()


@lru_cache(maxsize=1024)
def _plan(problem: _Problem, threads: int, vector_bits: int | None, algorithm: Any) -> Launch:
    from workbench.kernels.cpu.defaults import SOFTMAX  # Numba is slow to import
    from workbench.kernels.cpu.softmax.plan import plan

    if vector_bits is not None and vector_bits > (widest := SOFTMAX.isa.vector_bits):
        raise ValueError(
            f"vector_bits = {vector_bits} is wider than this CPU's; use at most {widest}."
        )
    return plan(*problem, threads, replace(SOFTMAX, vector_bits=vector_bits, algorithm=algorithm))


@lru_cache(maxsize=1024)
def _backward_plan(dtype: torch.dtype, rows: int, width: int, threads: int) -> Launch:
    from workbench.kernels.cpu.defaults import SOFTMAX
    from workbench.kernels.cpu.softmax.plan import plan_backward

    return plan_backward(FLOAT_NAMES[dtype], rows, width, threads, SOFTMAX)
