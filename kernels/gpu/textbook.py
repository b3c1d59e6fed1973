"""Kernels as most people write them, on contiguous tensors: the emulator's benchmark."""

import torch
import triton
import triton.language as tl


@triton.jit
def _add(
    x_ptr: tl.tensor, y_ptr: tl.tensor, out_ptr: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < n
    tl.store(
        out_ptr + index, tl.load(x_ptr + index, inside) + tl.load(y_ptr + index, inside), inside
    )


def add(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    _add[(triton.cdiv(len(x), 1024),)](x, y, out, len(x), 1024)
    return out


@triton.jit
def _softmax(x_ptr: tl.tensor, out_ptr: tl.tensor, n_cols: tl.tensor, BLOCK: tl.constexpr) -> None:
    cols = tl.arange(0, BLOCK)
    start = tl.program_id(0) * n_cols
    x = tl.load(x_ptr + start + cols, cols < n_cols, other=float("-inf"))
    weights = tl.exp(x - tl.max(x, 0))
    tl.store(out_ptr + start + cols, weights / tl.sum(weights, 0), cols < n_cols)


def softmax(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    _softmax[(len(x),)](x, out, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return out


@triton.jit
def _matmul(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    out_ptr: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    K: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    cols = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    inner = tl.arange(0, DEPTH)
    a_ptrs = a_ptr + (rows * K + inner[None, :])
    b_ptrs = b_ptr + (inner[:, None] * n + cols)
    total = tl.zeros((TILE, TILE), tl.float32)
    for done in range(0, K, DEPTH):
        a = tl.load(a_ptrs, (rows < m) & (inner[None, :] < K - done), other=0.0)
        b = tl.load(b_ptrs, (cols < n) & (inner[:, None] < K - done), other=0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
        a_ptrs += DEPTH
        b_ptrs += DEPTH * n
    tl.store(out_ptr + (rows * n + cols), total, (rows < m) & (cols < n))


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    (m, k), n = a.shape, b.shape[1]
    out = a.new_empty(m, n)
    _matmul[triton.cdiv(m, 64), triton.cdiv(n, 64)](a, b, out, m, n, k, 64, 32)
    return out


@triton.jit
def _attention(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    head = tl.program_id(1) * tokens * WIDTH + tl.arange(0, WIDTH)[None, :]
    queries = tl.program_id(0) * TILE + tl.arange(0, TILE)
    q = tl.load(q_ptr + head + queries[:, None] * WIDTH)
    row_max = tl.full((TILE,), float("-inf"), tl.float32)
    row_sum = tl.zeros((TILE,), tl.float32)
    total = tl.zeros((TILE, WIDTH), tl.float32)
    first_key = 0
    # Triton 3.6's interpreter cannot take a run-time bound in a `for`.
    while first_key <= tl.program_id(0) * TILE:
        keys = first_key + tl.arange(0, TILE)
        k = tl.load(k_ptr + head + keys[:, None] * WIDTH)
        v = tl.load(v_ptr + head + keys[:, None] * WIDTH)
        scores = tl.dot(q, k.T) * WIDTH**-0.5
        scores = tl.where(queries[:, None] >= keys[None, :], scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - new_max[:, None]), tl.exp(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(weights, 1)
        total = tl.dot(weights.to(v.dtype), v, total * rescale[:, None])
        row_max = new_max
        first_key += TILE
    tl.store(out_ptr + head + queries[:, None] * WIDTH, total / row_sum[:, None])


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """Causal, on [heads, tokens, width]. The tokens are a multiple of 64."""
    (heads, tokens, width), out = q.shape, torch.empty_like(q)
    _attention[tokens // 64, heads](q, k, v, out, tokens, width, 64)
    return out


@triton.jit
def _sum_under_lock(
    x_ptr: tl.tensor, lock_ptr: tl.tensor, out_ptr: tl.tensor, WIDTH: tl.constexpr
) -> None:
    cols = tl.arange(0, WIDTH)
    row = tl.load(x_ptr + tl.program_id(0) * WIDTH + cols)
    while tl.atomic_cas(lock_ptr, 0, 1) == 1:
        pass
    tl.store(out_ptr + cols, tl.load(out_ptr + cols) + row)
    tl.debug_barrier()
    tl.atomic_xchg(lock_ptr, 0)


def sum_under_lock(x: torch.Tensor) -> torch.Tensor:
    """The sum of the rows, each added by one program. The width is a power of two."""
    out, lock = x.new_zeros(x.shape[1]), x.new_zeros(1, dtype=torch.int32)
    _sum_under_lock[(len(x),)](x, lock, out, x.shape[1])
    return out


@triton.jit
def _sum_by_tickets(
    x_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    tickets_ptr: tl.tensor,
    out_ptr: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    cols, width = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.num_programs(0) * TILE
    split, splits = tl.program_id(1), tl.num_programs(1)
    tl.store(parts_ptr + split * width + cols, tl.load(x_ptr + split * width + cols))
    tl.debug_barrier()
    if tl.atomic_add(tickets_ptr + tl.program_id(0), 1) == splits - 1:
        total = tl.zeros((TILE,), tl.float32)
        for part in range(splits):
            total += tl.load(parts_ptr + part * width + cols)
        tl.store(out_ptr + cols, total)


def sum_by_tickets(x: torch.Tensor) -> torch.Tensor:
    """The sum of the rows as in split-K: the last program at a tile of 256 adds its parts."""
    tiles = x.shape[1] // 256
    out, tickets = x.new_empty(x.shape[1]), x.new_zeros(tiles, dtype=torch.int32)
    _sum_by_tickets[tiles, len(x)](x, torch.empty_like(x), tickets, out, 256)
    return out
