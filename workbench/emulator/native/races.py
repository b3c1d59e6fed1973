"""Mark each cell of memory with those that touch it, and list the epochs that conflict.

A cell keeps its last writer, its last two readers and its last two atomic updaters. Each is an
epoch, which names a stretch of one program's run, and a detail, which says more of the access:

    detail = | 15 bits: barriers passed | 10 bits: site | 6 bits: warp |

An allocation that each program stores to once, and touches in no other way, keeps no details.
"""

from typing import Any

import numba

from workbench.emulator.native.regions import (
    DETAILS,
    LOAD,
    READERS,
    STORE,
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

WARP_BITS, SITE_BITS = 6, 10
BARRIER_SHIFT = WARP_BITS + SITE_BITS
SEVERAL, UNKNOWN = 63, 62
"""These stand in for a warp's number. An unknown warp races with no other of its program."""
NO_DETAIL, SAME_STORE = -1, -2
"""These stand in for the other access's detail in a conflict."""

_inline = numba.njit(forceinline=True)


@compiled
def find_conflicts(
    pointers: Array,
    mask: Array,
    regions: Array,
    values: Array,
    kind: int,
    epochs: Array,
    details: Array,
    warps: Array,
    atomics_meet: bool,
    found: Array,
) -> int:
    """Mark the cells that each program touches, and return the number of rows put in `found`.

    `epochs` and `details` have an entry for each program, and `warps` for each element of the tile.
    A row is an element, the other access's epoch and detail, and a count of elements. `found` needs
    room for four rows a cell and one more a program. Two atomics conflict only if `atomics_meet`.

    A store is made here too, since one that changes nothing conflicts with nothing earlier. It
    leaves a negative epoch, with which no load conflicts.
    """
    rows, width, tile = 0, values.itemsize, len(warps)
    for program in range(len(epochs)):
        epoch, detail, start = epochs[program], details[program], program * tile
        index, end, has_revisited = start, start + tile, False
        while index < end:
            address, count = run_from(pointers, mask, index, end, width, regions)
            if address:
                region, cell, after = shadow_cells(pointers[index], width, regions)
                shadow, cells = regions[region], after - cell
                mine = warps[index - start : index - start + count]
                old, new = cell_at(address, values), values[index : index + count]
                if cells == 1 and _is_quiet(shadow, cell, kind, epoch, detail, mine, epochs):
                    has_revisited |= _mark_run(
                        shadow, cell, kind, epoch, detail, mine, old, new, epochs
                    )
                else:
                    has_revisited = True
                    for step in range(count):
                        changes = kind == UPDATE or (kind == STORE and old[step] != new[step])
                        if kind == STORE:
                            old[step] = new[step]
                        for each in range(cell + step * cells, cell + (step + 1) * cells):
                            access = index + step, start, epoch, detail | mine[step]
                            rows = _mark(
                                shadow,
                                each,
                                kind,
                                changes,
                                atomics_meet,
                                access,
                                epochs,
                                found,
                                rows,
                            )
            index += count
        if kind == STORE and has_revisited:
            rows = _check_last_values(pointers, mask, regions, values, start, end, found, rows)
    return rows


@_inline
def _is_quiet(
    shadow: Array, cell: int, kind: int, epoch: int, detail: int, warps: Array, like: Array
) -> bool:
    """Whether a run's cells are untouched, or only by the same warps. This is done in vectors."""
    if kind == UPDATE or shadow[UPDATERS]:
        return False
    noise = 0
    for column, slots in ((WRITER, 1), (READERS, 2)):
        if not shadow[column]:
            continue
        others = cell_at(shadow[column] + 4 * slots * cell, like)
        theirs = cell_at(shadow[column] + shadow[DETAILS] + 4 * slots * cell, like)
        touched = 0
        for step in range(slots * len(warps)):
            touched |= others[step]
        if not touched:
            continue
        if not shadow[DETAILS]:
            return False
        for step in range(len(warps)):
            other, differs = (
                abs(others[slots * step]),
                theirs[slots * step] ^ (detail | warps[step]),
            )
            is_near = (differs >> BARRIER_SHIFT == 0) & (differs & SEVERAL != 0)
            noise |= (other != 0) & ((other != epoch) | is_near | (warps[step] == SEVERAL))
            noise |= slots == 2 and others[slots * step + 1] != 0
    return not noise


@_inline
def _mark_run(
    shadow: Array,
    cell: int,
    kind: int,
    epoch: int,
    detail: int,
    warps: Array,
    old: Any,
    new: Array,
    like: Array,
) -> bool:
    """Mark a quiet run. Returns whether the program has stored to any of it before."""
    column, slots = (WRITER, 1) if kind == STORE else (READERS, 2)
    earlier = 0
    if shadow[column]:
        marks = cell_at(shadow[column] + 4 * slots * cell, like)
        if kind == STORE:
            for step in range(len(warps)):
                earlier |= marks[step]
                marks[step] = epoch if old[step] != new[step] or marks[step] > 0 else -epoch
        else:
            for step in range(len(warps)):
                marks[2 * step] = epoch
        if shadow[DETAILS]:
            theirs = cell_at(shadow[column] + shadow[DETAILS] + 4 * slots * cell, like)
            for step in range(len(warps)):
                theirs[slots * step] = detail | warps[step]
    if kind == STORE:
        copy_cells(old, new, len(warps))
    return earlier != 0


@_inline
def _mark(
    shadow: Array,
    cell: int,
    kind: int,
    changes: bool,
    atomics_meet: bool,
    access: tuple[int, int, int, int],
    like: Array,
    found: Array,
    rows: int,
) -> int:
    """`access` is the element's index, that of its program's first, its epoch and its detail."""
    epoch, detail, offset = access[2], access[3], shadow[DETAILS]
    if shadow[WRITER]:
        writer = cell_at(shadow[WRITER] + 4 * cell, like)
        theirs = cell_at(shadow[WRITER] + offset + 4 * cell, like)
        other = abs(writer[0]) if changes else writer[0] * (kind == LOAD)
        # If another program has stored the same bytes, this one may have run the same store.
        is_twin = other < 0 and other != -epoch and _are_unordered(theirs[0], detail)
        if other > 0 or is_twin:
            rows = _note(found, rows, access, other, theirs[0] if offset else NO_DETAIL)
        if kind == STORE and (changes or writer[0] != epoch):
            theirs[0] = detail  # Without details this is the epoch's own cell, so it comes first.
            writer[0] = epoch if changes else -epoch
    for column, their_kind in ((READERS, LOAD), (UPDATERS, UPDATE)):
        if not shadow[column]:
            continue
        pair = cell_at(shadow[column] + 8 * cell, like)
        theirs = cell_at(shadow[column] + offset + 8 * cell, like)
        if (kind != their_kind and (changes or kind == LOAD)) or (
            atomics_meet and their_kind == UPDATE
        ):
            for slot in range(2):
                if pair[slot]:
                    rows = _note(found, rows, access, pair[slot], theirs[slot])
        if kind == their_kind:
            is_shared = pair[0] == epoch and _are_unordered(theirs[0], detail)
            if pair[0] != epoch:
                pair[1], pair[0], theirs[1] = pair[0], epoch, theirs[0]
            theirs[0] = detail | SEVERAL * is_shared
    return rows


@_inline
def _are_unordered(one: int, other: int) -> bool:
    """Whether two accesses of one program are by different warps, with no barrier between."""
    first, second = one & SEVERAL, other & SEVERAL
    is_known = first != UNKNOWN and second != UNKNOWN and one != NO_DETAIL
    return (
        is_known and (one ^ other) >> BARRIER_SHIFT == 0 and (first != second or first == SEVERAL)
    )


are_unordered = _are_unordered.py_func


@numba.njit
def _note(
    found: Array, rows: int, access: tuple[int, int, int, int], other: int, theirs: int
) -> int:
    index, start, epoch, detail = access
    if other == epoch and not _are_unordered(theirs, detail):
        return rows
    for row in range(rows - 1, max(rows - 6, -1), -1):
        is_alike = found[row, 1] == other and found[row, 2] == theirs and found[row, 4] == detail
        if is_alike and found[row, 0] >= start:
            found[row, 3] += 1
            return rows
    found[rows, 0], found[rows, 1], found[rows, 2], found[rows, 3] = index, other, theirs, 1
    found[rows, 4] = detail
    return rows + 1


@numba.njit
def _check_last_values(
    pointers: Array,
    mask: Array,
    regions: Array,
    values: Array,
    start: int,
    end: int,
    found: Array,
    rows: int,
) -> int:
    """If memory does not hold an element's value, the same store has put another there."""
    first = count = 0
    for index in range(start, end):
        address = address_of(pointers[index], values.itemsize, regions)
        if (
            address
            and (len(mask) == 0 or mask[index])
            and cell_at(address, values)[0] != values[index]
        ):
            first, count = first if count else index, count + 1
    if count:
        found[rows, 0], found[rows, 1], found[rows, 2], found[rows, 3] = first, 0, SAME_STORE, count
        found[rows, 4] = 0
    return rows + (count > 0)
