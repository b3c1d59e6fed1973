"""Mark each cell of memory with those that touch it, and list the epochs that conflict.

A cell's record holds its last writer, its last two readers and its last two atomic updaters. Each
is an epoch, which names a stretch of one program's run, and a detail, which says more of it:

    detail = | 15 bits: barriers passed | 10 bits: site | 6 bits: warp |

A line of 16 cells shares one record for as long as every access treats all 16 alike. The first that
does not gives the line a block, with a record for each cell:

    LINES   | blocks used | line 0: its block or 0, record | line 1: its block or 0, record | ...
    BLOCKS  | block 1: 16 records | block 2: 16 records | ...

RECORD is a record's bytes. WRITER, READERS and UPDATERS say where in it those epochs lie, or are -1
if the kernel makes no such access. DETAILS is the distance from an epoch to its detail. It is 0 for
an allocation that each program stores to once, and touches in no other way.
"""

from typing import Any

import numba
import numpy as np

from workbench.emulator.native.access import copy
from workbench.emulator.native.regions import (
    BLOCKS,
    CELL_BITS,
    DETAILS,
    LINES,
    LOAD,
    READERS,
    RECORD,
    STORE,
    UPDATE,
    UPDATERS,
    WRITER,
    Array,
    bits_at,
    cell_at,
    compiled,
    inlined,
    start_of,
)
from workbench.emulator.native.runs import COUNT, INDEX, START, STRIDE, place_of

WARP_BITS, SITE_BITS = 6, 10
BARRIER_SHIFT = WARP_BITS + SITE_BITS
SEVERAL, UNKNOWN = 63, 62
"""These stand in for a warp's number. An unknown warp races with no other of its program."""
NO_DETAIL, SAME_STORE = -1, -2
"""These stand in for the other access's detail in a conflict."""
LINE = 16
CONFLICT_FIELDS = 5

_Shadow = tuple[int, int, int, int]
"""A region's WRITER, READERS, UPDATERS and DETAILS."""
_Access = tuple[int, int, int, int, int]
"""An element's index, that of its program's first, its epoch, its detail, and a count of cells."""


@compiled
def find_conflicts(
    runs: Array,
    regions: Array,
    values: Array,
    width: int,
    kind: int,
    epochs: Array,
    details: Array,
    warps: Array,
    atomics_meet: bool,
    found: Array,
) -> int:
    """Mark the cells that each program touches, and return the number of rows put in `found`.

    `epochs` and `details` have an entry for each program, and `warps` for each element of the tile.
    A row is an element, the other access's epoch and detail, a count of cells, and its own detail.
    `found` needs room for five rows a cell and one more a program. Two atomics conflict only if
    `atomics_meet`.

    A store of the bytes `values` is made here too, since one that changes nothing conflicts with
    nothing earlier. It leaves a negative epoch, with which no load conflicts.
    """
    rows, run, notes = 0, 0, start_of(found)
    for program in range(len(epochs)):
        epoch, first, first_run = np.int64(epochs[program]), program * len(warps), run
        has_revisited = False
        while run < len(runs) and runs[run, INDEX] < first + len(warps):
            if runs[run, START]:
                index = runs[run, INDEX]
                region, byte = place_of(runs, run, regions)
                rows, revisits = _mark_run(
                    cell_at(start_of(regions) + region * regions.strides[0], np.int64),
                    (runs[run, START], byte, runs[run, COUNT], runs[run, STRIDE], width),
                    (index, first, epoch, np.int64(details[program])),
                    cell_at(start_of(warps) + 4 * (index - first), np.int32),
                    start_of(values) + index * width,
                    kind,
                    atomics_meet,
                    notes,
                    rows,
                )
                has_revisited |= revisits
            run += 1
        if has_revisited:
            rows = _check_last_values(runs[first_run:run], start_of(values), width, notes, rows)
    return rows


