import itertools
import re

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex, to_rgb
from matplotlib.text import Text

import workbench as wb
from tests.experiments import QUICK, doubling, made_up
from workbench.charts import style
from workbench.charts.heat_map import Panel, plot_heat_maps
from workbench.charts.narrow import has_colour_scale, narrowed
from workbench.verdict import Status, Verdict

CEILINGS = wb.Ceilings({"L2": 200, "DRAM": 30}, 100, capacity_bytes={"L2": 1e6}, name="Model $9$")
CHARTS = {
    "speedup": lambda results, **ax: results.plot_speedup("base", **ax),
    "roofline": lambda results, **ax: results.plot_roofline(**ax),
    "bandwidth": lambda results, **ax: results.plot_bandwidth(**ax),
    "comparison": lambda results, **ax: wb.compare(results, results).plot(**ax),
}


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def sweep(cases=3, names=("base", "quick")):
    seconds = {name: np.arange(1, cases + 1) * 1e-3 / (1 + i) for i, name in enumerate(names)}
    work = {"bytes": lambda n: n * 1e6, "flops": lambda n: n * 2e6}
    return made_up(seconds, rounds=5, ceilings=CEILINGS, **work)


def texts(drawn_on):
    drawn_on.figure.canvas.draw()
    return [text.get_text() for text in drawn_on.figure.findobj(Text) if text.get_visible()]


@pytest.mark.parametrize("chart", CHARTS)
def test_a_chart_draws_on_the_given_axes_keeps_names_as_text_and_changes_no_setting(chart):
    before, (_, ax) = dict(matplotlib.rcParams), plt.subplots()
    assert CHARTS[chart](sweep(names=("base", r"$\nope{$", "_hidden")), ax=ax) is ax
    assert {r"\$\nope{\$", "_hidden", r"Model \$9\$"} <= set(texts(ax))
    assert dict(matplotlib.rcParams) == before


@pytest.mark.parametrize("chart", CHARTS)
def test_a_large_sweep_stays_legible(chart):
    ax = CHARTS[chart](sweep(cases=1000))
    assert len(texts(ax)) < 150
    assert ax.figure.get_figheight() < 6
    boxes = [label.get_window_extent() for label in ax.get_yticklabels()]
    assert not any(one.overlaps(other) for one, other in itertools.combinations(boxes, 2))


@pytest.mark.parametrize("chart", CHARTS)
def test_nothing_timed_is_said_so(chart):
    results = doubling({"base": abs, "other": abs}, flops=1).run(**QUICK)
    assert any("timed" in text for text in texts(CHARTS[chart](results)))


def test_the_roofline_puts_points_and_roofs_where_they_belong():
    ax = sweep(1, ["base"]).plot_roofline()
    assert ax.collections[0].get_offsets()[0].tolist() == pytest.approx([2, 2], rel=0.05)
    ends = [line.get_xydata()[-1].tolist() for line in ax.lines]
    assert ends[:2] == [pytest.approx([0.5, 100]), pytest.approx([100 / 30, 100])]
    assert {"L2 200 GB/s", "DRAM 30 GB/s", "f32 100 GFLOP/s"} <= set(texts(ax))


def test_roofs_that_lie_close_share_a_label():
    close = wb.Ceilings({"L2": 33, "DRAM": 30}, 100, capacity_bytes={"L2": 1e6})
    results = made_up({"a": [1e-3]}, ceilings=close, bytes=1e6, flops=1e6)
    assert "L2 33, DRAM 30 GB/s" in texts(results.plot_roofline())


def test_a_variant_keeps_its_colour():
    results = sweep(names=("base", "quick", "quicker"))
    charts = (results.plot_speedup("base"), results.where(variant="quicker").plot_bandwidth())
    assert len({to_hex(ax.get_legend().legend_handles[0].get_color()) for ax in charts}) == 1


def test_a_roofline_needs_flops():
    with pytest.raises(ValueError, match="needs flops="):
        doubling().run(**QUICK).plot_roofline()


def test_counts_get_a_panel_each():
    def counting(x):
        wb.count(loads=len(x), shuffles=5)
        return x + x

    results = doubling({"a": counting, "b": counting}, [8, 9]).run(**QUICK)
    assert [bar.get_width() for bar in results.plot_counts("loads").patches] == [8, 8, 9, 9]
    assert [ax.get_xlabel() for ax in results.plot_counts().axes] == ["loads", "shuffles"]
    with pytest.raises(ValueError, match="name one count"):
        results.plot_counts(ax=plt.subplots()[1])


@pytest.mark.parametrize("chart", ["speedup", "roofline", "bandwidth"])
@pytest.mark.parametrize("cases", [2, 50])
def test_a_wrong_variant_is_marked_and_not_dropped(chart, cases):
    results = sweep(cases, ("base", "quick", "broken"))
    for row in results._rows[2::3]:
        row.verdict, row.samples = Verdict(Status.WRONG), []
    assert any("broken" in text and "wrong" in text for text in texts(CHARTS[chart](results)))


def test_twenty_variants_are_sorted_named_and_told_apart():
    names = ["base", *(f"v{i}" for i in range(19))]
    results = sweep(2, names)
    ticks = [label.get_text() for label in results.plot_speedup("base").get_yticklabels()]
    assert ticks == ["n=1", *names[:0:-1], "n=2", *names[:0:-1]]
    ax = results.plot_roofline()
    assert [text.get_text() for text in ax.get_legend().get_texts()] == names[::-1]
    assert len({to_hex(handle.get_color()) for handle in ax.get_legend().legend_handles}) == 20
    assert {float(x) for dots in ax.collections[::2] for x in dots.get_offsets()[:, 0]} == {2}
    assert "n=1\nn=2" in texts(ax), "the two cases lie on one spot"


