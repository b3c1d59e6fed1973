"""The softmax. Leads, from an aligned pointer to the first row, and strides count elements."""

import triton
import triton.language as tl

from .rows import edges_of, load_wide, middle_of, tile_of_rows, tile_of_step, whole
from .tickets import publish, take_ticket, wait_for_row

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


@triton.jit
def _reduce_segment(
    x_ptr: tl.tensor,
    start: tl.tensor,
    n_cols: tl.tensor,
    segment: tl.tensor,
    steps: tl.tensor,
    DEPTH: tl.constexpr,
    SLOTS: tl.constexpr,
    VEC: tl.constexpr,
    PEEL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Its maximum, and its sum of exp(x - maximum). A row's edges belong to its first segment."""
    first, length = middle_of(start, n_cols, VEC)
    wide: tl.constexpr = tl.float64 if x_ptr.dtype.element_ty == tl.float64 else tl.float32
    maxima, totals = tl.full((1, SLOTS), MASKED, wide), tl.zeros((1, SLOTS), wide)
    for step in range(segment * steps, (segment + 1) * steps):
        begin, cols, mask = tile_of_step(step, length, DEPTH, SLOTS, VEC)
        x = load_wide(x_ptr + (first + begin) + cols, mask, MASKED)
        raised = tl.maximum(maxima, tl.max(x, 0, keep_dims=True))
        totals *= _exp_below(maxima, raised)
        totals += tl.sum(_exp_below(x, raised), 0, keep_dims=True)
        maxima = raised
    maximum = tl.max(maxima)
    if PEEL:
        edges, edge_mask = edges_of(start, n_cols, VEC)
        edge = load_wide(x_ptr + start + edges, edge_mask & (segment == 0), MASKED)
        maximum = tl.maximum(maximum, tl.max(edge))
    total = tl.sum(totals * _exp_below(maxima, maximum))
    if PEEL:
        total += tl.sum(_exp_below(edge, maximum))
    return maximum, total


@triton.jit
def _write_segment(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    x_start: tl.tensor,
    out_start: tl.tensor,
    n_cols: tl.tensor,
    segment: tl.tensor,
    steps: tl.tensor,
    maximum: tl.tensor,
    scale: tl.tensor,
    DEPTH: tl.constexpr,
    SLOTS: tl.constexpr,
    VEC: tl.constexpr,
    PEEL: tl.constexpr,
) -> None:
    """Backwards, to meet first what L2 saw last. Nothing is needed again, so it leaves first."""
    x_first, length = middle_of(x_start, n_cols, VEC)
    out_first, _ = middle_of(out_start, n_cols, VEC)
    for done in range(steps):
        step = (segment + 1) * steps - 1 - done
        begin, cols, mask = tile_of_step(step, length, DEPTH, SLOTS, VEC)
        x = load_wide(x_ptr + (x_first + begin) + cols, mask, MASKED, "evict_first")
        result = _exp_below(x, maximum) * scale
        tl.store(out_ptr + (out_first + begin) + cols, result, mask, eviction_policy="evict_first")
    if PEEL:
        edges, edge_mask = edges_of(x_start, n_cols, VEC)
        edge_mask &= segment == 0
        edge = load_wide(x_ptr + x_start + edges, edge_mask, MASKED)
        tl.store(out_ptr + out_start + edges, _exp_below(edge, maximum) * scale, edge_mask)


@triton.jit(do_not_specialize=[*_PLACES[:4], "n_cols", "steps"])
def softmax_streaming(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    x_lead: tl.tensor,
    x_stride: tl.tensor,
    out_lead: tl.tensor,
    out_stride: tl.tensor,
    n_cols: tl.tensor,
    steps: tl.tensor,
    DEPTH: tl.constexpr,
    SLOTS: tl.constexpr,
    VEC: tl.constexpr,
    PEEL: tl.constexpr,
    ZERO_MASKED_ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    x_start, out_start = x_lead + row * x_stride, out_lead + row * out_stride
    maximum, total = _reduce_segment(x_ptr, x_start, n_cols, 0, steps, DEPTH, SLOTS, VEC, PEEL)
    scale = _reciprocal(total, ZERO_MASKED_ROWS)
    _write_segment(
        x_ptr,
        out_ptr,
        x_start,
        out_start,
        n_cols,
        0,
        steps,
        maximum,
        scale,
        DEPTH,
        SLOTS,
        VEC,
        PEEL,
    )


@triton.jit(do_not_specialize=[*_PLACES, "steps", "segments", "lag"])
def softmax_split(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    results_ptr: tl.tensor,
    x_lead: tl.tensor,
    x_stride: tl.tensor,
    out_lead: tl.tensor,
    out_stride: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    steps: tl.tensor,
    segments: tl.tensor,
    lag: tl.tensor,
    SEGMENTS: tl.constexpr,
    DEPTH: tl.constexpr,
    SLOTS: tl.constexpr,
    VEC: tl.constexpr,
    PEEL: tl.constexpr,
    ZERO_MASKED_ROWS: tl.constexpr,
) -> None:
    """`results` takes each segment's maximum and sum."""
    ticket = take_ticket(counters_ptr)
    if ticket < n_rows * segments:
        row, segment = (ticket // segments).to(tl.int64), ticket % segments
        maximum, total = _reduce_segment(
            x_ptr, x_lead + row * x_stride, n_cols, segment, steps, DEPTH, SLOTS, VEC, PEEL
        )
        tl.store(results_ptr + 2 * ticket.to(tl.int64), maximum)
        tl.store(results_ptr + 2 * ticket.to(tl.int64) + 1, total)
        publish(counters_ptr, row)
    if ticket >= lag:
        row, segment = ((ticket - lag) // segments).to(tl.int64), (ticket - lag) % segments
        wait_for_row(counters_ptr, row, segments)
        each = tl.arange(0, SEGMENTS)
        pairs = results_ptr + 2 * row * segments + 2 * each
        maxima = tl.load(pairs, each < segments, MASKED)
        maximum = tl.max(maxima)
        total = tl.sum(tl.load(pairs + 1, each < segments, 0) * _exp_below(maxima, maximum))
        _write_segment(
            x_ptr,
            out_ptr,
            x_lead + row * x_stride,
            out_lead + row * out_stride,
            n_cols,
            segment,
            steps,
            maximum,
            _reciprocal(total, ZERO_MASKED_ROWS),
            DEPTH,
            SLOTS,
            VEC,
            PEEL,
        )
