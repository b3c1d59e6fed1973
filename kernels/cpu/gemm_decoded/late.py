"""Apply float32 scales to exact sums of elements, and round the total once.

A *segment* is a run of K in which neither operand's late scale changes. Its sum of elements is
exact, and so is the product of its two scales. The product of those two needs two floats, so each
output is kept as a *high* and a *low* float:

    high + error = high + segment's sum * scales        error-free transformations
    low += error                                        the only step that can round

`settle` proves that `low` has not rounded, or that the little it has lost cannot change the result.
Hardly any output is left, and those go to `wide`.
"""

import math
from typing import NamedTuple

from ..simd import (
    Pointer,
    Scalar,
    Vector,
    astype,
    compiled,
    first_lanes,
    full,
    fused_multiply_add,
    inline,
    load,
    maximum,
    read,
    reduce_max,
    stack,
    step_of,
    store,
    subroutine,
    where,
    write,
)
from .forms import Operand, row_of
from .tiles import Tile, add_products, joined, rows_of, totals_of, zero_sums

_EXACT_FULL_REACH = 2.0**105
"""For the product of two rows' reaches with their scales, times the number of additions."""


class Sums(NamedTuple):
    high: Pointer
    low: Pointer
    pitch: int


class Segments(NamedTuple):
    """Those of one chunk."""

    length: int
    stops: Pointer
    pitch: int
    """Between two segments' scales."""
    totals: Pointer
    """Room for a tile's sums of each."""


class Measures(NamedTuple):
    """A float64 for each row of an operand."""

    reaches: Pointer
    """Without the late scales."""
    full_reaches: Pointer
    norms: Pointer
    """At least the row's norm, with the late scales."""


@subroutine
def find_segments(stops: Pointer, first: int, last: int, a_block: int, b_block: int) -> int:
    """Write where each stops, counted from `first`, and return their number."""
    at, count = first, 0
    while at < last:
        at = min(at + a_block - at % a_block, at + b_block - at % b_block, last)
        write(stops, count, at - first)
        count += 1
    return count


@subroutine
def gather_scales(
    out: Pointer, operand: Operand, rows: int, slots: int, first: int, segments: Segments
) -> None:
    """For each segment, the scale of each row. The last row fills the spare slots."""
    for segment in range(segments.length):
        block = (first + read(segments.stops, segment) - 1) // operand.late_block
        for slot in range(slots):
            scale = read(row_of(operand, min(slot, rows - 1)).late, block)
            write(out, segment * segments.pitch + slot, scale)


def _picked(values: Vector, picks: list[int], tile: Tile) -> Vector:
    starts = range(0, len(picks), tile.float_lanes)
    return stack([values.shuffle(picks[start : start + tile.float_lanes]) for start in starts])


@inline
def _load_tile(outputs: Pointer, pitch: Scalar, tile: Tile) -> Vector:
    rows = [(outputs + row * pitch).cast("float64", tile.columns) for row in range(tile.rows)]
    whole = joined([load(row, 0) for row in rows])
    return _picked(whole, list(range(tile.rows * tile.columns)), tile)


@inline
def _store_tile(outputs: Pointer, pitch: Scalar, values: Vector, tile: Tile) -> None:
    for row, mine in enumerate(rows_of(values, tile)):
        store((outputs + row * pitch).cast("float64", tile.columns), 0, mine)


