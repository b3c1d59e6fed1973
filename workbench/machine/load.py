"""Whether other work had the processor while a probe ran."""

import os
import time
from contextlib import suppress
from pathlib import Path

from workbench.machine.fingerprint import usable_cores

_LEAST_SERVED = 0.75  # Of the time that our threads asked for.
_MOST_TAKEN = 0.25  # Of the time of the cores that we may use.


class LoadMeter:
    """Start it before work that keeps `threads` threads running."""

    def __init__(self, threads: int) -> None:
        self._cores = set(usable_cores())
        self._threads = min(threads, len(self._cores))
        self._start = self._read()

    def was_busy(self) -> bool:
        wall, ours, all_work = (
            now - then for now, then in zip(self._read(), self._start, strict=True)
        )
        is_starved = ours < _LEAST_SERVED * wall * self._threads
        return is_starved or all_work - ours > _MOST_TAKEN * wall * len(self._cores)

    def _read(self) -> tuple[float, float, float]:
        ticks = 0
        with suppress(OSError):  # Only Linux says.
            for name, *counts in map(str.split, Path("/proc/stat").read_text().splitlines()):
                if name[3:].isdigit() and int(name[3:]) in self._cores:
                    user, nice, system, _idle, _waiting, *interrupts_and_stolen = map(
                        int, counts[:8]
                    )
                    ticks += user + nice + system + sum(interrupts_and_stolen)
        return time.monotonic(), time.process_time(), ticks and ticks / os.sysconf("SC_CLK_TCK")
