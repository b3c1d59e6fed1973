"""The least time that a launch can take, from its counts and its card's datasheet.

Each bound lets one resource work at its peak, and all else be free. None is a prediction.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from workbench.emulator.ir.values import Array
from workbench.lanes.shapes import SECTOR_BYTES
from workbench.triton_support.targets import Target

L1_BYTES_A_CYCLE = 128
"""It is the width of the path between a multiprocessor's threads and its first cache."""
_IDLE_WORTH_NAMING = 1.1


class Bound(NamedTuple):
    """In microseconds."""

    dram_us: float
    """To read each byte once from DRAM, and to write each once."""
    arithmetic_us: float
    """For the busiest kind of unit, with the work spread evenly."""
    cache_us: float
    """To move every instruction's sectors through the L1 caches, spread evenly."""
    waves_us: float
    """For the busiest multiprocessor to do the last two, since programs cannot be split."""

    @property
    def limited_by(self) -> str:
        """The waves are never less than what they spread, so they are named only if they add."""
        even = max(self.arithmetic_us, self.cache_us)
        if self.dram_us >= self.waves_us:
            return "dram"
        if self.waves_us > _IDLE_WORTH_NAMING * even:
            return "waves"
        return "arithmetic" if self.arithmetic_us == even else "cache"


def arithmetic_us(target: Target, flops: Mapping[str, float]) -> float:
    """Units of different kinds may work at once. One that the card lacks counts as its fastest."""
    fastest = max(target.tflops.values())
    times = (amount / target.tflops.get(unit, fastest) / 1e6 for unit, amount in flops.items())
    return max(times, default=0.0)


def bound(
    target: Target,
    programs: int,
    dram_bytes: float,
    flops: Mapping[str, float],
    sectors: float,
    work: Array | None,
) -> Bound:
    """`work` is how the arithmetic falls on the programs or on a sample, if that is known."""
    arithmetic, count = arithmetic_us(target, flops), target.multiprocessors
    cache = sectors * SECTOR_BYTES / L1_BYTES_A_CYCLE / count / target.clock_mhz
    mean_share = max(count / max(programs, 1), 1)
    busiest = mean_share
    if programs and work is not None and work.any():
        # Of the k longest programs, some multiprocessor runs at least k / count, rounded up.
        shares = np.sort(work)[::-1] / work.mean() / programs
        longest = np.arange(1, len(work) + 1) * programs // len(work)
        busiest = max(float((shares * np.ceil(longest / count)).max()) * count, mean_share)
    is_even = work is not None and work.min() == work.max()
    waves = math.ceil(programs / count) * count / max(programs, 1) if is_even else mean_share
    dram = dram_bytes / target.gb_per_s / 1e3
    return Bound(dram, arithmetic, cache, max(arithmetic * busiest, cache * waves))
