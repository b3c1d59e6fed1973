"""Run a whole compiled kernel's PTX, thread by thread, on the interpreter for inline assembly.

It has one flat memory, and no shared memory, barriers or checks.
"""

import re

import numpy as np

from workbench.emulator.assembly import ptx
from workbench.emulator.assembly.machine import Machine
from workbench.emulator.assembly.program import Access, Jump, Special
from workbench.emulator.ir.values import DTYPES

_FUNCTION = re.compile(
    r"^(?:\.visible )?\.(?:entry|func) +(?:\([^)]*\) *)?(\w+)\([^;]*?^\{(.*?)// -- End function",
    re.M | re.S,
)
_CALL = re.compile(r"call\.uni\s*(?:\(\w+\),)?\s*(\w+),[^;]*;")
_TABLE = re.compile(r"^\.(?:global|const) .* \.b8 (\w+)\[(\d+)\] = \{(.*)\};", re.M)
_VARIABLE = re.compile(r"^\s*\.(?:local|param) .*?(\w+)(?:\[(\d+)\])?;", re.M)


def _flattened(text):
    """The kernel's name, and its body with each call written out."""
    bodies = dict(_FUNCTION.findall(re.sub(r"//(?! -- End).*|^\s*\.loc\s.*", "", text, flags=re.M)))

    def inlined(name):
        body = _CALL.sub(lambda call: called(call[1]), bodies[name])
        return "{" + re.sub(r"\bret;", "bra END;", body) + "END: }"

    def called(name):
        return inlined(name).replace(f"{name}_param_", "param").replace("func_retval", "retval")

    name = re.search(r"\.entry (\w+)", text)[1]
    return name, re.sub(r"(cvta(?:\.to)?)\.local", r"\1", inlined(name))


def run_ptx(text, programs, *arrays):
    """The kernel's arguments are pointers to `arrays`, which it changes in place."""
    threads = int(re.search(r"\.reqntid (\d+)", text)[1])
    ids, (name, body) = np.arange(programs * threads), _flattened(text)
    chunks, registers = [], {}

    def place(data):
        start = sum(map(len, chunks))
        chunks.append(np.pad(data.ravel().view(np.uint8), (0, -data.nbytes % 256)))
        return np.array([start])

    starts = [place(array) for array in arrays]
    for number, start in enumerate(starts):
        registers[f"{name}_param_{number}"] = place(start)
    for symbol, size, values in _TABLE.findall(text):
        table = np.array(values.split(","), np.uint8)
        registers[symbol] = place(np.pad(table, (0, int(size) - len(table))))
    for symbol, size in _VARIABLE.findall(body):
        size = max(int(size or 0), 32)
        registers[symbol] = place(np.zeros(len(ids) * size, np.uint8)) + ids * size
    memory = np.concatenate(chunks)
    program = ptx.parse(_VARIABLE.sub("", body), {symbol: symbol for symbol in registers})
    specials = {"tid.x": ids % threads, "ctaid.x": ids // threads}
    _run(Machine(program, registers), program, memory, specials)
    for array, (start,) in zip(arrays, starts, strict=True):
        array.ravel().view(np.uint8)[:] = memory[start : start + array.nbytes]


def _run(machine, program, memory, specials):
    index = 0
    while index < len(program):
        match (instruction := program[index]).effect:
            case Special(name):
                machine.complete(index, [specials[name]])
            case Access(action, element, count):
                active, address, *values = np.broadcast_arrays(
                    machine.active(index), *machine.compute(instruction)
                )
                words = memory.view(f"u{DTYPES[element].itemsize}")
                first = address.astype(np.int64) * active // words.itemsize
                for offset, value in enumerate(values):
                    words[first[active] + offset] = value[active]
                if action == "load":
                    machine.complete(index, [words[first + offset] for offset in range(count)])
            case Jump(to) if to <= index:
                machine.run(index, index + 1)
                index = to - 1 if machine.end_pass(index + 1).any() else index
            case Jump() | None:
                machine.run(index, index + 1)
            case _:
                raise NotImplementedError(instruction.text)
        index += 1
