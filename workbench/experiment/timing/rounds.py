"""Time variants in paired, shuffled rounds, so that drift falls on all of them alike."""

import functools
import gc
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import repeat
from time import perf_counter
from typing import Any, NamedTuple, Protocol

import torch

from workbench.experiment.operands import Arguments
from workbench.experiment.timing import settling
from workbench.experiment.timing.calibration_loop import CalibrationLoop
from workbench.experiment.timing.pools import Pools
from workbench.kernels.cpu.caches import cache_bytes

SAMPLE_SECONDS = 1e-3
"""Calls are batched to last this long: far above the clock's tick, and below a burst of noise."""
WAKE_SECONDS = 6e-3
"""A pool that has slept runs up to twice as slowly for its first 5 ms."""
LONG_CALL_SECONDS = 0.1
"""In a call this long, the time to wake a pool and refill the cache does not matter."""
LEAST_ROUNDS = 3
_STEADY = 1.05
_WARM_UP_SHARE = 0.2


class Timer(Protocol):
    calls: int
    """The number of calls in one sample."""

    def warm_up(self, seconds: float) -> None: ...

    def sample(self, settle: Callable[[], bool]) -> float:
        """Return the seconds per call. `settle` is `Pools.settle` for this variant."""


Guard = Callable[[str], AbstractContextManager[object]]
"""A guard surrounds each use of a variant, and catches what it raises."""


class Race(NamedTuple):
    """Rounds that seek the fastest variant alone, and end when one is left."""

    rounds: int
    """The most rounds that it may take."""
    survivors: Callable[[Mapping[str, Sequence[float]]], list[str]]
    """Given the samples of the variants that are still in, this names those that go on."""


class HostTimer:
    """Times a call on the CPU by the wall clock. `beat` is called before each batch."""

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Arguments,
        *,
        beat: Callable[[], None],
        flush: Callable[[], None] | None = None,
    ) -> None:
        self._function, self._arguments, self._flush = function, arguments, flush
        self._beat = beat
        self._call_seconds = math.inf
        self._long_call: float | None = None
        self.calls = 1
        self.calibration = CalibrationLoop()

    def warm_up(self, seconds: float) -> None:
        """Run until three batches in a row set no record, or for `seconds`."""
        deadline = perf_counter() + seconds
        best, steady = math.inf, 0
        while steady < 3 and (best == math.inf or perf_counter() + best < deadline):
            latest = self._time(self.calls)
            steady = steady + 1 if latest * _STEADY > best else 0
            best = min(best, latest)
            self._size_batch(best)
        if latest > max(seconds, LONG_CALL_SECONDS) and self._flush is None:
            self._long_call = latest

    def sample(self, settle: Callable[[], bool]) -> float:
        with self.calibration.beside():
            return self._sample(settle)

    def _sample(self, settle: Callable[[], bool]) -> float:
        if self._long_call is not None:
            # The gate's call has warmed up so slow a variant, so its warm-up call is a sample.
            seconds, self._long_call = self._long_call, None
            return seconds
        asleep = settle()
        if self._call_seconds < LONG_CALL_SECONDS:
            # Untimed: wake this variant's pool, and bring back what its rival evicted.
            waking = math.ceil(WAKE_SECONDS / self._call_seconds) if asleep else 0
            self._time(max(self.calls, waking, 2 if self._call_seconds < 5 * SAMPLE_SECONDS else 1))
        if self._flush is not None:
            self._flush()
            settle()
        return self._time(self.calls)

    def _size_batch(self, call_seconds: float) -> None:
        self._call_seconds = max(call_seconds, 1e-8)
        if self._flush is None:
            self.calls = math.ceil(SAMPLE_SECONDS / self._call_seconds)

    def _time(self, calls: int) -> float:
        function, arguments = self._function, self._arguments
        self._beat()
        with collector_paused():
            start = perf_counter()
            for _ in repeat(None, calls):
                function(*arguments)
            return (perf_counter() - start) / calls


@contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def cache_flusher() -> Callable[[], None]:
    """A call that reads, on all of torch's threads, enough to displace every CPU cache."""
    capacity = sum(cache_bytes(torch.get_num_threads()).values())
    filler = torch.ones(capacity // 2, dtype=torch.float32)  # four bytes each: twice the caches

    def flush() -> None:
        filler.sum()

    return flush


def paired_rounds(
    timers: Mapping[str, Timer],
    pools: Pools,
    guard: Guard,
    *,
    rounds: int | None,
    budget: float,
    margin: float,
    race: Race | None = None,
) -> dict[str, list[float]]:
    """Return each variant's seconds per call in each round, unless the variant raised.

    A variant that would overrun its share of `budget` seconds sits out the later rounds. Without
    `rounds`, so does one whose verdicts at `margin` are all settled.
    """
    samples: dict[str, list[float]] = {}
    start = perf_counter()
    for name, timer in timers.items():
        pools.settle(name)
        with guard(name):
            # Most of a race's field is out after a few samples, which a full warm-up would double.
            longest = 2 * SAMPLE_SECONDS if race else math.inf
            timer.warm_up(min(_WARM_UP_SHARE * budget / len(timers), longest))
            pools.learn(name)
            samples[name] = []
    budget -= min(perf_counter() - start, _WARM_UP_SHARE * budget)

    costs: dict[str, list[float]] = {name: [] for name in samples}
    playing, shuffler = list(samples), random.Random()
    settles = rounds is None and len(playing) > 1
    most = rounds or (max(settling.LOOKS) if settles else settling.LONE_ROUNDS)
    for done in range(most):
        if done >= LEAST_ROUNDS:
            # One stall must not cost a variant its rounds.
            typical = {name: (sum(c) - max(c)) / (len(c) - 1) for name, c in costs.items()}
            needs = [t * (most if n in playing else len(costs[n])) for n, t in typical.items()]
            share = _fair_share(needs, budget)
            playing = [name for name in playing if typical[name] * (done + 1) <= share]
        if settles and done in settling.LOOKS:
            still_open = settling.unsettled(samples, playing, margin)
            playing = [name for name in playing if name in still_open]
        if race and done and playing:
            playing = race.survivors({name: samples[name] for name in playing})
        if not playing or (race and len(playing) == 1 and done >= LEAST_ROUNDS):
            break
        for name in shuffler.sample(playing, len(playing)):
            start = perf_counter()
            with guard(name):
                samples[name].append(timers[name].sample(functools.partial(pools.settle, name)))
            costs[name].append(perf_counter() - start)
            if len(samples[name]) == done:
                del samples[name], costs[name]
                playing.remove(name)
    return samples


def _fair_share(needs: list[float], budget: float) -> float:
    """Each variant's max-min fair share of the budget."""
    for served, need in enumerate(sorted(needs)):
        if need > (share := budget / (len(needs) - served)):
            return share
        budget -= need
    return math.inf
