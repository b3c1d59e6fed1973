"""Every shipped notebook keeps the conventions, and runs at its small size."""

import re

import nbformat
import pytest

from workbench.cli.main import main
from workbench.reporting import shipped

NOTEBOOKS = shipped.notebooks()
NEED_FILES = {"quantize_model", "gpu_results"}  # Their own tests write the files and run them.


def test_the_default_report_is_shipped():
    assert set(shipped.DEFAULT_REPORT) <= set(NOTEBOOKS)


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_conventions(name):
    notebook = nbformat.read(NOTEBOOKS[name], as_version=nbformat.NO_CONVERT)
    nbformat.validate(notebook)
    assert notebook.metadata.kernelspec.name == "python3"
    assert notebook.cells[0].cell_type == "markdown"
    assert re.match(r"# .+\n\n.+", notebook.cells[0].source), "a title, then the question"
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)

    (parameters,) = [c for c in notebook.cells if "parameters" in c.metadata.get("tags", [])]
    defaults = {}
    exec(parameters.source, defaults)
    assert (defaults["size"], defaults["results_dir"]) == ("default", None)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NOTEBOOKS if name not in NEED_FILES])
def test_runs_at_the_small_size(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["report", name, "-p", "size", "small"]) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["reports"], "it wrote outside the report"
    assert "<script" not in (tmp_path / "reports" / f"{name}.html").read_text()
    assert "data:image/" in (tmp_path / "reports" / "index.html").read_text(), "it shows no chart"
