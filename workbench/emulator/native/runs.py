"""Cut an access into runs, and check the bounds of each run at its two ends.

A run is some consecutive unmasked elements of one program, whose pointers are evenly spaced. Nearly
every row of a tile is one run, and whatever follows works on whole runs. An element that leaves its
region, or is misaligned, is a run of its own with the address 0.
"""

from typing import Any

import numpy as np

from workbench.emulator.native.regions import (
    ADDRESS,
    END,
    FIRST,
    REGION_BITS,
    Array,
    address_of,
    cell_at,
    compiled,
    inlined,
    region_of,
    start_of,
)

# The first element's index in the access, and its pointer and address. The stride is in bytes.
INDEX, COUNT, POINTER, STRIDE, START = range(5)
FIELDS = 5
_VECTOR = 16  # Elements that are compared at once.
_LONGEST_STRIDE = 1 << 40  # Times the elements of any tile, it stays within 64 bits.


@compiled
def find_runs(
    heads: Array,
    tails: Array,
    row_mask: Array,
    mask: Array,
    programs: int,
    rows: int,
    width: int,
    regions: Array,
    runs: Array,
) -> tuple[int, int, int]:
    """Fill `runs`. Returns their number, or -1 for want of room, the elements, and the faults.

    The pointers are `heads + tails`, and their mask is `row_mask & mask`. All four are [programs,
    rows, columns], in which either of the first two axes may have length 1. `heads` and `row_mask`
    have one column, and `mask` may have none. A row of `tails` that repeats is cut only once.
    """
    columns, has_mask = tails.shape[2], mask.shape[2] > 0
    pieces, cut, cut_for = np.empty((columns, 3), np.int64), 0, (-1, -1)
    found = elements = faults = 0
    for program in range(programs):
        first_run = found
        for row in range(rows):
            if not cell_at(_row(row_mask, program, row), np.uint8)[0]:
                continue
            head = cell_at(_row(heads, program, row), np.int64)[0]
            key = _row(tails, program, row), _row(mask, program, row) if has_mask else 0
            offsets = cell_at(key[0], np.int64)
            if key != cut_for:
                cut, cut_for = _cut(offsets, key[1], columns, width, pieces), key
            for piece in range(cut):
                column, count, stride = pieces[piece, 0], pieces[piece, 1], pieces[piece, 2]
                index, pointer = (program * rows + row) * columns + column, head + offsets[column]
                elements += count
                start = address_of(pointer, width, regions)
                is_inside = start != 0 and _stays(pointer, (count - 1) * stride, width, regions)
                length, stride_kept = (count, stride) if is_inside else (1, width)
                for step in range(1 if is_inside else count):
                    own = pointer + step * stride
                    address = address_of(own, width, regions) if step else start
                    faults += address == 0
                    run = index + step, length, own, stride_kept, address
                    if found > first_run and _goes_on(runs, found - 1, run, width):
                        runs[found - 1, COUNT] += length
                    elif found == len(runs):
                        return -1, 0, 0
                    else:
                        fields = cell_at(start_of(runs) + 8 * FIELDS * found, np.int64)
                        fields[0], fields[1], fields[2], fields[3], fields[4] = run
                        found += 1
    return found, elements, faults


@inlined
def _row(array: Array, program: int, row: int) -> int:
    """The address of a row."""
    programs, rows, columns = array.shape
    index = (program * rows if programs > 1 else 0) + (row if rows > 1 else 0)
    return start_of(array) + index * columns * array.itemsize  # type: ignore[no-any-return]


@inlined
def _stays(pointer: int, distance: int, width: int, regions: Array) -> bool:
    """Whether the element so many bytes from one that lies inside its region does too."""
    region = np.uint64(region_of(pointer))
    offset = pointer - (np.int64(region) << REGION_BITS) + distance
    return regions[region, FIRST] <= offset <= regions[region, END] - width  # type: ignore[no-any-return]


@inlined
def _goes_on(runs: Array, last: int, run: tuple[int, int, int, int, int], width: int) -> bool:
    """Whether two runs are contiguous, in the tile and in memory."""
    count = runs[last, COUNT]
    return (
        runs[last, POINTER] + count * width == run[POINTER]
        and runs[last, INDEX] + count == run[INDEX]
        and runs[last, STRIDE] == run[STRIDE] == width
        and runs[last, START] != 0
        and run[START] != 0
    )


@inlined
def _cut(offsets: Any, mask: int, columns: int, width: int, pieces: Array) -> int:
    """Give each evenly spaced piece of a row its column, count and stride. `mask` may be 0."""
    is_on, found, column, end = cell_at(mask, np.uint8), 0, 0, 0
    while column < columns:
        if column == end:
            column = _skip(is_on, column, columns, False) if mask else 0
            end = _skip(is_on, column, columns, True) if mask else columns
            continue
        first, count = offsets[column], 1
        stride = offsets[column + 1] - first if column + 1 < end else width
        if stride & width - 1 or not -_LONGEST_STRIDE < stride < _LONGEST_STRIDE:
            stride = width
        while column + count < end and offsets[column + count] == first + count * stride:
            count += 1
            while count >= _VECTOR and column + count + _VECTOR <= end:
                gaps = 0
                for step in range(column + count, column + count + _VECTOR):
                    gaps |= offsets[step] - offsets[step - 1] ^ stride
                if gaps:
                    break
                count += _VECTOR
        pieces[found, 0], pieces[found, 1], pieces[found, 2] = column, count, stride
        found, column = found + 1, column + count
    return found


@inlined
def _skip(is_on: Any, column: int, columns: int, value: bool) -> int:
    """The first column from here on whose mask is not `value`."""
    while column + _VECTOR <= columns:
        differs = False
        for step in range(column, column + _VECTOR):
            differs |= (is_on[step] != 0) != value
        if differs:
            break
        column += _VECTOR
    while column < columns and (is_on[column] != 0) == value:
        column += 1
    return column


@inlined
def place_of(runs: Array, run: int, regions: Array) -> tuple[int, int]:
    """The region of a run that lies inside one, and its first byte in that allocation."""
    region = region_of(runs[run, POINTER])
    return region, runs[run, START] - regions[region, ADDRESS] - regions[region, FIRST]
