import numpy as np
import pytest
from scipy import stats

from workbench.experiment.analysis.verdicts import (
    Interval,
    median_interval,
    speedup,
    verdict,
    what_would_settle,
)


@pytest.mark.parametrize("count", [11, 31, 101])
def test_the_closed_form_interval_is_the_resampled_one(count):
    values = np.random.default_rng(0).normal(size=count)
    resampled = stats.bootstrap(
        (values,), np.median, method="percentile", n_resamples=50_000, rng=1
    ).confidence_interval
    assert median_interval(list(values))[1:] == pytest.approx(tuple(resampled))


@pytest.mark.parametrize("paired", [True, False])
@pytest.mark.parametrize("rounds", [3, 9, 10, 30])
def test_intervals_cover_the_truth(rounds, paired):
    trials = np.exp(np.random.default_rng(0).normal(0, 0.1, (600, 2, rounds)))
    intervals = [speedup(list(1.3 * a), list(b), paired=paired) for a, b in trials]
    assert np.mean([low <= 1.3 <= high for _, low, high in intervals]) > 0.93


@pytest.mark.parametrize(
    ("low", "high", "word"),
    [
        (1.03, 1.2, "faster"),
        (0.8, 0.97, "slower"),
        (0.99, 1.015, "same"),
        (1.005, 1.015, "same"),
        (1.01, 1.2, "unresolved"),
        (0.9, 1.1, "unresolved"),
        (np.nan, np.nan, "unresolved"),
    ],
)
def test_verdicts(low, high, word):
    assert verdict(Interval((low + high) / 2, low, high), 0.02) == word


def test_unresolved_says_what_would_settle_it():
    assert "about 130 rounds" in what_would_settle(Interval(1, 1 / 1.041, 1.041), 0.02, 30)
    assert "margin=0.04" in what_would_settle(Interval(1.02, 1.01, 1.035), 0.02, 30)


def test_a_wild_interval_is_not_answered_with_a_wild_margin():
    advice = what_would_settle(Interval(1.1, 0.05, 130), 0.02, 3)
    assert advice.startswith("too noisy in 3 rounds")
