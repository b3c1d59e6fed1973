"""What the emulator looks for and counts at each access, beside making it."""

import numba
import numpy as np

from workbench.emulator.native.regions import (
    ADDRESS,
    CELL_BITS,
    LOAD,
    POISONED,
    READERS,
    REGION_BITS,
    STORE,
    TOUCHED,
    UPDATE,
    UPDATERS,
    WRITER,
    Array,
    address_of,
    cell_at,
    compiled,
    copy_cells,
    run_from,
    shadow_cells,
)
from workbench.lanes.shapes import SECTOR_BYTES


@compiled
def touch(pointers: Array, mask: Array, regions: Array, width: int, kinds: Array) -> int:
    """Set the bit `kinds[0]` on each element, and return the bytes that did not have it."""
    new_bytes, lane, bit = 0, 0, kinds[0]
    while lane < len(pointers):
        address, count = run_from(pointers, mask, lane, len(pointers), width, regions)
        if address:
            region, first, end = shadow_cells(pointers[lane], width, regions)
            marks, new = cell_at(regions[region, TOUCHED] + first, kinds), np.int32(0)
            for cell in range((end - first) * count):
                new += np.int32(marks[cell] & bit == 0)
                marks[cell] |= bit
            new_bytes += np.int64(new) << regions[region, CELL_BITS]
        lane += count
    return new_bytes


@compiled
def find_poison(pointers: Array, mask: Array, regions: Array, word: Array, found: Array) -> bool:
    """Mark the lanes whose element lies in a word of poison, as wide as `word`'s one element."""
    any_found = False
    for lane in range(len(pointers)):
        if len(mask) == 0 or mask[lane]:
            region = pointers[lane] + (1 << REGION_BITS - 1) >> REGION_BITS
            if 0 < region < len(regions) and regions[region, POISONED]:
                lead = pointers[lane] + regions[region, ADDRESS] & word.itemsize - 1
                address = address_of(pointers[lane] - lead, word.itemsize, regions)
                if address and cell_at(address, word)[0] == word[0]:
                    found[lane] = any_found = True
    return any_found


@compiled
def outside_view(pointers: Array, mask: Array, regions: Array, width: int, views: Array) -> Array:
    """The first lane inside its allocation and outside its view, and how many there are.

    A view is its contiguous bytes, then pairs of a stride and a size, the largest stride first.
    """
    first = count = 0
    for lane in range(len(pointers)):
        if (len(mask) == 0 or mask[lane]) and address_of(pointers[lane], width, regions):
            region = pointers[lane] + (1 << REGION_BITS - 1) >> REGION_BITS
            rest = pointers[lane] - (region << REGION_BITS)
            inside = rest >= 0
            for axis in range(1, views.shape[1], 2):
                if views[region, axis]:
                    inside &= rest // views[region, axis] < views[region, axis + 1]
                    rest %= views[region, axis]
            if views[region, 0] >= 0 and not (inside and rest + width <= views[region, 0]):
                first, count = first if count else lane, count + 1
    return np.array([first, count])


@compiled
def find_conflicts(
    pointers: Array,
    mask: Array,
    regions: Array,
    values: Array,
    role: int,
    stamps: Array,
    found: Array,
) -> int:
    """Stamp the cells that each program touches, and list where another's stamp conflicts.

    `stamps` has a positive one for each program, whose lanes follow each other. A cell keeps its
    last writer, and its last two readers and atomic updaters. A store is made here too, since one
    that changes nothing conflicts with nothing earlier; it leaves a negative stamp, with which no
    load conflicts. A row of `found` is a lane, the other stamp, its role, and a count of lanes;
    it needs room for four rows a cell.
    """
    rows, width, lanes = 0, values.itemsize, len(pointers) // len(stamps)
    for program in range(len(stamps)):
        stamp = stamps[program]
        lane, end = program * lanes, (program + 1) * lanes
        while lane < end:
            address, count = run_from(pointers, mask, lane, end, width, regions)
            if address and not _claim(pointers, lane, count, regions, values, role, stamps, stamp):
                for each in range(lane, lane + count):
                    rows = _stamp(pointers, each, lanes, regions, values, role, stamps, found, rows)
            lane += count
    return rows


