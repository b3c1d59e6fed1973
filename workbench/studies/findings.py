"""Sum up speedups in a number or a phrase."""

from statistics import geometric_mean

import pandas as pd

from workbench.experiment import Results


def speedups(results: Results, variant: str, baseline: str) -> "pd.Series[float]":
    """`variant` over `baseline`, in each case where both have a time."""
    table = results.speedup(baseline)
    return table.speedup[table.variant == variant].dropna()


def mean_speedup(results: Results, variant: str, baseline: str) -> float:
    ratios = speedups(results, variant, baseline)
    return geometric_mean(ratios) if len(ratios) else float("nan")


def speedup_phrase(results: Results, variant: str, baseline: str) -> str:
    """The middle of `Results.describe`'s sentence, for users' copies of older notebooks."""
    return results._speedups(variant, baseline).phrase()
