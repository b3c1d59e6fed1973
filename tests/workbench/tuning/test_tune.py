"""Who wins, who ties and who is refused, on a clock that the tests control."""

import functools
from collections import Counter

import matplotlib.pyplot as plt
import numba
import pytest
import torch

import workbench as wb
from workbench.experiment.timing import dynamo
from workbench.notebook_host import LEDGER_VARIABLE


def bowl(a, b):
    return 2 + abs(a - 3) + 2 * abs(b - 1)


def statuses(tuning, key):
    return dict(zip(tuning.frame[key], tuning.frame.status, strict=True))


def test_a_small_space_is_swept_and_clear_losers_get_few_calls(clock):
    tuning = clock.tune(bowl, {"a": range(6), "b": range(4)}, where=lambda a, b: a != b)
    frame = tuning.frame
    assert tuning.best() == {"a": 3, "b": 1}
    assert (len(frame), tuning.ties()) == (20, [])
    assert Counter(frame.verdict) == {"best": 1, "slower": 2, "": 17}
    expected = [bowl(a, b) for a, b in zip(frame.a, frame.b, strict=True)]
    assert list(frame.seconds * 1e3) == pytest.approx(expected, rel=0.03)
    assert list(frame.slowdown * 2) == pytest.approx(expected, rel=0.03)
    calls = Counter(tuple(config.values()) for config in clock.calls)
    assert calls[0, 3] < 10 < 60 < calls[3, 1]
    assert set(tuning.results.samples.groupby("variant").size()) == {30}
    assert "a=3, b=1 wins at" in repr(tuning)


def test_a_large_space_gets_its_trials_and_no_more(clock):
    tuning = clock.tune(bowl, {"a": range(20), "b": range(20)}, trials=70)
    assert (len(tuning.frame), tuning.best()) == (70, {"a": 3, "b": 1})
    assert "70 tried, from a space of 400" in repr(tuning)


def test_only_finalists_get_verdicts_and_can_tie(clock):
    tuning = clock.tune(lambda a: 2 if a < 15 else 3, {"a": range(20)})
    finalists = {each["a"] for each in [tuning.best(), *tuning.ties()]}
    assert len(finalists) == 5
    assert finalists == set(tuning.frame.a[tuning.frame.verdict != ""]) < set(range(15))
    assert "4 other finalists cannot be told from it" in repr(tuning)


def test_luck_does_not_add_up_from_step_to_step(clock):
    """Were each step linked by the luckiest of the last, the early ones would seem ever slower."""
    frame = clock.tune(lambda a: 2, {"a": range(96)}, noise=0.05).frame
    assert frame.slowdown.median() < 1.15


@pytest.mark.parametrize("seed", range(3))
def test_a_small_lead_is_found_through_noise_and_drift(clock, seed):
    def milliseconds(a):
        return (2 if a == 11 else 2.12 + a / 100) * (1 + clock.now / 2)

    assert clock.tune(milliseconds, {"a": range(24)}, noise=0.04, seed=seed).best() == {"a": 11}


def test_a_stall_of_the_leader_does_not_cost_it_the_win(clock):
    stalls = iter([50] * 5)

    def milliseconds(a):
        """The first is the best, and stalls for both of the rounds that link it to newcomers."""
        if a != clock.calls[0]["a"]:
            return 3
        return next(stalls, 2) if len({x["a"] for x in clock.calls}) > 8 else 2

    assert clock.tune(milliseconds, {"a": range(40)}).best() == clock.calls[0]


def test_the_fastest_cannot_win_if_it_is_wrong_raises_or_repeats_itself(clock):
    kept = []

    def answer(x, kind):
        if kind == "stale":
            kept.append(x + x)
            return kept[0].clone()
        return {"right": lambda: x + x, "wrong": lambda: x * 3, "raises": lambda: 1 / 0}[kind]()

    space = {"kind": ["wrong", "raises", "stale", "right"]}
    tuning = clock.tune(lambda kind: 5 if kind == "right" else 1, space, answer)
    assert tuning.best() == {"kind": "right"}
    assert list(tuning.frame.status) == ["wrong", "error", "wrong", "ok"]
    assert tuning.frame.seconds.isna().tolist() == [True, True, True, False]
    assert "stale" in tuning.frame.message[2]


