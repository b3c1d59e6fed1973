"""The bytes that a launch asks for, and the patterns of addresses in which it does."""

from collections import Counter, defaultdict
from functools import cache

import numpy as np

from workbench.emulator.executor.sites import Site
from workbench.emulator.executor.values import Array
from workbench.kernels.cpu.emulation import checks
from workbench.kernels.cpu.emulation.regions import ADDRESS, REGION_BITS

SECTOR_BYTES = 32
INACTIVE = np.iinfo(np.int64).min

_READ, _WRITTEN = np.array([1], np.uint8), np.array([2], np.uint8)
_MOST_PATTERN_LANES = 1 << 17  # Of one site; but it always keeps a few.
_FEW_PATTERNS = 8


class Traffic:
    def __init__(self) -> None:
        self.bytes_read = self.bytes_written = self.unique_bytes = 0
        self.patterns: dict[Site, Counter[int]] = defaultdict(Counter)
        """How often each site had each of the patterns that it keeps."""
        self.lanes: Counter[Site] = Counter()

    def add(self, site: Site, pointers: Array, mask: Array, regions: Array, sharers: int) -> None:
        lanes = int(np.count_nonzero(mask) if len(mask) else len(pointers)) * sharers
        self.lanes[site] += lanes
        if site.reads:
            self.bytes_read += lanes * site.width
            self.unique_bytes += checks.touch(pointers, mask, regions, site.width, _READ)
        if site.writes:
            self.bytes_written += lanes * site.width
            self.unique_bytes += checks.touch(pointers, mask, regions, site.width, _WRITTEN)

        size, counts = site.op.operand_types[0].size, self.patterns[site]
        hashes = checks.fingerprints(pointers, mask, regions, _salts(size)).tolist()
        for fingerprint, count in Counter(hashes).items():
            has_room = len(site.patterns) < max(_MOST_PATTERN_LANES // size, _FEW_PATTERNS)
            if fingerprint not in site.patterns and (has_room or not counts):
                tile = slice(start := hashes.index(fingerprint) * size, start + size)
                site.patterns[fingerprint] = _pattern(pointers[tile], mask[tile], regions)
            if fingerprint in site.patterns:
                counts[fingerprint] += count * sharers


def _pattern(pointers: Array, mask: Array, regions: Array) -> Array:
    """One program's addresses, from the sector of its first lane."""
    region = np.clip(pointers[0] + (1 << REGION_BITS - 1) >> REGION_BITS, 0, len(regions) - 1)
    offsets = pointers - pointers[0] + (pointers[0] + regions[region, ADDRESS]) % SECTOR_BYTES
    return np.where(mask, offsets, INACTIVE) if len(mask) else offsets


@cache
def _salts(size: int) -> Array:
    return np.random.default_rng(0).integers(1, 2**62, size) | 1
