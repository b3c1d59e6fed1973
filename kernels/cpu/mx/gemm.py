"""Launch the exact GEMM's three kernels."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from ..launch import kernel
from ..simd.integers import ByteDot, best_byte_dot
from ..simd.pointer import Access
from .multiply import multiply, scratch_bytes
from .packing import measure_rows, pack_a
from .rounding import OUTPUTS
from .tile import A_WORDS, CHUNK_STEPS, GROUP, GROUP_BYTES, ROWS, Method

_U8, _I32, _I64 = Access("uint8"), Access("int32"), Access("int64")
_MAX_TILES_PER_TASK = 128
_PACKED_A_BYTES_PER_TASK = 256 << 10  # stays in L2 from one panel to the next
_PANELS_PER_TASK = 8
_ELEMENTS_PER_TASK = 1 << 17
_PRODUCTS_PER_THREAD = 1 << 19
_MAX_WEIGHT_SHIFT = 14  # B's shift is applied as an int16 factor


class Operand(NamedTuple):
    """Contiguous uint8 CPU tensors, [batch, rows, whole groups] and [batch, rows, blocks]."""

    data: torch.Tensor
    scales: torch.Tensor
    block: int


def exact_gemm(
    a: Operand,
    b: Operand,
    batch_pairs: torch.Tensor,
    out: torch.Tensor,
    table: tuple[int, ...],
    threads: int,
    dot: ByteDot | None = None,
) -> None:
    """`out[i] = a[p] @ b[q].T` for `p, q = batch_pairs[i]`; a code is worth `table[code] / 2`."""
    method = Method(dot or best_byte_dot(), table)
    batches, m, n = out.shape
    k = 2 * a.data.shape[-1]
    step = min(a.block, b.block, GROUP)
    steps, log_steps_per_group = k // step, _log2(GROUP // step)
    threads = max(1, min(threads, out.numel() * k // _PRODUCTS_PER_THREAD))
    a_ranges, b_ranges = _ranges(a, threads), _ranges(b, threads)

    tiles = math.ceil(m / ROWS)
    all_tiles = len(a.data) * tiles
    packed = torch.empty((all_tiles, k // GROUP, A_WORDS), dtype=torch.int32, device="cpu")
    shifts = torch.empty((all_tiles, steps, ROWS), dtype=torch.int32, device="cpu")
    per_task = math.ceil(_ELEMENTS_PER_TASK / (ROWS * k))
    tensors = (a.data, a.scales, *a_ranges, packed, shifts)
    sizes = (all_tiles, per_task, m, steps, log_steps_per_group, *_blocks(a, step))
    chosen = kernel(pack_a, *[_U8] * 4, _I32, _I32, method, *[int] * len(sizes))
    chosen.launch(math.ceil(all_tiles / per_task), threads, 0, *_addresses(tensors), *sizes)

    most_tiles = min(_MAX_TILES_PER_TASK, max(32, _PACKED_A_BYTES_PER_TASK // (ROWS * k)))
    row_tasks = math.ceil(tiles / most_tiles)
    tiles_per_task = math.ceil(tiles / row_tasks)
    row_tasks = batches * math.ceil(tiles / tiles_per_task)
    panels = math.ceil(n / method.columns)
    columns = method.columns * max(1, min(_PANELS_PER_TASK, row_tasks * panels // (8 * threads)))
    largest_product = max(table) ** 2
    int32_spread = 31 - (largest_product * min(k, CHUNK_STEPS * step)).bit_length()
    float64_spread = 53 - (largest_product * k).bit_length()
    tensors = (packed, shifts, *a_ranges, *b[:2], *b_ranges, batch_pairs, _masks(step), out)
    sizes = (m, n, steps, log_steps_per_group, *_blocks(b, step), tiles_per_task, columns)
    sizes += (min(int32_spread, _MAX_WEIGHT_SHIFT), float64_spread)
    sizes += (OUTPUTS.index(str(out.dtype).removeprefix("torch.")), out.itemsize)
    chosen = kernel(multiply, _I32, _I32, *[_U8] * 6, _I64, _I32, _U8, method, *[int] * len(sizes))
    tasks, scratch = row_tasks * math.ceil(n / columns), scratch_bytes(tiles_per_task, method)
    chosen.launch(tasks, threads, scratch, *_addresses(tensors), *sizes)


def _ranges(operand: Operand, threads: int) -> tuple[torch.Tensor, ...]:
    """Each row's base and spread."""
    batches, rows, row_bytes = operand.data.shape
    rows, blocks = batches * rows, operand.scales.shape[-1]
    ranges = torch.empty((2, rows), dtype=torch.uint8, device="cpu").unbind()
    per_task = math.ceil(_ELEMENTS_PER_TASK * GROUP_BYTES / (GROUP * row_bytes))
    sizes = (rows, per_task, row_bytes, blocks, min(operand.block // 2, row_bytes))
    chosen = kernel(measure_rows, *[_U8] * 4, *[int] * len(sizes))
    addresses = _addresses((operand.data, operand.scales, *ranges))
    chosen.launch(math.ceil(rows / per_task), threads, 0, *addresses, *sizes)
    return ranges


@cache
def _masks(step: int) -> torch.Tensor:
    """For each step of a group, the bytes that belong to it."""
    belongs = np.eye(GROUP // step, dtype=np.uint8).repeat(step // 2, axis=1)
    return torch.from_numpy(belongs * 0xFF)


def _blocks(operand: Operand, step: int) -> tuple[int, int]:
    return operand.scales.shape[-1], _log2(operand.block // step)


def _log2(power: int) -> int:
    return power.bit_length() - 1


def _addresses(tensors: tuple[torch.Tensor, ...]) -> list[int]:
    return [tensor.data_ptr() for tensor in tensors]
