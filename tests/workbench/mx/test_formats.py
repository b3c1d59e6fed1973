"""The API around the other formats: tensor scales, groups, torchao's tensors and refusals."""

import io
import pickle
import tracemalloc
from dataclasses import asdict, replace
from itertools import pairwise

import numpy as np
import pytest
import torch

import workbench as wb
from tests.block_oracle import BLOCK_FORMATS, any_finite, exact_sums, quantized, rounded_table
from tests.mx_oracle import assert_same_bits
from workbench import mx
from workbench.kernels.cpu.runtime import scratch

N, K = 7, 64
ENDS = [0, 3, 3, 4, 13, 13]
each_method = pytest.mark.parametrize("method", ["fast", "slow"])


def sums_of(a, b):
    return rounded_table(exact_sums(a, b), torch.float64)


def nvfp4(*shape, **options):
    return mx.quantize(torch.randn(shape), format="nvfp4", **options)


@pytest.mark.parametrize("format", BLOCK_FORMATS)
def test_a_tensor_keeps_its_format(format):
    a = mx.quantize(torch.randn(2, 3, K), format=format)
    assert (a.format.name, a.block, a.shape) == (format, BLOCK_FORMATS[format][2], (2, 3, K))
    assert (a.tensor_scale is None) == (format != "nvfp4")
    assert_same_bits(pickle.loads(pickle.dumps(a))[1, 1:].dequantize(), a.dequantize()[1, 1:])
    meta = mx.quantize(torch.empty(2, 3, K, device="meta"), format=format)
    assert repr(meta) == repr(a.to("meta"))
    assert meta.nbytes == a.nbytes


def test_torchs_own_dtypes_are_taken_without_a_copy():
    a, b = nvfp4(2, K), mx.quantize(torch.randn(2, K), format="mxfp8_e5m2")
    typed = mx.MXTensor(a.data, a.scales.view(torch.float8_e4m3fn), format="nvfp4", tensor_scale=2)
    assert (typed.scales.data_ptr(), typed.tensor_scale.item()) == (a.scales.data_ptr(), 2)
    typed = mx.MXTensor(b.data.view(torch.float8_e5m2), b.scales, format="mxfp8_e5m2")
    assert typed.data.data_ptr() == b.data.data_ptr()


def test_each_matrix_may_have_its_own_tensor_scale():
    x, gains = torch.randn(3, 4, K), torch.tensor([1e-3, 2e-3, 5e-3])
    whole = mx.quantize(x, format="nvfp4", tensor_scale=gains)
    for index, gain in enumerate(gains):
        alone = mx.quantize(x[index], format="nvfp4", tensor_scale=gain)
        assert_same_bits(whole.dequantize()[index], alone.dequantize())
    for index in (1, (1, 2), slice(1, None), (slice(None), [0, 3]), None, (2, slice(0))):
        assert_same_bits(whole[index].dequantize(), whole.dequantize()[index])
    with pytest.raises(IndexError, match="different tensor scales"):
        whole[:, 0]


@each_method
def test_tensor_scales_are_the_epilogues_last_factor(method):
    a, b = nvfp4(5, K), nvfp4(2, N, K, tensor_scale=np.array([0.003, 0.002]))
    result = mx.gemm(a, b, alpha=0.3, bias=1.5, out_dtype=torch.float64, method=method)
    for index in range(2):
        gains = a.tensor_scale.item() * b.tensor_scale[index].item()
        assert_same_bits(result[index], 0.3 * gains * sums_of(a, b[index]) + 1.5)
    a.scales[0, 0] = 0x7F
    assert mx.gemm(replace(a, tensor_scale=0.0), b, method=method)[0, 0].isnan().all()


@each_method
@pytest.mark.parametrize(
    "kinds", [(torch.bfloat16, "mxfp4"), ("mxfp4",) * 2, ("nvfp4",) * 2], ids=str
)
def test_each_group_has_its_own_weights(method, kinds):
    a, b = any_finite(kinds[0], (13, K)), any_finite(kinds[1], (len(ENDS), N, K))
    parts = [sums_of(a[i:j], b[g]) for g, (i, j) in enumerate(pairwise([0, *ENDS])) if i < j]
    for offsets in (ENDS, torch.tensor(ENDS).int(), np.array(ENDS)):
        result = mx.gemm(a, b, offsets=offsets, out_dtype=torch.float64, method=method)
        assert_same_bits(result, torch.cat(parts))


