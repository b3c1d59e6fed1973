"""The GEMM's main kernel. A task is a strip of tiles down M, by a run of panels along N.

For each chunk of each panel it packs B, and adds the products to every tile, in the cheapest
accumulator that provably holds that tile's sums. After the last chunk it stores the tile.
"""

from typing import Any, NamedTuple

from ..gemm_shared.output import Output, rounds_again
from ..gemm_shared.ranges import Rows, from_row
from ..gemm_shared.wide import wide_to_float
from ..runtime import partition
from ..simd import (
    CACHE_LINE_BYTES,
    Pointer,
    Scalar,
    astype,
    cast,
    full,
    inline,
    load,
    prefetch,
    read,
    store,
    write,
)
from .accumulators import (
    LIMBS,
    Chunk,
    accumulate_float64,
    accumulate_folded,
    accumulate_int32,
    accumulate_wide,
    dots,
)
from .layout import GROUP_BYTES, MAX_B_SHIFT, Tile, by_rows, by_tiles, chunk_start
from .output import (
    Place,
    are_plain_rows,
    corner_of,
    is_plain_panel,
    store_plain_tile,
    store_tile,
    unit_of,
)
from .packing import PackedB, Panel, find_bases, pack_b
from .strips import read_strip


class Scratch(NamedTuple):
    packed_b: Any
    b_shifts: Any
    b_start: Any
    b_bases: Any
    column_units: Any
    spare: Any
    """One tile, for values on their way elsewhere."""
    folded_sums: Any
    sums: Any
    limbs: Any


