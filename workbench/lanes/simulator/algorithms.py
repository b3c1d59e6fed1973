"""Softmax and attention, built from the operations of a tile and nothing else."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.lanes.layouts.constructors import blocked
from workbench.lanes.layouts.layout import Layout
from workbench.lanes.layouts.memory import memory_access
from workbench.lanes.precision import Array, Precision, as_array, broadcast
from workbench.lanes.shapes import MAX_SLOTS, Shape, spell
from workbench.lanes.simulator.kinds import Kind, layout_for
from workbench.lanes.simulator.reduction import Method
from workbench.lanes.simulator.tile import Tile
from workbench.lanes.simulator.trace import Step, Trace

_USUAL_TILE = (16, 16)
_MOST_STRIPS = 4096


@dataclass(frozen=True, eq=False)
class Simulation:
    """What a simulated kernel computed, and every exchange that it took."""

    values: Any
    trace: Trace

    def __repr__(self) -> str:
        return f"Simulated {spell(self.values.shape)} {self.values.dtype}. {self.trace!r}"


def softmax(
    values: Any,
    layout: Layout | None = None,
    *,
    kind: Kind | None = None,
    dtype: object = None,
    reduction: Method | None = None,
) -> Simulation:
    """IREE's three stages over the last axis: maximum; exponential and sum; division.

    `layout` holds whole rows, and each block takes as many as it holds. By default a warp of 32
    lanes has one row.
    """
    array = _rows_of("values", values)
    cols = array.shape[-1]
    if layout is None and kind is None:
        layout = blocked(cols, [1], [32], [1], [0])
    kernel = _Kernel(values, layout_for(kind, layout, (8, cols)), kind, dtype, reduction)
    if kernel.cols != cols:
        raise ValueError(
            f"values has rows of {cols} and layout = {kernel.layout!r} holds rows of "
            f"{kernel.cols}; match them, or use online_softmax to walk along a row."
        )
    tile = kernel.load(kernel.row_blocks(array.reshape(-1, cols)))
    tile.exp_diff(tile.row_max(), masked_below=None)
    tile.scale_div(tile.row_sum())
    return kernel.result([tile], (array.size // cols, cols), array.shape)


def online_softmax(
    values: Any,
    layout: Layout | None = None,
    *,
    kind: Kind | None = None,
    dtype: object = None,
    reduction: Method | None = None,
) -> Simulation:
    """cubek's softmax: one pass along the rows for maximum and sum, a second for the result.

    A row wholly below -60000 counts as masked, and ends as zeros.
    """
    array = _rows_of("values", values)
    kernel = _Kernel(values, layout_for(kind, layout, _USUAL_TILE), kind, dtype, reduction)
    matrix = array.reshape(-1, array.shape[-1])
    strips = kernel.strips(kernel.row_blocks(kernel.precision.round(matrix)), -np.inf)
    running = _RunningSoftmax(kernel.precision)
    for strip in strips:
        running.absorb(kernel.load(strip))
    tiles = [kernel.load(s).exp_diff(running.maximum).scale_div(running.total) for s in strips]
    return kernel.result(tiles, matrix.shape, array.shape)


def attention(
    query: Any,
    key: Any,
    value: Any,
    layout: Layout | None = None,
    *,
    mask: Any = None,
    scale: float | None = None,
    kind: Kind | None = None,
    dtype: object = None,
    reduction: Method | None = None,
) -> Simulation:
    """softmax(scale · query @ keyᵀ) @ value by the online recurrence, one tile of scores a step.

    The operands are [..., M, D], [..., N, D] and [..., N, E]. `mask` is true where a query may
    see a key; a query that sees none gives zeros. `scale` is 1/√D by default.
    """
    q, k, v = _rows_of("query", query), _rows_of("key", key), _rows_of("value", value)
    if not (2 <= q.ndim == k.ndim and k.shape[:-1] == v.shape[:-1]) or (
        (*q.shape[:-2], q.shape[-1]) != (*k.shape[:-2], k.shape[-1])
    ):
        raise ValueError(
            f"query, key and value have shapes {q.shape}, {k.shape} and {v.shape}; "
            "pass [..., M, D], [..., N, D] and [..., N, E] with the same leading axes."
        )
    keep = as_array("mask", True if mask is None else mask)
    if keep.dtype != bool:
        raise TypeError(f"mask has dtype {keep.dtype}; pass booleans, true where a key is seen.")
    keep = broadcast("mask", keep, (*q.shape[:-1], k.shape[-2]))
    factor = broadcast("scale", 1 / math.sqrt(q.shape[-1]) if scale is None else scale, ())
    _check_limit("query @ keyᵀ", keep.size)
    tiling = layout_for(kind, layout, _USUAL_TILE)
    matrix_tiling = tiling.reshape((tiling.size // tiling.shape[-1], tiling.shape[-1]))
    kernel = _Kernel(query, matrix_tiling, kind, dtype, reduction)
    rounded = kernel.precision.round

    # The new axis is the one along which the blocks of queries lie.
    queries = kernel.row_blocks(rounded(q))
    keys = kernel.strips(rounded(k).mT[..., None, :, :], 0)
    values = [strip.mT for strip in kernel.strips(rounded(v).mT[..., None, :, :], 0)]
    zeros = np.zeros((*queries.shape[:-1], kernel.cols))
    # The output is as many tiles as its width needs, so it shares the rows of the scores.
    outputs = [kernel.tile(zeros) for _ in range(0, v.shape[-1], kernel.cols)]
    running = _RunningSoftmax(kernel.precision)
    masks = kernel.strips(kernel.row_blocks(keep), False)
    for key_strip, value_strip, seen in zip(keys, values, masks, strict=True):
        scores = kernel.tile(zeros).add_product(queries, key_strip)
        scores.rowwise_scale(factor).mask(seen)
        decay = running.absorb(scores)
        for output, columns in zip(outputs, kernel.strips(value_strip, 0), strict=True):
            output.scale_mul(decay).add_product(scores, columns)
    shape = (*q.shape[:-1], v.shape[-1])
    return kernel.result([output.scale_div(running.total) for output in outputs], shape, shape)


class _RunningSoftmax:
    """Each row's maximum so far, and its sum of exponentials relative to that maximum."""

    def __init__(self, precision: Precision) -> None:
        self._apply = precision.apply
        self.maximum, self.total = precision.round(precision.lowest), precision.round(0)

    def absorb(self, scores: Tile) -> Array:
        """Turn `scores` into weights; return the factor by which earlier weights shrink."""
        maximum = scores.row_max(self.maximum)
        decay = self._apply(np.exp, self._apply(np.subtract, self.maximum, maximum))
        kept = self._apply(np.multiply, decay, self.total)
        self.maximum = maximum
        self.total = self._apply(np.add, kept, scores.exp_diff(maximum).row_sum())
        return decay


