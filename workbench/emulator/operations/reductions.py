"""Reductions, scans and maps, with the kernel's own combiners.

Sums are trees, as on a GPU, so their rounding errors are of a GPU's size. They are not its bits:
its order follows the layout, which TTIR does not have.
"""

from collections.abc import Callable, Sequence

import numpy as np

from workbench.emulator.executor.floats import NARROW
from workbench.emulator.executor.flow import Function
from workbench.emulator.executor.scheduler import Group, call
from workbench.emulator.executor.ttir import Operation
from workbench.emulator.executor.values import Array, common_shape, whole_tile
from workbench.emulator.operations.arithmetic import BITWISE, FLOAT, SIGNED
from workbench.emulator.operations.registry import Run, operation

_COMMUTATIVE = {
    name: (FLOAT | SIGNED | BITWISE)[name]
    for name in (
        *("arith.addf", "arith.mulf", "arith.maxnumf", "arith.minnumf", "arith.maximumf"),
        *("arith.minimumf", "arith.addi", "arith.muli", "arith.maxsi", "arith.minsi", *BITWISE),
    )
}
_SHORT_ROW = 32  # NumPy's reduction of a row costs a call, which shorter ones do not repay.

Combine = Callable[[Sequence[Array], Sequence[Array]], Sequence[Array]]


def _ufunc(op: Operation) -> np.ufunc | None:
    """NumPy's own function for a combiner, if it is just one of those."""
    block = op.regions[0][0]
    first, element = block.operations[0], op.operand_types[0].element
    plain = len(block.operations) == 2 and sorted(first.operands) == sorted(block.parameters)
    if not plain or block.operations[1].operands != first.results or element in NARROW:
        return None
    function = _COMMUTATIVE.get(first.name) if element != "i1" or first.name in BITWISE else None
    return function if isinstance(function, np.ufunc) else None


def _prepared(
    op: Operation, body: Function, group: Group, operands: Sequence[Array]
) -> tuple[list[Array], Combine]:
    """The operands, alike in shape and with the combined axis last, and the combiner."""
    count, axis = len(op.operands), op.integer("axis") + 1
    captured = dict(zip(body.captured, operands[count:], strict=True))
    shape = list(common_shape(operands[:count]))
    shape[axis] = op.operand_types[0].shape[axis - 1]
    if not body.is_plain or any(len(value) > 1 for value in captured.values()):
        shape[0] = len(group.programs)
    rows = [np.moveaxis(np.broadcast_to(x, shape), axis, -1) for x in operands[:count]]
    return rows, lambda left, right: call(body, group, [*left, *right], captured)


def _results(values: Sequence[Array]) -> Array | Sequence[Array]:
    # A broadcast view is read-only, which would cost the compiled loops another variant.
    values = [x if x.flags.writeable else x.copy() for x in values]
    return values[0] if len(values) == 1 else values


@operation("tt.reduce", effect=True)
def _reduce(op: Operation, body: Function) -> Run:
    ufunc, axis = _ufunc(op), op.integer("axis") + 1
    length = op.operand_types[0].shape[axis - 1]
    before = (slice(None),) * axis

    def with_numpy(_group: Group, x: Array) -> Array:
        assert ufunc is not None
        if x.shape[axis] != length:
            x = np.repeat(x, length, axis)
        if length >= _SHORT_ROW and x.strides[axis] == x.itemsize:
            return ufunc.reduce(x, axis, x.dtype)  # type: ignore[no-any-return]
        while half := x.shape[axis] // 2:
            x = ufunc(x[*before, :half], x[*before, half:])
        return x.squeeze(axis)

    def with_combiner(group: Group, *operands: Array) -> Array | Sequence[Array]:
        rows: Sequence[Array]
        rows, combine = _prepared(op, body, group, operands)
        while rows[0].shape[-1] > 1:
            rows = combine([x[..., ::2] for x in rows], [x[..., 1::2] for x in rows])
        return _results([x[..., 0] for x in rows])

    return with_numpy if ufunc else with_combiner


@operation("tt.scan", effect=True)
def _scan(op: Operation, body: Function) -> Run:
    ufunc, axis = _ufunc(op), op.integer("axis") + 1
    direction = -1 if op.flag("reverse") else 1

    def run(group: Group, *operands: Array) -> Array | Sequence[Array]:
        rows, combine = _prepared(op, body, group, operands)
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


@operation("tt.map_elementwise", effect=True)
def _map(op: Operation, body: Function) -> Run:
    count, pack, tile = len(op.operands), op.integer("pack"), op.operand_types[0].shape

    def run(group: Group, *operands: Array) -> Array | Sequence[Array]:
        packs = [whole_tile(x, tile).reshape(len(x), -1, pack) for x in operands[:count]]
        captured = dict(zip(body.captured, operands[count:], strict=True))
        results = call(body, group, [x[..., i] for x in packs for i in range(pack)], captured)
        packs = [np.stack(results[i : i + pack], -1) for i in range(0, len(results), pack)]
        return _results([x.reshape(-1, *tile) for x in packs])

    return run
