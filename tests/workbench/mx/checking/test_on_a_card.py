"""`check(target=)` on what a real card's libraries and our Triton kernel write."""

from dataclasses import replace

import pytest
import torch

from tests.short_sums import BLOCKS, DATA, operands
from workbench import mx
from workbench.triton_support.targets import TARGETS

pytestmark = pytest.mark.needs_gpu
E4M3 = torch.float8_e4m3fn


@pytest.fixture
def target():
    name = "sm_{}{}".format(*torch.cuda.get_device_capability())
    if torch.version.hip or name not in TARGETS or "fp8" not in TARGETS[name].adders:
        pytest.skip("needs an NVIDIA card with fp8")
    return name


def by_cublas(a, b, is_fast, dtype=torch.float32):
    a, b = a.to("cuda"), b.to("cuda")
    scales = a.scales, b.scales.T
    if a.block == (1, 128):  # cuBLAS wants this table by columns.
        scales = a.scales.T.contiguous().T, b.scales.T
    left, right = a.data.view(E4M3), b.data.view(E4M3).T
    return torch._scaled_mm(left, right, *scales, out_dtype=dtype, use_fast_accum=is_fast)


def by_triton(a, b, depth=128):
    from workbench.kernels.gpu.served_gemm import launch_tile_scaled

    parts = a.data.view(E4M3), a.scales, b.data.view(E4M3), b.scales
    return launch_tile_scaled([each.cuda() for each in parts], depth)


def by_int_mm(a, b):
    a, b = a.to("cuda"), b.to("cuda")
    return torch._int_mm(a.data.view(torch.int8), b.data.view(torch.int8).T) * a.scales * b.scales.T


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("is_fast", [False, True])
@pytest.mark.parametrize("blocks", BLOCKS)
def test_cublas(target, blocks, is_fast, data):
    if blocks == "tile" and (is_fast or target != "sm_90"):
        pytest.skip("cuBLAS has scales by tile only on sm_90, and only with promotion")
    a, b = operands(data, blocks, 128, 256, 2048)
    output = by_cublas(a, b, is_fast, torch.bfloat16 if blocks == "row" else torch.float32)
    report = mx.check(output, a, b, target=target)
    assert report.ok, report


@pytest.mark.parametrize("data", DATA)
def test_our_triton_kernel(target, data):
    a, b = operands(data, "tile", 100, 200, 1088)
    report = mx.check(by_triton(a, b), a, b, target=target)
    assert report.ok, report


def test_revealing_operands_are_added_exactly_and_show_mistakes(target):
    a, b = mx.revealing_operands(128, 512, 512, format="fp8_e4m3", target=target)
    assert mx.check(by_triton(a, b), a, b, target=target).error == 0
    assert mx.check(by_triton(a, b, 256), a, b, target=target).cause == "k_tile_scale"
    transposed = replace(b, scales=b.scales.T.contiguous())
    assert mx.check(by_triton(a, transposed), a, b, target=target).cause == "scale_layout"


@pytest.mark.parametrize("data", DATA)
def test_int8(target, data):
    a, b = operands(data, "row", 128, 256, 2048, "int8")
    report = mx.check(by_int_mm(a, b), a, b, target=target)
    assert report.ok, report
