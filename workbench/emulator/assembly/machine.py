"""Run instructions on many threads at once.

A register is an array of integers with an entry for each thread, or with one for all. It has the
type of the instruction that wrote it, so a signed value extends its sign into a wider register.

The machine only goes forward. Each thread has the place at which it resumes, and takes no part in
the instructions before that. A thread that jumps back sits out the rest of the pass, and whoever
runs the machine makes passes until all have finished.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.emulator.assembly.program import Instruction, Jump, Program
from workbench.emulator.ir.values import Array

PLACE = "place to resume"
"""The name of the register that holds it. No assembly can spell this."""
_NEXT_PASS = 1 << 32
_ZERO = np.zeros(1, np.uint8)


class Machine:
    def __init__(self, program: Program, registers: dict[str, Array]) -> None:
        self._program, self.registers = program, registers

    def read(self, name: str, dtype: Any) -> Array:
        return self.registers.get(name, _ZERO).astype(dtype, copy=False)

    def run(self, start: int, stop: int) -> None:
        """Run some instructions, none of which has an effect other than a jump."""
        for index in range(start, stop):
            instruction, active = self._program[index], self.active(index)
            if not active.any():
                continue
            if isinstance(jump := instruction.effect, Jump):
                place = jump.to + _NEXT_PASS * (jump.to <= index)
                self._write([PLACE], [np.array([place])], active)
            else:
                self._write(instruction.targets, self.compute(instruction), active)

    def active(self, index: int) -> Array:
        """Which threads take part in an instruction."""
        active: Array = self.read(PLACE, np.int64) <= index
        if guard := self._program[index].guard:
            active = active & (self.read(guard.register, bool) == guard.wanted)
        return active

    def compute(self, instruction: Instruction) -> Sequence[Array]:
        values = [
            self.read(value, dtype) if isinstance(value, str) else value
            for value, dtype in instruction.sources
        ]
        return _several(instruction.compute(*values))

    def complete(self, index: int, values: Sequence[Array]) -> None:
        """Take in what an instruction's effect has given."""
        instruction = self._program[index]
        self._write(
            instruction.targets, _several(instruction.complete(*values)), self.active(index)
        )

    def end_pass(self, stop: int) -> Array:
        """End a pass over the instructions before `stop`. Returns which threads need another."""
        place = self.read(PLACE, np.int64)
        again: Array = place >= _NEXT_PASS
        self.registers[PLACE] = np.where(again, place - _NEXT_PASS, np.maximum(place, stop))
        return again

    def _write(self, names: Sequence[str | None], values: Sequence[Array], active: Array) -> None:
        for name, value in zip(names, values, strict=True):
            if name and active.all():
                self.registers[name] = value
            elif name:
                old = self.registers.get(name, np.zeros(1, value.dtype))
                dtype = value.dtype if old.dtype == value.dtype else np.int64
                self.registers[name] = np.where(active, value.astype(dtype), old.astype(dtype))


def _several(values: Array | Sequence[Array]) -> Sequence[Array]:
    return [values] if isinstance(values, np.ndarray) else values
