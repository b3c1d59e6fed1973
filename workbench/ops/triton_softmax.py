"""The Triton path of `softmax`: choose the width of a load, and present the tensors as rows."""

import math
import operator
from typing import TYPE_CHECKING

import torch

from workbench.codegen.launching import launching
from workbench.triton_support.device import is_tracing

if TYPE_CHECKING:
    from workbench.kernels.gpu.softmax.plan import Loads

WIDEST_BITS = 128


def triton_softmax(
    x: torch.Tensor, out: torch.Tensor, dim: int, vector_bits: int | None, zero_masked_rows: bool
) -> None:
    """Write the softmax of the non-empty `x` to `out`, which has been checked and may be `x`."""
    if dim != x.ndim - 1:
        x, out = x.movedim(dim, -1), out.movedim(dim, -1)
    if vector_bits is not None:
        _require_width(vector_bits, x=x, out=out)

    source, destination = _as_rows(x), _as_rows(out)
    if source is None:
        source = x.clone(memory_format=torch.contiguous_format).view(-1, x.shape[-1])
    staged = destination is None
    if destination is None:
        destination = torch.empty_like(source, memory_format=torch.contiguous_format)

    with launching(x.device) as gpu:
        from workbench.kernels.gpu.softmax.plan import Loads, launch

        if vector_bits is None:
            loads = _widest_loads(source, destination)
        else:
            loads = Loads(vector_bits // (8 * x.itemsize), peel=False)
        if gpu is not None:
            launch(source, destination, loads, zero_masked_rows, gpu)
    if staged and not is_tracing():  # Under `inspect` no kernel has written anything.
        out.copy_(destination.view(out.shape))


def triton_backward(y: torch.Tensor, g: torch.Tensor, out: torch.Tensor) -> None:
    """Along the last axis of three contiguous tensors of one shape and dtype. `out` is new."""
    y, g, out = (each.view(-1, y.shape[-1]) for each in (y, g, out))
    y, g = (each.clone() if each.data_ptr() % 16 else each for each in (y, g))
    with launching(y.device) as gpu:
        from workbench.kernels.gpu.softmax.plan import launch_backward

        if gpu is not None:
            launch_backward(y, g, out, _widest_loads(y, out), gpu)


def _widest_loads(x: torch.Tensor, out: torch.Tensor) -> "Loads":
    """A wide row need not be aligned, so long as it lies as far off in `out` as in `x`."""
    from workbench.kernels.gpu.softmax.plan import MIN_PEELED_COLS, Loads

    widest, counts = WIDEST_BITS // (8 * x.itemsize), (_counts(x).values(), _counts(out).values())
    aligned = math.gcd(widest, *counts[0], *counts[1])
    alike = math.gcd(widest, *map(operator.sub, *counts))
    is_peeled = alike > aligned and x.shape[1] >= MIN_PEELED_COLS
    return Loads(alike if is_peeled else aligned, is_peeled)


def _as_rows(tensor: torch.Tensor) -> torch.Tensor | None:
    """A 2-D view with contiguous rows, in memory that starts aligned; None if there is none."""
    if not _rows_are_contiguous(tensor) or tensor.untyped_storage().data_ptr() % 16:
        return None
    try:
        return tensor if tensor.ndim == 2 else tensor.view(-1, tensor.shape[-1])
    except RuntimeError:
        return None


def _rows_are_contiguous(tensor: torch.Tensor) -> bool:
    return tensor.stride(-1) == 1 or tensor.shape[-1] == 1


def _counts(tensor: torch.Tensor) -> dict[str, int]:
    """Everything, in elements, that the width of a load must divide."""
    *outer, length = tensor.shape
    strides = [stride for size, stride in zip(outer, tensor.stride(), strict=False) if size > 1]
    return {
        "row length": length,
        "row stride": math.gcd(*strides),
        "offset from a 16-byte boundary": tensor.data_ptr() % 16 // tensor.itemsize,
    }


def _require_width(vector_bits: int, **tensors: torch.Tensor) -> None:
    if vector_bits > WIDEST_BITS:
        raise ValueError(
            f"vector_bits = {vector_bits} is wider than a Triton load; pass at most {WIDEST_BITS}."
        )
    for name, tensor in tensors.items():
        vec = vector_bits // (8 * tensor.itemsize)
        if vec > 1 and not _rows_are_contiguous(tensor):
            raise ValueError(
                f"vector_bits = {vector_bits} needs contiguous rows, but {name} has stride "
                f"{tensor.stride(-1)} along dim; make dim contiguous, or pass vector_bits=None."
            )
        for what, count in _counts(tensor).items():
            if count % vec:
                raise ValueError(
                    f"vector_bits = {vector_bits} is {vec} elements, which does not divide the "
                    f"{what} of {name}, {count}; pass vector_bits=None for the widest that does."
                )
