"""A tile of values in the registers of a simulated block, with attention's row-wise operations."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from workbench.arguments import require_choice
from workbench.lanes.drawing.subjects import Stage
from workbench.lanes.layouts.layout import Layout
from workbench.lanes.layouts.rows import row_map
from workbench.lanes.precision import Array, Precision, as_array, broadcast
from workbench.lanes.shapes import MAX_SLOTS, PADDING, Shape, spell
from workbench.lanes.simulator.block import Block, SharedMemory, mark_simulated
from workbench.lanes.simulator.kinds import Kind, layout_for, opaque_layout
from workbench.lanes.simulator.reduction import METHODS, Method, Reducer
from workbench.lanes.simulator.trace import Step, Trace

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MASKED_BELOW = -60000.0
"""cubek takes a row whose maximum lies below this for fully masked."""
EMPTY_BELOW = 1e-4
"""cubek takes a row whose sum lies below this for fully masked."""


class Tile:
    """`values` dealt out by `layout`. A row runs along the last axis.

    Axes in front of the layout's are a batch: one block each. Every operation rounds to `dtype`
    (by default that of `values`); those that change the tile do so in place and return it.
    Results are torch tensors if `values` is one, and otherwise NumPy arrays.

    `kind` is one of cubek's tiles, with its usual layout unless one is given. `reduction` is
    "xor" (offsets ascending; the default without a kind), "xor_descending" or "down" (cubek's).
    `barrier_before_reuse=False` leaves out the barrier between two reductions across warps.
    """

    def __init__(
        self,
        values: Any,
        layout: Layout | None = None,
        *,
        kind: Kind | None = None,
        dtype: object = None,
        reduction: Method | None = None,
        barrier_before_reuse: bool = True,
        trace: Trace | None = None,
    ) -> None:
        array = as_array("values", values)
        self._precision = Precision.of(values, dtype)
        self.shape: Shape = array.shape
        self.layout = layout_for(kind, layout, self.shape[-2:])
        self.kind = kind
        self._blocks = _count_blocks(self.shape, self.layout)
        self._method: Method = reduction or ("down" if kind else "xor")
        require_choice("reduction", self._method, METHODS)

        self._block = self._new_block(trace)
        self._rows = row_map(self.layout)
        self._reducer = Reducer(
            self._block, self._rows, self._precision, self._method, barrier_before_reuse
        )
        self._resting = opaque_layout(self.layout) if kind == "bounce" else self.layout
        self._held_as = self._resting
        self._registers = self._deal(self._precision.take("values", array))

    @property
    def trace(self) -> Trace:
        return self._block.trace

    @property
    def values(self) -> Any:
        """The whole tile, as a store to memory would leave it."""
        return self._precision.export(self._stored())

    def row_max(self, base: Any = None) -> Any:
        """Each row's maximum, and at least `base`."""
        floor = None if base is None else self._per_row("base", base)
        maxima = self._reduce(np.maximum)
        return self._precision.export(maxima if floor is None else np.maximum(maxima, floor))

    def row_sum(self) -> Any:
        return self._precision.export(self._reduce(np.add))

    def exp_diff(self, row_values: Any, *, masked_below: float | None = MASKED_BELOW) -> Self:
        """exp(x - row's value); zeros in a row whose value is under `masked_below`."""
        self._require_float("exp_diff")
        shift = self._per_row("row_values", row_values)
        threshold = self._precision.round(-np.inf if masked_below is None else masked_below)
        self._move_to(self.layout)
        self._apply(np.subtract, self._spread(np.maximum(shift, threshold)))
        self._apply(np.exp)
        return self._apply(np.multiply, self._spread(shift >= threshold))

    def rowwise_scale(self, scale: Any) -> Self:
        """Multiply each row by its value of `scale`. A bounce tile stays in its whitebox form."""
        self._require_float("Scaling")
        factors = self._per_row("scale", scale)
        self._move_to(self.layout)
        return self._apply(np.multiply, self._spread(factors))

    def scale_mul(self, scale: Any) -> Self:
        """`rowwise_scale` for an accumulator: a bounce tile returns to its tensor-core form."""
        self.rowwise_scale(scale)._move_to(self._resting)
        return self

    def scale_div(self, row_sums: Any) -> Self:
        """`scale_mul` by the reciprocal of `row_sums`, or by zero where a sum is under 1e-4."""
        self._require_float("scale_div")
        sums, least = self._per_row("row_sums", row_sums), self._precision.round(EMPTY_BELOW)
        return self.scale_mul(
            self._precision.apply(np.divide, sums >= least, np.maximum(sums, least))
        )

    def mask(self, keep: Any) -> Self:
        """Put -inf wherever the boolean `keep` is false."""
        self._require_float("mask")
        if (keep := as_array("keep", keep)).dtype != bool:
            raise TypeError(
                f"keep has dtype {keep.dtype}; pass booleans, true where a value stays."
            )
        keep = broadcast("keep", keep, self.shape)
        self._move_to(self.layout)
        self._registers = np.where(self._deal(keep), self._registers, -np.inf)
        return self

    def add_product(self, a: Any, b: Any) -> Self:
        """Add `a @ b`, as one step of a matrix unit whose own exchanges are not simulated."""
        self._require_float("add_product")
        if isinstance(a, Tile):
            a._move_to(a._resting)
            a = a._stored()
        a, b = as_array("a", a), as_array("b", b)
        wide = np.promote_types(self._precision.storage, np.float32)
        try:
            with np.errstate(all="ignore"):
                product = np.matmul(a, b, dtype=wide)
        except ValueError:
            raise ValueError(
                f"a has shape {a.shape} and b {b.shape}; pass [..., M, K] and [..., K, N]."
            ) from None
        product = broadcast("a @ b", product, self.shape)
        self._move_to(self._resting)
        self.trace.steps.append(Step("matmul", self._blocks))
        return self._apply(np.add, self._deal(product))

    def plot_reduction(self, op: Literal["sum", "max"] = "sum", ax: Axes | None = None) -> Axes:
        """Draw what each lane has for its first row after each step. The trace is left alone."""
        from workbench.lanes.drawing.pictures import draw_reduction

        if op not in ("sum", "max"):
            raise ValueError(f"op = {op!r} is not a reduction; pass 'sum' or 'max'.")
        stages: list[Stage] = []
        reducer = Reducer(self._new_block(None), self._rows, self._precision, self._method, True)
        reducer.watch = stages.append
        registers = self._deal(self._stored(), self.layout)
        reducer.reduce(registers, np.add if op == "sum" else np.maximum)
        return draw_reduction(ax, stages, self.layout, f"Row {op} in {self._precision.name}")

    def __repr__(self) -> str:
        kind = f"{self.kind} tile" if self.kind else "Tile"
        return f"{kind} of {spell(self.shape)} {self._precision.name} in {self.layout!r}"

    def _new_block(self, trace: Trace | None) -> Block:
        return Block(self.layout.warps, self.layout.lanes, batch=[self._blocks], trace=trace)

    def _deal(self, values: Array, layout: Layout | None = None) -> Array:
        """[blocks, slots, threads] registers. Padding gets a value too, which nothing reads."""
        return values.reshape(self._blocks, -1)[:, (layout or self._held_as).elements().T]

    def _stored(self) -> Array:
        elements = self._held_as.elements().T
        return _collect(self._registers, elements, self.layout.size).reshape(self.shape)

    def _per_row(self, name: str, values: Any) -> Array:
        return broadcast(name, self._precision.take(name, values), self.shape[:-1])

    def _spread(self, per_row: Array) -> Array:
        """Give each slot its row's value, which a reduction has left in that very lane."""
        rows = self.layout.elements().T // self.layout.shape[-1]
        return per_row.reshape(self._blocks, -1)[:, rows]

    def _apply(self, operation: np.ufunc, *operands: Array) -> Self:
        mark_simulated()
        self._registers = self._precision.apply(operation, self._registers, *operands)
        return self

    def _reduce(self, operation: np.ufunc) -> Array:
        mark_simulated()
        self._move_to(self.layout)
        results = self._reducer.reduce(self._registers, operation)
        return _collect(results, self._rows.rows, self._rows.count).reshape(self.shape[:-1])

    @functools.cached_property
    def _staging(self) -> SharedMemory:
        return self._block.shared(self.layout.size, self._precision.storage)

    def _move_to(self, layout: Layout) -> None:
        """Bounce through shared memory, if the tile is now in its other form."""
        if layout is not self._held_as:
            self._staging.store(self._held_as.elements().T, self._registers)
            self._block.barrier()
            self._registers, self._held_as = self._staging.load(layout.elements().T), layout
            self._block.barrier()

    def _require_float(self, operation: str) -> None:
        if not self._precision.is_float:
            raise TypeError(
                f"{operation} needs floats and this tile holds {self._precision.name}; "
                "make it with dtype='f32'."
            )


def _count_blocks(shape: Shape, layout: Layout) -> int:
    if shape[-len(layout.shape) :] != layout.shape or 0 in shape:
        raise ValueError(
            f"values has shape {shape}, which is not one or more tiles of {layout!r}; "
            f"its last axes must be {layout.shape}."
        )
    blocks = math.prod(shape) // layout.size
    if (registers := blocks * layout.elements().size) > MAX_SLOTS:
        raise ValueError(
            f"values of shape {shape} would fill {registers:,} registers, past the simulator's "
            f"limit of {MAX_SLOTS:,}; pass fewer rows."
        )
    return blocks


def _collect(registers: Array, places: Array, size: int) -> Array:
    """[blocks, size], with each register written to its place."""
    collected = np.empty((len(registers), size), registers.dtype)
    collected[:, places[places != PADDING]] = registers[:, places != PADDING]
    return collected
