"""Reductions, scans and maps, with the kernel's own combiners.

Sums are trees, as on a GPU, so their rounding errors are of a GPU's size. They are not its bits:
its order follows the layout, which TTIR does not have.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from workbench.emulator.ir import Operation
from workbench.emulator.ir.values import NARROW, Array, common_shape, whole_tile
from workbench.emulator.memory.state import Batch, derangement
from workbench.emulator.operations.registry import DEFINITIONS, Body, Run, flops_of, operation
from workbench.emulator.operations.taint_rules import Function, Taints, Values, worst
from workbench.triton_support.specialization import Specialization

_SHORT_ROW = 32  # NumPy's reduction of a row costs a call, which shorter ones do not repay.

Combine = Callable[[Sequence[Array], Sequence[Array]], Sequence[Array]]


def _commutative(op: Operation) -> np.ufunc | None:
    """NumPy's twin of the combiner, if that is a single commutative operation."""
    block = op.regions[0][0]
    first, *rest = block.operations
    if len(rest) != 1 or rest[0].operands != first.results or first.name not in DEFINITIONS:
        return None
    return DEFINITIONS[first.name].ufunc if set(first.operands) == set(block.parameters) else None


def _ufunc(op: Operation) -> np.ufunc | None:
    """Return that twin where NumPy can apply it. On bools, its arithmetic is not Triton's."""
    ufunc, element = _commutative(op), op.operand_types[0].element
    is_arithmetic = ufunc is not None and not ufunc.__name__.startswith("bitwise")
    return None if element in NARROW or (element == "i1" and is_arithmetic) else ufunc


def _flops(op: Operation, kernel: Specialization) -> dict[str, int]:
    """The flops of the body, times the number of its calls."""
    size, shape = op.operand_types[0].size, op.operand_types[0].shape
    is_map = "pack" in op.attributes
    calls = size // op.integer("pack") if is_map else size - size // shape[op.integer("axis")]
    inner = [flops_of(each, kernel) for each in op.walk() if not each.regions]
    return {unit: calls * count for unit, count in sum(inner, Counter[str]()).items()}


def _any_operand(_op: Operation, _function: Function, values: Values, taints: Taints) -> Any:
    """A captured scalar taints the whole tile."""
    rank = values[0].ndim
    return worst([None if t is None else t[..., *[None] * (rank - t.ndim)] for t in taints])


def _reduced(op: Operation, function: Function, values: Values, taints: Taints) -> Any:
    return _any_operand(op, function, values, taints).max(op.integer("axis") + 1)


def _scanned(op: Operation, function: Function, values: Values, taints: Taints) -> Any:
    taint, axis = _any_operand(op, function, values, taints), op.integer("axis") + 1
    flip = partial(np.flip, axis=axis) if op.flag("reverse") else np.asarray
    return flip(np.maximum.accumulate(flip(taint), axis))


def _prepared(
    op: Operation, body: Body, batch: Batch, operands: Sequence[Array]
) -> tuple[list[Array], Combine]:
    """The operands, alike in shape and with the combined axis last, and the combiner."""
    count, axis = len(op.operands), op.integer("axis") + 1
    captured = operands[count:]
    shape = list(common_shape(operands[:count]))
    shape[axis] = op.operand_types[0].shape[axis - 1]
    if not body.is_plain or any(len(value) > 1 for value in captured):
        shape[0] = len(batch.programs)
    rows = [np.moveaxis(np.broadcast_to(x, shape), axis, -1) for x in operands[:count]]
    return rows, lambda left, right: body(batch, [*left, *right], captured)


def _results(values: Sequence[Array]) -> Array | Sequence[Array]:
    # A broadcast view is read-only, which would cost the compiled loops another variant.
    values = [x if x.flags.writeable else x.copy() for x in values]
    return values[0] if len(values) == 1 else values


@operation(
    "tt.reduce",
    effect=True,
    taint=_reduced,
    flops=_flops,
    order_matters=lambda op: not _commutative(op),
)
def _reduce(op: Operation, _kernel: Specialization, body: Body) -> Run:
    ufunc, axis = _ufunc(op), op.integer("axis") + 1
    length = op.operand_types[0].shape[axis - 1]
    before = (slice(None),) * axis

    def with_numpy(_batch: Batch, x: Array) -> Array:
        assert ufunc is not None
        if x.shape[axis] != length:
            x = np.repeat(x, length, axis)
        if length >= _SHORT_ROW and x.strides[axis] == x.itemsize:
            return ufunc.reduce(x, axis, x.dtype)  # type: ignore[no-any-return]
        while half := x.shape[axis] // 2:
            x = ufunc(x[*before, :half], x[*before, half:])
        return x.squeeze(axis)

    def with_combiner(batch: Batch, *operands: Array) -> Array | Sequence[Array]:
        rows: Sequence[Array]
        rows, combine = _prepared(op, body, batch, operands)
        if batch.launch.random and not _commutative(op):
            order = derangement(batch.launch.random, length)
            rows = [x[..., order] for x in rows]
        while rows[0].shape[-1] > 1:
            rows = combine([x[..., ::2] for x in rows], [x[..., 1::2] for x in rows])
        return _results([x[..., 0] for x in rows])

    return with_numpy if ufunc else with_combiner


@operation("tt.scan", effect=True, taint=_scanned, flops=_flops)
def _scan(op: Operation, _kernel: Specialization, body: Body) -> Run:
    ufunc, axis = _ufunc(op), op.integer("axis") + 1
    direction = -1 if op.flag("reverse") else 1

    def run(batch: Batch, *operands: Array) -> Array | Sequence[Array]:
        rows, combine = _prepared(op, body, batch, operands)
        rows = [x[..., ::direction] for x in rows]
        if ufunc and rows[0].dtype.kind != "f":
            rows = [ufunc.accumulate(rows[0], -1, rows[0].dtype)]
        else:
            rows = _prefixes(rows, combine)
        return _results([np.moveaxis(x[..., ::direction], -1, axis) for x in rows])

    return run


def _prefixes(rows: list[Array], combine: Combine) -> list[Array]:
    """Brent and Kung's scan: combine pairs, scan those, and fill in the elements between."""
    if rows[0].shape[-1] == 1:
        return rows
    pairs = combine([x[..., ::2] for x in rows], [x[..., 1::2] for x in rows])
    odd, scanned = _prefixes(list(pairs), combine), [x.copy() for x in rows]
    for x, values in zip(scanned, odd, strict=True):
        x[..., 1::2] = values
    if rows[0].shape[-1] > 2:
        even = combine([x[..., :-1] for x in odd], [x[..., 2::2] for x in rows])
        for x, values in zip(scanned, even, strict=True):
            x[..., 2::2] = values
    return scanned


@operation("tt.map_elementwise", effect=True, taint=_any_operand, flops=_flops)
def _map(op: Operation, _kernel: Specialization, body: Body) -> Run:
    count, pack, tile = len(op.operands), op.integer("pack"), op.operand_types[0].shape

    def run(batch: Batch, *operands: Array) -> Array | Sequence[Array]:
        packs = [whole_tile(x, tile).reshape(len(x), -1, pack) for x in operands[:count]]
        results = body(batch, [x[..., i] for x in packs for i in range(pack)], operands[count:])
        packs = [np.stack(results[i : i + pack], -1) for i in range(0, len(results), pack)]
        return _results([x.reshape(-1, *tile) for x in packs])

    return run
