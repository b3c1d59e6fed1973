"""The default tolerance follows each element, and a failure says what kind it is."""

import numpy as np
import pytest
import torch
from torch.nn import functional as nn

import workbench as wb
from tests.experiments import QUICK, by_variant, doubling, failure, in_float64
from workbench.benchmarks.calibration import gate as gate_calibration
from workbench.benchmarks.calibration.operators import OPERATORS


def tf32(x):
    return (x.view(torch.int32) & -(2**13)).view(torch.float32)


@pytest.mark.parametrize("window", [256, 4])
@pytest.mark.parametrize("is_an_input", [False, True])
@pytest.mark.parametrize(
    ("dtype", "fill"), [(torch.float32, -1e9), (torch.bfloat16, -1e9), (torch.float16, -1e4)]
)
def test_a_mask_hides_no_score(dtype, fill, is_an_input, window):
    full = torch.full((256, 256), fill)
    mask = (full.triu(1) + full.tril(-window)).to(dtype)
    inputs = [*torch.randn(2, 256, 64).to(dtype), *[mask] * is_an_input]

    def scores(q, k, mask=mask):
        return q @ k.T / 8 + mask

    wb.assert_matches(scores, in_float64(scores), *inputs)
    assert "are off" in failure(lambda *_: mask.clone(), in_float64(scores), *inputs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_small_outputs_of_a_peaked_softmax_count(dtype):
    x, softmax = (8 * torch.randn(64, 1024)).to(dtype), lambda x: x.softmax(-1)
    wb.assert_matches(softmax, in_float64(softmax), x)
    assert "zero" in failure(lambda x: nn.threshold(softmax(x), 1e-4, 0), in_float64(softmax), x)
    assert "1.05 times" in failure(lambda x: softmax(x) * 1.05, in_float64(softmax), x).replace(
        "1.049 times", "1.05 times"
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("tokens", "backward"), [(2048, False), (512, True)])
def test_torchs_causal_attention_passes(dtype, tokens, backward):
    def attention(q, k, v):
        return nn.scaled_dot_product_attention(q, k, v, is_causal=True)

    inputs = torch.randn(3, 1, 2, tokens, 64).to(dtype)
    wb.assert_matches(attention, in_float64(attention), *inputs, backward=backward)


@pytest.mark.parametrize("in_numpy", [False, True])
def test_a_norm_of_rows_with_a_large_mean(in_numpy):
    def reference(x):
        x = x.numpy().astype(np.float64) if in_numpy else x.double()
        centred = x - x.mean(-1)[:, None]
        return centred / ((centred**2).mean(-1)[:, None] + 1e-5) ** 0.5

    def one_pass(x):
        mean = x.mean(-1, keepdim=True)
        return (x - mean) * (x.square().mean(-1, keepdim=True) - mean.square() + 1e-5).rsqrt()

    x = 1000 + torch.randn(64, 1024)
    wb.assert_matches(lambda x: nn.layer_norm(x, (1024,)), reference, x)
    assert "are off" in failure(one_pass, reference, x)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [(torch.matmul, [(64, 512), (512, 64)]), (nn.conv2d, [(1, 8, 16, 16), (8, 8, 3, 3)])],
)
def test_tf32_is_right_only_where_it_is_allowed(function, shapes):
    def cut(a, b):
        return function(tf32(a), tf32(b))

    inputs = [torch.randn(shape) for shape in shapes]
    message = failure(cut, in_float64(function), *inputs)
    assert 'of TF32\'s size: precision="tf32" or rtol=' in message
    rtol = float(message.partition("rtol=")[2].split()[0])
    wb.assert_matches(cut, in_float64(function), *inputs, rtol=rtol)
    wb.assert_matches(cut, in_float64(function), *inputs, precision="tf32")

    def in_bf16(a, b):
        return function(a.bfloat16(), b.bfloat16()).float()

    message = failure(in_bf16, in_float64(function), *inputs, precision="tf32")
    assert "of rounding size: precision=torch.bfloat16" in message
    wb.assert_matches(in_bf16, in_float64(function), *inputs, precision=torch.bfloat16)


def test_ill_conditioned_inputs_excuse_no_bug_at_any_precision():
    def norm(x, columns=512):
        x32 = x.float()
        centred = x32 - x32[:, :columns].mean(-1, keepdim=True)
        return (centred * x32.var(-1, correction=0, keepdim=True).rsqrt()).to(x.dtype)

    def reference(x):
        return nn.layer_norm(x.double(), (512,), eps=0)

    x = (torch.randn(64, 512) + 10).bfloat16()
    wb.assert_matches(norm, reference, x)
    assert "too low" in failure(lambda x: norm(x, 448), reference, x)
    assert "0.8" in failure(lambda x: 0.8 * norm(x), reference, x + 90, precision=x.dtype)
    angles = (200 + 1000 * torch.rand(4096)).bfloat16()
    message = failure(torch.cos, in_float64(torch.sin), angles, precision=torch.bfloat16)
    assert "would pass" not in message


