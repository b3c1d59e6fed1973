"""Make an interval of some timings, and say whether it shows a change in speed."""

import functools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

TAIL = 0.025
"""The probability that lies on each side of a 95% interval."""
_BOOTSTRAP_FROM = 10
_WIDEST_MARGIN_PERCENT = 25


class Interval(NamedTuple):
    middle: float
    low: float = math.nan
    high: float = math.nan


def median_interval(values: Sequence[float]) -> Interval:
    """The median, with its 95% bootstrap interval."""
    if len(values) < 2:
        return Interval(values[0] if values else math.nan)
    ordered, rank = sorted(values), _bootstrap_rank(len(values))
    return Interval(statistics.median(ordered), ordered[rank], ordered[-1 - rank])


@functools.cache
def _bootstrap_rank(count: int) -> int:
    """Return the rank at which the interval starts, among `count` sorted values.

    No resampling is needed: a resample's median is among the k smallest values when half of its
    draws are, which is a binomial tail.
    """
    chances = special.bdtrc((count - 1) // 2, count, np.arange(1, count + 1) / count)
    return int(np.argmax(chances > TAIL))


def log_interval(logs: Sequence[float]) -> Interval:
    """Like `median_interval`, but use Student's t for a few values, which bootstrap badly."""
    if not 2 <= len(logs) < _BOOTSTRAP_FROM:
        return median_interval(logs)
    half_width = (
        special.stdtrit(len(logs) - 1, 1 - TAIL) * np.std(logs, ddof=1) / math.sqrt(len(logs))
    )
    middle, mean = statistics.median(logs), statistics.fmean(logs)
    return Interval(middle, min(middle, mean - half_width), max(middle, mean + half_width))


def speedup(baseline: Sequence[float], variant: Sequence[float], *, paired: bool) -> Interval:
    """How many times faster `variant` is. Paired samples are compared round by round."""
    if paired:
        logs = log_interval([math.log(b / v) for b, v in zip(baseline, variant, strict=False)])
    else:
        old, new = (log_interval([math.log(s) for s in side]) for side in (baseline, variant))
        middle = old.middle - new.middle
        logs = Interval(
            middle,
            middle - math.hypot(old.middle - old.low, new.high - new.middle),
            middle + math.hypot(old.high - old.middle, new.middle - new.low),
        )
    return Interval(*map(math.exp, logs))


def verdict(ratio: Interval, margin: float) -> str:
    if ratio.low > 1 + margin:
        return "faster"
    if ratio.high < 1 / (1 + margin):
        return "slower"
    if ratio.low >= 1 / (1 + margin) and ratio.high <= 1 + margin:
        return "same"
    return "unresolved"


def what_would_settle(ratio: Interval, margin: float, rounds: int) -> str:
    """An interval narrows with the root of the rounds, until it clears the margin's edge."""
    if math.isnan(ratio.low):
        return "one timing gives no interval; repeated timings would settle it"
    half_width = math.log(ratio.high / ratio.low) / 2
    room = abs(abs(math.log(ratio.middle)) - math.log1p(margin))
    if half_width > 10 * room:
        wider = math.ceil(100 * (max(ratio.high, 1 / ratio.low) - 1))
        if wider > _WIDEST_MARGIN_PERCENT:
            return f"too noisy in {rounds} rounds; raise rounds= and budget=, or quiet the machine"
        return f"too near the margin for more rounds to settle it; margin={wider / 100} would"
    needed = max(2 * rounds, 10 * math.ceil(rounds * (half_width / room) ** 2 / 10))
    return f"about {needed} rounds would settle it; it had {rounds} (see rounds= and budget=)"