@each_method
def test_each_group_may_have_its_own_bias_and_tensor_scale(method):
    a, b = nvfp4(13, K), nvfp4(len(ENDS), N, K, tensor_scale=torch.rand(len(ENDS)) + 0.1)
    bias, rows = torch.randn(len(ENDS), 1, N), torch.randn(13)
    parts = [
        mx.gemm(a[i:j], b[g], bias=bias[g], row_scale=rows[i:j])
        for g, (i, j) in enumerate(pairwise([0, *ENDS]))
    ]
    result = mx.gemm(a, b, offsets=ENDS, bias=bias, row_scale=rows, method=method)
    assert_same_bits(result, torch.cat(parts))
    assert mx.gemm(a[:0], b, offsets=[0] * len(ENDS), bias=bias, method=method).shape == (0, N)


@each_method
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_plain_operands_may_have_any_strides(method, dtype):
    a, b = any_finite(dtype, (K, 10), 8).T[::2], any_finite("mxfp6_e3m2", (N, K), 8)
    assert_same_bits(mx.gemm(a, b, out_dtype=torch.float64, method=method), sums_of(a, b))
    column = any_finite(dtype, (1, 5), 8).T
    result = mx.gemm(column, column[:1], out_dtype=torch.float64, method=method)
    assert_same_bits(result, sums_of(column, column[:1]))


@pytest.mark.parametrize("swizzled", [False, True])
def test_torchaos_tensors_are_operands(swizzled):
    theirs = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    nv = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    x, a = torch.randn(130, 96), torch.randn(3, 96).bfloat16()
    gain = nv.per_tensor_amax_to_scale(x.abs().max())
    elements = {
        "mxfp4": torch.float4_e2m1fn_x2,
        "mxfp8_e5m2": torch.float8_e5m2,
        "mxfp6_e2m3": "fp6_e2m3",
    }
    tensors = {
        name: theirs.MXTensor.to_mx(x, element, is_swizzled_scales=swizzled)
        for name, element in elements.items()
    }
    tensors["nvfp4"] = nv.NVFP4Tensor.to_nvfp4(
        x, per_tensor_scale=gain, is_swizzled_scales=swizzled
    )
    for name, b in tensors.items():
        assert_same_bits(mx.gemm(a, b), mx.gemm(a, mx.quantize(x, format=name)))
        assert mx.check(a.float() @ b.dequantize(torch.float32).T, a, b)
        with pytest.raises(ValueError, match=r"without \.t\(\)"):
            mx.gemm(a, b.t())


@pytest.mark.parametrize(("m", "n", "k"), [(16, 1024, 1024), (512, 512, 512), (1, 1, 1 << 20)])
def test_working_memory(m, n, k, monkeypatch):
    a, b = any_finite(torch.bfloat16, (m, k), 30), quantized("mxfp8_e4m3", torch.randn(n, k))
    mx.gemm(a[:1], b[:1])  # Compiling is not counted.
    monkeypatch.setattr(scratch._kept, "scratch", (-1, None, 0), raising=False)
    with torch.profiler.profile(profile_memory=True) as profiler:
        tracemalloc.start()
        out = mx.gemm(a, b)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    events = profiler.profiler.kineto_results.events()
    peak += sum(max(event.nbytes(), 0) for event in events if event.name() == "[memory]")
    assert 0 < peak - out.nbytes <= torch.get_num_threads() * (1 << 20)


def test_an_experiment_takes_these_operands():
    results = wb.Experiment(
        "nvfp4",
        cases=[{"m": 16, "n": 16, "k": 64, "format": "nvfp4"}],
        inputs=mx.revealing_operands,
        variants={
            "right": lambda a, b: a.dequantize() @ b.dequantize().T,
            "wrong": lambda a, b: mx.gemm(a, replace(b, tensor_scale=None)),
        },
        check=mx.check,
    ).run(rounds=3, ceilings=False)
    assert results.frame.status.tolist() == ["ok", "wrong"]
    assert "tensor_scale_ignored" in results.frame.message[1]


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_a_tensor_survives_a_safe_load_and_asdict(format):
    tensor, file = mx.quantize(torch.randn(N, K), format=format), io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    with torch.serialization.safe_globals([mx.MXTensor]):
        loaded = torch.load(file, weights_only=True)
    for copy in (loaded, mx.MXTensor(**asdict(tensor))):
        assert copy.format is tensor.format
        assert torch.equal(copy.dequantize(), tensor.dequantize())


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"])
def test_numpy_float8_is_an_operand(name):
    a, b = torch.randn(3, K).to(getattr(torch, name)), nvfp4(N, K)
    array = a.float().numpy().astype(getattr(pytest.importorskip("ml_dtypes"), name))
    assert_same_bits(mx.gemm(array, b), mx.gemm(a, b))


