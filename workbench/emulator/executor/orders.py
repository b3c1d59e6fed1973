"""The orders in which a launch's programs are started.

The usual one counts up, in batches that run in lockstep. The other one is its opposite in both
respects. It is shuffled, and its first and last batches are single programs: one ends before the
others begin, and one begins after they have ended or got stuck. It shuffles only among programs
that a card holds at once, since cards do start those of a larger grid roughly in turn, and kernels
rely on that.
"""

import numpy as np

from workbench.emulator.ir.values import Array
from workbench.emulator.memory.state import derangement

_NONE = np.zeros(0, np.int64)


class Order:
    """`count` of the `total` programs run, evenly spaced from the first to the last."""

    def __init__(
        self, total: int, count: int, batch: int, window: int, random: np.random.Generator | None
    ) -> None:
        self._total, self._count, self._batch, self._window = total, count, batch, window
        self._random = random
        self._started = 0
        self._shuffled = _NONE

    @property
    def has_more(self) -> bool:
        return self._started < self._count

    def take(self, most: int) -> Array:
        """The numbers of the next programs to start."""
        start, size = self._started, min(self._batch, most, self._count - self._started)
        if self._random is None:
            programs = np.arange(start, start + size)
        else:
            if not len(self._shuffled):
                window = min(self._window, self._count - start)
                self._shuffled = start + derangement(self._random, window)
            left = self._count - start
            programs, self._shuffled = np.split(
                self._shuffled, [max(min(size, start, left // 2), 1)]
            )
        self._started += len(programs)
        if self._count == self._total:
            return programs
        return np.array([i * (self._total - 1) // (self._count - 1) for i in programs.tolist()])
