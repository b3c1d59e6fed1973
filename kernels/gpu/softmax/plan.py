"""Choose a kernel and its sizes for a shape and a card, and launch it."""

from typing import Any, NamedTuple, Protocol

import torch

from .backward import softmax_backward_in_registers, softmax_backward_split
from .forward import softmax_in_registers, softmax_split
from .tickets import FIRST_WORD

_MAX_THREADS = 1024
_MIN_THREADS = 128
_MIN_TILE = 2048  # Elements. Smaller programs end faster than a GPU can start them.
_SPLIT_THREADS = 128  # Several such programs share a multiprocessor, and hide each other's waits.
_SPLIT_DEPTH = 2  # Their threads hold this many times as much as those of the largest program.
_MAX_SEGMENTS = 64  # A program keeps a bit for each, and reads the results of all.
MIN_PEELED_COLS = _MIN_TILE // 2 + 1
"""Narrower rows share a program, and so need one alignment."""


class Card(Protocol):
    @property
    def warp_size(self) -> int: ...


class Loads(NamedTuple):
    vec: int
    """Elements in one. The rows of every tensor lie equally far from a multiple of it."""
    peel: bool
    """Whether a row may start or end between two multiples."""


def launch(x: torch.Tensor, out: torch.Tensor, loads: Loads, zero_masked: bool, card: Card) -> None:
    """`x` and `out` are 2-D, with contiguous rows."""
    n_cols = x.shape[1]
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
    else:
        grid, sizes = _split(x, per_thread, card, results=2)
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
        grid, sizes = _split(y, per_thread, card, results=1)
        softmax_backward_split[grid](y, g, out, **shared, **sizes)


def _in_registers(
    x: torch.Tensor, loads: Loads, per_thread: int, stride: int, card: Card
) -> tuple[tuple[int], dict[str, Any]]:
    n_rows, n_cols = x.shape
    cols = 1 << (n_cols - n_cols % loads.vec - 1).bit_length()
    if loads.peel or stride * (_MIN_TILE // cols) >= 2**31:
        cols = max(cols, _MIN_TILE)  # One row a program, whose own offsets are 32-bit.
    rows = max(_MIN_TILE // cols, 1)
    warps = max(rows * cols // per_thread, _MIN_THREADS) // card.warp_size
    return (_cdiv(n_rows, rows),), {
        "n_rows": n_rows,
        "ROWS": rows,
        "COLS": cols,
        "num_warps": warps,
    }


def _split(
    x: torch.Tensor, per_thread: int, card: Card, *, results: int
) -> tuple[tuple[int], dict[str, Any]]:
    """A segment publishes `results` numbers."""
    cols = _SPLIT_DEPTH * per_thread * _SPLIT_THREADS
    tiles = _cdiv(x.shape[1], cols)
    steps = _cdiv(tiles, _MAX_SEGMENTS)
    programs = x.shape[0] * (segments := _cdiv(tiles, steps))
    word = torch.int64 if x.itemsize == 8 else torch.int32
    return (programs,), {
        "board_ptr": x.new_zeros(FIRST_WORD.value + programs * results, dtype=word),
        "n_rows": x.shape[0],
        "steps": steps,
        "segments": segments,
        "SEGMENTS": _MAX_SEGMENTS,
        "COLS": cols,
        "num_warps": _SPLIT_THREADS // card.warp_size,
    }


def _cdiv(count: int, size: int) -> int:
    """Triton's own takes microseconds on the host."""
    return -(-count // size)


def _locate(rows: torch.Tensor, vec: int) -> tuple[torch.Tensor, int, int]:
    """A pointer aligned to 16 bytes, the lead from there to the first row, and the row stride.

    `tl.multiple_of` could promise a lesser alignment, but the AMD backend drops that promise.
    """
    lead = rows.data_ptr() % 16 // rows.itemsize if vec > 1 else 0
    span = lead + (rows.shape[0] - 1) * rows.stride(0) + rows.shape[1]
    base = rows.as_strided((span,), (1,), rows.storage_offset() - lead) if lead else rows
    return base, lead, rows.stride(0) if rows.shape[0] > 1 else 0
