"""Which elements of a tile each run of the assembly gets, and in which registers.

A thread runs it once for each `pack` of the elements that it holds. Elements of fewer than 32 bits
share a register, the first in the lowest bits. With `pack=4`, an f16 operand takes two:

    $1 = | x1 | x0 |    $2 = | x3 | x2 |
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from workbench.emulator.assembly import bits
from workbench.emulator.assembly.program import AssemblyError
from workbench.emulator.ir import Operation
from workbench.emulator.ir.layouts import layout_of
from workbench.emulator.ir.stages import read
from workbench.emulator.ir.values import DTYPES, Array, as_unsigned, spread, whole_tile
from workbench.triton_support.specialization import Specialization

_PADDING = -1


@dataclass(frozen=True, eq=False)
class Packs:
    """A value is *packed* if its last axis is over a pack, and the others are over the runs."""

    tile: tuple[int, ...]
    size: int
    elements: Array | None = None
    """Each run's elements. With None, each element has its own run and stays where it is."""
    threads: Array | None = None
    """Each run's thread, if the runs include those of threads that hold mere copies."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tile if self.elements is None else (len(self.elements),)

    def pack(self, value: Array) -> Array:
        if self.elements is None:
            padding = [*[(0, 0)] * value.ndim, (0, self.size - 1)]
            return np.pad(value[..., None], padding) if self.size > 1 else value[..., None]
        flat = whole_tile(value, self.tile).reshape(len(value), -1)
        if self._is_in_order:
            return flat.reshape(len(flat), -1, self.size)
        return np.where(self.elements == _PADDING, flat.dtype.type(0), flat[:, self.elements])

    def unpack(self, packed: Array) -> Array:
        if self.elements is None:
            return packed[..., 0]
        flat = spread(packed, (len(packed), *self.elements.shape)).reshape(len(packed), -1)
        return (flat if self._is_in_order else flat[:, self._firsts]).reshape(-1, *self.tile)

    @cached_property
    def _is_in_order(self) -> bool:
        assert self.elements is not None
        return np.array_equal(self.elements.ravel(), np.arange(self.elements.size))

    @cached_property
    def _firsts(self) -> Array:
        assert self.elements is not None
        return np.unique(self.elements, return_index=True)[1][-math.prod(self.tile) :]


def packs_of(
    op: Operation, kernel: Specialization, *, needs_runs: bool, needs_threads: bool
) -> Packs:
    """With `needs_runs`, the runs lie along one axis, and those of a warp are together."""
    kind, size = op.result_types[0], op.integer("packed_element")
    if not needs_runs and (size == 1 or not kind.shape):
        return Packs(kind.shape, size)
    held = _held(op, kernel) if kind.shape else np.zeros((kernel.threads, 1), np.int64)
    if held is None:
        if needs_threads:
            raise AssemblyError("assembly that depends on its thread, in this tile's layout")
        held = np.arange(kind.size)[None]
    held = np.pad(held, [(0, 0), (0, -held.shape[1] % size)], constant_values=_PADDING)
    runs = held.reshape(len(held), -1, size).swapaxes(0, 1).reshape(-1, size)
    if needs_threads:
        return Packs(kind.shape, size, runs, np.arange(len(runs)) % len(held))
    distinct, firsts = np.unique(runs, axis=0, return_index=True)
    return Packs(kind.shape, size, runs[np.sort(firsts)] if needs_runs else distinct)


def _held(op: Operation, kernel: Specialization) -> Array | None:
    """The elements in each thread's registers, if the compiled code has one layout for them."""
    module, place = read(kernel, "ttgir"), (op.inlined_at, op.result_types[0].shape)
    copies = [x for x in module.named(op.name) if (x.inlined_at, x.result_types[0].shape) == place]
    # The compiler copies an operation into another layout, and keeps the old one if it is impure.
    used = {operand for each in module.operations for operand in each.operands}
    copies = [each for each in copies if used.intersection(each.results)] or copies
    layouts = [layout_of(each.result_types[0]) for each in copies]
    tables = [layout.elements() for layout in layouts if layout is not None]
    is_known = tables and len(tables) == len(layouts)
    return tables[0] if is_known and all(np.array_equal(x, tables[0]) for x in tables) else None


def per_register(element: str, pack: int) -> int:
    if element == "i1" and pack > 1:
        raise AssemblyError("assembly on a pack of booleans")
    return min(max(4 // DTYPES[element].itemsize, 1), pack)


def to_registers(packed: Array, count: int) -> list[Array]:
    """Put `count` elements in each register. `packed` has a row for each run."""
    words = np.ascontiguousarray(as_unsigned(packed)).view(f"u{packed.itemsize * count}")
    return list(words.T)


def from_registers(registers: list[Array], element: str, count: int) -> Array:
    dtype = DTYPES[element]
    words = np.stack(
        np.broadcast_arrays(
            *(x.astype(bits.unsigned(8 * dtype.itemsize * count)) for x in registers)
        ),
        1,
    )
    return words & 1 != 0 if element == "i1" else words.view(dtype)
