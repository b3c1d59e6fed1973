"""The search alone, on costs that are made up or recorded."""

import itertools
import math
import statistics
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from workbench.benchmarks.tune import RECORDED, recorded_spaces, replay
from workbench.tuning.search import batches
from workbench.tuning.space import Region, Space


def searched(space, cost, trials, where=None, seed=0):
    space, costs, tried = Space.of(space), {}, []
    for batch in batches(Region(space, where, {}, trials, seed), costs, trials, seed):
        tried += map(space.config, batch)
        costs |= {point: cost(**space.config(point)) for point in batch}
    return tried


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.integers(1, 90), st.integers(0, 99))
def test_it_spends_its_trials_on_allowed_points_and_on_none_twice(sizes, trials, seed):
    space = {f"k{index}": range(size) for index, size in enumerate(sizes)}

    def where(**config):
        return sum(config.values()) % 4 != 3

    def cost(**config):
        return hash((seed, *config.values())) % 5 or math.inf

    tried = [tuple(x.values()) for x in searched(space, cost, trials, where, seed)]
    allowed = {x for x in itertools.product(*space.values()) if sum(x) % 4 != 3}
    assert len(set(tried)) == len(tried) == min(trials, len(allowed))
    assert set(tried) <= allowed


def test_a_vast_space_is_climbed_without_being_listed():
    asked = []

    def where(**config):
        asked.append(config)
        return config["k0"] != 0

    def cost(**config):
        return sum((value - 6) ** 2 for value in config.values())

    tried = searched({f"k{i}": range(10) for i in range(25)}, cost, 2000, where)
    assert min(cost(**config) for config in tried) == 0
    assert len(asked) < 100_000


def test_a_long_axis_is_taken_in_strides():
    tried = searched({"block": range(50_000)}, lambda block: abs(block - 31_337), 200)
    assert {"block": 31_337} in tried


def test_restarts_leave_a_local_optimum():
    def cost(**config):
        """A wide basin at all zeros, and a narrow, deeper one at all fives."""
        values = config.values()
        return min(10 + sum(values), 3 * sum(5 - value for value in values))

    space = {key: range(6) for key in "abcde"}
    runs = [[cost(**x) for x in searched(space, cost, 800, seed=seed)] for seed in range(20)]
    misled = [costs for costs in runs if 0 not in costs[:150]]
    assert len(misled) >= 5
    assert sum(0 in costs for costs in misled) > len(misled) / 2


def test_a_where_that_allows_nothing_of_a_vast_space_is_refused():
    with pytest.raises(ValueError, match=r"where rules out all 300,200 that were drawn"):
        searched({key: range(10_000) for key in "abc"}, None, 200, lambda: False)


def test_a_replay_counts_failures_and_skips_absent_rows():
    table = pd.DataFrame({"a": [1, 2, 2], "b": [1, 1, 2], "milliseconds": [4.0, None, 2.0]})
    assert replay(table, searches=3, trials=3) == (3, 1.0, 1.0)
    assert replay(table[:2].assign(milliseconds=[4.0, 4.0]), 3, 1).searched == 1.0


@pytest.mark.slow
def test_the_recorded_spaces():
    tables = recorded_spaces(Path(__file__).parents[4] / "shared" / "data")
    if len(tables) < len(RECORDED):
        pytest.skip("the recorded spaces are not in ../shared/data")
    replays = [replay(table, searches=50, trials=200) for table in tables.values()]
    assert all(each.searched >= 0.9 and each.searched > each.at_random for each in replays)
    assert statistics.fmean(each.searched for each in replays) >= 0.95
