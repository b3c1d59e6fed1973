"""The compiled conversions and products, against NumPy, ml_dtypes and exact arithmetic."""

import numpy as np
import pytest
import torch

from tests import arithmetic_oracle
from tests.tiles import apply
from workbench.emulator.ir.floats import decode, encode
from workbench.emulator.ir.values import DTYPES, NARROW, as_bits
from workbench.emulator.native import tensor_core
from workbench.emulator.operations.arithmetic import exp2
from workbench.emulator.operations.tensor_cores import Factor, product
from workbench.formats.tensor_cores import AMPERE, BLACKWELL, HOPPER, LOVELACE

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
UNITS = [(AMPERE, "f16"), (HOPPER, "f16"), (HOPPER, "bf16"), (AMPERE, "f32"), (HOPPER, "f32")]
UNITS += [(LOVELACE, "f8E4M3FN"), (HOPPER, "f8E5M2"), (BLACKWELL, "f8E4M3FN")]


def floats_near_every_tie():
    """Every upper half of an f32, with the lower halves around which a narrow float rounds."""
    lower = np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], "u4")
    return (np.arange(1 << 16, dtype="u4")[:, None] << 16 | lower).view(np.float32)


@pytest.mark.parametrize("element", NARROW)
def test_conversions(element):
    format, x = NARROW[element], floats_near_every_tie()
    held = np.clip(x, -format.largest, format.largest) if format.bits == 8 else x
    for view in (np.asarray, np.transpose, lambda x: x[::3, 1::2]):
        expected = as_bits(view(held).astype(format.dtype))
        np.testing.assert_array_equal(encode(view(x), element), expected)
    codes = np.arange(1 << format.bits).astype(DTYPES[element]).reshape(2, 16, -1)
    for view in (codes, codes.mT, codes[:, ::2]):
        found, expected = decode(view, element), view.view(format.dtype).astype(np.float32)
        np.testing.assert_array_equal(found, expected)
        np.testing.assert_array_equal(np.signbit(found), np.signbit(expected))


def test_powers_of_two_have_the_bits_of_numpys():
    rng = np.random.default_rng(0)
    x = np.append(floats_near_every_tie(), rng.uniform(-155, 130, 10**6).astype(np.float32))
    np.testing.assert_array_equal(as_bits(exp2(x)), as_bits(np.exp2(x)))


def operands(rng, shape, element):
    """Usual values, or else tiny, huge, sparse, all alike or not finite."""
    x = rng.standard_normal(shape) * 2.0 ** rng.choice([0, 0, 0, -12, -52, -130, 50, 62])
    x *= 2.0 ** rng.integers(0, rng.choice([1, 4, 30]), shape)
    x = np.full(shape, rng.choice([1.999, -1.999])) if rng.random() < 0.2 else x
    x *= rng.random(shape) < rng.choice([1, 1, 0.1, 0])
    x.flat[0] = rng.choice([np.inf, np.nan]) if rng.random() < 0.05 else x.flat[0]
    if element in NARROW:
        return decode(encode(x.astype(np.float32), element), element)
    return (as_bits(x.astype(np.float32)) & (-1 << 13 if element else -1)).view(np.float32)


@pytest.mark.parametrize(("adders", "element"), UNITS)
def test_the_tensor_cores_usual_case_has_the_bits_of_the_general_one(adders, element, monkeypatch):
    unit = "tf32" if element == "f32" else "fp8" if NARROW[element].bits == 8 else "f16"
    rng, general, redone = np.random.default_rng(0), tensor_core.multiply_add, []
    monkeypatch.setattr(tensor_core, "multiply_add", lambda *x: redone.append(1) or general(*x))
    for _ in range(300):
        rows, columns, depth = (rng.choice(sizes) for sizes in ([1, 4], [8, 32], [8, 16, 64]))
        a = operands(rng, (rng.choice([1, 2]), rows, depth), element)
        b = operands(rng, (rng.choice([1, 2]), columns, depth), element).mT
        c = operands(rng, (1, rows, columns) if rng.random() < 0.8 else (2, 1, 1), None)
        found, expected = (
            product(*(Factor.of(x.astype(kind), element) for x in (a, b)), c, adders[unit])
            for kind in (np.float32, np.float64)
        )
        np.testing.assert_array_equal(as_bits(found), as_bits(expected))
    assert len(redone) == 600 if adders is BLACKWELL else 300 < len(redone) < 550


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(16, 16), (2, 8)])
def test_an_ieee_product_is_a_chain_of_fused_multiply_adds(any_gpu, dtype, shape):
    rng = np.random.default_rng(0)
    sizes = (shape[0], 16), (16, shape[1]), shape
    a, b, c = (rng.standard_normal((2, *size)).astype(dtype) for size in sizes)
    tensors = [torch.from_numpy(x) for x in (a, b, c)]
    expression = "tl.dot(x, y, z, input_precision='ieee', out_dtype=z.dtype)"
    found = apply(expression, *tensors, like=tensors[2])
    for k in range(16):
        factors = (np.broadcast_to(x, c.shape).ravel() for x in (a[..., k, None], b[:, None, k]))
        c = np.reshape(arithmetic_oracle.fma(*factors, c.ravel(), dtype), c.shape).astype(dtype)
    np.testing.assert_array_equal(found.numpy(), c)