class _Kernel:
    """Cuts arrays into the tiles of one layout, all of which write to one trace."""

    def __init__(
        self, like: Any, layout: Layout, kind: Kind | None, dtype: object, reduction: Method | None
    ) -> None:
        self.precision = Precision.of(like, dtype)
        if not self.precision.is_float:
            raise TypeError(f"A softmax of {self.precision.name} is undefined; pass dtype='f32'.")
        self.layout, self.cols = layout, layout.shape[-1]
        self._rows = layout.size // self.cols
        self._access = memory_access(layout, self.precision.name)
        self._kind, self._reduction, self._trace = kind, reduction, Trace()

    def row_blocks(self, matrix: Array) -> Array:
        """[..., M, N] as [..., blocks, rows, N]; the last block is filled up with zeros."""
        padded = _pad(matrix.mT, self._rows, 0).mT
        return padded.reshape(*matrix.shape[:-2], -1, self._rows, matrix.shape[-1])

    def strips(self, array: Array, fill: float) -> list[Array]:
        """The last axis in pieces as wide as a tile; the last piece is filled up with `fill`."""
        if array.shape[-1] > _MOST_STRIPS * self.cols:
            raise ValueError(
                f"A row of {array.shape[-1]:,} is past the simulator's limit of {_MOST_STRIPS:,} "
                f"tiles of {self.cols}; pass a wider layout."
            )
        padded = _pad(array, self.cols, fill)
        return np.split(padded, padded.shape[-1] // self.cols, axis=-1)

    def tile(self, blocks: Array) -> Tile:
        return Tile(
            blocks.reshape(*blocks.shape[:-2], *self.layout.shape),
            self.layout,
            kind=self._kind,
            dtype=self.precision.name,
            reduction=self._reduction,
            trace=self._trace,
        )

    def load(self, blocks: Array) -> Tile:
        """A tile from global memory. Each block's is counted as whole, dense and aligned."""
        access, count = self._access, len(blocks)
        self._trace.steps.append(Step("load", access.loads * count, None, access.sectors * count))
        return self.tile(blocks)

    def result(self, tiles: list[Tile], matrix_shape: Shape, shape: Shape) -> Simulation:
        """The tiles side by side, without their padding."""
        joined = np.concatenate([tile.values for tile in tiles], axis=-1)
        *batch, rows, cols = matrix_shape
        matrix = joined.reshape(*batch, -1, joined.shape[-1])[..., :rows, :cols]
        return Simulation(self.precision.export(matrix.reshape(shape)), self._trace)


def _rows_of(name: str, values: Any) -> Array:
    if (array := as_array(name, values)).ndim == 0 or array.size == 0:
        raise ValueError(f"{name} has shape {array.shape}; pass at least one row with values.")
    _check_limit(name, array.size)
    return array


def _check_limit(name: str, size: int) -> None:
    if size > MAX_SLOTS:
        raise ValueError(
            f"{name} has {size:,} elements, past the simulator's limit of {MAX_SLOTS:,}; "
            "pass fewer rows."
        )


def _pad(array: Array, multiple: int, fill: float) -> Array:
    widths = [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % multiple)]
    return np.pad(array, widths, constant_values=fill)
