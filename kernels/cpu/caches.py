"""The sizes of this CPU's data caches."""

import os
from collections import defaultdict
from functools import cache
from pathlib import Path

_CPUS = Path("/sys/devices/system/cpu")
_TYPICAL = {1: 32 << 10, 2: 1 << 20, 3: 16 << 20}


@cache
def cache_bytes(threads: int) -> dict[int, int]:
    """The capacity of each level that `threads` threads reach together, on separate cores."""
    instances: dict[int, dict[str, int]] = defaultdict(dict)
    try:
        for cpu in os.sched_getaffinity(0):
            for index in (_CPUS / f"cpu{cpu}" / "cache").glob("index*"):
                if (index / "type").read_text().strip() != "Instruction":
                    size = int((index / "size").read_text().strip().removesuffix("K")) << 10
                    sharers = (index / "shared_cpu_list").read_text()
                    instances[int((index / "level").read_text())][sharers] = size
    except (AttributeError, OSError, ValueError):
        instances.clear()
    if not instances:
        return {level: size * (threads if level < 3 else 1) for level, size in _TYPICAL.items()}
    return {level: sum(list(instances[level].values())[:threads]) for level in sorted(instances)}
