"""A launch's load instructions and sectors, which depend on how its tiles lie over the warps.

Triton's coalescing pass gives each access its layout, and the assembly its width. Each pattern of
addresses that the launch has had is then played through them.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from workbench import lanes
from workbench.emulator.counts.traffic import INACTIVE, SECTOR_BYTES, Traffic
from workbench.emulator.executor.kernel import prepared
from workbench.emulator.executor.sites import Site
from workbench.emulator.executor.values import Array
from workbench.triton_support.assembly import read_instructions
from workbench.triton_support.specialization import Specialization

_ACCESS = re.compile(r"tt\.(?:load|store|atomic_\w+) .*")
_BLOCKED = re.compile(r"^(#\w+) = #ttg\.blocked<\{(.*)\}>", re.M)
_POINTERS = re.compile(r"tensor<[\dx]+x!tt\.ptr<[^>]*>, (#\w+)>")
_LOCATION = re.compile(r"^(#loc\d*) = loc\((.*)\)$", re.M)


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
        scale = traffic.lanes[site] / totals[0] if totals[0] else 0
        sectors += scale * totals[1]
        loads += scale * totals[2] * (not site.writes)
    return WarpCounts(round(sectors), round(loads))


def _play(pattern: Array, instructions: Array) -> Array:
    """The active lanes, the sectors and the instructions of one program's access."""
    addresses = pattern[instructions]
    is_active = addresses != INACTIVE
    ordered = np.sort(np.where(is_active, addresses // SECTOR_BYTES, INACTIVE), 1)
    new = (np.diff(ordered, axis=1, prepend=INACTIVE) != 0) & (ordered != INACTIVE)
    return np.array([np.count_nonzero(pattern != INACTIVE), new.sum(), is_active.any(1).sum()])


def _instructions(source: Specialization) -> Iterator[tuple[Site, Array]]:
    """For each site, a row for each instruction of each warp: the elements that it touches."""
    text, warps = source.coalesced_ir, source.options.num_warps
    layouts, locations = dict(_BLOCKED.findall(text)), dict(_LOCATION.findall(text))
    widths = defaultdict(set)
    for instruction in read_instructions(source.compiled.asm):
        widths[instruction.role, instruction.source].add(instruction.bits // 8)

    for site, line in zip(prepared(source).sites.values(), _ACCESS.findall(text), strict=True):
        alias = _POINTERS.search(line)
        seen = widths["store" if site.writes else "load", _line_and_column(line, locations)]
        if not site.tile or alias is None or alias[1] not in layouts:
            elements = np.zeros((warps, 1), np.int64)
        elif not seen:  # The copy engine moves it, by one instruction.
            elements = np.arange(site.op.operand_types[0].size)[None]
        else:
            elements = _by_instruction(site, layouts[alias[1]], seen)
        # Every warp loads its copy of a small tile, and one of them writes it.
        yield site, np.unique(elements, axis=0) if site.writes else elements


def _by_instruction(site: Site, layout: str, widths: set[int]) -> Array:
    fields = json.loads("{" + re.sub(r"(\w+) =", r'"\1":', layout) + "}")
    per_thread, order = fields["sizePerThread"], fields["order"]
    owners = lanes.blocked(
        site.tile, per_thread, fields["threadsPerWarp"], fields["warpsPerCTA"], order
    )
    elements = owners.elements().reshape(owners.warps, owners.lanes, -1)
    _, slots = np.unique(elements[0, 0], return_index=True)
    elements = elements[..., np.sort(slots)]  # A thread loads an element once.
    run = min(per_thread[order[0]], site.tile[order[0]]) * site.width
    vector = max((width for width in widths if width <= run), default=site.width) // site.width or 1
    by_instruction = elements.reshape(owners.warps, owners.lanes, -1, vector).swapaxes(1, 2)
    return by_instruction.reshape(-1, owners.lanes * vector)


def _line_and_column(text: str, locations: dict[str, str]) -> tuple[int, int] | None:
    """The innermost of an operation's locations, which is the one that the assembly names."""
    found = re.search(r'(#loc\d*)|":(\d+):(\d+)', text)
    if found and found[1]:
        return _line_and_column(locations[found[1]], locations)
    return (int(found[2]), int(found[3])) if found else None
