"""When a few paired rounds are enough to drop a configuration."""

import statistics
from collections.abc import Mapping, Sequence

from workbench.experiment.analysis import verdicts
from workbench.experiment.timing.rounds import LEAST_ROUNDS

_HOPELESS, CLEARLY_SLOWER = 2.0, 1.2


def is_slower(samples: Sequence[float], rival: Sequence[float], margin: float) -> bool:
    """By the usual verdict, or by much in every round: one stall widens an interval past use."""
    ratios = [own / other for own, other in zip(samples, rival, strict=False)]
    if len(ratios) < LEAST_ROUNDS:
        return len(ratios) > 1 and min(ratios) > _HOPELESS + margin
    if min(ratios) > CLEARLY_SLOWER + margin:
        return True
    return verdicts.verdict(verdicts.speedup(rival, samples, paired=True), margin) == "slower"


def leader(samples: Mapping[str, Sequence[float]]) -> str:
    """The fastest of those that stayed in longest."""
    return min(samples, key=lambda name: (-len(samples[name]), statistics.median(samples[name])))


def survivors(samples: Mapping[str, Sequence[float]], margin: float) -> list[str]:
    best = samples[leader(samples)]
    return [name for name, own in samples.items() if not is_slower(own, best, margin)]
