"""Operations that make tiles or move their elements. Axis 0 of a value is its programs."""

from functools import partial
from typing import Any

import numpy as np

from workbench.emulator.ir import Operation
from workbench.emulator.ir.values import Array, as_unsigned, common_shape, spread, whole_tile
from workbench.emulator.memory.state import Batch
from workbench.emulator.operations import separably
from workbench.emulator.operations.registry import Run, UnsupportedError, operation
from workbench.emulator.operations.taint_rules import (
    Function,
    Taints,
    Values,
    moved,
    or_clean,
    worst,
)
from workbench.triton_support.specialization import Specialization

_move = partial(operation, taint=moved, keeps_overflow=True)


@operation("tt.make_range")
def _range(op: Operation, _kernel: Specialization) -> Run:
    value = np.arange(op.integer("start"), op.integer("end"), dtype=np.int32)[None]
    return lambda: value


@_move("tt.splat", "tt.unsplat")
def _splat(op: Operation, _kernel: Specialization) -> Run:
    shape = (-1, *[1] * len(op.result_types[0].shape))
    return lambda x: x.reshape(shape)


@_move("tt.broadcast", takes_separable=True)
def _broadcast(_op: Operation, _kernel: Specialization) -> Run:
    return lambda x: x


@_move("tt.expand_dims", separable=separably.expand_dims)
def _expand_dims(op: Operation, _kernel: Specialization) -> Run:
    index = (*[slice(None)] * (op.integer("axis") + 1), None)
    return lambda x: x[index]


@_move("tt.reshape")
def _reshape(op: Operation, _kernel: Specialization) -> Run:
    old, new = op.operand_types[0].shape, op.result_types[0].shape
    return lambda x: whole_tile(x, old).reshape(-1, *new)


@_move("builtin.unrealized_conversion_cast")
def _drop_leading_axes(op: Operation, _kernel: Specialization) -> Run:
    """Triton folds a reshape from [1, M, N] to [M, N] into a descriptor's load.

    Turning the descriptor into pointers leaves this cast where the reshape was.
    """
    if len(op.operands) == len(op.results) == 1:
        (old,), (new,) = op.operand_types, op.result_types
        if old == new._replace(shape=(1,) * (len(old.shape) - len(new.shape)) + new.shape):
            return _reshape(op, _kernel)
    raise UnsupportedError(op.name)


@_move("tt.trans")
def _transpose(op: Operation, _kernel: Specialization) -> Run:
    order = (0, *(axis + 1 for axis in op.integers("order")))
    return lambda x: x.transpose(order)


@_move("tt.join")
def _join(_op: Operation, _kernel: Specialization) -> Run:
    return lambda x, y: np.stack(np.broadcast_arrays(x, y), -1)


@_move("tt.split")
def _split(_op: Operation, _kernel: Specialization) -> Run:
    return lambda x: (x[..., 0], x[..., -1])


def _either(_op: Operation, _function: Function, _values: Values, taints: Taints) -> Any:
    """Any element may end up anywhere."""
    return worst([None if taint is None else taint.max(1, keepdims=True) for taint in taints])


@operation(
    "tt.cat", effect=True, taint=_either, keeps_overflow=True, order_matters=lambda _op: True
)
def _concatenate(op: Operation, _kernel: Specialization) -> Run:
    """Triton makes this operation only for `can_reorder=True`."""

    def run(batch: Batch, x: Array, y: Array) -> Array:
        shape = (max(len(x), len(y)), *op.operand_types[0].shape)
        parts = [spread(x, shape), spread(y, shape)]
        return (
            np.stack(parts, 2).reshape(-1, *op.result_types[0].shape)
            if batch.launch.random
            else np.hstack(parts)
        )

    return run


def _gathered(_op: Operation, gather: Function, values: Values, taints: Taints) -> Any:
    return worst([gather(or_clean(taints[0], values[0]), values[1]), taints[1]])


def _outside_the_tile(
    op: Operation, _kernel: Specialization, _x: Array, index: Array
) -> tuple[Array, str]:
    length = op.operand_types[0].shape[op.integer("axis")]
    return as_unsigned(index) >= length, f"tl.gather has an index outside 0 to {length - 1}"


@operation("tt.gather", taint=_gathered, undefined=_outside_the_tile)
def _gather(op: Operation, _kernel: Specialization) -> Run:
    axis = op.integer("axis") + 1
    # An index past the tile is undefined. It wraps here, so that nothing else is read.
    return lambda x, index: np.take_along_axis(x, index.astype(np.intp) % x.shape[axis], axis)


def _counted(_op: Operation, _function: Function, values: Values, taints: Taints) -> Any:
    taint = or_clean(taints[0], values[0]) * (values[1] if len(values) > 1 else True)
    return worst([taint, *taints[1:]]).max(1, keepdims=True)


@operation("tt.histogram", taint=_counted)
def _histogram(op: Operation, kernel: Specialization) -> Run:
    """Up to Triton 3.7 a warp votes on each value's low bits, so one past the bins wraps round."""
    (bins,), tile = op.result_types[0].shape, op.operand_types[0].shape
    votes = ".ballot" in kernel.compiled.asm["llir"]

    def run(x: Array, mask: Array | None = None) -> Array:
        if votes:
            x = as_unsigned(x).astype(np.uint32) % max(bins, kernel.target.warp_size)
        counted = as_unsigned(x) < bins if mask is None else (as_unsigned(x) < bins) & mask
        shape = (common_shape([x, counted])[0], *tile)
        cells = spread(x, shape) + bins * np.arange(shape[0])[:, None]
        counts = np.bincount(cells[spread(counted, shape)], minlength=shape[0] * bins)
        return counts.reshape(-1, bins).astype(np.int32)

    return run
