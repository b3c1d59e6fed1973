import ast
import json
import os
import re
import subprocess
import sys

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from workbench.cli.main import main
from workbench.reporting import shipped
from workbench.reporting.folder import MANIFEST, ReportFolder
from workbench.reporting.notebook import as_source, read_notebooks
from workbench.reporting.outputs import markdown, outputs
from workbench.reporting.pages import index_page
from workbench.reporting.summary import Tally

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
print("<b>" + "printed", "kernel A [1024, 35" + "GB/s]")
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
    """One report of a raising, a crashing, an exiting and a good notebook, in that order."""
    root = tmp_path_factory.mktemp("report")
    (root / "beside.txt").write_text("found")
    notebooks = [
        write_notebook(
            root / "raises.ipynb", EXPECTED_ERROR, "1 / 0", "print('never' + 'reached')"
        ),
        write_notebook(root / "crashes.ipynb", "import os\nos._exit(3)"),
        write_notebook(
            root / "exits.ipynb", "import sys\nsys.exit(0)", title="![](data:,)\n\n## Late title"
        ),
        write_notebook(root / "good one.ipynb", SAVES_WHAT_IT_SAW, DRAWS),
    ]
    out = root / "out {braces}"
    options = ["-p", "shapes", "-1e9", "-p", "flag", "false", "--full", "--out", str(out)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MPLBACKEND", "Agg")
        return main(["report", *notebooks, *options]), out


def test_failing_cells_give_exit_1_and_are_named(report):
    status, out = report
    index = (out / "index.html").read_text()
    assert status == 1
    assert "cell In[4] (starting `1 / 0`) failed: ZeroDivisionError" in index
    assert "cell In[3] (starting `import os`) failed: Kernel died" in index
    assert "cell In[3] (starting `import sys`) failed: SystemExit: 0" in index
    assert '<a href="exits.html">Late title</a>' in index
    page = (out / "raises.html").read_text()
    assert "neverreached" not in page
    assert re.search(
        r'id="stopped">Cell In\[4\] failed.*ZeroDivision.*code not-run', page, re.DOTALL
    )
    assert page.count('code not-run"') == 1


def test_a_later_notebook_runs_with_typed_parameters_under_our_interpreter(report):
    seen = json.loads((report[1] / "results/good one/run/seen.json").read_text())
    assert seen == ["full", [-1e9], False, sys.executable, "found"]


def test_the_index_has_title_question_chart_and_link(report):
    index = (report[1] / "index.html").read_text()
    assert '<a href="good%20one.html">A &amp; B</a>' in index
    assert "Is it <em>fast</em>?" in index
    assert index.count("data:image/png") == 1


def test_pages_fetch_nothing_and_their_links_lead_somewhere(report):
    for page in report[1].glob("*.html"):
        html = page.read_text()
        assert "<script" not in html
        for address in re.findall(r'(?:href|src)="(?!data:|#)([^"#]*)', html):
            assert (report[1] / address.replace("%20", " ")).exists()


def test_a_page_holds_no_debris_and_text_stays_text(report):
    page = (report[1] / "good one.html").read_text()
    assert "&lt;b&gt;printed kernel A [1024, 35GB/s]" in page
    for debris in ("it/s", "IntSlider(value", "&lt;Axes", "Warnings"):
        assert debris not in page


def publish(out, name, text):
    with ReportFolder(out, [name]) as folder:
        files = folder.files(name)
        (files.results / "empty").mkdir(parents=True)
        for path in (files.page, files.executed, files.results / text):
            path.write_text(text)
        folder.publish(text, {})


def written(out):
    visible = (x for x in out.rglob("*") if not x.relative_to(out).parts[0].startswith("."))
    return {x.relative_to(out).as_posix(): x.read_text() for x in visible if x.is_file()}


def test_a_rerun_starts_afresh_and_keeps_what_is_not_its_own(tmp_path, capsys):
    out = tmp_path / "out"
    publish(out, "mine", "old")
    publish(out, "other", "old")
    (out / "results/mine/notes.txt").write_text("keep")
    fresh = "import os\nassert not os.path.exists(results_dir)"
    notebook = write_notebook(tmp_path / "mine.ipynb", EXPECTED_ERROR, fresh)
    assert main(["report", notebook, "--out", str(out)]) == 0
    assert [path.name for path in (out / "results/mine").iterdir()] == ["notes.txt"]
    assert (out / "other.html").read_text() == "old"
    assert re.search("From earlier runs.*other.html", (out / "index.html").read_text(), re.DOTALL)
    assert str(out / "index.html") in capsys.readouterr().out


def test_results_keep_their_place_from_run_to_run(tmp_path):
    for text in ("first", "second", "third"):
        publish(tmp_path, "a", text)
        paths = ("index.html", "a.html", "executed/a.ipynb", f"results/a/{text}")
        assert written(tmp_path) == dict.fromkeys(paths, text)


def test_the_old_report_stands_until_the_new_is_whole(tmp_path):
    publish(tmp_path / "out", "mine", "old")
    before = written(tmp_path / "out")
    stops = "import os, signal, time\nos.kill(os.getppid(), signal.SIGINT)\ntime.sleep(2)"
    command = ["report", write_notebook(tmp_path / "mine.ipynb", stops), "--out", tmp_path / "out"]
    done = subprocess.run([sys.executable, "-m", "workbench", *command], capture_output=True)
    assert (done.returncode, written(tmp_path / "out")) == (130, before)


@pytest.mark.parametrize("renames", range(7))
def test_a_swap_that_is_cut_off_is_finished_by_the_next_report(tmp_path, monkeypatch, renames):
    publish(tmp_path, "a", "old")
    steps, replace = iter(range(renames)), os.replace
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", lambda *paths: (next(steps), replace(*paths)))
        with pytest.raises(StopIteration):
            publish(tmp_path, "a", "new")
    with ReportFolder(tmp_path, ["a"]):
        assert list(written(tmp_path).values()) == ["new" if renames else "old"] * 4


def test_a_manifest_cannot_delete_outside_its_folder(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "precious").write_text("")
    (tmp_path / "out" / MANIFEST).write_text(json.dumps({"files": {"a": ["../precious"]}}))
    publish(tmp_path / "out", "a", "new")
    assert (tmp_path / "precious").exists()


def test_a_failure_of_an_earlier_run_stays_marked_until_its_notebook_passes(tmp_path):
    def top(name, tally):
        with ReportFolder(tmp_path, [name]) as folder:
            folder.files(name).page.write_text("")
            index = index_page([], folder.earlier())
            folder.publish(index, {name: tally})
        return index.partition("</style>")[2]

    top("bad", Tally(checks=2, failures=1))
    for name in ("good", "another"):
        index = top(name, Tally(checks=1))
        assert 'class="verdict failure"' in index
        assert re.search(r'bad</a> <span class="failed">.*1 failure', index)
    top("bad", Tally(checks=2))
    assert "wrong" not in top("good", Tally(checks=1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "no notebook 'nowhere'"),
        (["index.html"], "not a readable notebook"),
        (["mine.ipynb", "-p", "shape", "1"], "'shape' for mine; choose from flag, shapes, size"),
        (["mine.ipynb", "-p", "results_dir", "x"], "pass --out"),
        (["mine.ipynb", "-p", "flag", "maybe"], "its default is True; pass true or false"),
        (["lanes", "-p", "size", "bogus"], "choose from small, default, full"),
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
        ("no", "True", False),
        ("On", "False", True),
        ("0", "True", False),
        ("no", "'yes'", "no"),
        ("'auto'", "4", "auto"),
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


@pytest.mark.parametrize(("text", "default"), [("4k", "1024"), ("many", "-1.5"), ("2", "False")])
def test_a_value_of_the_wrong_kind_is_refused(text, default):
    with pytest.raises(ValueError, match=f"its default is {default}"):
        as_source(text, ast.parse(default, mode="eval").body)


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