def test_torchaos_tensors_elsewhere():
    theirs = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x = theirs.MXTensor.to_mx(torch.randn(N, K), torch.float4_e2m1fn_x2)
    assert mx.check(mx.gpu_gemm(x, x), x, x)
    with pytest.raises(TypeError, match=r"x\.dequantize"):
        mx.quantize(x)


X, A, GROUPS = torch.ones(2, K), torch.ones(13, K).bfloat16(), nvfp4(3, N, K)
FP8 = mx.quantize(X, format="mxfp8_e4m3")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mx.quantize(X, format="mxfp8"), ValueError, "use mxfp4, nvfp4, mxfp8_e4m3"),
        (lambda: mx.quantize(X, scale_rule="modelopt"), ValueError, "use floor, even"),
        (lambda: nvfp4(2, K, scale_rule="floor"), ValueError, "use torchao, modelopt"),
        (lambda: nvfp4(2, K, scale_rule="ceil"), ValueError, "is not for nvfp4"),
        (lambda: mx.quantize(X, "nvfp4"), TypeError, "with format="),
        (lambda: nvfp4(3, 2, K, tensor_scale=[1, 2]), ValueError, "one a matrix"),
        (lambda: mx.MXTensor(FP8.data.view(torch.int8), None), TypeError, r"view\(torch.uint8"),
        (lambda: mx.gemm(FP8, replace(GROUPS, scales=None)), ValueError, "byte 56 is 1"),
        (lambda: mx.gemm(A, A.T), ValueError, r"b\.mT"),
        (lambda: mx.quantize(X, tensor_scale=2), ValueError, "mxfp4 has none"),
        (lambda: nvfp4(2, K, tensor_scale=0), ValueError, "tensor_scale = 0 is not from"),
        (lambda: nvfp4(2, K, tensor_scale=torch.ones(2)), ValueError, "pass one number"),
        (lambda: nvfp4(2, 24), ValueError, "pad the last axis to 32"),
        (lambda: mx.MXTensor(FP8.data, FP8.scales), ValueError, "check format and block"),
        (lambda: mx.MXTensor(X.to(torch.float8_e4m3fn), None), TypeError, '"mxfp8_e4m3"'),
        (lambda: mx.MXTensor(FP8.data, X.to(torch.float8_e4m3fn)), TypeError, '"nvfp4"'),
        (lambda: mx.gemm(A, FP8.data), TypeError, "wrap packed codes"),
        (lambda: mx.gemm(A, [[1.0]]), TypeError, "b is a list"),
        (lambda: mx.gemm(A.to("meta"), A.to("meta")), ValueError, "no values"),
        (lambda: mx.gpu_gemm(FP8, FP8), ValueError, "takes mxfp4"),
        (lambda: mx.gemm(A, GROUPS[0], offsets=[13]), ValueError, r"\[G, N, K\]"),
        (lambda: mx.gemm(A, GROUPS, offsets=[0, 2, 5, 13]), ValueError, "without a leading 0"),
        (lambda: mx.gemm(A, GROUPS, offsets=[8, 2, 3]), ValueError, r"offsets\[1\] = 2.*cumsum"),
        (lambda: mx.gemm(A, GROUPS, offsets=[-1, 2, 13]), ValueError, r"offsets\[0\] = -1"),
        (lambda: mx.gemm(A, GROUPS, offsets=[1, 2, 14]), ValueError, "a has 13 rows"),
        (lambda: mx.gemm(A, GROUPS, offsets=[1, 2.0, 13]), TypeError, "not an integer"),
        (lambda: mx.gemm(A, GROUPS, offsets=13), TypeError, "no sequence"),
        (
            lambda: mx.gemm(A, GROUPS, offsets=[1, 2, 13], bias=torch.ones(3, N)),
            ValueError,
            r"\(3, 1, N\)",
        ),
        (lambda: mx.revealing_operands(4, 4, K, format=torch.float32), TypeError, "no plain"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
