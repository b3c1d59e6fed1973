"""Follow infs and NaNs through a kernel.

A copy of its function gets one more value beside each float, with the keys, and one more step after
each operation, which passes them on by the rule that the operation has for taints. The scheduler
then carries the keys through loops and branches like any value, and needs to know nothing of them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from workbench import poison
from workbench.emulator.debugging import wording
from workbench.emulator.debugging.ledger import (
    CONSTANT,
    VALUES,
    Event,
    Fresh,
    Keyed,
    Ledger,
    classes_of,
    is_fault,
    is_meant,
    passed_on,
)
from workbench.emulator.debugging.origins import Origin
from workbench.emulator.debugging.shadows import Shadows
from workbench.emulator.executor.flow import Function, Step
from workbench.emulator.executor.kernel import Kernel
from workbench.emulator.ir import Module, Operation
from workbench.emulator.ir.floats import decode, encode, is_float
from workbench.emulator.ir.values import DTYPES, Array, as_bits, common_shape
from workbench.emulator.memory.regions import Region
from workbench.emulator.memory.state import Batch
from workbench.emulator.native.access import FADD
from workbench.emulator.operations import DEFINITIONS, role_of
from workbench.emulator.operations.taint_rules import worst

_KEYS = 1 << 40  # Added to a value's number, this gives that of its keys.


class InKernels:
    def __init__(self, ledger: Ledger, shadows: Shadows) -> None:
        self._ledger, self._shadows = ledger, shadows
        self._functions: dict[Kernel, Function] = {}
        self.launch = -1
        """The number of the running launch."""

    def following(self, kernel: Kernel) -> Function:
        if kernel not in self._functions:
            floats = _floats(kernel.module)
            given = [x for x in kernel.function.blocks[0].parameters if x in floats]
            self._functions[kernel] = kernel.function.rewritten(
                partial(self._steps, floats),
                beside={x: x + _KEYS for x in floats},
                first=[Step(partial(_stated, floats[x]), [x], [x + _KEYS]) for x in given],
            )
        return self._functions[kernel]

    def _steps(self, floats: dict[int, str], step: Step) -> Iterator[Step]:
        yield step
        op, made = step.op, [x for x in step.results if x in floats]
        if op is None or op.name == "arith.constant":
            yield from (Step(partial(_stated, floats[x]), [x], [x + _KEYS]) for x in made)
            return
        role, places = role_of(op), [i for i, x in enumerate(step.operands) if x in floats]

        def after(follow: Callable[..., Any], results: list[int]) -> Step:
            def run(batch: Batch, *values: Array) -> Any:
                count, keyed = len(step.operands), list[Keyed | None]()
                keys = dict(zip(places, values[count:], strict=False))
                for i, operand in enumerate(step.operands):
                    has_keys = i in keys and keys[i].any()
                    tile = decode(values[i], floats[operand]) if has_keys else None
                    keyed.append(None if tile is None else Keyed(classes_of(tile), keys[i]))
                return follow(batch, values[:count], keyed, *values[count + len(places) :])

            operands = [*step.operands, *(step.operands[i] + _KEYS for i in places), *results]
            return Step(run, operands, [x + _KEYS for x in results], effect=True)

        if role.reads and role.writes and made:
            yield after(partial(self._update, op), made)
        elif role.writes and places:
            yield after(partial(self._store, op), [])
        elif role.reads and made:
            yield after(partial(self._load, op), made)
        else:
            for x in made:
                computed = after(partial(self._compute, step, step.results.index(x)), [x])
                yield replace(computed, function=_unless_finite(computed.function, floats[x]))

    def _compute(
        self,
        step: Step,
        position: int,
        batch: Batch,
        values: Sequence[Array],
        keyed: list[Keyed | None],
        result: Array,
    ) -> Array:
        op = step.op
        assert op is not None
        taint = DEFINITIONS[op.name].taint

        def rule(keys: list[Array | None]) -> Any:
            found = taint(op, step.function, values, keys) if taint else None
            return found[position] if isinstance(found, tuple) else found

        classes = classes_of(decode(result, op.result_types[position].element))
        alike = _meant_first if op.name == "arith.addf" else None
        return passed_on(classes, keyed, rule, partial(self._made, op, batch, values), alike)

    def _made(self, op: Operation, batch: Batch, values: Sequence[Array], fresh: Fresh) -> Array:
        value = fresh.value
        if fresh.is_constant:
            deed = f"uses the constant {value}"
            return self._shared(op, batch, fresh.elements, "constant", value, deed, meant=True)
        if not self._ledger.has_room(op):
            deed = f"makes {value} (so often that its operands were not kept)"
            keys = self._shared(op, batch, fresh.elements, "arithmetic", value, deed)
            parents = fresh.parents
            return keys if parents is None else np.where(is_fault(parents), parents, keys)

        def tell(operands: list[Array], index: tuple[int, ...]) -> dict[str, Any]:
            with np.errstate(all="ignore"):
                deed, terms = wording.deed(op, operands, index, value)
            return {"deed": deed, "operands": terms, "element": index[1:]}

        return self._event(op, batch, "arithmetic", fresh, values, tell)

    def _event(
        self,
        op: Operation,
        batch: Batch,
        kind: str,
        fresh: Fresh,
        values: Sequence[Array],
        tell: Callable[[list[Array], tuple[int, ...]], dict[str, Any]],
    ) -> Array:
        """Keep the values of the programs that made these elements, to put into words later."""
        elements, parents = fresh.elements, fresh.parents
        if parents is not None:
            elements, parents = np.broadcast_arrays(elements, parents)
        chosen = elements.reshape(len(elements), -1).any(1)
        rows = np.flatnonzero(chosen)
        shape, programs = (len(rows), *elements.shape[1:]), batch.programs[rows]
        kept = [x[rows] if len(x) > 1 else x for x in values]
        parents = (parents * elements)[rows] if parents is not None and parents.any() else None
        place = self._place(op, batch, kind, fresh.value, "")

        def describe(number: int) -> Origin:
            index = tuple(map(int, np.unravel_index(number, shape)))
            return replace(place(int(programs[index[0]])), **tell(kept, index))

        size = sum(x.nbytes for x in (*kept, programs, parents) if x is not None)
        indices = np.zeros(elements.shape, np.int64)
        indices[rows] = np.arange(math.prod(shape)).reshape(shape)
        return self._ledger.add(Event(describe, parents, op, size), indices)

    def _shared(
        self,
        op: Operation,
        batch: Batch,
        elements: Array,
        kind: str,
        value: float,
        deed: str,
        *,
        meant: bool = False,
    ) -> Array:
        programs = batch.programs[: len(elements)].reshape(-1, *[1] * (elements.ndim - 1))
        place = self._place(op, batch, kind, value, deed)
        return self._ledger.shared((self.launch, op, deed), place, programs, meant=meant)

    def _place(
        self, op: Operation, batch: Batch, kind: str, value: float, deed: str
    ) -> Callable[[int], Origin]:
        """It must not hold on to the launch, which has the tensors."""
        origin = Origin(kind, value, deed, *op.location, batch.launch.kernel, self.launch)
        grid = batch.launch.grid
        return lambda program: replace(
            origin, program=tuple(map(int, np.unravel_index(program, grid, order="F")))
        )

    def _load(
        self,
        op: Operation,
        batch: Batch,
        values: Sequence[Array],
        keyed: list[Keyed | None],
        result: Array,
    ) -> Array:
        tile = decode(result, op.result_types[0].element)
        if np.isfinite(tile).all():
            return _clean(result.ndim)
        is_read = values[1] if len(values) > 1 else np.True_
        keys = self._read(op, batch, values[0], result, is_read)
        if len(keyed) < 3 or keyed[2] is None:
            return keys
        make = partial(self._made, op, batch, values)
        return keys + passed_on(classes_of(tile) * ~is_read, keyed[2:3], worst, make)

    def _read(self, op: Operation, batch: Batch, pointers: Array, bits: Array, mask: Any) -> Array:
        """The keys of what has been read. An element with none has come from outside."""
        classes = classes_of(decode(bits, op.result_types[0].element)) * mask
        keys, width = np.zeros(classes.shape, np.int64), bits.itemsize
        for region, here, shadow, cells in self._cells(op, batch, pointers, classes > 0):
            keys[here] = shadow[cells]
            if not (unknown := here & (keys == 0)).any():
                continue
            is_poison = (as_bits(bits) == poison.word(width)) & (width > 1)
            for kind, value in VALUES.items():
                for poisoned in (False, True):
                    if (new := unknown & (classes == kind) & (is_poison == poisoned)).any():
                        found = self._from_outside(
                            op, batch, pointers, region, new, value, poisoned
                        )
                        keys = np.where(new, found, keys)
        return keys

    def _from_outside(
        self,
        op: Operation,
        batch: Batch,
        pointers: Array,
        region: Region,
        elements: Array,
        value: float,
        is_poison: bool,
    ) -> Array:
        kind, clause = self._shadows.outside(region.storage, is_poison)
        start, is_mask = f"loads {value} from {region.name}", value == -math.inf
        if is_mask or not self._ledger.has_room(op):
            deed = f"{start}, {clause}"
            return self._shared(op, batch, elements, kind, value, deed, meant=is_mask)
        width = batch.launch.sites[op].width
        offsets = np.broadcast_to(batch.launch.memory.locate(pointers)[1] // width, elements.shape)

        def tell(kept: list[Array], index: tuple[int, ...]) -> dict[str, Any]:
            return {"deed": f"{start}[{kept[0][index]}], {clause}"}

        return self._event(op, batch, kind, Fresh(elements, value, False, None), [offsets], tell)

    def _store(
        self, op: Operation, batch: Batch, values: Sequence[Array], keyed: list[Keyed | None]
    ) -> None:
        if keyed[1] is not None:
            make = partial(self._made, op, batch, values)
            keys = passed_on(keyed[1].classes, keyed[1:2], worst, make)
            self._write(op, batch, values[0], keys * (values[2] if len(values) > 2 else True))

    def _write(self, op: Operation, batch: Batch, pointers: Array, keys: Array) -> None:
        keys = np.broadcast_to(keys, common_shape([pointers, keys]))
        for _, here, shadow, cells in self._cells(op, batch, pointers, keys > 0):
            shadow[cells] = stored = keys[here]
            self._ledger.note_stored(stored)

    def _update(
        self,
        op: Operation,
        batch: Batch,
        values: Sequence[Array],
        keyed: list[Keyed | None],
        old: Array,
    ) -> Array:
        """An atomic. Those that find a finite value go first, since the others may find theirs."""
        element, is_swap = op.result_types[0].element, op.name == "tt.atomic_cas"
        pointers, (given, *masks), own = values[0], values[1 + is_swap :], keyed[1 + is_swap]
        mask = masks[0] if masks else np.True_
        before, after = decode(old, element), decode(given, element)
        adds = op.attributes.get("atomic_rmw_op") == str(FADD)
        after = decode(encode(before + after, element), element) if adds else after
        if np.isfinite(before).all() and np.isfinite(after).all():
            return _clean(old.ndim)
        classes, is_first = classes_of(after) * mask, np.isfinite(before)
        make = partial(self._made, op, batch, [old, given])
        self._write(op, batch, pointers, passed_on(classes * is_first, [own], worst, make))
        keys = self._read(op, batch, pointers, old, mask)
        operands = [own, Keyed(classes_of(before), keys) if adds else None]
        self._write(op, batch, pointers, passed_on(classes * ~is_first, operands, worst, make))
        return keys

    def _cells(
        self, op: Operation, batch: Batch, pointers: Array, chosen: Array
    ) -> Iterator[tuple[Region, Array, Array, Array]]:
        """For each region that the chosen elements lie in: which, its keys, and their indices."""
        memory, element = batch.launch.memory, batch.launch.sites[op].element
        numbers, offsets = (np.broadcast_to(x, chosen.shape) for x in memory.locate(pointers))
        dtype = getattr(torch, wording.dtype_name(element))
        for number in np.unique(numbers[chosen]).tolist():
            if (region := memory.regions[number]).storage is not None:
                shadow = self._shadows.of_storage(region.storage, dtype)
                cells = (offsets - region.first) // DTYPES[element].itemsize
                here = chosen & (numbers == number) & (cells >= 0) & (cells < len(shadow))
                yield region, here, shadow, cells[here]


def _floats(module: Module) -> dict[int, str]:
    """The element type of each value that is a float."""
    blocks = [block for op in module.operations for region in op.regions for block in region]
    typed = [(op.results, op.result_types) for op in module.operations]
    typed += [(block.parameters, block.types) for block in blocks]
    pairs = (pair for values, types in typed for pair in zip(values, types, strict=True))
    return {value: kind.element for value, kind in pairs if is_float(kind.element)}


@cache
def _clean(axes: int) -> Array:
    return np.zeros((1,) * axes, np.int64)


def _stated(element: str, value: Array) -> Array:
    """The keys of a constant, or of a scalar argument."""
    return ~np.isfinite(decode(value, element)) * np.int64(CONSTANT)


def _unless_finite(follow: Callable[..., Array], element: str) -> Callable[..., Array]:
    def run(batch: Batch, *values: Array) -> Array:
        is_finite = np.isfinite(decode(values[-1], element)).all()
        return _clean(values[-1].ndim) if is_finite else follow(batch, *values)

    return run


def _meant_first(keys: list[Array | None]) -> Array | None:
    """A sum with an inf that is meant would be one anyway, as in `row_max + log(0)`."""
    found = worst(keys)
    for each in keys:
        found = found if each is None else np.where(is_meant(each), each, found)
    return found  # type: ignore[no-any-return]
