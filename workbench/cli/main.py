"""The `workbench` command. Exit status: 0 for success, 1 for a failed check, 2 for a wrong call."""

import sys
from collections.abc import Sequence

from workbench.cli.dispatch import dispatch

COMMANDS = {
    "report": "run the notebooks and write an HTML report",
    "lab": "open the notebooks in JupyterLab",
    "bench": "run a benchmark",
    "gemm": "run and validate one GEMM, with TensileLite's flags",
    "compare": "compare two stored runs",
}


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return dispatch(
            "workbench", "workbench.cli", COMMANDS, sys.argv[1:] if argv is None else argv
        )
    except SystemExit as stop:
        return int(stop.code or 0)
    except KeyboardInterrupt:
        print("workbench: interrupted", file=sys.stderr)
        return 130