@inlined
def _mark_run(
    region: Any,
    run: tuple[int, int, int, int, int],
    access: tuple[int, int, int, int],
    warps: Any,
    new: int,
    kind: int,
    atomics_meet: bool,
    notes: int,
    rows: int,
) -> tuple[int, bool]:
    """Returns the rows of conflicts, and whether the epoch has stored to any cell here before."""
    (address, byte, count, stride, width), (index, first, epoch, detail) = run, access
    shadow = region[WRITER], region[READERS], region[UPDATERS], region[DETAILS]
    lines, blocks, size, bits = region[LINES], region[BLOCKS], region[RECORD], region[CELL_BITS]
    cells, step, has_revisited = width >> bits, 0, False
    is_dense = stride == width and cells == 1
    while lines and step < count:
        cell, old = byte + step * stride >> bits, address + step * stride
        line = lines + 4 + cell // LINE * (4 + size)
        if is_dense and cell % LINE == 0 and step + LINE <= count and not _block_of(line):
            changed = _changed_in_line(old, new + step * width, width) if kind == STORE else 0
            if changed % LINE == 0 and _is_one_warp(warps, step):
                has_revisited |= kind == STORE and _is_written_in(line + 4, epoch)
                mine = index + step, first, epoch, detail | warps[step], LINE
                changes = kind == UPDATE or changed > 0
                rows = _mark(line + 4, shadow, kind, changes, atomics_meet, mine, notes, rows)
                step += LINE
                continue
        # Take the cells singly, to the end of this line if they lie side by side.
        for _ in range(min(LINE - cell % LINE, count - step) if is_dense else 1):
            value = bits_at(new + step * width, width) if kind == STORE else 0
            changes = kind == UPDATE or (kind == STORE and bits_at(old, width) != value)
            mine = index + step, first, epoch, detail | warps[step], 1
            for each in range(cell, cell + cells):
                record = _record_of(each, lines, blocks, size)
                has_revisited |= kind == STORE and _is_written_in(record, epoch)
                rows = _mark(record, shadow, kind, changes, atomics_meet, mine, notes, rows)
            if kind == STORE and stride == 0:  # The next element finds this one's value there.
                copy(old, 0, new + step * width, width, 1, width)
            step, cell, old = step + 1, cell + 1, old + width
    if kind == STORE:
        copy(address, stride, new, width, count, width)
    return rows, has_revisited


@inlined
def _block_of(line: int) -> int:
    return cell_at(line, np.int32)[0]  # type: ignore[no-any-return]


@inlined
def _record_of(cell: int, lines: int, blocks: int, size: int) -> int:
    """The address of a cell's own record. Its line gets a block if it has none."""
    line = lines + 4 + cell // LINE * (4 + size)
    if not _block_of(line):
        _give_block(line, lines, blocks, size)
    return blocks + ((_block_of(line) - 1) * LINE + cell % LINE) * size  # type: ignore[no-any-return]


@numba.njit(no_cpython_wrapper=True)
def _give_block(line: int, lines: int, blocks: int, size: int) -> None:
    used, shared = cell_at(lines, np.int32), cell_at(line + 4, np.int32)
    records, words = cell_at(blocks + used[0] * LINE * size, np.int32), size >> 2
    for word in range(words):
        value = shared[word]
        for cell in range(LINE):
            records[cell * words + word] = value
    used[0] += 1
    cell_at(line, np.int32)[0] = used[0]


@inlined
def _is_written_in(record: int, epoch: int) -> bool:
    """The writer comes first in a record that has one."""
    return abs(cell_at(record, np.int32)[0]) == epoch  # type: ignore[no-any-return]


@inlined
def _is_one_warp(warps: Any, first: int) -> bool:
    differs = np.int32(0)
    for step in range(LINE):
        differs = np.int32(differs | warps[first + step] ^ warps[first])
    return not differs


@inlined
def _changed_in_line(old: int, new: int, width: int) -> int:
    if width == 4:
        return _differing(cell_at(old, np.int32), cell_at(new, np.int32))  # type: ignore[no-any-return]
    if width == 2:
        return _differing(cell_at(old, np.int16), cell_at(new, np.int16))  # type: ignore[no-any-return]
    if width == 8:
        return _differing(cell_at(old, np.int64), cell_at(new, np.int64))  # type: ignore[no-any-return]
    return _differing(cell_at(old, np.int8), cell_at(new, np.int8))  # type: ignore[no-any-return]


@inlined
def _differing(old: Any, new: Any) -> int:
    count = np.int32(0)
    for step in range(LINE):
        count = np.int32(count + (old[step] != new[step]))
    return np.int64(count)  # type: ignore[return-value]


