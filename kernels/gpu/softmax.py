"""Softmax along contiguous rows: held in registers, or streamed twice when too wide for them.

Lengths, strides and leads (from an aligned pointer to the first row) arrive counted in vectors of
VEC elements. Triton only notices multiples of 16, so multiplying by VEC here is what proves to it
that N = 1000 can be loaded 8 at a time.
"""

import torch
import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
_MAX_THREADS = 1024
_MIN_THREADS = 128
_MIN_TILE = 2048  # Elements. Smaller programs end faster than a GPU can start them.
_COUNTS = ["n_rows", "n_vectors", "x_lead", "x_stride", "out_lead", "out_stride"]


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor, EVICTION: tl.constexpr) -> tl.tensor:
    x = tl.load(pointers, mask, other=float("-inf"), eviction_policy=EVICTION)
    return x.to(tl.float64 if x.dtype == tl.float64 else tl.float32)


@triton.jit
def _exp_below(x: tl.tensor, maximum: tl.tensor) -> tl.tensor:
    """exp(x - maximum), and zero where both are -inf."""
    subtracted = tl.where(maximum == float("-inf"), 0.0, maximum)
    return tl.exp2((x - subtracted) * LOG2_E)


@triton.jit
def _reciprocal(total: tl.tensor, ZERO_MASKED_ROWS: tl.constexpr) -> tl.tensor:
    """Only a row of nothing but -inf sums to zero; times 1 / 0 it becomes NaN."""
    if ZERO_MASKED_ROWS:
        total = tl.where(total == 0, 1.0, total)
    return 1.0 / total


@triton.jit(do_not_specialize=_COUNTS)
def softmax_in_registers(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    n_rows: tl.tensor,
    n_vectors: tl.tensor,
    x_lead: tl.tensor,
    x_stride: tl.tensor,
    out_lead: tl.tensor,
    out_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    VEC: tl.constexpr,
    ZERO_MASKED_ROWS: tl.constexpr,
) -> None:
    """A program reads ROWS whole rows once, and writes them once."""
    first_row = tl.program_id(0).to(tl.int64) * ROWS
    rows = tl.arange(0, ROWS)[:, None]
    cols = tl.max_contiguous(tl.arange(0, COLS), VEC)[None, :]
    mask = (rows < n_rows - first_row) & (cols < n_vectors * VEC)

    x_ptr += (x_lead + first_row * x_stride) * VEC
    x = _load(x_ptr + (rows * x_stride * VEC + cols), mask, "")
    numerators = _exp_below(x, tl.max(x, 1, keep_dims=True))
    result = numerators * _reciprocal(tl.sum(numerators, 1, keep_dims=True), ZERO_MASKED_ROWS)
    out_ptr += (out_lead + first_row * out_stride) * VEC
    tl.store(out_ptr + (rows * out_stride * VEC + cols), result, mask)


@triton.jit(do_not_specialize=_COUNTS[1:])
def softmax_streaming(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    n_vectors: tl.tensor,
    x_lead: tl.tensor,
    x_stride: tl.tensor,
    out_lead: tl.tensor,
    out_stride: tl.tensor,
    DEPTH: tl.constexpr,
    SLOTS: tl.constexpr,
    VEC: tl.constexpr,
    ZERO_MASKED_ROWS: tl.constexpr,
) -> None:
    """A program passes over one row twice, DEPTH × SLOTS elements a step.

    Each slot lives in one thread and keeps its own maximum and sum, so neither loop has a barrier
    and a warp's loads never wait for another warp.
    """
    row = tl.program_id(0).to(tl.int64)
    x_ptr += (x_lead + row * x_stride) * VEC
    out_ptr += (out_lead + row * out_stride) * VEC
    slots = tl.max_contiguous(tl.arange(0, SLOTS), VEC)
    cols = tl.arange(0, DEPTH)[:, None] * SLOTS + slots[None, :]
    STEP: tl.constexpr = DEPTH * SLOTS
    n_cols = n_vectors.to(tl.int64) * VEC
    n_steps = tl.cdiv(n_cols, STEP)

    wide: tl.constexpr = tl.float64 if x_ptr.dtype.element_ty == tl.float64 else tl.float32
    maximum = tl.full((1, SLOTS), float("-inf"), wide)
    total = tl.zeros((1, SLOTS), wide)
    for step in range(n_steps):
        mask = cols < tl.minimum(n_cols - step * STEP, STEP).to(tl.int32)
        x = _load(x_ptr + step * STEP + cols, mask, "")
        raised = tl.maximum(maximum, tl.max(x, 0, keep_dims=True))
        total = total * _exp_below(maximum, raised) + tl.sum(
            _exp_below(x, raised), 0, keep_dims=True
        )
        maximum = raised
    row_max = tl.max(maximum)
    scale = _reciprocal(tl.sum(total * _exp_below(maximum, row_max)), ZERO_MASKED_ROWS)

    # Backwards, to meet first what L2 saw last. Nothing here is needed again, so it leaves first.
    for steps_done in range(n_steps):
        start = (n_steps - 1 - steps_done) * STEP
        mask = cols < tl.minimum(n_cols - start, STEP).to(tl.int32)
        x = _load(x_ptr + start + cols, mask, "evict_first")
        result = _exp_below(x, row_max) * scale
        tl.store(out_ptr + start + cols, result, mask, eviction_policy="evict_first")


def launch(x: torch.Tensor, out: torch.Tensor, vec: int, zero_masked: bool, warp_size: int) -> None:
    """`x` and `out` are 2-D; `vec` divides their contiguous rows' length, stride and address."""
    n_rows, n_cols = x.shape
    x_base, x_lead, x_stride = _locate(x, vec)
    out_base, out_lead, out_stride = _locate(out, vec)
    places = (n_cols // vec, x_lead, x_stride, out_lead, out_stride)
    cols = 1 << (n_cols - 1).bit_length()
    # A thread of the largest program has 64 registers. Scalar loads need a mask each, f64 two each.
    per_thread = 32 if vec > 1 and x.itemsize < 8 else 16

    if cols > per_thread * _MAX_THREADS:
        depth = 8 if vec <= 2 and x.itemsize < 8 else 4
        sizes = (depth, _MAX_THREADS * vec, vec)
        softmax_streaming[(n_rows,)](
            x_base, out_base, *places, *sizes, zero_masked, num_warps=_MAX_THREADS // warp_size
        )
        return

    if max(x_stride, out_stride) * vec * (_MIN_TILE // cols) >= 2**31:
        cols = max(cols, _MIN_TILE)  # One row a program, whose own offsets are 32-bit.
    rows = max(_MIN_TILE // cols, 1)
    warps = max(rows * cols // per_thread, _MIN_THREADS) // warp_size
    softmax_in_registers[(-(-n_rows // rows),)](
        x_base, out_base, n_rows, *places, rows, cols, vec, zero_masked, num_warps=warps
    )


def _locate(rows: torch.Tensor, vec: int) -> tuple[torch.Tensor, int, int]:
    """A pointer aligned to 16 bytes, then the lead and the row stride in vectors.

    `tl.multiple_of` could promise a lesser alignment, but the AMD backend drops that promise.
    """
    lead = rows.data_ptr() % 16 // rows.itemsize if vec > 1 else 0
    span = lead + (rows.shape[0] - 1) * rows.stride(0) + rows.shape[1]
    base = rows.as_strided((span,), (1,), rows.storage_offset() - lead) if lead else rows
    return base, lead // vec, rows.stride(0) // vec if rows.shape[0] > 1 else 0
