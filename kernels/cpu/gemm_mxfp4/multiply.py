"""The GEMM's main kernel. A task is a run of tiles down M, by a run of panels along N.

For each chunk of each panel it packs B, and adds the products to every tile, in the cheapest
accumulator that provably holds that tile's sums. After the last chunk it stores the tile.
"""

from typing import Any, NamedTuple

from ..runtime import partition
from ..simd import (
    Pointer,
    Scalar,
    cast,
    full,
    gather,
    inline,
    prefetch,
    read,
    reduce_max,
    store,
    write,
)
from .accumulators import LIMBS, Chunk, accumulate_float64, accumulate_int32, accumulate_wide, dots
from .layout import GROUP_BYTES, MAX_B_SHIFT, Tile, by_rows, by_tiles, chunk_start
from .output import store_tile, unit_of, wide_to_float
from .packing import Panel, pack_b


class Scratch(NamedTuple):
    packed_b: Any
    b_shifts: Any
    spare: Any
    """One tile, for values on their way elsewhere."""
    sums: Any
    limbs: Any


@inline
def scratch_sizes(tiles: Scalar, tile: Tile) -> Scratch:
    tile_bytes = tile.rows * tile.columns * 8
    return Scratch(
        packed_b=tile.chunk_subgroups * tile.b_words * 4,
        b_shifts=tile.chunk_subgroups * tile.columns * 4,
        spare=tile_bytes,
        sums=tiles * tile_bytes,
        limbs=tiles * tile_bytes * LIMBS,
    )


def multiply(
    task: int,
    scratch: Pointer,
    packed_a: Pointer,
    a_shifts: Pointer,
    a_bases: Pointer,
    a_spreads: Pointer,
    b_data: Pointer,
    b_scales: Pointer,
    b_bases: Pointer,
    b_spreads: Pointer,
    batch_pairs: Pointer,
    masks: Pointer,
    out: Pointer,
    tile: Tile,
    m: int,
    n: int,
    subgroups: int,
    log2_per_group: int,
    blocks: int,
    log2_per_block: int,
    tiles_per_task: int,
    columns_per_task: int,
    int32_subgroups: int,
    float64_spread: int,
    out_kind: int,
    itemsize: int,
) -> None:
    """`blocks` are B's. int32 holds `int32_subgroups` unshifted subgroups, and float64 holds the
    whole sum up to a spread of `float64_spread`."""
    width, area = tile.columns, tile.rows * tile.columns
    parts = partition(scratch, scratch_sizes(tiles_per_task, tile))
    packed_b = by_rows(parts.packed_b, "int32", tile)
    b_shifts = by_rows(parts.b_shifts, "int32", tile)
    all_sums, all_limbs = by_rows(parts.sums, "float64", tile), cast(parts.limbs, "int64")

    tiles = (m + tile.rows - 1) // tile.rows
    row_bytes = (subgroups >> log2_per_group) * GROUP_BYTES
    row_task, column_task = divmod(task, (n + columns_per_task - 1) // columns_per_task)
    batch, row_task = divmod(row_task, (tiles + tiles_per_task - 1) // tiles_per_task)
    a_batch, b_batch = read(batch_pairs, 2 * batch), read(batch_pairs, 2 * batch + 1)
    first_tile, first_col = row_task * tiles_per_task, column_task * columns_per_task

    for col in range(first_col, min(first_col + columns_per_task, n), width):
        b_row, columns = b_batch * n + col, min(width, n - col)
        panel = Panel(
            data=b_data + b_row * row_bytes,
            row_bytes=row_bytes,
            scales=b_scales + b_row * blocks,
            blocks=blocks,
            log2_per_block=log2_per_block,
            columns=columns,
            bases=gather(b_bases + b_row, 1, columns, packed_b),
            spreads=gather(b_spreads + b_row, 1, columns, packed_b),
        )
        panel_spread, column_units = reduce_max(panel.spreads), unit_of(panel.bases)

        for first in range(0, subgroups, tile.chunk_subgroups):
            count = min(tile.chunk_subgroups, subgroups - first)
            is_last = first + count == subgroups
            pack_b(packed_b, b_shifts, panel, masks, first, count, log2_per_group, tile)

            for index in range(first_tile, min(first_tile + tiles_per_task, tiles)):
                a_row, rows = a_batch * m + index * tile.rows, min(tile.rows, m - index * tile.rows)
                spread = 0
                for row in range(tile.rows):
                    spread = max(spread, panel_spread + read(a_spreads, a_row + min(row, rows - 1)))
                start = a_batch * tiles * subgroups
                start += chunk_start(first, index, tiles, subgroups, tile)
                sums = all_sums + (index - first_tile) * area
                tile_sums = by_tiles(sums, "float64", tile)
                target = out + ((batch * m + index * tile.rows) * n + col) * itemsize
                if first == 0:
                    store(tile_sums, 0, full(tile_sums, 0))
                if is_last:
                    for row in range(tile.rows):
                        prefetch(target, (row * n + width) * itemsize - 1)

                chunk = Chunk(
                    a=packed_a + (start >> log2_per_group) * tile.a_words,
                    a_shifts=a_shifts + start * tile.rows,
                    b=packed_b,
                    b_shifts=b_shifts,
                    subgroups=count,
                    log2_per_group=log2_per_group,
                )
                period = int32_subgroups >> min(spread, 31) if panel_spread <= MAX_B_SHIFT else 0
                if period and rows == 1:
                    accumulate_int32(sums, chunk, period, tile)
                elif period:
                    accumulate_int32(tile_sums, chunk, period, tile)
                else:
                    # With a loop for each, LLVM spills registers around the int32 tiles too.
                    is_wide = spread > float64_spread
                    limbs = all_limbs + (index - first_tile) * area * LIMBS
                    if is_wide and first == 0:
                        for at in range(area * LIMBS):
                            write(limbs, at, 0)
                    for subgroup in range(count):
                        products = dots(chunk, subgroup, tile)
                        if is_wide:
                            accumulate_wide(limbs, parts.spare, products, chunk, subgroup, tile)
                        else:
                            accumulate_float64(sums, products, chunk, subgroup, tile)
                    if is_wide and is_last:
                        for at in range(rows * width):
                            write(sums, at, wide_to_float(limbs + at * LIMBS, out_kind != 0))

                if is_last:
                    store_tile(
                        out=target,
                        out_row_bytes=n * itemsize,
                        out_kind=out_kind,
                        itemsize=itemsize,
                        sums=sums,
                        spare=parts.spare,
                        a_bases=a_bases + a_row,
                        column_units=column_units,
                        rows=rows,
                        columns=columns,
                        tile=tile,
                    )
