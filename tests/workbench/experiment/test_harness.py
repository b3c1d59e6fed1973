"""The seam that a search would use, and the flags that it leaves on rows."""

from types import SimpleNamespace

import pytest
import torch

import workbench as wb
from tests.experiments import QUICK, doubling
from workbench.emulator.findings import Finding
from workbench.experiment.definition import Definition, Options
from workbench.experiment.harness import Harness, SetUpError
from workbench.experiment.records import Row
from workbench.experiment.storage import columns
from workbench.observation import current_observation
from workbench.verdict import Cause, Flag, FlagKind, Verdict, wrong


def harness(inputs, reference):
    definition = Definition(inputs, {}, reference)
    return Harness(definition, {"n": 64}, Options())


def test_variants_that_come_one_by_one_share_the_inputs_and_the_reference():
    made = []

    def inputs(n):
        made.append("inputs")
        return torch.randn(n)

    def reference(x):
        made.append("reference")
        return x.double() * 2

    case = harness(inputs, reference)
    first = case.check("add", wb.Variant(lambda x: x + x))
    wrong = case.check("square", wb.Variant(lambda x: x * x))
    case.time([first, wrong], rounds=3, budget=5)
    assert (len(first.row.samples), wrong.row.status, wrong.row.samples) == (3, "wrong", [])

    second = case.check("multiply", wb.Variant(lambda x: x * 2))
    case.time([first, second], rounds=4, budget=5)
    assert [len(each.row.samples) for each in (first, second)] == [4, 4]
    assert first.row.bytes == second.row.bytes == 2 * 64 * 4
    # Before the square is refused come two probes, and a call to see if the reference is random.
    assert made == ["inputs", *["reference"] * 4]


def test_a_case_that_cannot_be_set_up():
    with pytest.raises(SetUpError, match="inputs raised ZeroDivisionError"):
        harness(lambda n: n / 0, torch.clone)


def test_flags_keep_their_kinds_in_a_store_whatever_their_text(tmp_path):
    results = wb.Experiment(
        "kinds",
        cases=[{}],
        inputs=lambda: torch.ones(4),
        variants={"a": torch.clone},
        reference=torch.clone,
    ).run(rounds=3, ceilings=False)
    results._rows[0].flag(FlagKind.SAME_CODE, "weak gate, it says")
    results.save(tmp_path / "run")
    assert wb.load(tmp_path / "run")._rows[0].flags == results._rows[0].flags


def test_flags_from_a_store_without_kinds_and_from_a_later_release():
    texts = ["weak gate: zeros would pass too", "same code as 'a'"]
    stored = columns.to_columns(Row("{}", "a"))
    old = columns.from_columns(stored | {"flags": texts, "flag_kinds": None})
    assert [flag.kind for flag in old.flags] == ["weak_gate", "same_code"]
    new = columns.from_columns(stored | {"flags": ["new"], "flag_kinds": ["?"], "cause": "?"})
    assert new.verdict.flags == (Flag(FlagKind.OTHER, "new"),)
    assert new.verdict.cause is None


def test_a_cause_and_the_findings_reach_the_row_and_the_store(tmp_path):
    found = [Finding(kind, "k", "k.py", 3, None, "so it goes") for kind in ("tf32", "race")]

    def racy(x):
        current_observation().findings.extend(found)
        return 2 * x

    variants = {"racy": racy, "two arguments": lambda x, y: x, "inside": lambda x: len(x, x)}
    doubling(variants).run(store=tmp_path, **QUICK)
    racy_row, *others = wb.load(tmp_path)._rows
    assert (racy_row.status, racy_row.verdict.findings) == ("wrong", tuple(found))
    assert [flag.kind for flag in racy_row.flags] == [FlagKind.FINDING]
    assert [row.verdict.cause for row in others] == [Cause.BAD_CALL, None]
    broken = doubling(inputs=lambda n: n / 0).run(**QUICK)
    assert {row.verdict.cause for row in broken._rows} == {Cause.SET_UP}


def test_a_check_hands_over_its_verdict_with_its_doubts():
    def check(y, x):
        verdict = Verdict() if y.equal(2 * x) else wrong("not twice")
        return SimpleNamespace(verdict=verdict.flagged(FlagKind.CHECK_REMARK, "only just"))

    results = doubling({"a": lambda x: x + x, "b": torch.neg}, check=check).run(**QUICK)
    assert list(results.frame.message) == ["only just", "not twice; only just"]


def test_a_variants_name_in_a_note_marks_no_chart():
    results = wb.Experiment(
        "names",
        cases=[{}],
        inputs=lambda: torch.randn(64),
        variants={"a": torch.neg, "b": wb.Variant(torch.neg, unit="busy machine")},
        reference=torch.neg,
        flops=64,
    ).run(rounds=3, ceilings=wb.Ceilings(1000, 1000))
    for row in results._rows:
        row.verdict = Verdict()  # This machine may really be busy.
    assert "busy machine" in results.speedup("a").note[0]
    assert not any("⚠" in text.get_text() for text in results.plot_speedup("a").texts)
    results._rows[0].flag(FlagKind.LAUNCH_BOUND, "in any words")
    assert any("⚠" in text.get_text() for text in results.plot_speedup("a").texts)
