"""Which accesses of a compiled kernel are separated by a barrier, whichever way it runs."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from workbench.emulator.ir import Block, Module, Operation
from workbench.triton_support.barriers import barriers_and_accesses

ACCESS = re.compile(r"^tt\.(load|store|atomic)|buffer_(load|store|atomic)|async_(copy_global|tma)")
# An access often shares its place in the source with a conversion, whose barrier it then is.
_MAY_WAIT = re.compile(r"convert_layout|local_(alloc|load|store)|barrier|wait|tmem|dot|mma")
EXCHANGES = ("tt.reduce", "tt.scan", "tt.histogram", "tt.gather")


class _Earlier(NamedTuple):
    """The accesses that may have run before some point, as bits."""

    every: int = 0
    unfenced: int = 0
    """These are the ones from which some way leads here without a barrier."""

    def __or__(self, other: "_Earlier") -> "_Earlier":
        return _Earlier(self.every | other.every, self.unfenced | other.unfenced)


class Barriers:
    def __init__(self, module: Module, llvm_ir: str) -> None:
        self._module, self._events = module, barriers_and_accesses(llvm_ir)
        accesses = (op for op in module.operations if ACCESS.search(op.name))
        self._bits = {op: 1 << number for number, op in enumerate(accesses)}
        self._used = {operand for op in module.operations for operand in op.operands}
        self._before: dict[Operation, _Earlier] = defaultdict(_Earlier)
        self._region(module.entry.regions[0], _Earlier())

    def __contains__(self, op: Operation) -> bool:
        may_wait = op.name in EXCHANGES or _MAY_WAIT.search(op.name)
        only_reserves = op.name.endswith("_alloc") and not op.operands
        return (
            bool(may_wait)
            and not only_reserves
            and "barrier" in self._events.get(op.inlined_at, ())
        )

    def bits(self, accesses: Iterable[Operation]) -> int:
        return sum(map(self._bits.__getitem__, accesses))

    def fenced_before(self, access: Operation) -> int:
        """The accesses from which every way to this one crosses a barrier."""
        return self._before[access].every & ~self._before[access].unfenced

    def unfenced_before(self, access: Operation) -> int:
        return self._before[access].unfenced

    def _region(self, region: list[Block], start: _Earlier) -> _Earlier:
        """Only early returns give a region several blocks, so no branch between them leads back."""
        entering, end = defaultdict(_Earlier, {region[0].label: start}), _Earlier()
        for block in region:
            state = entering[block.label]
            for op in block.operations:
                state = self._step(op, state)
            successors = block.operations[-1].successors if block.operations else []
            for label in successors:
                entering[label] |= state
            end = end if successors else end | state
        return end

    def _waits(self, access: Operation) -> tuple[bool, bool]:
        """An atomic may wait before it uses shared memory, and after it to share its result."""
        events = self._events.get(access.inlined_at, []) if "atomic" in access.name else []
        is_used = not self._used.isdisjoint(access.results)
        # On AMD, the instruction itself may have been given the place of an earlier atomic.
        middle = events.index("access") if "access" in events else len(events) - is_used
        return "barrier" in events[:middle], "barrier" in events[middle:]

    def _step(self, op: Operation, state: _Earlier) -> _Earlier:
        if op in self._bits:
            waits_first, waits_last = self._waits(op)
            self._before[op] |= _Earlier(state.every, 0 if waits_first else state.unfenced)
            unfenced = 0 if waits_first else state.unfenced
            return _Earlier(
                state.every | self._bits[op], 0 if waits_last else unfenced | self._bits[op]
            )
        if op in self:
            return _Earlier(state.every, 0)
        if op.name == "scf.if":
            return self._region(op.regions[0], state) | self._region(op.regions[1], state)
        if op.name == "scf.for":
            once = self._region(op.regions[0], state)
            twice = self._region(op.regions[0], state | once)
            # The emulator counts a loop's accesses and reductions, but not its conversions.
            waits = [each for each in op.walk() if each in self and "convert" in each.name]
            is_unseen = waits and not any(each in self._bits for each in op.walk())
            return twice if is_unseen else twice | state
        if op.name == "scf.while":
            test, body = op.regions
            for _ in range(2):
                state |= self._region(body, self._region(test, state))
            return self._region(test, state)
        if op.name == "tt.call":
            return self._region(self._module.functions[op.attributes["callee"]].regions[0], state)
        return state
