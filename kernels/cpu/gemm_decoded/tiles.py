"""Dot products of decoded rows, a tile of outputs at a time.

Both sides keep K in their lanes, so nothing is transposed. Each output has a register of partial
sums, whose lanes are added at the end of a chunk.
"""

from dataclasses import dataclass

from ..simd import (
    CACHE_LINE_BYTES,
    ByteDot,
    Pointer,
    Scalar,
    Vector,
    compiled,
    full,
    inline,
    load,
    multiply_add,
    opaque,
    stack,
    step_of,
    store,
    where,
)

INT32_LANES = 4
"""An output's int32 lanes are added until this many are left, and only then widened."""


@dataclass(frozen=True)
class Tile:
    """The part of a config that is compiled in."""

    dot: ByteDot
    rows: int
    columns: int
    chunk_bytes: int

    @property
    def pitch(self) -> int:
        """Bytes between decoded rows. The extra line spreads them over the cache's sets."""
        return self.chunk_bytes + CACHE_LINE_BYTES

    @property
    def float_chunk(self) -> int:
        return self.chunk_bytes // 8

    @property
    def float_lanes(self) -> int:
        return self.dot.bits // 64


@inline
def as_floats(memory: Pointer, tile: Tile) -> Pointer:
    return memory.cast("float64", tile.float_lanes).with_access(isa=tile.dot.isa)


@inline
def as_pairs(memory: Pointer, tile: Tile) -> Pointer:
    """Of int16."""
    return memory.cast("int32", tile.dot.lanes)


@inline
def zero_sums(a: Pointer, tile: Tile) -> Vector:
    return stack([full(a, 0)] * (tile.rows * tile.columns))


@inline
def add_products(
    sums: Vector, a: Pointer, b: Pointer, at: Scalar, mask: Vector | None, tile: Tile
) -> Vector:
    """One register of each row, or the lanes of it that `mask` has."""

    def lanes(row: Pointer) -> Vector:
        return load(row, at) if mask is None else where(mask, load(row, at), 0)

    pitch, registers = tile.pitch // a.access.itemsize, sums.split()
    rows = [lanes(a + row * pitch) for row in range(tile.rows)]
    for col in range(tile.columns):
        column = lanes(b + col * pitch)
        for index, row in zip(range(col, len(registers), tile.columns), rows, strict=True):
            if sums.kind == "f":
                registers[index] = multiply_add(row, column, registers[index])
            else:
                registers[index] = tile.dot.add_words(registers[index], row, column)
    return stack(registers)


def _add_neighbours(registers: list[Vector]) -> list[Vector]:
    """Half as many registers, in which each output has half as many lanes."""
    both = range(2 * registers[0].lanes)
    return [
        first.shuffle(both[::2], second) + first.shuffle(both[1::2], second)
        for first, second in zip(registers[::2], registers[1::2], strict=True)
    ]


def _add_across(first: Vector, second: Vector, distance: int) -> Vector:
    """Each lane plus the one `distance` away, of each register in turn: a blend and a shuffle."""
    sources = [lane + first.lanes * bool(lane & distance) for lane in range(first.lanes)]
    partners = [source ^ distance for source in sources]
    # Seeing both, LLVM would choose x86's horizontal addition, which is slower.
    return opaque(first.shuffle(sources, second), pinned=False) + first.shuffle(partners, second)


@inline
def totals_of(sums: Vector, tile: Tile) -> Vector:
    """Float64 registers with a lane for each output, by rows."""
    registers, lanes = sums.split(), sums.lanes
    if sums.kind == "f":
        for distance in (1 << power for power in range(lanes.bit_length() - 1)):
            pairs = zip(registers[::2], registers[1::2], strict=True)
            registers = [_add_across(*pair, distance) for pair in pairs]
        return stack(registers)
    while lanes > INT32_LANES:
        registers, lanes = _add_neighbours(registers), lanes // 2
    halves = range(tile.float_lanes), range(tile.float_lanes, sums.lanes)
    registers = [each.shuffle(half).astype("float64") for each in registers for half in halves]
    while lanes > 1:
        registers, lanes = _add_neighbours(registers), lanes // 2
    return stack(registers)


def joined(registers: list[Vector]) -> Vector:
    """Their lanes in one register, and then some again."""
    return stack((2 * registers)[: 1 << (len(registers) - 1).bit_length()]).joined()


def rows_of(totals: Vector, tile: Tile) -> list[Vector]:
    whole, starts = joined(totals.split()), range(0, tile.rows * tile.columns, tile.columns)
    return [whole.shuffle(range(start, start + tile.columns)) for start in starts]


@inline
def _add_to_outputs(outputs: Pointer, pitch: Scalar, sums: Vector, tile: Tile) -> None:
    for row, mine in enumerate(rows_of(totals_of(sums, tile), tile)):
        target = (outputs + row * pitch).cast("float64", tile.columns)
        store(target, 0, load(target, 0) + mine)


@compiled
def add_tile(outputs: Pointer, pitch: int, a: Pointer, b: Pointer, count: int, tile: Tile) -> None:
    """`a` and `b` are `as_floats` or `as_pairs`, with `count` of those in each row."""
    sums = zero_sums(a, tile)
    for at in range(0, count, step_of(a)):
        sums = add_products(sums, a, b, at, None, tile)
    _add_to_outputs(outputs, pitch, sums, tile)
