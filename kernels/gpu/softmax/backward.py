"""The gradient of a softmax y, given that of y: y * (g - sum(g * y)).

The three tensors are contiguous, and start at 16-byte boundaries.
"""

import triton
import triton.language as tl

from .rows import edges_of, load_wide, middle_of, tile_of_rows, tile_of_step, whole
from .tickets import publish, take_spare, take_ticket, wait_for


@triton.jit
def _load_both(
    y_ptr: tl.tensor,
    g_ptr: tl.tensor,
    base: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    y = load_wide(y_ptr + base + offsets, mask, 0)
    return y, load_wide(g_ptr + base + offsets, mask, 0)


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


@triton.jit(do_not_specialize=["n_rows", "n_cols", "steps", "segments"])
def softmax_backward_split(
    y_ptr: tl.tensor,
    g_ptr: tl.tensor,
    out_ptr: tl.tensor,
    board_ptr: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    steps: tl.tensor,
    segments: tl.tensor,
    SEGMENTS: tl.constexpr,
    COLS: tl.constexpr,
    VEC: tl.constexpr,
    PEEL: tl.constexpr,
) -> None:
    """Its segments are as in the forward kernel. Each publishes its dot product."""
    row, segment = take_ticket(board_ptr, n_rows, segments)
    if row >= n_rows:
        return
    start = row * n_cols
    first, length = middle_of(start, n_cols, VEC)
    if PEEL:
        edges, edge_mask = edges_of(start, n_cols, VEC)
        edge_mask &= segment == 0
        y_edge, g_edge = _load_both(y_ptr, g_ptr, start, edges, edge_mask)

    wide: tl.constexpr = tl.float64 if y_ptr.dtype.element_ty == tl.float64 else tl.float32
    y, g = tl.zeros((COLS,), wide), tl.zeros((COLS,), wide)
    first_step, last_step, taken = segment * steps, 0, tl.zeros((), tl.int64)
    while segment < segments:
        y, g, dot = tl.zeros((COLS,), wide), tl.zeros((COLS,), wide), tl.zeros((), wide)
        last_step = (segment + 1) * steps - 1
        for step in range(segment * steps, last_step + 1):
            begin, cols, mask = tile_of_step(step, length, COLS, VEC)
            y, g = _load_both(y_ptr, g_ptr, first + begin, cols, mask)
            dot += tl.sum(y * g)
        if PEEL:
            dot += tl.sum(tl.where(segment == 0, y_edge * g_edge, 0))
        publish(board_ptr, row * segments + segment, dot)
        taken |= 1 << segment.to(tl.int64)
        segment = take_spare(board_ptr, row, segments)

    each = tl.arange(0, SEGMENTS)
    dot = tl.sum(wait_for(board_ptr, row * segments + each, each < segments))

    begin, cols, mask = tile_of_step(last_step, length, COLS, VEC)
    tl.store(out_ptr + (first + begin) + cols, y * (g - dot), mask)
    for step in range(first_step, last_step):
        if (taken >> step // steps) & 1:
            begin, cols, mask = tile_of_step(step, length, COLS, VEC)
            y, g = _load_both(y_ptr, g_ptr, first + begin, cols, mask)
            tl.store(out_ptr + (first + begin) + cols, y * (g - dot), mask)
    if PEEL:
        tl.store(out_ptr + start + edges, y_edge * (g_edge - dot), edge_mask)
