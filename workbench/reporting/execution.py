"""Run one notebook through papermill, under this very interpreter."""

import os
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from nbconvert.filters.ansi import strip_ansi
from nbformat import NotebookNode
from papermill.execute import remove_error_markers

from workbench.notebook_host import REPORT_VARIABLE
from workbench.reporting import shipped
from workbench.reporting.notebook import INJECTED_TAG, Notebook, has_tag
from workbench.reporting.summary import RunSummary, take_summary

_KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}


@dataclass(frozen=True)
class Run:
    notebook: Notebook
    document: NotebookNode
    parameters: dict[str, str]
    started: datetime
    seconds: float
    failure: str | None
    last_cell: int
    """The number of the last cell that started, counted from 1 as the user sees them."""
    summary: RunSummary


class _ThisInterpreter(AsyncKernelManager):
    """Start our own Python, whatever kernel the notebook names and whichever are installed."""

    @property
    def kernel_spec(self) -> KernelSpec:
        environment = {"MPLBACKEND": "module://matplotlib_inline.backend_inline"}
        environment[REPORT_VARIABLE] = "1"
        if root := shipped.checkout():
            paths = [str(root), os.environ.get("PYTHONPATH", "")]
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        options = ["--InlineBackend.figure_formats=retina", "--log-level=CRITICAL"]
        return KernelSpec(argv=command + options, env=environment, language="python")


def execute(notebook: Notebook, given: Mapping[str, str], results: Path, executed: Path) -> Run:
    """Run `notebook` and save it, as far as it got, to `executed`."""
    document = notebook.with_parameters(given, results)
    document.metadata.kernelspec = _KERNEL
    nbformat.write(document, executed)
    # papermill takes its paths for format strings.
    path = str(executed).replace("{", "{{").replace("}", "}}")
    started, clock = datetime.now().astimezone(), time.perf_counter()
    error: Exception | None = None
    try:
        papermill.execute_notebook(
            path,
            path,
            cwd=notebook.working_folder,
            progress_bar=False,
            kernel_manager_class=_ThisInterpreter,
            store_widget_state=False,
        )
    except (papermill.PapermillExecutionError, RuntimeError) as raised:
        error = raised
    seconds = time.perf_counter() - clock
    document = remove_error_markers(nbformat.read(executed, as_version=4))
    parameters = {name: text for name, text in given.items() if name in notebook.defaults}
    summary = take_summary(document)
    nbformat.write(document, executed)
    cells = [cell for cell in document.cells if not has_tag(cell, INJECTED_TAG)]
    begun = [
        i for i, cell in enumerate(cells, 1) if cell.metadata.get("papermill", {}).get("start_time")
    ]
    if not begun:
        failure = None if error is None else f"the kernel did not start: {error}"
    else:
        failure = _describe(error, cells[begun[-1] - 1], begun[-1])
    last_cell = max(begun, default=0)
    return Run(notebook, document, parameters, started, seconds, failure, last_cell, summary)


def _describe(error: Exception | None, cell: NotebookNode, number: int) -> str | None:
    """papermill takes `sys.exit(0)` for success, though the later cells did not run."""
    if isinstance(error, RuntimeError):
        cause = f"{error} (a crash, or too little memory)"
    elif cell.metadata.papermill.exception:
        raised = [output for output in cell.outputs if output.output_type == "error"]
        cause = f"{raised[-1].ename}: {strip_ansi(raised[-1].evalue)}" if raised else "no message"
    else:
        return None  # It ran to the end, perhaps past cells tagged `raises-exception`.
    first_line = cell.source.strip().partition("\n")[0]
    return f"cell {number} (starting `{first_line}`) failed: {cause}"
