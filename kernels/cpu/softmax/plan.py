"""Choose a softmax kernel for a shape and its strides, and cut the work into tasks."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..caches import cache_bytes
from ..runtime.launch import Launch, kernel
from ..simd import BEST_ISA, CACHE_LINE_BYTES, Access, bits_of
from .columns import SCRATCH_BYTES_PER_COLUMN, softmax_columns
from .online import MEASURE, WRITE, softmax_online
from .rows import softmax_rows

_REGISTERS_PER_STEP = 4  # enough independent exponentials to hide a multiply-add's latency
_ELEMENTS_PER_THREAD = 16_384  # less work than this is over before a second thread wakes
_TASKS_PER_THREAD = 2  # so that a core that is held up leaves its share to the others
_WIDEST_SCRATCH_ROW = 1 << 20
_PANEL_COLUMNS = 1024
_AXES = Access("int64")


class Axis(NamedTuple):
    size: int
    x_stride: int
    out_stride: int


_NO_AXIS = Axis(1, 0, 0)


@lru_cache(maxsize=1024)
def plan(
    dtype: str,
    shape: tuple[int, ...],
    x_strides: tuple[int, ...],
    out_strides: tuple[int, ...],
    dim: int,
    vector_bits: int | None,
    zero_masked: bool,
    threads: int,
    online: bool = False,
) -> Launch:
    """The result takes the addresses of x and out."""
    axes = [Axis(*each) for each in zip(shape, x_strides, out_strides, strict=True)]
    along = axes.pop(dim)
    across = _merged(axes)
    elements = math.prod(shape)
    threads = max(1, min(threads, elements // _ELEMENTS_PER_THREAD))
    vector_bits = vector_bits or BEST_ISA.vector_bits
    lanes = vector_bits // bits_of(dtype)
    # A softmax of floats is irrational, 0 or 1/k, and none of those is a tie.
    access = Access(dtype, lanes, any_order=True, never_ties=True, short_nans=True)

    contiguous = along[1:] == (1, 1) and along.size >= lanes
    if not (contiguous or online) and across[0][1:] == (1, 1) and across[0].size >= lanes:
        return _columns(access, along, across, zero_masked, threads)

    registers_per_load = 2 if bits_of(dtype) == 16 and vector_bits == BEST_ISA.vector_bits else 1
    if contiguous:
        access = replace(access, loads=_REGISTERS_PER_STEP // registers_per_load)
    else:
        access = replace(access, lanes=lanes // registers_per_load, gather=True, any_order=False)
    too_few_rows = elements // along.size < threads
    if online or too_few_rows or along.size > _WIDEST_SCRATCH_ROW:
        return _online(access, along, across, zero_masked, threads)
    return _rows(access, along, across, zero_masked, threads)


def _merged(axes: Sequence[Axis]) -> list[Axis]:
    """The axes from fastest to slowest in the output, with those that run on as one joined."""
    merged: list[Axis] = []
    for axis in sorted((axis for axis in axes if axis.size > 1), key=lambda axis: axis.out_stride):
        if merged and axis[1:] == tuple(merged[-1].size * stride for stride in merged[-1][1:]):
            merged[-1] = merged[-1]._replace(size=merged[-1].size * axis.size)
        else:
            merged.append(axis)
    return merged or [_NO_AXIS]


def _table(axes: Sequence[Axis]) -> tuple["array[int]", int]:
    """The axes as `locate` reads them, and how many positions they span."""
    table = array("q", [value for axis in axes or [_NO_AXIS] for value in axis])
    return table, math.prod(axis.size for axis in axes)


def _pieces(threads: int, tasks_so_far: int) -> int:
    """How many pieces to cut each task into, so that every thread has several."""
    return 1 if threads == 1 else math.ceil(threads * _TASKS_PER_THREAD / tasks_so_far)


def _streaming_alignment(access: Access, along: Axis, across: list[Axis], threads: int) -> int:
    """What out's address must be a multiple of to bypass the cache; 0 if that would not pay."""
    alignment = access.lanes * access.itemsize
    footprint = 2 * along.size * math.prod(axis.size for axis in across) * access.itemsize
    pays = footprint > max(cache_bytes(threads).values()) // 2 and alignment >= 16
    long_rows = along.size * access.itemsize >= 4 * CACHE_LINE_BYTES
    whole_lines = all(
        elements * access.itemsize % CACHE_LINE_BYTES == 0
        for elements in (along.size, *(axis.out_stride for axis in across))
    )
    return alignment if pays and long_rows and whole_lines and not access.gather else 0


def _rows(access: Access, along: Axis, across: list[Axis], zero: bool, threads: int) -> Launch:
    rows, (table, outer) = across[0], _table(across[1:])
    rows_per_task = math.ceil(rows.size / _pieces(threads, outer))
    tasks = outer * math.ceil(rows.size / rows_per_task)
    scratch = (along.size + access.lanes) * bits_of(access.compute_dtype) // 8
    arguments = (*along, *rows, rows_per_task, zero)
    alignment = _streaming_alignment(access, along, across, threads)
    cached, streaming = (
        kernel(
            softmax_rows, access, replace(access, stream=stream), _AXES, *[int] * len(arguments)
        ).bind(tasks, threads, scratch, *arguments)
        for stream in (False, True)
    )

    def launch(x: int, out: int) -> None:
        chosen = streaming if alignment and out != x and out % alignment == 0 else cached
        chosen(x, out, table.buffer_info()[0])

    return launch


def _online(access: Access, along: Axis, across: list[Axis], zero: bool, threads: int) -> Launch:
    table, rows = _table(across)
    step = access.lanes * access.loads
    segments = max(1, min(_pieces(threads, rows), along.size // step))
    arguments = (*along, segments, along.size // segments // step * step, zero)
    parameters = (access, access, _AXES, Access("float64"), *[int] * (1 + len(arguments)))
    chosen = kernel(softmax_online, *parameters).bind(rows * segments, threads, 0, *arguments)

    def launch(x: int, out: int) -> None:
        statistics = np.empty((rows * segments, 2))
        addresses = x, out, table.buffer_info()[0], statistics.ctypes.data
        for phases in (MEASURE, WRITE) if segments > 1 else (MEASURE | WRITE,):
            chosen(*addresses, phases)

    return launch


def _columns(access: Access, along: Axis, across: list[Axis], zero: bool, threads: int) -> Launch:
    columns, (table, outer) = across[0].size, _table(across[1:])
    line = CACHE_LINE_BYTES // access.itemsize
    wanted = max(math.ceil(threads / outer), math.ceil(columns / _PANEL_COLUMNS))
    panels = max(1, min(wanted, columns // line))
    panel_width = columns // panels // line * line
    widest = columns - (panels - 1) * panel_width
    scratch = (widest + access.lanes) * SCRATCH_BYTES_PER_COLUMN
    arguments = (*along, columns, panels, panel_width, zero)
    chosen = kernel(softmax_columns, access, access, _AXES, *[int] * len(arguments))
    launch = chosen.bind(outer * panels, threads, scratch, *arguments)
    return lambda x, out: launch(x, out, table.buffer_info()[0])
