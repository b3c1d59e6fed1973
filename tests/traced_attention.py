"""A small flash attention with a sliding window, and the faults that the tests of tracing plant."""

import torch
import triton
import triton.language as tl

BLOCK, WINDOW = 16, 8


@triton.jit
def absorb(acc, total, high, scores, v, GUARD: tl.constexpr):
    new_high = tl.maximum(high, tl.max(scores, 1))
    shift = tl.where(new_high == -float("inf"), 0.0, new_high) if GUARD else new_high
    weights = tl.exp(scores - shift[:, None])
    decay = tl.exp(high - shift)
    acc = acc * decay[:, None] + tl.dot(weights, v, input_precision="ieee")
    return acc, total * decay + tl.sum(weights, 1), new_high


@triton.jit
def attention_kernel(q_ptr, k_ptr, v_ptr, out_ptr, n, window, GUARD: tl.constexpr, B: tl.constexpr):
    rows, dims = tl.program_id(0) * B + tl.arange(0, B), tl.arange(0, 16)
    q = tl.load(q_ptr + rows[:, None] * 16 + dims, rows[:, None] < n, other=0.0)
    high = tl.full([B], -float("inf"), tl.float32)
    total, acc = tl.zeros([B], tl.float32), tl.zeros([B, 16], tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * B, B):
        keys = start + tl.arange(0, B)
        k = tl.load(k_ptr + keys[:, None] * 16 + dims, keys[:, None] < n, other=0.0)
        v = tl.load(v_ptr + keys[:, None] * 16 + dims, keys[:, None] < n, other=0.0)
        scores = tl.dot(q, k.T, input_precision="ieee")
        seen = (keys <= rows[:, None]) & (keys > rows[:, None] - window) & (keys < n)
        scores = tl.where(seen, scores, -float("inf"))
        acc, total, high = absorb(acc, total, high, scores, v, GUARD)
    acc = acc / total[:, None]
    tl.store(out_ptr + rows[:, None] * 16 + dims, acc, rows[:, None] < n)


def attention(q, k, v, guard=True):
    """Without the guard, a row whose first block lies outside its window gets -inf - -inf."""
    assert q.is_cuda
    out = torch.empty_like(q)
    attention_kernel[(triton.cdiv(len(q), BLOCK),)](q, k, v, out, len(q), WINDOW, guard, BLOCK)
    return out


def unguarded(q, k, v):
    return attention(q, k, v, guard=False)


def masked_scores(q, k):
    distance = torch.arange(len(q), device=q.device)[:, None] - torch.arange(
        len(k), device=q.device
    )
    return (q @ k.T).masked_fill((distance < 0) | (distance >= WINDOW), -torch.inf)


def reference(q, k, v):
    return masked_scores(q, k).softmax(-1) @ v


def operands(rows=35):
    """The last program has padding rows that see no key, and divide 0 by 0."""
    return list(
        torch.randn(3, rows, 16, generator=torch.Generator().manual_seed(0)).clone().unbind()
    )
