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
    stack,
    step_of,
    store,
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
def _zeros(a: Pointer, tile: Tile) -> Vector:
    return stack([full(a, 0)] * (tile.rows * tile.columns))


@inline
def _add_products(sums: Vector, a: Pointer, b: Pointer, at: Scalar, tile: Tile) -> Vector:
    pitch, registers = tile.pitch // a.access.itemsize, sums.split()
    rows = [load(a + row * pitch, at) for row in range(tile.rows)]
    for col in range(tile.columns):
        column = load(b + col * pitch, at)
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


@inline
def _add_to_outputs(outputs: Pointer, pitch: Scalar, sums: Vector, tile: Tile) -> None:
    registers, lanes = sums.split(), sums.lanes
    if sums.kind != "f":
        while lanes > INT32_LANES:
            registers, lanes = _add_neighbours(registers), lanes // 2
        halves = range(tile.float_lanes), range(tile.float_lanes, sums.lanes)
        registers = [each.shuffle(half).astype("float64") for each in registers for half in halves]
    while lanes > 1:
        registers, lanes = _add_neighbours(registers), lanes // 2
    totals = stack((2 * registers)[: 1 << (len(registers) - 1).bit_length()]).joined()
    for row in range(tile.rows):
        target = (outputs + row * pitch).cast("float64", tile.columns)
        mine = totals.shuffle(range(row * tile.columns, (row + 1) * tile.columns))
        store(target, 0, load(target, 0) + mine)


@compiled
def add_tile(outputs: Pointer, pitch: int, a: Pointer, b: Pointer, count: int, tile: Tile) -> None:
    """`a` and `b` are `as_floats` or `as_pairs`, with `count` of those in each row."""
    sums = _zeros(a, tile)
    for at in range(0, count, step_of(a)):
        sums = _add_products(sums, a, b, at, tile)
    _add_to_outputs(outputs, pitch, sums, tile)
