"""`MXTensor`: packed FP4 codes, and a scale byte for each block of them."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from workbench.formats.blocks import check_whole_blocks, checked_block
from workbench.formats.elements import E2M1
from workbench.formats.scales import SCALE_BIAS
from workbench.kernels.cpu import defaults
from workbench.kernels.cpu.codec.plan import plan_dequantize
from workbench.kernels.cpu.runtime import fork_safe, thread_count
from workbench.tensors import as_tensor, empty, float_name
from workbench.tracing import untraceable

Bytes = torch.Tensor | np.ndarray
_SCALE_PADDING_ELEMENTS = 128


@dataclass(frozen=True, init=False, repr=False, eq=False)
class MXTensor:
    """MXFP4 values of logical shape [..., rows, K], in blocks along K.

    `data` is uint8 or float4_e2m1fn_x2, [..., rows, K/2], with element 2i in the low nibble of
    byte i. `scales` is uint8 or float8_e8m0fnu, [..., rows, K/block], or None for unscaled FP4,
    whose K may be odd: give `shape` then. Both are kept as uint8, without a copy.
    """

    data: torch.Tensor
    scales: torch.Tensor | None
    block: int
    shape: torch.Size

    def __init__(
        self,
        data: Bytes,
        scales: Bytes | None,
        block: int = 32,
        *,
        shape: Sequence[int] | None = None,
    ) -> None:
        packed = as_bytes("data", data, torch.float4_e2m1fn_x2)
        if packed.ndim == 0:
            raise ValueError("data has no axes; pass [..., rows, K/2] bytes.")
        *leading, row_bytes = packed.shape
        size = torch.Size((*leading, 2 * row_bytes) if shape is None else checked_sizes(shape))
        if not size or (*size[:-1], (size[-1] + 1) // 2) != packed.shape:
            raise ValueError(
                f"shape = {tuple(size)} does not fit data of shape {tuple(packed.shape)}; "
                "the last axis holds two elements a byte, and the others must be equal."
            )
        block = checked_block(block)
        if scales is not None:
            scales = as_bytes("scales", scales, torch.float8_e8m0fnu)
            check_whole_blocks(size[-1], block)
            if scales.shape != (wanted := (*leading, size[-1] // block)):
                raise ValueError(
                    f"scales has shape {tuple(scales.shape)}, but {tuple(size)} values in blocks "
                    f"of {block} need {wanted}; check block, and cut off any padding."
                )
            if scales.device != packed.device:
                raise ValueError(
                    f"scales is on {scales.device} and data on {packed.device}; use one device."
                )
        vars(self).update(data=packed, scales=scales, block=block, shape=size)

    @classmethod
    @fork_safe
    def from_column_major(
        cls,
        data: Bytes,
        scales: Bytes | None,
        shape: Sequence[int],
        block: int = 32,
        *,
        k_fastest: bool,
    ) -> "MXTensor":
        """Read flat BLAS-style buffers as [..., rows, K]; nibbles pair in storage order.

        `k_fastest` is true for a transposed A or an untransposed B. Batches are outermost.
        `scales` has the same axis order, with its K extent tight or padded to a multiple of
        128 / block; the buffer's size tells which.
        """
        size, block = checked_sizes(shape), checked_block(block)
        if len(size) < 2:
            raise ValueError(f"shape = {size} is no matrix; pass (..., rows, K).")
        flat, count = as_bytes("data", data, torch.float4_e2m1fn_x2).flatten(), math.prod(size)
        if len(flat) != (count + 1) // 2:
            raise ValueError(
                f"data has {len(flat)} bytes, but shape = {size} needs {(count + 1) // 2}; "
                "pass just the packed elements."
            )
        codes = _row_major(unpack_nibbles(flat)[:count], size, k_fastest)
        if scales is None:
            return cls(pack_nibbles(codes), None, block, shape=size)

        check_whole_blocks(size[-1], block)
        flat = as_bytes("scales", scales, torch.float8_e8m0fnu).flatten()
        rows, tight = math.prod(size[:-1]), size[-1] // block
        padded = tight + -tight % max(1, _SCALE_PADDING_ELEMENTS // block)
        if len(flat) not in (rows * tight, rows * padded):
            raise ValueError(
                f"scales has {len(flat)} bytes, but shape = {size} with block = {block} needs "
                f"{rows * tight}, or {rows * padded} when padded."
            )
        extent = tight if len(flat) == rows * tight else padded
        table = _row_major(flat, (*size[:-1], extent), k_fastest)
        return cls(pack_nibbles(codes), table[..., :tight].contiguous(), block)

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + (0 if self.scales is None else self.scales.nbytes)

    def to(self, device: torch.device | str) -> "MXTensor":
        if isinstance(device, torch.dtype):
            raise TypeError(f"device = {device} is a dtype; for values, use .dequantize({device}).")
        device = torch.device(device)
        if device.type != "meta":
            require_values(repr(self), self.data)
        return self._map(lambda tensor: tensor.to(device))

    @untraceable
    @fork_safe
    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The values, rounded to nearest even in `dtype`; float64 holds all of them exactly."""
        name = float_name("dtype", dtype)
        if self.data.is_meta:
            return self.data.new_empty(self.shape, dtype=dtype)
        source = self.to("cpu")
        data = source.data.contiguous()
        out = empty((*data.shape[:-1], 2 * data.shape[-1]), dtype)
        if source.scales is None:
            block = math.gcd(out.numel(), 32)
            scales = data.new_full((out.numel() // block,), SCALE_BIAS)
        else:
            block, scales = self.block, source.scales.contiguous()
        launch = plan_dequantize(name, E2M1, scales.numel(), block, thread_count(), defaults.CODEC)
        launch(values=out, data=data, scales=scales)
        return out[..., : self.shape[-1]].contiguous().to(self.device)

    @fork_safe
    def __getitem__(self, index: Any) -> "MXTensor":
        """Index the leading axes. K stays whole, since its elements share bytes and scales."""
        parts = index if isinstance(index, tuple) else (index,)
        has_ellipsis = any(part is Ellipsis for part in parts)
        whole_k = isinstance(parts[-1], slice) and parts[-1] == slice(None) if parts else False
        reach = sum(_axes_taken(part) for part in parts)
        reaches_k = reach >= len(self.shape) or (has_ellipsis and parts[-1] is not Ellipsis)
        if reaches_k and not whole_k:
            raise IndexError(
                f"index {index!r} reaches the packed last axis of shape {tuple(self.shape)}; "
                "index the leading axes only, or dequantize first."
            )
        return self._map(lambda tensor: tensor[index])

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        scaling = "unscaled" if self.scales is None else f"block={self.block}"
        return f"MXTensor(shape={tuple(self.shape)}, {E2M1.name}, {scaling}, device={self.device})"

    def _map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "MXTensor":
        data, scales = change(self.data), None if self.scales is None else change(self.scales)
        return MXTensor(data, scales, self.block, shape=(*data.shape[:-1], self.shape[-1]))


def require_values(name: str, tensor: torch.Tensor) -> None:
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device, so it has no values; pass a real tensor.")


def unpack_nibbles(data: torch.Tensor) -> torch.Tensor:
    return torch.stack((data & 15, data >> 4), dim=-1).flatten(-2)


def pack_nibbles(codes: torch.Tensor) -> torch.Tensor:
    codes = torch.nn.functional.pad(codes, (0, codes.shape[-1] % 2))
    return (codes[..., ::2] | codes[..., 1::2] << 4).contiguous()


def _row_major(flat: torch.Tensor, shape: tuple[int, ...], k_fastest: bool) -> torch.Tensor:
    *batch, rows, k = shape
    return flat.reshape(shape) if k_fastest else flat.reshape(*batch, k, rows).mT


def _axes_taken(part: Any) -> int:
    if part is None or part is Ellipsis:
        return 0
    if isinstance(part, torch.Tensor | np.ndarray | list | bool):
        mask = torch.as_tensor(part)
        return mask.ndim if mask.dtype == torch.bool else 1
    return 1


def checked_sizes(shape: Sequence[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(operator.index(size) for size in shape)
    except TypeError:
        raise TypeError(f"shape = {shape!r} is not a tuple of integers; pass (rows, K).") from None
    if any(size < 0 for size in sizes):
        raise ValueError(f"shape = {sizes} has a negative size; pass (..., rows, K).")
    return sizes


def as_bytes(name: str, value: Bytes, packed_dtype: torch.dtype) -> torch.Tensor:
    tensor = as_tensor(name, value)
    if tensor.dtype not in (torch.uint8, packed_dtype):
        raise TypeError(
            f"{name} has dtype {tensor.dtype}; pass torch.uint8 or {packed_dtype}. "
            "To encode real numbers, call wb.mx.quantize."
        )
    return tensor.detach().view(torch.uint8)
