"""How near the best configuration `wb.tune` comes, and in what share of a full sweep's time."""

import argparse
import math
import statistics
from pathlib import Path

from workbench.arguments import UsageError
from workbench.cli.bench.scorecard import Targets
from workbench.machine import this_machine
from workbench.reporting.shipped import checkout
from workbench.studies import tuning

_SEARCHES, _TRIALS, _RUNS = 50, 200, 10
_NEAR = 1.03


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--quick", action="store_true", help="a tiny run, to try the command")
    parser.add_argument(
        "--data",
        type=Path,
        metavar="DIR",
        help=f"the folder of {' and '.join(tuning.RECORDED)} (default: ../shared/data)",
    )
    parser.epilog = "A missed target is only reported."


def run(arguments: argparse.Namespace) -> int:
    if arguments.data is not None and not arguments.data.is_dir():
        raise UsageError(f"--data {arguments.data} is not a folder; name one, or leave it out.")
    targets = Targets(arguments.quick)
    _replay(arguments.data or (checkout() or Path.cwd()).parent / "shared" / "data", targets)
    _live(targets)
    targets.print_targets(this_machine().label)
    return 0


def _replay(folder: Path, targets: Targets) -> None:
    searches, shares = 3 if targets.quick else _SEARCHES, []
    tables = tuning.recorded_spaces(folder)
    for name, table in tables.items():
        found = tuning.replay(table, searches, _TRIALS)
        print(
            f"{name}, {found.configurations:,} configurations: the median of {searches} searches "
            f"of {_TRIALS} trials reaches {found.searched:.1%} of the optimum, and random search "
            f"{found.at_random:.1%}."
        )
        shares.append(100 * found.searched)
        targets.at_least(f"{name}: share of the optimum", shares[-1], 90, "%")
    if is_partial := len(tables) < len(tuning.RECORDED):
        print(f"Skipped: {folder} lacks a recorded space; --data names another folder.")
    targets.at_least("their mean", math.nan if is_partial else statistics.fmean(shares), 95, "%")
    print(flush=True)


def _live(targets: Targets) -> None:
    space = tuning.LIVE_SPACE
    if targets.quick:
        space = {key: values[::3] for key, values in space.items()}
    runs = list(tuning.live_runs(*((1, 32) if targets.quick else (_RUNS, 192)), space))
    slowdowns = tuning.slowdowns(runs)
    print(
        f"A Numba matmul, {len(slowdowns)} configurations. By {len(runs) * tuning.FULL_ROUNDS} "
        f"rounds of all, {(slowdowns <= _NEAR).sum()} are within 3% of the best, "
        f"{slowdowns.idxmin()}; the median takes {slowdowns.median():.2f}× its time."
    )
    for each in runs:
        print(
            f"  {each.winner:<22} {slowdowns[each.winner]:.3f}× the best, in "
            f"{each.tuning_seconds:.2f} s against {each.full_seconds:.2f} s for "
            f"{tuning.FULL_ROUNDS} rounds of all"
        )
    print()
    near = statistics.fmean(slowdowns[each.winner] <= _NEAR for each in runs)
    share = statistics.median(each.tuning_seconds / each.full_seconds for each in runs)
    targets.at_least("live: winners within 3% of the best", 100 * near, 90, "%")
    targets.at_most("live: time over a full sweep's", 100 * share, 33.3, "%")
