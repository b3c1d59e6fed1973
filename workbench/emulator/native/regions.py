"""Where a pointer leads.

A pointer is `region << REGION_BITS` plus an offset in bytes. `regions` has a row for each region,
with the columns below. An empty mask lets every element through.
"""

from typing import Any

import numba
import numpy as np
from numba.core import cgutils
from numba.extending import intrinsic

from workbench.kernels.cpu.runtime import cached_njit

Array = np.ndarray[Any, Any]

REGION_BITS = 48

# A region's address, and the first and the end offset that may be touched. Its shadows have a cell
# for each 2**CELL_BITS bytes. WRITTEN is the address of its map of written bytes, or 0, and TOUCHED
# that of two bits a cell, for read and written. races.py describes the other columns.
ADDRESS, FIRST, END, CELL_BITS, POISONED, WRITTEN, TOUCHED = range(7)
LINES, BLOCKS, RECORD, WRITER, READERS, UPDATERS, DETAILS = range(7, 14)
LOAD, STORE, UPDATE = range(3)

compiled = cached_njit(error_model="numpy")
inlined = numba.njit(forceinline=True, error_model="numpy", no_cpython_wrapper=True)


@intrinsic
def cell_at(_context: Any, address: Any, like: Any) -> Any:
    """`address` as a pointer to the type `like`, or to an element of the array `like`."""
    pointer = numba.types.CPointer(like.dtype)

    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(address, like), emit


@intrinsic
def start_of(_context: Any, array: Any) -> Any:
    """The address of an array's first element."""

    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        return builder.ptrtoint(data, cgutils.intp_t)

    return numba.int64(array), emit


@intrinsic
def copy_bytes(_context: Any, target: Any, source: Any, count: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        addresses = (builder.inttoptr(each, cgutils.voidptr_t) for each in arguments[:2])
        cgutils.raw_memcpy(builder, *addresses, arguments[2], 1)

    return numba.void(numba.int64, numba.int64, numba.int64), emit


@compiled
def address(array: Array) -> int:
    """It takes a fraction of the time of `array.ctypes.data`."""
    return start_of(array)  # type: ignore[no-any-return]


@compiled
def to_addresses(pointers: Array, regions: Array) -> None:
    """Convert them in place. A pointer into no region is its own address."""
    for index, pointer in enumerate(pointers):
        region = region_of(pointer) if 0 < region_of(pointer) < len(regions) else 0
        pointers[index] = pointer - (region << REGION_BITS) + regions[region, ADDRESS]


@inlined
def region_of(pointer: int) -> int:
    return pointer + (1 << REGION_BITS - 1) >> REGION_BITS


@inlined
def address_of(pointer: int, width: int, regions: Array) -> int:
    """0 if the element is not wholly inside its region, or is misaligned."""
    region = np.uint64(region_of(pointer))
    if region >= np.uint64(len(regions)):
        return 0
    offset = pointer - (np.int64(region) << REGION_BITS)
    address = regions[region, ADDRESS] + offset
    inside = regions[region, FIRST] <= offset <= regions[region, END] - width
    return address if inside and address & width - 1 == 0 else 0


@inlined
def bits_at(address: int, width: int) -> int:
    """The signed integer of `width` bytes that lies there."""
    if width == 4:
        return np.int64(cell_at(address, np.int32)[0])  # type: ignore[return-value]
    if width == 2:
        return np.int64(cell_at(address, np.int16)[0])  # type: ignore[return-value]
    return cell_at(address, np.int64)[0] if width == 8 else np.int64(cell_at(address, np.int8)[0])  # type: ignore[return-value]
