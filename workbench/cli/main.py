"""The `workbench` command. Exit status: 0 for success, 1 for a failed check, 2 for a wrong call."""

import sys
import warnings
from collections.abc import Sequence

from workbench.cli.dispatch import dispatch
from workbench.observation import InterruptedWarning

COMMANDS = {
    "report": "run the notebooks and write an HTML report",
    "lab": "open the notebooks in JupyterLab",
    "emulate": "run a script that was written for a GPU, without one",
    "bench": "run a benchmark",
    "gemm": "run and validate one GEMM, with TensileLite's flags",
    "compare": "compare two stored runs",
}


def main(argv: Sequence[str] | None = None) -> int:
    try:
        with warnings.catch_warnings():
            # After Ctrl-C an experiment warns and returns what it has; a command should stop.
            warnings.simplefilter("error", InterruptedWarning)
            words = sys.argv[1:] if argv is None else argv
            return dispatch("workbench", "workbench.cli", COMMANDS, words)
    except SystemExit as stop:
        return int(stop.code or 0)
    except (KeyboardInterrupt, InterruptedWarning):
        print("workbench: interrupted", file=sys.stderr)
        return 130