@inline
def scratch_sizes(tiles: Scalar, tile: Tile) -> Scratch:
    tile_bytes = tile.rows * tile.columns * 8
    return Scratch(
        packed_b=tile.chunk_subgroups * tile.b_words * 4,
        b_shifts=tile.chunk_subgroups * tile.columns * 4,
        b_start=tile.columns * 4,
        b_bases=tile.columns * 4,
        column_units=tile.columns * 8,
        spare=tile_bytes,
        folded_sums=tiles * (tile_bytes // 2),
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
    strips: Pointer,
    masks: Pointer,
    out: Pointer,
    tile: Tile,
    m: int,
    n: int,
    subgroups: int,
    log2_per_group: int,
    blocks: int,
    block_bytes: int,
    log2_per_block: int,
    all_tasks: int,
    shares: int,
    tiles_per_task: int,
    columns_per_task: int,
    max_a_fold: int,
    max_b_fold: int,
    int32_subgroups: int,
    float64_spread: int,
    out_kind: int,
    itemsize: int,
    epilogue: int,
) -> None:
    """`blocks` are B's. int32 holds `int32_subgroups` unshifted subgroups, and float64 holds the
    whole sum up to a spread of `float64_spread`."""
    width, area = tile.columns, tile.rows * tile.columns
    parts = partition(scratch, scratch_sizes(tiles_per_task, tile))
    packed_b = PackedB(
        subgroups=by_rows(parts.packed_b, "int32", tile),
        shifts=by_rows(parts.b_shifts, "int32", tile),
        start=by_rows(parts.b_start, "int32", tile),
    )
    b_bases = by_rows(parts.b_bases, "int32", tile)
    column_units = by_rows(parts.column_units, "float64", tile)
    all_sums, all_limbs = by_rows(parts.sums, "float64", tile), cast(parts.limbs, "int64")

    # Tasks that run at once lie far apart, or they would fight for cache lines of the output.
    turn, share = divmod(task, shares)
    task = share * (all_tasks // shares) + min(share, all_tasks % shares) + turn
    which, column_task = divmod(task, (n + columns_per_task - 1) // columns_per_task)
    strip, first_col = read_strip(strips, which), column_task * columns_per_task
    tiles, batch = (strip.rows + tile.rows - 1) // tile.rows, strip.batch
    b = Rows(b_data, b_scales, (subgroups >> log2_per_group) * GROUP_BYTES, blocks, block_bytes)
    output = Output(
        out + batch * m * n * itemsize, n * itemsize, out_kind, itemsize, batch, epilogue
    )

    for col in range(first_col, min(first_col + columns_per_task, n), width):
        b_rows, columns = from_row(b, strip.b_matrix * n + col), min(width, n - col)
        panel_spread = find_bases(b_bases, b_rows, columns, tile)
        panel = Panel(b_rows, log2_per_block, columns, b_bases, panel_spread <= max_b_fold)
        store(column_units, 0, unit_of(load(b_bases, 0)))
        is_plain = is_plain_panel(output, columns, b_bases, tile)

        for first in range(0, subgroups, tile.chunk_subgroups):
            count = min(tile.chunk_subgroups, subgroups - first)
            is_last = first + count == subgroups
            needs_starts = pack_b(packed_b, panel, masks, first, count, log2_per_group, tile)

            for index in range(tiles):
                above = index * tile.rows
                place = Place(
                    strip.out_row + above, min(tile.rows, strip.rows - above), col, columns
                )
                bases = a_bases + (strip.a_row + above)
                if is_last:
                    for row in range(tile.rows):
                        for at in range(0, width * itemsize + 1, CACHE_LINE_BYTES):
                            prefetch(corner_of(output, place), row * n * itemsize + at)
                start = strip.a_tile * subgroups
                start += chunk_start(first, index, tiles, subgroups, tile)
                chunk = Chunk(
                    a=packed_a + (start >> log2_per_group) * tile.a_words,
                    a_shifts=a_shifts + start * tile.rows,
                    b=packed_b,
                    subgroups=count,
                    log2_per_group=log2_per_group,
                )
                tile_spread = read(a_spreads, strip.a_tile + index)
                spread, slot = tile_spread + panel_spread, index * area
                period = int32_subgroups >> min(spread, 31) if panel_spread <= MAX_B_SHIFT else 0
                is_folded = tile_spread <= max_a_fold and (panel.is_folded or not tile.b_fold)

                sums = all_sums + slot
                tile_sums = by_tiles(sums, "float64", tile)
                if is_folded and period >= subgroups:
                    kept = by_tiles(parts.folded_sums, "int32", tile) + slot
                    totals = accumulate_folded(
                        load(kept, 0) if first else full(kept, 0), chunk, needs_starts, tile
                    )
                    is_whole = is_last and is_plain and place.rows == tile.rows
                    if is_whole and are_plain_rows(bases, tile):
                        store_plain_tile(output, place, totals, bases, b_bases, tile)
                        continue
                    if is_last:
                        sums = by_rows(parts.spare, "float64", tile)  # It is in L1.
                        store(by_tiles(sums, "float64", tile), 0, astype(totals, "float64"))
                    else:
                        store(kept, 0, totals)
                elif period:
                    if first == 0:
                        store(tile_sums, 0, full(tile_sums, 0))
                    accumulate_int32(sums, chunk, period, tile)
                else:
                    # With a loop for each, LLVM spills registers around the int32 tiles too.
                    is_wide, limbs = spread > float64_spread, all_limbs + slot * LIMBS
                    if first == 0:
                        store(tile_sums, 0, full(tile_sums, 0))
                        for at in range(area * LIMBS if is_wide else 0):
                            write(limbs, at, 0)
                    for subgroup in range(count):
                        products = dots(chunk, subgroup, tile)
                        if is_wide:
                            accumulate_wide(limbs, parts.spare, products, chunk, subgroup, tile)
                        else:
                            accumulate_float64(sums, products, chunk, subgroup, tile)
                    if is_wide and is_last:
                        to_odd = rounds_again(output)
                        for at in range(place.rows * width):
                            write(sums, at, wide_to_float(limbs + at * LIMBS, LIMBS, to_odd))

                if is_last:
                    # A row of the sums is read before its place in `spare` is written.
                    store_tile(output, place, sums, bases, column_units, parts.spare, tile)
