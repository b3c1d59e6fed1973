import pytest

from tests.experiments import QUICK, doubling, made_up
from workbench.figures import times
from workbench.verdict import FlagKind, Status, Verdict


def test_a_settled_speedup_is_bold():
    results = made_up({"old": [4.0, 9.0], "new": [2.0, 1.0], "mid": [3.0, 18.0]}, noise=0)
    sentence = results.describe("new", "old")
    assert sentence == (
        'Variant "new" runs at 4.24× the speed of "old" '
        "(from 2.00× to 9.00×; faster in 2 of 2 cases)."
    )
    assert sentence._repr_markdown_().startswith('**Variant "new" runs')
    assert 'faster of "old" and "mid" (from 1.50× to 9.00×' in results.describe(
        "new", ["old", "mid"]
    )


def test_a_doubtful_one_is_not():
    noisy = made_up({"old": [1.0], "new": [1.0]}, noise=1, rounds=3)
    flagged = made_up({"old": [2719.0], "new": [1.0]}, noise=0)
    flagged._rows[0].flag(FlagKind.BUSY_MACHINE, "busy machine")
    for results, words in ((noisy, "unresolved"), (flagged, "in its one case: old: busy machine")):
        assert words in results.describe("new", "old")
        assert "**" not in results.describe("new", "old")._repr_markdown_()
    assert "2,720×" in flagged.describe("new", "old")


def test_a_wrong_variant_is_called_wrong_first():
    variants = {"old": lambda x: x + x, "*new*": lambda x: x + x if len(x) == 8 else x}
    results = doubling(variants, [8, 9]).run(**QUICK)
    for pair in (("*new*", "old"), ("old", "*new*")):
        assert results.describe(*pair).startswith(
            'Variant "*new*" is wrong in 1 of 2 cases: 9 of 9'
        )
    sentence = results.where(n=9).describe("*new*", "old")
    assert "×" not in sentence
    assert sentence._repr_markdown_().startswith(r'⚠ Variant "\*new\*" is wrong')
    with pytest.raises(ValueError, match="variant = 'newer' is not a variant"):
        results.describe("newer", "old")


@pytest.mark.parametrize(
    ("ratio", "text"),
    [(0.04123, "0.0412×"), (1, "1.00×"), (9.999, "10.0×"), (2719, "2,720×"), (4e-5, "0.0000400×")],
)
def test_three_significant_digits(ratio, text):
    assert times(ratio) == text


def test_a_long_table_keeps_its_failures_and_gives_a_message_its_own_line():
    variants = {"a": lambda x: x + x if len(x) < 70 else x}
    page = doubling(variants, range(8, 71)).run(**QUICK)._repr_html_()
    assert page.count("rgba(213,94,0") == 2
    assert page.count("colspan") >= 1
    assert "70 of 70 values" in page


def test_a_long_diagnosis_is_quoted_whole_and_remarks_join_without_a_stray_stop():
    results = made_up({"old": [1.0], "new": [1.0]})
    reason = "a long diagnosis, " * 20 + "and its point."
    results._rows[1].verdict, results._rows[1].samples = Verdict(Status.WRONG, reason), []
    results._rows[1].flag(FlagKind.OTHER, "a doubt")
    assert results.describe("new", "old").endswith("and its point.")
    assert results.frame.message[1].endswith("and its point; a doubt")


def test_timed_and_emulated_rows_get_a_table_each_with_its_own_columns():
    results = made_up({"timed": [1.0], "emulated": [1.0]}, bytes=8)
    row = results._rows[1]
    row.verdict, row.samples, row.target = Verdict(Status.UNTIMED, "ran apart"), [], "sm_90"
    row.counts = {"occupancy": 0.5, "sectors": 4.0, "flops_f32": 9.0, "mine": 3.0}
    timed, emulated = (part.splitlines() for part in repr(results).split("\n\n"))
    assert timed[-2].split() == ["n", "variant", "status", "seconds", "gb_per_s"]
    assert emulated[0] == "Checked, and not timed: ran apart"
    assert emulated[1].split() == ["n", "variant", "status", "occupancy", "mine"]
    assert results._repr_html_().count("<table") == 2
