"""`from_frame` on frames and files as users really have them."""

import io

import pandas as pd
import pytest

import workbench as wb

CLEAN = "n,variant,seconds\n1024,a,0.002\n1024,b,0.001\n2048,a,0.004\n2048,b,0.001\n"
FRAME = pd.read_csv(io.StringIO(CLEAN))


def read(text, **options):
    return wb.Results.from_frame(pd.read_csv(io.BytesIO(text.encode()), **options))


@pytest.mark.parametrize(
    "text",
    [
        FRAME.to_csv(),
        FRAME.set_axis([7, 3, 9, 4]).to_csv(),
        FRAME.set_axis([0, 1, 0, 1]).to_csv(),
        FRAME.reset_index().to_csv(),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", ",,\n"),
        CLEAN + ",,\n,,\n",
        CLEAN.replace("variant,seconds", "Variant,SECONDS "),
        CLEAN.replace("1024,b", "1024,b "),
        CLEAN.replace("0.002", "2.00E-03"),
    ],
)
def test_the_usual_forms_of_a_file_give_the_clean_ones_result(text):
    assert read(text).to_csv() == read(CLEAN).to_csv()
    assert list(read(text).speedup("a").speedup) == pytest.approx([2, 4])


def test_sizes_that_only_their_bytes_tell_apart():
    frame = pd.DataFrame({"variant": "a", "bytes": [1e9, 1e10, 1e11], "seconds": [0.01, 0.1, 1]})
    assert list(wb.Results.from_frame(frame).frame.gb_per_s) == pytest.approx([100] * 3)


@pytest.mark.parametrize("index", ["n", ["n", "variant"]])
def test_a_key_in_the_index(index):
    assert wb.Results.from_frame(FRAME.set_index(index)).to_csv() == read(CLEAN).to_csv()


@pytest.mark.parametrize("name", ["low", "note", "error", "message", "verdict"])
def test_a_key_with_a_columns_name_is_refused_by_that_name(name):
    with pytest.raises(ValueError, match=f"Rows 0 and 2 of frame differ in '{name}'"):
        wb.Results.from_frame(FRAME.rename(columns={"n": name}))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CLEAN.replace("0.004", "OOM"), "row 2 of frame, = 'OOM' is not a number"),
        (CLEAN + "2048,b,\n", "row 4 of frame, is blank"),
        (CLEAN.replace("1024,b,0.001", "1024,b,\n1024,b,0.001"), "row 1 of frame, is blank"),
        (CLEAN + CLEAN, "row 4 of frame, = 'seconds' is not a number"),
        (CLEAN.replace(",", ";"), "read_csv may need sep="),
        (CLEAN.replace("n,", ",", 1), "differ in a column or an index without a name"),
    ],
)
def test_what_is_unclear_is_named(text, words):
    with pytest.raises(ValueError, match=words):
        read(text)


def test_a_lone_blank_is_a_skipped_row_and_a_split_is_told():
    row = read(CLEAN.replace("0.004", "")).frame.iloc[2]
    assert (row.status, row.message) == ("skipped", "row 2 of the frame has no seconds")
    with pytest.warns(UserWarning, match=r"No case has two variants.*'when'"):
        wb.Results.from_frame(FRAME.assign(when=["9:01", "9:02", "9:03", "9:04"]))
    with pytest.warns(UserWarning, match="Row 3 of frame has no n"):
        read(CLEAN.replace("2048,b", ",b"))


def test_counts_in_our_own_frame_are_no_keys():
    ours = read(CLEAN).frame.assign(loads=[1, 2, 3, 4])
    assert list(read(ours.to_csv()).speedup("a").speedup) == pytest.approx([2, 4])