@inline
def _scale_products(a_scales: Pointer, b_scales: Pointer, at: Scalar, tile: Tile) -> Vector:
    outputs = range(tile.rows * tile.columns)
    a = load(a_scales.cast("float64", tile.rows), at)
    b = load(b_scales.cast("float64", tile.columns), at)
    by_row = _picked(a, [each // tile.columns for each in outputs], tile)
    return by_row * _picked(b, [each % tile.columns for each in outputs], tile)


@inline
def _as_totals(memory: Pointer, tile: Tile) -> Pointer:
    return memory.cast("float64", tile.float_lanes, tile.rows * tile.columns // tile.float_lanes)


@inline
def _two_sum(first: Vector, second: Vector) -> tuple[Vector, Vector]:
    """The rounded sum, and exactly what it lacks (Knuth)."""
    total = first + second
    part = total - first
    return total, (first - (total - part)) + (second - part)


@compiled
def add_scaled_tile(
    sums: Sums,
    a: Pointer,
    b: Pointer,
    a_scales: Pointer,
    b_scales: Pointer,
    segments: Segments,
    tile: Tile,
) -> None:
    """In two loops, so that no multiplication waits behind the long chain of the second."""
    start, kept = 0, _as_totals(segments.totals, tile)
    for segment in range(segments.length):
        stop, partial = read(segments.stops, segment), zero_sums(a, tile)
        whole = stop - ((stop - start) & step_of(a) - 1)
        for at in range(start, whole, step_of(a)):
            partial = add_products(partial, a, b, at, None, tile)
        if whole < stop:
            partial = add_products(partial, a, b, whole, first_lanes(a, stop - whole), tile)
        store(kept, segment * step_of(kept), totals_of(partial, tile))
        start = stop
    high, low = _load_tile(sums.high, sums.pitch, tile), _load_tile(sums.low, sums.pitch, tile)
    for segment in range(segments.length):
        totals = load(kept, segment * step_of(kept))
        scales = _scale_products(a_scales, b_scales, segment * segments.pitch, tile)
        product = totals * scales
        high, error = _two_sum(high, product)
        low += error + fused_multiply_add(totals, scales, -product)
    _store_tile(sums.high, sums.pitch, high, tile)
    _store_tile(sums.low, sums.pitch, low, tile)


@inline
def _least_bit(size: Scalar) -> Scalar:
    """What the lowest set bit of a positive float64 is worth."""
    word = size.view("int64")
    return where(word << 12 == 0, size, size - (word & word - 1).view("float64"))


@subroutine
def scale_range(row: Operand) -> tuple[float, float]:
    """A row's largest late scale, and a power of two that divides them all."""
    largest, least_bit = 0.0, math.inf
    for block in range(max(1, row.late_blocks)):
        size = abs(astype(read(row.late, block), "float64"))
        if 0 < size < math.inf:
            largest, least_bit = max(largest, size), min(least_bit, _least_bit(size))
    return largest, least_bit


@subroutine
def apply_scales(values: Pointer, row: Operand, first: int, count: int) -> None:
    """To decoded float64, which holds the products exactly."""
    start = 0
    while start < count:
        block = (first + start) // row.late_block
        stop = min((block + 1) * row.late_block - first, count)
        for at in range(start, stop):
            write(values, at, read(values, at) * read(row.late, block))
        start = stop


@inline
def _to_odd(nearest: Vector, rest: Vector) -> Vector:
    word = nearest.view("int64")
    toward_zero = word + ((word ^ rest.view("int64")) >> 63)
    return where(rest == 0, nearest, (toward_zero | 1).view("float64"))


@subroutine
def settle(
    sums: Sums,
    a: Measures,
    b: Measures,
    rows: int,
    columns: int,
    additions: int,
    exact_reach: float,
    to_odd: int,
) -> bool:
    """Round each sum into `high`, and set `low` to 1 where it must be summed again, or else to 0.

    No error of `high` exceeds 2^-53 of the product of the two norms, so `low` stays within
    `additions` times that, and each of its own additions loses at most 2^-53 of it.
    """
    count, doubts = additions + 2.0, full(sums.low, 0)
    for row in range(rows):
        high_row, low_row = sums.high + row * sums.pitch, sums.low + row * sums.pitch
        loss = read(a.norms, row) * count * count * 2.0**-104
        for col in range(0, columns, step_of(sums.high)):
            high = load(high_row, col)
            nearest, rest = _two_sum(high, load(low_row, col))
            full_reach = load(b.full_reaches, col) * (read(a.full_reaches, row) * count)
            is_exact = full_reach < _EXACT_FULL_REACH
            lost = load(b.norms, col) * loss
            is_safe = (nearest + (rest + lost) == nearest) & (nearest + (rest - lost) == nearest)
            is_known = (is_exact | is_safe & (abs(rest) > lost)) & (abs(high) < math.inf)
            is_known &= load(b.reaches, col) * read(a.reaches, row) <= exact_reach
            if to_odd:
                nearest = _to_odd(nearest, rest)
            store(high_row, col, where(high == high, nearest, high))
            is_open = ~is_known & (high == high) & first_lanes(low_row, columns - col)
            flags = where(is_open, full(low_row, 1), 0.0)
            store(low_row, col, flags)
            doubts = maximum(doubts, flags)
    return bool(reduce_max(doubts) > 0)
