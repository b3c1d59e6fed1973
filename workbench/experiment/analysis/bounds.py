"""Work out from an emulated row's counts how fast its target's datasheet allows it to be."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import pandas as pd

from workbench.experiment.emulated import flops_by_unit
from workbench.experiment.records import Row
from workbench.triton_support.targets import TARGETS, Target

if TYPE_CHECKING:
    from workbench.charts.roofs import Panel


def bound_panels(frame: pd.DataFrame, rows: Sequence[Row]) -> "dict[str, Panel]":
    from workbench.charts.roofs import Panel

    places = defaultdict(list)
    for place, row in enumerate(rows):
        if (
            row.target
            and row.target in TARGETS
            and row.counts.get("unique_bytes")
            and flops_by_unit(row)
        ):
            places[TARGETS[row.target]].append(place)
    panels = {}
    for target, chosen in places.items():
        work = [flops_by_unit(rows[place]) for place in chosen]
        moved = [rows[place].counts["unique_bytes"] for place in chosen]
        points = frame.iloc[chosen].assign(
            flops=[sum(flops.values()) for flops in work],
            bytes=moved,
            gflops=[most_gflops(target, *pair) for pair in zip(work, moved, strict=True)],
        )
        roofs = {unit: _peak(target, unit) for flops in work for unit in flops}
        title = f"{target.card}, by its datasheet: a bound from counts, not a measurement"
        panels[title] = Panel(points, {"DRAM": target.gb_per_s}, {}, roofs, is_bound=True)
    return panels


def most_gflops(target: Target, flops: dict[str, float], unique_bytes: float) -> float:
    """Memory and every unit may all work at once, so the slowest of them sets the bound."""
    shares = [amount / _peak(target, unit) for unit, amount in flops.items()]
    return sum(flops.values()) / max(unique_bytes / target.gb_per_s, *shares)


def _peak(target: Target, unit: str) -> float:
    return 1000 * target.tflops.get(unit, target.tflops["f32"])
