"""The emulator beside a real card, on the same kernels and inputs.

Each case runs against torch too, so that a failure on a card is the emulator's and not the test's.
"""

from contextlib import nullcontext
from functools import partial

import pytest
import torch

import workbench as wb
from tests.softmax_cases import gradient_of
from tests.tiles import apply
from workbench.benchmarks import emulator as emulator_speed
from workbench.codegen.inspection import device_target
from workbench.kernels.gpu import textbook


def tile(expression, like=lambda x: x):
    return lambda *tensors: apply(expression, *tensors, like=like(tensors[0]))


def normal(count, *shape):
    return lambda: torch.randn(count, *shape).unbind()


def integers():
    return torch.randint(-1000, 1000, (4, 64), dtype=torch.int32), torch.randint(1, 30, (4, 64))


def textbook_case(name, size):
    inputs = partial(emulator_speed.inputs, name, size)
    return getattr(textbook, name), inputs, emulator_speed.WORKLOADS[name].reference


def softmax_gradient(x, g):
    y = x.softmax(-1)
    return y * (g - (g * y).sum(-1, keepdim=True))


ROWS = normal(1, 4, 256)
CASES = {  # the launcher, its inputs, and the same in torch
    "add": textbook_case("add", 300),
    "softmax": textbook_case("softmax", 300),
    "matmul": textbook_case("matmul", 1),
    "attention": textbook_case("attention", 1),
    "split softmax": (wb.softmax, normal(1, 3, 50257), lambda x: x.softmax(-1)),
    "backward": (lambda x, g: gradient_of(x, g)[1], normal(2, 3, 2001), softmax_gradient),
    "rms norm": (
        tile("x * tl.rsqrt(tl.sum(x * x) / 256)"),
        ROWS,
        lambda x: x * x.square().mean(-1, keepdim=True).rsqrt(),
    ),
    "gelu": (tile("x * (1 + tl.erf(x * 0.70710678)) / 2"), ROWS, torch.nn.functional.gelu),
    "libdevice": (tile("libdevice.tanh(libdevice.expm1(x))"), ROWS, lambda x: x.expm1().tanh()),
    "scan": (tile("tl.cumsum(x * x, 0)"), ROWS, lambda x: x.square().cumsum(-1)),
    "sort": (tile("tl.sort(x)"), ROWS, lambda x: x.sort().values),
    "argmax": (tile("tl.argmax(x, 0)", lambda x: x[:, 0].long()), ROWS, lambda x: x.argmax(-1)),
    "casts": (tile("x.to(tl.bfloat16)"), ROWS, lambda x: x.bfloat16().float()),
    "division": (
        tile("x // y * 100 + x % y"),
        integers,
        lambda x, y: x.div(y, rounding_mode="trunc") * 100 + x.fmod(y),
    ),
}


def run(function, tensors, target):
    """In the emulator, or with no target on the card."""
    with wb.emulate(target, waive="tf32") if target else nullcontext() as gpu:
        result = function(*(x.cuda() for x in tensors)).cpu()
    assert not (gpu and gpu.findings)
    return result


def assert_within_rounding(found, expected):
    rounding = 8 * torch.finfo(found.dtype).eps if found.is_floating_point() else 0
    atol = rounding * expected.double().abs().max().item()
    torch.testing.assert_close(found.double(), expected.double(), rtol=0, atol=atol)


@pytest.mark.parametrize("name", CASES)
def test_against_torch(name):
    function, inputs, reference = CASES[name]
    tensors = inputs()
    if name == "matmul":  # A card rounds each of its 1,024 sums in turn. These are all exact.
        tensors = [x.mul(16).round() / 16 for x in tensors]
    exact = reference(*(x.double() if x.is_floating_point() else x for x in tensors))
    assert_within_rounding(run(function, tensors, "sm_90"), exact)


@pytest.mark.needs_gpu
@pytest.mark.parametrize("name", CASES)
def test_against_the_card(name):
    function, inputs, _ = CASES[name]
    tensors = inputs()
    emulated = run(function, tensors, device_target("cuda"))
    assert_within_rounding(emulated, run(function, tensors, None))


def assert_same_bits(expression, tensors, like):
    product = partial(apply, expression, like=like)
    emulated, real = run(product, tensors, device_target("cuda")), run(product, tensors, None)
    assert torch.equal(emulated.view(torch.int32), real.view(torch.int32))


def spread_out(*shape):
    return torch.randn(shape) * 2.0 ** torch.randint(-6, 3, shape)


@pytest.mark.needs_gpu
@pytest.mark.parametrize(  # Two for `mma.sync`, and two that Hopper gives to `wgmma`.
    "shape", [(16, 16, 32), (64, 8, 64), (64, 64, 32), (64, 64, 128)], ids=str
)
@pytest.mark.parametrize(
    ("dtype", "operand"),
    [
        *(
            (name, "{}")
            for name in ("float16", "bfloat16", "float32", "float8_e4m3fn", "float8_e5m2")
        ),
        ("float8_e5m2", "{}.to(tl.float16)"),
        ("float16", "{}.to(tl.float32)"),
    ],
)
def test_dot_bit_for_bit(dtype, operand, shape):
    if torch.version.hip or ("e4m3" in dtype and torch.cuda.get_device_capability() < (8, 9)):
        pytest.skip("the model is of NVIDIA's tensor cores, for the types that they have")
    (rows, columns, depth), dtype = shape, getattr(torch, dtype)
    a, b = spread_out(8, rows, depth).to(dtype), spread_out(8, depth, columns).to(dtype)
    c = torch.randn(8, rows, columns)
    c[:4] = 0
    assert_same_bits(f"tl.dot({operand.format('x')}, {operand.format('y')}, z)", (a, b, c), c)


@pytest.mark.needs_gpu
@pytest.mark.parametrize("bins", [1, 8, 32, 512])
def test_a_histogram_of_values_past_its_bins(bins):
    x = torch.randint(-600, 600, (3, 256), dtype=torch.int32)
    assert_same_bits(f"tl.histogram(x, {bins})", (x,), torch.zeros(3, bins))


@pytest.mark.needs_gpu
@pytest.mark.parametrize(("rows", "depth"), [(16, 32), (32, 128), (128, 128)])
def test_dot_scaled_bit_for_bit(rows, depth):
    if torch.version.hip:
        pytest.skip("the model is of NVIDIA's tensor cores")
    a = spread_out(8, rows, depth).bfloat16()
    b = torch.randint(0, 256, (8, depth // 2, rows), dtype=torch.uint8)
    scales = torch.randint(120, 130, (8, rows, depth // 32), dtype=torch.uint8)
    scales[0] = 0
    expression = "tl.dot_scaled(x, None, 'bf16', y, z, 'e2m1')"
    assert_same_bits(expression, (a, b, scales), torch.zeros(8, rows, rows))


@pytest.mark.needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_what_a_product_keeps_of_one_factor(dtype):
    """Nothing is added, so this holds on AMD too: TF32's and xf32's cut, and subnormals."""
    a = (spread_out(8, 32, 32) * 2**-10).abs().to(dtype)
    identity = torch.eye(32).repeat(8, 1, 1).to(dtype)
    assert_same_bits("tl.dot(x, y)", (a, identity), a.float())
