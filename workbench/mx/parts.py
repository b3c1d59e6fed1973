"""Check and pack the parts of an `MXTensor`."""

import math
import operator
from collections.abc import Sequence
from numbers import Real

import numpy as np
import torch

from workbench.formats.blocks import FORMATS, BlockFormat
from workbench.tensors import as_tensor

Bytes = torch.Tensor | np.ndarray


def require_values(name: str, tensor: torch.Tensor) -> None:
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device, so it has no values; pass a real tensor.")


def unpack_nibbles(data: torch.Tensor) -> torch.Tensor:
    return torch.stack((data & 15, data >> 4), dim=-1).flatten(-2)


def pack_nibbles(codes: torch.Tensor) -> torch.Tensor:
    codes = torch.nn.functional.pad(codes, (0, codes.shape[-1] % 2))
    return (codes[..., ::2] | codes[..., 1::2] << 4).contiguous()


def checked_sizes(shape: Sequence[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(operator.index(size) for size in shape)
    except TypeError:
        raise TypeError(f"shape = {shape!r} is not a tuple of integers; pass (rows, K).") from None
    if any(size < 0 for size in sizes):
        raise ValueError(f"shape = {sizes} has a negative size; pass (..., rows, K).")
    return sizes


def is_wrapper(value: object) -> bool:
    """Such a tensor, as torchao's are, has a float dtype but not its memory."""
    return hasattr(value, "__tensor_flatten__")


def as_narrow_tensor(name: str, value: object) -> torch.Tensor:
    """Also takes arrays of ml_dtypes' float8 types, which torch has under the same names."""
    if isinstance(value, np.ndarray) and value.dtype.name.startswith("float8"):
        dtype = getattr(torch, value.dtype.name, None)
        if dtype is None:
            raise TypeError(f"{name} has dtype {value.dtype}, which torch lacks; use bfloat16.")
        return as_tensor(name, value.view(np.uint8)).view(dtype)
    return as_tensor(name, value)


def as_bytes(name: str, value: object, *dtype_names: str) -> torch.Tensor:
    """`value` is uint8, or has one of the dtypes named."""
    tensor, allowed = as_narrow_tensor(name, value), dict.fromkeys(("uint8", *dtype_names))
    if (given := str(tensor.dtype).removeprefix("torch.")) not in allowed:
        fitting = [
            f'format="{each.name}"'
            for each in FORMATS.values()
            if given == (each.element if name == "data" else each.scale).dtype_name
        ]
        advice = "To encode real numbers, call wb.mx.quantize."
        if not tensor.is_floating_point():
            advice = "If it holds the packed bytes, use .view(torch.uint8)."
        if fitting:
            belongs = f"That dtype belongs to {' or '.join(fitting)}."
            advice = belongs if tensor.is_floating_point() else f"{belongs} {advice}"
        raise TypeError(
            f"{name} has dtype {tensor.dtype}; pass torch.{' or torch.'.join(allowed)}. {advice}"
        )
    return tensor.detach().view(torch.uint8)


def as_tensor_scale(
    value: float | Bytes | None, format: BlockFormat, data: torch.Tensor
) -> torch.Tensor | None:
    """float32 on `data`'s device: a scalar, or [..., 1, 1] with one for each of its matrices."""
    if value is None:
        return None
    if not format.has_tensor_scale:
        raise ValueError(f"tensor_scale is given, but {format} has none; pass it to gemm as alpha.")
    if isinstance(value, Real | np.generic | list | tuple) and not isinstance(value, bool):
        value = np.array(value, np.float64)
    scale, batch = as_tensor("tensor_scale", value).detach(), data.shape[:-2]
    if not scale.is_floating_point():
        raise TypeError(f"tensor_scale has dtype {scale.dtype}; pass a float.")
    scale = scale.to(data.device, torch.float32)
    if scale.numel() == 1:
        return scale.reshape(())
    if scale.shape not in (batch, (*batch, 1, 1)):
        each = f", or {math.prod(batch)} of shape {tuple(batch)}: one a matrix" if batch else ""
        raise ValueError(f"tensor_scale has shape {tuple(scale.shape)}; pass one number{each}.")
    return scale.reshape(*batch, 1, 1)
