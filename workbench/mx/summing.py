"""Hand checked CPU operands to the kernel that suits them, or to the reference."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from workbench.formats.blocks import FORMATS, MAX_BLOCK
from workbench.formats.elements import E2M1, ElementFormat
from workbench.formats.scales import E8M0_SCALE, ScaleFormat
from workbench.kernels.cpu import defaults
from workbench.kernels.cpu.gemm_decoded import plan as decoded
from workbench.kernels.cpu.gemm_decoded.forms import TWICE_E2M1
from workbench.kernels.cpu.gemm_mxfp4 import plan as mxfp4
from workbench.kernels.cpu.gemm_mxfp4.config import GemmConfig
from workbench.kernels.cpu.gemm_mxfp4.layout import GROUP
from workbench.kernels.cpu.gemm_mxfp4.strips import Groups
from workbench.kernels.cpu.gemm_shared.batches import batch_pairs
from workbench.kernels.cpu.runtime import thread_count
from workbench.mx.epilogue import Epilogue, round_once
from workbench.mx.float_scales import by_row
from workbench.mx.operands import Operand
from workbench.mx.parts import unpack_nibbles
from workbench.mx.tensor import MXTensor
from workbench.reference import block_codec, block_gemm

_ELEMENTS = {each.element.dtype_name: each.element for each in FORMATS.values()}
_NO_LATE_SCALES = torch.ones(1, dtype=torch.float32, device="cpu")

Runs = Sequence[tuple[slice, int]]
"""Rows of `a`, each with the matrix of `b` that multiplies them."""


class Stored(NamedTuple):
    """An operand as the kernels read it: contiguous bytes, with scales, and K in whole groups."""

    data: torch.Tensor
    scales: torch.Tensor
    block: int
    element: ElementFormat | str
    scale: ScaleFormat
    late: torch.Tensor | None = None
    """Float scales, with a row for each of the operand's. The bytes of `scales` are then 1."""
    late_block: int = MAX_BLOCK

    @classmethod
    def of(cls, operand: Operand) -> "Stored":
        """An unscaled row becomes one long block with a scale of 1."""
        k, element = operand.shape[-1], _element_of(operand)
        late, late_block = None, MAX_BLOCK
        if isinstance(operand, MXTensor) and operand.format.has_float_scales:
            data, scales, scale = operand.data.contiguous(), None, E8M0_SCALE
            if operand.scales is not None:
                late = by_row(operand.scales, operand.block, operand.shape).contiguous()
                late_block = operand.tile[1]
        elif isinstance(operand, MXTensor):
            data, scales, block = operand.data.contiguous(), operand.scales, operand.block
            scale = operand.format.scale
        else:
            plain = operand.bfloat16() if element == "bfloat16" else operand
            flat = plain.contiguous().as_strided((plain.numel(),), (1,))  # K = 1 has any stride.
            data = flat.view(torch.uint8).view(*operand.shape[:-1], -1)
            scales, block, scale = None, MAX_BLOCK, E8M0_SCALE
        if scales is None:
            scales, block = data.new_full((*data.shape[:-1], 1), scale.one), MAX_BLOCK
        if spare := -k % GROUP:
            bits = 16 if isinstance(element, str) else 8 // element.per_byte
            data = torch.nn.functional.pad(data, (0, spare * bits // 8))
            if k * bits % 8:
                data[..., k // 2] &= 15
            repeats = scales[..., -1:].expand(*scales.shape[:-1], spare // block)
            scales = torch.cat([scales, repeats], -1)
        return cls(data, scales.contiguous(), block, element, scale, late, late_block)

    @property
    def is_mxfp4(self) -> bool:
        return self.element == E2M1 and self.scale == E8M0_SCALE

    def side(self) -> decoded.Side:
        *batch, rows, row_bytes = self.data.shape
        late = 0 if self.late is None else self.late.shape[-1], self.late_block
        return decoded.Side(tuple(batch), rows, row_bytes, self.scales.shape[-1], *self[2:5], *late)

    def part(self, index: int | slice) -> "Stored":
        late = None if self.late is None else self.late[index]
        return self._replace(data=self.data[index], scales=self.scales[index], late=late)


def sum_fast(
    a: Stored,
    b: Stored,
    k: int,
    epilogue: Epilogue,
    out: torch.Tensor,
    config: GemmConfig | None,
    runs: Runs | None = None,
) -> None:
    terms = epilogue.terms()  # It owns the memory that the table points at.
    table = None if epilogue.is_empty else terms.table()
    address = 0 if table is None else table.ctypes.data
    groups = None if runs is None else tuple((x.start, x.stop - x.start, at) for x, at in runs)
    if a.is_mxfp4 and b.is_mxfp4:
        run = plan_mxfp4(a, b, out.dtype, config or defaults.GEMM_MXFP4, groups)
        run(*a[:2], *b[:2], out, address)
        return
    launch = decoded.plan(
        a.side(), b.side(), k, out.dtype, thread_count(), defaults.GEMM_DECODED, groups
    )
    launch(
        a_data=a.data,
        a_scales=a.scales,
        a_late=_NO_LATE_SCALES if a.late is None else a.late,
        b_data=b.data,
        b_scales=b.scales,
        b_late=_NO_LATE_SCALES if b.late is None else b.late,
        out=out,
        epilogue=address,
    )


def plan_mxfp4(
    a: Stored, b: Stored, dtype: torch.dtype, config: GemmConfig, groups: Groups | None = None
) -> mxfp4.Gemm:
    def side(operand: Stored) -> mxfp4.Side:
        *batch, rows, blocks = operand.scales.shape
        return mxfp4.Side(tuple(batch), rows, blocks, operand.block)

    k = 2 * a.data.shape[-1]
    return mxfp4.plan(side(a), side(b), k, dtype, TWICE_E2M1, thread_count(), config, groups)


def sum_slow(a: Operand, b: Operand, epilogue: Epilogue, out: torch.Tensor) -> None:
    to_odd = out.dtype != torch.float64 and epilogue.is_empty
    pairs = batch_pairs(a.shape[:-2], b.shape[:-2]).tolist()
    for index, pair in zip(np.ndindex(*out.shape[:-2]), pairs, strict=True):
        first, second = map(_decoded_matrix, (a, b), pair)
        sums = block_gemm.exact_gemm(first, second, to_odd=to_odd, threads=thread_count())
        out[index] = round_once(epilogue.apply(torch.from_numpy(sums), index), out.dtype)


def _decoded_matrix(operand: Operand, position: int) -> np.ndarray:
    index: Any = (*map(int, np.unravel_index(position, operand.shape[:-2])), ...)
    matrix = operand[index]
    if isinstance(matrix, torch.Tensor):
        return matrix.double().contiguous().numpy()
    format, k = matrix.format, matrix.shape[-1]
    codes = unpack_nibbles(matrix.data)[:, :k] if format.element.per_byte == 2 else matrix.data
    scales = None if matrix.scales is None else matrix.scales.numpy()
    block = matrix.tile if format.has_float_scales else matrix.block
    return np.ascontiguousarray(block_codec.decode(codes.numpy(), scales, format, block))


def _element_of(operand: Operand) -> ElementFormat | str:
    """bfloat16 holds the values of the float8 types that are no format's element."""
    if isinstance(operand, MXTensor):
        return operand.format.element
    name = str(operand.dtype).removeprefix("torch.")
    return _ELEMENTS.get(name) or ("float16" if name == "float16" else "bfloat16")
