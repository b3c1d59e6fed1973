"""The gradient of a softmax y, given that of y: y * (g - sum(g * y)).

The three tensors are contiguous, and start at 16-byte boundaries. Two inputs leave L2 no room for
whole wide rows, so those are always split.
"""

import triton
import triton.language as tl

from .rows import USUAL_EVICTION, edges_of, load_wide, middle_of, tile_of_rows, tile_of_step, whole
from .tickets import publish, take_ticket, wait_for_row


@triton.jit
def _load_both(
    y_ptr: tl.tensor,
    g_ptr: tl.tensor,
    base: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    EVICTION: tl.constexpr = USUAL_EVICTION,
) -> tuple[tl.tensor, tl.tensor]:
    y = load_wide(y_ptr + base + offsets, mask, 0, EVICTION)
    return y, load_wide(g_ptr + base + offsets, mask, 0, EVICTION)


@triton.jit(do_not_specialize=["n_rows", "n_cols"])
def softmax_backward_in_registers(
    y_ptr: tl.tensor,
    g_ptr: tl.tensor,
    out_ptr: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    VEC: tl.constexpr,
    PEEL: tl.constexpr,
) -> None:
    """Under PEEL, ROWS is 1."""
    row = tl.program_id(0).to(tl.int64) * ROWS
    start = row * n_cols
    first, length = middle_of(start, n_cols, VEC)
    rows, cols, mask = tile_of_rows(n_rows - row, length, ROWS, COLS, VEC)
    offsets = rows * whole(n_cols, VEC) + cols

    y, g = _load_both(y_ptr, g_ptr, first, offsets, mask)
    dot = tl.sum(y * g, 1, keep_dims=True)
    if PEEL:
        edges, edge_mask = edges_of(start, n_cols, VEC)
        y_edge, g_edge = _load_both(y_ptr, g_ptr, start, edges, edge_mask)
        dot = tl.sum(dot) + tl.sum(y_edge * g_edge)
        tl.store(out_ptr + start + edges, y_edge * (g_edge - dot), edge_mask)
    tl.store(out_ptr + first + offsets, y * (g - dot), mask)


@triton.jit(do_not_specialize=["n_rows", "n_cols", "steps", "segments", "lag"])
def softmax_backward_split(
    y_ptr: tl.tensor,
    g_ptr: tl.tensor,
    out_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    results_ptr: tl.tensor,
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
) -> None:
    """`results` takes each segment's dot product. A row's edges belong to its first segment."""
    ticket = take_ticket(counters_ptr)
    if ticket < n_rows * segments:
        row, segment = (ticket // segments).to(tl.int64), ticket % segments
        first, length = middle_of(row * n_cols, n_cols, VEC)
        dots = tl.zeros((1, SLOTS), results_ptr.dtype.element_ty)
        for step in range(segment * steps, (segment + 1) * steps):
            begin, cols, mask = tile_of_step(step, length, DEPTH, SLOTS, VEC)
            y, g = _load_both(y_ptr, g_ptr, first + begin, cols, mask)
            dots += tl.sum(y * g, 0, keep_dims=True)
        dot = tl.sum(dots)
        if PEEL:
            edges, edge_mask = edges_of(row * n_cols, n_cols, VEC)
            edge_mask &= segment == 0
            y_edge, g_edge = _load_both(y_ptr, g_ptr, row * n_cols, edges, edge_mask)
            dot += tl.sum(y_edge * g_edge)
        tl.store(results_ptr + ticket, dot)
        publish(counters_ptr, row)
    if ticket >= lag:
        row, segment = ((ticket - lag) // segments).to(tl.int64), (ticket - lag) % segments
        first, length = middle_of(row * n_cols, n_cols, VEC)
        wait_for_row(counters_ptr, row, segments)
        each = tl.arange(0, SEGMENTS)
        dot = tl.sum(tl.load(results_ptr + row * segments + each, each < segments, 0))
        for step in range(segment * steps, (segment + 1) * steps):
            begin, cols, mask = tile_of_step(step, length, DEPTH, SLOTS, VEC)
            y, g = _load_both(y_ptr, g_ptr, first + begin, cols, mask, "evict_first")
            targets = out_ptr + (first + begin) + cols
            tl.store(targets, y * (g - dot), mask, eviction_policy="evict_first")
        if PEEL:
            edges, edge_mask = edges_of(row * n_cols, n_cols, VEC)
            edge_mask &= segment == 0
            y_edge, g_edge = _load_both(y_ptr, g_ptr, row * n_cols, edges, edge_mask)
            tl.store(out_ptr + row * n_cols + edges, y_edge * (g_edge - dot), edge_mask)
