"""Cut the decoded GEMM into tasks."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from workbench.formats.elements import E2M1, ElementFormat
from workbench.formats.scales import ScaleFormat

from ..gemm_shared.batches import batch_pairs
from ..gemm_shared.output import OUTPUTS
from ..runtime import Launch, kernel
from ..simd import Access, ByteDot
from .config import DecodedConfig
from .forms import STEP, form_of
from .multiply import multiply, scratch_sizes
from .tiles import Tile

_U8, _I64 = Access("uint8"), Access("int64")


class Side(NamedTuple):
    batch: tuple[int, ...]
    rows: int
    row_bytes: int
    blocks: int
    block: int
    element: ElementFormat | str
    """Or "float16" or "bfloat16"."""
    scale: ScaleFormat


@lru_cache(maxsize=256)
def plan(
    a: Side, b: Side, k: int, dtype: torch.dtype, threads: int, config: DecodedConfig
) -> Launch:
    """`a @ b.T`, where K is a multiple of 32.

    The launch takes contiguous CPU tensors, `a_data`, `a_scales`, `b_data`, `b_scales` and `out`,
    and as `epilogue` the address of a table, or 0.
    """
    tile = Tile(ByteDot(config.isa), config.tile_rows, config.tile_columns, config.chunk_bytes)
    pairs = batch_pairs(a.batch, b.batch)
    products = len(pairs) * max(a.rows, tile.rows) * b.rows * k
    threads = max(1, min(threads, products // config.products_per_thread))
    rows = _even_share(a.rows, math.ceil(a.rows / config.rows_per_task), tile.rows)
    row_tasks = len(pairs) * math.ceil(a.rows / rows)
    column_tasks = max(
        math.ceil(b.rows / config.max_columns_per_task),
        math.ceil(config.tasks_per_thread * threads / row_tasks) if threads > 1 else 1,
    )
    column_tasks += -column_tasks % threads if row_tasks % threads else 0
    columns = _even_share(b.rows, column_tasks, math.lcm(tile.columns, STEP))
    are_fp4 = all(side.element == E2M1 and side.block >= STEP for side in (a, b))

    bytes_in = dict.fromkeys(("a_data", "a_scales", "b_data", "b_scales", "out"), _U8)
    words_in = dict.fromkeys(("a_form", "b_form", "batch_pairs"), _I64)
    return kernel(multiply, **bytes_in, **words_in, tile=tile).bind(
        tasks=row_tasks * math.ceil(b.rows / columns),
        threads=threads,
        scratch_bytes=sum(scratch_sizes(rows, columns, tile)),
        **_arguments("a", a),
        **_arguments("b", b),
        batch_pairs=pairs,
        m=a.rows,
        n=b.rows,
        k=k,
        rows_per_task=rows,
        columns_per_task=columns,
        tries_integers=are_fp4 and config.narrowest_accumulator == "int32",
        trusts_floats=config.narrowest_accumulator != "wide",
        out_kind=OUTPUTS.index(str(dtype).removeprefix("torch.")),
        itemsize=dtype.itemsize,
    )


def _even_share(count: int, parts: int, multiple: int) -> int:
    return multiple * math.ceil(count / (parts * multiple))


def _arguments(name: str, side: Side) -> dict[str, Any]:
    return {
        f"{name}_form": form_of(side.element, side.scale),
        f"{name}_row_bytes": side.row_bytes,
        f"{name}_blocks": side.blocks,
        f"{name}_log2_block": side.block.bit_length() - 1,
    }