def test_one_that_goes_wrong_only_in_the_final_loses_it_and_those_it_beat_return(clock):
    def answer(x, a):
        return x * (3 if a == 0 and clock.calls.count({"a": 0}) > 40 else 2)

    tuning = clock.tune(lambda a: 2 + a, {"a": range(6)}, answer)
    assert (statuses(tuning, "a")[0], tuning.best()) == ("wrong", {"a": 1})
    assert list(tuning.results.frame.variant) == ["a=1", "a=2", "a=3"]


def test_every_step_is_judged_twice_on_references_that_are_computed_once(clock):
    made, seen = [], set()

    def inputs():
        made.append(x := torch.randn(8))
        return x

    def answer(x, a):
        seen.add((a, float(x[0])))
        return x + x

    references = []
    reference = lambda x: references.append(x) or 2 * x.double()  # noqa: E731
    clock.tune(lambda a: 2 + a, {"a": range(30)}, answer, inputs=inputs, reference=reference)
    assert len(made) == len(references) == 2
    assert seen == {(a, float(x[0])) for a in range(30) for x in made}


def test_each_case_has_its_own_winner_and_where_may_name_its_keys(clock):
    def function(x, block):
        clock.spend(2 + abs(block - len(x) / 2))
        return x + x

    tuning = wb.tune(
        function,
        {"block": [2, 4, 8, 16]},
        where=lambda block, n: block <= n,
        cases=wb.grid(n=[8, 16], dtype=[torch.float32]),
        inputs=lambda n, dtype: torch.randn(n, dtype=dtype),
        reference=lambda x: 2 * x.double(),
        flops=lambda n: n,
        ceilings=wb.Ceilings(10, 10),
    )
    assert (tuning.best(n=8), tuning.best(n=16, dtype=torch.float32)) == (
        {"block": 4},
        {"block": 8},
    )
    assert list(tuning.frame.columns[:4]) == ["n", "dtype", "block", "status"]
    assert len(tuning.frame) == 3 + 4
    assert len(tuning.plot("block").axes) == 4
    legend = tuning.plot_roofline().get_legend()
    assert {text.get_text() for text in legend.get_texts()} == {"block=4", "block=8"}
    plt.close("all")
    for case, words in [
        ({}, r"best\(n=8"),
        ({"n": 9}, "No case has n=9"),
        ({"m": 8}, "'m' is not"),
    ]:
        with pytest.raises(ValueError, match=words):
            tuning.best(**case)


def test_values_come_back_as_they_were_given_and_prepare_gets_its_keys(clock):
    def function(x, factor, op, unroll=1):
        clock.spend(2 + factor.numel() / unroll + 9 * (op is torch.div))
        return op(x, factor[0])

    variant = wb.Variant(function, prepare=lambda x, copies: (x, torch.full((copies,), 2.0)))
    space = [
        {"op": torch.mul, "copies": 4},
        {"op": torch.div, "copies": 1},
        {"op": torch.mul, "copies": 4, "unroll": 2},
    ]
    tuning = wb.tune(
        variant, space, inputs=lambda: torch.randn(8), reference=lambda x: 2 * x, ceilings=False
    )
    assert tuning.best() == space[2]
    assert sorted(tuning.frame.status) == ["ok", "ok", "wrong"]


def test_a_run_in_which_nothing_is_right_says_why_and_keeps_its_rows(clock):
    with pytest.raises(
        ValueError, match=r"(?s)No configuration is right: 3 wrong.*a=.*off"
    ) as info:
        clock.tune(lambda a: 2, {"a": range(3)}, lambda x, a: x * 3)
    assert list(info.value.tuning.frame.status) == ["wrong"] * 3


