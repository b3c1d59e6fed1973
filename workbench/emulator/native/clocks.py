"""Move programs on from one access to the next.

`table` has a row for each program, or none while all are at their start. Programs may repeat in a
batch, as they do in a combiner, and then move on once.
"""

import numpy as np

from workbench.emulator.native.races import BARRIER_SHIFT, SITE_BITS, WARP_BITS
from workbench.emulator.native.regions import Array, compiled

BARRIERS, LAST_SITE, EPOCH = range(3)
"""The barriers that a program has passed, its last site plus one, and its epoch or 0."""
COLUMNS = 3
_MOST_BARRIERS = 32749  # It fits their bits, and is no loop's round number of iterations.


@compiled
def pass_barrier(table: Array, programs: Array) -> None:
    passed = np.empty(len(programs), np.int32)
    for row, program in enumerate(programs):
        passed[row] = table[program % len(table), BARRIERS] + 1
    for row, program in enumerate(programs):
        table[program % len(table), BARRIERS] = passed[row]


@compiled
def reach(
    table: Array,
    programs: Array,
    site: int,
    has_details: bool,
    is_separated: Array,
    epochs: Array,
    details: Array,
) -> None:
    """`is_separated` is empty for a site that the compiler has dropped."""
    for row, program in enumerate(programs):
        epochs[row], details[row] = program % (1 << 30) + 1, 0  # That is its first epoch.
        if len(table):
            own = table[program % len(table)]
            epochs[row], details[row] = max(epochs[row], own[EPOCH]), own[BARRIERS]
            if len(is_separated):
                details[row] += is_separated[own[LAST_SITE] - 1, site]
    for row, program in enumerate(programs):
        if len(is_separated):
            own = table[program % len(table)]
            own[BARRIERS], own[LAST_SITE] = details[row], site + 1
        barriers = details[row] % _MOST_BARRIERS << BARRIER_SHIFT
        details[row] = (barriers | site % (1 << SITE_BITS) << WARP_BITS) * has_details
