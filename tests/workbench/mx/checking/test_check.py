"""The bound of `wb.mx.check`: every honest kernel passes, and little else."""

import functools
import math

import numpy as np
import pytest
import torch

import workbench as wb
from workbench import mx
from workbench.mx import MXTensor

OUTPUT_DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def operands(m, n, k, spread=0, top=0):
    def side(rows):
        exponents = top - torch.randint(0, spread + 1, (rows, k // 32, 1))
        return mx.quantize((torch.randn(rows, k // 32, 32) * exponents.exp2()).flatten(1))

    return side(m), side(n)


def terms_of(a, b):
    return (a.dequantize(torch.float64)[:, None] * b.dequantize(torch.float64)).numpy()


def added(terms, dtype=np.float32):
    with np.errstate(over="ignore", invalid="ignore"):
        return torch.from_numpy(terms.astype(dtype).cumsum(-1, dtype=dtype)[..., -1].copy())


def constant(code, scale_bytes):
    scales = torch.tensor([scale_bytes], dtype=torch.uint8)
    return MXTensor(torch.full((1, 16 * len(scale_bytes)), code * 17, dtype=torch.uint8), scales)


ORDERS = {
    "forward": added,
    "backward": lambda terms: added(terms[..., ::-1]),
    "one sign first": lambda terms: added(np.sort(terms)),
    "largest first": lambda terms: added(np.take_along_axis(terms, np.argsort(-abs(terms)), -1)),
    "pairwise": lambda terms: torch.from_numpy(terms.astype(np.float32).sum(-1)),
    "split K": lambda terms: added(added(terms.reshape(*terms.shape[:2], 8, -1)).numpy()),
}


@pytest.mark.parametrize("spread", [0, 4, 12, 40])
@pytest.mark.parametrize("order", ORDERS)
def test_any_float32_order_passes_in_any_output_dtype(order, spread):
    a, b = operands(9, 7, 4096, spread)
    output = ORDERS[order](terms_of(a, b))
    for dtype in OUTPUT_DTYPES:
        report = mx.check(output.to(dtype), a, b)
        assert (report.ok, report.cause, report.bad_share) == (True, None, 0), report
    assert spread < 12 or mx.check(output, a, b).error > 0, "float32 did round"


def test_the_bound_is_nearly_reached_by_the_worst_order():
    # 1024 first, and then terms of half its last place, each of which is lost.
    a, b = constant(2, [137] + [113] * 127), constant(2, [127] * 128)
    a.data[0, :16] = torch.tensor([2] + [0] * 15)
    report = mx.check(added(terms_of(a, b)), a, b)
    assert 0.98 < report.error <= 1


@pytest.mark.parametrize("dtype", OUTPUT_DTYPES)
def test_where_float32_is_exact_one_last_place_fails(dtype):
    a, b = operands(8, 8, 4096)
    output = mx.gemm(a, b, out_dtype=dtype)
    assert mx.check(output, a, b).error == 0
    exact = mx.gemm(a, b, out_dtype=torch.float64)[3, 5]
    away = math.inf if output[3, 5] >= exact else -math.inf
    output[3, 5] = output[3, 5].nextafter(torch.tensor(away, dtype=dtype))
    report = mx.check(output, a, b)
    assert (report.ok, report.cause, report.worst) == (False, "unknown", (3, 5))
    assert report.bad_share == 1 / 64
    assert (report.errors > 1).nonzero().tolist() == [[3, 5]]


@pytest.mark.parametrize("wrong", [32 - 2**-19, 32 + 2**-18])
def test_neither_neighbour_of_a_power_of_two_passes(wrong):
    ones = constant(2, [127])
    assert not mx.check(torch.tensor([[wrong]]), ones, ones)


@pytest.mark.parametrize("byte", [0, 40])
def test_all_zero_blocks_do_not_loosen_the_bound(byte):
    a, b = operands(8, 8, 4096)
    a.data[:, :16], a.scales[:, 0] = 0x88, byte
    assert mx.check(mx.gemm(a, b) * (1 + 2**-21), a, b).bad_share > 0.9


@pytest.mark.parametrize("spread", [0, 12])
@pytest.mark.parametrize("dtype", OUTPUT_DTYPES[:3])
def test_a_dropped_block_and_a_float16_accumulator_fail(dtype, spread):
    a, b = operands(24, 24, 4096, spread)
    terms = terms_of(a, b)
    assert not mx.check(added(terms, np.float16).to(dtype), a, b)
    terms[..., 2048:2080] = 0
    assert not mx.check(added(terms).to(dtype), a, b)


def test_a_stated_accumulator_is_allowed_its_own_error():
    a, b = mx.revealing_operands(8, 8, 256)
    output = added(terms_of(a, b), np.float16).float()
    assert not mx.check(output, a, b)
    assert mx.check(output, a, b, accumulator=torch.float16)

    a, b = operands(8, 8, 256, spread=12)
    assert not mx.check(added(terms_of(a, b)).double(), a, b, accumulator=torch.float64)


@pytest.mark.parametrize("cut", [np.trunc, np.floor])
def test_a_truncating_tensor_core_states_its_bits(cut):
    a, b = operands(16, 16, 1024, spread=3)
    total = np.zeros((16, 16, 1))
    for group in np.split(terms_of(a, b), 32, axis=-1):
        addends = np.concatenate((total, group), -1)
        place = np.exp2(np.frexp(abs(addends).max(-1, keepdims=True))[1] - 14.0)
        total = (cut(addends / place) * place).sum(-1, keepdims=True)
    output = total[..., 0].astype(np.float32)
    assert not mx.check(output, a, b)
    assert mx.check(output, a, b, accumulator=14)


@pytest.mark.parametrize("spread", [0, 12])
@pytest.mark.parametrize("dtype", OUTPUT_DTYPES[:2])
def test_an_epilogue_in_float32_passes_and_a_wrong_one_fails(dtype, spread):
    a, b = operands(20, 12, 512, spread)
    c, bias, rows, cols = torch.randn(20, 12), torch.randn(12), torch.randn(20), torch.randn(12)
    stated = {"alpha": 0.3, "beta": -1.7, "c": c, "bias": bias, "activation": "relu"}
    stated |= {"row_scale": rows, "col_scale": cols}
    scaled = added(terms_of(a, b)) * cols * 0.3 * rows[:, None]
    assert mx.check((bias + scaled - 1.7 * c).relu().to(dtype), a, b, **stated)
    assert not mx.check((scaled - 1.7 * c).relu().to(dtype), a, b, **stated)
    assert not mx.check((bias + scaled - 1.7 * c).to(dtype), a, b, **stated)


def test_a_bias_may_start_the_accumulator():
    (a, b), bias = operands(8, 8, 4096), torch.randn(8)
    first = np.broadcast_to(bias.numpy()[:, None], (8, 8, 1))
    assert mx.check(added(np.concatenate((first, terms_of(a, b)), -1)), a, b, bias=bias)


def test_nan_passes_exactly_where_a_scale_is_nan():
    a, b = operands(4, 4, 64)
    output = mx.gemm(a, b)
    a.scales[1, 0] = 255
    assert mx.check(output, a, b).bad_share == 0.25
    output[1] = math.nan
    assert mx.check(output, a, b)
    for wrong in (math.nan, math.inf):
        output[2, 2] = wrong
        report = mx.check(output, a, b)
        assert (report.ok, report.error, report.worst) == (False, math.inf, (2, 2))


def test_overflow_passes_only_where_the_output_or_the_accumulator_can_overflow():
    inf = torch.tensor([[math.inf]])
    large = constant(7, [131])
    assert mx.check(inf.half(), large, large)
    assert not mx.check(-inf.half(), large, large)
    assert not mx.check(inf, large, large)
    assert not mx.check(inf, constant(7, [254]), constant(2, [0])), "192, unless decoded first"

    a, b = constant(7, [250, 250]), constant(7, [127, 127])
    assert not mx.check(inf * 0, a, b)
    a.data[0, 16:] = 0xFF  # The halves cancel, but either overflows by itself.
    assert all(mx.check(output, a, b) for output in (inf, -inf, inf * 0, torch.zeros(1, 1)))


def test_terms_below_the_normal_range_may_be_flushed():
    a, b = operands(8, 8, 256, top=-70)
    assert mx.check(added(terms_of(a, b)), a, b)
    assert mx.check(torch.zeros(8, 8), a, b).cause == "inconclusive"
    assert mx.check(torch.full((8, 8), 1e-30), a, b).cause == "unknown"


def test_batches_broadcast_and_large_outputs_are_judged_to_their_end():
    a, b = mx.quantize(torch.randn(2, 1, 400, 32)), mx.quantize(torch.randn(2, 350, 32))
    output = a.dequantize() @ b.dequantize().mT
    assert mx.check(output.numpy(), a, b)
    output[1, 1, 399, 349] += 0.01
    assert mx.check(output, a, b).worst == (1, 1, 399, 349)


@pytest.mark.parametrize("shape", [(0, 3, 32), (3, 0, 32), (3, 3, 0)])
def test_empty_sizes(shape):
    a, b = mx.revealing_operands(*shape)
    assert mx.check(torch.zeros(shape[:2]), a, b).plot().get_title("left") == "Passed"
    assert mx.check(torch.ones(shape[:2]), a, b).ok == (0 in shape[:2])


def test_unscaled_operands_with_odd_k():
    a, b = (
        MXTensor(torch.randint(256, (9, 20), dtype=torch.uint8), None, shape=(9, 39)) for _ in "ab"
    )
    assert mx.check(a.dequantize() @ b.dequantize().T, a, b)
    short = a.dequantize()[:, :32] @ b.dequantize()[:, :32].T
    assert mx.check(short, a, b).cause == "k_tail_dropped"


def test_it_gates_an_experiment():
    results = wb.Experiment(
        "gate",
        cases=[{"m": 16, "n": 24, "k": 128}],
        inputs=mx.revealing_operands,
        variants={
            "right": functools.partial(mx.gemm, alpha=3),
            "doubled": functools.partial(mx.gemm, alpha=6),
        },
        check=functools.partial(mx.check, alpha=3),
    ).run(ceilings=False, rounds=3)
    right, doubled = results.frame.itertuples()
    assert (right.status, right.error, doubled.status) == ("ok", 0, "wrong")
    assert doubled.message.startswith("scale_bias")


def test_the_report_reads_as_text_and_as_a_map():
    a, b = mx.revealing_operands(600, 40, 32)
    output = mx.gemm(a, b)
    output[599, 7] = 1000
    report = mx.check(output, a, b)
    assert "1 of 24,000 elements" in str(report)
    assert "at [599, 7], is 1000" in repr(report)
    cells = report.plot().images[0].get_array()
    assert np.argwhere(cells > 1).tolist() == [[199, 7]], "one bad element survives shrinking"
    assert report._repr_png_()[0].startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("output", "keywords", "error", "text"),
    [
        (torch.zeros(4, 5), {}, ValueError, r"output has shape \(4, 5\).*\(4, 6\)"),
        (torch.zeros(4, 6).int(), {}, TypeError, "output's dtype is torch.int32"),
        (None, {}, TypeError, "output is a NoneType"),
        (torch.zeros(4, 6), {"accumulator": "f32"}, TypeError, "accumulator = 'f32'"),
        (torch.zeros(4, 6), {"accumulator": 64}, ValueError, "accumulator = 64"),
        (torch.zeros(4, 6), {"beta": 1}, ValueError, "pass c"),
    ],
)
def test_refusals(output, keywords, error, text):
    with pytest.raises(error, match=text):
        mx.check(output, *mx.revealing_operands(4, 6, 32), **keywords)


def test_a_pass_with_little_slack_has_no_doubt():
    a, b = operands(8, 8, 4096, spread=12)
    report = mx.check(added(terms_of(a, b)), a, b)
    assert 0 < report.error <= 1
    assert not report.doubts


def test_an_output_that_was_widened_gets_the_way_out():
    a, b = mx.revealing_operands(16, 16, 128)
    assert "unconverted" in mx.check(mx.gemm(a, b).bfloat16().float(), a, b).message
