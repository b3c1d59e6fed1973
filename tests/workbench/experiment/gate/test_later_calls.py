"""Variants that are right once, or only later, or at a rival's cost."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import workbench as wb
from tests.experiments import QUICK, by_variant, doubling, failure, passes
from workbench.emulator import Finding
from workbench.experiment import torch_settings
from workbench.observation import current_observation

FIXED = torch.linspace(1, 2, 64)
INPUTS = {
    "random": lambda n: torch.randn(n),
    "fixed": lambda n: FIXED,
    "seeded by hand": lambda n: np.random.default_rng(0).random(n),
    "read-only": lambda n: np.broadcast_to(np.random.rand(n), (2, n)),
}


def outcome(variant, **changes):
    changes = {"reference": lambda x: 2 * x} | changes
    row = doubling({"a": variant}, [64], **changes).run(**QUICK).frame.iloc[0]
    return row.status, row.message


def caching(key):
    answers = {}
    return lambda x, *_: answers.setdefault(key(x), 2 * x)


@pytest.mark.parametrize("inputs", INPUTS.values(), ids=INPUTS)
@pytest.mark.parametrize("key", [len, id])
def test_a_cached_answer_is_stale(key, inputs):
    status, message = outcome(caching(key), inputs=inputs)
    assert status == "wrong"
    assert "repeats an earlier answer" in message
    assert "prepare=" in message
    assert outcome(lambda x: x + x, inputs=inputs) == ("ok", "")
    assert torch.equal(FIXED, torch.linspace(1, 2, 64))


def test_so_it_is_by_any_key_but_the_values_with_a_check_or_after_prepare():
    assert outcome(caching(lambda x: (x.data_ptr(), x._version)))[0] == "wrong"
    assert outcome(caching(len), check=lambda y, x: y.equal(2 * x))[0] == "wrong"
    prepared = wb.Variant(caching(torch.Tensor.data_ptr), prepare=torch.clone)
    assert outcome(prepared)[0] == "wrong"
    large = {"inputs": lambda n: torch.randint(2**40, (n,))}
    assert outcome(caching(torch.Tensor.data_ptr), **large)[0] == "wrong"
    results = doubling({"a": caching(len)}).run(recheck=False, **QUICK)
    assert results.ok


def test_a_wrong_row_keeps_no_time():
    results = doubling({"cached": caching(len), "add": lambda x: x + x}).run(**QUICK)
    assert list(results.frame.seconds.isna()) == [True, False]
    assert set(results.samples.variant) == {"add"}


@pytest.mark.parametrize("is_fixed", [False, True])
def test_packed_weights_belong_in_prepare(is_fixed):
    def inputs(n):
        return tuple(torch.randn(2, n, n, generator=torch.Generator() if is_fixed else None))

    packed = {}

    def inside(x, w):
        return x @ packed.setdefault(w.data_ptr(), w.T.contiguous())

    variants = {
        "inside": inside,
        "prepared": wb.Variant(torch.matmul, prepare=lambda x, w: (x, w.T.contiguous())),
        "closed over": wb.Variant(
            lambda f, x: f(x), prepare=lambda x, w: (w.T.clone().__rmatmul__, x)
        ),
    }
    results = doubling(variants, inputs=inputs, reference=lambda x, w: x @ w.T).run(**QUICK)
    assert list(results.frame.status) == ["wrong", "ok", "ok"]
    assert "belongs in prepare=" in results.frame.message[0]


@pytest.mark.parametrize("inputs", ["random", "fixed"])
@pytest.mark.parametrize("home", ["global", "prepared", "input"])
@pytest.mark.parametrize("clears", [False, True])
def test_a_workspace_that_is_never_cleared(home, clears, inputs):
    def add_into(x, workspace=torch.zeros(64)):  # noqa: B008
        return (workspace.zero_() if clears else workspace).add_(x, alpha=2).clone()

    def with_zeros(x):
        return x, torch.zeros(64)

    variant = wb.Variant(add_into, prepare=with_zeros if home == "prepared" else None)
    make = (lambda n: with_zeros(INPUTS[inputs](n))) if home == "input" else INPUTS[inputs]
    status, message = outcome(variant, inputs=make, reference=lambda x, *_: 2 * x)
    assert status == ("ok" if clears else "wrong")
    assert clears or "workspace that it never clears" in message


def test_so_beside_an_object_or_inside_one():
    def beside(x, workspace, then):
        return then(workspace.add_(x, alpha=2))

    def inside(x):
        workspace = torch.zeros(64)
        return lambda: workspace.add_(x, alpha=2).clone()

    variants = [
        wb.Variant(beside, prepare=lambda x: (x, torch.zeros(64), torch.clone)),
        wb.Variant(lambda call: call(), prepare=inside),
    ]
    for variant in variants:
        assert "only its first call is right" in outcome(variant)[1]
        with pytest.raises(AssertionError, match="only its first call"):
            wb.assert_matches(variant, lambda x: 2 * x, torch.randn(64))


def sparse_ones(n):
    return torch.zeros(2**20).index_fill(0, torch.randint(2**20, (3,)), 1)


def bound(plan):
    def prepare(x):
        plan.update(x=x, out=torch.empty_like(x))
        return plan["out"]

    return wb.Variant(
        lambda out: (torch.mul(plan["x"], 2, out=plan["out"]), out)[1], prepare=prepare
    )


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        (bound({}), {}),
        (wb.Variant(lambda x: x + x, prepare=torch.clone), {"inputs": sparse_ones}),
        (
            lambda x, peak: x / peak,
            {
                "inputs": lambda n: (x := torch.rand(n) - 0.5, x.max()),
                "reference": lambda x, _: x / x.max(),
            },
        ),
        (
            wb.Variant(lambda g, m: m.mul_(0.9).add_(g), prepare=lambda g, m: (g, m.clone())),
            {"inputs": lambda n: (torch.randn(n), torch.zeros(n)), "reference": torch.add},
        ),
        (
            torch.dequantize,
            {
                "inputs": lambda n: torch.quantize_per_tensor(torch.randn(n), 0.1, 0, torch.qint8),
                "reference": torch.dequantize,
            },
        ),
        *(
            (lambda x: x.astype(float), {"inputs": make, "reference": lambda x: x.astype(float)})
            for make in (
                lambda n: np.random.rand(n).astype(np.longdouble),
                lambda n: np.random.randint(99, size=n).astype("datetime64[s]"),
            )
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_what_only_looks_like_a_stale_buffer(variant, changes):
    status, message = outcome(variant, **changes)
    assert status == "ok", message


@pytest.mark.parametrize("target", [None, "sm_90"])
def test_so_in_triton(target):
    pytest.importorskip("triton")
    from tests.tiles import jit

    kernel = jit(
        "@triton.jit\ndef kernel(x_ptr, out_ptr):\n    i = tl.arange(0, 64)\n"
        "    tl.atomic_add(out_ptr + i, 2 * tl.load(x_ptr + i))\n"
    )

    def launch(x, workspace):
        kernel[(1,)](x, workspace)
        return workspace.clone()

    kept = {}
    assert (
        outcome(lambda x: launch(x, kept.setdefault(0, x.new_zeros(64))), target=target)[0]
        == "wrong"
    )
    assert outcome(lambda x: launch(x, x.new_zeros(64)), target=target)[0] == "untimed"


def test_a_bug_that_only_the_new_values_show_is_not_blamed_on_a_cache():
    draws = iter([1.0, -1.0])
    status, message = outcome(lambda x: 2 * x.abs(), inputs=lambda n: torch.rand(n) * next(draws))
    assert (status, message.startswith("on other inputs, 64 of 64")) == ("wrong", True)


def test_inputs_that_change_shape_or_can_be_made_once_are_no_fault():
    once = [torch.randn(64)]
    assert outcome(lambda x: x + x, inputs=lambda n: once.pop()) == ("ok", "")
    assert (
        outcome(lambda x: x + x, inputs=lambda n: torch.randn(np.random.randint(9, 99)))[0] == "ok"
    )


def test_made_up_values_may_break_what_a_variant_relies_on():
    rotation = torch.linalg.qr(torch.randn(8, 8).double())[0]
    changes = {"inputs": lambda n: rotation, "reference": torch.linalg.inv}
    status, message = outcome(lambda x: x.T.clone(), **changes)
    assert status == "ok"
    assert "wrong on values that were made up" in message


class Lazy(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return function(*(2 * x.source if isinstance(x, cls) else x for x in args), **kwargs or {})


class Wrapper(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return function(*(2 * x.source if isinstance(x, cls) else x for x in args), **kwargs or {})


@pytest.mark.parametrize("check", [None, lambda y, x: torch.equal(y, 2 * x)])
def test_a_tensor_that_computes_on_first_use(check):
    def returning(make):
        def variant(x):
            out = make(x)
            out.source = x
            return out

        return variant

    class Marked(torch.Tensor):
        pass

    lazy = returning(lambda x: torch.empty_like(x).as_subclass(Lazy))
    wrapped = returning(lambda x: torch.Tensor._make_wrapper_subclass(Wrapper, x.shape))
    for variant in (lazy, wrapped):
        status, message = outcome(variant, check=check)
        assert (status, "does not hold its values yet" in message) == ("wrong", True), message
    assert outcome(lambda x: (2 * x).as_subclass(Marked), check=check)[0] == "ok"


@pytest.mark.parametrize("has_check", [False, True])
@pytest.mark.parametrize("is_pooled", [False, True])
def test_work_that_is_handed_to_a_thread(is_pooled, has_check):
    may_write, has_written = threading.Event(), threading.Event()

    def write(x, out):
        may_write.wait()
        torch.add(x, x, out=out)
        has_written.set()

    def patient(y, x):
        may_write.set()
        has_written.wait()
        return y.equal(2 * x)

    with ThreadPoolExecutor(1) as pool:

        def variant(x):
            out = torch.empty_like(x)
            if is_pooled:
                pool.submit(write, x, out)
            else:
                threading.Thread(target=write, args=(x, out)).start()
            return out

        status, message = outcome(variant, check=patient if has_check else None)
        may_write.set()
        assert status == "wrong"
        assert not has_check or "changed after it had returned" in message
        waiting = outcome(lambda x: pool.submit(torch.add, x, x).result())
    assert waiting[0] == "ok"
    assert "leaves a thread" not in waiting[1]


def test_a_check_may_use_the_output_up():
    assert outcome(lambda x: x + x, check=lambda y, x: not y.sub_(2 * x).any())[0] == "ok"


@pytest.mark.parametrize("where", ["call", "prepare"])
def test_a_variants_settings_hold_for_it_alone(where):
    before, seen = torch_settings.current(), {"meddler": set(), "rival": set()}

    def meddle(x):
        torch.set_float32_matmul_precision("medium")
        torch.set_default_dtype(torch.float64)
        torch.set_grad_enabled(False)
        torch.backends.cudnn.benchmark = True
        torch.set_flush_denormal(True)
        return x

    def witness(name):
        def variant(x):
            if name == "meddler" and where == "call":
                meddle(x)
            seen[name].add(torch_settings.current() == before)
            return x + x

        return variant

    meddler = wb.Variant(witness("meddler"), prepare=meddle if where == "prepare" else None)
    results = doubling({"meddler": meddler, "rival": witness("rival")}, [8, 9]).run(**QUICK)
    assert set(by_variant(results).values()) == {"ok"}
    assert seen == {"meddler": {False}, "rival": {True}}
    assert torch_settings.current() == before


def sort(x):
    return x.float().sort().values


def sorting_once():
    answers = {}
    return lambda x: answers.setdefault(len(x), sort(x))


@pytest.mark.parametrize("dtype", [torch.int64, torch.float8_e4m3fn, torch.float32])
def test_fixed_inputs_of_any_dtype_are_rechecked(dtype):
    x = torch.randint(16, (500,)).to(dtype)
    passes(sort, sort, x)
    assert "stale" in failure(sorting_once(), sort, x)


def test_inputs_that_run_out_are_made_up_for():
    batches = iter([torch.randint(999, (500,))])
    assert "stale" in outcome(sorting_once(), inputs=lambda n: next(batches), reference=sort)[1]


def test_a_recheck_that_cannot_be_made_is_flagged():
    calls = []

    def good_only_once(x):
        calls.append(x)
        return 2 * x if len(calls) == 1 else 1 / 0

    status, message = outcome(caching(len), reference=good_only_once)
    assert status == "ok"
    assert "not rechecked on new values" in message
    assert "ZeroDivisionError" in message
    with pytest.warns(UserWarning, match="no other inputs could be made"):
        wb.assert_matches(torch.diff, torch.diff, torch.tensor([0, 3, 4, 9]))


def test_a_variant_that_refuses_made_up_values_is_flagged():
    def of_probabilities(p):
        assert p.sum().isclose(torch.tensor(1.0))
        return p.log()

    with pytest.warns(UserWarning, match="on made-up values it raised AssertionError"):
        wb.assert_matches(of_probabilities, torch.log, torch.randn(64).softmax(0))


def test_a_table_of_pointers_leads_to_the_buffers_that_it_was_made_with():
    def prepare(x):
        out = torch.empty_like(x)
        return torch.tensor([x.data_ptr(), out.data_ptr()]), out

    def through_pointers(table, out):
        source, target = (
            np.ctypeslib.as_array((ctypes.c_float * 64).from_address(at)) for at in table.tolist()
        )
        target[:] = 2 * source
        return out

    assert outcome(wb.Variant(through_pointers, prepare=prepare)) == ("ok", "")


def test_the_emulators_warnings_are_shown_by_assert_matches():
    def warned(x):
        current_observation().findings.append(Finding("tf32", "k", "k.py", 3, None, "so it goes"))
        return 2 * x

    with pytest.warns(UserWarning, match="tf32 in k: so it goes") as caught:
        wb.assert_matches(warned, lambda x: 2 * x, torch.randn(64))
    assert [each.filename for each in caught] == [__file__]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_nan_is_called_unwritten_only_if_it_is_the_poison(dtype):
    x, out = torch.randn(2, 64).to(dtype)
    assert "NaN: unwritten" in failure(lambda x, out: out, lambda x, out: 2 * x, x, out)
    assert "made by arithmetic" in failure(lambda x: x * torch.inf * 0, lambda x: 2 * x, x)
