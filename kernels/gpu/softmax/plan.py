"""Choose a kernel and its sizes for a shape and a card, and launch it."""

from typing import Any, NamedTuple, Protocol

import torch
from triton import cdiv, next_power_of_2

from .backward import softmax_backward_in_registers, softmax_backward_split
from .forward import softmax_in_registers, softmax_split, softmax_streaming

_MAX_THREADS = 1024
_MIN_THREADS = 128
_MIN_TILE = 2048  # Elements. Smaller programs end faster than a GPU can start them.
_SPLIT_THREADS = 256  # Several such programs share a multiprocessor, and hide each other's waits.
_MAX_SEGMENTS = 256  # Each program reads the results of all of its row's.
_LAG_SHARE = 8  # Of L2, between a segment's two reads.
MIN_PEELED_COLS = _MIN_TILE // 2 + 1
"""Narrower rows share a program, and so need one alignment."""


class Card(Protocol):
    @property
    def warp_size(self) -> int: ...
    @property
    def multiprocessors(self) -> int: ...
    @property
    def l2_bytes(self) -> int: ...


class Loads(NamedTuple):
    vec: int
    """Elements in one. The rows of every tensor lie equally far from a multiple of it."""
    peel: bool
    """Whether a row may start or end between two multiples."""


def launch(x: torch.Tensor, out: torch.Tensor, loads: Loads, zero_masked: bool, card: Card) -> None:
    """`x` and `out` are 2-D, with contiguous rows."""
    n_rows, n_cols = x.shape
    x_base, x_lead, x_stride = _locate(x, loads.vec)
    out_base, out_lead, out_stride = _locate(out, loads.vec)
    shared: dict[str, Any] = {
        "x_ptr": x_base,
        "out_ptr": out_base,
        "x_lead": x_lead,
        "x_stride": x_stride,
        "out_lead": out_lead,
        "out_stride": out_stride,
        "n_cols": n_cols,
        "VEC": loads.vec,
        "PEEL": loads.peel,
        "ZERO_MASKED_ROWS": zero_masked,
    }
    # A thread of the largest program has 64 registers. Scalar loads need a mask each, f64 two each.
    per_thread = 32 if loads.vec > 1 and x.itemsize < 8 else 16
    if n_cols - n_cols % loads.vec <= per_thread * _MAX_THREADS:
        grid, sizes = _in_registers(x, loads, per_thread, max(x_stride, out_stride), card)
        softmax_in_registers[grid](**shared, **sizes)
    elif _streams_well(x, card):
        sizes = _steps(x, loads, _MAX_THREADS, card)
        softmax_streaming[(n_rows,)](**shared, **sizes)
    else:
        grid, sizes = _split(x, loads, card, inputs=1, results=2)
        softmax_split[grid](**shared, **sizes)


def launch_backward(
    y: torch.Tensor, g: torch.Tensor, out: torch.Tensor, loads: Loads, card: Card
) -> None:
    """All are 2-D and contiguous, and start at 16-byte boundaries."""
    n_cols = y.shape[1]
    shared: dict[str, Any] = {"n_cols": n_cols, "VEC": loads.vec, "PEEL": loads.peel}
    per_thread = 16 if loads.vec > 1 and y.itemsize < 8 else 8
    if n_cols - n_cols % loads.vec <= per_thread * _MAX_THREADS:
        grid, sizes = _in_registers(y, loads, per_thread, n_cols, card)
        softmax_backward_in_registers[grid](y, g, out, **shared, **sizes)
    else:
        grid, sizes = _split(y, loads, card, inputs=2, results=1)
        softmax_backward_split[grid](y, g, out, **shared, **sizes)


def _streams_well(x: torch.Tensor, card: Card) -> bool:
    """Whether a row a program fills the card, and L2 holds the rows in flight and their results."""
    n_rows, n_cols = x.shape
    in_flight = 2 * card.multiprocessors * n_cols * x.itemsize
    return n_rows >= card.multiprocessors and in_flight <= card.l2_bytes


def _in_registers(
    x: torch.Tensor, loads: Loads, per_thread: int, stride: int, card: Card
) -> tuple[tuple[int], dict[str, Any]]:
    n_rows, n_cols = x.shape
    cols = next_power_of_2(n_cols - n_cols % loads.vec)
    if loads.peel or stride * (_MIN_TILE // cols) >= 2**31:
        cols = max(cols, _MIN_TILE)  # One row a program, whose own offsets are 32-bit.
    rows = max(_MIN_TILE // cols, 1)
    warps = max(rows * cols // per_thread, _MIN_THREADS) // card.warp_size
    return (cdiv(n_rows, rows),), {"n_rows": n_rows, "ROWS": rows, "COLS": cols, "num_warps": warps}


def _steps(x: torch.Tensor, loads: Loads, threads: int, card: Card) -> dict[str, Any]:
    depth, slots = 8 if loads.vec <= 2 and x.itemsize < 8 else 4, threads * loads.vec
    steps = cdiv(x.shape[1], depth * slots)
    return {"steps": steps, "DEPTH": depth, "SLOTS": slots, "num_warps": threads // card.warp_size}


def _split(
    x: torch.Tensor, loads: Loads, card: Card, *, inputs: int, results: int
) -> tuple[tuple[int], dict[str, Any]]:
    """A segment reads `inputs` tensors like `x`, and publishes `results` numbers."""
    n_rows, sizes = x.shape[0], _steps(x, loads, _SPLIT_THREADS, card)
    steps = cdiv(sizes["steps"], _MAX_SEGMENTS)
    segments = cdiv(sizes["steps"], steps)
    segment_bytes = inputs * steps * sizes["DEPTH"] * sizes["SLOTS"] * x.itemsize
    lag = min(segments + card.l2_bytes // _LAG_SHARE // segment_bytes, n_rows * segments)
    wide = torch.promote_types(x.dtype, torch.float32)
    return (n_rows * segments + lag,), sizes | {
        "counters_ptr": x.new_zeros(1 + n_rows, dtype=torch.int32),
        "results_ptr": x.new_empty(n_rows * segments * results, dtype=wide),
        "n_rows": n_rows,
        "steps": steps,
        "segments": segments,
        "lag": lag,
        "SEGMENTS": _MAX_SEGMENTS,
    }


def _locate(rows: torch.Tensor, vec: int) -> tuple[torch.Tensor, int, int]:
    """A pointer aligned to 16 bytes, the lead from there to the first row, and the row stride.

    `tl.multiple_of` could promise a lesser alignment, but the AMD backend drops that promise.
    """
    lead = rows.data_ptr() % 16 // rows.itemsize if vec > 1 else 0
    span = lead + (rows.shape[0] - 1) * rows.stride(0) + rows.shape[1]
    base = rows.as_strided((span,), (1,), rows.storage_offset() - lead) if lead else rows
    return base, lead, rows.stride(0) if rows.shape[0] > 1 else 0
