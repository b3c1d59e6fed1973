"""Kernels that are slow in one known way, each with a twin that is not."""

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
