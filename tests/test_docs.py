"""The manual's examples run and print what it shows, and its links lead somewhere."""

import re
import sys
from contextlib import nullcontext

import matplotlib.pyplot as plt
import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

import workbench as wb
from tests.manual import PAGES, Output, blocks, follow
from tests.processes import python
from tests.test_public_names import FLAGS, KEYWORDS

EXAMPLES = [page for page in PAGES if blocks(page)]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The reader's folder, with their notebook. What is imported from it is then forgotten."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # It could outlive an edit.
    cells = [
        new_code_cell("cols, causal = [8], True", metadata={"tags": ["parameters"]}),
        new_code_cell("assert (cols, causal) == ([1024, 4096], False)"),
    ]
    nbformat.write(new_notebook(cells=cells), "my_kernel.ipynb")
    yield
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)
    plt.close("all")


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_print_what_is_shown(page, folder, request):
    if request.config.getoption("emulate"):  # Then nothing is timed, and so the outputs differ.
        with pytest.raises(ValueError, match="was timed") if page == "tuning.md" else nullcontext():
            list(follow(page, commands=False))
        return
    for output in follow(page):
        assert output.agrees(), f"{page} shows:\n{output.shown}\nIt prints:\n{output.printed}"


@pytest.mark.slowest
def test_examples_run_on_an_emulated_gpu_too():
    """In a new process, so that everything is first imported under the fake CUDA."""
    test = f"{__file__}::{test_examples_print_what_is_shown.__name__}"
    assert f"{len(EXAMPLES)} passed" in python("-m", "pytest", "--emulate", "sm_90", test)


@pytest.mark.parametrize(
    ("shown", "agrees"),
    [
        ("3 passed\n    in … s", True),
        ("… in 0.5 s", True),
        ("2 passed in … s", False),
        ("3 passed", False),
        ("3 passed in 0.. s", False),
    ],
)
def test_only_spaces_and_what_is_left_out_may_differ(shown, agrees):
    assert Output(shown, "3 passed in 0.5 s\n").agrees() == agrees


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", PAGES[page].read_text()):
        target = PAGES[page].parent / name if name else PAGES[page]
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_every_public_name_keyword_and_flag_is_shown():
    manual = " ".join(path.read_text() for path in PAGES.values())
    names = [*wb.__all__, *wb.mx.__all__, *wb.lanes.__all__]
    names += " ".join([*KEYWORDS, *KEYWORDS.values(), *FLAGS.values()]).replace(".", " ").split()
    assert {x for x in names if not re.search(rf"(?<!\w){re.escape(x)}\b", manual)} == set()
