"""A program's place in the grid, its prints and assertions, and what changes no value here."""

import numpy as np

from workbench.emulator.ir import Operation, Type
from workbench.emulator.ir.floats import decode, is_float
from workbench.emulator.ir.values import Array, as_unsigned, spread
from workbench.emulator.memory.state import Batch
from workbench.emulator.operations.registry import Run, operation
from workbench.triton_support.specialization import Specialization


@operation("tt.get_program_id", effect=True)
def _program_id(op: Operation, _kernel: Specialization) -> Run:
    axis = op.integer("axis")

    def run(batch: Batch) -> Array:
        if batch.launch.grid[axis] == 1:
            return np.zeros(1, np.int32)
        ids = batch.launch.program_ids(batch.programs, axis).astype(np.int32)
        return ids if np.count_nonzero(ids != ids[0]) else ids[:1]

    return run


@operation("tt.get_num_programs", effect=True)
def _num_programs(op: Operation, _kernel: Specialization) -> Run:
    axis = op.integer("axis")
    return lambda batch: np.array([batch.launch.grid[axis]], np.int32)


@operation("gpu.barrier", "ttg.barrier", "ttg.local_barrier", effect=True)
def _barrier(_op: Operation, _kernel: Specialization) -> Run:
    return lambda batch: batch.launch.clocks.pass_barrier(batch.programs)


@operation("llvm.intr.assume", effect=True)
def _assume(op: Operation, _kernel: Specialization) -> Run:
    def run(batch: Batch, condition: Array) -> None:
        if not condition.all():
            broken = np.broadcast_to(~condition, batch.programs.shape)
            program = batch.launch.coordinates(batch.programs[np.argmax(broken)])
            message = f"tl.assume is false in program {program}, and the compiler takes it as true"
            batch.launch.report("false_hint", op.location, None, message, int(broken.sum()))

    return run


@operation("tt.grid_dependency_wait", "tt.grid_dependency_launch_dependents")
def _nothing(_op: Operation, _kernel: Specialization) -> Run:
    return lambda *_: None


@operation("tt.assert", effect=True)
def _assert(op: Operation, _kernel: Specialization) -> Run:
    def run(batch: Batch, condition: Array) -> None:
        if not condition.all():
            row, *element = map(int, np.argwhere(~condition)[0])
            where = f"program {batch.launch.coordinates(batch.programs[row])}"
            where += f", element {element}" if element else ""
            message = op.attributes["message"] or "no message"
            raise batch.launch.error(op.location, f"an assertion fails in {where}: {message}")

    return run


@operation("tt.print", effect=True)
def _print(op: Operation, _kernel: Specialization) -> Run:
    prefix, in_hex = op.attributes["prefix"], op.flag("hex")
    signed = op.integers("isSigned") if op.operands else []

    def spelled(batch: Batch, value: Array, kind: Type, is_signed: int) -> list[list[str]]:
        value = spread(value, (len(batch.programs), *kind.shape)).reshape(len(batch.programs), -1)
        if kind.element == "ptr":
            value, form = batch.launch.memory.addresses(value), "#x"
        elif in_hex:
            value, form = as_unsigned(value), f"#0{2 + 2 * value.itemsize}x"
        elif is_float(kind.element):
            value, form = decode(value, kind.element), "f"
        else:
            value, form = value if is_signed else as_unsigned(value), "d"
        return [[format(item, form) for item in row] for row in value.tolist()]

    def run(batch: Batch, *values: Array) -> None:
        if not batch.launch.options.prints:
            return
        texts = [spelled(batch, *x) for x in zip(values, op.operand_types, signed, strict=True)]
        for row, program in enumerate(batch.programs):
            head = f"pid {batch.launch.coordinates(program)}"
            if not values:
                print(f"{head}{prefix}")
            for number, (kind, text) in enumerate(zip(op.operand_types, texts, strict=True)):
                operand = f"(operand {number}) " if len(values) > 1 else ""
                for index, item in zip(np.ndindex(kind.shape), text[row], strict=True):
                    print(f"{head} idx ({', '.join(map(str, index))}){prefix}{operand}{item}")

    return run
