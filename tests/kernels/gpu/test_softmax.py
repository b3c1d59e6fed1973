"""The Triton softmax's results: on a GPU if there is one, and else in the emulator."""

import sys

import pytest
import torch

import workbench as wb
from tests.softmax_cases import assert_gradient, assert_softmax, gradient_of
from workbench.observation import observe

pytest.importorskip("triton")
pytestmark = pytest.mark.gpu

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
INF, NAN = torch.inf, torch.nan


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def softmax(x, dim=-1, **options):
    return wb.softmax(x, dim, backend="triton", **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape",
    [
        (3, 1),
        (70, 33),  # several rows a program, and a last program that is not full
        (3, 1000),
        (9, 1025),  # the narrowest row with edges, at each distance from a boundary
        (2, 16385),  # in registers, but for f64
        (2, 32768),  # the widest row in registers
        (9, 50257),  # split, with edges
        (2, 70000),  # split, without
    ],
)
def test_each_kernel_is_accurate(shape, dtype):
    x = randn(*shape, dtype=dtype) * 8
    g = randn(*shape, dtype=dtype) + 1
    y, gradient = gradient_of(x, g, backend="triton")
    assert_softmax(y, x)
    assert_gradient(gradient, y, g)


@pytest.mark.parametrize("cols", [32776, 32777])
@pytest.mark.slow
def test_many_wide_rows(cols):
    """There are more programs than a card runs at once, so some rows start before others end."""
    x, g = randn(2, 160, cols, dtype=torch.bfloat16)
    y, gradient = gradient_of(x, g, backend="triton")
    assert_softmax(y, x)
    assert_gradient(gradient, y, g)


@pytest.mark.parametrize("cols", [1031, 40001])
@pytest.mark.parametrize(("lead", "more_stride"), [(3, 0), (3, 4), (7, 0), (4, 0), (3, 1)])
def test_edges_count_and_nothing_past_them_is_touched(cols, lead, more_stride):
    """The last three pairs lie alike only for narrower loads."""
    wide = torch.full((9, cols + 10), NAN, dtype=torch.bfloat16, device=DEVICE)
    padded = torch.full((9, cols + 10 + more_stride), 7, dtype=wide.dtype, device=DEVICE)
    x, out = wide[:, 3 : 3 + cols].normal_(), padded[:, lead : lead + cols]
    x[:, 0], x[:, -1] = 12, 13
    assert_softmax(softmax(x, out=out), x)
    out.fill_(7)
    assert (padded == 7).all()


@pytest.mark.parametrize("cols", [1000, 40000])
@pytest.mark.parametrize("bits", [16, 32, 64, 128])
def test_each_width_writes_its_rows_and_nothing_else(bits, cols):
    vec = bits // 16
    x = randn(3, cols + 3 * vec, dtype=torch.bfloat16)[:, vec : vec + cols]
    padded = torch.full((5, cols + 5 * vec), 7, dtype=x.dtype, device=DEVICE)
    out = padded[1:4, 2 * vec : 2 * vec + cols]
    assert_softmax(softmax(x, out=out, vector_bits=bits), x)
    out.fill_(7)
    assert (padded == 7).all()


@pytest.mark.parametrize("masked_rows", ["nan", "zero"])
@pytest.mark.parametrize("cols", [6, 2001, 70000, 70001])
def test_special_values(cols, masked_rows):
    x = randn(8, cols)
    x[0, :-2] = -INF  # whole leading steps
    x[1, 2:] = -INF
    x[2] = x[3] = -INF
    x[3, 0] = x[4, -1] = NAN
    x[5, 1] = INF
    x[6, 0], x[6, -1] = -3e38, 3e38
    assert_softmax(softmax(x, masked_rows=masked_rows), x, masked_rows=masked_rows)


def test_the_sum_of_a_very_wide_row_keeps_its_accuracy():
    x = torch.full((2, 1048577), -1.0, device=DEVICE)
    x[0, 0] = 0
    x[1] = torch.linspace(0, 30, 1048577)  # The maximum rises at every step.
    assert_softmax(softmax(x), x)


@pytest.mark.parametrize(
    ("dtype", "bits"), [(torch.float32, torch.int32), (torch.double, torch.long)]
)
def test_a_nan_of_all_ones_is_published_like_any_result(dtype, bits):
    x = torch.full((1, 40000), -1, dtype=bits, device=DEVICE).view(dtype)
    assert all(each.isnan().all() for each in gradient_of(x, x, backend="triton"))


def test_f16_subnormals_are_kept():
    x = torch.zeros(1, 65536, dtype=torch.float16, device=DEVICE)
    assert (softmax(x) == 2**-16).all()


@pytest.mark.parametrize("cols", [100, 2001, 40000, 40001])
def test_in_place(cols):
    x = randn(3, cols)
    y = x.clone()
    softmax(y, out=y)
    assert_softmax(y, x)


def test_tensors_that_are_not_rows():
    x = randn(4, 6, 8)
    for view, dim in [(x, 0), (x[:, :5], -1), (x[..., ::2], -1), (x[:1, :, :1].expand(4, 6, 8), 1)]:
        out = torch.empty(view.shape[::-1], device=DEVICE).permute(2, 1, 0)
        assert_softmax(softmax(view, dim, out=out), view, dim)


def test_memory_that_starts_unaligned():
    x = torch.frombuffer(bytearray(100), dtype=torch.float32, offset=8, count=16).normal_()
    assert_softmax(softmax(x, vector_bits=64), x)


@pytest.mark.parametrize(
    ("rows", "cols", "stride"),
    [(3, 8, 2**30 + 8), (2, 7, 2**31 + 1), (3, 2048, 2**30), (3, 40000, 2**30)],
)
def test_offsets_past_32_bits(rows, cols, stride):
    # Untouched pages cost nothing.
    x = torch.empty_strided((rows, cols), (stride, 1), dtype=torch.bfloat16, device=DEVICE)
    original = randn(rows, cols, dtype=x.dtype)
    softmax(x.copy_(original), out=x)
    assert_softmax(x, original)


@pytest.mark.parametrize(
    ("view", "bits", "message"),
    [
        (lambda x: x[:, :6], 128, "row length of x, 6"),
        (lambda x: x.view(8, 6)[:, :4], 128, "row stride of x, 6"),
        (lambda x: x[:, 1:5], 64, "16-byte boundary of x, 1"),
        (lambda x: x.T, 64, "contiguous rows"),
        (lambda x: x, 256, "at most 128"),
    ],
)
def test_a_width_that_cannot_be_honoured_is_refused(view, bits, message):
    x = view(randn(4, 12))
    with pytest.raises(ValueError, match=message):
        softmax(x, vector_bits=bits)
    assert_softmax(softmax(x), x)


def test_a_width_must_fit_the_output_too():
    with pytest.raises(ValueError, match="row stride of out"):
        softmax(randn(2, 8), out=randn(2, 9)[:, :8], vector_bits=128)


def test_the_emulator_is_untimed():
    with observe() as seen:
        softmax(torch.randn(4))
    assert "emulator" in seen.untimed


def test_meta_tensors_need_no_launch():
    assert softmax(torch.empty(4, 8, device="meta")).shape == (4, 8)


def test_missing_triton_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ImportError, match="pip install triton"):
        softmax(torch.randn(4))
