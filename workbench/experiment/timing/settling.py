"""Decide when to stop timing.

Looking at a 95% interval after every round would multiply its errors. So the looks are few, at
counts of rounds that grow by half, and each must pass a sign test at one in a thousand. Together
they add under 2% to the error of the one interval that is reported.
"""

import functools
import itertools
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from scipy import special

FIRST_LOOK = 10
LOOKS = frozenset(round(FIRST_LOOK * 1.5**look) for look in range(16))
LONE_ROUNDS = 30
"""A variant that is timed alone has no verdict to settle, and gets this many rounds."""
_CHANCE = 1e-3


def unsettled(
    samples: Mapping[str, Sequence[float]], playing: Collection[str], margin: float
) -> set[str]:
    """Return the variants in `playing` whose verdict against another is still open."""
    pairs = itertools.combinations(playing, 2)
    return {
        name for a, b in pairs if not is_settled(samples[a], samples[b], margin) for name in (a, b)
    }


def is_settled(one: Sequence[float], other: Sequence[float], margin: float) -> bool:
    logs = np.sort(np.log(np.divide(one, other)))
    rank, edge = _rank(len(logs)), math.log1p(margin)
    if rank < 0:
        return False
    low, high = logs[rank], logs[-1 - rank]
    return bool(low > edge or high < -edge or (low >= -edge and high <= edge))


@functools.cache
def _rank(count: int) -> int:
    """Return the highest rank whose value exceeds the true median with at most `_CHANCE`."""
    return int((special.bdtr(np.arange(count), count, 0.5) <= _CHANCE).sum()) - 1
