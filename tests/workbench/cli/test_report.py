import ast
import json
import re
import sys

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from workbench.cli.main import main
from workbench.reporting import shipped
from workbench.reporting.folder import MANIFEST, ReportFolder
from workbench.reporting.notebook import as_source, read_notebooks
from workbench.reporting.outputs import markdown, outputs

PARAMETERS = "size = 'default'\nshapes = [8]\nflag: bool = True\nresults_dir = None"
EXPECTED_ERROR = "raise KeyError"
SAVES_WHAT_IT_SAW = """
import json, pathlib, sys
folder = pathlib.Path(results_dir, "run")
folder.mkdir(parents=True)
seen = [size, shapes, flag, sys.executable, pathlib.Path("beside.txt").read_text()]
(folder / "seen.json").write_text(json.dumps(seen));
"""
DRAWS = """
import ipywidgets, matplotlib.pyplot as plt, tqdm
for _ in tqdm.tqdm(range(3)): pass
display(ipywidgets.IntSlider())
print("<b>" + "printed")
plt.subplots()[1]
"""


def write_notebook(path, *sources, title="# A & B\n\nIs it *fast*?"):
    cells = [new_markdown_cell(title), new_code_cell(PARAMETERS, metadata={"tags": ["parameters"]})]
    for source in sources:
        tags = ["raises-exception"] if source == EXPECTED_ERROR else []
        cells.append(new_code_cell(source, metadata={"tags": tags}))
    notebook = new_notebook(cells=cells)
    notebook.metadata.kernelspec = {"name": "not-installed", "display_name": "Elsewhere"}
    path.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(notebook, path)
    return str(path)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """One report of a raising, a crashing and a good notebook, in that order."""
    root = tmp_path_factory.mktemp("report")
    (root / "beside.txt").write_text("found")
    notebooks = [
        write_notebook(
            root / "raises.ipynb", EXPECTED_ERROR, "1 / 0", "print('never' + 'reached')"
        ),
        write_notebook(root / "crashes.ipynb", "import os\nos._exit(3)"),
        write_notebook(root / "good one.ipynb", SAVES_WHAT_IT_SAW, DRAWS),
    ]
    out = root / "out {braces}"
    options = ["-p", "shapes", "[1,2]", "-p", "flag", "false", "--full", "--out", str(out)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MPLBACKEND", "Agg")
        return main(["report", *notebooks, *options]), out


def test_failing_cells_give_exit_1_and_are_named(report):
    status, out = report
    index = (out / "index.html").read_text()
    assert status == 1
    assert "cell 4 (starting `1 / 0`) failed: ZeroDivisionError" in index
    assert "cell 3 (starting `import os`) failed: Kernel died" in index
    assert "neverreached" not in (out / "raises.html").read_text()


def test_a_later_notebook_runs_with_typed_parameters_under_our_interpreter(report):
    seen = json.loads((report[1] / "results/good one/run/seen.json").read_text())
    assert seen == ["full", [1, 2], False, sys.executable, "found"]


def test_the_index_has_title_question_chart_and_link(report):
    index = (report[1] / "index.html").read_text()
    assert '<a href="good%20one.html">A &amp; B</a>' in index
    assert "Is it <em>fast</em>?" in index
    assert index.count("data:image/png") == 1


def test_pages_fetch_nothing_and_their_links_lead_somewhere(report):
    for page in report[1].glob("*.html"):
        html = page.read_text()
        assert "<script" not in html
        for address in re.findall(r'(?:href|src)="(?!data:|#)([^"]*)"', html):
            assert (report[1] / address.replace("%20", " ")).exists()


def test_a_page_holds_no_debris_and_text_stays_text(report):
    page = (report[1] / "good one.html").read_text()
    assert "&lt;b&gt;printed" in page
    for debris in ("it/s", "IntSlider(value", "&lt;Axes", "Warnings"):
        assert debris not in page


def test_a_rerun_starts_afresh_and_keeps_what_is_not_its_own(tmp_path, capsys):
    out = tmp_path / "out"
    with ReportFolder(out, ["mine"]).replacing("mine") as files:
        files.results.mkdir(parents=True)
        for path in (files.page, files.executed, files.results / "old-timings"):
            path.write_text("old")
    with ReportFolder(out, ["other"]).replacing("other") as other:
        other.page.write_text("old")
    (files.results / "notes.txt").write_text("keep")
    fresh = "import os\nassert not os.path.exists(results_dir)"
    assert (
        main(
            [
                "report",
                write_notebook(tmp_path / "mine.ipynb", EXPECTED_ERROR, fresh),
                "--out",
                str(out),
            ]
        )
        == 0
    )
    assert [path.name for path in files.results.iterdir()] == ["notes.txt"]
    assert other.page.read_text() == "old"
    assert re.search("From earlier runs.*other.html", (out / "index.html").read_text(), re.DOTALL)
    assert str(out / "index.html") in capsys.readouterr().out


def test_results_keep_their_place_from_run_to_run(tmp_path):
    for _ in range(3):
        with ReportFolder(tmp_path, ["a"]).replacing("a") as files:
            assert files.results == tmp_path / "results" / "a"
            (files.results / "empty").mkdir(parents=True)
            (files.results / "timings").write_text("")


def test_a_manifest_cannot_delete_outside_its_folder(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "precious").write_text("")
    (tmp_path / "out" / MANIFEST).write_text(json.dumps({"files": {"a": ["../precious"]}}))
    with ReportFolder(tmp_path / "out", ["a"]).replacing("a"):
        assert (tmp_path / "precious").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "no notebook 'nowhere'"),
        (["index.html"], "not a readable notebook"),
        (["mine.ipynb", "-p", "shape", "1"], "'shape' for mine; choose from flag, shapes, size"),
        (["mine.ipynb", "-p", "results_dir", "x"], "pass --out"),
        (["mine.ipynb", "--full", "-p", "size", "small"], "disagree"),
        (["mine.ipynb", "--out", "."], "index.html exists and is not from a report"),
        (["mine.ipynb", "--out", "index.html"], "cannot write a report"),
    ],
)
def test_a_wrong_call_exits_2_and_writes_nothing(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_notebook(tmp_path / "mine.ipynb")
    (tmp_path / "index.html").write_text("my site")
    assert main(["report", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["index.html", "mine.ipynb"]
    assert (tmp_path / "index.html").read_text() == "my site"


def test_missing_notebook_packages_are_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "papermill", None)
    assert main(["report"]) == 2
    assert "pip install papermill" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "default", "value"),
    [
        ("[1,2]", "None", [1, 2]),
        ("false", "True", False),
        ("null", "[1]", None),
        ("-1e-3", "0.5", -1e-3),
        ("[(256, 1024)]", "[]", [(256, 1024)]),
        ("[f32,bf16]", "[]", ["f32", "bf16"]),
        ("bf16", "['f32']", ["bf16"]),
        ('{"a": true}', "None", {"a": True}),
        ("12", "'name'", "12"),
        ("none", "'relu'", "none"),
        ("models/a.gguf", "None", "models/a.gguf"),
        ('it\'s "so"\n', "None", 'it\'s "so"\n'),
        ("print(1)", "None", "print(1)"),
        ("", "None", ""),
    ],
)
def test_values_keep_their_types(text, default, value):
    source = as_source(text, ast.parse(default, mode="eval").body)
    assert repr(ast.literal_eval(source)) == repr(value)


