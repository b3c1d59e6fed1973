"""Small experiments for the tests of the harness."""

import random
import warnings
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

import workbench as wb
from workbench.experiment.timing import pools, rounds

QUICK = {"rounds": 3, "budget": 0.01, "ceilings": False}


def doubling(variants=None, sizes=(8,), **changes):
    """An experiment whose right answer is twice its input."""
    definition = {
        "cases": wb.grid(n=sizes),
        "inputs": lambda n: (torch.randn(n),),
        "variants": variants or {"add": lambda x: x + x, "mul": lambda x: x * 2},
        "reference": lambda x: x.double() * 2,
    }
    return wb.Experiment("doubling", **definition | changes)


def passes(function, reference, *inputs, **options):
    """Raise unless `assert_matches` passes without a warning."""
    with warnings.catch_warnings(action="error", category=UserWarning):
        wb.assert_matches(function, reference, *inputs, **options)


def failure(function, reference, *inputs, **options):
    """Return the message with which `assert_matches` refuses the function."""
    with pytest.raises(AssertionError) as caught:
        wb.assert_matches(function, reference, *inputs, **options)
    return str(caught.value)


def in_float64(function):
    return lambda *inputs: function(*(x.double() if x.is_floating_point() else x for x in inputs))


def time_by(clock, monkeypatch):
    """Make the rounds depend on `clock.now` alone."""
    monkeypatch.setattr(rounds, "perf_counter", lambda: clock.now)
    # The order of a round decides who gets which noise.
    monkeypatch.setattr(rounds, "random", SimpleNamespace(Random=lambda: random.Random(0)))
    monkeypatch.setattr(pools, "running_threads", set)


def by_variant(results, column="status"):
    return dict(zip(results.frame["variant"], results.frame[column], strict=True))


def made_up(seconds, *, noise=0.01, rounds=30, seed=0, **options):
    """Results with noisy samples around `seconds[variant][n]`."""
    random = np.random.default_rng(seed)
    rows = [
        (n, variant, middle * factor)
        for variant, times in seconds.items()
        for n, middle in enumerate(times, start=1)
        for factor in np.exp(random.normal(0, noise, rounds))
    ]
    return wb.Results.from_frame(pd.DataFrame(rows, columns=["n", "variant", "seconds"]), **options)
