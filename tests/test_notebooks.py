"""Every shipped notebook keeps the conventions, and runs at its small size."""

import re

import nbformat
import pytest

from tests.page_layout import CHROMIUM, cut_off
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
    assert any("answer" in cell.metadata.get("tags", []) for cell in notebook.cells)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NOTEBOOKS if name not in NEED_FILES])
def test_runs_at_the_small_size(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["report", name, "-p", "size", "small"]) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["reports"], "it wrote outside the report"
    assert "<script" not in (tmp_path / "reports" / f"{name}.html").read_text()
    assert "data:image/" in (tmp_path / "reports" / "index.html").read_text(), "it shows no chart"
    page = tmp_path / "reports" / f"{name}.html"
    top, _, body = page.read_text().partition("</header>")
    assert 'class="answer"' in top
    assert not re.search("no check found that fault|ran to its end, but", top)
    assert not re.findall(r"&lt;(?:Axes|Figure|NA)\b|[a-z)]\.;", body)
    if CHROMIUM:
        assert faults_in_a_browser(page) == []


def faults_in_a_browser(path):
    faults = []
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM)
        for width in (1280, 390):
            page = browser.new_page(viewport={"width": width, "height": 800})
            page.goto(path.as_uri())
            faults += [f"at {width} px, {fault}" for fault in cut_off(page)]
    return faults
