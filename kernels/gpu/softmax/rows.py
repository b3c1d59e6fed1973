"""Addressing a row in vectors of VEC elements.

A row starts `start` elements after a 16-byte boundary. Its *middle* is its whole, aligned vectors,
and its *edges* are the few elements before and after. Only under PEEL can it have edges.

Triton only notices multiples of 16, so rounding to VEC here is what proves to it that a row of
1000 can be loaded 8 at a time.
"""

import triton
import triton.language as tl


@triton.jit
def whole(elements: tl.tensor, VEC: tl.constexpr) -> tl.tensor:
    return elements // VEC * VEC


@triton.jit
def middle_of(
    start: tl.tensor, n_cols: tl.tensor, VEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Its start and its length."""
    first = whole(start + (VEC - 1), VEC)
    return first, whole(start + n_cols - first, VEC)


@triton.jit
def edges_of(start: tl.tensor, n_cols: tl.tensor, VEC: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Their offsets from `start`, and a mask."""
    first, length = middle_of(start, n_cols, VEC)
    head, lanes = first - start, tl.arange(0, 2 * VEC)
    offsets = tl.where(lanes < head, lanes, lanes + length)
    return offsets, offsets < n_cols


@triton.jit
def tile_of_rows(
    n_rows: tl.tensor, length: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr, VEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The rows and columns of a tile that holds whole rows, and its mask."""
    rows = tl.arange(0, ROWS)[:, None]
    cols = tl.max_contiguous(tl.arange(0, COLS), VEC)[None, :]
    return rows, cols, (rows < n_rows) & (cols < length.to(tl.int32))


@triton.jit
def tile_of_step(
    step: tl.tensor, length: tl.tensor, COLS: tl.constexpr, VEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A step's start in the middle, its offsets from there, and its mask."""
    begin = step.to(tl.int64) * COLS
    cols = tl.max_contiguous(tl.arange(0, COLS), VEC)
    return begin, cols, cols < tl.minimum(length - begin, COLS).to(tl.int32)


@triton.jit
def load_wide(pointers: tl.tensor, mask: tl.tensor, OTHER: tl.constexpr) -> tl.tensor:
    x = tl.load(pointers, mask, other=OTHER)
    return x.to(tl.float64 if x.dtype == tl.float64 else tl.float32)
