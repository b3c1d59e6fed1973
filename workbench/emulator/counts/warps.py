"""A launch's instructions and sectors: each pattern of addresses, played through the warps."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from workbench.emulator.counts.placement import Compiled
from workbench.emulator.ir.values import Array
from workbench.emulator.memory.traffic import INACTIVE, Traffic
from workbench.lanes.layouts.memory import count_sectors
from workbench.triton_support.specialization import Specialization

Patterns = Iterable[tuple[Array, int]]
"""One program's addresses at a site, each with the number of times that it was met."""


class WarpCounts(NamedTuple):
    sectors: int
    load_instructions: int


def count_by_warp(source: Specialization, traffic: Traffic) -> WarpCounts:
    sectors = loads = 0
    for site, counts in traffic.patterns.items():
        patterns = ((site.patterns[key], count) for key, count in counts.items())
        placement = Compiled.of(source).placements[site]
        played = play(patterns, placement.elements, traffic.elements[site])
        sectors, loads = sectors + played[0], loads + played[1] * (not site.writes)
    return WarpCounts(sectors, loads)


def play(patterns: Patterns, instructions: Array, elements: float) -> tuple[int, int]:
    """Count a site's sectors and instructions. It has touched so many `elements` in all.

    Where a site had more patterns than it keeps, those stand for the rest.
    """
    totals, rows = np.zeros(3), instructions.reshape(len(instructions), -1)
    for pattern, count in patterns:
        is_active = (addresses := pattern[rows]) != INACTIVE
        active, sectors = np.count_nonzero(pattern != INACTIVE), count_sectors(addresses, is_active)
        totals += count * np.array([active, sectors, is_active.any(1).sum()])
    scale = elements / totals[0] if totals[0] else 0
    return round(scale * totals[1]), round(scale * totals[2])
