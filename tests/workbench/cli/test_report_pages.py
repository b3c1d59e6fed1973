"""What a page adds to a notebook's outputs, and what the index leaves out of them."""

from datetime import datetime

import nbformat
from nbformat.v4 import new_code_cell, new_notebook, new_output

from tests.experiments import made_up
from workbench.reporting.execution import Run
from workbench.reporting.folder import Files
from workbench.reporting.notebook import read_notebooks
from workbench.reporting.pages import index_page, notebook_page
from workbench.reporting.summary import RunSummary


def showing(kind, text, *tags):
    outputs = [new_output("display_data", {kind: text})]
    return new_code_cell("pass", outputs=outputs, metadata={"tags": list(tags)})


def run_of(folder, *cells):
    document = new_notebook(cells=list(cells))
    nbformat.write(document, folder / "mine.ipynb")
    (notebook,) = read_notebooks([str(folder / "mine.ipynb")])
    return Run(notebook, document, {}, datetime.now().astimezone(), 1, None, -1, RunSummary())


def test_the_index_does_not_repeat_what_the_answer_has_said(tmp_path):
    sentences = ["Twice: 2.50×.", "New: 2.50× at 8 rows.", "No figure."]
    cells = [showing("text/markdown", text, "headline") for text in sentences]
    page = index_page([run_of(tmp_path, *cells, showing("text/markdown", "2.50×", "answer"))], {})
    assert [text in page for text in sentences] == [False, True, True]


def test_a_column_is_explained_once_and_only_if_it_is_ours(tmp_path):
    results = made_up({"a": [1.0]})
    results._frame["error"] = 0.5
    tables = [results.frame.to_html(), results._repr_html_(), results._repr_html_()]
    run = run_of(tmp_path, *(showing("text/html", table) for table in tables))
    page = notebook_page(run, Files(tmp_path / "page", tmp_path / "copy", tmp_path / "results"))
    before, after = page.split("<code>error</code> is the worst error over its tolerance")
    assert (before.count("<table"), after.count("<table")) == (2, 1)
