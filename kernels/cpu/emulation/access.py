"""The emulator's loads, stores and atomics: one element after another, each checked first.

A pointer is `region << REGION_BITS` plus an offset in bytes. `regions` has a row for each region,
with the columns below. An empty mask lets every lane through. A lane that leaves its region is left
out, and each loop that reads or writes returns how many did.
"""

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from ..runtime import cached_njit

Array = np.ndarray[Any, Any]

REGION_BITS = 48
AND, OR, XOR, ADD, FADD, MAX, MIN, UMAX, UMIN, EXCHANGE = range(1, 11)
"""Triton's numbers for the atomics."""

# A region's address, and the first and the end offset that may be touched. The rest are the
# addresses of its allocation's shadows, or 0, with a cell for each 2**CELL_BITS bytes.
ADDRESS, FIRST, END, CELL_BITS, POISONED, TOUCHED, WRITER, READERS, UPDATERS = range(9)
LOAD, STORE, UPDATE = range(3)
_STRIDE = 32  # Lanes that are compared at once, in vectors.

_compiled = cached_njit(error_model="numpy")


@intrinsic
def _cell(_context: Any, address: Any, like: Any) -> Any:
    """`address` as a pointer to an element of the array `like`."""
    pointer = numba.types.CPointer(like.dtype)

    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(address, like), emit


@intrinsic
def _fma(_context: Any, x: Any, y: Any, z: Any) -> Any:
    return x(x, y, z), lambda _context, builder, _signature, arguments: builder.fma(*arguments)


@numba.njit(forceinline=True)
def _address(pointer: int, width: int, regions: Array) -> int:
    """0 if the element is not wholly inside its region, or is misaligned."""
    region = np.uint64(pointer + (1 << REGION_BITS - 1) >> REGION_BITS)
    if region >= np.uint64(len(regions)):
        return 0
    offset = pointer - (np.int64(region) << REGION_BITS)
    address = regions[region, ADDRESS] + offset
    inside = regions[region, FIRST] <= offset <= regions[region, END] - width
    return address if inside and address & width - 1 == 0 else 0


