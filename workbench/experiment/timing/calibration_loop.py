"""The calibration loop is fixed work, timed beside each sample to show the CPU's speed then.

A shared host's core can run at half speed for seconds, while a neighbour is on its other hardware
thread. Stored runs are compared by these times, so the work must never change.
"""

import statistics
import timeit

import torch

from workbench.experiment.timing import pools

_STARVED = 20  # The pool's loop usually takes less time than the core's.


class CalibrationLoop:
    """The loop's times beside one variant, on its core and, if it uses it, on torch's pool."""

    def __init__(self) -> None:
        self.core: list[float] = []
        self.pool: list[float] = []

    @property
    def starved(self) -> bool:
        """Whether threads waited for cores, which turns microseconds into milliseconds."""
        median = statistics.median
        return bool(self.pool) and median(self.pool) > _STARVED * median(self.core)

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
