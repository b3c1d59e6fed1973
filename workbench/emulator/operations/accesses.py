"""Loads, stores and atomics. A lane that would leave its allocation is reported, and left out."""

import numpy as np

from workbench.emulator.checks.lanes import ALL_LANES, Lanes
from workbench.emulator.executor.floats import NARROW, decode, encode, is_float
from workbench.emulator.executor.scheduler import Group
from workbench.emulator.executor.ttir import Operation
from workbench.emulator.executor.values import DTYPES, Array, as_bits, as_unsigned
from workbench.emulator.operations.registry import Run, UnsupportedError, operation
from workbench.kernels.cpu.emulation import access

_UNDEFINED_LANES = "a masked lane of a load without other= is undefined"


@operation("tt.load", "tt.atomic_load", effect=True)
def _load(op: Operation) -> Run:
    element = op.result_types[0].element

    def run(
        group: Group, pointers: Array, mask: Array | None = None, other: Array | None = None
    ) -> Array:
        lanes = Lanes(op, group, pointers, mask, other)
        lanes.check_uses(1)
        out, taints = np.empty(lanes.shape, DTYPES[element]), [lanes.unwritten()]
        if mask is not None and lanes.is_masked:
            out[...] = 0 if other is None else other
            if other is None:
                causes = group.launch.taints
                taints.append(
                    causes.mark(~mask, "masked_value", op.place, _UNDEFINED_LANES, lanes.argument)
                )
            elif op.operands[2] in group.taints:
                taints.append(group.taints[op.operands[2]] * ~mask)
        for taint in taints:
            if taint is not None:
                group.taints[op.results[0]] = np.maximum(taint, group.taints.get(op.results[0], 0))
        lanes.run(access.load, as_bits(out).ravel())
        return group.launch.memory.pointers(out) if element == "ptr" else out

    return run


def poll(op: Operation) -> Run:
    """One look by `tt.atomic_poll`, whose loop is the executor's."""

    def run(group: Group, pointers: Array) -> Array:
        lanes = Lanes(op, group, pointers, None)
        out = np.empty(lanes.shape, DTYPES[op.operand_types[1].element])
        _check_atomic(op, group, lanes, None)
        lanes.run(access.load, out.ravel())
        return out

    return run


@operation("tt.store", "tt.atomic_store", effect=True)
def _store(op: Operation) -> Run:
    stores_pointers = op.operand_types[1].element == "ptr"

    def run(group: Group, pointers: Array, values: Array, mask: Array | None = None) -> None:
        if stores_pointers:
            values = group.launch.memory.addresses(values)
        lanes = Lanes(op, group, pointers, mask, values)
        lanes.check_uses(2, 1)
        lanes.run(access.store, lanes.flat(as_bits(values)))

    return run


def _check_atomic(
    op: Operation, group: Group, lanes: Lanes, mask: int | None, *values: int
) -> None:
    lanes.check_uses(mask, *values)
    if (taint := lanes.unwritten()) is not None:
        group.launch.taints.report(group, taint, "an atomic", op.place)


@operation("tt.atomic_rmw", effect=True)
def _read_modify_write(op: Operation) -> Run:
    kind, element = op.integer("atomic_rmw_op"), op.result_types[0].element
    if not access.AND <= kind <= access.EXCHANGE:
        raise UnsupportedError(f"the atomic operation numbered {kind}")
    view = as_unsigned if kind in (access.UMAX, access.UMIN) else as_bits
    if is_float(element) and kind not in (access.FADD, access.EXCHANGE):
        raise UnsupportedError(f"an atomic other than a sum or an exchange on {element}")

    def run(group: Group, pointers: Array, values: Array, mask: Array | None = None) -> Array:
        lanes = Lanes(op, group, pointers, mask)
        if kind == access.EXCHANGE:  # It may be what first writes a cell.
            lanes.check_uses(2, 1)
            if (taint := lanes.unwritten()) is not None:
                group.taints[op.results[0]] = taint
        else:
            _check_atomic(op, group, lanes, 2, 1)
        values = lanes.flat(values)
        old = np.zeros_like(values)
        if kind != access.FADD:
            lanes.run(access.update_integers, view(values), view(old), kind)
        elif element in NARROW:
            lanes.run(access.load, old)
            _add_narrow_floats(group, lanes, values, old, element)
        else:
            lanes.run(access.add_floats, values, old)
        return old.reshape(lanes.shape)

    return run


def _add_narrow_floats(group: Group, lanes: Lanes, values: Array, old: Array, element: str) -> None:
    """In turns, each of which touches no element twice."""
    memory = group.launch.memory
    active = np.flatnonzero(lanes.mask) if lanes.is_masked else np.arange(len(values))
    addresses = memory.addresses(lanes.pointers[active])
    order = np.argsort(addresses, kind="stable")
    ranks = np.arange(len(order)) - np.searchsorted(addresses[order], addresses[order])
    by_rank = active[order][np.argsort(ranks, kind="stable")]
    for turn in np.split(by_rank, np.cumsum(np.bincount(ranks))[:-1]):
        pointers, before = lanes.pointers[turn], old[turn]
        access.load(pointers, ALL_LANES, lanes.regions, before)
        total = encode(decode(before, element) + decode(values[turn], element), element)
        access.store(pointers, ALL_LANES, lanes.regions, total)
        old[turn] = before


@operation("tt.atomic_cas", effect=True)
def _compare_and_swap(op: Operation) -> Run:
    def run(group: Group, pointers: Array, expected: Array, values: Array) -> Array:
        lanes = Lanes(op, group, pointers, None)
        _check_atomic(op, group, lanes, None, 1, 2)
        old = np.zeros(lanes.shape, values.dtype)
        lanes.run(
            access.compare_and_swap, *(lanes.flat(as_bits(x)) for x in (expected, values, old))
        )
        return old

    return run
