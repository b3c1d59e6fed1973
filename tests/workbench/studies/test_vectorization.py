"""The tour's own cells: its prose relies on the order of the advice, and on its controls."""

import linecache

import nbformat
import pytest

from workbench.reporting import shipped

pytest.importorskip("triton")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tour():
    """The names that the cells have made by the end of step 4."""
    namespace = {"__name__": "__main__"}
    with pytest.MonkeyPatch.context() as patch:
        for cell in nbformat.read(shipped.notebooks()["vectorization"], as_version=4).cells:
            if cell.cell_type == "code" and len(namespace.get("steps", ())) < 4:
                name, lines = f"<{cell.id}>", f"{cell.source}\n".splitlines(True)
                patch.setitem(linecache.cache, name, (0, None, lines, name))
                if "plot_access" not in cell.source:
                    exec(compile(cell.source, name, "exec"), namespace)
        yield namespace


def test_each_step_answers_the_first_advice_of_the_one_before(tour):
    table = tour["study"].steps_table({name: step[1] for name, step in tour["steps"].items()})
    assert list(table["first advice"]) == ["uncoalesced", "masked_work", "narrow_access", "none"]
    assert list(table["bits a load"]) == [16, 16, 16, 128]


def test_the_controls_redraw_the_source_view_and_the_picture(tour):
    explorer = tour["ProfileExplorer"](tour["by_rows"], "sm_90")
    for name, value, bits in [("warps", 4, 128), ("bits", 32, 32), ("dtype", "f32", 32)]:
        picture = bytes(explorer.picture.value)
        explorer.controls[name].value = value
        assert f"load: {bits} bits" in explorer.source_view.value
        assert bytes(explorer.picture.value) != picture

    explorer.controls["block"].value = 256
    assert "a row must fit in block = 256" in explorer.source_view.value
    assert explorer.picture.layout.display == "none"
    explorer.controls["cols"].value = 248
    assert explorer.picture.layout.display is None
