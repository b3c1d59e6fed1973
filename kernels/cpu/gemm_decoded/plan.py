"""Cut the decoded GEMM into tasks."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from workbench.formats.elements import E2M1, ElementFormat
from workbench.formats.scales import ScaleFormat

from ..gemm_shared.batches import batch_pairs
from ..gemm_shared.output import OUTPUTS
from ..runtime import Launch, kernel
from ..simd import Access, ByteDot
from .config import DecodedConfig
from .forms import STEP, form_of
from .multiply import A_ROW, OUTPUT_ROW, ROWS, multiply
from .scratch import scratch_sizes
from .tiles import Tile

_U8, _I64, _F32 = Access("uint8"), Access("int64"), Access("float32")
_PADDED_TO = 32


class Side(NamedTuple):
    batch: tuple[int, ...]
    rows: int
    row_bytes: int
    blocks: int
    block: int
    element: ElementFormat | str
    """Or "float16" or "bfloat16"."""
    scale: ScaleFormat
    late_blocks: int
    """How many late scales a row has, if any."""
    late_block: int


Groups = tuple[tuple[int, int, int], ...]
"""Each has its first row of A, its number of rows, and its matrix of B."""


@lru_cache(maxsize=256)
def plan(
    a: Side,
    b: Side,
    k: int,
    dtype: torch.dtype,
    threads: int,
    config: DecodedConfig,
    groups: Groups | None = None,
) -> Launch:
    """`a @ b.T`, where rows are padded with zeros from K to a multiple of 32.

    The launch takes contiguous CPU tensors, `a_data`, `a_scales`, `a_late`, the same of `b`, and
    `out`, and as `epilogue` the address of a table, or 0.
    """
    tile = Tile(ByteDot(config.isa), config.tile_rows, config.tile_columns, config.chunk_bytes)
    if groups is None:
        pairs = batch_pairs(a.batch, b.batch)
        products = [pairs[:, 0] * a.rows, pairs[:, 1] * b.rows, a.rows, np.arange(len(pairs)), 0]
    else:
        firsts, counts, matrices = np.array(groups).T
        products = [firsts, matrices * b.rows, counts, 0, firsts]
    runs = _cut(np.stack(np.broadcast_arrays(*products), 1), config.rows_per_task, tile.rows)
    rows = _even_share(int(runs[:, ROWS].max()), 1, tile.rows)
    work = int(np.maximum(runs[:, ROWS], tile.rows).sum()) * b.rows * k
    threads = max(1, min(threads, work // config.products_per_thread))
    column_tasks = max(
        math.ceil(b.rows / config.max_columns_per_task),
        math.ceil(config.tasks_per_thread * threads / len(runs)) if threads > 1 else 1,
    )
    column_tasks += -column_tasks % threads if len(runs) % threads else 0
    columns = _even_share(b.rows, column_tasks, math.lcm(tile.columns, STEP))
    are_fp4 = all(side.element == E2M1 and side.block >= STEP for side in (a, b))
    segments = sum(tile.float_chunk // side.late_block + 2 for side in (a, b) if side.late_blocks)

    bytes_in = dict.fromkeys(("a_data", "a_scales", "b_data", "b_scales", "out"), _U8)
    words_in = dict.fromkeys(("a_form", "b_form", "runs"), _I64)
    return kernel(multiply, **bytes_in, **words_in, a_late=_F32, b_late=_F32, tile=tile).bind(
        tasks=len(runs) * math.ceil(b.rows / columns),
        threads=threads,
        scratch_bytes=sum(scratch_sizes(rows, columns, segments, tile)),
        **_arguments("a", a),
        **_arguments("b", b),
        runs=runs,
        m=a.rows,
        n=b.rows,
        k=k + -k % _PADDED_TO,
        length=k,
        rows_per_task=rows,
        columns_per_task=columns,
        most_segments=segments,
        tries_integers=are_fp4 and config.narrowest_accumulator == "int32",
        trusts_floats=config.narrowest_accumulator != "wide",
        out_kind=OUTPUTS.index(str(dtype).removeprefix("torch.")),
        itemsize=dtype.itemsize,
    )


def _cut(products: np.ndarray, most_rows: int, multiple: int) -> np.ndarray:
    """Split each line of a table of runs into even parts."""
    pieces = -(-products[:, ROWS] // most_rows)
    shares = multiple * -(-products[:, ROWS] // (pieces * multiple))
    runs, shares = products.repeat(pieces, 0).astype(np.int64), shares.repeat(pieces)
    starts = (np.arange(len(runs)) - (pieces.cumsum() - pieces).repeat(pieces)) * shares
    runs[:, [A_ROW, OUTPUT_ROW]] += starts[:, None]
    runs[:, ROWS] = np.minimum(shares, runs[:, ROWS] - starts)
    return np.ascontiguousarray(runs[runs[:, ROWS] > 0])


def _even_share(count: int, parts: int, multiple: int) -> int:
    return multiple * math.ceil(count / (parts * multiple))


def _arguments(name: str, side: Side) -> dict[str, Any]:
    return {
        f"{name}_form": form_of(side.element, side.scale),
        f"{name}_row_bytes": side.row_bytes,
        f"{name}_blocks": side.blocks,
        f"{name}_log2_block": side.block.bit_length() - 1,
        f"{name}_late_blocks": side.late_blocks,
        f"{name}_late_block": side.late_block,
    }
