"""`MXTensor` and `quantize` as containers: kinds of input, indexing, foreign layouts, refusals."""

import pickle

import numpy as np
import pytest
import torch

import workbench as wb
from tests.mx_oracle import VALUES, random_operand

MXTensor = wb.mx.MXTensor


def test_quantize_takes_arrays_views_and_leading_axes():
    x = torch.randn(64, 3, 2).permute(2, 1, 0)
    expected = wb.mx.quantize(x.reshape(6, 64)).dequantize().view(2, 3, 64)
    for same in (x, x.numpy(), x.clone().requires_grad_(), x.numpy().astype(">f4")):
        assert torch.equal(wb.mx.quantize(same).dequantize(), expected)
    assert torch.equal(wb.mx.quantize(x[0, 0]).dequantize(), expected[0, 0])


@pytest.mark.parametrize("shape", [(0, 32), (3, 0)])
def test_empty_tensors_round_trip(shape):
    assert wb.mx.quantize(torch.empty(shape)).dequantize().shape == shape


def test_torchs_own_dtypes_and_pickling():
    a = random_operand((4, 64))
    typed = MXTensor(a.data.view(torch.float4_e2m1fn_x2), a.scales.view(torch.float8_e8m0fnu))
    assert torch.equal(pickle.loads(pickle.dumps(typed)).dequantize(), a.dequantize())
    assert repr(typed) == "MXTensor(shape=(4, 64), E2M1, block=32, device=cpu)"


@pytest.mark.parametrize(
    "index",
    [1, np.s_[:, 2], np.s_[1:, ::2], [2, 0], None, np.s_[..., 1, :], torch.tensor([1, 0, 1]) > 0],
)
def test_indexing_the_leading_axes(index):
    a = random_operand((3, 5, 64))
    assert torch.equal(a[index].dequantize(), a.dequantize()[index])


@pytest.mark.parametrize("index", [np.s_[..., :32], np.s_[0, 0], np.s_[..., None], np.s_[:, ::2]])
def test_k_cannot_be_indexed(index):
    with pytest.raises(IndexError, match="packed last axis"):
        random_operand((4, 64))[index]


@pytest.mark.parametrize("k_fastest", [True, False])
@pytest.mark.parametrize(("k", "extent"), [(96, 3), (96, 4), (5, None)])
def test_column_major_buffers(k_fastest, k, extent):
    """Three rows, so that pairs of nibbles straddle columns; padding holds NaN's byte."""
    batches, rows, generator = 2, 3, np.random.default_rng(0)
    codes = generator.integers(16, size=batches * rows * k, dtype=np.uint8)
    scales = None if extent is None else np.full(batches * rows * extent, 255, np.uint8)

    def at(batch, row, col, cols):
        return batch * rows * cols + (col + row * cols if k_fastest else row + col * rows)

    expected = np.empty((batches, rows, k))
    for batch, row, col in np.ndindex(expected.shape):
        power = 0 if scales is None else batch + 2 * row + col // 32
        if scales is not None:
            scales[at(batch, row, col // 32, extent)] = 127 + power
        expected[batch, row, col] = VALUES[codes[at(batch, row, col, k)]] * 2**power
    data = codes[::2] | codes[1::2] << 4
    a = MXTensor.from_column_major(data, scales, expected.shape, k_fastest=k_fastest)
    np.testing.assert_array_equal(a.dequantize(), expected)


DATA, SCALES = torch.zeros(2, 32, dtype=torch.uint8), torch.zeros(2, 2, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: wb.mx.quantize(torch.ones(48)), ValueError, "pad the last axis to 64"),
        (lambda: wb.mx.quantize(torch.ones(16)), ValueError, "K = 16 is below block = 32"),
        (lambda: wb.mx.quantize(torch.ones(48), 24), ValueError, "not a power of two"),
        (lambda: wb.mx.quantize(torch.ones(32), 1), ValueError, "from 2"),
        (lambda: wb.mx.quantize(torch.ones(32), -32), ValueError, "negative"),
        (lambda: wb.mx.quantize(torch.ones(32), 32.0), TypeError, "not an integer"),
        (lambda: wb.mx.quantize(torch.ones(32), scale_rule="up"), ValueError, "floor, even"),
        (lambda: wb.mx.quantize(torch.tensor(1.0)), ValueError, "no axes"),
        (lambda: wb.mx.quantize(DATA), TypeError, "torch.uint8"),
        (lambda: MXTensor(DATA.float(), SCALES), TypeError, "call wb.mx.quantize"),
        (lambda: MXTensor(DATA, SCALES[:, :1]), ValueError, r"need \(2, 2\)"),
        (lambda: MXTensor(DATA, SCALES.to("meta")), ValueError, "one device"),
        (lambda: MXTensor(DATA, None, shape=(2, 65)), ValueError, "does not fit"),
        (lambda: MXTensor(DATA, SCALES, shape=(2, 63)), ValueError, "not a multiple"),
        (lambda: MXTensor(DATA, SCALES).dequantize(torch.int8), TypeError, "torch.int8"),
        (
            lambda: MXTensor.from_column_major(DATA, None, (2, 32), k_fastest=True),
            ValueError,
            "needs 32",
        ),
        (
            lambda: MXTensor.from_column_major(DATA, SCALES[0], (2, 64), k_fastest=True),
            ValueError,
            "needs 4, or 8 when padded",
        ),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_meta_tensors_have_shapes_and_no_values(tmp_path):
    huge = wb.mx.quantize(torch.empty(2**20, 2**20, device="meta"), block=16)
    assert (huge.device.type, huge.scales.shape) == ("meta", (2**20, 2**16))
    values = huge.dequantize(torch.bfloat16)
    assert (values.is_meta, values.shape, values.dtype) == (True, huge.shape, torch.bfloat16)

    real = wb.mx.quantize(torch.ones(2, 32))
    meta, output = real.to("meta"), torch.ones(2, 2)
    for call in (
        lambda: wb.mx.gemm(meta, meta),
        lambda: wb.mx.check(output, meta, meta),
        lambda: wb.mx.check(output.to("meta"), real, real),
        lambda: wb.mx.save(tmp_path / "model.safetensors", {"w": meta}),
    ):
        with pytest.raises(ValueError, match="has no values"):
            call()


def test_a_dtype_is_no_device():
    with pytest.raises(TypeError, match="dequantize"):
        wb.mx.quantize(torch.ones(2, 32)).to(torch.float32)