def test_a_coarser_output_must_be_meant():
    x = torch.randn(100)
    assert "pass precision=torch.bfloat16" in failure(lambda x: x.exp().bfloat16(), torch.exp, x)
    wb.assert_matches(lambda x: x.exp().bfloat16(), torch.exp, x, precision=torch.bfloat16)


def test_a_small_row_among_large_ones_is_held_to_its_own_size():
    x = torch.randn(64, 256) * torch.logspace(-3, 3, 64)[:, None]
    scale = torch.ones(64, 1).index_fill(0, torch.tensor(0), 1.1)
    assert "one row" in failure(lambda x: 2 * x * scale, lambda x: 2 * x.double(), x)


def test_a_jump_in_the_reference_excuses_nothing():
    x = torch.randint(1, 100, (1000,)).float()
    assert "are off" in failure(lambda x: x.floor() - 1, lambda x: x.double().floor(), x)


def test_the_reference_runs_again_only_where_there_is_doubt():
    calls = []

    def reference(x):
        calls.append(1)
        return x.double().softmax(-1)

    doubling({"a": lambda x: x.softmax(-1)}, reference=reference).run(recheck=False, **QUICK)
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("index", "value", "words"),
    [
        ((slice(None), slice(192, None)), 7, "confined to a tail, [:, 192:200]"),
        ((slice(90, None),), 7, "confined to a tail, [90:100, :]"),
        ((17,), 7, "confined to one row, [17, :]"),
        ((slice(32, 64), slice(64, 128)), 7, "confined to a tile, [32:64, 64:128]"),
        ((slice(None), slice(192, None)), torch.nan, "NaN, made by arithmetic"),
        ((slice(None), slice(None, None, 2)), 0, "zero: unwritten"),
    ],
)
def test_a_failure_says_where_it_lies(index, value, words):
    def broken(x):
        (y := 2 * x)[index] = value
        return y

    assert words in failure(broken, lambda x: 2 * x, torch.randn(100, 200))


def test_the_error_map_is_stored_and_drawn(tmp_path):
    variants = {"right": lambda x: 2 * x, "tail": lambda x: 2 * x * (torch.arange(640) < 630)}
    doubling(variants, inputs=lambda n: torch.randn(n, 640)).run(store=tmp_path, **QUICK)
    results = wb.load(tmp_path)
    cells = results.plot_errors().images[0].get_array()
    assert (cells > 1).tolist() == [[False] * 63 + [True]] * 8
    with pytest.raises(ValueError, match="No row has wrong values"):
        results.where(variant="right").plot_errors()


def test_an_input_that_would_pass_is_a_weak_gate_unless_the_task_is_a_copy():
    assert "an input would pass too" in failure(torch.clone, torch.relu, torch.rand(100))
    wb.assert_matches(torch.relu, torch.relu, torch.randn(100))
    wb.assert_matches(torch.clone, torch.clone, torch.rand(100))
    wb.assert_matches(torch.exp, torch.exp, torch.rand(0, 3))
    checked = doubling(
        {"a": torch.clone}, inputs=lambda n: torch.rand(n), check=lambda y, x: y.equal(x.relu())
    )
    assert "an input would pass" in checked.run(**QUICK).frame.message[0]


@pytest.mark.parametrize("key", ["loose", 1])
def test_tolerances_by_output(key):
    def pair(x, first=1, second=1):
        return {"tight": 2 * x * first, "loose": 3 * x * second}

    variants = {"a": lambda x: pair(x, second=1.01), "b": lambda x: pair(x, first=1.01)}
    results = doubling(variants, reference=pair, rtol={key: 0.02}).run(**QUICK)
    assert by_variant(results) == {"a": "ok", "b": "wrong"}
    misnamed = doubling(variants, reference=pair, atol={"lose": 1}).run(**QUICK)
    assert "atol names 'lose', which is no output" in misnamed.frame.message[0]


def test_some_operators_of_the_calibration():
    names = ["gelu", "tanh", "conv1d", "windowed attention", "rms norm"]
    frame = gate_calibration.judged({name: OPERATORS[name] for name in names})
    expected = np.where(frame.variant == gate_calibration.RIGHT, "ok", "wrong")
    assert frame[frame.status != expected].to_dict("records") == []
