"""How near the best configuration `wb.tune` comes, and in what share of a full sweep's time."""

import argparse
import math
import random
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numba
import pandas as pd
import torch

from workbench.arguments import UsageError
from workbench.benchmarks.scorecard import Scorecard, add_options
from workbench.experiment import Experiment, grid
from workbench.tuning import tune
from workbench.tuning.search import batches
from workbench.tuning.space import Point, Region, Space, name_of

_SEARCHES, _TRIALS, _RUNS = 50, 200, 10
_NEAR = 1.03

RECORDED = ("convolution_a100.csv.gz", "dedispersion_mi250x.csv.gz")
LIVE_SPACE = {"BM": [1, 4, 16, 64], "BN": [32, 64, 128, 256], "BK": [1, 4, 16, 64]}
FULL_ROUNDS = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        type=Path,
        metavar="DIR",
        help=f"the folder of {' and '.join(RECORDED)}; without it, only the live run",
    )
    add_options(parser, quick=True)


def run(arguments: argparse.Namespace) -> int:
    if arguments.data is not None and not arguments.data.is_dir():
        raise UsageError(f"--data {arguments.data} is not a folder; name one, or leave it out.")
    card = Scorecard(arguments.quick)
    _replay(arguments.data, card)
    _live(card)
    return card.finish()


def _replay(folder: Path | None, card: Scorecard) -> None:
    searches, shares = 3 if card.quick else _SEARCHES, []
    tables = recorded_spaces(folder) if folder else {}
    for name, table in tables.items():
        found = replay(table, searches, _TRIALS)
        print(
            f"{name}, {found.configurations:,} configurations: the median of {searches} searches "
            f"of {_TRIALS} trials reaches {found.searched:.1%} of the optimum, and random search "
            f"{found.at_random:.1%}."
        )
        shares.append(100 * found.searched)
        card.at_least(f"{name}: share of the optimum", shares[-1], 90, "%")
    if is_partial := len(tables) < len(RECORDED):
        print(f"To replay both recorded spaces, name the folder of {RECORDED} with --data.")
    card.at_least("their mean", math.nan if is_partial else statistics.fmean(shares), 95, "%")
    print(flush=True)


def _live(card: Scorecard) -> None:
    space = LIVE_SPACE
    if card.quick:
        space = {key: values[::3] for key, values in space.items()}
    runs = list(live_runs(*((1, 32) if card.quick else (_RUNS, 192)), space))
    slowdowns = _slowdowns(runs)
    print(
        f"A Numba matmul, {len(slowdowns)} configurations. By {len(runs) * FULL_ROUNDS} "
        f"rounds of all, {(slowdowns <= _NEAR).sum()} are within 3% of the best, "
        f"{slowdowns.idxmin()}; the median takes {slowdowns.median():.2f}× its time."
    )
    for each in runs:
        print(
            f"  {each.winner:<22} {slowdowns[each.winner]:.3f}× the best, in "
            f"{each.tuning_seconds:.2f} s against {each.full_seconds:.2f} s for "
            f"{FULL_ROUNDS} rounds of all"
        )
    print()
    near = statistics.fmean(slowdowns[each.winner] <= _NEAR for each in runs)
    share = statistics.median(each.tuning_seconds / each.full_seconds for each in runs)
    card.at_least("live: winners within 3% of the best", 100 * near, 90, "%")
    card.at_most("live: time over a full sweep's", 100 * share, 33.3, "%")


class Replay(NamedTuple):
    """The median share of the optimum's speed that was reached."""

    configurations: int
    searched: float
    at_random: float


def replay(table: pd.DataFrame, searches: int, trials: int) -> Replay:
    """`table` has a column for each key, and `milliseconds`, which is blank for a failure.

    A combination that has no row is ruled out.
    """
    keys = [str(key) for key in table.columns if key != "milliseconds"]
    space = Space({key: sorted(table[key].unique().tolist()) for key in keys})
    rows = table[keys].itertuples(index=False, name=None)
    times = dict(zip(rows, table["milliseconds"].fillna(math.inf), strict=True))

    def searched(seed: int) -> float:
        region = Region(space, lambda **config: tuple(config.values()) in times, {}, trials, seed)
        costs: dict[Point, float] = {}
        for point in chain.from_iterable(batches(region, costs, trials, seed)):
            costs[point] = times[tuple(space.config(point).values())]
        return min(costs.values())

    def at_random(seed: int) -> float:
        return float(min(random.Random(seed).sample(list(times.values()), min(trials, len(times)))))

    shares = (
        statistics.median(min(times.values()) / method(seed) for seed in range(searches))
        for method in (searched, at_random)
    )
    return Replay(len(times), *shares)


def recorded_spaces(folder: Path) -> dict[str, pd.DataFrame]:
    """Those of `RECORDED` that the folder holds."""
    present = (name for name in RECORDED if (folder / name).is_file())
    return {name.partition(".")[0]: pd.read_csv(folder / name) for name in present}


def _tiled_matmul(a: Any, b: Any, out: Any, BM: int, BN: int, BK: int) -> Any:
    out[:] = 0
    for top in range(0, len(a), BM):
        for left in range(0, b.shape[1], BN):
            for front in range(0, len(b), BK):
                for i in range(top, min(top + BM, len(a))):
                    sums = out[i, left : left + BN]
                    for k in range(front, min(front + BK, len(b))):
                        factor, row = a[i, k], b[k, left : left + BN]
                        for j in range(len(sums)):
                            sums[j] += factor * row[j]
    return out


@dataclass(frozen=True)
class LiveRun:
    """A tuning, and next to it an experiment that gives every configuration the same rounds."""

    winner: str
    tuning_seconds: float
    full_seconds: float
    relative_times: pd.DataFrame
    """Of the experiment, a row a round: each configuration's time over the round's median."""


def live_runs(count: int, n: int, space: dict[str, list[int]]) -> Iterator[LiveRun]:
    """Tile sizes are run-time arguments, so that compiling is in neither time."""
    kernel = numba.njit(fastmath=True)(_tiled_matmul)

    def matmul(a: torch.Tensor, b: torch.Tensor, **tiles: int) -> Any:
        # NumPy aligns arrays by luck, which would give each run another best configuration.
        return kernel(a.numpy(), b.numpy(), torch.empty_like(a).numpy(), **tiles)

    task: dict[str, Any] = {
        "cases": grid(n=[n]),
        "inputs": lambda n: (torch.randn(n, n), torch.randn(n, n)),
        "reference": lambda a, b: a.double() @ b.double(),
    }
    variants = {name_of(config): partial(matmul, **config) for config in grid(**space)}
    first = dict(list(variants.items())[:1])
    Experiment("compiling", variants=first, **task).run(rounds=1, ceilings=False, progress=False)
    for seed in range(count):
        options: dict[str, Any] = {"seed": seed, "ceilings": False, "progress": False}
        start = time.perf_counter()
        winner = name_of(tune(matmul, space, **task, **options).best())
        middle = time.perf_counter()
        full = Experiment("in full", variants=variants, **task)
        results = full.run(rounds=FULL_ROUNDS, budget=math.inf, **options)
        end = time.perf_counter()
        results.assert_ok()
        rounds = results.samples.pivot(index="timed_round", columns="variant", values="seconds")
        yield LiveRun(
            winner, middle - start, end - middle, rounds.div(rounds.median(axis=1), axis=0)
        )


def _slowdowns(runs: list[LiveRun]) -> "pd.Series[float]":
    """Each configuration's time over the best's, from the full rounds of all the runs."""
    typical = pd.concat([run.relative_times for run in runs]).median()
    return typical / float(typical.min())
