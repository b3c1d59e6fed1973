"""Loads, stores and atomics. An element that would leave its allocation is reported and skipped."""

from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.emulator.ir import Operation
from workbench.emulator.ir.floats import decode, encode, is_float
from workbench.emulator.ir.separable import Value, dense
from workbench.emulator.ir.values import DTYPES, NARROW, Array, as_bits, as_unsigned
from workbench.emulator.memory.access import Access
from workbench.emulator.memory.footprints import Footprint
from workbench.emulator.memory.sites import Role
from workbench.emulator.memory.state import Batch
from workbench.emulator.native import access as loops
from workbench.emulator.operations.registry import Builder, Run, UnsupportedError, operation
from workbench.triton_support.specialization import Specialization

_UNDEFINED_ELEMENTS = "a masked element of a load without other= is undefined"
_UPDATES: dict[int, Callable[[Array, Array], Any]] = {
    loops.AND: np.bitwise_and,
    loops.OR: np.bitwise_or,
    loops.XOR: np.bitwise_xor,
    loops.EXCHANGE: lambda _old, new: new,
    **dict.fromkeys((loops.ADD, loops.FADD), np.add),
    **dict.fromkeys((loops.MAX, loops.UMAX), np.maximum),
    **dict.fromkeys((loops.MIN, loops.UMIN), np.minimum),
}
_ON_FLOATS = {loops.FADD: np.add, loops.MAX: np.fmax, loops.MIN: np.fmin}  # Only TMA has all three.


def _access(name: str, **role: bool) -> Callable[[Builder], Builder]:
    facts = {"effect": True, "taint": None, "role": Role(**role), "order_matters": _last_one_wins}
    return operation(name, takes_separable=not role.get("is_atomic"), **facts)


def _last_one_wins(op: Operation) -> bool:
    """The other atomics commute. Their order matters only if the value that they return is used."""
    is_exchange = op.attributes.get("atomic_rmw_op") == str(loops.EXCHANGE)
    return is_exchange or op.name in ("tt.atomic_cas", "tt.atomic_store")


@_access("tt.load", reads=True)
@_access("tt.atomic_load", reads=True, is_atomic=True)
def _load(op: Operation, _kernel: Specialization) -> Run:
    element = op.result_types[0].element

    def run(
        batch: Batch, pointers: Value, mask: Value | None = None, other: Value | None = None
    ) -> Array:
        access = Access(op, batch, pointers, mask, other)
        taints = [access.check_uses(1), access.unwritten()]
        out = np.empty(access.shape, DTYPES[element])
        if mask is not None and access.is_masked:
            out[...] = 0 if other is None else dense(other)
            if other is None:
                causes = batch.launch.taints
                taints.append(
                    causes.mark(
                        ~dense(mask),
                        "masked_value",
                        op.location,
                        _UNDEFINED_ELEMENTS,
                        access.argument,
                    )
                )
            elif op.operands[2] in batch.taints:
                taints.append(batch.taints[op.operands[2]] * ~dense(mask))
        for taint in taints:
            if taint is not None:
                batch.taints[op.results[0]] = np.maximum(taint, batch.taints.get(op.results[0], 0))
        access.load(out)
        return batch.launch.memory.pointers(out) if element == "ptr" else out

    return run


@_access("tt.atomic_poll", reads=True, is_atomic=True)
def _poll(op: Operation, _kernel: Specialization) -> Run:
    """This is one look. The executor makes the loop around it."""

    def run(batch: Batch, pointers: Array) -> Array:
        access = Access(op, batch, pointers, None)
        out = np.empty(access.shape, DTYPES[op.operand_types[1].element])
        _check_atomic(op, batch, access, None)
        access.load(out)
        return out

    return run


@_access("tt.store", writes=True)
@_access("tt.atomic_store", writes=True, is_atomic=True)
def _store(op: Operation, _kernel: Specialization) -> Run:
    stores_pointers = op.operand_types[1].element == "ptr"

    def run(batch: Batch, pointers: Value, values: Value, mask: Value | None = None) -> None:
        values = batch.launch.memory.addresses(dense(values)) if stores_pointers else dense(values)
        access = Access(op, batch, pointers, mask, values)
        access.check_uses(2, 1)
        access.store(values)

    return run


def _check_atomic(
    op: Operation, batch: Batch, access: Access, mask: int | None, *values: int
) -> None:
    access.check_uses(mask, *values)
    if (taint := access.unwritten()) is not None:
        batch.launch.taints.report(batch, taint, "an atomic", op.location)


