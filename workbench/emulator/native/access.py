"""The emulator's loads and stores, a run at a time, and its atomics, an element at a time.

An element that leaves its region is left out.
"""

from typing import Any

import numba
import numpy as np

from workbench.emulator.native.regions import (
    Array,
    address_of,
    cell_at,
    compiled,
    copy_bytes,
    inlined,
    start_of,
)
from workbench.emulator.native.runs import COUNT, INDEX, START, STRIDE

AND, OR, XOR, ADD, FADD, MAX, MIN, UMAX, UMIN, EXCHANGE = range(1, 11)
"""Triton's numbers for the atomics."""


@compiled
def load(runs: Array, width: int, out: Array) -> None:
    """`out` is bytes. An element that was refused gives 0."""
    for run in range(len(runs)):
        at = runs[run, INDEX] * width
        address = runs[run, START]
        if address:
            copy(start_of(out) + at, width, address, runs[run, STRIDE], runs[run, COUNT], width)
        else:
            out[at : at + width] = 0


@compiled
def store(runs: Array, width: int, values: Array) -> None:
    """`values` is bytes."""
    for run in range(len(runs)):
        address = runs[run, START]
        if address:
            source = start_of(values) + runs[run, INDEX] * width
            copy(address, runs[run, STRIDE], source, width, runs[run, COUNT], width)


@numba.njit(no_cpython_wrapper=True)
def copy(target: int, its_stride: int, source: int, stride: int, count: int, width: int) -> None:
    if its_stride == stride == width:
        copy_bytes(target, source, count * width)
    elif width == 4:
        _copy_each(target, its_stride, source, stride, count, np.int32)
    elif width == 2:
        _copy_each(target, its_stride, source, stride, count, np.int16)
    elif width == 8:
        _copy_each(target, its_stride, source, stride, count, np.int64)
    else:
        _copy_each(target, its_stride, source, stride, count, np.int8)


@inlined
def _copy_each(
    target: int, its_stride: int, source: int, stride: int, count: int, kind: Any
) -> None:
    for step in range(count):
        cell_at(target + step * its_stride, kind)[0] = cell_at(source + step * stride, kind)[0]


@compiled
def update_integers(
    pointers: Array, mask: Array, regions: Array, values: Array, old: Array, kind: int
) -> None:
    """UMAX and UMIN need unsigned arrays."""
    for index in range(len(pointers)):
        if len(mask) == 0 or mask[index]:
            address = address_of(pointers[index], old.itemsize, regions)
            if not address:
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


@inlined
def _flushed(x: Any, least: float) -> Any:
    return x * np.float32(0) if abs(x) < least else x


@compiled
def add_floats(
    pointers: Array, mask: Array, regions: Array, values: Array, old: Array, least: float
) -> None:
    """An operand or a sum that is smaller than `least` becomes 0."""
    for index in range(len(pointers)):
        if len(mask) == 0 or mask[index]:
            address = address_of(pointers[index], old.itemsize, regions)
            if address:
                old[index] = cell_at(address, old)[0]
                total = _flushed(old[index], least) + _flushed(values[index], least)
                cell_at(address, old)[0] = _flushed(total, least)


@compiled
def compare_and_swap(
    pointers: Array, mask: Array, regions: Array, expected: Array, values: Array, old: Array
) -> None:
    for index in range(len(pointers)):
        if len(mask) and not mask[index]:
            continue
        address = address_of(pointers[index], old.itemsize, regions)
        if address:
            old[index] = cell_at(address, old)[0]
            if old[index] == expected[index]:
                cell_at(address, old)[0] = values[index]
