"""What a thread keeps while it works on a task."""

from typing import Any, NamedTuple

from ..simd import Pointer, Scalar, inline
from .floats import SURVEY_BYTES
from .forms import STEP, Operand
from .late import Measures, Sums
from .tiles import Tile, as_floats
from .wide import LIMBS


class Scratch(NamedTuple):
    """`rows` of A come first, and then the columns, wherever both have an entry."""

    a_chunk: Any
    b_chunk: Any
    errors: Any
    totals: Any
    sums: Any
    lows: Any
    surveys: Any
    units: Any
    reaches: Any
    full_reaches: Any
    norms: Any
    scales: Any
    stops: Any
    limbs: Any
    spare: Any
    bases: Any


@inline
def scratch_sizes(rows: Scalar, columns: Scalar, segments: Scalar, tile: Tile) -> Scratch:
    """Both counts are whole tiles, and `columns` whole registers too. A row's last step of outputs
    reads past its sums and units. A chunk has at most so many `segments`."""
    sums = (rows * (columns + tile.float_lanes) + STEP) * 8
    return Scratch(
        a_chunk=rows * tile.pitch,
        b_chunk=tile.columns * tile.pitch,
        errors=tile.pitch,
        totals=segments * tile.rows * tile.columns * 8,
        sums=sums,
        lows=sums,
        surveys=(rows + columns) * SURVEY_BYTES,
        units=(rows + columns + STEP) * 8,
        reaches=(rows + columns) * 8,
        full_reaches=(rows + columns) * 8,
        norms=(rows + columns) * 8,
        scales=(rows + columns) * segments * 8,
        stops=segments * 8,
        limbs=rows * LIMBS * 8,
        spare=STEP * 8,
        bases=rows + columns,
    )


@inline
def sums_in(parts: Scratch, columns: Scalar, tile: Tile) -> Sums:
    pitch = columns + tile.float_lanes
    return Sums(as_floats(parts.sums, tile), as_floats(parts.lows, tile), pitch)


@inline
def sums_from(sums: Sums, row: Scalar, col: Scalar) -> Sums:
    offset = row * sums.pitch + col
    return Sums(sums.high + offset, sums.low + offset, sums.pitch)


class Side(NamedTuple):
    """A task's rows of one operand, with its entries in the scratch."""

    operand: Operand
    length: int
    bases: Pointer
    units: Pointer
    surveys: Pointer
    scales: Pointer
    measures: Measures


@inline
def side_in(parts: Scratch, first: Scalar, operand: Operand, length: Scalar, tile: Tile) -> Side:
    units, scales = (part.cast("float64") + first for part in (parts.units, parts.scales))
    measured = parts.reaches, parts.full_reaches, parts.norms
    measures = Measures(*(as_floats(part, tile) + first for part in measured))
    surveys = parts.surveys + first * SURVEY_BYTES
    return Side(operand, length, parts.bases + first, units, surveys, scales, measures)
