"""Pack A and B as `layout` shows."""

from typing import NamedTuple

from ..simd import (
    Pointer,
    Scalar,
    Vector,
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
from .layout import GROUP_BYTES, MAX_B_SHIFT, MULTIPLIER_ROW, QUADS, START_ROW, Tile, chunk_start
from .ranges import shift_of


def _quads(words: Vector, mask: Scalar, tile: Tile, offset: int = 0) -> list[Vector]:
    """The bytes of the low nibbles, and of the high ones; 0 where `mask` has no bits."""
    table = [value + offset for value in tile.table]
    nibbles = [(words >> shift & (mask >> shift & 0x0F0F0F0F)).view("int8") for shift in (0, 4)]
    return [tile.dot.look_up(table, each).view("int32") for each in nibbles]


@inline
def pack_a_group(packed: Pointer, data: Pointer, tile: Tile) -> None:
    words = load(data.cast("int32", 4), 0)
    store(packed.cast("int32", 4, 2), 0, stack(_quads(words, -1, tile, tile.a_offset)))


def pack_a(
    task: int,
    scratch: Pointer,
    data: Pointer,
    scales: Pointer,
    bases: Pointer,
    spreads: Pointer,
    packed: Pointer,
    shifts: Pointer,
    tile: Tile,
    all_tiles: int,
    tiles_per_task: int,
    rows: int,
    subgroups: int,
    log2_per_group: int,
    blocks: int,
    log2_per_block: int,
) -> None:
    """The logarithms count subgroups. A matrix's last tile is filled up with its last row."""
    tiles = (rows + tile.rows - 1) // tile.rows
    row_bytes = (subgroups >> log2_per_group) * GROUP_BYTES
    for position in range(task * tiles_per_task, min((task + 1) * tiles_per_task, all_tiles)):
        batch, index = divmod(position, tiles)
        for slot in range(tile.rows):
            row = batch * rows + min(index * tile.rows + slot, rows - 1)
            base, spread = read(bases, row), read(spreads, row)
            for chunk in range(0, subgroups, tile.chunk_subgroups):
                start = chunk_start(chunk, index, tiles, subgroups, tile)
                start = batch * tiles * subgroups + start - chunk
                for subgroup in range(chunk, min(chunk + tile.chunk_subgroups, subgroups)):
                    source = row * row_bytes + (subgroup >> log2_per_group) * GROUP_BYTES
                    target = ((start + subgroup) >> log2_per_group) * tile.a_words + slot * QUADS
                    pack_a_group(packed + target, data + source, tile)
                    byte = read(scales, row * blocks + min(subgroup >> log2_per_block, blocks - 1))
                    shift = shift_of(byte, base, spread)
                    write(shifts, (start + subgroup) * tile.rows + slot, shift)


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


@inline
def pack_b_subgroup(
    packed: Pointer,
    data: Pointer,
    row_bytes: Scalar,
    last_column: Scalar,
    masks: Pointer,
    shifts: Vector,
    tile: Tile,
) -> None:
    dot, columns = tile.dot, tile.columns
    excess = full(packed, 0)  # what A's offset will add
    for index, words in enumerate(_transposed_words(data, row_bytes, last_column, tile)):
        for half, quad in enumerate(_quads(words, read(masks, index), tile)):
            store(packed, (4 * half + index) * columns, quad)
            excess = dot.add(excess, quad.like(tile.a_offset * 0x01010101), quad)
    store(packed, START_ROW * columns, dot.negate(excess))
    store(packed, MULTIPLIER_ROW * columns, dot.multiplier(minimum(shifts, MAX_B_SHIFT)))


@inline
def prefetch_panel(data: Pointer, group: Scalar, tile: Tile) -> None:
    """One group's share of a panel. It is read across its rows, which no CPU foresees."""
    share = tile.columns * GROUP_BYTES
    prefetch(data.cast("uint8", share), group * share)


class Panel(NamedTuple):
    """The rows of B that make a tile's columns. Lanes past the last column repeat it."""

    data: Pointer
    row_bytes: int
    scales: Pointer
    blocks: int
    log2_per_block: int
    columns: int
    bases: Vector
    spreads: Vector


@compiled
def pack_b(
    packed: Pointer,
    shifts: Pointer,
    panel: Panel,
    masks: Pointer,
    first: int,
    count: int,
    log2_per_group: int,
    tile: Tile,
) -> None:
    """`count` subgroups from `first`. `masks` has a group's bytes for each of its subgroups."""
    for index in range(count):
        block = min((first + index) >> panel.log2_per_block, panel.blocks - 1)
        scales = gather(panel.scales + block, panel.blocks, panel.columns, packed)
        column_shifts = shift_of(scales, panel.bases, panel.spreads)
        store(shifts, index * tile.columns, column_shifts)
        group = (first + index) >> log2_per_group
        mask = masks + 4 * (first + index - (group << log2_per_group))
        target, source = packed + index * tile.b_words, panel.data + group * GROUP_BYTES
        pack_b_subgroup(
            target, source, panel.row_bytes, panel.columns - 1, mask, column_shifts, tile
        )
        prefetch_panel(panel.data + tile.columns * panel.row_bytes, group, tile)
