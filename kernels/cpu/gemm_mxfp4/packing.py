"""Pack A and B as `layout` shows."""

from typing import Any, NamedTuple

from ..gemm_shared.ranges import Rows, from_row, scale_range, shift_of
from ..simd import (
    Pointer,
    Scalar,
    Vector,
    any_lane,
    compiled,
    full,
    gather,
    inline,
    load,
    minimum,
    prefetch,
    read,
    stack,
    store,
    write,
)
from .layout import (
    EACH_BYTE,
    GROUP,
    GROUP_BYTES,
    MAX_B_SHIFT,
    MULTIPLIER_ROW,
    QUADS,
    START_ROW,
    Tile,
    chunk_start,
)
from .strips import read_strip


def quads_of(words: Vector, mask: Scalar, tile: Tile, offset: int = 0) -> list[Vector]:
    """The bytes of the low nibbles, and of the high ones; code 0 where `mask` has no bits."""
    table = [value + offset for value in tile.table]
    nibbles = [(words >> shift & (mask >> shift & 0x0F0F0F0F)).view("int8") for shift in (0, 4)]
    return [tile.dot.look_up(table, each).view("int32") for each in nibbles]


@inline
def pack_a_group(packed: Pointer, data: Pointer, fold: Scalar, tile: Tile) -> None:
    quads = stack(quads_of(load(data.cast("int32", 4), 0), -1, tile, tile.largest)).joined()
    # Every byte ends between 0 and 255, so what the bytes borrow from each other is paid back.
    quads = (quads - tile.largest * EACH_BYTE << fold) + tile.a_offset * EACH_BYTE
    store(packed.cast("int32", QUADS), 0, quads)


def pack_a(
    task: int,
    scratch: Pointer,
    data: Pointer,
    scales: Pointer,
    bases: Pointer,
    spreads: Pointer,
    packed: Pointer,
    shifts: Pointer,
    strips: Pointer,
    tile: Tile,
    tasks_per_strip: int,
    tiles_per_task: int,
    subgroups: int,
    log2_per_group: int,
    blocks: int,
    block_bytes: int,
    log2_per_block: int,
    max_fold: int,
) -> None:
    """The logarithms count subgroups. `bases` are the rows', and `spreads` the tiles' largest.

    A strip's last tile is filled up with its last row.
    """
    which, part = divmod(task, tasks_per_strip)
    strip = read_strip(strips, which)
    tiles = (strip.rows + tile.rows - 1) // tile.rows
    a = Rows(data, scales, (subgroups >> log2_per_group) * GROUP_BYTES, blocks, block_bytes)
    for index in range(part * tiles_per_task, min((part + 1) * tiles_per_task, tiles)):
        first_row = strip.a_row + index * tile.rows
        last_row, spread = min(first_row + tile.rows, strip.a_row + strip.rows) - 1, 0
        for row in range(first_row, last_row + 1):
            base, row_spread = scale_range(from_row(a, row), 0)
            write(bases, row, base)
            spread = max(spread, row_spread)
        write(spreads, strip.a_tile + index, spread)
        folded = -1 if spread <= max_fold else 0

        for slot in range(tile.rows):
            row = min(first_row + slot, last_row)
            source, base = from_row(a, row), read(bases, row)
            for chunk in range(0, subgroups, tile.chunk_subgroups):
                start = chunk_start(chunk, index, tiles, subgroups, tile)
                start = strip.a_tile * subgroups + start - chunk
                for subgroup in range(chunk, min(chunk + tile.chunk_subgroups, subgroups)):
                    byte = read(source.scales, min(subgroup >> log2_per_block, blocks - 1))
                    shift = shift_of(byte, base)
                    write(shifts, (start + subgroup) * tile.rows + slot, shift & ~folded)
                    target = ((start + subgroup) >> log2_per_group) * tile.a_words + slot * QUADS
                    group = source.data + (subgroup >> log2_per_group) * GROUP_BYTES
                    pack_a_group(packed + target, group, shift & folded, tile)


def _interleave(first: Vector, second: Vector, run: int) -> list[Vector]:
    """Runs of `run` words from each in turn, within every 128 bits: the low half, and the high."""
    lanes = first.lanes
    pattern = [0, lanes, 1, lanes + 1] if run == 1 else [0, 1, lanes, lanes + 1]
    return [
        first.shuffle([at + half + pick for at in range(0, lanes, 4) for pick in pattern], second)
        for half in (0, 2)
    ]


