"""Put the emulator's counts on a row."""

from collections import Counter
from collections.abc import Collection
from typing import Any

from workbench.experiment.records import Row

_SUMMED = ("bytes_read", "bytes_written", "unique_bytes", "sectors", "load_instructions")
_WORST = {"occupancy": min, "registers": max, "spill_bytes": max}


def record(row: Row, launches: list[Any], keys: Collection[str]) -> None:
    """A count is left out if the variant has one of the same name, or the case has such a key."""
    if not launches:
        return
    tables = [launch.columns for launch in launches]
    counts = {
        name: combine(table[name] for table in tables)
        for name, combine in (dict.fromkeys(_SUMMED, sum) | _WORST).items()
        if all(name in table for table in tables)
    }
    flops = sum((Counter(launch.flops) for launch in launches), Counter[str]())
    counts |= {f"flops_{unit}": amount for unit, amount in flops.items()}
    row.counts |= {name: float(x) for name, x in counts.items() if name not in (*row.counts, *keys)}
    row.target = launches[0].target
    if row.spill_bytes is None:
        row.spill_bytes = counts.get("spill_bytes")
    if "occupancy" in counts:
        row.limited_by = min(tables, key=lambda table: table["occupancy"])["limited_by"]


def flops_by_unit(row: Row) -> dict[str, float]:
    units = ("f64", "f32", "tf32", "f16", "int8", "fp8", "fp4")
    return {unit: row.counts[f"flops_{unit}"] for unit in units if f"flops_{unit}" in row.counts}