def test_a_name_keeps_its_colour_in_another_experiment(monkeypatch):
    monkeypatch.setattr(style, "_slots", {})
    first, second = style.looks(["torch", "ours"]), style.looks(["onnx", "ours", "numpy", "torch"])
    assert first.items() <= second.items()


def test_a_dark_style_gives_light_text_on_dark_paper():
    with plt.style.context("dark_background"):
        ax = sweep().plot_speedup("base")
    inks = [text.get_color() for text in (ax.xaxis.label, *ax.get_yticklabels(), *ax.texts)]
    assert min(sum(to_rgb(ink)) for ink in inks) > 1.5 > sum(to_rgb(ax.figure.get_facecolor()))


@pytest.mark.parametrize("layout", [lambda figure: figure, narrowed])
def test_the_names_of_cases_overprint_nothing(layout):
    work = {"bytes": lambda n: 1e6, "flops": lambda n: 9e6 + 1e5 * n}
    seconds = np.geomspace(1e-4, 2e-4, 6)
    results = made_up({"a": seconds, "b": 2 * seconds}, ceilings=CEILINGS, **work)
    figure = layout(results.plot_roofline().figure)
    FigureCanvasAgg(figure).draw()
    (ax,) = figure.axes
    names = [Text.get_window_extent(x) for x in ax.texts if re.fullmatch(r"(n=)?\d", x.get_text())]
    assert len(names) == 6
    assert not any(one.overlaps(other) for one, other in itertools.combinations(names, 2))
    for box in names:
        assert ax.bbox.count_contains(box.corners()) == 4
        assert not box.count_contains(ax.transData.transform(ax.collections[0].get_offsets()))
        for roof in ax.lines:
            assert not ax.transData.transform_path(roof.get_path()).intersects_bbox(box, False)


def test_a_speedups_label_stands_clear_of_the_line_at_one():
    seconds = {"base": [1.0], "close": [1.05], "slow": [4.0], "fast": [0.3]}
    ax = made_up(seconds, noise=0).plot_speedup("base")
    FigureCanvasAgg(ax.figure).draw()
    line = ax.transData.transform((1, 0))[0]
    boxes = [text.get_window_extent() for text in ax.texts if "×" in text.get_text()]
    assert len(boxes) == 3
    assert not any(box.x0 < line < box.x1 or box.x0 < ax.bbox.x0 for box in boxes)


def test_a_long_title_stays_within_its_figure():
    ax = style.axes()
    style.set_title(ax, f"The load at line 120 of {'chunk_gated_delta_rule_' * 3}", "below")
    FigureCanvasAgg(ax.figure).draw()
    (title,) = [x for x in ax.figure.findobj(Text) if x.get_text().startswith("The load")]
    assert title.get_window_extent().x1 < ax.figure.bbox.x1


def test_only_a_chart_with_a_scale_of_colours_is_spared_the_dark_pages_inversion():
    assert not any(has_colour_scale(chart(sweep()).figure) for chart in CHARTS.values())
    assert has_colour_scale(wb.lanes.mma().plot().figure)
    assert has_colour_scale(doubling({"wrong": abs}).run(**QUICK).plot_errors().figure)


def test_a_point_under_another_shows_around_it():
    seconds = {"under": [1e-3, 1e-2], "over": [1.01e-3, 1e-1]}
    ax = made_up(seconds, noise=0, ceilings=CEILINGS, bytes=1e6, flops=1e6).plot_roofline()
    under, over = (dots.get_sizes() for dots in ax.collections[::2])
    assert under[0] > 3 * over[0]
    assert under[1] == over[1]


def test_on_a_phone_panels_stand_one_below_another_each_with_its_names():
    def counting(x):
        wb.count(loads=len(x), shuffles=5, barriers=1)
        return x + x

    variants = {"a variant with quite a long name": counting, "b": counting}
    figure = narrowed(doubling(variants).run(**QUICK).plot_counts())
    FigureCanvasAgg(figure).draw()
    assert len({round(ax.get_position().y0, 2) for ax in figure.axes}) == 3
    assert all(ax.get_yticklabels()[1].get_text() == "b" for ax in figure.axes)
    assert figure.get_tightbbox().width < 3.9


def test_a_heat_maps_cell_takes_its_number_and_its_mark_from_one_row():
    rows = [
        *((("a",), 1.0, "best"), (("a",), 0.9, ""), (("a",), 1.01, "same")),
        *((("b",), 1.02, ""), (("b",), 1.1, "unresolved")),
        *((("c",), 1.01, "same"), (("d",), 1.05, "unresolved")),
    ]
    points = pd.DataFrame(rows, columns=["cell", "value", "verdict"]).assign(failed=False)
    ax = plot_heat_maps([Panel("t", "", points, True)], {"key": "abcd"}, ["other"], None)
    assert ax.images[0].get_array().tolist() == [[1.0, 1.02, 1.01, 1.05]]
    assert {round(x.get_xdata()[0]): x.get_marker() for x in ax.lines} == {0: "*", 2: "o", 3: "D"}
    legend = [text.get_text() for text in ax.get_legend().get_texts()]
    assert legend == ["winner", "tied with it (1 of 2 shown)", "unresolved (1 of 2 shown)"]
