"""The table of operations: the emulator against the oracle, and against a card if there is one.

A failure lists every row that differs, so that one visit to a card shows them all.
"""

import numpy as np
import pytest

from tests import libdevice_table, operation_table
from tests.table_runs import differences, emulated, run
from tests.tiles import require_fp8_casts
from workbench.codegen.inspection import device_target
from workbench.triton_support.targets import TARGETS

GROUPS = operation_table.GROUPS | libdevice_table.GROUPS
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
        for fault in differences(
            row, ours, np.ma.array(real, mask=row.spoilt), row.ulps + row.card_ulps
        )
    ]
    assert not faults, "\n".join(["The emulator's value comes first.", *faults])
