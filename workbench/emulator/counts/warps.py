"""A launch's load instructions and sectors, which depend on how its tiles lie over the warps.

Triton's coalescing pass gives each access its layout, and the assembly its width. Each pattern of
addresses that the launch has had is then played through them.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from workbench.emulator.executor.kernel import prepared
from workbench.emulator.ir import Type
from workbench.emulator.ir.layouts import fields_of, layout_of
from workbench.emulator.ir.stages import read
from workbench.emulator.ir.values import Array
from workbench.emulator.memory.sites import Site
from workbench.emulator.memory.traffic import INACTIVE, Traffic
from workbench.emulator.operations import role_of
from workbench.lanes.layouts.memory import count_sectors
from workbench.triton_support.assembly import read_instructions
from workbench.triton_support.specialization import Specialization


class WarpCounts(NamedTuple):
    sectors: int
    load_instructions: int


def count_by_warp(source: Specialization, traffic: Traffic) -> WarpCounts:
    memo = prepared(source).memo
    if "instructions" not in memo:
        memo["instructions"] = dict(_instructions(source))
    sectors = loads = 0.0
    for site, counts in traffic.patterns.items():
        totals = np.zeros(3)
        for fingerprint, count in counts.items():
            totals += count * _play(site.patterns[fingerprint], memo["instructions"][site])
        # Where a site had more patterns than it keeps, those stand for the rest.
        scale = traffic.elements[site] / totals[0] if totals[0] else 0
        sectors += scale * totals[1]
        loads += scale * totals[2] * (not site.writes)
    return WarpCounts(round(sectors), round(loads))


def _play(pattern: Array, instructions: Array) -> Array:
    """Count the active elements, the sectors and the instructions of one program's access."""
    addresses = pattern[instructions]
    is_active = addresses != INACTIVE
    sectors = count_sectors(addresses, is_active)
    return np.array([np.count_nonzero(pattern != INACTIVE), sectors, is_active.any(1).sum()])


def _instructions(source: Specialization) -> Iterator[tuple[Site, Array]]:
    """Give each site a row for each instruction of each warp: the elements that it touches."""
    accesses = [op for op in read(source, "coalesced").operations if any(role_of(op))]
    widths = defaultdict(set)
    for instruction in read_instructions(source.compiled.asm):
        widths[instruction.role, instruction.source].add(instruction.bits // 8)

    sites = prepared(source).sites.values()
    for site in (site for site in sites if site.op.flag("assembly")):  # It has a row a thread.
        rows = np.arange(site.size).reshape(*site.tile[:1], -1)
        yield site, rows.reshape(-1, rows[: source.target.warp_size].size)

    for site, op in zip((x for x in sites if not x.op.flag("assembly")), accesses, strict=True):
        seen = widths["store" if site.writes else "load", next(iter(op.inlined_at), None)]
        if not site.tile:
            elements = np.zeros((source.options.num_warps, 1), np.int64)
        elif not seen:  # TMA moves it, by one instruction.
            elements = np.arange(site.op.operand_types[0].size)[None]
        else:
            elements = _by_instruction(site, op.operand_types[0], seen)
        # Every warp loads its copy of a small tile, and one of them writes it.
        yield site, np.unique(elements, axis=0) if site.writes else elements


def _by_instruction(site: Site, tile: Type, widths: set[int]) -> Array:
    owners, fields = layout_of(tile), fields_of(tile)
    assert owners is not None, "coalescing gives every access a blocked layout"
    per_thread, order = fields["sizePerThread"], fields["order"]
    elements = owners.elements().reshape(owners.warps, owners.lanes, -1)
    _, slots = np.unique(elements[0, 0], return_index=True)
    elements = elements[..., np.sort(slots)]  # A thread loads an element once.
    run = min(per_thread[order[0]], site.tile[order[0]]) * site.width
    vector = max((width for width in widths if width <= run), default=site.width) // site.width or 1
    by_instruction = elements.reshape(owners.warps, owners.lanes, -1, vector).swapaxes(1, 2)
    return by_instruction.reshape(-1, owners.lanes * vector)
