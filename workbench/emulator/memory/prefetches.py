"""Find loads that the compiler has moved above a store which they depend on.

Triton pipelines a loop by starting each load some iterations early, and does not ask whether the
loop also stores there. The emulator runs the iterations in turn, so it keeps what the last few have
stored, and holds each such load against that.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

from workbench.emulator.ir import Operation
from workbench.emulator.ir.values import Array
from workbench.emulator.memory.sites import Site


class Prefetch(NamedTuple):
    load: Site
    store: Site
    iterations: int
    """The load misses what the store has written in so many iterations before it."""


class RecentStores:
    def __init__(self) -> None:
        self._stored: dict[Prefetch, deque[list[Array]]] = {}

    def enter_loop(self, accesses: list[Operation]) -> None:
        """A loop's first loads are started after all that came before it."""
        for prefetch in [each for each in self._stored if each.load.op in accesses]:
            del self._stored[prefetch]

    def note_store(self, prefetch: Prefetch, addresses: Array) -> None:
        self._window(prefetch)[-1].append(addresses)

    def stale(self, prefetch: Prefetch, addresses: Array) -> Array:
        """Say which of a load's addresses it would read too early, and begin the next iteration."""
        window = self._window(prefetch)
        stored = [each for iteration in window for each in iteration]
        window.append([])
        return np.isin(addresses, np.concatenate(stored)) if stored else np.zeros(0, bool)

    def _window(self, prefetch: Prefetch) -> deque[list[Array]]:
        return self._stored.setdefault(prefetch, deque([[]], prefetch.iterations))
