"""Loads, stores and atomics. A lane that would leave its allocation is reported, and left out."""

from collections.abc import Callable

import numpy as np

from workbench.emulator.executor.floats import NARROW, decode, encode
from workbench.emulator.executor.scheduler import Group
from workbench.emulator.executor.ttir import Operation
from workbench.emulator.executor.values import (
    DTYPES,
    Array,
    as_bits,
    as_unsigned,
    common_shape,
    spread,
)
from workbench.emulator.findings import Finding
from workbench.emulator.operations.registry import Run, UnsupportedError, operation
from workbench.kernels.cpu import access

_ALL_LANES = np.zeros(0, bool)


class _Lanes:
    """The lanes of one access, in a row."""

    def __init__(
        self,
        op: Operation,
        group: Group,
        shape: tuple[int, ...],
        pointers: Array,
        mask: Array | None,
    ) -> None:
        self._op, self._group, self.shape = op, group, shape
        self._pointers = self.flat(pointers)
        self.masked = mask is not None and not mask.all()
        self._mask = self.flat(mask) if mask is not None and self.masked else _ALL_LANES

    def flat(self, value: Array) -> Array:
        return spread(value, self.shape).ravel()

    def run(self, loop: Callable[..., int], verb: str, values: Array, *more: Array | int) -> None:
        regions = self._group.launch.memory.table
        if faults := loop(self._pointers, self._mask, regions, values, *more):
            self._report(verb, values.itemsize, faults)

    def turns(self) -> list[Array]:
        """The active lanes, in turns that each touch no element twice."""
        lanes = np.flatnonzero(self._mask) if self.masked else np.arange(len(self._pointers))
        addresses = self._group.launch.memory.addresses(self._pointers[lanes])
        order = np.argsort(addresses, kind="stable")
        ranks = np.arange(len(order)) - np.searchsorted(addresses[order], addresses[order])
        by_rank = lanes[order][np.argsort(ranks, kind="stable")]
        return np.split(by_rank, np.cumsum(np.bincount(ranks))[:-1])

    def add_narrow_floats(self, values: Array, old: Array, element: str) -> None:
        self.run(access.load, "updates", old)
        regions = self._group.launch.memory.table
        for lanes in self.turns():
            pointers, before = self._pointers[lanes], old[lanes]
            access.load(pointers, _ALL_LANES, regions, before)
            total = encode(decode(before, element) + decode(values[lanes], element), element)
            access.store(pointers, _ALL_LANES, regions, total)
            old[lanes] = before

    def _report(self, verb: str, width: int, faults: int) -> None:
        launch, programs = self._group.launch, self._group.programs
        refused = access.refused(self._pointers, width, launch.memory.table)
        lane = int(np.argmax(refused & self._mask if self.masked else refused))
        program = launch.coordinates(programs[np.unravel_index(lane, self.shape)[0]])
        index, offset = map(int, launch.memory.locate(self._pointers[lane]))
        region, kind = launch.memory.regions[index], "out_of_bounds"
        if region.storage is None:
            what = f"address {region.address + offset:#x}, which is in no tensor"
        elif region.first <= offset <= region.end - width:
            kind, what = "undefined", f"{width} bytes of {region.name} at a misaligned address"
        else:
            first, last = -(-region.first // width), region.end // width - 1
            holds = f"elements {first} to {last}" if first <= last else "no elements"
            what = f"{region.name}[{offset // width}], but its allocation holds {holds}"
        # Programs that share a pointer have shared its lanes.
        count = faults * len(programs) // self.shape[0]
        message = f"program {program} {verb} {what}"
        launch.report(Finding(kind, launch.kernel, *self._op.place, region.name, message, count))


@operation("tt.load", "tt.atomic_load", effect=True)
def _load(op: Operation) -> Run:
    element = op.result_types[0].element
    dtype = DTYPES[element]

    def run(
        group: Group, pointers: Array, mask: Array | None = None, other: Array | None = None
    ) -> Array:
        shape = common_shape([x for x in (pointers, mask, other) if x is not None])
        lanes, out = _Lanes(op, group, shape, pointers, mask), np.empty(shape, dtype)
        if lanes.masked:
            out[...] = 0 if other is None else other
        lanes.run(access.load, "loads", as_bits(out).ravel())
        return group.launch.memory.pointers(out) if element == "ptr" else out

    return run


@operation("tt.store", "tt.atomic_store", effect=True)
def _store(op: Operation) -> Run:
    stores_pointers = op.operand_types[1].element == "ptr"

    def run(group: Group, pointers: Array, values: Array, mask: Array | None = None) -> None:
        if stores_pointers:
            values = group.launch.memory.addresses(values)
        shape = common_shape([x for x in (pointers, values, mask) if x is not None])
        lanes = _Lanes(op, group, shape, pointers, mask)
        lanes.run(access.store, "stores to", lanes.flat(as_bits(values)))

    return run


@operation("tt.atomic_rmw", effect=True)
def _read_modify_write(op: Operation) -> Run:
    kind, (tile, element, _) = op.integer("atomic_rmw_op"), op.result_types[0]
    if not access.AND <= kind <= access.EXCHANGE:
        raise UnsupportedError(f"the atomic operation numbered {kind}")
    view = as_unsigned if kind in (access.UMAX, access.UMIN) else as_bits
    if element in (*NARROW, "f32", "f64") and kind not in (access.FADD, access.EXCHANGE):
        raise UnsupportedError(f"an atomic other than a sum or an exchange on {element}")

    def run(group: Group, pointers: Array, values: Array, mask: Array | None = None) -> Array:
        lanes = _Lanes(op, group, (len(group.programs), *tile), pointers, mask)
        values = lanes.flat(values)
        old = np.zeros_like(values)
        if kind != access.FADD:
            lanes.run(access.update_integers, "updates", view(values), view(old), kind)
        elif element in NARROW:
            lanes.add_narrow_floats(values, old, element)
        else:
            lanes.run(access.add_floats, "updates", values, old)
        return old.reshape(lanes.shape)

    return run


@operation("tt.atomic_cas", effect=True)
def _compare_and_swap(op: Operation) -> Run:
    def run(group: Group, pointers: Array, expected: Array, values: Array) -> Array:
        lanes = _Lanes(op, group, (len(group.programs), *op.result_types[0].shape), pointers, None)
        old = np.zeros(lanes.shape, values.dtype)
        operands = (lanes.flat(as_bits(x)) for x in (expected, values, old))
        lanes.run(access.compare_and_swap, "updates", *operands)
        return old

    return run
