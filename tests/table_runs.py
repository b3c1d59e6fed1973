"""Run rows of the table of operations as one kernel, and compare two results of a row."""

import numpy as np
import torch

import workbench as wb
from tests.arithmetic_oracle import E4M3, E5M2, F64, FNUZ, last_place
from tests.operation_table import SIZE
from tests.ptx_kernel import run_ptx
from tests.tiles import jit

FP8_NAMES = {E4M3: "float8e4nv", E5M2: "float8e5", FNUZ[0]: "float8e4b8", FNUZ[1]: "float8e5b16"}
BLOCK = 256


def _launch(rows):
    """Give the compiled kernel, its input and its output. An array has a slot of 8-byte words."""
    size = max(SIZE, *(len(row.operands[0]) for row in rows))
    slots, lines = [], [f"index = tl.program_id(0) * {BLOCK} + tl.arange(0, {BLOCK})"]

    def pointers(base, slot, dtype):
        element = FP8_NAMES.get(dtype, dtype.name)
        return f"({base} + {slot * size}).to(tl.pointer_type(tl.{element})) + index"

    for number, row in enumerate(rows):
        for name, x in zip("xyzu", row.operands, strict=False):
            lines.append(f"{name} = tl.load({pointers('in_ptr', len(slots), x.dtype)})")
            slots.append(np.resize(x, 8 * size // x.itemsize).view(np.int64))
        lines.append(f"tl.store({pointers('out_ptr', number, row.dtype)}, {row.expression})")
    kernel = jit("\n    ".join(["@triton.jit\ndef table(in_ptr, out_ptr):", *lines]) + "\n")
    given, out = np.stack(slots), torch.zeros(len(rows), size, dtype=torch.int64, device="cuda")
    compiled = kernel[(size // BLOCK,)](torch.from_numpy(given).cuda(), out)
    return compiled, given, out.cpu().numpy()


def _results(rows, out):
    return [x.view(row.dtype)[: len(row.operands[0])] for row, x in zip(rows, out, strict=True)]


def run(rows):
    """Each row's results, from one launch on "cuda"."""
    return _results(rows, _launch(rows)[2])


def _emulate(rows, target):
    with wb.emulate(target, waive="undefined_cast") as gpu:
        launched = _launch(rows)
    assert not gpu.findings
    return launched


def emulated(rows, target):
    return _results(rows, _emulate(rows, target)[2])


def emulated_and_compiled(rows, target):
    """Each row's results from the emulator, and from the PTX that the kernel compiles to."""
    compiled, given, ours = _emulate(rows, target)
    run_ptx(compiled.asm["ptx"], ours.shape[1] // BLOCK, given, theirs := np.zeros_like(ours))
    return _results(rows, ours), _results(rows, theirs)


def differences(row, found, expected, ulps):
    known, expected = ~np.ma.getmaskarray(expected), np.ma.getdata(expected)
    if row.dtype.kind in "iu":
        agrees = found == expected
    else:
        found, expected = found.astype(F64), expected.astype(F64)
        is_near = np.abs(found - expected) <= ulps * last_place(expected, row.dtype)
        agrees = (found == expected) | (is_near & np.isfinite(expected))
        if row.signs_zeros and not np.any(ulps):
            agrees &= np.signbit(found) == np.signbit(expected)
        agrees |= np.isnan(found) & np.isnan(expected)
    wrong = np.flatnonzero(known & ~agrees)
    for i in wrong[:3]:
        given = ", ".join(str(x[i]) for x in row.operands)
        yield (
            f"{row.expression} of {row.operands[0].dtype} ({given}) as {row.dtype} is "
            f"{found[i]}, not {expected[i]}; {len(wrong)} differ"
        )
