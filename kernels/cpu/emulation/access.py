"""The emulator's loads, stores and atomics, each checked first.

A lane that leaves its region is left out, and each loop that reads or writes returns how many did.
"""

import numpy as np

from .regions import (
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
    lanes = np.empty(len(pointers), np.bool_)
    for lane in range(len(pointers)):
        lanes[lane] = address_of(pointers[lane], width, regions) == 0
    return lanes


@compiled
def load(pointers: Array, mask: Array, regions: Array, out: Array) -> int:
    faults = lane = 0
    while lane < len(pointers):
        address, count = run_from(pointers, mask, lane, len(pointers), out.itemsize, regions)
        if address:
            copy_cells(
                cell_at(out.ctypes.data + lane * out.itemsize, out), cell_at(address, out), count
            )
        elif len(mask) == 0 or mask[lane]:
            out[lane] = 0
            faults += 1
        lane += count
    return faults


@compiled
def store(pointers: Array, mask: Array, regions: Array, values: Array) -> int:
    faults = lane = 0
    while lane < len(pointers):
        address, count = run_from(pointers, mask, lane, len(pointers), values.itemsize, regions)
        if address:
            source = cell_at(values.ctypes.data + lane * values.itemsize, values)
            copy_cells(cell_at(address, values), source, count)
        elif len(mask) == 0 or mask[lane]:
            faults += 1
        lane += count
    return faults


@compiled
def update_integers(
    pointers: Array, mask: Array, regions: Array, values: Array, old: Array, kind: int
) -> int:
    """UMAX and UMIN need unsigned arrays."""
    faults = 0
    for lane in range(len(pointers)):
        if len(mask) == 0 or mask[lane]:
            address = address_of(pointers[lane], old.itemsize, regions)
            if not address:
                faults += 1
                continue
            cell, value = cell_at(address, old), values[lane]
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


@compiled
def add_floats(pointers: Array, mask: Array, regions: Array, values: Array, old: Array) -> int:
    faults = 0
    for lane in range(len(pointers)):
        if len(mask) == 0 or mask[lane]:
            address = address_of(pointers[lane], old.itemsize, regions)
            if address:
                old[lane] = cell_at(address, old)[0]
                cell_at(address, old)[0] = old[lane] + values[lane]
            else:
                faults += 1
    return faults


@compiled
def compare_and_swap(
    pointers: Array, _mask: Array, regions: Array, expected: Array, values: Array, old: Array
) -> int:
    faults = 0
    for lane in range(len(pointers)):
        address = address_of(pointers[lane], old.itemsize, regions)
        if address:
            old[lane] = cell_at(address, old)[0]
            if old[lane] == expected[lane]:
                cell_at(address, old)[0] = values[lane]
        else:
            faults += 1
    return faults
