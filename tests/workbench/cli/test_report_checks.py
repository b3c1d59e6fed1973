"""Every check that a notebook makes reaches the report, however the cell hides or catches it."""

import html
import re

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from workbench.cli.main import main

pytestmark = pytest.mark.slow

SET_UP = """\
import contextlib, os, sys, torch, triton, triton.language as tl, workbench as wb
from IPython.display import Markdown, clear_output
from tests.experiments import QUICK, doubling

@triton.jit
def fill(out_ptr, n):
    tl.device_assert(n > 0, "empty")
    tl.store(
        out_ptr + tl.arange(0, 8),
        1.0,
    )

def launch(n):
    fill[(1,)](torch.empty(n, device="cuda"), n, debug=True)

a, b = wb.mx.revealing_operands(8, 8, 64)
product, x = a.dequantize() @ b.dequantize().T, torch.randn(8)
"""
STOPS = """\
def stops(x):
    if len(x) == 9:
        raise KeyboardInterrupt
    return x + x
try:
    doubling({"a": stops}, [8, 9]).run(**QUICK)
except KeyboardInterrupt:
    get_ipython().showtraceback()  # As the kernel does, without ending the run.
"""
TUNES = """\
wb.tune(
    lambda x, k: x * k, {"k": [2, 3]}, inputs=lambda: x, reference=lambda x: 2 * x.double(), **QUICK
);
"""
FUZZES = """\
def short(x):
    return x + x if len(x) <= 8 else x
wb.fuzz(short, lambda x: 2 * x.double(), x, vary="shape", trials=8);
"""
NESTED = """\
def inner_check_fails(output, x):
    return not wb.mx.check(-product, a, b) and torch.equal(output, x + x)
doubling(reference=None, check=inner_check_fails).run(**QUICK);
"""
IN_A_WORKER = """\
import multiprocessing
worker = multiprocessing.get_context("spawn").Process(
    target=wb.assert_matches, args=(abs, torch.neg, x)
)
worker.start()
worker.join()
"""
COMPARES = """\
import pandas as pd
def timed(seconds):
    return wb.Results.from_frame(pd.DataFrame({"variant": "v", "seconds": [seconds] * 9}))
wb.compare(timed(1.0), timed(3.0));
"""
RACES = """\
block = wb.lanes.Block(2)
block.shared(1).store([0] * 64, 1.0)
"""
SAMPLED = "with wb.emulate(programs=2):\n    fill[(4,)](x.cuda(), 8)"
ON_THE_CPU = """\
from workbench.emulator import emulating_cpu_launches
with contextlib.suppress(Exception), emulating_cpu_launches():
    fill[(1,)](torch.empty(5), 5)
"""
FIXED = 'wb.compare("old", doubling({"f": lambda x: x + x}).run(**QUICK));'
CAUGHT = "with contextlib.suppress(Exception):\n    "
# Each has its source, its tags, and the one line that the report must show for it.
CELLS = {
    "set-up": (SET_UP, [], None),
    "captured": ('%%capture\ndoubling({"f": abs}).run(**QUICK)', [], "✗ doubling: f: wrong in 1"),
    "cleared": ('doubling({"g": abs}).run(**QUICK)\nclear_output()', [], "✗ doubling: g: wrong"),
    "weak": ('doubling({"h": lambda x: x + x}, atol=9).run(**QUICK)', [], "⚠ doubling: h: weak"),
    "overrun": ("with wb.emulate():\n    launch(5)", [], "✗ emulate: fill: Cell In[1]:"),
    "clean": ("with wb.emulate():\n    launch(8)", [], None),
    "waived": ("with wb.emulate(waive='out_of_bounds'):\n    launch(5)", [], None),
    "read": ("with wb.emulate() as gpu:\n    launch(5)\ngpu", ["planted:fill"], None),
    "stuck": (
        CAUGHT + "with wb.emulate(): fill[(1,)](x.cuda(), 0, debug=True)",
        [],
        "✗ emulate: Cell In[1]:7: in fill",
    ),
    "mx": ("wb.mx.check(product / 4, a, b);", [], "✗ mx.check: scale_bias: "),
    "asserted": (CAUGHT + "wb.assert_matches(abs, torch.neg, x)", [], "✗ assert_matches: abs: "),
    "fuzzed": (FUZZES, [], "✗ fuzz: short: wrong"),
    "refused": (CAUGHT + "wb.fuzz(abs, torch.neg, x)", [], "✗ fuzz: abs: The example does not"),
    "tuned": (TUNES, [], "✗ tuning: configurations: 1 wrong"),
    "nested": (NESTED, [], None),
    "planted": ("wb.mx.check(-product, a, b);", ["planted"], None),
    "misnamed": (
        'doubling({"draft": abs, "other": abs}).run(**QUICK);',
        ["planted:draft"],
        "✗ doubling: other: wrong",
    ),
    "not found": ("wb.mx.check(product, a, b);", ["planted"], "⚠ the cell is tagged planted, but"),
    "unshown": (
        "try: 1 / 0\nexcept Exception: get_ipython().showtraceback()",
        [],
        "⚠ the cell ran to its end",
    ),
    "worker": (IN_A_WORKER, [], "✗ assert_matches: abs: "),
    "entered again": ("with gpu:\n    launch(5)", [], "✗ emulate: fill: Cell In[1]:"),
    "entered clean": ("with gpu:\n    launch(8)", [], None),
    "traced": ("wb.trace(launch, 5);", [], "✗ trace: fill: Cell In[1]:"),
    "traced clean": ("wb.trace(launch, 8);", [], None),
    "traced stuck": (CAUGHT + "wb.trace(launch, 0)", [], "✗ trace: launch: Cell In[1]:7"),
    "traced inf": ("wb.trace(lambda x: launch(8) or x / 0, x);", [], "⚠ trace: the function: "),
    "sampled": (SAMPLED, [], "⚠ emulate: Only 2 programs"),
    "no launch": (
        "wb.assert_matches(abs, abs, x, target='sm_90')",
        [],
        "⚠ assert_matches: abs: it l",
    ),
    "on the CPU": (ON_THE_CPU, [], "✗ emulate: fill: Cell In[1]:"),
    "lanes": (RACES, [], "✗ lanes: race: warp "),
    "slower": (COMPARES, [], "✗ compare: "),
    "broken": ('doubling({"f": lambda x: typo}).run(**QUICK).save("old")', ["planted:f"], None),
    "fixed": (FIXED, [], None),
    "skipped": (
        'doubling({"s": wb.Variant(abs, skip="no")}).run(**QUICK);',
        [],
        "⚠ doubling: the run: nothing ran",
    ),
    "answer": ("Markdown(f'It is {6 * 7}.')", ["answer"], None),
}


