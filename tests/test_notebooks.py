"""Every shipped notebook keeps the conventions, and runs at its small size."""

import contextlib
import re

import nbformat
import pytest

from tests.page_layout import CHROMIUM, cut_off
from workbench.cli.main import main
from workbench.reporting import shipped

NOTEBOOKS = shipped.notebooks()
NEED_FILES = {"quantize_model", "gpu_results"}  # Their own tests write the files and run them.
RUNNABLE = [name for name in NOTEBOOKS if name not in NEED_FILES]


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


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Made before the browser starts: papermill cannot run beside its event loop."""
    folder = tmp_path_factory.mktemp("notebooks")
    with contextlib.chdir(folder):
        status = main(["report", *RUNNABLE, "-p", "size", "small"])
    return status, folder / "reports"


@pytest.fixture(scope="module")
def browser(report):
    if not CHROMIUM:
        pytest.skip("needs Chromium: apt-get install chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@pytest.mark.slow
def test_they_pass_at_the_small_size_and_write_only_the_report(report):
    status, folder = report
    assert status == 0
    assert list(folder.parent.iterdir()) == [folder]


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNNABLE)
def test_a_page_opens_with_its_answer_and_has_no_leftovers(report, name):
    page = (report[1] / f"{name}.html").read_text()
    top, _, body = page.partition("</header>")
    assert "<script" not in page
    assert 'class="answer"' in top
    assert not re.search("no check found that fault|ran to its end, but|are not whole", top)
    assert not re.findall(r"&lt;(?:Axes|Figure|NA)\b|[a-z)]\.;", body)
    index = (report[1] / "index.html").read_text()
    (section,) = [x for x in index.split("<section")[1:] if f'href="{name}.html"' in x]
    assert "data:image/" in section, "the index shows none of its charts"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["index", *RUNNABLE])
def test_nothing_is_cut_off(report, browser, name):
    for width in (1280, 390):
        with browser.new_page(viewport={"width": width, "height": 800}) as page:
            page.goto((report[1] / f"{name}.html").as_uri())
            assert not cut_off(page), f"at {width} px"
