"""Follow infs and NaNs through a kernel's loads, stores and atomics.

Each method runs just after its operation, and takes that operation's operands and their keys.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from workbench import poison
from workbench.emulator.debugging.events import Events
from workbench.emulator.debugging.ledger import Fresh, Keyed, classes_of, clean, passed_on
from workbench.emulator.debugging.shadows import Shadows
from workbench.emulator.debugging.wording import dtype_name
from workbench.emulator.ir import Operation
from workbench.emulator.ir.floats import decode, encode, is_float
from workbench.emulator.ir.values import Array, as_bits, common_shape
from workbench.emulator.memory.regions import Region
from workbench.emulator.memory.state import Batch
from workbench.emulator.native.access import FADD
from workbench.emulator.operations.taint_rules import worst

Operands = Sequence[Array]
Keys = Sequence[Keyed | None]
_AS_FLOATS = {"i32": "f32", "i64": "f64"}  # `tl.atomic_max` writes floats through integers.


class InMemory:
    def __init__(self, events: Events, shadows: Shadows) -> None:
        self._events, self._shadows = events, shadows

    def load(self, op: Operation, batch: Batch, values: Operands, keyed: Keys, got: Array) -> Array:
        tile = decode(got, op.result_types[0].element)
        if np.isfinite(tile).all():
            return clean(got.ndim)
        is_read = values[1] if len(values) > 1 else np.True_
        keys = self._read(op, batch, values[0], got, is_read)
        if len(keyed) < 3 or keyed[2] is None:
            return keys
        make = partial(self._events.computed, op, batch, values)
        return keys + passed_on(classes_of(tile) * ~is_read, keyed[2:3], worst, make)

    def store(self, op: Operation, batch: Batch, values: Operands, keyed: Keys) -> None:
        if (given := keyed[1]) is None:
            return
        make, keys = partial(self._events.computed, op, batch, values), given.keys
        if given.classes is not None:
            keys = passed_on(given.classes, [given], worst, make)
        has_mask = len(values) > 2 and op.operand_types[-1].element == "i1"
        self._write(op, batch, values[0], keys * (values[-1] if has_mask else True))

    def update(
        self, op: Operation, batch: Batch, values: Operands, keyed: Keys, old: Array
    ) -> Array:
        """An atomic. Those that find a finite value go first, since the others may find theirs."""
        element, is_swap = op.result_types[0].element, op.name == "tt.atomic_cas"
        pointers, (given, *masks), own = values[0], values[1 + is_swap :], keyed[1 + is_swap]
        if not is_float(element):
            self.store(op, batch, values, [None, own])
            return clean(old.ndim)
        mask = masks[0] if masks else np.True_
        before, after = decode(old, element), decode(given, element)
        adds = op.attributes.get("atomic_rmw_op") == str(FADD)
        after = decode(encode(before + after, element), element) if adds else after
        if np.isfinite(before).all() and np.isfinite(after).all():
            return clean(old.ndim)
        classes, is_first = classes_of(after) * mask, np.isfinite(before)
        make = partial(self._events.computed, op, batch, [old, given])
        self._write(op, batch, pointers, passed_on(classes * is_first, [own], worst, make))
        keys = self._read(op, batch, pointers, old, mask)
        operands = [own, Keyed(classes_of(before), keys) if adds else None]
        self._write(op, batch, pointers, passed_on(classes * ~is_first, operands, worst, make))
        return keys

    def _read(self, op: Operation, batch: Batch, pointers: Array, bits: Array, mask: Any) -> Array:
        """The keys of what has been read. An element with none has come from outside."""
        classes = classes_of(decode(bits, op.result_types[0].element)) * mask
        keys = np.zeros(classes.shape, np.int64)
        for region, here, shadow, cells in self._cells(op, batch, pointers, classes > 0):
            keys[here] = shadow[cells]
            if not (unknown := here & (keys == 0)).any():
                continue
            is_poison = (as_bits(bits) == poison.word(bits.itemsize)) & (bits.itemsize > 1)
            for new, value, source in self._shadows.outside(
                region.storage, classes * unknown, is_poison
            ):
                fresh = Fresh(new, value, False, None)
                found = self._events.loaded(op, batch, fresh, pointers, region.name, source)
                keys = np.where(new, found, keys)
        return keys

    def _write(self, op: Operation, batch: Batch, pointers: Array, keys: Array) -> None:
        keys = np.broadcast_to(keys, common_shape([pointers, keys]))
        for _, here, shadow, cells in self._cells(op, batch, pointers, keys > 0):
            shadow[cells] = stored = keys[here]
            self._events.ledger.note_stored(stored)

    def _cells(
        self, op: Operation, batch: Batch, pointers: Array, chosen: Array
    ) -> Iterator[tuple[Region, Array, Array, Array]]:
        """For each region that the chosen elements lie in: which, its keys, and their indices."""
        memory, site = batch.launch.memory, batch.launch.sites[op]
        if not is_float(element := _AS_FLOATS.get(site.element, site.element)):
            return
        numbers, offsets = (np.broadcast_to(x, chosen.shape) for x in memory.locate(pointers))
        for number in np.unique(numbers[chosen]).tolist():
            if (region := memory.regions[number]).storage is not None:
                shadow = self._shadows.of_storage(
                    region.storage, getattr(torch, dtype_name(element))
                )
                cells = (offsets - region.first) // site.width
                here = chosen & (numbers == number) & (cells >= 0) & (cells < len(shadow))
                yield region, here, shadow, cells[here]
