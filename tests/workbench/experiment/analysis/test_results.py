import csv
import io

import pandas as pd
import pytest
import torch

import workbench as wb
from tests.experiments import QUICK, doubling, made_up

CEILINGS = wb.Ceilings(
    {"L2": 400, "DRAM": 100}, {"f32": 1000, "int8": 4000}, capacity_bytes={"L2": 1e6}
)
NAMES = ["<b>bold</b>", "a|b", "$x$", "../up", "=1+1", "two\nlines"]


def timings(**columns):
    return pd.DataFrame({"variant": "a"} | columns)


def test_a_gigabyte_in_one_two_and_four_milliseconds():
    frame = wb.Results.from_frame(timings(seconds=[1e-3, 2e-3, 4e-3], bytes=1e9)).frame
    rates = frame[["gb_per_s_high", "gb_per_s", "gb_per_s_low"]]
    assert rates.iloc[0].tolist() == pytest.approx([1000, 500, 250])


@pytest.mark.parametrize(
    ("work", "unit", "fraction", "roof"),
    [
        ({"bytes": 1e8, "flops": 2e8}, "f32", 0.5, "DRAM"),
        ({"bytes": 2e6, "flops": 0}, "f32", 0.0025, "L2"),
        ({"bytes": 1e6, "flops": 1e9}, "f32", 0.5, "f32"),
        ({"bytes": 1e6, "flops": 1e9}, "int8", 0.125, "int8"),
    ],
)
def test_a_point_is_held_against_its_own_roof(work, unit, fraction, roof):
    frame = timings(seconds=[2e-3])
    row = wb.Results.from_frame(frame, ceilings=CEILINGS, units={"a": unit}, **work).frame.iloc[0]
    assert (row["roof_fraction"], row["roof"], row["message"]) == (
        pytest.approx(fraction),
        roof,
        "",
    )


def test_a_point_above_its_roof_or_without_one_is_flagged():
    frame = timings(variant=["a", "b", "c"], seconds=[1e-3, 0.8e-3, 1.0], bytes=1.1e8, flops=1)
    results = wb.Results.from_frame(frame, ceilings=CEILINGS, units={"c": "fp4"})
    assert results.frame["message"][0] == ""
    assert "above the DRAM roof" in results.frame["message"][1]
    assert "above the DRAM roof" in results.speedup("a")["note"][0]
    assert "no ceiling for unit 'fp4'" in results.frame["message"][2]


def test_single_published_timings_give_a_ratio_and_no_verdict():
    frame = timings(n=1, variant=["scalar", "vector"], seconds=[52.8e-6, 49.5e-6])
    row = wb.Results.from_frame(frame).speedup("scalar").iloc[0]
    assert (row["speedup"], row["verdict"]) == (pytest.approx(52.8 / 49.5), "unresolved")
    assert "no interval" in row["note"]


def test_its_own_frame_and_samples_can_be_read_back():
    results = doubling({"a": lambda x: x + x, "b": lambda x: x * 2, "c": abs}).run(**QUICK)
    columns = ["n", "variant", "status", "seconds", "gb_per_s", "error"]
    again = wb.Results.from_frame(results.frame)
    pd.testing.assert_frame_equal(again.frame[columns], results.frame[columns])
    paired = wb.Results.from_frame(results.samples, paired=True)
    assert paired.speedup("a")["low"][0] == results.speedup("a")["low"][0]


@pytest.mark.parametrize(
    ("frame", "words"),
    [
        (pd.DataFrame({"variant": ["a"], "ms": [1]}), "no column 'seconds'"),
        (timings(seconds=[]), "no rows"),
        (timings(seconds=[1, 0]), "row 1"),
        (timings(seconds=[-1]), "row 0"),
        (timings(seconds=["1,5"]), "'1,5' is not a number"),
        (timings(seconds=[1], status="fine"), "'fine'"),
        (timings(seconds=[1, 2], machine=["x", "y"]), "several machines"),
        ([1, 2], "DataFrame"),
    ],
)
def test_bad_timings_are_refused(frame, words):
    with pytest.raises((TypeError, ValueError), match=words):
        wb.Results.from_frame(frame)


