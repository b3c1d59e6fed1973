"""`MXTensor`: small numbers, and a scale for each block of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from workbench.formats.blocks import (
    FORMATS,
    MXFP4,
    Block,
    BlockFormat,
    block_for,
    check_whole_blocks,
    checked_block,
    checked_format,
    tile_of,
)
from workbench.kernels.cpu import defaults
from workbench.kernels.cpu.codec.plan import plan_dequantize
from workbench.kernels.cpu.runtime import fork_safe, thread_count
from workbench.mx.epilogue import round_once
from workbench.mx.float_scales import by_element, by_row, checked_table
from workbench.mx.parts import (
    Bytes,
    as_bytes,
    as_tensor_scale,
    checked_sizes,
    pack_nibbles,
    require_values,
    unpack_nibbles,
)
from workbench.tensors import empty, float_name
from workbench.tracing import untraceable

_SCALE_PADDING_ELEMENTS = 128


@dataclass(frozen=True, init=False, repr=False, eq=False)
class MXTensor:
    """Values of logical shape [..., rows, K] in a block format.

    `data` is [..., rows, K/2] for FP4, with element 2i in the low nibble of byte i, and
    [..., rows, K] for FP6 and FP8. `scales` is [..., rows, K/block], or None for unscaled
    elements; FP4's K may then be odd, which `shape` says. Both are uint8 or torch's own type for
    them, and are kept as uint8, without a copy.

    NVFP4's `tensor_scale` multiplies. It is one number, or one for each matrix.

    Under float scales `block` is (rows, columns), where -1 is a whole axis. `scales` is then
    float32 [..., ceil(rows / block[0]), ceil(K / block[1])], and multiplies.
    """

    data: torch.Tensor
    scales: torch.Tensor | None
    block: Block
    shape: torch.Size
    format: BlockFormat = MXFP4
    tensor_scale: torch.Tensor | None = None

    def __init__(
        self,
        data: Bytes,
        scales: Bytes | float | None,
        block: Block | None = None,
        *,
        shape: Sequence[int] | None = None,
        format: str | BlockFormat = "mxfp4",
        tensor_scale: float | Bytes | None = None,
    ) -> None:
        format = checked_format(format)
        packed = as_bytes("data", data, format.element.dtype_name)
        if packed.ndim == 0:
            raise ValueError("data has no axes; pass [..., rows, bytes].")
        (*leading, row_bytes), per_byte = packed.shape, format.element.per_byte
        whole = (*leading, per_byte * row_bytes)
        size = torch.Size(whole if shape is None else checked_sizes(shape))
        if not size or (*size[:-1], math.ceil(size[-1] / per_byte)) != packed.shape:
            raise ValueError(
                f"shape = {tuple(size)} does not fit data of shape {tuple(packed.shape)}; "
                f"the last axis holds {'two elements' if per_byte == 2 else 'one element'} a "
                "byte, and the others must be equal."
            )
        if scales is None:
            block = block_for(format, block)
        elif format.has_float_scales:
            scales, block = checked_table(scales, block, format, packed)
        else:
            scales = as_bytes("scales", scales, format.scale.dtype_name)
            block = block_for(format, block)
            check_whole_blocks(size[-1], block)
            if scales.shape != (wanted := (*leading, size[-1] // block)):
                raise ValueError(
                    f"scales has shape {tuple(scales.shape)}, but {tuple(size)} {format} values in "
                    f"blocks of {block} need {wanted}; check format and block, and cut off any "
                    "padding."
                )
        if scales is not None and scales.device != packed.device:
            raise ValueError(
                f"scales is on {scales.device} and data on {packed.device}; use one device."
            )
        vars(self).update(data=packed, scales=scales, block=block, shape=size, format=format)
        vars(self).update(tensor_scale=as_tensor_scale(tensor_scale, format, packed))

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
        """Read flat BLAS-style MXFP4 buffers as [..., rows, K]; nibbles pair in storage order.

        `k_fastest` is true for a transposed A or an untransposed B. Batches are outermost.
        `scales` has the same axis order, with its K extent tight or padded to a multiple of
        128 / block; the buffer's size tells which.
        """
        size, block = checked_sizes(shape), checked_block(block)
        if len(size) < 2:
            raise ValueError(f"shape = {size} is no matrix; pass (..., rows, K).")
        flat, count = as_bytes("data", data, MXFP4.element.dtype_name).flatten(), math.prod(size)
        if len(flat) != (count + 1) // 2:
            raise ValueError(
                f"data has {len(flat)} bytes, but shape = {size} needs {(count + 1) // 2}; "
                "pass just the packed elements."
            )
        codes = _row_major(unpack_nibbles(flat)[:count], size, k_fastest)
        if scales is None:
            return cls(pack_nibbles(codes), None, block, shape=size)

        check_whole_blocks(size[-1], block)
        flat = as_bytes("scales", scales, MXFP4.scale.dtype_name).flatten()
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
    def tile(self) -> tuple[int, int]:
        """The rows and columns that a whole block covers."""
        return tile_of(self.block, self.shape)

    @property
    def nbytes(self) -> int:
        parts = self.data, self.scales, self.tensor_scale
        return sum(part.nbytes for part in parts if part is not None)

    def to(self, device: torch.device | str) -> "MXTensor":
        if isinstance(device, torch.dtype):
            raise TypeError(f"device = {device} is a dtype; for values, use .dequantize({device}).")
        device = torch.device(device)
        if device.type != "meta":
            require_values(repr(self), self.data)
        scales = None if self.scales is None else self.scales.to(device)
        return self._with(self.data.to(device), scales, self.tensor_scale)

    @untraceable
    @fork_safe
    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The values, rounded to nearest even in `dtype`; float64 holds all of them exactly."""
        name = float_name("dtype", dtype)
        if self.data.is_meta:
            return self.data.new_empty(self.shape, dtype=dtype)
        source, gain = self.to("cpu"), self.tensor_scale
        if dtype.itemsize == 2 and (gain is not None or self.format.has_float_scales):
            # The way through float32 would round twice.
            return round_once(source.dequantize(torch.float64), dtype).to(self.device)
        if self.format.has_float_scales:
            element = getattr(torch, self.format.element.dtype_name)
            out = source.data.view(element).to(dtype, memory_format=torch.contiguous_format)
            if source.scales is not None:
                out *= by_element(source.scales, self.block, self.shape)
            return out.to(self.device)
        data = source.data.contiguous()
        out = empty((*data.shape[:-1], self.format.element.per_byte * data.shape[-1]), dtype)
        if source.scales is None:
            block = math.gcd(out.numel(), 32)
            scales = data.new_full((out.numel() // block,), self.format.scale.one)
        else:
            block, scales = self.block, source.scales.contiguous()
        threads = thread_count()
        launch = plan_dequantize(name, self.format, scales.numel(), block, threads, defaults.CODEC)
        launch(values=out, data=data, scales=scales)
        if source.tensor_scale is not None:
            out *= source.tensor_scale
        return out[..., : self.shape[-1]].contiguous().to(self.device)

    @fork_safe
    def __getitem__(self, index: Any) -> "MXTensor":
        """Index the leading axes. K stays whole, since its elements share bytes and scales.

        Where that cuts across blocks of several rows, each row gets a block of its own.
        """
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
        if self.scales is not None and self.format.has_float_scales and self.block[0] != 1:
            return self._tiles_at(self.scales, index)
        scales = None if self.scales is None else self.scales[index]
        return self._with(self.data[index], scales, self._tensor_scale_at(index))

    def __len__(self) -> int:
        return self.shape[0]

    def __getstate__(self) -> dict[str, Any]:
        """The format goes by name, so that `torch.load` need trust no class but this one."""
        is_listed = FORMATS.get(self.format.name) == self.format
        return vars(self) | {"format": self.format.name if is_listed else self.format}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, format=checked_format(state.get("format", MXFP4)))

    def __repr__(self) -> str:
        scaling = "unscaled" if self.scales is None else f"block={self.block}"
        kind = self.format.element.name if self.format == MXFP4 else self.format.name
        return f"MXTensor(shape={tuple(self.shape)}, {kind}, {scaling}, device={self.device})"

    def _with(
        self, data: torch.Tensor, scales: torch.Tensor | None, tensor_scale: torch.Tensor | None
    ) -> "MXTensor":
        shape = (*data.shape[:-1], self.shape[-1])
        return MXTensor(
            data, scales, self.block, shape=shape, format=self.format, tensor_scale=tensor_scale
        )

    def _tiles_at(self, table: torch.Tensor, index: Any) -> "MXTensor":
        data, scales = self.data[index], by_row(table, self.block, self.shape)[index]
        numbers = torch.arange(math.prod(table.shape[:-1]), device="cpu")
        numbers = by_row(numbers.reshape(*table.shape[:-1], 1), self.block, self.shape)
        sources = numbers.to(table.device)[index]  # For each new row, its row of the table.
        if data.ndim > 1 and not data.is_meta:
            firsts = ..., slice(None, None, tile_of(self.block, data.shape)[0]), slice(None)
            if torch.equal(by_row(sources[firsts], self.block, data.shape), sources):
                return self._with(data, scales[firsts].contiguous(), None)
        return MXTensor(data, scales, (1, self.block[1]), format=self.format)

    def _tensor_scale_at(self, index: Any) -> torch.Tensor | None:
        if self.tensor_scale is None or self.tensor_scale.ndim == 0:
            return self.tensor_scale
        gains = self.tensor_scale.expand(*self.shape[:-1], 1)[index]
        if gains.ndim == 1 or not gains.numel():
            return gains if gains.numel() else gains.new_ones(())
        first = gains[..., :1, :]
        if gains.stride(-2) and not gains.is_meta and (gains != first).any():
            raise IndexError(
                f"index {index!r} puts rows with different tensor scales in one matrix; "
                "take whole matrices, or rows of one."
            )
        return first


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
