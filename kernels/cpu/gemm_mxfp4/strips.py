"""A *strip* is a run of A's rows that meet one matrix of B. The kernels take a table of them.

Batches, ragged groups and the tasks of one tall matrix all become strips, so each is one launch.
"""

from typing import Any, NamedTuple

import numpy as np

from ..gemm_shared.batches import batch_pairs
from ..simd import Pointer, Scalar, inline, read

Groups = tuple[tuple[int, int, int], ...]
"""For each run of A's rows: its first row, its number of rows, and its matrix of B."""


class Strip(NamedTuple):
    a_row: Any
    """Its first, counted through all of A's matrices."""
    rows: Any
    a_tile: Any
    """Its first in packed A."""
    b_matrix: Any
    batch: Any
    """Its matrix of the output."""
    out_row: Any
    """Its first in that matrix."""


@inline
def read_strip(table: Pointer, index: Scalar) -> Strip:
    fields = len(Strip._fields)
    return Strip(*(read(table, index * fields + field) for field in range(fields)))


def as_table(strips: Strip) -> np.ndarray:
    """`strips` has an array in each field."""
    return np.stack(np.broadcast_arrays(*strips), axis=-1).astype(np.int64, order="C")


def whole_products(
    a_batch: tuple[int, ...], b_batch: tuple[int, ...], rows: int, groups: Groups | None
) -> np.ndarray:
    """A strip, however tall, for each matrix of the output, or for each group."""
    if groups is not None:
        first, counts, matrices = np.array(groups).T
        return as_table(Strip(first, counts, 0, matrices, 0, first))
    a, b = batch_pairs(a_batch, b_batch).T
    return as_table(Strip(a * rows, rows, 0, b, np.arange(len(a)), 0))


def cut(products: np.ndarray, tile_rows: int, most_tiles: int) -> tuple[np.ndarray, np.ndarray]:
    """Even strips of at most `most_tiles`, and those of them to pack: a broadcast A's only once."""
    pieces = -(-Strip(*products.T).rows // (tile_rows * most_tiles))
    whole = Strip(*products.repeat(pieces, axis=0).T)
    piece = np.arange(pieces.sum()) - (pieces.cumsum() - pieces).repeat(pieces)
    height = -(-whole.rows // (tile_rows * pieces.repeat(pieces))) * tile_rows
    skipped = piece * height
    a_row, rows = whole.a_row + skipped, np.minimum(height, whole.rows - skipped)

    _, firsts, which = np.unique(a_row, return_index=True, return_inverse=True)
    tiles = -(-rows[firsts] // tile_rows)
    a_tile = (tiles.cumsum() - tiles)[which]
    strips = as_table(
        Strip(a_row, rows, a_tile, whole.b_matrix, whole.batch, whole.out_row + skipped)
    )
    return strips, strips[firsts]


def tiles_of(strips: np.ndarray, tile_rows: int) -> np.ndarray:
    return np.asarray(-(-Strip(*strips.T).rows // tile_rows))