def test_where_takes_the_values_that_the_cases_had():
    cases = wb.grid(n=[8, 9], dtype=[torch.float32, torch.float16], shape=[(1, 2)])
    results = doubling(cases=cases).run(**QUICK)
    chosen = results.where(dtype=torch.float16, n=[9, 10], shape=(1, 2), variant="mul").frame
    assert chosen.iloc[:, :4].values.tolist() == [[9, "torch.float16", (1, 2), "mul"]]
    with pytest.raises(ValueError, match="n = 7"):
        results.where(n=7)


def test_a_long_table_is_cut_short_and_says_so():
    results = made_up({"a": [1e-3] * 100}, rounds=1)
    assert "40 more rows" in repr(results)
    assert "40 more rows" in results._repr_html_()
    assert results.to_markdown().count("1.00 ms") + results.to_markdown().count("µs") > 30
    assert results.to_markdown().count("\n| ") == 101


@pytest.fixture
def awkward():
    frame = pd.DataFrame({"=key": "@value", "variant": NAMES, "seconds": 1e-3})
    return wb.Results.from_frame(frame, name="<i>name</i>")


def test_names_stay_text_in_html(awkward):
    page = awkward._repr_html_()
    assert "&lt;b&gt;bold" in page
    assert "<b>" not in page
    assert "<i>" not in page
    assert "mathjax_ignore" in page


@pytest.mark.parametrize("baseline", [None, "../up"])
def test_names_stay_text_in_markdown(awkward, baseline):
    mistune = pytest.importorskip("mistune")
    page = mistune.create_markdown(escape=False, plugins=["table", "math"])(
        awkward.to_markdown(baseline)
    )
    for cell in ("&lt;b&gt;bold&lt;/b&gt;", "a|b", "$x$", "=1+1", "two lines"):
        assert f"<td>{cell}</td>" in page
    assert "<i>" not in page


def test_names_stay_text_in_csv(awkward, tmp_path):
    text = awkward.to_csv(tmp_path / "new" / "out.csv")
    assert (tmp_path / "new" / "out.csv").read_bytes().decode() == text
    rows = list(csv.DictReader(io.StringIO(text, newline="")))
    assert [row["variant"] for row in rows] == [*NAMES[:4], "'=1+1", NAMES[5]]
    assert (rows[0]["'=key"], float(rows[0]["seconds"])) == ("'@value", 1e-3)


def test_names_never_reach_file_names(awkward, tmp_path):
    awkward.save(tmp_path / "store")
    assert {path.suffix for path in tmp_path.rglob("*.*")} == {".json", ".parquet", ""}
    assert list(wb.load(tmp_path / "store").frame["variant"]) == NAMES


def test_none_among_a_keys_values_leaves_the_others_as_they_are():
    results = doubling({"a": lambda x: x + x}, cases=wb.grid(n=[8], bits=[None, 128])).run(**QUICK)
    assert list(map(repr, results.frame["bits"])) == ["None", "128"]
    assert "| 8 | None | a |" in results.to_markdown()
    assert len(results.where(bits=None).frame) == 1


def test_a_baseline_that_where_left_out_is_named():
    with pytest.raises(ValueError, match="'a' has no rows"):
        made_up({"a": [1.0], "b": [1.0]}).where(variant="b").speedup("a")


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"units": {"b": "int8"}}, r"among \['a'\]"),
        ({"flops": lambda rows: rows}, "flops cannot be called"),
        ({"name": 3}, "name = 3"),
    ],
)
def test_bad_options_for_timings_are_refused(mistake, words):
    with pytest.raises((TypeError, ValueError), match=words):
        wb.Results.from_frame(timings(seconds=[1.0]), **mistake)