@numba.njit(forceinline=True)
def _run(
    pointers: Array, mask: Array, lane: int, end: int, width: int, regions: Array
) -> tuple[int, int]:
    """The address of `lane`, and how many lanes from it go on through its region without a gap.

    A lane that is masked or refused has the address 0, and stands alone.
    """
    first = pointers[lane]
    address = _address(first, width, regions) if len(mask) == 0 or mask[lane] else 0
    if address == 0 or lane + 1 == end or pointers[lane + 1] != first + width:
        return address, 1
    region = first + (1 << REGION_BITS - 1) >> REGION_BITS
    room = regions[region, ADDRESS] + regions[region, END] - address
    most, count = min(end - lane, room // width), 0
    while count + _STRIDE <= most:
        start, gaps = np.uint64(lane + count), 0
        for index in range(_STRIDE):
            gaps |= pointers[start + np.uint64(index)] ^ first + (count + index) * width
        if len(mask):
            for index in range(_STRIDE):
                gaps |= not mask[start + np.uint64(index)]
        if gaps:
            break
        count += _STRIDE
    while count < most and pointers[lane + count] == first + count * width:
        if len(mask) and not mask[lane + count]:
            break
        count += 1
    return address, count


@numba.njit(forceinline=True)
def _shadow_cells(pointer: int, width: int, regions: Array) -> tuple[int, int, int]:
    """The region of an element that lies inside it, its first cell, and the cell after its last."""
    region = pointer + (1 << REGION_BITS - 1) >> REGION_BITS
    byte, bits = (
        pointer - (region << REGION_BITS) - regions[region, FIRST],
        regions[region, CELL_BITS],
    )
    return region, byte >> bits, (byte >> bits) + (width >> bits)


@_compiled
def refused(pointers: Array, width: int, regions: Array) -> Array:
    lanes = np.empty(len(pointers), np.bool_)
    for lane in range(len(pointers)):
        lanes[lane] = _address(pointers[lane], width, regions) == 0
    return lanes


@_compiled
def load(pointers: Array, mask: Array, regions: Array, out: Array) -> int:
    faults = lane = 0
    while lane < len(pointers):
        address, count = _run(pointers, mask, lane, len(pointers), out.itemsize, regions)
        if address:
            _copy(_cell(out.ctypes.data + lane * out.itemsize, out), _cell(address, out), count)
        elif len(mask) == 0 or mask[lane]:
            out[lane] = 0
            faults += 1
        lane += count
    return faults


@_compiled
def store(pointers: Array, mask: Array, regions: Array, values: Array) -> int:
    faults = lane = 0
    while lane < len(pointers):
        address, count = _run(pointers, mask, lane, len(pointers), values.itemsize, regions)
        if address:
            source = _cell(values.ctypes.data + lane * values.itemsize, values)
            _copy(_cell(address, values), source, count)
        elif len(mask) == 0 or mask[lane]:
            faults += 1
        lane += count
    return faults


@numba.njit(forceinline=True)
def _copy(target: Any, source: Any, count: int) -> None:
    for index in range(count):
        target[index] = source[index]


@_compiled
def update_integers(
    pointers: Array, mask: Array, regions: Array, values: Array, old: Array, kind: int
) -> int:
    """UMAX and UMIN need unsigned arrays."""
    faults = 0
    for lane in range(len(pointers)):
        if len(mask) == 0 or mask[lane]:
            address = _address(pointers[lane], old.itemsize, regions)
            if not address:
                faults += 1
                continue
            cell, value = _cell(address, old), values[lane]
            old[lane] = before = cell[0]
            if kind == ADD:
                cell[0] = before + value
            elif kind == AND:
                cell[0] = before & value
            elif kind == OR:
                cell[0] = before | value
            elif kind == XOR:
                cell[0] = before ^ value
            elif kind in (MAX, UMAX):
                cell[0] = max(before, value)
            elif kind in (MIN, UMIN):
                cell[0] = min(before, value)
            else:
                cell[0] = value
    return faults


@_compiled
def add_floats(pointers: Array, mask: Array, regions: Array, values: Array, old: Array) -> int:
    faults = 0
    for lane in range(len(pointers)):
        if len(mask) == 0 or mask[lane]:
            address = _address(pointers[lane], old.itemsize, regions)
            if address:
                old[lane] = _cell(address, old)[0]
                _cell(address, old)[0] = old[lane] + values[lane]
            else:
                faults += 1
    return faults


@_compiled
def compare_and_swap(
    pointers: Array, _mask: Array, regions: Array, expected: Array, values: Array, old: Array
) -> int:
    faults = 0
    for lane in range(len(pointers)):
        address = _address(pointers[lane], old.itemsize, regions)
        if address:
            old[lane] = _cell(address, old)[0]
            if old[lane] == expected[lane]:
                _cell(address, old)[0] = values[lane]
        else:
            faults += 1
    return faults


@_compiled
def touch(pointers: Array, mask: Array, regions: Array, width: int, kinds: Array) -> int:
    """Set the bit `kinds[0]` on each element, and return the bytes that did not have it."""
    new_bytes, lane, bit = 0, 0, kinds[0]
    while lane < len(pointers):
        address, count = _run(pointers, mask, lane, len(pointers), width, regions)
        if address:
            region, first, end = _shadow_cells(pointers[lane], width, regions)
            marks, new = _cell(regions[region, TOUCHED] + first, kinds), np.int32(0)
            for cell in range((end - first) * count):
                new += np.int32(marks[cell] & bit == 0)
                marks[cell] |= bit
            new_bytes += np.int64(new) << regions[region, CELL_BITS]
        lane += count
    return new_bytes


@_compiled
def find_poison(pointers: Array, mask: Array, regions: Array, word: Array, found: Array) -> bool:
    """Mark the lanes whose element lies in a word of poison, as wide as `word`'s one element."""
    any_found = False
    for lane in range(len(pointers)):
        if len(mask) == 0 or mask[lane]:
            region = pointers[lane] + (1 << REGION_BITS - 1) >> REGION_BITS
            if 0 < region < len(regions) and regions[region, POISONED]:
                lead = pointers[lane] + regions[region, ADDRESS] & word.itemsize - 1
                address = _address(pointers[lane] - lead, word.itemsize, regions)
                if address and _cell(address, word)[0] == word[0]:
                    found[lane] = any_found = True
    return any_found


@_compiled
def outside_view(pointers: Array, mask: Array, regions: Array, width: int, views: Array) -> Array:
    """The first lane inside its allocation and outside its view, and how many there are.

    A view is its contiguous bytes, then pairs of a stride and a size, the largest stride first.
    """
    first = count = 0
    for lane in range(len(pointers)):
        if (len(mask) == 0 or mask[lane]) and _address(pointers[lane], width, regions):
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


@_compiled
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
            address, count = _run(pointers, mask, lane, end, width, regions)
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
    region, first, end = _shadow_cells(pointers[lane], values.itemsize, regions)
    if role != STORE or end - first != 1 or regions[region, READERS] | regions[region, UPDATERS]:
        return False
    if not regions[region, WRITER]:
        return False
    writer, taken = _cell(regions[region, WRITER] + 4 * first, stamps), 0
    for index in range(count):
        taken |= writer[index]
    if taken:
        return False
    old = _cell(_address(pointers[lane], values.itemsize, regions), values)
    new = _cell(values.ctypes.data + lane * values.itemsize, values)
    for index in range(count):
        writer[index] = stamp if old[index] != new[index] else -stamp
    _copy(old, new, count)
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
        element = _cell(_address(pointers[lane], values.itemsize, regions), values)
        changes, element[0] = element[0] != values[lane], values[lane]
    region, first, end = _shadow_cells(pointers[lane], values.itemsize, regions)
    for cell in range(first, end):
        if regions[region, WRITER]:
            writer = _cell(regions[region, WRITER], stamps)
            other = abs(writer[cell]) if changes else writer[cell] * (role == LOAD)
            if other > 0 and other != stamp:
                rows = _note(found, rows, lane, lanes, other, STORE)
            if role == STORE and (changes or writer[cell] != stamp):
                writer[cell] = stamp if changes else -stamp
        for column, theirs in ((READERS, LOAD), (UPDATERS, UPDATE)):
            if not regions[region, column]:
                continue
            pair = _cell(regions[region, column] + 8 * cell, stamps)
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


@_compiled
def fingerprints(pointers: Array, mask: Array, regions: Array, salts: Array) -> Array:
    """A hash of each program's lanes, equal where their addresses differ by whole sectors."""
    hashes = np.empty(len(pointers) // len(salts), np.int64)
    for program in range(len(hashes)):
        lanes = pointers[program * len(salts) : (program + 1) * len(salts)]
        region = min(max(lanes[0] + (1 << REGION_BITS - 1) >> REGION_BITS, 0), len(regions) - 1)
        total = origin = lanes[0] + regions[region, ADDRESS] & 31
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


@_compiled
def magnitude(values: Array) -> float:
    """A bound on the size of some integers."""
    low = high = values[0]
    for index in range(len(values)):
        low, high = min(low, values[index]), max(high, values[index])
    return max(-float(low), float(high))


@_compiled
def fused_multiply_add(x: Array, y: Array, z: Array) -> Array:
    """NumPy has none."""
    out = np.empty_like(x)
    for lane in range(len(x)):
        out[lane] = _fma(x[lane], y[lane], z[lane])
    return out
