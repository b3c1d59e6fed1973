"""`MXTensor` and `quantize` under float scales."""

import math
import pickle
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch

import workbench as wb
from tests.block_oracle import FLOAT_SCALED, any_finite, values_of
from tests.mx_oracle import FORMATS, assert_same_bits, rounded
from workbench import mx

E4M3 = torch.float8_e4m3fn
LARGEST = {"fp8_e4m3": 448, "fp8_e5m2": 57344, "fp8_e4m3fnuz": 240, "int8": 127}


@pytest.mark.parametrize(
    "block", [(1, 128), (128, 128), (1, -1), (-1, -1), (-1, 1), (3, 7)], ids=str
)
@pytest.mark.parametrize("format", FLOAT_SCALED)
def test_quantize_one_block_at_a_time(format, block):
    x = (torch.randn(2, 130, 10) if block == (3, 7) else torch.randn(1, 130, 200)) ** 3
    q = mx.quantize(x, block, format=format)
    height, width = (n if side == -1 else side for n, side in zip(x.shape[1:], block, strict=True))
    assert (q.block, q.shape, q.scales.dtype) == (block, x.shape, torch.float32)
    assert q.scales.shape == (len(x), math.ceil(130 / height), math.ceil(x.shape[2] / width))
    for at, row, col in np.ndindex(q.scales.shape):
        part = np.s_[at, row * height : (row + 1) * height, col * width : (col + 1) * width]
        values = x.numpy()[part]
        scale = abs(values).max() / np.float32(LARGEST[format])
        assert q.scales[at, row, col] == scale
        ratios = (values / scale).clip(-LARGEST[format], LARGEST[format])
        name = str(FLOAT_SCALED[format]).removeprefix("torch.")
        codes = (ratios.round() if format == "int8" else ratios).astype(
            getattr(ml_dtypes, name, name)
        )
        assert np.array_equal(q.data.numpy()[part], codes.view(np.uint8))


@pytest.mark.parametrize("format", FLOAT_SCALED)
def test_zero_tiny_huge_and_nan_blocks(format):
    x = torch.tensor(
        [[0, -0.0], [1e-44, 0], [3e-39, 1e-39], [3e38, -1], [math.inf, 1], [1, math.nan]]
    )
    values = mx.quantize(x, format=format).dequantize(torch.float64)
    assert values[4:].isnan().all()
    assert ((values - x).abs()[:4] <= x[:4].abs().amax(1, keepdim=True)).all()
    powers = mx.quantize(x[:4], scale_rule="ue8m0", format=format).scales
    assert (torch.frexp(powers)[0] == 0.5).all()
    assert (powers.double() * LARGEST[format] >= x[:4].abs()).all()


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
@pytest.mark.parametrize("format", FLOAT_SCALED)
def test_dequantize_rounds_once(format, dtype):
    q = any_finite(format, (9, 50), 254 if dtype.itemsize > 2 else 20, (2, 3))
    expected = [
        [math.copysign(rounded(Fraction(x), dtype), x) for x in row]
        for row in values_of(q).tolist()
    ]
    assert_same_bits(q.dequantize(dtype), torch.tensor(expected, dtype=torch.float64).to(dtype))


@pytest.mark.parametrize(
    ("index", "block"),
    [
        (1, (4, 16)),
        (np.s_[:, 4:], (4, 16)),
        (np.s_[1:, :6], (4, 16)),
        (None, (4, 16)),
        (np.s_[:, 1:], (1, 16)),
        (np.s_[:, 2], (1, 16)),
        (np.s_[0, 5], (1, 16)),
        (np.s_[2, torch.tensor([9, 0, 3])], (1, 16)),
    ],
    ids=str,
)
def test_indexing_keeps_the_values_and_whole_tiles(index, block):
    q = any_finite("fp8_e4m3", (3, 10, 40), 8, (4, 16))
    assert q[index].block == block
    assert torch.equal(q[index].dequantize(), q.dequantize()[index])


@pytest.mark.parametrize(
    ("scales", "block"),
    [
        (0.5, (-1, -1)),
        (torch.tensor([0.5]), (-1, -1)),
        (torch.full((200,), 0.5), (1, -1)),
        (np.full((200, 1), 0.5, np.float32), (1, -1)),
        (torch.full((3, 200), 0.5).T, (1, 128)),
        (torch.full((2, 3), 0.5).bfloat16(), (128, 128)),
        (torch.full((2, 3), 0.5).to(torch.float8_e8m0fnu), (128, 128)),
    ],
)
def test_the_table_tells_a_usual_block(scales, block):
    data = torch.randn(200, 300).to(E4M3)
    for given in (None, block):
        q = pickle.loads(pickle.dumps(mx.MXTensor(data, scales, given, format="fp8_e4m3")))
        assert q.block == block
        assert torch.equal(q.dequantize(), data.float() / 2)


@pytest.mark.parametrize("block", [(1, 128), (128, 128), (-1, -1)], ids=str)
def test_empty_and_meta_tensors(block):
    for m, k in ((0, 32), (3, 0)):
        a, b = (mx.quantize(torch.ones(rows, k), block, format="int8") for rows in (m, 2))
        assert a.dequantize().shape == (m, k)
        assert mx.check(torch.zeros(m, 2), a, b, target="sm_90")
    huge = mx.quantize(torch.empty(2**20, 2**20, device="meta"), block, format="fp8_e4m3")
    assert huge.scales.shape == tuple(1 if side == -1 else 2**20 // side for side in block)
    assert huge[:256].dequantize().is_meta


def test_operands_of_an_experiment():
    wb.Experiment(
        "fp8",
        cases=[{"m": 8, "n": 130, "k": 200, "format": "fp8_e4m3"}],
        inputs=mx.revealing_operands,
        variants={"decoded": lambda a, b: a.dequantize() @ b.dequantize().T, "exact": mx.gemm},
        check=mx.check,
    ).run(rounds=3, ceilings=False, progress=False).assert_ok()


DATA = torch.zeros(256, 384).to(E4M3)


@pytest.mark.parametrize(
    ("scales", "block", "error", "message"),
    [
        (torch.ones(3, 2), (128, 128), ValueError, r"\(3, 2\), but \(256, 384\).*scales.mT"),
        (torch.ones(2, 3), (1, 128), ValueError, r"fit block = \(128, 128\)"),
        (torch.ones(5, 5), None, ValueError, r"need \(256, 3\)"),
        (torch.ones(2, 3).double(), None, TypeError, r"with .float\(\)"),
        (torch.ones(2, 3).byte(), None, TypeError, "E8M0 bytes"),
        (torch.ones(2, 3), (0, 128), ValueError, "-1 is a whole axis"),
        (torch.ones(2, 3), (1, 2, 3), ValueError, "3 sides"),
        (torch.ones(2, 3), (128.0, 128), TypeError, "not an integer"),
        (torch.ones(2, 3, device="meta"), None, ValueError, "one device"),
    ],
)
def test_refusals(scales, block, error, message):
    with pytest.raises(error, match=message):
        mx.MXTensor(DATA, scales, block, format="fp8_e4m3")


def test_a_scale_byte_has_no_tiles():
    assert mx.quantize(torch.ones(2, 64), (1, 16)).block == 16
    with pytest.raises(ValueError, match="spans rows"):
        mx.quantize(torch.ones(128, 128), (128, 128), format="mxfp8_e4m3")
