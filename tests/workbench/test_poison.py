import numpy as np
import pytest
import torch

from workbench import poison

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn]


@pytest.mark.parametrize("dtype", [*FLOATS, torch.bool, torch.uint8, torch.int64, torch.complex64])
def test_only_the_view_is_filled(dtype):
    x = torch.zeros(4, 6).to(dtype)
    poison.fill(x[1:, ::2])
    expected = torch.zeros(4, 6, dtype=torch.bool)
    expected[1:, ::2] = True
    assert torch.equal(poison.holds_poison(x), expected)
    if dtype in FLOATS:
        assert torch.equal(x.double().isnan(), expected)


@pytest.mark.parametrize("dtype", ["<f4", ">f8", "f2"])
def test_a_numpy_array_becomes_nan(dtype):
    x = np.zeros(6, dtype)
    poison.fill(x[::2])
    assert np.isnan(x).tolist() == [True, False] * 3


def test_a_nan_from_arithmetic_is_not_poison():
    assert not poison.holds_poison(torch.zeros(3) / 0).any()
