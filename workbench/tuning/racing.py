"""Decide when a few paired rounds are enough to drop a configuration."""

import statistics
from collections.abc import Mapping, Sequence
from typing import TypeVar

from workbench.experiment.analysis import verdicts
from workbench.experiment.timing.rounds import LEAST_ROUNDS

Key = TypeVar("Key")
_HOPELESS, CLEARLY_SLOWER = 2.0, 1.2


def is_slower(samples: Sequence[float], rival: Sequence[float], margin: float) -> bool:
    """True if the usual verdict says so, or if it lost every round by a wide margin.

    The second test is needed because one stall makes an interval too wide to decide anything.
    """
    ratios = [own / other for own, other in zip(samples, rival, strict=False)]
    if len(ratios) < LEAST_ROUNDS:
        return len(ratios) > 1 and min(ratios) > _HOPELESS + margin
    if min(ratios) > CLEARLY_SLOWER + margin:
        return True
    return verdicts.verdict(verdicts.speedup(rival, samples, paired=True), margin) == "slower"


def leader(samples: Mapping[Key, Sequence[float]]) -> Key:
    """Return the fastest of those that were timed for the most rounds."""
    return min(samples, key=lambda name: (-len(samples[name]), statistics.median(samples[name])))


def survivors(samples: Mapping[str, Sequence[float]], margin: float) -> list[str]:
    best = samples[leader(samples)]
    return [name for name, own in samples.items() if not is_slower(own, best, margin)]
