"""Rewrite each `tl.inline_asm_elementwise` as operations that the executor knows.

Assembly that only computes becomes one operation, between those that pack its operands and unpack
its results. Any other is cut at each instruction that has an effect, and the effect becomes one of
Triton's operations. The registers go from each stretch to the next as one tile of integers:

    state, mask, address = compute(operands)        ld.global.b32 $0, [$1];
    loaded = tt.load(pointers(address), mask)
    results = compute(state, loaded)                shl.b32 $0, $0, 3;

What jumps back goes in an `scf.while`, so the scheduler lets other programs run while it spins.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np

from workbench.emulator.assembly.machine import PLACE, Machine
from workbench.emulator.assembly.program import (
    Access,
    AssemblyError,
    Barrier,
    Fence,
    Jump,
    Special,
    maybe_unset,
    origins,
)
from workbench.emulator.ir import Module, Operation, Type
from workbench.emulator.ir.values import Array, as_bits
from workbench.emulator.memory.state import Batch
from workbench.emulator.operations.inline_assembly import effects
from workbench.emulator.operations.inline_assembly.binding import bind
from workbench.emulator.operations.inline_assembly.builder import Builder, Value
from workbench.emulator.operations.inline_assembly.packs import (
    from_registers,
    packs_of,
    per_register,
    to_registers,
)
from workbench.triton_support.specialization import Specialization

NAME = "tt.elementwise_inline_asm"


def expand_assembly(module: Module, kernel: Specialization) -> Module:
    """Rewrite the blocks of `module` in place. What cannot be rewritten says what it lacks."""
    if not module.named(NAME):
        return module
    blocks = [block for op in module.operations for region in op.regions for block in region]
    numbers = [x for block in blocks for x in block.parameters]
    fresh = count(1 + max(numbers + [x for op in module.operations for x in op.results]))
    for block in blocks:
        block.operations = [
            new for op in block.operations for new in _rewritten(op, module, kernel, fresh)
        ]
    return Module(module.functions)


def _rewritten(
    op: Operation, module: Module, kernel: Specialization, fresh: Iterator[int]
) -> list[Operation]:
    try:
        return _Expansion(op, module, kernel, fresh).run() if op.name == NAME else [op]
    except AssemblyError as lacking:
        op.attributes["lacking"] = str(lacking)
        return [op]


class _Entry(NamedTuple):
    """Where the next stretch starts, and how it fills the registers from these values."""

    start: int
    values: list[Value]
    fill: Callable[..., None]


class _Expansion:
    def __init__(
        self, op: Operation, module: Module, kernel: Specialization, fresh: Iterator[int]
    ) -> None:
        self._op, self._module, self._kernel, self._build = op, module, kernel, Builder(op, fresh)
        self._binding = bind(op, kernel.target)
        self._program = program = self._binding.program
        self._jumps_back = [
            (each.effect.to, index)
            for index, each in enumerate(program)
            if isinstance(each.effect, Jump) and each.effect.to <= index
        ]
        found = [each.effect for each in program if not isinstance(each.effect, Jump | None)]
        # Threads that hold copies of an element all run. Only atomics and their numbers show that.
        needs_threads = any(
            (isinstance(each, Special) and each.name in effects.OF_THREADS)
            or (isinstance(each, Access) and each.action not in ("load", "store"))
            for each in found
        )
        self._packs = packs_of(op, kernel, needs_runs=bool(found), needs_threads=needs_threads)
        inputs = [name for names in self._binding.inputs for name in names]
        outputs = [name for names in self._binding.outputs for name in names]
        self._unset = maybe_unset(program, inputs, outputs)
        read = [name for each in program for name in (*each.reads, *each.writes)]
        self._registers = list(dict.fromkeys([PLACE, *outputs, *read]))

    def run(self) -> list[Operation]:
        entry, program = self._enter(), self._program
        # No thread passes a barrier while another still spins, so each lies outside the loops.
        barriers = [i for i, each in enumerate(program) if isinstance(each.effect, Barrier)]
        if any(to <= barrier < index for to, index in self._jumps_back for barrier in barriers):
            raise AssemblyError("assembly that has a barrier in a loop")
        for stop in (*barriers, len(program)):
            if any(entry.start <= index < stop for _, index in self._jumps_back):
                (state,) = self._stretch(entry, entry.start)
                state = self._build.repeat(state, partial(self._one_pass, entry.start, stop))
                entry = self._resume(stop, state)
            entry = self._effects(entry, min(stop + 1, len(program)))
        self._leave(entry)
        return self._build.operations

    def _type(self, element: str, width: int = 1) -> Type:
        return Type((*self._packs.shape, width), element)

    def _enter(self) -> _Entry:
        build, packs, values = self._build, self._packs, []
        for operand in map(Value, self._op.operands, self._op.operand_types):
            if operand.type.element == "ptr":
                (operand,) = build.emit("tt.ptr_to_int", [operand], [Type(packs.tile, "i64")])
            kind = self._type(operand.type.element, packs.size)
            values.append(build.apply("asm.move", packs.pack, kind, operand))
        if self._unset:
            shape = (1,) * (len(packs.shape) + 2)
            names = ", ".join(sorted(name.split()[0] for name in self._unset))
            unset = np.ones(shape, bool), f"the assembly may leave a register unset ({names})"
            zero = partial(np.zeros, shape, np.int64)
            values.append(
                build.apply("asm.checked", zero, self._type("i64"), find_undefined=lambda: unset)
            )

        def fill(machine: Machine, *rows: Array) -> None:
            for name in self._unset:
                machine.registers[name] = rows[-1][:, 0]
            for names, x in zip(self._binding.inputs, rows, strict=False):
                words = to_registers(x, packs.size // len(names))
                machine.registers.update(zip(names, words, strict=True))

        return _Entry(0, values, fill)

    def _resume(self, start: int, state: Value, given: Sequence[Value] = ()) -> _Entry:
        """`given` is what the effect of the instruction before `start` gave."""

        def fill(machine: Machine, state: Array, *given: Array) -> None:
            machine.registers.update(zip(self._registers, state.T, strict=True))
            if given:
                machine.complete(start - 1, list(as_bits(given[0]).T))

        return _Entry(start, [state, *given], fill)

    def _compute(
        self, entry: _Entry, stop: int, types: list[Type], finish: Callable[[Machine], list[Array]]
    ) -> list[Value]:
        def function(*rows: Array) -> list[Array]:
            entry.fill(machine := Machine(self._program, {}), *rows)
            machine.run(entry.start, stop)
            return finish(machine)

        flops = sum((Counter(x.flops) for x in self._program[entry.start : stop]), Counter[str]())
        total = {unit: each * self._type("i1").size for unit, each in flops.items()}
        return self._build.emit("asm.compute", entry.values, types, function=function, flops=total)

    def _stretch(
        self,
        entry: _Entry,
        stop: int,
        types: Sequence[Type] = (),
        finish: Callable[[Machine], list[Array]] = lambda _: [],
    ) -> list[Value]:
        """Run up to `stop`. The results are what `finish` gives, and then the state."""

        def with_state(machine: Machine) -> list[Array]:
            results = finish(machine)
            return [*results, _columns([machine.read(x, np.int64) for x in self._registers])]

        state = self._type("i64", len(self._registers))
        return self._compute(entry, stop, [*types, state], with_state)

    def _one_pass(self, start: int, stop: int, state: Value) -> list[Value]:
        entry = self._effects(self._resume(start, state), stop)
        again, state = self._stretch(
            entry, stop, [self._type("i1")], lambda machine: [machine.end_pass(stop)[:, None]]
        )
        return [self._build.any_of(again), state]

    def _effects(self, entry: _Entry, stop: int) -> _Entry:
        for index in range(entry.start, stop):
            if isinstance(effect := self._program[index].effect, Access):
                entry = self._access(entry, index, effect)
            elif not isinstance(effect, Jump | None):
                entry = self._other_effect(entry, index)
        return entry

    def _access(self, entry: _Entry, index: int, access: Access) -> _Entry:
        instruction, kind = self._program[index], self._type(access.element, access.count)

        def operands(machine: Machine) -> list[Array]:
            active, (address, *elements) = machine.active(index), machine.compute(instruction)
            groups = [elements[i : i + access.count] for i in range(0, len(elements), access.count)]
            values = [from_registers(each, access.element, 1) for each in groups]
            return [active[:, None], (as_bits(address) * active)[:, None], *values]

        values = [kind] * {"load": 0, "cas": 2}.get(access.action, 1)
        mask, address, *values_, state = self._stretch(
            entry, index, [self._type("i1"), self._type("i64"), *values], operands
        )
        base = self._base(instruction.sources[0].value)
        pointers = effects.pointers_to(self._build, access, address, base)
        given = effects.make_access(self._build, access, pointers, mask, values_)
        return self._resume(index + 1, state, given if instruction.writes else ())

    def _base(self, register: str | Array) -> Value | None:
        """The pointer that an address was worked out from, if just one can be."""
        sources = origins(self._program, register) if isinstance(register, str) else {""}
        casts = {op.results[0]: op for op in self._module.named("tt.ptr_to_int")}
        found = []
        for number, kind, names in zip(
            self._op.operands, self._op.operand_types, self._binding.inputs, strict=True
        ):
            if cast := casts.get(number):
                number, kind = cast.operands[0], cast.operand_types[0]
            if kind.element == "ptr":
                found += [(Value(number, kind), i) for i, x in enumerate(names) if x in sources]
        if len(found) != 1 or "" in sources:
            return None
        ((base, column),) = found
        kind = base.type._replace(shape=self._type("ptr").shape)
        return self._build.apply(
            "asm.move", lambda x: self._packs.pack(x)[..., [column]], kind, base
        )

    def _other_effect(self, entry: _Entry, index: int) -> _Entry:
        build, instruction, given = self._build, self._program[index], []
        active, state = self._stretch(
            entry, index, [self._type("i1")], lambda machine: [machine.active(index)[:, None]]
        )
        match instruction.effect:
            case Special(name):
                given = [effects.read_special(build, name, self._packs, self._kernel)]
            case Fence(order):
                nowhere = build.emit("ub.poison", [], [Type((), "ptr", "i8")])
                attributes = {"assembly": "true", "sem": effects.ORDERS[order]}
                fence = partial(build.emit, "asm.fence", nowhere, attributes=attributes)
                build.when(build.any_of(active), fence)
            case Barrier(threads):
                if threads not in (None, self._kernel.threads):
                    raise AssemblyError(f"a barrier for some of the threads, {instruction.text!r}")
                build.when(build.any_of(active), partial(build.emit, "gpu.barrier", []))
            case _:
                goes_on = build.apply(
                    "asm.control", np.logical_not, Type((), "i1"), build.any_of(active)
                )
                build.emit("tt.assert", [goes_on], attributes={"message": "the assembly traps"})
        return self._resume(index + 1, state, given)

    def _leave(self, entry: _Entry) -> None:
        op, build, packs = self._op, self._build, self._packs
        elements = ["i64" if x.element == "ptr" else x.element for x in op.result_types]

        def results(machine: Machine) -> list[Array]:
            return [
                from_registers(
                    [machine.registers.get(name, np.zeros(1, np.uint8)) for name in names],
                    element,
                    per_register(element, packs.size),
                )
                for names, element in zip(self._binding.outputs, elements, strict=True)
            ]

        types = [self._type(element, packs.size) for element in elements]
        packed = self._compute(entry, len(self._program), types, results)
        for value, number, kind in zip(packed, op.results, op.result_types, strict=True):
            if packs.threads is not None and any(
                number in x.operands for x in self._module.operations
            ):
                build.emit("asm.effect", [value], function=self._check_copies)
            tile = build.apply(
                "asm.move", packs.unpack, Type(packs.tile, value.type.element), value
            )
            if kind.element == "ptr":
                build.emit("tt.int_to_ptr", [tile], [kind])
            build.operations[-1].results = [number]

    def _check_copies(self, batch: Batch, packed: Array) -> None:
        copied = self._packs.pack(self._packs.unpack(packed))
        assert self._packs.elements is not None
        if ((as_bits(copied) != as_bits(packed)) & (self._packs.elements >= 0)).any():
            raise batch.launch.error(
                self._op.location,
                "the emulator cannot run assembly that gives the threads which share an element "
                f"different values of it, as {self._program[0].text!r} and what follows do.",
            )


def _columns(values: list[Array]) -> Array:
    return np.stack(np.broadcast_arrays(*values), 1)