@numba.njit(forceinline=True)
def _claim(
    pointers: Array,
    lane: int,
    count: int,
    regions: Array,
    values: Array,
    role: int,
    stamps: Array,
    stamp: int,
) -> bool:
    """The usual store, in vectors: of a run that nothing reads, and that none has written yet."""
    region, first, end = shadow_cells(pointers[lane], values.itemsize, regions)
    if role != STORE or end - first != 1 or regions[region, READERS] | regions[region, UPDATERS]:
        return False
    if not regions[region, WRITER]:
        return False
    writer, taken = cell_at(regions[region, WRITER] + 4 * first, stamps), 0
    for index in range(count):
        taken |= writer[index]
    if taken:
        return False
    old = cell_at(address_of(pointers[lane], values.itemsize, regions), values)
    new = cell_at(values.ctypes.data + lane * values.itemsize, values)
    for index in range(count):
        writer[index] = stamp if old[index] != new[index] else -stamp
    copy_cells(old, new, count)
    return True


@numba.njit(forceinline=True)
def _stamp(
    pointers: Array,
    lane: int,
    lanes: int,
    regions: Array,
    values: Array,
    role: int,
    stamps: Array,
    found: Array,
    rows: int,
) -> int:
    stamp, changes = stamps[lane // lanes], role == UPDATE
    if role == STORE:
        element = cell_at(address_of(pointers[lane], values.itemsize, regions), values)
        changes, element[0] = element[0] != values[lane], values[lane]
    region, first, end = shadow_cells(pointers[lane], values.itemsize, regions)
    for cell in range(first, end):
        if regions[region, WRITER]:
            writer = cell_at(regions[region, WRITER], stamps)
            other = abs(writer[cell]) if changes else writer[cell] * (role == LOAD)
            if other > 0 and other != stamp:
                rows = _note(found, rows, lane, lanes, other, STORE)
            if role == STORE and (changes or writer[cell] != stamp):
                writer[cell] = stamp if changes else -stamp
        for column, theirs in ((READERS, LOAD), (UPDATERS, UPDATE)):
            if not regions[region, column]:
                continue
            pair = cell_at(regions[region, column] + 8 * cell, stamps)
            if role == theirs:
                if pair[0] != stamp:
                    pair[1], pair[0] = pair[0], stamp
            elif changes or role == LOAD:
                for slot in range(2):
                    if pair[slot] and pair[slot] != stamp:
                        rows = _note(found, rows, lane, lanes, pair[slot], theirs)
    return rows


@numba.njit
def _note(found: Array, rows: int, lane: int, lanes: int, other: int, role: int) -> int:
    for row in range(max(rows - 5, 0), rows):
        if found[row, 1] == other and found[row, 0] // lanes == lane // lanes:
            found[row, 3] += 1
            return rows
    found[rows, 0], found[rows, 1], found[rows, 2], found[rows, 3] = lane, other, role, 1
    return rows + 1


@compiled
def fingerprints(pointers: Array, mask: Array, regions: Array, salts: Array) -> Array:
    """A hash of each program's lanes, equal where their addresses differ by whole sectors."""
    hashes = np.empty(len(pointers) // len(salts), np.int64)
    for program in range(len(hashes)):
        lanes = pointers[program * len(salts) : (program + 1) * len(salts)]
        region = min(max(lanes[0] + (1 << REGION_BITS - 1) >> REGION_BITS, 0), len(regions) - 1)
        total = origin = lanes[0] + regions[region, ADDRESS] & SECTOR_BYTES - 1
        origin = lanes[0] - origin - 1
        if len(mask) == 0:
            for lane in range(len(salts)):
                total += (lanes[lane] - origin) * salts[lane]
        else:
            active = mask[program * len(salts) : (program + 1) * len(salts)]
            for lane in range(len(salts)):
                total += (lanes[lane] - origin) * active[lane] * salts[lane]
        hashes[program] = total
    return hashes
