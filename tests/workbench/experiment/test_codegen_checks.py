import numba
import pytest
import torch

import workbench as wb
from tests.experiments import QUICK, by_variant, doubling

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def twice(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    tl.store(y_ptr + cols, 2 * tl.load(x_ptr + cols, cols < n), cols < n)


def launch(x):
    y = torch.empty_like(x)
    twice[(1,)](x, y, len(x), 1024)
    return y


@pytest.mark.parametrize("inspect", [False, "gfx942"])
def test_a_silently_scalar_load_breaks_the_expectation(inspect):
    variants = {"torch": lambda x: x + x, "triton": wb.Variant(launch, expect={"load_bits": 128})}
    results = doubling(variants, [1024, 1001], inspect=inspect).run(**QUICK)
    frame = results.where(variant="triton").frame
    assert list(frame["status"]) == ["untimed", "untimed"]
    assert list(frame["load_bits"]) == [128, 32]
    assert frame["code_hash"].nunique() == 2
    notes = results.speedup("torch")["note"]
    assert "expectation" not in notes[0]
    assert "broken expectation: load_bits is 32, expected 128" in notes[1]


def test_twins_and_unchecked_expectations_are_flagged_beside_the_speedup(tmp_path):
    @numba.njit
    def scale(x, factor):
        for index in range(len(x)):
            x[index] *= factor
        return x

    def as_array(x):
        return x.numpy()

    some_width = {"load_bits": lambda bits: bits >= 32}
    variants = {
        "scalar": wb.Variant(lambda x: scale(x, 2.0), prepare=as_array),
        "vector": wb.Variant(lambda x: scale(x, 1.0 + 1.0), prepare=as_array, expect=some_width),
        "torch": wb.Variant(lambda x: x + x, expect={"load_bits": 128}),
    }
    doubling(variants).run(store=tmp_path, **QUICK)
    results = wb.load(tmp_path)
    assert set(by_variant(results).values()) == {"ok"}
    twin, unchecked = results.speedup("scalar")["note"]
    assert "same code as 'scalar'" in twin
    assert "expectation" not in twin
    assert unchecked.startswith("expectation unchecked")
