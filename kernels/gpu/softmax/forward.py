"""The softmax. Leads, from an aligned pointer to the first row, and strides count elements."""

import triton
import triton.language as tl

from .rows import edges_of, load_wide, middle_of, tile_of_rows, tile_of_step, whole
from .tickets import publish, take_spare, take_ticket, wait_for

LOG2_E = tl.constexpr(1.4426950408889634)
MASKED = tl.constexpr(float("-inf"))
_PLACES = ["x_lead", "x_stride", "out_lead", "out_stride", "n_rows", "n_cols"]


@triton.jit
def _exp_below(x: tl.tensor, maximum: tl.tensor) -> tl.tensor:
    """exp(x - maximum), and zero where both are -inf."""
    return tl.exp2((x - tl.where(maximum == MASKED, 0.0, maximum)) * LOG2_E)


@triton.jit
def _reciprocal(total: tl.tensor, ZERO_MASKED_ROWS: tl.constexpr) -> tl.tensor:
    """Only a row of nothing but -inf sums to zero; times 1 / 0 it becomes NaN."""
    if ZERO_MASKED_ROWS:
        total = tl.where(total == 0, 1.0, total)
    return 1.0 / total


@triton.jit(do_not_specialize=_PLACES)
def softmax_in_registers(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    x_lead: tl.tensor,
    x_stride: tl.tensor,
    out_lead: tl.tensor,
    out_stride: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    VEC: tl.constexpr,
    PEEL: tl.constexpr,
    ZERO_MASKED_ROWS: tl.constexpr,
) -> None:
    """Under PEEL, ROWS is 1."""
    row = tl.program_id(0).to(tl.int64) * ROWS
    x_start, out_start = x_lead + row * x_stride, out_lead + row * out_stride
    x_first, length = middle_of(x_start, n_cols, VEC)
    out_first, _ = middle_of(out_start, n_cols, VEC)
    rows, cols, mask = tile_of_rows(n_rows - row, length, ROWS, COLS, VEC)

    x = load_wide(x_ptr + x_first + (rows * whole(x_stride, VEC) + cols), mask, MASKED)
    maximum = tl.max(x, 1, keep_dims=True)
    if PEEL:
        edges, edge_mask = edges_of(x_start, n_cols, VEC)
        edge = load_wide(x_ptr + x_start + edges, edge_mask, MASKED)
        maximum = tl.maximum(tl.max(maximum), tl.max(edge))
        edge = _exp_below(edge, maximum)
    numerators = _exp_below(x, maximum)
    total = tl.sum(numerators, 1, keep_dims=True)
    if PEEL:
        total = tl.sum(total) + tl.sum(edge)
    scale = _reciprocal(total, ZERO_MASKED_ROWS)
    tl.store(out_ptr + out_first + (rows * whole(out_stride, VEC) + cols), numerators * scale, mask)
    if PEEL:
        tl.store(out_ptr + out_start + edges, edge * scale, edge_mask)


@triton.jit(do_not_specialize=[*_PLACES, "steps", "segments"])
def softmax_split(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    board_ptr: tl.tensor,
    x_lead: tl.tensor,
    x_stride: tl.tensor,
    out_lead: tl.tensor,
    out_stride: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    steps: tl.tensor,
    segments: tl.tensor,
    SEGMENTS: tl.constexpr,
    COLS: tl.constexpr,
    VEC: tl.constexpr,
    PEEL: tl.constexpr,
    ZERO_MASKED_ROWS: tl.constexpr,
) -> None:
    """A segment is `steps` tiles, usually one. It publishes its peak and its sum of exp(x - peak).

    A program's last tile stays in registers, and its others are read again. Either way they go
    through the same operations. A row's edges belong to its first segment.
    """
    row, segment = take_ticket(board_ptr, n_rows, segments)
    if row >= n_rows:
        return
    x_start, out_start = x_lead + row * x_stride, out_lead + row * out_stride
    x_first, length = middle_of(x_start, n_cols, VEC)
    out_first, _ = middle_of(out_start, n_cols, VEC)
    if PEEL:
        edges, edge_mask = edges_of(x_start, n_cols, VEC)
        edge_mask &= segment == 0
        edge = load_wide(x_ptr + x_start + edges, edge_mask, MASKED)

    wide: tl.constexpr = tl.float64 if x_ptr.dtype.element_ty == tl.float64 else tl.float32
    numerators, peak = tl.zeros((COLS,), wide), tl.zeros((), wide)
    first_step, last_step, taken = segment * steps, 0, tl.zeros((), tl.int64)
    while segment < segments:
        peak, total = tl.full((), MASKED, wide), tl.zeros((), wide)
        if PEEL:
            own_edge = tl.where(segment == 0, edge, MASKED)
        last_step = (segment + 1) * steps - 1
        numerators = tl.zeros((COLS,), wide)
        for step in range(segment * steps, last_step + 1):
            begin, cols, mask = tile_of_step(step, length, COLS, VEC)
            x = load_wide(x_ptr + (x_first + begin) + cols, mask, MASKED)
            raised = tl.maximum(peak, tl.max(x))
            if PEEL:
                raised = tl.maximum(raised, tl.max(own_edge))
            numerators = _exp_below(x, raised)
            total = total * _exp_below(peak, raised) + tl.sum(numerators)
            peak = raised
        if PEEL:
            total += tl.sum(_exp_below(own_edge, peak))
        publish(board_ptr, 2 * (row * segments + segment), peak)
        publish(board_ptr, 2 * (row * segments + segment) + 1, total)
        taken |= 1 << segment.to(tl.int64)
        segment = take_spare(board_ptr, row, segments)

    words, each = tl.arange(0, 2 * SEGMENTS), tl.arange(0, SEGMENTS)
    results = wait_for(board_ptr, 2 * row * segments + words, words < 2 * segments)
    peaks, totals = results.reshape(SEGMENTS, 2).split()
    peaks = tl.where(each < segments, peaks, MASKED)
    maximum = tl.max(peaks)
    scale = _reciprocal(tl.sum(totals * _exp_below(peaks, maximum)), ZERO_MASKED_ROWS)

    begin, cols, mask = tile_of_step(last_step, length, COLS, VEC)
    result = numerators * (_exp_below(peak, maximum) * scale)
    tl.store(out_ptr + (out_first + begin) + cols, result, mask)
    for step in range(first_step, last_step):
        if (taken >> step // steps) & 1:
            peak = tl.max(tl.where(each == step // steps, peaks, MASKED))
            begin, cols, mask = tile_of_step(step, length, COLS, VEC)
            x = load_wide(x_ptr + (x_first + begin) + cols, mask, MASKED)
            result = _exp_below(x, peak) * (_exp_below(peak, maximum) * scale)
            tl.store(out_ptr + (out_first + begin) + cols, result, mask)
    if PEEL and first_step == 0:  # They are read again, to spare the loop their registers.
        edges, edge_mask = edges_of(x_start, n_cols, VEC)
        edge = load_wide(x_ptr + x_start + edges, edge_mask, MASKED)
        tl.store(out_ptr + out_start + edges, _exp_below(edge, maximum) * scale, edge_mask)
