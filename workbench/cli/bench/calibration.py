"""Count the harness's wrong verdicts on this machine. Exit status 1 if there are too many."""

import argparse

from workbench.arguments import UsageError
from workbench.machine import this_machine
from workbench.studies.calibration import paired_rates, rerun_rates


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trials", type=int, default=100, help="paired trials (default: 100)")
    parser.add_argument(
        "--reruns", type=int, default=10, help="runs to compare with each other (default: 10)"
    )


def run(arguments: argparse.Namespace) -> int:
    for name, least in (("trials", 1), ("reruns", 2)):
        if (value := getattr(arguments, name)) < least:
            raise UsageError(f"--{name} {value} is too few; pass {least} or more.")
    print(this_machine().label, flush=True)
    rates = [*paired_rates(arguments.trials), *rerun_rates(arguments.reruns)]
    print(*rates, sep="\n")
    return 0 if all(rate.ok for rate in rates) else 1
