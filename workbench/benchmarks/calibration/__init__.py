"""Count how often the gate and the timing give a wrong verdict on this machine."""

import argparse

from workbench.arguments import UsageError
from workbench.benchmarks.calibration.gate import score_gate
from workbench.benchmarks.calibration.operators import OPERATORS
from workbench.benchmarks.calibration.timing import score_paired_trials, score_reruns
from workbench.benchmarks.scorecard import Scorecard, add_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trials", type=int, default=100, help="paired trials (default: 100)")
    parser.add_argument(
        "--reruns", type=int, default=10, help="runs to compare with each other (default: 10)"
    )
    parser.add_argument(
        "--operators", type=int, default=len(OPERATORS), help="for the gate (default: all)"
    )
    add_options(parser)


def run(arguments: argparse.Namespace) -> int:
    for name, least in (("trials", 1), ("reruns", 2), ("operators", 1)):
        if (value := getattr(arguments, name)) < least:
            raise UsageError(f"--{name} {value} is too few; pass {least} or more.")
    card = Scorecard()
    chosen = dict(list(OPERATORS.items())[: arguments.operators])
    score_gate(card, {"operators that the gate was developed on": chosen}, seed=0)
    score_paired_trials(card, arguments.trials)
    score_reruns(card, arguments.reruns)
    return card.finish()
