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
    ratios = speedups(results, variant, baseline)
    if len(ratios) < 2:
        return _times(ratios.iloc[0]) if len(ratios) else "(not measured)"
    mean, low, high = map(_times, (geometric_mean(ratios), ratios.min(), ratios.max()))
    return f"{mean} (from {low} to {high})"


def _times(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 10 else 0}f}×"
