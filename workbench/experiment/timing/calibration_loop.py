"""The calibration loop is fixed work, timed beside each sample to show the CPU's speed then.

A shared host's core can run at half speed for seconds, while a neighbour is on its other hardware
thread. Stored runs are compared by these times, so the work must never change.
"""

import statistics
import timeit
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic

import torch

from workbench.experiment.timing import pools

_STARVED = 20  # The pool's loop usually takes less time than the core's.
_MOST_WAITING = 1 / 3  # A thread that shares its core with one other waits half of the time.


class CalibrationLoop:
    """The loop's times beside one variant, on its core and, if it uses it, on torch's pool."""

    def __init__(self) -> None:
        self.core: list[float] = []
        self.pool: list[float] = []
        self._waits: list[tuple[float, float]] = []
        """For each sample, the seconds that this thread waited for a core, and the whole time."""

    @property
    def starved(self) -> bool:
        """True if threads waited for cores, which turns microseconds into milliseconds."""
        median = statistics.median
        if self.pool and median(self.pool) > _STARVED * median(self.core):
            return True
        waits = sorted(self._waits)[:-1]  # One stall does not make a machine busy.
        return sum(wait for wait, _ in waits) > _MOST_WAITING * sum(whole for _, whole in waits)

    @contextmanager
    def beside(self) -> Iterator[None]:
        """Surround one sample, and run the loop just after it."""
        waited, start = _seconds_waited(), monotonic()
        yield
        self.measure()
        self._waits.append((_seconds_waited() - waited, monotonic() - start))

    def measure(self) -> None:
        """Call just after a sample, while the variant's threads still spin."""
        if self.pool:
            self.pool.append(_pool_seconds())
        elif not self.core and (own := pools.running_threads()):
            seconds = _pool_seconds()
            if pools.running_threads() <= own:  # The variant itself runs on torch's pool.
                self.pool.append(seconds)
        self.core.append(
            min(timeit.repeat(lambda: sorted(map(str, range(300))), number=1, repeat=3))
        )


def _pool_seconds() -> float:
    angles = torch.ones(4096 * torch.get_num_threads(), dtype=torch.float32, device="cpu")
    sines = torch.empty_like(angles)
    return min(timeit.repeat(lambda: torch.sin(angles, out=sines), number=8, repeat=2)) / 8


def _seconds_waited() -> float:
    """How long this thread has been ready to run without a core. Only Linux tells."""
    with suppress(OSError):
        return int(Path("/proc/thread-self/schedstat").read_bytes().split()[1]) / 1e9
    return 0.0
