"""Kernels that are slow in one known way, each with a twin that is not."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl


def meta(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


@triton.jit
def scale_kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offsets, mask=offsets < n)
    tl.store(out_ptr + offsets, x * 2, mask=offsets < n)


def scale(x, block=1024, warps=4):
    out = torch.empty_like(x)
    scale_kernel[(triton.cdiv(len(x), block),)](x, out, len(x), block, num_warps=warps)
    return out


@triton.jit
def flat_transpose_kernel(x_ptr, out_ptr, rows, cols, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + index)
    tl.store(out_ptr + index % cols * rows + index // cols, x)


def flat_transpose(x):
    out = x.new_empty(x.shape[::-1])
    flat_transpose_kernel[(x.numel() // 1024,)](x, out, *x.shape, 1024)
    return out


@triton.jit
def tiled_transpose_kernel(x_ptr, out_ptr, rows, cols, BLOCK: tl.constexpr):
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    col = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row[:, None] * cols + col[None, :])
    tl.store(out_ptr + col[:, None] * rows + row[None, :], tl.trans(x))


def tiled_transpose(x):
    out = x.new_empty(x.shape[::-1])
    tiled_transpose_kernel[(x.shape[0] // 64, x.shape[1] // 64)](x, out, *x.shape, 64)
    return out


@triton.jit
def load_row(x_ptr, cols, width):
    return tl.load(x_ptr + cols, mask=cols < width, other=0).to(tl.float32)


@triton.jit
def rms_norm_kernel(x_ptr, out_ptr, row_stride, width, BLOCK: tl.constexpr):
    start, cols = tl.program_id(0) * row_stride, tl.arange(0, BLOCK)
    x = load_row(x_ptr + start, cols, width)
    scaled = x * tl.rsqrt(tl.sum(x * x) / width + 1e-6)
    tl.store(out_ptr + start + cols, scaled, mask=cols < width)


def rms_norm(x, block=None, warps=8):
    out, (rows, width) = torch.empty_like(x), x.shape
    block = block or triton.next_power_of_2(width)
    rms_norm_kernel[(rows,)](x, out, x.stride(0), width, block, num_warps=warps)
    return out


@triton.jit
def segments_kernel(x_ptr, starts_ptr, out_ptr, BLOCK: tl.constexpr, HINTS: tl.constexpr):
    start = tl.load(starts_ptr + tl.program_id(0))
    if HINTS:
        start = tl.multiple_of(start, 8)
    x = tl.load(x_ptr + start + tl.arange(0, BLOCK))
    tl.store(out_ptr + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), x)


def segments(x, starts, hints=False):
    out = x.new_empty(len(starts), 1024)
    segments_kernel[(len(starts),)](x, starts, out, 1024, hints)
    return out


@triton.jit
def matmul_kernel(
    a_ptr, b_ptr, out_ptr, M, N, K, b_k_stride, b_n_stride,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    cols = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(0, K, BLOCK_K):
        ks = k + tl.arange(0, BLOCK_K)
        a = tl.load(a_ptr + rows * K + ks[None, :], mask=rows < M, other=0)
        b = tl.load(b_ptr + ks[:, None] * b_k_stride + cols * b_n_stride)
        total = tl.dot(a, b, total, input_precision=PRECISION)
    tl.store(out_ptr + rows * N + cols, total, mask=rows < M)


@triton.jit
def while_matmul_kernel(
    a_ptr, b_ptr, out_ptr, M, N, K, b_k_stride, b_n_stride,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    cols = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    k = 0
    while k < K:
        ks = k + tl.arange(0, BLOCK_K)
        a = tl.load(a_ptr + rows * K + ks[None, :], mask=rows < M, other=0)
        b = tl.load(b_ptr + ks[:, None] * b_k_stride + cols * b_n_stride)
        total = tl.dot(a, b, total, input_precision=PRECISION)
        k += BLOCK_K
    tl.store(out_ptr + rows * N + cols, total, mask=rows < M)


def matmul(a, b, tile=(64, 64, 32), kernel=matmul_kernel, precision=None, **options):
    (m, k), n = a.shape, b.shape[1]
    out, grid = a.new_empty(m, n), (triton.cdiv(m, tile[0]), n // tile[1])
    kernel[grid](a, b, out, m, n, k, *b.stride(), *tile, precision, **options)
    return out


@triton.jit
def sinkhorn_kernel(x_ptr, out_ptr, rounds, SIZE: tl.constexpr, TURNS: tl.constexpr):
    index = tl.arange(0, SIZE)
    offsets = tl.program_id(0) * SIZE * SIZE + index[:, None] * SIZE + index[None, :]
    x = tl.load(x_ptr + offsets)
    if TURNS:
        for _ in range(2 * rounds):
            x = tl.trans(x * (1 / tl.sum(x, 1))[:, None])
    else:
        for _ in range(rounds):
            x *= (1 / tl.sum(x, 1))[:, None]
            x *= (1 / tl.sum(x, 0))[None, :]
    tl.store(out_ptr + offsets, x)


def sinkhorn(x, turns):
    out = torch.empty_like(x)
    sinkhorn_kernel[(len(x),)](x, out, 8, x.shape[1], turns)
    return out


@triton.jit
def row_sums_kernel(x_ptr, out_ptr, row_stride, col_stride, WIDTH: tl.constexpr):
    cols = tl.arange(0, WIDTH)
    x = tl.load(x_ptr + tl.program_id(0) * row_stride + cols * col_stride)
    tl.store(out_ptr + tl.program_id(0), tl.sum(x.to(tl.float32)))


def row_sums(x):
    out = x.new_empty(len(x))
    row_sums_kernel[(len(x),)](x, out, *x.stride(), x.shape[1])
    return out


class Case(NamedTuple):
    kind: str
    at: str
    """The text of the line that is slow."""
    says: str
    call: Callable
    """It takes a maker of tensors, and whether to be slow."""


def _starts(new):
    return (torch.arange(16384) * 1024).to("cuda" if new(1).is_cuda else "cpu")


def _square(new, size=2048, **dtype):
    return new(size, size, **dtype)


CASES = {
    "a flat transpose": Case(
        "uncoalesced",
        "tl.store",
        "8,192 bytes apart",
        lambda new, slow: (flat_transpose if slow else tiled_transpose)(_square(new, 4096)),
    ),
    "rows of a transposed tensor": Case(
        "uncoalesced",
        "tl.load",
        "col_stride = 4096",
        lambda new, slow: row_sums(_square(new, 4096).T if slow else _square(new, 4096)),
    ),
    "rows of 5001": Case(
        "narrow_access",
        "tl.load",
        "Compiled as if row_stride and width were multiples of 16, it moves 128 bits",
        lambda new, slow: rms_norm(new(4096, 5001 if slow else 5008)),
    ),
    "a view that starts at its second element": Case(
        "narrow_access",
        "tl.load",
        "x_ptr points 2 bytes past",
        lambda new, slow: scale(new(2**24 + 16)[1:-15] if slow else new(2**24), 2048),
    ),
    "loaded offsets": Case(
        "narrow_access",
        "tl.load(x_ptr",
        "tl.multiple_of",
        lambda new, slow: segments(new(2**24), _starts(new), hints=not slow),
    ),
    "a small block": Case(
        "narrow_access",
        "tl.load",
        "Compiled with num_warps=1",
        lambda new, slow: scale(new(2**24), 256 if slow else 2048),
    ),
    "a while loop": Case(
        "not_pipelined",
        "while",
        "Compiled so, it is pipelined",
        lambda new, slow: matmul(
            _square(new), _square(new), kernel=while_matmul_kernel if slow else matmul_kernel
        ),
    ),
    "one stage": Case(
        "not_pipelined",
        "for k",
        "num_stages=1",
        lambda new, slow: matmul(_square(new), _square(new), num_stages=1 if slow else 2),
    ),
    "few large tiles": Case(
        "underfilled",
        "program_id",
        "32 programs",
        lambda new, slow: matmul(
            new(512, 4096), new(4096, 1024), (128, 128, 32) if slow else (64, 32, 32)
        ),
    ),
    "a block eight times the row": Case(
        "masked_work",
        "tl.load",
        "Lower BLOCK to 2,048",
        lambda new, slow: rms_norm(new(8192, 2048), 16384 if slow else 2048, warps=4),
    ),
    "a long row in one warp": Case(
        "spills",
        "x * x",
        "Compiled with num_warps=",
        lambda new, slow: rms_norm(new(1024, 32768), warps=1 if slow else 16),
    ),
    "a transpose in each round": Case(
        "layout_conversion",
        "tl.trans",
        "16 times a program",
        lambda new, slow: sinkhorn(new(4096, 64, 64, dtype=torch.float32), slow),
    ),
    "an IEEE dot along K": Case(
        "bank_conflicts",
        "b = tl.load",
        "contiguous along N",
        lambda new, slow: matmul(
            a := _square(new, dtype=torch.float32), a.T if slow else a, precision="ieee"
        ),
    ),
}
