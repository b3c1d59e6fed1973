"""Put inputs on the emulated GPU, and the emulator's counts on a row."""

from collections import Counter
from collections.abc import Collection
from typing import Any

import torch

from workbench.emulator import count_configs, move_to_gpu
from workbench.experiment.operands import Arguments, leaves, private_copy
from workbench.experiment.records import Row
from workbench.triton_support.targets import UNITS

BOUNDS = ("least_us", "dram_us", "arithmetic_us", "cache_us", "waves_us")
"""These counts are the least time that the launches need, in all and for each resource."""
_SUMMED = ("bytes_read", "bytes_written", "unique_bytes", "sectors", "load_instructions")
_WORST = {"occupancy": min, "registers": max, "spill_bytes": max}


def on_the_gpu(inputs: Arguments) -> Arguments:
    """Copy the inputs to the emulated GPU, unless the user has placed some of them there."""
    if all(tensor.is_cpu for tensor in _tensors(inputs)):
        inputs = private_copy(inputs)
        for tensor in _tensors(inputs):
            move_to_gpu(tensor)
    return inputs


def _tensors(inputs: Arguments) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    for _, leaf in leaves(inputs):
        if isinstance(leaf, torch.nn.Module):
            found += [*leaf.parameters(), *leaf.buffers()]
        elif isinstance(leaf, torch.Tensor):
            found.append(leaf)
    return found


def coverage(launches: list[Any]) -> str:
    run, total = count_configs(launches)
    return f", with {run:,} of {total:,} autotuned configurations" if total else ""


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
    bounds = [(max(bound), *bound) for bound in (launch.bound for launch in launches)]
    counts |= dict(zip(BOUNDS, map(sum, zip(*bounds, strict=True)), strict=True))
    if (configs := count_configs(launches))[1]:
        counts |= {"configs_run": configs[0], "configs": configs[1]}
    row.counts |= {name: float(x) for name, x in counts.items() if name not in (*row.counts, *keys)}
    row.target = launches[0].target
    if row.spill_bytes is None:
        row.spill_bytes = counts.get("spill_bytes")
    if "occupancy" in counts:
        row.limited_by = min(tables, key=lambda table: table["occupancy"])["limited_by"]


def is_its_count(name: str) -> bool:
    """Whether `record` makes a count of this name."""
    flops = (f"flops_{unit}" for unit in UNITS)
    return name in (*BOUNDS, *_SUMMED, *_WORST, *flops, "configs_run", "configs")


def flops_by_unit(row: Row) -> dict[str, float]:
    return {unit: row.counts[f"flops_{unit}"] for unit in UNITS if f"flops_{unit}" in row.counts}
