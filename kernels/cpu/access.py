"""The emulator's loads, stores and atomics: one element after another, each checked first.

A pointer is `region << REGION_BITS` plus an offset in bytes. `regions` has a row for each region:
its address, and the first and the end offset that may be touched. An empty mask lets every lane
through. A lane that fails the check is left out, and each loop returns how many did.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

Array = np.ndarray[Any, Any]

REGION_BITS = 48
AND, OR, XOR, ADD, FADD, MAX, MIN, UMAX, UMIN, EXCHANGE = range(1, 11)
"""Triton's numbers for the atomics."""


def _compiled(function: Callable[..., Any]) -> Any:
    try:
        return numba.njit(cache=True, error_model="numpy")(function)
    except RuntimeError:  # There is no writable folder for the cache.
        return numba.njit(error_model="numpy")(function)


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
    address = regions[region, 0] + offset
    inside = regions[region, 1] <= offset <= regions[region, 2] - width
    return address if inside and address & width - 1 == 0 else 0


@_compiled
def refused(pointers: Array, width: int, regions: Array) -> Array:
    lanes = np.empty(len(pointers), np.bool_)
    for lane in range(len(pointers)):
        lanes[lane] = _address(pointers[lane], width, regions) == 0
    return lanes


@_compiled
def load(pointers: Array, mask: Array, regions: Array, out: Array) -> int:
    faults = 0
    for lane in range(len(pointers)):
        if len(mask) == 0 or mask[lane]:
            address = _address(pointers[lane], out.itemsize, regions)
            if address:
                out[lane] = _cell(address, out)[0]
            else:
                out[lane] = 0
                faults += 1
    return faults


@_compiled
def store(pointers: Array, mask: Array, regions: Array, values: Array) -> int:
    faults = 0
    for lane in range(len(pointers)):
        if len(mask) == 0 or mask[lane]:
            address = _address(pointers[lane], values.itemsize, regions)
            if address:
                _cell(address, values)[0] = values[lane]
            else:
                faults += 1
    return faults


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
def fused_multiply_add(x: Array, y: Array, z: Array) -> Array:
    """NumPy has none."""
    out = np.empty_like(x)
    for lane in range(len(x)):
        out[lane] = _fma(x[lane], y[lane], z[lane])
    return out
