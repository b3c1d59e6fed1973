"""Small kernels of our own, each right on a round input, and each with a switch for its fault."""

import torch
import triton
import triton.language as tl


@triton.jit
def scaled_sum_kernel(x_ptr, s_ptr, out_ptr, K, groups, WHOLE_GROUPS: tl.constexpr):
    row, total = tl.program_id(0).to(tl.int64), 0.0
    for group in range(K // 128 if WHOLE_GROUPS else groups):
        k = group.to(tl.int64) * 128 + tl.arange(0, 128)
        x = tl.load(x_ptr + row * K + k, k < K, 0).to(tl.float32)
        total += tl.sum(x) * tl.load(s_ptr + row * groups + group).to(tl.float32)
    tl.store(out_ptr + row, total)


def scaled_sum(x, scales, whole_groups=False):
    out = torch.empty(len(x), dtype=x.dtype, device=x.device)
    arguments = x.contiguous(), scales.contiguous(), out, x.shape[1], scales.shape[1]
    scaled_sum_kernel[(len(x),)](*arguments, whole_groups)
    return out


def drops_a_group(x, scales):
    return scaled_sum(x, scales, True)


def scaled_sum_reference(x, scales):
    assert scales.shape == (len(x), triton.cdiv(x.shape[1], 128))
    return (x.double() * scales.double().repeat_interleave(128, 1)[:, : x.shape[1]]).sum(1)


@triton.jit
def softmax_kernel(x_ptr, out_ptr, stride, n, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    row = row if FAULT == "int32" else row.to(tl.int64)
    filler = 0 if FAULT == "filler" else -float("inf")
    x = tl.load(x_ptr + row * stride + columns, columns < n, filler).to(tl.float32)
    weights = tl.exp(x if FAULT == "no max" else x - tl.max(x))
    end = BLOCK if FAULT == "no mask" else n
    tl.store(out_ptr + row * n + columns, weights / tl.sum(weights), columns < end)


def softmax(x, fault=None):
    assert 0 < x.shape[1] <= 256, "a row must fit in a block"
    x = x if fault == "strides" else x.contiguous()
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    softmax_kernel[(len(x),)](x, out, x.stride(0), x.shape[1], 256, fault)
    return out


def softmax_reference(x):
    return x.double().softmax(-1)


@triton.jit
def gather_kernel(table_ptr, index_ptr, out_ptr, WIDE: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, 16)
    index = tl.load(index_ptr + row).to(tl.int64 if WIDE else tl.int32)
    tl.store(out_ptr + row * 16 + columns, tl.load(table_ptr + index * 16 + columns))


def gather(table, index, wide=True):
    if table.shape[1] != 16:
        raise ValueError("rows have 16 elements")
    out = table.new_empty(len(index), 16)
    gather_kernel[(len(index),)](table.contiguous(), index.contiguous(), out, wide)
    return out


def gather_reference(table, index):
    return table[index]


@triton.jit
def cache_sum_kernel(cache_ptr, length_ptr, out_ptr, T, MULTIPLIES: tl.constexpr):
    row, t = tl.program_id(0), tl.arange(0, 32)
    x, is_used = tl.load(cache_ptr + row * T + t, t < T, 0), t < tl.load(length_ptr + row)
    tl.store(out_ptr + row, tl.sum(x * is_used if MULTIPLIES else tl.where(is_used, x, 0)))


def cache_sum(cache, lengths, multiplies=False):
    out = cache.new_empty(len(cache))
    cache_sum_kernel[(len(cache),)](cache, lengths, out, cache.shape[1], multiplies)
    return out


def cache_sum_reference(cache, lengths):
    return torch.stack([row[:n].double().sum() for row, n in zip(cache, lengths, strict=True)])


@triton.jit
def double_kernel(x_ptr, out_ptr, n):
    index = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(out_ptr + index, 2 * tl.load(x_ptr + index, index < n, 0), index < n)


def double(x):
    out = torch.empty(x.shape, device=x.device)
    double_kernel[(triton.cdiv(x.numel(), 64),)](x, out, x.numel())
    return out


class Double(torch.autograd.Function):
    """Its backward pass takes the gradient to be contiguous."""

    forward = staticmethod(lambda _context, x: double(x.contiguous()))
    backward = staticmethod(lambda _context, gradient: double(gradient))
