"""Put untimed configurations in order, by the least time that their target allows each."""

import math
from collections.abc import Mapping

from workbench.experiment.emulated import BOUNDS
from workbench.experiment.records import Row
from workbench.tuning.space import Point
from workbench.tuning.stages import CaseSearch
from workbench.verdict import Status


def order_key(counts: Mapping[str, float]) -> list[float]:
    """DRAM often ties configurations, and then the other bounds decide."""
    names = "least_us", "waves_us", "cache_us"
    return [float(f"{counts.get(name, math.inf):.3g}") for name in names]


def untimed(search: CaseSearch) -> list[Point]:
    """Those that are right, the least bound first."""
    rows = search.ranking.rows
    points = (point for point in sorted(rows) if rows[point].status is Status.UNTIMED)
    return sorted(points, key=lambda point: order_key(rows[point].counts))


def in_order(search: CaseSearch) -> list[Point]:
    """All that were tried, in the space's order, except that the untimed are sorted in place."""
    rows, ordered = search.ranking.rows, iter(untimed(search))
    return [next(ordered) if rows[x].status is Status.UNTIMED else x for x in sorted(rows)]


def bound_by(row: Row) -> str | None:
    """The resource whose bound is the largest."""
    if not row.counts.keys() >= set(BOUNDS):
        return None
    from workbench.emulator.counts.bounds import Bound

    return Bound(*(row.counts[name] for name in Bound._fields)).limited_by
