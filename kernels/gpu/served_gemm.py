"""Kernels of the kind that models are served with, as plain examples for `wb.mx.check`.

Operands are contiguous, with K last. The sums are in f32.
"""

import torch
import triton
import triton.language as tl

_TILE = 128  # With fewer rows, sm_100 silently falls back to f16.
_GROUP_TILE = 32
_DEPTH = 128
_FP8_TILE = 64  # With fewer rows, sm_90 widens fp8 to f16.
_FP8_BLOCK = 128


@triton.jit
def _load_tile(
    ptr: tl.tensor,
    rows: tl.tensor,
    stop: tl.tensor,
    row_length: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """WIDTH columns from `first`, with zeros from row `stop` on and past a row's end."""
    cols = first + tl.arange(0, WIDTH)[None, :]
    inside = (rows[:, None] < stop) & (cols < row_length)
    return tl.load(ptr + rows[:, None].to(tl.int64) * row_length + cols, inside, 0.0)


@triton.jit
def grouped_bf16_mxfp4(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    b_scale_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    out_ptr: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A program takes some columns of one group, and all its rows."""
    group, cols = tl.program_id(0), tl.program_id(1) * COLS + tl.arange(0, COLS)
    start, stop = tl.load(ends_ptr + group - 1, group > 0, 0), tl.load(ends_ptr + group)
    weights, last = group * n + cols, (group + 1) * n
    for first_row in range(start, stop, ROWS):
        rows, total = first_row + tl.arange(0, ROWS), tl.zeros((ROWS, COLS), tl.float32)
        for at in range(0, k, DEPTH):
            a = _load_tile(a_ptr, rows, stop, k, at, DEPTH)
            b = _load_tile(b_ptr, weights, last, k // 2, at // 2, DEPTH // 2)
            scales = _load_tile(b_scale_ptr, weights, last, k // 32, at // 32, DEPTH // 32)
            total = tl.dot_scaled(a, None, "bf16", b.trans(), scales, "e2m1", total)
        inside = (rows[:, None] < stop) & (cols[None, :] < n)
        tl.store(out_ptr + rows[:, None].to(tl.int64) * n + cols[None, :], total, inside)


@triton.jit
def block_scaled(
    a_ptr: tl.tensor,
    a_scale_ptr: tl.tensor,
    b_ptr: tl.tensor,
    b_scale_ptr: tl.tensor,
    out_ptr: tl.tensor,
    alpha: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    row_bytes: tl.tensor,
    blocks: tl.tensor,
    ELEMENT: tl.constexpr,
    TILE: tl.constexpr,
    BYTES: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """A step along K is BYTES bytes of elements, and BLOCKS scales."""
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    cols = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    for step in range(tl.cdiv(blocks, BLOCKS)):
        a = _load_tile(a_ptr, rows, m, row_bytes, step * BYTES, BYTES)
        b = _load_tile(b_ptr, cols, n, row_bytes, step * BYTES, BYTES)
        a_scales = _load_tile(a_scale_ptr, rows, m, blocks, step * BLOCKS, BLOCKS)
        b_scales = _load_tile(b_scale_ptr, cols, n, blocks, step * BLOCKS, BLOCKS)
        total = tl.dot_scaled(a, a_scales, ELEMENT, b.trans(), b_scales, ELEMENT, total)
    inside = (rows[:, None] < m) & (cols[None, :] < n)
    tl.store(out_ptr + rows[:, None].to(tl.int64) * n + cols[None, :], total * alpha, inside)


@triton.jit
def quantize_rows(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    least_amax: tl.tensor,
    largest: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """To fp8, with a float scale for each BLOCK of a row."""
    rows, block = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    x = _load_tile(x_ptr, rows, m, k, block * BLOCK, BLOCK).to(tl.float32)
    scales = tl.maximum(tl.max(tl.abs(x), 1), least_amax) / largest
    tl.store(scale_ptr + rows * tl.num_programs(1) + block, scales, rows < m)
    cols = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (rows[:, None] < m) & (cols < k)
    tl.store(out_ptr + rows[:, None].to(tl.int64) * k + cols, x / scales[:, None], inside)


@triton.jit
def tile_scaled(
    a_ptr: tl.tensor,
    a_scale_ptr: tl.tensor,
    b_ptr: tl.tensor,
    b_scale_ptr: tl.tensor,
    out_ptr: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A's blocks are 1 by BLOCK, and B's BLOCK by BLOCK. DEPTH must divide BLOCK."""
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    cols = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total, blocks = tl.zeros((TILE, TILE), tl.float32), tl.cdiv(k, BLOCK)
    for at in range(0, k, DEPTH):
        a = _load_tile(a_ptr, rows, m, k, at, DEPTH)
        b = _load_tile(b_ptr, cols, n, k, at, DEPTH)
        a_scales = tl.load(a_scale_ptr + rows * blocks + at // BLOCK, rows < m, 0.0)
        b_scales = tl.load(b_scale_ptr + cols // BLOCK * blocks + at // BLOCK, cols < n, 0.0)
        # Each dot starts from zero, so the short accumulator holds only DEPTH terms.
        total += tl.dot(a, b.trans()) * (a_scales[:, None] * b_scales[None, :])
    inside = (rows[:, None] < m) & (cols[None, :] < n)
    tl.store(out_ptr + rows[:, None].to(tl.int64) * n + cols[None, :], total, inside)


def launch_grouped(
    a: torch.Tensor, b: torch.Tensor, b_scales: torch.Tensor, ends: torch.Tensor
) -> torch.Tensor:
    """bf16 [M, K] by MXFP4 [G, N, K], where group g's rows stop at `ends[g]`."""
    (m, k), (groups, n, _) = a.shape, b.shape
    out = a.new_empty((m, n), dtype=torch.float32)
    grid = groups, triton.cdiv(n, _TILE)
    grouped_bf16_mxfp4[grid](a, b, b_scales, ends, out, n, k, _GROUP_TILE, _TILE, _DEPTH)
    return out


def launch_block_scaled(
    operands: list[torch.Tensor], element: str, block: int, alpha: float
) -> torch.Tensor:
    """`operands` are A's data and scales, then B's. E4M3 scales have that dtype, and E8M0 uint8."""
    a, a_scales, b, _ = operands
    (m, row_bytes), n = a.shape, len(b)
    out = a.new_empty((m, n), dtype=torch.float32)
    step = _DEPTH // 2 if element == "e2m1" else _DEPTH, _DEPTH // block
    block_scaled[triton.cdiv(m, _TILE), triton.cdiv(n, _TILE)](
        *operands, out, alpha, m, n, row_bytes, a_scales.shape[1], element, _TILE, *step
    )
    return out


def launch_quantize_rows(
    x: torch.Tensor, least_amax: float = 1e-10, largest: float = 448.0
) -> tuple[torch.Tensor, torch.Tensor]:
    """[M, K] as E4M3, and float32 scales for blocks of 1 by 128."""
    (m, k), blocks = x.shape, triton.cdiv(x.shape[1], _FP8_BLOCK)
    out = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scales = x.new_empty((m, blocks), dtype=torch.float32)
    quantize_rows[triton.cdiv(m, _GROUP_TILE), blocks](
        x, out, scales, m, k, least_amax, largest, _GROUP_TILE, _FP8_BLOCK
    )
    return out, scales


def launch_tile_scaled(operands: list[torch.Tensor], depth: int = _FP8_BLOCK) -> torch.Tensor:
    """`operands` are A's fp8 data and its float32 scales, then B's."""
    (m, k), n = operands[0].shape, len(operands[2])
    out = operands[0].new_empty((m, n), dtype=torch.float32)
    grid = triton.cdiv(m, _FP8_TILE), triton.cdiv(n, _FP8_TILE)
    tile_scaled[grid](*operands, out, m, n, k, _FP8_TILE, _FP8_BLOCK, depth)
    return out
