"""Run one notebook through papermill, under this very interpreter."""

import os
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from nbconvert.filters.ansi import strip_ansi
from nbformat import NotebookNode
from papermill.execute import remove_error_markers

from workbench.notebook_host import LEDGER_VARIABLE
from workbench.reporting import shipped
from workbench.reporting.notebook import Notebook, cell_numbers
from workbench.reporting.summary import Ledger, RunSummary, Tally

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
    """The index in `document` of the last cell that started, or -1."""
    summary: RunSummary

    @property
    def tally(self) -> Tally:
        found = self.summary
        counts = found.checks, len(found.failures), len(found.doubts), len(found.planted)
        return Tally(int(bool(self.failure)), *counts)


def _this_interpreter(ledger: Path) -> type[AsyncKernelManager]:
    """Start our own Python, whatever kernel the notebook names and whichever are installed."""
    environment = {"MPLBACKEND": "module://matplotlib_inline.backend_inline"}
    environment[LEDGER_VARIABLE] = str(ledger)
    if root := shipped.checkout():
        paths = [str(root), os.environ.get("PYTHONPATH", "")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    options = ["--InlineBackend.figure_formats=retina", "--log-level=CRITICAL"]

    class ThisInterpreter(AsyncKernelManager):
        @property
        def kernel_spec(self) -> KernelSpec:
            return KernelSpec(argv=command + options, env=environment, language="python")

    return ThisInterpreter


def execute(notebook: Notebook, given: Mapping[str, str], results: Path, executed: Path) -> Run:
    """Run `notebook` and save it, as far as it got, to `executed`."""
    document = notebook.with_parameters(given, results)
    document.metadata.kernelspec = _KERNEL
    nbformat.write(document, executed)
    numbers = cell_numbers(document)
    # papermill takes its paths for format strings.
    path = str(executed).replace("{", "{{").replace("}", "}}")
    started, clock = datetime.now().astimezone(), time.perf_counter()
    error: Exception | None = None
    with tempfile.TemporaryDirectory() as scratch:
        ledger = Ledger(ledger_path := Path(scratch, "ledger.jsonl"))

        def close_cell(cell: NotebookNode, cell_index: int, execute_reply: Any) -> None:
            has_finished = execute_reply["content"]["status"] == "ok"
            ledger.close_cell(cell, numbers[cell_index], has_finished=has_finished)

        try:
            papermill.execute_notebook(
                path,
                path,
                cwd=notebook.working_folder,
                progress_bar=False,
                kernel_manager_class=_this_interpreter(ledger_path),
                store_widget_state=False,
                on_cell_executed=close_cell,
            )
        except (papermill.PapermillExecutionError, RuntimeError) as raised:
            error = raised
        seconds = time.perf_counter() - clock
        document = remove_error_markers(nbformat.read(executed, as_version=4))
        nbformat.write(document, executed)
        begun = [
            i for i in numbers if document.cells[i].metadata.get("papermill", {}).get("start_time")
        ]
        failure = None if error is None else f"the kernel did not start: {error}"
        if (last := max(begun, default=-1)) >= 0:
            failure = _describe(error, document.cells[last], numbers[last])
            ledger.close_cell(document.cells[last], numbers[last], has_finished=False)
    parameters = {name: text for name, text in given.items() if name in notebook.defaults}
    return Run(notebook, document, parameters, started, seconds, failure, last, ledger.summary)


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
    return f"cell In[{number}] (starting `{first_line}`) failed: {cause}"