def _in_any_order(batch: Batch, loop: Callable[..., None]) -> Callable[..., None]:
    """In the other order, each program takes the elements of its tile backwards."""
    if batch.launch.random is None:
        return loop

    def flipped(value: Any) -> Any:
        is_array = isinstance(value, np.ndarray) and value.size
        return value.reshape(len(batch.programs), -1)[:, ::-1].flatten() if is_array else value

    def backwards(pointers: Array, mask: Array, regions: Array, *operands: Any) -> None:
        copies = list(map(flipped, operands))
        loop(flipped(pointers), flipped(mask), regions, *copies)
        old = max(i for i, x in enumerate(operands) if isinstance(x, np.ndarray))
        operands[old][:] = flipped(copies[old])

    return backwards


@_access("tt.atomic_rmw", reads=True, writes=True, is_atomic=True)
def _read_modify_write(op: Operation, kernel: Specialization) -> Run:
    kind, element = op.integer("atomic_rmw_op"), op.result_types[0].element
    if not loops.AND <= kind <= loops.EXCHANGE:
        raise UnsupportedError(f"the atomic operation numbered {kind}")
    view = as_unsigned if kind in (loops.UMAX, loops.UMIN) else as_bits
    on_floats = _ON_FLOATS.get(kind) if is_float(element) else None
    least = 2.0**-126 if element == "f32" and kernel.target.is_nvidia else 0.0  # As PTX says.

    def run(batch: Batch, pointers: Array, values: Array, mask: Array | None = None) -> Array:
        access = Access(op, batch, pointers, mask)
        if kind == loops.EXCHANGE:  # It may be what first writes a cell.
            access.check_uses(2, 1)
            if (taint := access.unwritten()) is not None:
                batch.taints[op.results[0]] = taint
        else:
            _check_atomic(op, batch, access, 2, 1)
        values = access.flat(values)
        old = np.zeros_like(values)

        def changed() -> Any:  # On floats, their bits give the same answer.
            return _UPDATES[kind](view(old), view(values)) != view(old)

        if on_floats is None:
            access.update(
                _in_any_order(batch, loops.update_integers),
                view(values),
                view(old),
                kind,
                changed=changed,
            )
        elif element in NARROW:
            access.load(old)
            _update_narrow_floats(batch, access, on_floats, values, old, element)
        else:
            access.update(
                _in_any_order(batch, loops.add_floats), values, old, least, changed=changed
            )
        return old.reshape(access.shape)

    return run


def _update_narrow_floats(
    batch: Batch, access: Access, update: np.ufunc, values: Array, old: Array, element: str
) -> None:
    """Update in rounds, each of which touches no element twice."""
    memory, footprint, width = batch.launch.memory, access.footprint, old.itemsize
    if not footprint.elements:
        return
    active = np.flatnonzero(footprint.mask) if access.is_masked else np.arange(len(values))
    addresses = memory.addresses(footprint.pointers[active])
    order = np.argsort(addresses, kind="stable")
    ranks = np.arange(len(order)) - np.searchsorted(addresses[order], addresses[order])
    by_rank = active[order][np.argsort(ranks, kind="stable")]
    for chosen in np.split(by_rank, np.cumsum(np.bincount(ranks))[:-1]):
        runs, before = (
            Footprint.of(footprint.pointers[chosen], width, access.regions).runs,
            old[chosen],
        )
        loops.load(runs, width, before.view(np.uint8))
        total = encode(update(decode(before, element), decode(values[chosen], element)), element)
        loops.store(runs, width, total.view(np.uint8))
        old[chosen] = before


@_access("tt.atomic_cas", reads=True, writes=True, is_atomic=True)
def _compare_and_swap(op: Operation, _kernel: Specialization) -> Run:
    def run(
        batch: Batch, pointers: Array, expected: Array, values: Array, mask: Array | None = None
    ) -> Array:
        access = Access(op, batch, pointers, mask)
        _check_atomic(op, batch, access, 3, 1, 2)
        old = np.zeros(access.shape, values.dtype)
        wanted, new, seen = (access.flat(as_bits(x)) for x in (expected, values, old))
        loop = _in_any_order(batch, loops.compare_and_swap)
        access.update(loop, wanted, new, seen, changed=lambda: (seen == wanted) & (seen != new))
        return old

    return run
