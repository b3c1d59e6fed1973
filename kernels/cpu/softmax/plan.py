"""Choose a softmax kernel for a shape and its strides, and cut the work into tasks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..caches import cache_bytes
from ..runtime import Launch, UnaryLaunch, Workspace, kernel
from ..simd import CACHE_LINE_BYTES, Access, bits_of
from . import short_rows
from .backward import softmax_backward
from .columns import scratch_sizes, softmax_columns
from .common import PREFETCH_AHEAD
from .config import SoftmaxConfig
from .online import REDUCE, WRITE, softmax_online
from .rows import slot_elements, softmax_rows

_AXES = Access("int64")


class Axis(NamedTuple):
    size: int
    x_stride: int
    out_stride: int

    @property
    def is_contiguous(self) -> bool:
        return self.x_stride == self.out_stride == 1


_NO_AXIS = Axis(1, 0, 0)


class _Problem(NamedTuple):
    along: Axis
    """The softmax's own axis."""
    across: list[Axis]
    """The others, fastest first."""
    zero_masked: bool
    threads: int
    config: SoftmaxConfig

    @property
    def rows(self) -> int:
        return math.prod(axis.size for axis in self.across)

    def pieces(self, tasks: int) -> int:
        """How many pieces to cut each of `tasks` into, so that every thread has several."""
        wanted = self.threads * self.config.tasks_per_thread
        return 1 if self.threads == 1 else math.ceil(wanted / tasks)


