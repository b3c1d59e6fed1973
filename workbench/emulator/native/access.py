"""The emulator's loads, stores and atomics, each checked first.

An element that leaves its region is left out, and each loop returns how many did.
"""

from typing import Any

import numba
import numpy as np

from workbench.emulator.native.regions import (
    Array,
    address_of,
    cell_at,
    compiled,
    copy_cells,
    run_from,
)

AND, OR, XOR, ADD, FADD, MAX, MIN, UMAX, UMIN, EXCHANGE = range(1, 11)
"""Triton's numbers for the atomics."""


@compiled
def refused(pointers: Array, width: int, regions: Array) -> Array:
    elements = np.empty(len(pointers), np.bool_)
    for index in range(len(pointers)):
        elements[index] = address_of(pointers[index], width, regions) == 0
    return elements


@compiled
def load(pointers: Array, mask: Array, regions: Array, out: Array) -> int:
    faults = index = 0
    while index < len(pointers):
        address, count = run_from(pointers, mask, index, len(pointers), out.itemsize, regions)
        if address:
            copy_cells(
                cell_at(out.ctypes.data + index * out.itemsize, out), cell_at(address, out), count
            )
        elif len(mask) == 0 or mask[index]:
            out[index] = 0
            faults += 1
        index += count
    return faults


@compiled
def store(pointers: Array, mask: Array, regions: Array, values: Array) -> int:
    faults = index = 0
    while index < len(pointers):
        address, count = run_from(pointers, mask, index, len(pointers), values.itemsize, regions)
        if address:
            source = cell_at(values.ctypes.data + index * values.itemsize, values)
            copy_cells(cell_at(address, values), source, count)
        elif len(mask) == 0 or mask[index]:
            faults += 1
        index += count
    return faults


@compiled
def update_integers(
    pointers: Array, mask: Array, regions: Array, values: Array, old: Array, kind: int
) -> int:
    """UMAX and UMIN need unsigned arrays."""
    faults = 0
    for index in range(len(pointers)):
        if len(mask) == 0 or mask[index]:
            address = address_of(pointers[index], old.itemsize, regions)
            if not address:
                faults += 1
                continue
            cell, value = cell_at(address, old), values[index]
            old[index] = before = cell[0]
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


@numba.njit(forceinline=True)
def _flushed(x: Any, least: float) -> Any:
    return x * np.float32(0) if abs(x) < least else x


@compiled
def add_floats(
    pointers: Array, mask: Array, regions: Array, values: Array, old: Array, least: float
) -> int:
    """An operand or a sum that is smaller than `least` becomes 0."""
    faults = 0
    for index in range(len(pointers)):
        if len(mask) == 0 or mask[index]:
            address = address_of(pointers[index], old.itemsize, regions)
            if address:
                old[index] = cell_at(address, old)[0]
                total = _flushed(old[index], least) + _flushed(values[index], least)
                cell_at(address, old)[0] = _flushed(total, least)
            else:
                faults += 1
    return faults


@compiled
def compare_and_swap(
    pointers: Array, mask: Array, regions: Array, expected: Array, values: Array, old: Array
) -> int:
    faults = 0
    for index in range(len(pointers)):
        if len(mask) and not mask[index]:
            continue
        address = address_of(pointers[index], old.itemsize, regions)
        if address:
            old[index] = cell_at(address, old)[0]
            if old[index] == expected[index]:
                cell_at(address, old)[0] = values[index]
        else:
            faults += 1
    return faults
