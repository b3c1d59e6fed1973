import numpy as np
import pandas as pd
import pytest

import workbench as wb
from tests.experiments import QUICK, doubling, made_up


def test_a_regression_an_improvement_and_drift_are_told_apart():
    old = made_up({"a": [1.0] * 4})
    comparison = wb.compare(old, made_up({"a": [1.04, 1.5, 0.5, 1.19]}, seed=1))
    assert list(comparison.frame["verdict"]) == ["same", "slower", "faster", "unresolved"]
    assert list(comparison.regressions["n"]) == [2]
    assert not comparison.ok
    assert "1 regression " in repr(comparison)
    assert wb.compare(old, old).ok


@pytest.mark.parametrize("share", [0.1, 0.5, 1.0])
def test_regressions_do_not_pass_for_drift_however_many_they_are(share):
    slowed = [2.0 if index < 40 * share else 1.0 for index in range(40)]
    comparison = wb.compare(made_up({"a": [1.0] * 40}), made_up({"a": slowed}, seed=1))
    assert len(comparison.regressions) == 40 * share


@pytest.mark.parametrize(("rows", "drift"), [(1, 0.05), (10, 0.05), (300, 0.05), (100, 0.09)])
def test_false_alarms_do_not_grow_with_the_rows(rows, drift):
    random = np.random.default_rng(0)
    runs = [
        made_up({"a": np.exp(random.normal(0, drift, rows))}, rounds=10, seed=seed)
        for seed in range(7)
    ]
    alarms = [not wb.compare(old, new).ok for old in runs for new in runs if old is not new]
    assert np.mean(alarms) <= 0.05


@pytest.mark.parametrize(("seconds", "verdict"), [(1.9, "unresolved"), (3.8, "slower")])
@pytest.mark.parametrize("loop", ["calibration", "pool_calibration"])
def test_a_slower_cpu_is_not_blamed_on_the_code(loop, seconds, verdict):
    old, new = made_up({"a": [1.0]}), made_up({"a": [seconds]})
    setattr(old._rows[0], loop, [1.0] * 30)
    setattr(new._rows[0], loop, [1.9] * 30)
    row = wb.compare(old, new).frame.iloc[0]
    assert row["verdict"] == verdict
    assert "the CPU itself ran at 0.53×" in row["note"]


@pytest.mark.parametrize(
    ("before", "after", "ok"),
    [
        ("ok", "wrong", False),
        ("ok", "crashed", False),
        ("untimed", "error", False),
        ("error", "wrong", False),
        ("wrong", "wrong", True),
        ("wrong", "ok", True),
        ("ok", "skipped", True),
    ],
)
def test_a_new_failure_is_a_regression(before, after, ok):
    old, new = (
        wb.Results.from_frame(pd.DataFrame({"variant": ["a"], "seconds": 1.0, "status": status}))
        for status in (before, after)
    )
    assert wb.compare(old, new).ok is ok


def test_it_lists_what_differs():
    old = doubling(sizes=[8, 9]).run(threads=1, **QUICK)
    new = doubling({"add": lambda x: 2 * x}, [9, 10]).run(threads=2, **QUICK)
    next(iter(new._header.machines.values())).libraries["numpy"] = "99"
    comparison = wb.compare(old, new)
    assert comparison.differences == [
        "threads was 1, and is 2",
        f"numpy was {np.__version__}, and is 99",
        "variant 'add' has changed",
    ]
    notes = comparison.frame["note"].value_counts()
    assert (notes["only in the old run"], notes["only in the new run"]) == (3, 1)


def test_unrelated_runs_are_refused():
    with pytest.raises(ValueError, match="share no case"):
        wb.compare(made_up({"a": [1.0]}), made_up({"b": [1.0]}))
    with pytest.raises(TypeError, match="new is of type DataFrame"):
        wb.compare(made_up({"a": [1.0]}), pd.DataFrame())
