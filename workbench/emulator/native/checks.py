"""What the emulator looks for and counts at each access, beside making it."""

from typing import Any

import numpy as np
from numba.extending import intrinsic

from workbench.emulator.native.regions import (
    ADDRESS,
    CELL_BITS,
    POISONED,
    REGION_BITS,
    TOUCHED,
    WRITTEN,
    Array,
    address_of,
    bits_at,
    cell_at,
    compiled,
    inlined,
    region_of,
)
from workbench.emulator.native.runs import COUNT, INDEX, POINTER, START, STRIDE, place_of
from workbench.lanes.shapes import SECTOR_BYTES
from workbench.poison import word

_POISON = int(word(2)[0])
_LOW_BYTE, _HIGH_BYTE = word(2).view(np.uint8).tolist()


@intrinsic
def _ones_in(_context: Any, bits: Any) -> Any:
    return bits(bits), lambda _context, builder, _signature, arguments: builder.ctpop(*arguments)


@compiled
def touch(runs: Array, regions: Array, width: int, writes: bool) -> int:
    """Note that the elements were read, or written. Returns the bytes for which that is new."""
    new_bytes = run = 0
    while run < len(runs):
        count, stride, abreast = runs[run, COUNT], runs[run, STRIDE], 1
        if runs[run, START]:
            region, byte = place_of(runs, run, regions)
            words, bits = regions[region, TOUCHED] + 8 * writes, regions[region, CELL_BITS]
            if stride == width:
                length, count = count * width, 1
            else:  # The rows of a transposed tile lie side by side.
                while run + abreast < len(runs) and _is_beside(runs, run, abreast, width):
                    abreast += 1
                length = abreast * width
            for step in range(count):
                new_bytes += _set_bits(words, byte + step * stride >> bits, length >> bits) << bits
        run += abreast
    return new_bytes


@inlined
def _is_beside(runs: Array, run: int, later: int, width: int) -> bool:
    other = run + later
    return (  # type: ignore[no-any-return]
        runs[other, POINTER] == runs[run, POINTER] + later * width
        and runs[other, COUNT] == runs[run, COUNT]
        and runs[other, STRIDE] == runs[run, STRIDE]
        and runs[other, START] != 0
    )


@inlined
def _set_bits(words: int, first: int, count: int) -> int:
    """Set bits in every other word of 64, and return how many were clear."""
    new, end = 0, first + count
    while first < end:
        length = min(end - first, 64 - (first & 63))
        chosen = -1 if length == 64 else ~(-1 << length) << (first & 63)
        cell = cell_at(words + 16 * (first >> 6), np.int64)
        new += _ones_in(chosen & ~cell[0])
        cell[0] |= chosen
        first += length
    return new


@compiled
def find_poison(runs: Array, regions: Array, width: int, span: int, found: Array) -> bool:
    """Mark the elements that lie in an unwritten word of `span` bytes, which is at least `width`.

    If `found` is empty, only say whether there is one.
    """
    any_found = False
    for run in range(len(runs)):
        start, count, stride = runs[run, START], runs[run, COUNT], runs[run, STRIDE]
        if not start:
            continue
        region, byte = place_of(runs, run, regions)
        if not regions[region, POISONED] or not _may_hold_poison(start, count, stride, width):
            continue
        written = regions[region, WRITTEN]
        for step in range(count):
            if written and cell_at(written + byte + step * stride, np.uint8)[0]:
                continue
            lead = start + step * stride & span - 1
            address = address_of(runs[run, POINTER] + step * stride - lead, span, regions)
            if address and bits_at(address, span) == _poison_at(address, span):
                if not len(found):
                    return True
                found[runs[run, INDEX] + step] = any_found = True
    return any_found


@inlined
def _may_hold_poison(start: int, count: int, stride: int, width: int) -> bool:
    """A quick look, in vectors where it can be. Poison of any width starts with the same bytes."""
    is_seen = False
    if width == 1:
        for step in range(count):
            value = cell_at(start + step * stride, np.uint8)[0]
            is_seen |= (value == _LOW_BYTE) | (value == _HIGH_BYTE)
    elif stride != width:
        for step in range(count):
            is_seen |= cell_at(start + step * stride, np.int16)[0] == _POISON
    elif width == 2:
        for step in range(count):
            is_seen |= cell_at(start, np.int16)[step] == _POISON
    else:
        for step in range(count * width >> 2):
            is_seen |= cell_at(start, np.int32)[step] == _POISON * 0x10001
    return is_seen


