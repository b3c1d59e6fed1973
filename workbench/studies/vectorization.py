"""The steps of a softmax side by side, and what a Numba loop gains from each width."""

from collections.abc import Mapping

import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from workbench.charts.counts import plot_counts
from workbench.charts.labels import Labels
from workbench.codegen.numba_loops.vectorized import WIDEST_BITS
from workbench.experiment import Results
from workbench.profiling.result import Profile
from workbench.studies.answers import card, runs_at, what_failed

_SECTORS, _INSTRUCTIONS, _LEAST = "32-byte sectors", "loads and stores", "least time (µs)"


def rows_of(cols: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    """Rows that take no memory: compiling and counting need only their shape and strides."""
    return torch.empty(4096, cols, dtype=dtype, device="meta")


def float32_widths() -> list[int]:
    """From one element to this CPU's widest vector."""
    return [bits for bits in (32, 64, 128, 256, 512) if bits <= WIDEST_BITS]


def first_load(profile: Profile) -> int:
    return int(profile.lines.loc[profile.lines["op"] == "load", "line"].iloc[0])


def steps_table(steps: Mapping[str, Profile]) -> pd.DataFrame:
    rows = {}
    for name, profile in steps.items():
        accesses = profile.lines[profile.lines["op"].isin(["load", "store"])]
        rows[name] = {
            "bits a load": int(accesses["vector_bits"].iloc[0]),
            _SECTORS: int(accesses["sectors"].sum()),
            _INSTRUCTIONS: int(accesses["executed"].sum()),
            "flops": int(profile.lines["flops"].sum()),
            _LEAST: round(float(profile.bounds["least_us"].sum()), 1),
            "first advice": profile.advice[0].kind if profile.advice else "none",
        }
    return pd.DataFrame.from_dict(rows, orient="index")


def plot_steps(table: pd.DataFrame, target: str) -> Axes | Figure:
    frame = table.rename_axis("variant").reset_index().assign(target=target)
    labels = Labels("What each step saves, counted and not timed", "", ["target"], [*table.index])
    return plot_counts(frame, [_SECTORS, "flops", _INSTRUCTIONS], labels, None)


def describe_steps(table: pd.DataFrame, target: str) -> str:
    first, last = table.iloc[0], table.iloc[-1]
    return (
        f"Compiled for an {card(target)}, the softmax goes from {first['bits a load']}-bit to "
        f"**{last['bits a load']}-bit loads** by following the profile's advice. As counted, and "
        f"not timed, its traffic falls from {first[_SECTORS]:,} to **{last[_SECTORS]:,}** sectors "
        f"of 32 bytes, and its loads and stores from {first[_INSTRUCTIONS]:,} to "
        f"**{last[_INSTRUCTIONS]:,}**."
    )


def describe_widths(results: Results) -> str:
    """The widest variant against the scalar one."""
    narrowest, *_, widest = float32_widths()
    speed = runs_at(results, f"{widest} bits", f"{narrowest} bits", "scalar code")
    return (
        f"{what_failed(results)}On this CPU, with vectors of {widest // narrowest} elements "
        f"({widest} bits), the Numba loop {speed}."
    )


def describe_roof(results: Results) -> str:
    """The widest variant, at the largest size."""
    widest = f"{float32_widths()[-1]} bits"
    row = results.where(variant=widest).frame.iloc[-1]
    if pd.isna(row["roof_fraction"]):
        return f"With vectors of {widest} the loop was not timed against a roof."
    return (
        f"With vectors of {widest} it does {row['gflops']:.0f} GFLOP/s, which is "
        f"**{row['roof_fraction']:.0%}** of the limit that one core's {row['roof']} roof sets."
    )
