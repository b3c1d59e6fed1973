"""`wb.mx.gemm` around the sum: epilogue, batches, memory and refusals."""

import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch.profiler import profile

import workbench as wb
from tests.mx_oracle import FORMATS, assert_same_bits, exact_gemm, random_operand, rounded
from workbench.kernels.cpu.runtime import scratch

M, N, K = 5, 7, 64
each_method = pytest.mark.parametrize("method", ["fast", "slow"])


def doubles(*shape):
    return torch.randn(shape, dtype=torch.float64)


@each_method
@pytest.mark.parametrize("dtype", FORMATS, ids=str)
@pytest.mark.parametrize("along", [(), (N,), (M, 1)])
def test_the_epilogue_runs_left_to_right_in_f64(method, dtype, along):
    a, b = random_operand((M, K), 90, 128), random_operand((N, K), 90, 128)
    alpha, bias, c = doubles(*along), doubles(*along), torch.randn(M, N)
    rows, cols = (doubles(M), doubles(N)) if along else (doubles(), doubles())
    options = {"alpha": alpha, "bias": bias, "c": c, "row_scale": rows, "col_scale": cols}
    result = wb.mx.gemm(
        a, b, beta=0.3, activation="relu", out_dtype=dtype, method=method, **options
    )

    factor = alpha.numpy() * rows.numpy().reshape(-1, 1) * cols.numpy()
    exact = factor * exact_gemm(a, b).numpy() + 0.3 * c.double().numpy() + bias.numpy()
    table = [[rounded(Fraction(max(value, 0.0)), dtype) for value in row] for row in exact.tolist()]
    assert_same_bits(result, torch.tensor(table, dtype=torch.float64).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_epilogues_result_is_not_rounded_through_f32(dtype):
    zero, eps = wb.mx.quantize(torch.zeros(1, 32)), torch.finfo(dtype).eps
    assert wb.mx.gemm(zero, zero, bias=1 + eps / 2 + 2**-40, out_dtype=dtype) == 1 + eps


@each_method
def test_what_a_zero_factor_scales_is_not_read_and_relu_keeps_nan(method):
    a, b, c = random_operand((M, K)), random_operand((N, K)), torch.randn(M, N)
    unspoiled = wb.mx.gemm(a, b, c=c * torch.nan, method=method)
    assert_same_bits(unspoiled, exact_gemm(a, b, torch.float32))
    a.scales[0] = 255
    assert_same_bits(wb.mx.gemm(a, b, alpha=0, beta=1, c=c, method=method), c)
    assert wb.mx.gemm(a, b, activation="relu", method=method)[0].isnan().all()


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_nan_has_the_same_bits_by_both_methods(dtype):
    a, b = random_operand((M, K)), random_operand((40, K))
    a.scales[0] = b.scales[3] = 255
    fast, slow = (wb.mx.gemm(a, b, out_dtype=dtype, method=name) for name in ("fast", "slow"))
    assert torch.equal(fast.view(torch.uint8), slow.view(torch.uint8))


@each_method
def test_batches_broadcast_with_their_own_scales_and_bias(method):
    a, b, bias = random_operand((2, 1, M, K)), random_operand((3, N, K)), doubles(3, 1, N)
    plain = wb.mx.gemm(a, b, out_dtype=torch.float64, method=method)
    biased = wb.mx.gemm(a, b, bias=bias, out_dtype=torch.float64, method=method)
    for i, j in np.ndindex(2, 3):
        assert_same_bits(plain[i, j], exact_gemm(a[i, 0], b[j]))
    assert_same_bits(biased, plain + bias)


@pytest.mark.parametrize("m", [1, M])
def test_a_remembered_call_reads_the_operands_that_it_is_given(m):
    first = random_operand((m, 128)), random_operand((N, 128))
    others = [
        (random_operand((m, 128)), random_operand((N, 128))),
        (random_operand((m, 128), block=64), random_operand((N, 128))),
        (random_operand((m, 128)), random_operand((2 * N, 128))[::2]),
    ]
    kept = wb.mx.gemm(*first)
    for a, b in 2 * others:
        for dtype in FORMATS:
            assert_same_bits(wb.mx.gemm(a, b, out_dtype=dtype), exact_gemm(a, b, dtype))
    assert_same_bits(kept, exact_gemm(*first, torch.float32))


@each_method
def test_strided_operands(method):
    a, b = random_operand((2 * M, K))[::2], random_operand((N, 2, K))[:, 1]
    assert_same_bits(wb.mx.gemm(a, b, method=method), exact_gemm(a, b, torch.float32))


@each_method
@pytest.mark.parametrize(("m", "n", "k"), [(0, 3, 32), (3, 0, 32), (2, 3, 0)])
def test_empty_sizes(method, m, n, k):
    a, b = random_operand((m, k)), random_operand((n, k))
    assert torch.equal(wb.mx.gemm(a, b, method=method), torch.zeros(m, n))
    assert torch.equal(wb.mx.gemm(a, b, bias=2, method=method), torch.full((m, n), 2.0))


@pytest.mark.parametrize(
    ("m", "n", "k", "block", "options"),
    [
        (4096, 16, 4096, 32, {}),
        (1, 4096, 4096, 32, {}),
        (1, 1, 1 << 23, 32, {}),
        (4096, 16, 4096, 2, {}),
        (2048, 2048, 32, 32, {"alpha": 2, "bias": 1}),
    ],
)
def test_working_memory(m, n, k, block, options, monkeypatch):
    a, b = (random_operand((rows, k), 127, 129, block) for rows in (m, n))
    wb.mx.gemm(a, b, **options)  # Compiling is not counted.
    monkeypatch.setattr(scratch._kept, "scratch", (-1, None, 0), raising=False)
    with profile(profile_memory=True) as profiler:
        tracemalloc.start()  # Scratch is NumPy's.
        out = wb.mx.gemm(a, b, **options)
        scratch_peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    events = profiler.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    peak = np.cumsum([nbytes for _, nbytes in changes]).max() + scratch_peak
    assert 0 < peak - out.nbytes <= 3 * (m + n) * k + torch.get_num_threads() * (4 << 20)


@pytest.mark.needs_gpu
def test_the_result_returns_to_the_operands_device():
    a, b = random_operand((M, K)), random_operand((N, K))
    result = wb.mx.gemm(a.to("cuda"), b.to("cuda"), bias=torch.zeros(N, device="cuda"))
    assert result.is_cuda
    assert_same_bits(result.cpu(), exact_gemm(a, b).float())


A, B = random_operand((M, K)), random_operand((N, K))
LONG = wb.mx.MXTensor(torch.zeros(1, 1, dtype=torch.uint8).expand(1, 1 << 30), None)


@pytest.mark.parametrize(
    ("a", "b", "options", "error", "message"),
    [
        (A, torch.ones(N, K), {}, TypeError, r"quantize\(b\)"),
        (A[0], B, {}, ValueError, "pass a matrix"),
        (A, random_operand((N, 32)), {}, ValueError, "K = 64 and b has K = 32"),
        (A, wb.mx.MXTensor(B.data, None), {}, ValueError, "only a has scales"),
        (LONG, LONG, {}, ValueError, "limit of 2"),
        (A, B.to("meta"), {}, ValueError, "b on meta"),
        (random_operand((2, M, K)), random_operand((3, N, K)), {}, ValueError, "do not broadcast"),
        (A, B, {"beta": 1}, ValueError, "pass c"),
        (A, B, {"beta": doubles(2), "c": 1}, ValueError, "one number"),
        (A, B, {"bias": doubles(M)}, ValueError, r"shape \(M, 1\)"),
        (A, B, {"alpha": "2"}, TypeError, "alpha is a str"),
        (A, B, {"row_scale": doubles(N)}, ValueError, "length M = 5"),
        (A, B, {"col_scale": doubles(M)}, ValueError, "length N = 7"),
        (A, B, {"activation": "gelu"}, ValueError, "'gelu'"),
        (A, B, {"out_dtype": torch.int32}, TypeError, "out_dtype"),
        (A, B, {"method": "blas"}, ValueError, "'blas'"),
    ],
)
def test_refusals(a, b, options, error, message):
    with pytest.raises(error, match=message):
        wb.mx.gemm(a, b, **options)