def report(folder, cells):
    code = [new_code_cell(source, metadata={"tags": tags}) for source, tags, *_ in cells]
    notebook = new_notebook(cells=[new_markdown_cell("# Title\n\nQuestion?"), *code])
    nbformat.write(notebook, folder / "mine.ipynb")
    status = main(["report", str(folder / "mine.ipynb"), "--out", str(folder / "out")])
    executed = nbformat.read(folder / "out/executed/mine.ipynb", 4).cells[1:]
    pages = ((folder / f"out/{name}.html").read_text() for name in ("index", "mine"))
    return status, *(page.partition("</style>")[2] for page in pages), executed


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return report(tmp_path_factory.mktemp("checks"), CELLS.values())


def remarks(page, number, signs="✗⚠"):
    found = re.findall(
        rf'>([{signs}]) <a href="[^"]*#cell-{number}">In\[{number}\]</a> (.*?)</li>', page
    )
    return [html.unescape(" ".join(each)) for each in found if "busy" not in each[1]]


def shown(run, name):
    return [output.data["text/plain"] for output in run[3][list(CELLS).index(name)].outputs]


def test_a_failed_check_is_exit_1_and_red_although_no_cell_raised(run):
    status, index, page, _ = run
    assert status == 1
    for top in (index, page):
        assert "Something is wrong" in top
        assert "stopped" not in top
        assert "4 planted faults" in top


@pytest.mark.parametrize("name", CELLS)
def test_each_check_is_named_at_its_cell(run, name):
    number, expected = list(CELLS).index(name) + 1, CELLS[name][2]
    for page in run[1:3]:
        lines = remarks(page, number)
        assert lines[0].startswith(expected) if expected else not lines
    assert f'id="cell-{number}">In[{number}]<' in run[2]


def test_a_page_lists_what_its_tags_have_excused(run):
    (line,) = remarks(run[2], list(CELLS).index("broken") + 1, "○")
    assert line == "○ doubling: f: error in 1 of 1"


def test_a_block_that_ends_a_cell_shows_itself_once_with_the_whole_statement(run):
    (overrun,) = shown(run, "overrun")
    assert overrun.endswith("tl.store(\n        out_ptr + tl.arange(0, 8),\n        1.0,\n    )")
    assert shown(run, "clean") == ["Emulated sm_90: 1 launch, no findings."]
    assert shown(run, "read") == [overrun]


def test_the_answer_opens_the_page_and_is_on_the_index(run):
    assert "It is 42." in run[1]
    assert "It is 42." in run[2].partition("</header>")[0]


def test_a_check_outlives_a_crash_and_a_stop_outlives_another_error(tmp_path):
    cells = [
        ("import os, sys\nfrom tests.experiments import QUICK, doubling", []),
        (STOPS, []),
        ("print(list(sys.last_value.results.frame.n))", []),
        ("1 / 0", ["raises-exception"]),
        ("print(list(stopped_results.frame.n))", []),
        ('doubling({"last": abs}).run(**QUICK)\nos._exit(1)', []),
    ]
    _, index, _, executed = report(tmp_path, cells)
    table, error = executed[1].outputs[-2:]
    assert "1 of 2 cases" in table.data["text/plain"]
    assert "kept in `stopped_results`" in error.traceback[0]
    assert executed[2].outputs[0].text == executed[4].outputs[0].text == "[8]\n"
    assert remarks(index, 6) == ["✗ doubling: last: wrong in 1 of 1"]
