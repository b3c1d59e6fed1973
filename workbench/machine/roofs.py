"""A machine's limits, and the least time that they allow for a piece of work."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

import pandas as pd

CACHE_REACH = 2.0
"""A working set up to this many times a cache's size still hits in it often."""


@dataclass(frozen=True, init=False, repr=False)
class Ceilings:
    """Bandwidth by memory level and peak arithmetic by unit, measured or stated.

        Ceilings(gb_per_s=8000, gflops=144_200, name="MI350X datasheet")
        Ceilings(gb_per_s={"L2": 180, "DRAM": 34}, capacity_bytes={"L2": 2**20},
                 gflops={"f32": 200, "int8": 800})

    A bare `gb_per_s` is DRAM's and a bare `gflops` is f32's. `capacity_bytes` is a cache's total
    size over the threads in use; the one level without a capacity holds everything. Levels are
    kept from the smallest to the largest. `busy` says that other work ran while they were measured.
    """

    gb_per_s: dict[str, float]
    gflops: dict[str, float]
    capacity_bytes: dict[str, float]
    name: str
    busy: bool

    def __init__(
        self,
        gb_per_s: float | Mapping[str, float],
        gflops: float | Mapping[str, float],
        *,
        capacity_bytes: Mapping[str, float] | None = None,
        name: str = "",
        busy: bool = False,
    ) -> None:
        bandwidths = _positive("gb_per_s", gb_per_s, "DRAM")
        capacities = _positive("capacity_bytes", capacity_bytes, "") if capacity_bytes else {}
        if capacities.keys() - bandwidths.keys() or len(bandwidths) != len(capacities) + 1:
            raise ValueError(
                f"capacity_bytes = {capacity_bytes!r} does not fit the levels {list(bandwidths)}; "
                "give the size of every level but the last."
            )
        levels = sorted(bandwidths, key=lambda level: capacities.get(level, math.inf))
        object.__setattr__(self, "gb_per_s", {level: bandwidths[level] for level in levels})
        object.__setattr__(self, "gflops", _positive("gflops", gflops, "f32"))
        object.__setattr__(self, "capacity_bytes", capacities)
        object.__setattr__(self, "name", str(name))
        object.__setattr__(self, "busy", bool(busy))

    def level(self, working_set_bytes: float = math.inf) -> str:
        """The level that a working set fits in: the faster one, within 2× of a boundary."""
        for level in self.gb_per_s:
            if working_set_bytes <= CACHE_REACH * self.capacity_bytes.get(level, math.inf):
                break
        return level

    def attainable_gflops(
        self, intensity: float, *, level: str | None = None, unit: str = "f32"
    ) -> float:
        """The roof at `intensity` operations a byte, from the last level unless one is named."""
        peak, bandwidth = self._roofs(level, unit)
        return min(peak, intensity * bandwidth)

    def ridge(self, *, level: str | None = None, unit: str = "f32") -> float:
        """The intensity above which arithmetic is the limit, not memory."""
        peak, bandwidth = self._roofs(level, unit)
        return peak / bandwidth

    def _roofs(self, level: str | None, unit: str) -> tuple[float, float]:
        level = level or self.level()
        for argument, name, rates in (("level", level, self.gb_per_s), ("unit", unit, self.gflops)):
            if name not in rates:
                raise ValueError(f"{argument} = {name!r} has no ceiling; choose from {[*rates]}.")
        return self.gflops[unit], self.gb_per_s[level]

    @property
    def frame(self) -> pd.DataFrame:
        """A row a roof: `roof`, then `gb_per_s` and `capacity_bytes`, or `gflops`."""
        memory = [
            {"roof": level, "gb_per_s": rate, "capacity_bytes": self.capacity_bytes.get(level)}
            for level, rate in self.gb_per_s.items()
        ]
        arithmetic = [{"roof": unit, "gflops": rate} for unit, rate in self.gflops.items()]
        return pd.DataFrame(memory + arithmetic).astype({"capacity_bytes": float})

    def __repr__(self) -> str:
        rates = [f"{level} {rate:,.0f} GB/s" for level, rate in self.gb_per_s.items()]
        rates += [f"{unit} {rate:,.0f} GFLOP/s" for unit, rate in self.gflops.items()]
        rates += ["measured on a busy machine"] * self.busy
        return f"Ceilings({self.name + ': ' if self.name else ''}{', '.join(rates)})"

    def _repr_html_(self) -> str:
        table = self.frame.rename_axis(columns=self.name or None)
        return table.to_html(index=False, na_rep="", float_format="{:,.0f}".format)


def _positive(argument: str, rates: float | Mapping[str, float], bare: str) -> dict[str, float]:
    named = rates if isinstance(rates, Mapping) else {bare: rates}
    if not named or not all(
        isinstance(x, Real) and 0 < float(x) < math.inf for x in named.values()
    ):
        raise ValueError(
            f"{argument} = {rates!r} is no ceiling; pass a positive number, or a dict of them."
        )
    return {str(name): float(rate) for name, rate in named.items()}
