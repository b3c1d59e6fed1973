"""The report and the lab as a reader sees them, in Chromium."""

import os
import re
import secrets
import socket
import subprocess
import sys
import time

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from tests.page_layout import CHROMIUM, cut_off
from workbench.cli.main import main

playwright = pytest.importorskip("playwright.sync_api")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CHROMIUM, reason="needs Chromium: apt-get install chromium"),
]

TWENTY_VARIANTS = """
from tests.experiments import QUICK, doubling
variants = {f"a rather long name {i}": lambda x, i=i: x * (2 + i // 19) for i in range(20)}
results = doubling(variants, flops=8).run(**QUICK)
display(results, results.describe("a rather long name 19", "a rather long name 0"))
results.plot_speedup("a rather long name 0"), results.plot_roofline();

import matplotlib.pyplot as plt, pandas as pd, workbench as wb
from IPython.display import Markdown
counting = lambda x: wb.count(loads=8, shuffles=5, barriers=1) or x + x
doubling({"a": counting}).run(**QUICK).plot_counts()
plt.figure(figsize=(16, 3)).add_subplot()
wide = pd.DataFrame({f"column_{i}": [123456.5] for i in range(14)})
rows = (cell * 6 + "|" for cell in ("| a_long_heading ", "|-", "|1"))
display(wb.lanes.mma(), wide, Markdown("\\n".join(rows)))
"""
NARROW_SCALES = """() => [...document.querySelectorAll(".chart picture img")].map(
    x => x.clientWidth / (x.currentSrc == x.src ? x.getAttribute("width") : x.naturalWidth))"""


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


def write(path, source):
    cells = [new_markdown_cell("# A title\n\nA question?"), new_code_cell(source)]
    kernel = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)
    return str(path)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Made before the browser starts: papermill cannot run beside its event loop."""
    folder = tmp_path_factory.mktemp("browser")
    notebook = write(folder / "twenty.ipynb", TWENTY_VARIANTS)
    assert main(["report", notebook, "--out", str(folder / "out")]) == 1  # One variant is wrong.
    return folder / "out"


@pytest.mark.parametrize("name", ["index", "twenty"])
@pytest.mark.parametrize("width", [1280, 390])
@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_nothing_is_cut_off_and_charts_stay_legible(report, browser, name, width, scheme):
    page = browser.new_page(viewport={"width": width, "height": 800}, color_scheme=scheme)
    page.goto((report / f"{name}.html").as_uri())
    assert cut_off(page) == []
    scales = page.evaluate(NARROW_SCALES)
    assert len(scales) == 3
    assert min(scales) > 0.79  # The least text, of 8 points, is then 9 pixels.
    paper = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (paper == "rgb(255, 255, 255)") == (scheme == "light")
    assert page.get_by_text("a rather long name 19: wrong in 1 of 1").count() == 1
    page.close()


def test_a_tap_enlarges_a_wide_picture_and_that_counts_as_cut(report, browser):
    page = browser.new_page(viewport={"width": 390, "height": 800})
    page.goto((report / "twenty.html").as_uri())
    page.locator(".chart:not(:has(picture))").first.click()
    (fault,) = cut_off(page)
    assert fault.endswith("is cut by the page")
    page.close()


@pytest.fixture
def lab(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, token = free.getsockname()[1], secrets.token_hex(8)
    homes = {f"JUPYTER_{kind}_DIR": str(tmp_path / kind) for kind in ("CONFIG", "RUNTIME")}
    options = ["--dir", tmp_path, "--no-browser", "--allow-root", "--port", str(port), "--"]
    options += ["--ip=127.0.0.1", "--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    options += ["--expose-app-in-browser"]
    options += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    command = [sys.executable, "-m", "workbench", "lab", *options]
    with subprocess.Popen(command, env=os.environ | homes | {"JUPYTER_TOKEN": token}) as server:
        try:
            while server.poll() is None and not any((tmp_path / "RUNTIME").glob("*-open.html")):
                time.sleep(0.2)
            yield lambda name: f"http://127.0.0.1:{port}/lab/tree/{name}?token={token}"
        finally:
            server.terminate()


@pytest.mark.slowest
def test_the_lanes_controls_survive_a_reload_and_a_restart_and_follow_the_theme(
    report, browser, lab, tmp_path
):
    source = """
import torch, workbench as wb
from workbench.studies.load_explorer import LoadExplorer
wb.Experiment("a", cases=[{}], inputs=lambda: torch.randn(8), variants={"a": abs}, reference=abs
).run(ceilings=False)
LoadExplorer().show()
"""
    write(tmp_path / "controls.ipynb", source)
    page = browser.new_page(viewport={"width": 1280, "height": 1200})
    page.set_default_timeout(120_000)
    page.goto(lab("controls.ipynb"))
    page.get_by_text("| Idle").wait_for()
    page.locator(".jp-CodeCell .jp-InputPrompt").click()
    page.keyboard.press("Control+Enter")
    page.get_by_text("on 32 lanes").wait_for()
    with page.expect_response(
        lambda response: response.request.method == "PUT" and "controls.ipynb" in response.url
    ):
        page.keyboard.press("Control+s")
    page.reload()
    page.get_by_text("on 32 lanes").wait_for()
    picture = page.locator("img.widget-image")
    before = picture.get_attribute("src")
    page.locator(".widget-dropdown select").last.select_option("64")
    page.get_by_text("on 64 lanes").wait_for()
    assert picture.get_attribute("src") != before
    assert page.get_by_text("Error displaying widget").count() == 0

    assert picture.evaluate("x => getComputedStyle(x).filter") == "none"
    page.evaluate(
        "jupyterapp.commands.execute('apputils:change-theme', {theme: 'JupyterLab Dark'})"
    )
    page.locator("body[data-jp-theme-light=false]").wait_for(state="attached")
    assert picture.evaluate("x => getComputedStyle(x).filter").startswith("invert")

    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    page.reload()
    page.get_by_text(re.compile(r"on \d+ lanes|Error displaying widget")).wait_for()
    assert page.get_by_text("Error displaying widget").count() == 0
