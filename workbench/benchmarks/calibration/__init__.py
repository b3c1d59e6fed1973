"""Count how often the gate and the timing give a wrong verdict on this machine."""

import argparse

from workbench.arguments import UsageError
from workbench.benchmarks.calibration.gate import score_gate
from workbench.benchmarks.calibration.held_out import held_out
from workbench.benchmarks.calibration.operators import OPERATORS
from workbench.benchmarks.calibration.timing import score_paired_trials, score_reruns
from workbench.benchmarks.scorecard import Scorecard, add_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trials", type=int, default=100, help="paired trials (default: 100)")
    parser.add_argument(
        "--reruns", type=int, default=10, help="runs to compare with each other (default: 10)"
    )
    parser.add_argument(
        "--operators",
        type=int,
        default=len(OPERATORS),
        help="of each set, for the gate (default: all)",
    )
    parser.add_argument("--seed", type=int, default=0, help="of the gate's inputs (default: 0)")
    parser.add_argument("--gate-only", action="store_true", help="leave out the timing")
    add_options(parser)


def run(arguments: argparse.Namespace) -> int:
    for name, least in (("trials", 1), ("reruns", 2), ("operators", 1), ("seed", 0)):
        if (value := getattr(arguments, name)) < least:
            raise UsageError(f"--{name} {value} is too few; pass {least} or more.")
    card = Scorecard()
    sets = {"development operators": OPERATORS, "held-out operators": held_out()}
    chosen = {title: dict(list(x.items())[: arguments.operators]) for title, x in sets.items()}
    score_gate(card, chosen, arguments.seed)
    if not arguments.gate_only:
        score_paired_trials(card, arguments.trials)
        score_reruns(card, arguments.reruns)
    return card.finish()
