"""Triton's configurations, on a GPU that isn't there."""

import importlib
import pickle
from contextlib import nullcontext

import matplotlib.pyplot as plt
import pytest
import torch

import workbench as wb
from workbench.codegen import pickle_with_kernels

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def double(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    """It has no mask, so it is right only where BLOCK divides n."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + index, 2 * tl.load(x_ptr + index))


def launch(x, kernel=double, **config):
    out = torch.empty_like(x)
    kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out, len(x), **config)
    return out


def tune(function, space, sizes=(192,), **options):
    usual = {
        "inputs": lambda n: torch.randn(n, device="cuda"),
        "reference": lambda x: 2 * x.double(),
        "target": "sm_90",
    }
    return wb.tune(function, space, cases=wb.grid(n=sizes), **usual | options)


def autotuned(*blocks, **options):
    return triton.autotune([triton.Config({"BLOCK": x}, **options) for x in blocks], ["n"])(double)


def test_a_target_prunes_and_names_no_winner():
    tuning = tune(launch, {"BLOCK": [64, 128], "num_warps": [4, 64]})
    frame = tuning.frame
    assert list(frame.status) == ["untimed", "cannot_launch", "wrong", "cannot_launch"]
    assert "out_of_bounds" in frame.message[2]
    assert frame.seconds.isna().all()
    assert (frame.bytes_read[0], frame.spill_bytes[0], frame.occupancy[0]) == (4 * 192, 0, 1)
    assert "1 of 4 remain" in repr(tuning)
    with pytest.raises(ValueError, match=r"ran in the emulator.*triton_configs\(\)"):
        tuning.best()
    assert tuning.plot("BLOCK", "num_warps").images[0].get_array()[0, 0] == 1
    plt.close("all")

    (config,) = configs = tuning.triton_configs()
    assert (config.kwargs, config.num_warps) == ({"BLOCK": 64}, 4)
    with wb.emulate("sm_90") as gpu:
        x = torch.randn(192, device="cuda")
        assert torch.equal(launch(x, triton.autotune(configs, ["n"])(double)), 2 * x)
    gpu.assert_ok()


def test_the_doubts_of_untimed_survivors_reach_the_caller_and_the_report(monkeypatch):
    told = []
    monkeypatch.setattr("workbench.tuning.summary.tell_report", lambda _, **x: told.append(x))
    tuning = tune(launch, {"BLOCK": [32, 64]}, inputs=lambda n: torch.zeros(n, device="cuda"))
    assert any("weak gate" in doubt.text for doubt in told[-1]["doubts"])
    with pytest.warns(UserWarning, match="in doubt") as warned:
        tuning.triton_configs()
    assert any("weak gate" in str(warning.message) for warning in warned)


def test_a_launcher_that_ignores_its_keywords_leaves_no_survivor():
    with pytest.warns(UserWarning, match="never reads 'num_warps'"):
        tuning = tune(lambda x, **_: launch(x, BLOCK=64), {"num_warps": [4, 64]})
    with pytest.raises(ValueError, match="never reads 'num_warps'"):
        tuning.triton_configs()


def test_a_launcher_that_reads_its_keywords_and_drops_them():
    tuning = tune(lambda x, **config: launch(x, BLOCK=64 * len(config)), {"num_warps": [4, 64]})
    with pytest.warns(UserWarning, match="ignores its keywords"):
        tuning.triton_configs()


@triton.jit
def centre(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    x = tl.load(x_ptr + tl.arange(0, BLOCK))
    tl.store(out_ptr + tl.arange(0, BLOCK), x - tl.max(x))


def test_a_spill_rules_nothing_out():
    tuning = tune(
        lambda x, **config: launch(x, centre, **config),
        [{"BLOCK": 2048, "num_warps": 1, "maxnreg": 32}],
        sizes=[2048],
        reference=lambda x: x.double() - x.max(),
    )
    assert tuning.frame.spill_bytes[0] > 0
    assert [config.maxnreg for config in tuning.triton_configs()] == [32]


def test_one_that_is_wrong_in_any_case_does_not_survive():
    tuning = tune(launch, {"BLOCK": [64, 128]}, sizes=[192, 256])
    assert [config.kwargs["BLOCK"] for config in tuning.triton_configs()] == [64]
    assert [config.kwargs["BLOCK"] for config in tuning.triton_configs(n=256)] == [64, 128]


class Doubling(torch.autograd.Function):
    """Its `apply` seems to take any keyword."""

    @staticmethod
    def forward(ctx, x, kernel):
        return launch(x, kernel)


@pytest.mark.parametrize(
    "style", ["unchanged", "keywords", "autograd", "bare kernel", "list", "heuristics"]
)
def test_the_candidates_of_an_autotuned_kernel(style):
    hooked = []
    kernel = autotuned(128, 64, pre_hook=lambda arguments: hooked.append(arguments["BLOCK"]))
    outer = triton.heuristics({})(kernel)
    function, space = {
        "unchanged": (lambda x: launch(x, kernel), kernel),
        "keywords": (lambda x, **config: launch(x, kernel, **config), kernel),
        "autograd": (wb.Variant(Doubling.apply, prepare=lambda x: (x, kernel)), kernel),
        "bare kernel": (launch, kernel),
        "list": (lambda x, BLOCK: launch(x, BLOCK=BLOCK), kernel.configs),
        "heuristics": (lambda x: launch(x, outer), outer),
    }[style]
    with pytest.warns(match="pre_hook.*is not run") if style == "list" else nullcontext():
        tuning = tune(function, space)
    assert list(zip(tuning.frame.BLOCK, tuning.frame.status, strict=True)) == [
        (128, "wrong"),
        (64, "untimed"),
    ]
    assert tuning.triton_configs()[0] is kernel.configs[1]
    assert set(hooked) == (set() if style in ("bare kernel", "list") else {64, 128})
    assert (len(kernel.configs), kernel.cache, "run" in vars(kernel)) == (2, {}, False)
    assert "run" not in vars(double)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x + x, "did not launch double"),
        (lambda x, **ignored: x + x, "did not launch double"),
        (lambda x, **ignored: launch(x, BLOCK=64), "past its tuner, with BLOCK=64"),
        (lambda x, BLOCK: launch(x, BLOCK=BLOCK), "past its tuner, with num_warps=4"),
    ],
)
def test_a_candidate_that_was_never_launched_does_not_pass(function, words):
    with pytest.raises(ValueError, match=words):
        tune(function, autotuned(32, num_warps=64))


def test_a_store_does_not_lend_one_kernel_the_rows_of_another(tmp_path):
    kernel, other = autotuned(64), triton.autotune([triton.Config({"BLOCK": 64})], ["n"])(centre)
    function = wb.Variant(lambda x: launch(x, kernel), version=1)
    assert tune(function, kernel, store=tmp_path).triton_configs() == kernel.configs
    with pytest.raises(ValueError, match="did not launch centre"):
        tune(function, other, store=tmp_path)


def test_candidates_that_would_share_a_row_are_refused():
    configs = [triton.Config({"BLOCK": 64}, pre_hook=hook) for hook in (None, print)]
    with pytest.raises(ValueError, match="differ only in their pre_hook"):
        tune(launch, triton.autotune(configs, ["n"])(double))


def test_a_kernel_in_the_wrong_place():
    with pytest.raises(TypeError, match="pass the function that launches it"):
        tune(autotuned(64), {"BLOCK": [64]})
    with pytest.raises(TypeError, match="has no candidates"):
        tune(launch, double)


def test_a_worker_gets_the_very_tuner_that_its_launcher_imports(tmp_path, monkeypatch):
    source = "import triton\n@triton.autotune([], [])\n@triton.jit\ndef kernel(n):\n    pass\n"
    (tmp_path / "tuned_library.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    kernel = importlib.import_module("tuned_library").kernel
    assert pickle.loads(pickle_with_kernels(kernel)) is kernel


@pytest.mark.needs_gpu
def test_on_a_card():
    kernel = autotuned(64, 256, 1024)
    tuning = tune(lambda x: launch(x, kernel), kernel, [2**22], target=None, ceilings=False)
    assert list(tuning.frame.status) == ["ok"] * 3
    assert tuning.triton_configs()[0].kwargs["BLOCK"] == tuning.best()["BLOCK"]
