"""The bytes that a launch asks for, and the patterns of addresses in which it does."""

from collections import Counter, defaultdict
from functools import cache

import numpy as np

from workbench.emulator.ir.values import Array
from workbench.emulator.memory.footprints import Footprint
from workbench.emulator.memory.sites import Site
from workbench.emulator.native import checks
from workbench.emulator.native.regions import ADDRESS, REGION_BITS
from workbench.lanes.shapes import SECTOR_BYTES

INACTIVE = np.iinfo(np.int64).min

_MOST_PATTERN_ELEMENTS = 1 << 17  # Of one site; but it always keeps a few.
_FEW_PATTERNS = 8
_LAUNCHES_KEPT = 4  # A site keeps as many patterns as so many launches may bring.


class Traffic:
    def __init__(self) -> None:
        self.bytes_read = self.bytes_written = self.unique_bytes = 0
        self.patterns: dict[Site, dict[int, int]] = defaultdict(dict)
        """How often each site had each of the patterns that it keeps."""
        self.elements: dict[Site, int] = defaultdict(int)
        self.masked: set[Site] = set()
        """At these sites, a mask has left some element out."""

    def add(self, site: Site, footprint: Footprint, sharers: int) -> None:
        """`sharers` programs have made each of the footprint's accesses."""
        runs, regions, elements = footprint.runs, footprint.regions, footprint.elements * sharers
        self.elements[site] += elements
        if footprint.is_masked:
            self.masked.add(site)
        if site.reads:
            self.bytes_read += elements * site.width
            self.unique_bytes += checks.touch(runs, regions, site.width, False)
        if site.writes:
            self.bytes_written += elements * site.width
            self.unique_bytes += checks.touch(runs, regions, site.width, True)

        size, counts = site.size, self.patterns[site]
        found = np.empty(footprint.shape[0], np.int64)
        checks.fingerprints(runs, footprint.heads, footprint.tails, regions, _salts(size), found)
        hashes = found.tolist()
        are_alike = hashes.count(hashes[0]) == len(hashes)
        seen = {hashes[0]: len(hashes)} if are_alike else Counter(hashes)
        for fingerprint, count in seen.items():
            if fingerprint not in counts and len(counts) >= most_patterns(size):
                continue
            if fingerprint not in site.patterns:
                if counts and len(site.patterns) >= _LAUNCHES_KEPT * most_patterns(size):
                    continue
                program = footprint.program(hashes.index(fingerprint))
                site.patterns[fingerprint] = _pattern(*program, regions)
            counts[fingerprint] = counts.get(fingerprint, 0) + count * sharers


def most_patterns(size: int) -> int:
    """How many patterns a launch keeps of a tile of this size."""
    return max(_MOST_PATTERN_ELEMENTS // size, _FEW_PATTERNS)


def _pattern(pointers: Array, mask: Array, regions: Array) -> Array:
    """One program's addresses, from the sector of its first element."""
    region = np.clip(pointers[0] + (1 << REGION_BITS - 1) >> REGION_BITS, 0, len(regions) - 1)
    offsets = pointers - pointers[0] + (pointers[0] + regions[region, ADDRESS]) % SECTOR_BYTES
    return np.where(mask, offsets, INACTIVE) if len(mask) else offsets


@cache
def _salts(size: int) -> Array:
    """Running sums, from 0, of a random number for each element, and of that times its index."""
    salts = np.random.default_rng(0).integers(1, 2**62, size) | 1
    return np.pad([salts, salts * np.arange(size)], ((0, 0), (1, 0))).cumsum(1)