@inlined
def _poison_at(address: int, span: int) -> int:
    if span == 1:
        return np.int64(np.int8(_HIGH_BYTE if address & 1 else _LOW_BYTE))  # type: ignore[return-value]
    return _POISON * 0x1000100010001 >> 64 - 8 * span


@compiled
def mark_written(runs: Array, regions: Array, width: int, value: bool) -> None:
    """Set each element's bytes to `value` in its allocation's map of written bytes."""
    for run in range(len(runs)):
        if not runs[run, START]:
            continue
        region, byte = place_of(runs, run, regions)
        written = regions[region, WRITTEN]
        if written:
            count, stride = runs[run, COUNT], runs[run, STRIDE]
            count, length = (1, count * width) if stride == width else (count, width)
            for step in range(count):
                marks = cell_at(written + byte + step * stride, np.uint8)
                for each in range(length):
                    marks[each] = value


@compiled
def mark_chunks(runs: Array, regions: Array, region: int, size: int, chunks: Array) -> None:
    """Mark the chunks of `size` bytes in which the elements of one region start."""
    for run in range(len(runs)):
        if runs[run, START] and region_of(runs[run, POINTER]) == region:
            byte = place_of(runs, run, regions)[1]
            count, stride = runs[run, COUNT], runs[run, STRIDE]
            for step in range(0, count, max(size // max(abs(stride), 1), 1)):
                chunks[(byte + step * stride) // size] = True
            chunks[(byte + (count - 1) * stride) // size] = True


@compiled
def outside_view(runs: Array, width: int, views: Array) -> tuple[int, int]:
    """The first element inside its allocation and outside its view, and how many there are.

    A view is its contiguous bytes, then pairs of a stride and a size, the largest stride first.
    """
    first = outside = 0
    for run in range(len(runs)):
        region, stride, step = region_of(runs[run, POINTER]), runs[run, STRIDE], 0
        while runs[run, START] and views[region, 0] >= 0 and step < runs[run, COUNT]:
            rest = runs[run, POINTER] + step * stride - (region << REGION_BITS)
            inside, ahead = rest >= 0, runs[run, COUNT] if stride == 0 else 0
            for axis in range(1, views.shape[1], 2):
                if views[region, axis]:
                    position = rest // views[region, axis]
                    inside &= position < views[region, axis + 1]
                    rest -= position * views[region, axis]
                    if stride == views[region, axis]:
                        ahead = views[region, axis + 1] - 1 - position
            if inside and rest + width <= views[region, 0]:
                # So are those that follow it along the same axis, up to that axis's end.
                step += max(ahead, (views[region, 0] - width - rest) // stride if stride > 0 else 0)
            else:
                first, outside = first if outside else runs[run, INDEX] + step, outside + 1
            step += 1
    return first, outside


@compiled
def fingerprints(
    runs: Array, heads: Array, tails: Array, regions: Array, salts: Array, hashes: Array
) -> None:
    """Make a hash of each program's elements, equal where their addresses differ by whole sectors.

    The hash sums each offset times its element's salt. For a run, that takes only the running sums
    of the salts, and of each salt times its index.
    """
    size, run = salts.shape[1] - 1, 0
    for program in range(len(hashes)):
        first = (
            heads[min(program, len(heads) - 1), 0, 0] + tails[min(program, len(tails) - 1), 0, 0]
        )
        region = min(max(region_of(first), 0), len(regions) - 1)
        total = first + regions[region, ADDRESS] & SECTOR_BYTES - 1
        origin = first - total - 1
        while run < len(runs) and runs[run, INDEX] < (program + 1) * size:
            start = runs[run, INDEX] - program * size
            end, stride = start + runs[run, COUNT], runs[run, STRIDE]
            base = runs[run, POINTER] - origin - start * stride
            total += base * (salts[0, end] - salts[0, start])
            total += stride * (salts[1, end] - salts[1, start])
            run += 1
        hashes[program] = total