def _transposed_words(data: Pointer, row_bytes: Scalar, last: Scalar, tile: Tile) -> list[Vector]:
    """A group's four words, each as a vector over the panel's columns."""
    lanes = tile.dot.lanes

    def every_fourth(first: int) -> Vector:
        starts = [minimum(col, last) * row_bytes for col in range(first, first + lanes, 4)]
        return stack([load((data + start).cast("int32", 4), 0) for start in starts]).joined()

    starts = range(0, tile.columns, lanes)
    a, b, c, d = (stack([every_fourth(start + col) for start in starts]) for col in range(4))
    halves = zip(_interleave(a, b, 1), _interleave(c, d, 1), strict=True)
    return [word for first, second in halves for word in _interleave(first, second, 2)]


class Panel(NamedTuple):
    """The rows of B that make a tile's columns. Lanes past the last column repeat it."""

    rows: Rows
    log2_per_block: int
    columns: int
    bases: Pointer
    is_folded: bool


class PackedB(NamedTuple):
    """One chunk of a panel."""

    subgroups: Pointer
    shifts: Pointer
    start: Pointer
    """The sum of its subgroups' starts, as plain int32 with B's shifts."""


@inline
def pack_b_subgroup(
    packed: Pointer, panel: Panel, group: Scalar, masks: Pointer, fold: Vector, tile: Tile
) -> None:
    dot, data = tile.dot, panel.rows.data + group * GROUP_BYTES
    offset = tile.largest if tile.b_fold else 0  # Unsigned bytes shift without a carry.
    offsets = (fold.like(offset * EACH_BYTE) << fold).view("int8")
    excess = full(packed, 0)  # what A's offset will add
    all_words = _transposed_words(data, panel.rows.row_bytes, panel.columns - 1, tile)
    for index, words in enumerate(all_words):
        for half, quad in enumerate(quads_of(words, read(masks, index), tile, offset)):
            if tile.b_fold:
                quad = ((quad << fold).view("int8") - offsets).view("int32")
            store(packed, (4 * half + index) * tile.columns, quad)
            excess = dot.add(excess, quad.like(tile.a_offset * EACH_BYTE), quad)
    store(packed, START_ROW * tile.columns, dot.negate(excess))


@inline
def _multiplier(shifts: Vector, tile: Tile) -> Vector:
    return tile.dot.multiplier(minimum(shifts, MAX_B_SHIFT))


@inline
def _finished_start(subgroup: Pointer, tile: Tile) -> Vector:
    start, multiplier = (load(subgroup, row * tile.columns) for row in (START_ROW, MULTIPLIER_ROW))
    return tile.dot.finish(start, multiplier)


@inline
def _is_large_start(subgroup: Pointer, tile: Tile) -> Any:
    """It takes 16 elements of one sign with a mean size of over 4.6, where the largest is 6."""
    if tile.dot.method != "maddubs":
        return False
    room = 0x7FFF - GROUP // 2 * tile.a_offset * tile.largest
    return any_lane(abs(load(subgroup, START_ROW * tile.columns).view("int16")) > room)


@inline
def prefetch_panel(data: Pointer, group: Scalar, tile: Tile) -> None:
    """One group's share of a panel. It is read across its rows, which no CPU foresees."""
    share = tile.columns * GROUP_BYTES
    prefetch(data.cast("uint8", share), group * share)


@compiled
def find_bases(bases: Pointer, rows: Rows, columns: int, tile: Tile) -> int:
    """Of a panel's columns. Returns their largest spread."""
    base = spread = 0
    for col in range(tile.columns):
        if col < columns:
            base, column_spread = scale_range(from_row(rows, col), 0)
            spread = max(spread, column_spread)
        write(bases, col, base)
    return spread


@compiled
def pack_b(
    packed: PackedB,
    panel: Panel,
    masks: Pointer,
    first: int,
    count: int,
    log2_per_group: int,
    tile: Tile,
) -> bool:
    """`count` subgroups from `first`. `masks` has a group's bytes for each of its subgroups.

    Returns whether a sum that does not begin at its start could overflow its int16.
    """
    rows, needs_starts = panel.rows, False
    store(packed.start, 0, full(packed.start, 0))
    for index in range(count):
        block = min((first + index) >> panel.log2_per_block, rows.blocks - 1)
        scales = gather(rows.scales + block, rows.blocks, panel.columns, packed.shifts)
        shifts = shift_of(scales, load(panel.bases, 0))
        fold = shifts & (-1 if panel.is_folded else 0)
        target = packed.subgroups + index * tile.b_words
        store(packed.shifts, index * tile.columns, shifts - fold)
        store(target, MULTIPLIER_ROW * tile.columns, _multiplier(shifts - fold, tile))
        group = (first + index) >> log2_per_group
        mask = masks + 4 * (first + index - (group << log2_per_group))
        pack_b_subgroup(target, panel, group, mask, fold, tile)
        store(packed.start, 0, load(packed.start, 0) + _finished_start(target, tile))
        needs_starts |= _is_large_start(target, tile)
        prefetch_panel(rows.data + tile.columns * rows.row_bytes, group, tile)
    return needs_starts
