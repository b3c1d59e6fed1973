"""The table of operations: the emulator against the oracle, and against a card if there is one.

A failure lists every row that differs, so that one visit to a card shows them all.
"""

import numpy as np
import pytest
import torch

import workbench as wb
from tests import libdevice_table, operation_table
from tests.arithmetic_oracle import E4M3, E5M2, F64, FNUZ, last_place
from tests.operation_table import SIZE
from tests.tiles import jit, require_fp8_casts
from workbench.codegen.inspection import device_target
from workbench.triton_support.targets import TARGETS

GROUPS = operation_table.GROUPS | libdevice_table.GROUPS
FP8_NAMES = {E4M3: "float8e4nv", E5M2: "float8e5", FNUZ[0]: "float8e4b8", FNUZ[1]: "float8e5b16"}
BLOCK = 256
TARGETS_BY_GROUP = {  # Those whose code differs.
    "casts from int": "sm_80 sm_90 gfx942",
    "fp8": "sm_80 sm_89 sm_90 gfx90a gfx942 gfx950",
    "arithmetic on float32": "sm_80 sm_90 gfx942",
    "integer": "sm_90",
    "": "sm_90 gfx950",
}
CASES = [
    (group, target)
    for group in GROUPS
    for target in next(v for k, v in TARGETS_BY_GROUP.items() if group.startswith(k)).split()
]


@pytest.fixture(autouse=True)
def special_values_are_meant():
    with np.errstate(all="ignore"):
        yield


def run(rows):
    """Each row's results, from one launch on "cuda". An array has a slot of SIZE 8-byte words."""
    slots, lines = [], [f"index = tl.program_id(0) * {BLOCK} + tl.arange(0, {BLOCK})"]

    def pointers(base, slot, dtype):
        element = FP8_NAMES.get(dtype, dtype.name)
        return f"({base} + {slot * SIZE}).to(tl.pointer_type(tl.{element})) + index"

    for number, row in enumerate(rows):
        for name, x in zip("xyz", row.operands, strict=False):
            lines.append(f"{name} = tl.load({pointers('in_ptr', len(slots), x.dtype)})")
            slots.append(np.resize(x, 8 * SIZE // x.itemsize).view(np.int64))
        lines.append(f"tl.store({pointers('out_ptr', number, row.dtype)}, {row.expression})")
    kernel = jit("\n    ".join(["@triton.jit\ndef table(in_ptr, out_ptr):", *lines]) + "\n")
    out = torch.zeros(len(rows), SIZE, dtype=torch.int64, device="cuda")
    kernel[(SIZE // BLOCK,)](torch.from_numpy(np.stack(slots)).cuda(), out)
    results = zip(rows, out.cpu().numpy(), strict=True)
    return [words.view(row.dtype)[: len(row.expected)] for row, words in results]


def emulated(rows, target):
    with wb.emulate(target, waive="undefined_cast") as gpu:
        results = run(rows)
    assert not gpu.findings
    return results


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


@pytest.mark.parametrize(("group", "target"), CASES)
def test_against_the_oracle(group, target):
    if "fp8" in group:
        require_fp8_casts(target)
    rows = list(GROUPS[group](TARGETS[target]))
    results = zip(rows, emulated(rows, target), strict=True)
    faults = [x for row, ours in results for x in differences(row, ours, row.expected, row.ulps)]
    assert not faults, "\n".join(faults)


@pytest.mark.needs_gpu
@pytest.mark.parametrize("group", GROUPS)
def test_against_the_card(group):
    target = device_target("cuda")
    rows = list(GROUPS[group](TARGETS[target]))
    faults = [
        fault
        for row, ours, real in zip(rows, emulated(rows, target), run(rows), strict=True)
        for fault in differences(row, ours, real, row.ulps + row.card_ulps)
    ]
    assert not faults, "\n".join(["The emulator's value comes first.", *faults])