def test_a_case_that_cannot_be_set_up_ends_at_once_and_spares_the_others(clock):
    with pytest.warns(UserWarning, match="for n=0 could not go on: .*ZeroDivisionError"):
        tuning = clock.tune(
            lambda a: 2 + a,
            {"a": range(20)},
            cases=wb.grid(n=[0, 1]),
            inputs=lambda n: torch.randn(8 // n),
        )
    assert (tuning.best(n=1), (tuning.frame.n == 0).sum()) == ({"a": 0}, 8)
    with pytest.raises(ValueError, match="inputs raised"):
        tuning.best(n=0)


def test_a_winner_with_an_easier_gate_is_doubted(clock):
    space = {"dtype": [torch.float32, torch.bfloat16]}
    tuning = clock.tune(
        lambda dtype: dtype.itemsize, space, lambda x, dtype: (x + x).to(dtype), rtol=0.01
    )
    with pytest.warns(UserWarning, match="different dtypes"):
        assert tuning.best() == {"dtype": torch.bfloat16}


def test_a_winner_that_overwrites_its_input_is_doubted_unless_all_do(clock):
    def answer(x, clobbers, a):
        return x.add_(x) if clobbers else x + x

    def best(kinds):
        space = {"clobbers": kinds, "a": [0, 1]}
        return clock.tune(lambda clobbers, a: 4 - 2 * clobbers + a, space, answer).best()

    with pytest.warns(UserWarning, match="in doubt: overwrites x"):
        assert best([False, True])["clobbers"]
    assert best([True]) == {"clobbers": True, "a": 0}


def test_a_winner_is_doubted_if_a_rival_was_left_uncompiled(clock, monkeypatch, tmp_path):
    (ledger := tmp_path / "ledger").touch()
    monkeypatch.setenv(LEDGER_VARIABLE, str(ledger))

    def left_eager(call):
        call()
        return ["f"] * clock.calls[-1]["a"]

    monkeypatch.setattr(dynamo, "functions_left_eager", left_eager)
    with pytest.warns(UserWarning, match="in doubt: torch.compile ran f eagerly"):
        assert clock.tune(lambda a: 2 + a, {"a": [0, 1]}).best() == {"a": 0}
    assert '"a rival", "torch.compile ran f eagerly' in ledger.read_text()


def test_a_factory_that_compiles_in_every_call_is_doubted():
    def make(factor):
        return numba.njit(lambda value: factor * value)

    def best(factory):
        return wb.tune(
            lambda x, factor: x * factory(factor)(1),
            {"factor": [2]},
            inputs=lambda: torch.randn(8),
            reference=lambda x: 2 * x.double(),
            rounds=2,
            budget=0,
            ceilings=False,
        ).best()

    assert best(functools.cache(make)) == {"factor": 2}
    with pytest.warns(UserWarning, match="in doubt: Numba compiles anew"):
        best(make)


def test_a_launcher_that_ignores_its_configuration_has_no_winner():
    task = {"inputs": lambda: torch.randn(8), "reference": lambda x: 2 * x.double()}
    with pytest.warns(UserWarning, match="No configuration can win: .* never reads 'BLOCK'"):
        tuning = wb.tune(lambda x, **config: 2 * x, {"BLOCK": [-1, 0]}, ceilings=False, **task)
    assert set(tuning.frame.verdict) == {""}
    assert "no winner" in repr(tuning)
    for ask in (tuning.best, tuning.ties):
        with pytest.raises(ValueError, match="never reads 'BLOCK'"):
            ask()


def test_a_winner_is_doubted_if_one_of_its_keys_is_never_read(clock):
    def function(x, a, **ignored):
        clock.spend(2 + a)
        return x + x

    task = {"inputs": lambda: torch.randn(8), "reference": lambda x: 2 * x.double()}
    tuning = wb.tune(function, {"a": [0, 1], "b": [0, 1], "c": [0]}, ceilings=False, **task)
    with pytest.warns(UserWarning, match=r"in doubt: the function never reads 'b'\.$"):
        assert tuning.best()["a"] == 0


def test_a_bare_factory_is_told_how_it_is_called():
    with pytest.raises(ValueError, match=r"Wrap a factory, as in lambda x, \*\*config"):
        wb.tune(lambda a: abs, {"a": [1, 2]}, inputs=lambda: torch.randn(8), reference=abs)


def test_the_heat_map_marks_the_winner_and_hatches_failures(clock):
    def answer(x, a, b, c):
        return x * (3 if a == 0 or (a, b, c) == (1, 0, 1) else 2)

    space = {"a": range(4), "b": range(2), "c": range(2)}
    ax = clock.tune(lambda a, b, c: bowl(a, b) + c, space, answer).plot("a", "b")
    (star,) = ax.lines
    assert (star.get_marker(), *star.get_xydata()[0].round()) == ("*", 3, 1)
    areas = {
        tuple(patch.get_xy()[:4].mean(0).round()): patch.get_path().get_extents().height
        for patch in ax.patches
        if patch.get_hatch()
    }
    assert areas == pytest.approx({(0, 0): 1, (0, 1): 1, (1, 0): 0.2})
    assert ax.images[0].get_array()[0, 2] == pytest.approx(bowl(2, 0) / 2, rel=0.03)
    plt.close("all")


def test_users_text_stays_text(clock):
    values = ["<script>", r"$\nope{$"]
    tuning = clock.tune(lambda a: len(a), {"a": values}, name=r"<b>$\nope{$")
    assert "<script>" not in tuning._repr_html_()
    assert "<b>" not in tuning._repr_html_()
    tuning.plot("a").figure.canvas.draw()
    plt.close("all")
    with pytest.raises(ValueError, match=r"'b' is not a key; choose from \['a'\]"):
        tuning.plot("a", "b")
    with pytest.raises(ValueError, match=r"needs flops=, which wb\.tune was not given"):
        tuning.plot_roofline()


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"space": {}}, ValueError, "space = {} is empty"),
        ({"space": []}, ValueError, "is empty"),
        ({"space": {"a": []}}, ValueError, r"space\['a'\] = \[\] leaves the space empty"),
        ({"space": {"a": 4}}, TypeError, r"pass \[4\]"),
        ({"space": {"a": range(10**12)}}, ValueError, "over 100,000 values"),
        ({"space": {"a": [lambda: 1, lambda: 2]}}, ValueError, "both read as a=<lambda>"),
        ({"space": [4]}, TypeError, "space holds 4"),
        ({"space": None}, TypeError, "space = None"),
        ({"space": {"b": [1]}}, TypeError, "'b', which function does not take"),
        ({"space": {"status": [1]}}, ValueError, "'status' is a column"),
        ({"cases": [{"a": 1}]}, ValueError, "both space and cases"),
        ({"where": lambda a: a > 2}, ValueError, "where rules out all 2 configurations"),
        ({"where": lambda z: True}, TypeError, "where cannot be called"),
        ({"where": lambda a: 1 / (a - 2)}, ZeroDivisionError, "raised this for a=2"),
        ({"where": True}, TypeError, "where = True"),
        ({"trials": 0}, ValueError, "trials = 0"),
        ({"trials": 2.5}, TypeError, "trials = 2.5"),
        ({"target": "sm_1"}, ValueError, "target = 'sm_1'"),
        ({"reference": None}, ValueError, "Nothing is timed unchecked"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(changes, error, words):
    usual = {"space": {"a": [1, 2]}, "inputs": lambda: pytest.fail("it ran"), "reference": abs}
    with pytest.raises(error, match=words):
        wb.tune(lambda x, a: x, **usual | changes)
