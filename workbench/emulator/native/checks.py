"""What the emulator looks for and counts at each access, beside making it."""

import numpy as np

from workbench.emulator.native.regions import (
    ADDRESS,
    CELL_BITS,
    FIRST,
    POISONED,
    REGION_BITS,
    TOUCHED,
    WRITTEN,
    Array,
    address_of,
    cell_at,
    compiled,
    run_from,
    shadow_cells,
)
from workbench.lanes.shapes import SECTOR_BYTES


@compiled
def touch(pointers: Array, mask: Array, regions: Array, width: int, kinds: Array) -> int:
    """Set the bit `kinds[0]` on each element, and return the bytes that did not have it."""
    new_bytes, index, bit = 0, 0, kinds[0]
    while index < len(pointers):
        address, count = run_from(pointers, mask, index, len(pointers), width, regions)
        if address:
            region, first, end = shadow_cells(pointers[index], width, regions)
            marks, new = cell_at(regions[region, TOUCHED] + first, kinds), np.int32(0)
            for cell in range((end - first) * count):
                new += np.int32(marks[cell] & bit == 0)
                marks[cell] |= bit
            new_bytes += np.int64(new) << regions[region, CELL_BITS]
        index += count
    return new_bytes


@compiled
def find_poison(pointers: Array, mask: Array, regions: Array, words: Array, found: Array) -> bool:
    """Mark the elements that lie in an unwritten word. `words` is the pattern, at that width."""
    any_found, width = False, words.itemsize
    for index in range(len(pointers)):
        if len(mask) == 0 or mask[index]:
            region = pointers[index] + (1 << REGION_BITS - 1) >> REGION_BITS
            if 0 < region < len(regions) and regions[region, POISONED]:
                lead = pointers[index] + regions[region, ADDRESS] & width - 1
                address = address_of(pointers[index] - lead, width, regions)
                if address and cell_at(address, words)[0] == words[address & len(words) - 1]:
                    byte = address + lead - regions[region, ADDRESS] - regions[region, FIRST]
                    written = regions[region, WRITTEN]
                    if not (written and cell_at(written + byte, found.view(np.uint8))[0]):
                        found[index] = any_found = True
    return any_found


@compiled
def mark_written(pointers: Array, mask: Array, regions: Array, width: int, value: Array) -> None:
    """Set each element's bytes to `value[0]` in its allocation's map of written bytes."""
    index = 0
    while index < len(pointers):
        address, count = run_from(pointers, mask, index, len(pointers), width, regions)
        region = pointers[index] + (1 << REGION_BITS - 1) >> REGION_BITS
        if address and regions[region, WRITTEN]:
            byte = address - regions[region, ADDRESS] - regions[region, FIRST]
            marks = cell_at(regions[region, WRITTEN] + byte, value)
            for step in range(count * width):
                marks[step] = value[0]
        index += count


@compiled
def outside_view(pointers: Array, mask: Array, regions: Array, width: int, views: Array) -> Array:
    """The first element inside its allocation and outside its view, and how many there are.

    A view is its contiguous bytes, then pairs of a stride and a size, the largest stride first.
    """
    first = count = 0
    for index in range(len(pointers)):
        if (len(mask) == 0 or mask[index]) and address_of(pointers[index], width, regions):
            region = pointers[index] + (1 << REGION_BITS - 1) >> REGION_BITS
            rest = pointers[index] - (region << REGION_BITS)
            inside = rest >= 0
            for axis in range(1, views.shape[1], 2):
                if views[region, axis]:
                    inside &= rest // views[region, axis] < views[region, axis + 1]
                    rest %= views[region, axis]
            if views[region, 0] >= 0 and not (inside and rest + width <= views[region, 0]):
                first, count = first if count else index, count + 1
    return np.array([first, count])


@compiled
def fingerprints(pointers: Array, mask: Array, regions: Array, salts: Array) -> Array:
    """A hash of each program's elements, equal where their addresses differ by whole sectors."""
    hashes = np.empty(len(pointers) // len(salts), np.int64)
    for program in range(len(hashes)):
        elements = pointers[program * len(salts) : (program + 1) * len(salts)]
        region = min(max(elements[0] + (1 << REGION_BITS - 1) >> REGION_BITS, 0), len(regions) - 1)
        total = origin = elements[0] + regions[region, ADDRESS] & SECTOR_BYTES - 1
        origin = elements[0] - origin - 1
        if len(mask) == 0:
            for index in range(len(salts)):
                total += (elements[index] - origin) * salts[index]
        else:
            active = mask[program * len(salts) : (program + 1) * len(salts)]
            for index in range(len(salts)):
                total += (elements[index] - origin) * active[index] * salts[index]
        hashes[program] = total
    return hashes