@inlined
def _mark(
    record: int,
    shadow: _Shadow,
    kind: int,
    changes: bool,
    atomics_meet: bool,
    access: _Access,
    notes: int,
    rows: int,
) -> int:
    epoch, detail, offset = access[2], access[3], shadow[3]
    if shadow[0] >= 0:
        writer, theirs = cell_at(record, np.int32), cell_at(record + offset, np.int32)
        other = abs(writer[0]) if changes else writer[0] * (kind == LOAD)
        # If another program has stored the same bytes, this one may have run the same store.
        is_twin = other < 0 and other != -epoch and _are_unordered(theirs[0], detail)
        if other > 0 or is_twin:
            rows = _note(notes, rows, access, other, theirs[0] if offset else NO_DETAIL)
        if kind == STORE:
            is_changed = changes or writer[0] == epoch
            differs = theirs[0] ^ detail
            if changes or writer[0] != epoch or differs >> BARRIER_SHIFT or not differs & SEVERAL:
                theirs[0] = detail  # Without details this is the epoch's cell, so it comes first.
            writer[0] = epoch if is_changed else -epoch
    for place, their_kind in ((shadow[1], LOAD), (shadow[2], UPDATE)):
        if place < 0:
            continue
        pair, theirs = cell_at(record + place, np.int32), cell_at(record + place + offset, np.int32)
        if (kind != their_kind and (changes or kind == LOAD)) or (
            atomics_meet and their_kind == UPDATE
        ):
            for slot in range(2):
                if pair[slot]:
                    rows = _note(notes, rows, access, pair[slot], theirs[slot])
        if kind == their_kind:
            is_shared = pair[0] == epoch and _are_unordered(theirs[0], detail)
            if pair[0] != epoch:
                pair[1], pair[0], theirs[1] = pair[0], epoch, theirs[0]
            theirs[0] = detail | SEVERAL * is_shared
    return rows


@inlined
def _are_unordered(one: int, other: int) -> bool:
    """Whether two accesses of one program are by different warps, with no barrier between."""
    first, second = one & SEVERAL, other & SEVERAL
    is_known = first != UNKNOWN and second != UNKNOWN and one != NO_DETAIL
    return (
        is_known and (one ^ other) >> BARRIER_SHIFT == 0 and (first != second or first == SEVERAL)
    )


are_unordered = _are_unordered.py_func


@inlined
def _note(notes: int, rows: int, access: _Access, other: int, theirs: int) -> int:
    if other == access[2] and not _are_unordered(theirs, access[3]):
        return rows
    return _add_row(notes, rows, access, np.int64(other), np.int64(theirs))  # type: ignore[no-any-return]


@numba.njit(no_cpython_wrapper=True)
def _add_row(notes: int, rows: int, access: _Access, other: int, theirs: int) -> int:
    """A conflict that is like one of its program's last few is only counted."""
    index, first, _, detail, cells = access
    for earlier in range(rows - 1, max(rows - 6, -1), -1):
        row = cell_at(notes + 4 * CONFLICT_FIELDS * earlier, np.int32)
        if row[1] == other and row[2] == theirs and row[4] == detail and row[0] >= first:
            row[3] += cells
            return rows
    row = cell_at(notes + 4 * CONFLICT_FIELDS * rows, np.int32)
    row[0], row[1], row[2], row[3], row[4] = index, other, theirs, cells, detail
    return rows + 1


@inlined
def _check_last_values(runs: Array, values: int, width: int, notes: int, rows: int) -> int:
    """If memory does not hold an element's value, the same store has put another there."""
    first = count = 0
    for run in range(len(runs)):
        address, stride, step = runs[run, START], runs[run, STRIDE], 0
        while address and step < runs[run, COUNT]:
            index, there = runs[run, INDEX] + step, address + step * stride
            is_line = stride == width and step + LINE <= runs[run, COUNT]
            if is_line and not _changed_in_line(there, values + index * width, width):
                step += LINE
                continue
            if bits_at(there, width) != bits_at(values + index * width, width):
                first, count = first if count else index, count + 1
            step += 1
    if count:
        row = cell_at(notes + 4 * CONFLICT_FIELDS * rows, np.int32)
        row[0], row[1], row[2], row[3], row[4] = first, 0, SAME_STORE, count, 0
    return rows + (count > 0)
