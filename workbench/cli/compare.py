"""Compare two stored runs. Exit status 1 if a variant got slower, or fails and did not before."""

import argparse
import sys
import warnings
from pathlib import Path

from workbench.arguments import UsageError
from workbench.experiment.analysis.comparison import DRIFT, compare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", type=Path, help="a folder of results")
    parser.add_argument("new", type=Path, help="a later run of the same experiment")
    parser.add_argument(
        "--drift",
        type=float,
        default=DRIFT,
        help="the least relative spread to assume between runs (default: %(default)s)",
    )
    parser.add_argument(
        "--fail-on",
        action="append",
        default=[],
        metavar="KIND,...",
        help="fail on these too: codegen (narrower loads, new spills), skipped, unfinished",
    )
    parser.add_argument("--markdown", action="store_true", help="print a table for a pull request")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="write every row here")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw a .png, .svg or .pdf here")


def run(arguments: argparse.Namespace) -> int:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(message, file=sys.stderr)
            kinds = ",".join(arguments.fail_on) or ()
            comparison = compare(arguments.old, arguments.new, drift=arguments.drift, fail_on=kinds)
        print(comparison.to_markdown() if arguments.markdown else comparison)
        if arguments.csv:
            comparison.to_csv(arguments.csv)
        if arguments.chart:
            from matplotlib.figure import Figure

            arguments.chart.parent.mkdir(parents=True, exist_ok=True)
            figure = comparison.plot().figure
            assert isinstance(figure, Figure)
            figure.savefig(arguments.chart, dpi=150)
    except (OSError, ValueError) as error:
        raise UsageError(str(error)) from None
    return 0 if comparison.ok else 1
