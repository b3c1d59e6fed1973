"""Where a pointer leads.

A pointer is `region << REGION_BITS` plus an offset in bytes. `regions` has a row for each region,
with the columns below. An empty mask lets every element through.
"""

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from workbench.kernels.cpu.runtime import cached_njit

Array = np.ndarray[Any, Any]

REGION_BITS = 48

# A region's address, and the first and the end offset that may be touched. WRITTEN is the address
# of its map of written bytes, and the next four of its shadows, or 0. A shadow has a cell for each
# 2**CELL_BITS bytes. DETAILS is the distance from an epoch to its detail, or 0.
ADDRESS, FIRST, END, CELL_BITS, POISONED, WRITTEN = range(6)
TOUCHED, WRITER, READERS, UPDATERS, DETAILS = range(6, 11)
LOAD, STORE, UPDATE = range(3)
_STRIDE = 32  # Elements that are compared at once, in vectors.

compiled = cached_njit(error_model="numpy")


@intrinsic
def cell_at(_context: Any, address: Any, like: Any) -> Any:
    """`address` as a pointer to an element of the array `like`."""
    pointer = numba.types.CPointer(like.dtype)

    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(address, like), emit


@numba.njit(forceinline=True)
def address_of(pointer: int, width: int, regions: Array) -> int:
    """0 if the element is not wholly inside its region, or is misaligned."""
    region = np.uint64(pointer + (1 << REGION_BITS - 1) >> REGION_BITS)
    if region >= np.uint64(len(regions)):
        return 0
    offset = pointer - (np.int64(region) << REGION_BITS)
    address = regions[region, ADDRESS] + offset
    inside = regions[region, FIRST] <= offset <= regions[region, END] - width
    return address if inside and address & width - 1 == 0 else 0


@numba.njit(forceinline=True)
def run_from(
    pointers: Array, mask: Array, index: int, end: int, width: int, regions: Array
) -> tuple[int, int]:
    """The address of element `index`, and the length of the contiguous run that it starts.

    An element that is masked or refused has the address 0, and stands alone.
    """
    first = pointers[index]
    address = address_of(first, width, regions) if len(mask) == 0 or mask[index] else 0
    if address == 0 or index + 1 == end or pointers[index + 1] != first + width:
        return address, 1
    region = first + (1 << REGION_BITS - 1) >> REGION_BITS
    room = regions[region, ADDRESS] + regions[region, END] - address
    most, count = min(end - index, room // width), 0
    while count + _STRIDE <= most:
        start, gaps = np.uint64(index + count), 0
        for step in range(_STRIDE):
            gaps |= pointers[start + np.uint64(step)] ^ first + (count + step) * width
        if len(mask):
            for step in range(_STRIDE):
                gaps |= not mask[start + np.uint64(step)]
        if gaps:
            break
        count += _STRIDE
    while count < most and pointers[index + count] == first + count * width:
        if len(mask) and not mask[index + count]:
            break
        count += 1
    return address, count


@numba.njit(forceinline=True)
def shadow_cells(pointer: int, width: int, regions: Array) -> tuple[int, int, int]:
    """The region of an element that lies inside it, its first cell, and the cell after its last."""
    region = pointer + (1 << REGION_BITS - 1) >> REGION_BITS
    byte, bits = (
        pointer - (region << REGION_BITS) - regions[region, FIRST],
        regions[region, CELL_BITS],
    )
    return region, byte >> bits, (byte >> bits) + (width >> bits)


@numba.njit(forceinline=True)
def copy_cells(target: Any, source: Any, count: int) -> None:
    for index in range(count):
        target[index] = source[index]
