"""Enter in the ledger the infs and NaNs that a kernel's operations make."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.emulator.debugging import wording
from workbench.emulator.debugging.ledger import Event, Fresh, Ledger, is_fault
from workbench.emulator.debugging.origins import Origin
from workbench.emulator.ir import Operation
from workbench.emulator.ir.values import Array
from workbench.emulator.memory.state import Batch

Tell = Callable[[list[Array], tuple[int, ...]], dict[str, Any]]
"""It takes the values that were kept and an element's index, and gives fields of its origin."""


class Events:
    """Each method returns keys. No event may hold on to its batch, which has the tensors."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.launch = -1
        """The number of the running launch."""

    def computed(self, op: Operation, batch: Batch, values: Sequence[Array], fresh: Fresh) -> Array:
        value, parents = fresh.value, fresh.parents
        if fresh.is_constant:
            deed = f"uses the constant {value}"
            return self._brief(op, batch, "constant", fresh, deed, meant=True)
        if not self.ledger.has_room(op):
            deed = f"makes {value} (so often that its operands were not kept)"
            keys = self._brief(op, batch, "arithmetic", fresh, deed, meant=False)
            return keys if parents is None else np.where(is_fault(parents), parents, keys)

        def tell(operands: list[Array], index: tuple[int, ...]) -> dict[str, Any]:
            with np.errstate(all="ignore"):
                deed, terms = wording.deed(op, operands, index, value)
            is_repacked = op.name.startswith("asm.")
            return {"deed": deed, "operands": terms, "element": None if is_repacked else index[1:]}

        return self._detailed(op, batch, "arithmetic", fresh, values, tell)

    def loaded(
        self,
        op: Operation,
        batch: Batch,
        fresh: Fresh,
        pointers: Array,
        argument: str | None,
        source: tuple[str, str],
    ) -> Array:
        """These have come from outside. A -inf is taken for a mask."""
        (kind, clause), is_mask = source, fresh.value == -math.inf
        start = f"loads {fresh.value} from {argument}"
        if is_mask or not self.ledger.has_room(op):
            return self._brief(op, batch, kind, fresh, f"{start}, {clause}", meant=is_mask)
        offsets = batch.launch.memory.locate(pointers)[1] // batch.launch.sites[op].width

        def tell(kept: list[Array], index: tuple[int, ...]) -> dict[str, Any]:
            return {"deed": f"{start}[{kept[0][index]}], {clause}"}

        values = [np.broadcast_to(offsets, fresh.elements.shape)]
        return self._detailed(op, batch, kind, fresh, values, tell)

    def _detailed(
        self,
        op: Operation,
        batch: Batch,
        kind: str,
        fresh: Fresh,
        values: Sequence[Array],
        tell: Tell,
    ) -> Array:
        """Keep the values of the programs that made these elements, to put into words later."""
        elements, parents = fresh.elements, fresh.parents
        if parents is not None:
            elements, parents = np.broadcast_arrays(elements, parents)
        rows = np.flatnonzero(elements.reshape(len(elements), -1).any(1))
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
        return self.ledger.add(Event(describe, parents, op, size), indices)

    def _brief(
        self, op: Operation, batch: Batch, kind: str, fresh: Fresh, deed: str, *, meant: bool
    ) -> Array:
        """A key then holds its program's number in place of an index."""
        elements = fresh.elements
        programs = batch.programs[: len(elements)].reshape(-1, *[1] * (elements.ndim - 1))
        place = self._place(op, batch, kind, fresh.value, deed)
        return self.ledger.shared((self.launch, op, deed), place, programs, meant=meant)

    def _place(
        self, op: Operation, batch: Batch, kind: str, value: float, deed: str
    ) -> Callable[[int], Origin]:
        origin = Origin(kind, value, deed, *op.location, batch.launch.kernel, self.launch)
        grid = batch.launch.grid
        return lambda program: replace(
            origin, program=tuple(map(int, np.unravel_index(program, grid, order="F")))
        )
