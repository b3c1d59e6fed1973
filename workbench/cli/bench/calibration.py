"""Count the harness's wrong verdicts on this machine. Exit status 1 if there are too many."""

import argparse
from functools import partial

from workbench.arguments import UsageError
from workbench.machine import this_machine
from workbench.studies.calibration import gate_rates, paired_rates, rerun_rates
from workbench.studies.operators import OPERATORS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trials", type=int, default=100, help="paired trials (default: 100)")
    parser.add_argument(
        "--reruns", type=int, default=10, help="runs to compare with each other (default: 10)"
    )
    parser.add_argument(
        "--operators", type=int, default=len(OPERATORS), help="for the gate (default: all)"
    )


def run(arguments: argparse.Namespace) -> int:
    for name, least in (("trials", 1), ("reruns", 2), ("operators", 1)):
        if (value := getattr(arguments, name)) < least:
            raise UsageError(f"--{name} {value} is too few; pass {least} or more.")
    print(this_machine().label, flush=True)
    rates = []
    for measure in (
        partial(gate_rates, list(OPERATORS)[: arguments.operators]),
        partial(paired_rates, arguments.trials),
        partial(rerun_rates, arguments.reruns),
    ):
        rates += (latest := measure())
        print(*latest, sep="\n", flush=True)
    return 0 if all(rate.ok for rate in rates) else 1
