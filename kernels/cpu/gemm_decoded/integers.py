"""FP4 rows as int16: twice each element, times its scale in units of the row's smallest."""

from ..codec.elements import load_codes
from ..gemm_shared.ranges import scale_range
from ..simd import Pointer, Scalar, cast, compiled, inline, read, stack, store, subroutine, write
from .forms import (
    LARGEST_INTEGER,
    MULTIPLIERS,
    NO_FIT,
    STEP,
    TWICE_E2M1,
    UNITS,
    ZERO_BYTE,
    Operand,
    row_of,
)
from .tiles import INT32_LANES, Tile

_MAX_INT32 = 2**31 - 1
_MIN_CHUNK = 128
"""Shorter chunks would be slower than float64. It also keeps a sum of 2^24 products below 2^53."""


@compiled
def _multipliers(operand: Operand, base: int) -> Pointer:
    return cast(operand.form + MULTIPLIERS, "int32") + 256 * base


@subroutine
def find_bases(bases: Pointer, units: Pointer, operand: Operand, rows: int) -> int:
    """Returns the largest integer that the rows can hold, or 0 if int16 cannot."""
    largest = 1
    for row in range(rows):
        base, spread = scale_range(row_of(operand, row).rows, read(operand.form, ZERO_BYTE))
        multiplier = read(_multipliers(operand, base), base + spread)
        if multiplier == NO_FIT:
            return 0
        largest = max(largest, multiplier & 0xFFFF)
        write(bases, row, base)
        write(units, row, read(cast(operand.form + UNITS, "float64"), base))
    return largest * LARGEST_INTEGER


@compiled
def integer_chunk(largest_product: int, tile: Tile) -> int:
    """How many products int32 can add, or 0 if too few."""
    most = INT32_LANES * (_MAX_INT32 // largest_product) if largest_product else 0
    return min(most - most % _MIN_CHUNK, tile.chunk_bytes // 2)


@inline
def _store_step(out: Pointer, data: Pointer, at: Scalar, multiplier: Scalar, tile: Tile) -> None:
    lanes = min(STEP, tile.dot.bits // 16)
    codes = stack([load_codes(data, at + each, lanes, 2) for each in range(0, STEP, lanes)])
    doubled = tile.dot.look_up(TWICE_E2M1, codes.view("int8")).view("int16") << 8 >> 8
    pairs = doubled.view("int32").like(multiplier).view("int16")
    store(out.cast("int16", lanes, STEP // lanes), at, doubled * pairs)


@subroutine
def decode_integers(
    out: Pointer, row: Operand, base: int, first: int, count: int, tile: Tile
) -> None:
    """`count` elements from `first`. A block of zeros may have any multiplier."""
    multipliers, data = _multipliers(row, base), row.rows.data + (first >> 1)
    for at in range(0, count, STEP):
        byte = read(row.rows.scales, (first + at) >> row.log2_block)
        _store_step(out, data, at, read(multipliers, byte), tile)
