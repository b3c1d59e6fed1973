"""What a project's own CI relies on: each of these fails when it should."""

import dataclasses

import pytest
import torch

import workbench as wb
from tests.experiments import QUICK, doubling
from workbench.cli.main import main
from workbench.verdict import Status, Verdict

triton = pytest.importorskip("triton")


def add(x):
    return x + x


def test_assert_ok_passes_a_sound_run():
    assert doubling({"a": add, "b": wb.Variant(add, skip="later")}).run(**QUICK).assert_ok() is None


@pytest.mark.parametrize(
    ("variant", "changes", "words"),
    [
        (torch.neg, {}, r"1 of 1 rows did not pass.\n.*variant.*\n8 +a +wrong .* are off"),
        (add, {"atol": 100}, "weak gate"),
        (wb.Variant(add, expect={"load_bits": 128}), {}, "expectation unchecked"),
        (wb.Variant(add, skip="no GPU"), {}, "nothing ran.\n.*\n.*no GPU"),
        (
            wb.Variant(lambda x: wb.softmax(x, backend="triton"), expect={"load_bits": 1}),
            {"reference": lambda x: x.softmax(-1)},
            "broken expectation",
        ),
    ],
)
def test_assert_ok_raises_with_a_table(variant, changes, words):
    results = doubling({"a": variant}, **changes).run(**QUICK)
    with pytest.raises(AssertionError, match=words):
        results.assert_ok()
    assert results.ok == (variant is not torch.neg)


def unfinished():
    def interrupts(x):
        if len(x) == 9:
            raise KeyboardInterrupt
        return x + x

    with pytest.warns(UserWarning, match="Interrupted"):
        return doubling({"a": interrupts}, [8, 9]).run(**QUICK)


def test_an_unfinished_run_and_a_weak_gate_that_is_meant():
    with pytest.raises(AssertionError, match="1 of its cases did not finish"):
        unfinished().assert_ok()
    doubling(inputs=lambda n: torch.ones(n)).run(**QUICK).assert_ok(allow_weak_gate=True)


def test_assert_matches_puts_the_inputs_on_the_target_and_lets_errors_through():
    from tests.tiles import jit

    kernel = jit(
        "@triton.jit\ndef kernel(x_ptr, out_ptr):\n    i = tl.arange(0, 64)\n"
        "    tl.store(out_ptr + i, 2 * tl.load(x_ptr + i))\n"
    )

    def launch(x):
        assert x.is_cuda
        kernel[(1,)](x, out := torch.empty(len(x), device="cuda"))
        return out

    wb.assert_matches(launch, add, torch.randn(64), target="gfx942")
    with pytest.raises(AssertionError, match="out_of_bounds in kernel"):
        wb.assert_matches(launch, add, torch.randn(60), target="sm_90")
    with pytest.raises(ZeroDivisionError):
        wb.assert_matches(lambda x: 1 / 0, add, torch.randn(4))


@pytest.fixture(scope="module")
def old():
    variants = {"a": lambda x: wb.softmax(x, backend="triton"), "b": lambda x: x.softmax(-1)}
    experiment = doubling(variants, [1024], reference=lambda x: x.softmax(-1), inspect=True)
    return experiment.run(**QUICK)


def changed(results, variant, **fields):
    rows = [dataclasses.replace(r, **fields) if r.variant == variant else r for r in results._rows]
    return wb.Results(results._header, rows, results._planned)


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        (lambda r: changed(r, "a", load_bits=32), "codegen", "loads went from 128 to 32 bits"),
        (lambda r: changed(r, "a", spill_bytes=64), "codegen", "spills went from 0 to 64 bytes"),
        (lambda r: changed(r, "a", code_hash=None), "codegen", "no longer seen"),
        (
            lambda r: changed(r, "b", verdict=Verdict(Status.SKIPPED), samples=[]),
            "skipped",
            "1 row no longer run",
        ),
        (lambda r: r.where(variant="a"), "skipped", "only in the old run"),
        (
            lambda r: wb.Results(r._header, r._rows, [*r._planned, '{"n": 1}']),
            "unfinished",
            "1 case unfinished",
        ),
    ],
)
def test_compare_fails_on_what_it_is_asked_to(old, change, kind, words, tmp_path, capsys):
    old.save(tmp_path / "old")
    change(old).save(tmp_path / "new")
    command = ["compare", str(tmp_path / "old"), str(tmp_path / "new")]
    others = ",".join({"codegen", "skipped", "unfinished"} - {kind})
    assert [main([*command, *more]) for more in ([], ["--fail-on", others])] == [0, 0]
    printed = capsys.readouterr().out
    assert words in printed
    assert "no regressions" not in printed
    assert main([*command, "--fail-on", f"{others},{kind}"]) == 1
    assert wb.compare(old, old, fail_on=kind).ok


def test_a_guard_that_could_not_fail_is_refused():
    results = doubling().run(**QUICK)
    with pytest.raises(ValueError, match="inspect=True"):
        wb.compare(results, results, fail_on="codegen")
    with pytest.raises(ValueError, match="fail_on = 'spills'"):
        wb.compare(results, results, fail_on="spills")