def test_pages_get_distinct_names(tmp_path):
    paths = [write_notebook(tmp_path / name) for name in ("a/x.ipynb", "b/x.ipynb", "index.ipynb")]
    assert [notebook.name for notebook in read_notebooks(paths * 2)] == ["x", "x-2", "index-2"]


def test_shipped_notebooks_are_found_in_a_wheel(tmp_path, monkeypatch):
    monkeypatch.setattr(shipped, "PACKAGE", tmp_path)
    write_notebook(tmp_path / "notebooks" / "softmax.ipynb")
    assert read_notebooks(["softmax"])[0].path == tmp_path / "notebooks" / "softmax.ipynb"


def test_a_widget_gives_way_to_its_still_picture(tmp_path):
    data = {
        "application/vnd.jupyter.widget-view+json": {},
        "image/png": "AAAA",
        "text/plain": "Box",
    }
    cell = new_code_cell(outputs=[new_output("display_data", data)])
    assert [piece.kind for piece in outputs(cell, tmp_path)] == ["chart"]


def test_prose_with_a_lost_attachment_is_kept_as_text(tmp_path):
    assert "the plan" in markdown("the plan ![](attachment:gone.png)", tmp_path)


def test_formulas_are_drawn_or_left_as_text(tmp_path):
    assert "data:image/svg+xml" in markdown("so $e^{x - m}$ holds", tmp_path)
    assert r"$\nosuch &lt; 1$" in markdown(r"so $\nosuch < 1$ holds", tmp_path)
