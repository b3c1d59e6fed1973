"""Run notebooks and write a self-contained HTML report, with the executed notebooks and results."""

import argparse
import re
import sys
from pathlib import Path

from workbench.arguments import UsageError
from workbench.reporting import shipped


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # argparse takes -1 for a value, but -1e9 and -inf for options.
    parser._negative_number_matcher = re.compile(r"-\.?\d|-inf$")
    parser.add_argument(
        "notebooks",
        nargs="*",
        metavar="NOTEBOOK",
        help=f"a path to an .ipynb, or one of: {', '.join(shipped.notebooks())} "
        f"(default: {', '.join(shipped.DEFAULT_REPORT)})",
    )
    parser.add_argument(
        "-p",
        "--parameter",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "VALUE"),
        help="set a parameter in each notebook that has it; 3, false and [1,2] keep their types",
    )
    parser.add_argument(
        "--out", type=Path, default=Path("reports"), metavar="DIR", help="default: reports"
    )
    parser.add_argument("--full", action="store_true", help="the large sizes: -p size full")


def run(arguments: argparse.Namespace) -> int:
    shipped.require("ipykernel", "nbconvert", "papermill")
    # Imported late, so that a missing package is a message and --help works without it.
    from workbench.reporting.execution import execute
    from workbench.reporting.folder import ReportFolder
    from workbench.reporting.notebook import check_parameters, read_notebooks
    from workbench.reporting.pages import index_page, notebook_page

    given = dict(arguments.parameter)
    if arguments.full and given.setdefault("size", "full") != "full":
        raise UsageError(f"--full and -p size {given['size']} disagree; pass only one.")
    notebooks = read_notebooks(arguments.notebooks or shipped.default_report())
    check_parameters(given, notebooks)

    runs = []
    with ReportFolder(arguments.out, [notebook.name for notebook in notebooks]) as folder:
        for notebook in notebooks:
            print(f"{notebook.name} ... ", end="", flush=True)
            files = folder.files(notebook.name)
            runs.append(done := execute(notebook, given, files.results, files.executed))
            files.page.write_text(notebook_page(done, files), encoding="utf-8")
            ending = "FAILED after" if done.tally.is_wrong else "done in"
            doubts = done.tally.doubts
            more = f", with {doubts} doubt{'s' * (doubts > 1)}" * bool(doubts)
            print(f"{ending} {done.seconds:.0f} s{more}", flush=True)
            failures = (f"In[{line.cell}]: {line.text}" for line in done.summary.failures)
            for line in filter(None, (*failures, done.failure)):
                print(f"{notebook.path}: {line}", file=sys.stderr)
        tallies = {done.notebook.name: done.tally for done in runs}
        folder.publish(index_page(runs, folder.earlier()), tallies)
    print(f"Report: {folder.index}")
    return int(any(tally.is_wrong for tally in tallies.values()))
