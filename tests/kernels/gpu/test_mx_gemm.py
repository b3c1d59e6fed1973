"""The Triton MXFP4 GEMM: on a GPU if there is one, and else in the emulator."""

import pytest
import torch

import workbench as wb
from workbench.codegen.inspection import device_target
from workbench.mx import gpu_gemm
from workbench.triton_support.targets import FP4_TARGETS

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.gpu

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def operand(rows, k, scales=(120, 134), device=DEVICE):
    data = torch.randint(256, (rows, k // 2), dtype=torch.uint8)
    bytes_ = torch.randint(*scales, (rows, k // 32), dtype=torch.uint8)
    return wb.mx.MXTensor(data.to(device), bytes_.to(device))


@pytest.mark.parametrize(
    ("m", "n", "k", "out_dtype"),
    [
        (1, 1, 32, torch.float32),
        (130, 257, 96, torch.float32),  # ragged everywhere, and half a step along K
        (1100, 130, 32, torch.float32),  # more rows of tiles than one group that shares L2
        (5, 7, 512, torch.bfloat16),
        (5, 7, 64, torch.float16),
    ],
)
def test_check_accepts_it(m, n, k, out_dtype):
    a, b = operand(m, k, (118, 128)), operand(n, k, (118, 128))
    output = gpu_gemm(a, b, out_dtype=out_dtype)
    assert (output.shape, output.dtype) == ((m, n), out_dtype)
    accumulator = torch.float32 if DEVICE == "cpu" else 24  # Tensor cores may truncate.
    report = wb.mx.check(output, a, b, accumulator=accumulator)
    assert report.ok, report


def test_operands_that_reveal_the_usual_mistakes():
    a, b = (each.to(DEVICE) for each in wb.mx.revealing_operands(40, 24, 288))
    assert torch.equal(gpu_gemm(a, b), wb.mx.gemm(a, b))


@pytest.mark.skipif(device_target(DEVICE) == "gfx90a", reason="its matrix units flush subnormals")
def test_every_code_at_the_ends_of_the_scales():
    # One element a row of A, so that each output is a single exact product.
    data = torch.zeros(16, 16, dtype=torch.uint8)
    data[:8, 0], data[8:, 0] = torch.arange(8), torch.arange(8, 16) << 4
    for a_byte, b_byte in [(0, 254), (1, 200), (254, 0), (253, 100), (127, 127), (64, 64)]:
        a = wb.mx.MXTensor(data.to(DEVICE), torch.full((16, 1), a_byte, device=DEVICE).byte())
        b = operand(9, 32, (b_byte, b_byte + 1))
        assert torch.equal(gpu_gemm(a, b), wb.mx.gemm(a, b))


def test_byte_255_makes_nan_of_just_its_outputs():
    a, b = operand(4, 64), operand(3, 64)
    a.scales[2, 1] = 255
    assert gpu_gemm(a, b).isnan().tolist() == [[row == 2] * 3 for row in range(4)]


def test_strided_and_empty_operands():
    a, b = operand(8, 64, (126, 128)), operand(3, 64, (126, 128))
    assert torch.equal(gpu_gemm(a[::2], b), wb.mx.gemm(a, b)[::2])
    assert gpu_gemm(a[:0], b).shape == (0, 3)


@pytest.mark.parametrize("target", FP4_TARGETS)
def test_the_native_path_in_the_emulator(target):
    a, b = operand(130, 288, device="cpu"), operand(9, 288, device="cpu")
    with wb.emulate(target) as gpu:
        output = gpu_gemm(a.to("cuda"), b.to("cuda")).cpu()
    assert not gpu.findings
    assert gpu.launches.flops_fp4.item() > 0
    assert wb.mx.check(output, a, b).ok


@pytest.mark.parametrize(
    ("target", "instruction", "fp4"),
    [
        ("sm_100", "kind::mxf4", "native"),
        ("sm_120", "kind::mxf4", "native"),
        ("gfx950", "v_mfma_scale_f32", "native"),
        ("sm_90", "bf16", None),
        ("gfx942", "bf16", None),
    ],
)
def test_compiled_code(target, instruction, fp4):
    a, b = operand(100, 512, device="cpu"), operand(304, 512, device="cpu")
    (code,) = wb.inspect(gpu_gemm, a, b, target=target)
    assert code.matrix_ops
    assert all(instruction in name for name in code.matrix_ops)
    assert (code.fp4, code.warnings) == (fp4, ())
    assert code.layouts


@pytest.mark.parametrize("target", ["sm_90", *FP4_TARGETS])
def test_sizes_of_one_compile(target):
    """The compiler turns an argument of 1 into a constant."""
    a = operand(1, 32, device="cpu")
    assert wb.inspect(gpu_gemm, a, a, target=target)[0].matrix_ops


def test_refusals():
    a = operand(4, 64)
    for b, error, message in [
        (torch.ones(4, 64), TypeError, "b is a Tensor"),
        (operand(4, 32), ValueError, "K = 64 and b has K = 32"),
        (wb.mx.quantize(torch.ones(4, 64), block=16), ValueError, "block = 16"),
        (wb.mx.quantize(torch.ones(2, 4, 64)), ValueError, "one matrix"),
        (wb.mx.MXTensor(a.data, None), ValueError, "no scales"),
    ]:
        with pytest.raises(error, match=message):
            gpu_gemm(a, b)
    with pytest.raises(ValueError, match="out_dtype"):
        gpu_gemm(a, a, out_dtype=torch.float64)
