"""Plan and launch the exact GEMM's three kernels."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from ..runtime.launch import Launch, kernel
from ..simd import BEST_ISA, Access, ByteDot
from .multiply import multiply, scratch_bytes
from .packing import measure_rows, pack_a
from .rounding import OUTPUTS
from .tile import A_WORDS, GROUP, ROWS, Method

_U8, _I32, _I64 = Access("uint8"), Access("int32"), Access("int64")
_TILES_PER_TASK = 32, 128  # enough to repay packing B, and few enough for their sums to fit L2
_PACKED_A_BYTES_PER_TASK = 256 << 10  # stays in L2 from one panel to the next
_PANELS_PER_TASK = 8
_TASKS_PER_THREAD = 32
_ELEMENTS_PER_TASK = 1 << 17
_PRODUCTS_PER_THREAD = 1 << 19


class Operand(NamedTuple):
    """Contiguous uint8 CPU tensors, [..., rows, whole groups] and [..., rows, blocks]."""

    data: torch.Tensor
    scales: torch.Tensor
    block: int


class _Side(NamedTuple):
    batches: int
    rows: int
    blocks: int
    block: int


def exact_gemm(
    a: Operand,
    b: Operand,
    batch_pairs: torch.Tensor,
    out: torch.Tensor,
    table: tuple[int, ...],
    threads: int,
) -> None:
    """`out[i] = a[p] @ b[q].T` for `p, q = batch_pairs[i]`; a code is worth `table[code] / 2`."""
    batches, k = batch_pairs.shape[0], 2 * a.data.shape[-1]
    launch = _plan(_side(a), _side(b), batches, k, out.dtype, table, ByteDot(BEST_ISA), threads)
    launch(*(tensor.data_ptr() for tensor in (*a[:2], *b[:2], batch_pairs, out)))


def _side(operand: Operand) -> _Side:
    *batch, rows, blocks = operand.scales.shape
    return _Side(math.prod(batch), rows, blocks, operand.block)


@lru_cache(maxsize=256)
def _plan(
    a: _Side,
    b: _Side,
    batches: int,
    k: int,
    dtype: torch.dtype,
    table: tuple[int, ...],
    dot: ByteDot,
    threads: int,
) -> Launch:
    method, step = Method(dot, table), min(a.block, b.block, GROUP)
    threads = max(1, min(threads, batches * a.rows * b.rows * k // _PRODUCTS_PER_THREAD))
    measure_a, measure_b = _measuring(a, k, threads), _measuring(b, k, threads)
    pack = _packing(a, k, step, method, threads)
    finish = _multiplying(a, b, batches, k, step, dtype, method, threads)
    # For each step of a group, the bytes that belong to it.
    masks = torch.from_numpy(np.eye(GROUP // step, dtype=np.uint8).repeat(step // 2, axis=1) * 255)

    tiles = a.batches * math.ceil(a.rows / ROWS)
    sizes = [tiles * (k // GROUP) * A_WORDS * 4, tiles * (k // step) * ROWS * 4]
    sizes += [side.batches * side.rows for side in (a, a, b, b)]
    *offsets, total = np.cumsum([0, *sizes]).tolist()

    def launch(
        a_data: int, a_scales: int, b_data: int, b_scales: int, pairs: int, out: int
    ) -> None:
        memory = torch.empty(total, dtype=torch.uint8, device="cpu")
        start = memory.data_ptr()
        packed, shifts, *ranges = (start + offset for offset in offsets)
        a_ranges, b_parts = ranges[:2], (b_data, b_scales, *ranges[2:])
        measure_a(a_data, a_scales, *a_ranges)
        measure_b(*b_parts)
        pack(a_data, a_scales, *a_ranges, packed, shifts)
        finish(packed, shifts, *a_ranges, *b_parts, pairs, masks.data_ptr(), out)

    return launch


def _measuring(side: _Side, k: int, threads: int) -> Launch:
    rows, per_task = side.batches * side.rows, math.ceil(_ELEMENTS_PER_TASK / k)
    sizes = (rows, per_task, k // 2, side.blocks, min(side.block, k) // 2)
    chosen = kernel(measure_rows, _U8, Access("uint8", 16), _U8, _U8, *[int] * len(sizes))
    return chosen.bind(math.ceil(rows / per_task), threads, 0, *sizes)


def _packing(a: _Side, k: int, step: int, method: Method, threads: int) -> Launch:
    tiles = a.batches * math.ceil(a.rows / ROWS)
    per_task = math.ceil(_ELEMENTS_PER_TASK / (ROWS * k))
    sizes = (tiles, per_task, a.rows, *_steps(a, k, step))
    chosen = kernel(pack_a, *[_U8] * 4, _I32, _I32, method, *[int] * len(sizes))
    return chosen.bind(math.ceil(tiles / per_task), threads, 0, *sizes)


def _multiplying(
    a: _Side,
    b: _Side,
    batches: int,
    k: int,
    step: int,
    dtype: torch.dtype,
    method: Method,
    threads: int,
) -> Launch:
    tiles, panels = math.ceil(a.rows / ROWS), math.ceil(b.rows / method.columns)
    most_tiles = int(np.clip(_PACKED_A_BYTES_PER_TASK // (ROWS * k), *_TILES_PER_TASK))
    tiles_per_task = math.ceil(tiles / math.ceil(tiles / most_tiles))
    row_tasks = batches * math.ceil(tiles / tiles_per_task)
    spare_panels = row_tasks * panels // (_TASKS_PER_THREAD * threads)
    columns = method.columns * int(np.clip(spare_panels, 1, _PANELS_PER_TASK))
    tasks, scratch = row_tasks * math.ceil(b.rows / columns), scratch_bytes(tiles_per_task, method)

    largest_product = max(method.table) ** 2
    int32_steps = (2**31 - 1) // (largest_product * GROUP)
    float64_spread = 53 - (largest_product * k).bit_length()
    output = OUTPUTS.index(str(dtype).removeprefix("torch."))
    sizes = (a.rows, b.rows, *_steps(b, k, step), tiles_per_task, columns)
    sizes += (int32_steps, float64_spread, output, dtype.itemsize)
    chosen = kernel(multiply, _I32, _I32, *[_U8] * 6, _I64, _I32, _U8, method, *[int] * len(sizes))
    return chosen.bind(tasks, threads, scratch, *sizes)


def _steps(side: _Side, k: int, step: int) -> tuple[int, ...]:
    """Steps in all, their log2 in a group, blocks in a row, and the steps' log2 in a block."""
    per_group, per_block = GROUP // step, side.block // step
    return k // step, per_group.bit_length() - 1, side.blocks, per_block.bit_length() - 1