def plan(
    dtype: str,
    shape: Sequence[int],
    x_strides: Sequence[int],
    out_strides: Sequence[int],
    dim: int,
    zero_masked: bool,
    threads: int,
    config: SoftmaxConfig,
) -> UnaryLaunch:
    axes = [Axis(*each) for each in zip(shape, x_strides, out_strides, strict=True)]
    along = axes.pop(dim)
    threads = _useful_threads(math.prod(shape), threads, config)
    problem = _Problem(along, _merged(axes), zero_masked, threads, config)
    vector_bits = config.vector_bits or config.isa.vector_bits
    lanes = vector_bits // bits_of(dtype)
    if not lanes:
        raise ValueError(f"vector_bits = {vector_bits} holds no {dtype}; use a wider load.")
    isa = config.isa.for_access(dtype)
    # A softmax of floats is irrational, 0 or 1/k, and none of those is a tie.
    access = Access(dtype, lanes, any_order=True, never_ties=True, short_nans=True, isa=isa)

    algorithm = _algorithm(problem, lanes)
    if algorithm == "columns":
        return _columns(access, problem)
    is_widest = vector_bits == config.isa.vector_bits
    if algorithm == "rows" and is_widest and along.is_contiguous and along.size <= config.short_row:
        return _short_rows(access, problem)
    # A full register of 16-bit floats becomes two of float32.
    registers_per_load = 2 if bits_of(dtype) == 16 and is_widest else 1
    if _fills_a_register(along, lanes):
        access = replace(access, loads=max(1, config.registers_per_step // registers_per_load))
    else:
        access = replace(access, lanes=lanes // registers_per_load, gather=True, any_order=False)
    return _online(access, problem) if algorithm == "online" else _rows(access, problem)


def plan_backward(dtype: str, rows: int, width: int, threads: int, config: SoftmaxConfig) -> Launch:
    """The launch takes the contiguous tensors `y`, `g` and `out`."""
    threads = _useful_threads(rows * width, threads, config)
    problem = _Problem(Axis(width, 1, 1), [Axis(rows, width, width)], False, threads, config)
    lanes, isa = config.isa.vector_bits // bits_of(dtype), config.isa.for_access(dtype)
    loads = max(1, config.registers_per_step // (2 if bits_of(dtype) == 16 else 1))
    access = Access(dtype, lanes, loads, any_order=True, isa=isa)
    rows_per_task = math.ceil(rows / problem.pieces(1))

    def storing(out: Access) -> Launch:
        return kernel(softmax_backward, y=access, g=access, out=out).bind(
            tasks=math.ceil(rows / rows_per_task),
            threads=threads,
            width=width,
            rows=rows,
            rows_per_task=rows_per_task,
        )

    cached, alignment = storing(access), _streaming_alignment(access, problem)
    if not alignment:
        return cached
    streaming = storing(replace(access, stream=True))
    return lambda y, g, out: (cached if out.data_ptr() % alignment else streaming)(
        y=y, g=g, out=out
    )


def _useful_threads(elements: int, threads: int, config: SoftmaxConfig) -> int:
    return max(1, min(threads, elements // config.elements_per_thread))


def _algorithm(problem: _Problem, lanes: int) -> str:
    config, has_columns = problem.config, _fills_a_register(problem.across[0], lanes)
    if config.algorithm == "columns" and not has_columns:
        raise ValueError(f"algorithm = 'columns' needs {lanes} contiguous columns; use 'auto'.")
    if config.algorithm != "auto":
        return config.algorithm
    if has_columns and not _fills_a_register(problem.along, lanes):
        return "columns"
    too_few_rows = problem.rows < problem.threads
    return "online" if too_few_rows or problem.along.size > config.max_scratch_row else "rows"


def _fills_a_register(axis: Axis, lanes: int) -> bool:
    return axis.is_contiguous and axis.size >= lanes


def _merged(axes: Sequence[Axis]) -> list[Axis]:
    """The axes from fastest to slowest in the output, with those that run on as one joined."""
    merged: list[Axis] = []
    for axis in sorted((axis for axis in axes if axis.size > 1), key=lambda axis: axis.out_stride):
        if merged and axis[1:] == tuple(merged[-1].size * stride for stride in merged[-1][1:]):
            merged[-1] = merged[-1]._replace(size=merged[-1].size * axis.size)
        else:
            merged.append(axis)
    return merged or [_NO_AXIS]


def _table(axes: Sequence[Axis]) -> tuple[np.ndarray, int]:
    """The axes as `offsets_of` reads them, and how many positions they span."""
    return np.array(axes or [_NO_AXIS], np.int64), math.prod(axis.size for axis in axes)


def _streaming_alignment(access: Access, problem: _Problem) -> int:
    """What out's address must be a multiple of to bypass the cache; 0 if that would not pay."""
    alignment, row_bytes = access.lanes * access.itemsize, problem.along.size * access.itemsize
    if access.gather or alignment < 16 or row_bytes < 4 * CACHE_LINE_BYTES:
        return 0
    pays = 2 * row_bytes * problem.rows > max(cache_bytes(problem.threads).values()) // 2
    strides = [axis.out_stride * access.itemsize for axis in problem.across]
    whole_lines = all(nbytes % CACHE_LINE_BYTES == 0 for nbytes in (row_bytes, *strides))
    return alignment if pays and whole_lines else 0


def _by_rows(problem: _Problem) -> dict[str, Any]:
    """What both kernels that take whole rows are bound to."""
    rows, (table, outer) = problem.across[0], _table(problem.across[1:])
    rows_per_task = math.ceil(rows.size / problem.pieces(outer))
    return {
        "tasks": outer * math.ceil(rows.size / rows_per_task),
        "threads": problem.threads,
        "outer_axes": table,
        "width": problem.along.size,
        "rows": rows.size,
        "x_row_stride": rows.x_stride,
        "out_row_stride": rows.out_stride,
        "rows_per_task": rows_per_task,
        "zero_masked": problem.zero_masked,
    }


def _short_rows(access: Access, problem: _Problem) -> UnaryLaunch:
    """A row that fills no register takes narrower loads. Each width is one more kernel."""
    width, one_register = problem.along.size, access.lanes // (2 if access.itemsize == 2 else 1)
    lanes = max(lanes for lanes in (1, min(4, one_register), one_register) if lanes <= width)
    access = replace(access, lanes=lanes, loads=problem.config.registers_per_step, any_order=False)
    sizes = short_rows.scratch_sizes(short_rows.BLOCK_STEPS * access.loads, width + -width % lanes)

    def storing(out: Access) -> UnaryLaunch:
        chosen = kernel(short_rows.softmax_short_rows, x=access, out=out, outer_axes=_AXES)
        return chosen.bind_unary(scratch_bytes=sum(sizes), **_by_rows(problem))

    return _streaming_where_it_pays(storing, access, problem)


def _rows(access: Access, problem: _Problem) -> UnaryLaunch:
    along, slot = problem.along, slot_elements(problem.along.size, access)
    lag = 2 if along.size <= problem.config.max_lagging_row else 1
    # The careful pass has read its row already, so it fetches a later one.
    rows_ahead = math.ceil(PREFETCH_AHEAD / along.size) * problem.across[0].x_stride

    def storing(out: Access) -> UnaryLaunch:
        return kernel(softmax_rows, x=access, out=out, outer_axes=_AXES).bind_unary(
            scratch_bytes=lag * slot * bits_of(access.compute_dtype) // 8,
            x_stride=along.x_stride,
            out_stride=along.out_stride,
            lag=lag,
            slot=slot,
            quick_ahead=PREFETCH_AHEAD if along.size > PREFETCH_AHEAD else rows_ahead,
            careful_ahead=rows_ahead,
            **_by_rows(problem),
        )

    return _streaming_where_it_pays(storing, access, problem)


def _streaming_where_it_pays(
    storing: Callable[[Access], UnaryLaunch], access: Access, problem: _Problem
) -> UnaryLaunch:
    cached, alignment = storing(access), _streaming_alignment(access, problem)
    if not alignment:
        return cached
    streaming = storing(replace(access, stream=True))
    return lambda x, out: (cached if x == out or out % alignment else streaming)(x, out)


def _online(access: Access, problem: _Problem) -> UnaryLaunch:
    along, (table, rows) = problem.along, _table(problem.across)
    step = access.lanes * access.loads
    segments = max(1, min(problem.pieces(rows), along.size // step))
    workspace = Workspace(statistics=rows * segments * 2 * 8)
    chosen = kernel(
        softmax_online, x=access, out=access, row_axes=_AXES, statistics=Access("float64")
    )
    run = chosen.bind(
        tasks=rows * segments,
        threads=problem.threads,
        row_axes=table,
        statistics=workspace["statistics"],
        row_width=along.size,
        x_stride=along.x_stride,
        out_stride=along.out_stride,
        segments=segments,
        segment_width=along.size // segments // step * step,
        zero_masked=problem.zero_masked,
    )

    def launch(x: int, out: int) -> None:
        memory = workspace.allocate()
        for phases in (REDUCE, WRITE) if segments > 1 else (REDUCE | WRITE,):
            run(x=x, out=out, workspace=memory, phases=phases)

    return launch


def _columns(access: Access, problem: _Problem) -> UnaryLaunch:
    along, columns = problem.along, problem.across[0].size
    table, outer = _table(problem.across[1:])
    line = CACHE_LINE_BYTES // access.itemsize
    wanted = math.ceil(max(problem.threads / outer, columns / problem.config.panel_columns))
    panels = max(1, min(wanted, columns // line))
    panel_width = columns // panels // line * line
    widest = columns - (panels - 1) * panel_width
    return kernel(softmax_columns, x=access, out=access, outer_axes=_AXES).bind_unary(
        tasks=outer * panels,
        threads=problem.threads,
        scratch_bytes=sum(scratch_sizes(widest + access.lanes)),
        outer_axes=table,
        height=along.size,
        x_stride=along.x_stride,
        out_stride=along.out_stride,
        columns=columns,
        panels=panels,
        panel_width=panel_width,
        zero_masked=problem.zero_masked,
    )
